import io
import re
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gril_jax as gril

STORED = Path(__file__).parents[1] / "results" / "stored"
SWEEP = STORED / "sweep-0.1"


def test_a_figure_has_its_width_and_its_fonts(cli):
    for name in ("a.pdf", "a.svg", "new/a.PNG"):
        assert cli("plot", SWEEP, "--out", name, "--width", "8.89cm", "--height", 2).status == 0
    pdf = Path("a.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 252 144 \]", pdf)  # 3.5 by 2 inches
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    svg = Path("a.svg").read_text(encoding="utf-8")
    assert 'width="252pt"' in svg and "<text" not in svg
    assert plt.imread("new/a.PNG").shape[:2] == (600, 1050)


@pytest.mark.parametrize("name", ["a.pdf", "a.svg", "a.png"])
def test_only_its_own_figure_is_replaced_unasked(cli, name):
    plt.figure().savefig(name)
    plt.close("all")
    mine, command = Path(name).read_bytes(), ("plot", STORED / "format-1", "--out", name)
    assert "--overwrite" in cli(*command).err and Path(name).read_bytes() == mine
    assert cli(*command, "--overwrite").status == 0
    first = Path(name).read_bytes()
    assert cli(*command).status == 0 and Path(name).read_bytes() == first != mine


def test_options_reach_the_figure(cli):
    looks = ["--label", "thompson=T=$x$", "--color", "thompson=#123456", "--style", "ggplot"]
    done = cli("plot", SWEEP, "--out", "a.svg", "--against", "discount.gamma", *looks)
    assert done.status == 0, done.err
    svg = Path("a.svg").read_text(encoding="utf-8")
    assert all(x in svg for x in ("T=$x$", "#123456", "#e5e5e5", "discount.gamma"))


def test_a_table_is_the_librarys(cli):
    with gril.load(SWEEP) as sweep:
        assert cli("table", SWEEP).out == gril.table(sweep)
        wanted = gril.table(sweep.sel(t=[5]), "latex", baseline={"discount.gamma": 0.9})
    options = ["--format", "latex", "--select", "t=5", "--baseline", "discount.gamma=0.90"]
    assert cli("table", SWEEP, *options).out == wanted


def test_the_report_has_a_table_across_named_points(cli):
    shutil.copytree(STORED / "sweep-0.2", "out")
    assert cli("report", "out").status == 0
    across = Path("out/report.html").read_text(encoding="utf-8").partition("</table>")[0]
    assert "<td>two arms</td><td>ucb1</td>" in across and "<td>three arms</td>" in across


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "a.doc"], "must end in"),
        (["--width", "wide"], "from 1 to 40 inches"),
        (["--width", "300"], "from 1 to 40 inches"),
        (["--select", "discount.gamma=0.7"], "the result has [0.5, 0.9]"),
        (["--select", "agnet=a"], "did you mean 'agent'"),
        (["--label", "thompson"], "NAME=VALUE"),
        (["--style", "plain"], "neither"),
    ],
)
def test_bad_options(cli, options, message):
    done = cli("plot", SWEEP, *options)
    assert (done.status, message in done.err) == (2, True), done.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ('names.seed = ["a"]', "1 names, for 2 values"),
        ('names.seed = ["a", "a"]', "twice"),
        ('names.sede = ["a", "b"]', "did you mean 'seed'"),
    ],
)
def test_bad_names_of_points(cli, names, message):
    Path("a.toml").write_text(cli("examples", "bandit").out + f"[sweep]\nseed = [1, 2]\n{names}\n")
    assert message in cli("check", "a.toml").err


@pytest.mark.parametrize(("console", "printed"), [(True, rb"\u03b5"), (False, "ε".encode())])
def test_a_table_is_printed_where_only_ascii_is_known(cli, console, printed, monkeypatch):
    raw = io.BytesIO()
    monkeypatch.setattr(raw, "isatty", lambda: console)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw, "ascii", write_through=True))
    assert cli("table", SWEEP, "--label", "thompson=ε").status == 0
    assert printed in raw.getvalue()


def test_an_experiment_file_is_drawn_as_its_class_with_its_own_names(cli):
    Path("pump.toml").write_text(
        '[environments]\nkind = "mdps"\ntransitions = [[[[0, 1]], [[1, 0]]]]\n'
        'rewards = [[1], [0]]\nnames = ["only"]\n'
        'state_names = ["fresh", "worn"]\naction_names = ["pump"]'
    )
    assert cli("plot", "pump.toml", "--member", "only", "--out", "a.svg").status == 0
    svg = Path("a.svg").read_text(encoding="utf-8")
    assert all(f"<!-- {x} -->" in svg for x in ("fresh", "worn", "pump: +1", "member only"))


@pytest.mark.parametrize("stored", ["result-0.8", "sweep-0.8"])
@pytest.mark.parametrize("command", ["trace", "tune-prior"])
def test_only_runs_take_the_place_of_runs(cli, command, stored):
    shutil.copytree(STORED / stored, "study")
    before = {x: x.read_bytes() for x in Path("study").rglob("*") if x.is_file()}
    done = cli(command, "--example", "bandit", "--out", "study", "--overwrite")
    assert done.status == 2 and "holds the runs of a study" in done.err
    assert before == {x: x.read_bytes() for x in before}


def test_a_folder_in_place_of_a_file_is_pointed_to_its_experiment(cli):
    assert str(SWEEP / "experiment.toml") in cli("trace", SWEEP).err


SWEPT = """steps = 20
runs = 64
keep_runs = 8
environments = { kind = "random_bandits" }
agents = { ucb1 = {}, random = {} }
sweep = { "environments.arms" = [2, 3, 4, 8, 16, 32] }
"""


@pytest.mark.parametrize("key", ["environments.arms", 'environments . "arms"'])
def test_a_change_that_the_sweep_would_undo_is_refused(cli, key):
    Path("a.toml").write_text(SWEPT)
    refusal = cli("check", "a.toml", "--set", f"{key}=5")
    advice = re.search(r"--set '(.*)'", refusal.err)[1].replace("…", "5")
    assert refusal.status == 2
    assert re.findall(r"arms = (\d+)", cli("check", "a.toml", "--set", advice).out) == ["5"]


def test_a_sweep_goes_to_a_figure_and_a_table_with_agents_side_by_side(cli):
    Path("a.toml").write_text(SWEPT)
    assert cli("run", "a.toml", "--out", "a", "--no-plot").status == 0

    def cells(*options):
        lines = cli("table", "a", "--metric", "regret", *options).out.splitlines()
        return [x.strip("| ").split(" | ") for x in lines if x.startswith("|")]

    header, _, *long = cells("--label", "regret=$R$")
    assert header == ["environments.arms", "agent", "$R$"]
    header, _, *wide = cells("--by-agent")
    assert header == ["environments.arms", "ucb1", "random"]
    assert long == [[row[0], header[k], row[k]] for row in wide for k in (1, 2)]
    for baseline, is_of_kept in ("environments.arms=2", True), ("ucb1", False):
        text = cli("table", "a", "--metric", "regret", "--baseline", baseline).out
        assert ("the 8 runs that were kept" in text) == is_of_kept

    with gril.load("a") as sweep:
        (ax,) = gril.plot(sweep, against="environments.arms", labels={"regret": "$R$"}).axes
        key = "environments.arms"
        panels = gril.plot(sweep, baseline={key: 2}, labels={key: "$K$"})
    assert panels.axes[0].get_title() == "$K$ = 3"
    assert "less that at $K$ = 2" in panels.get_supylabel()
    assert ax.get_ylabel() == "$R$"
    assert [x for x in ax.get_xticks() if 2 <= x <= 32] == [2, 5, 10, 20]
    plt.close("all")
