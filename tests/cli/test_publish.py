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
