import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gril_jax as gril
from tests.support import assert_same_runs, command, random_mdps

FILE = """\
steps = 1e2
runs = 16
[environments]
kind = "bandits"
means = [[0.2, 0.8], [0.8, 0.2]]
[discount]
kind = "geometric"
gamma = 0.9
[agents.thompson]
"""
FAST = ("--no-plot", "--quiet")


def test_a_file_gives_what_python_gives_and_its_result_runs_again(cli):
    transitions, rewards = random_mdps(0, members=20)
    Path("in").mkdir()
    np.savez("in/class.npz", transitions=transitions, rewards=rewards, start=1)
    text = FILE.replace('"bandits"', '"mdps"').replace("means =", 'path = "class.npz"\n#')
    Path("in/a.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    discount = 'discount={kind="periodic", factors=[1, 2], base={kind="exp_sqrt"}}'
    assert cli("run", "in/a.toml", "--set", discount, "--set", "truth=3", "--out", "a").status == 0
    assert cli("run", "a/experiment.toml", "--out", "b", *FAST).status == 0
    direct = gril.simulate(
        gril.envs.mdps(transitions, rewards, start=1),
        gril.agents.Thompson(),
        discount=gril.discounts.Periodic(gril.discounts.ExpSqrt(), [1, 2]),
        steps=100,
        runs=16,
        truth=3,
    )
    with gril.load("a") as first, gril.load("b") as again:
        assert first.attrs["digest"] == again.attrs["digest"] == direct.attrs["digest"]
        assert_same_runs(first, direct)
    assert Path("a/summary.csv").read_text() == Path("b/summary.csv").read_text()


def test_check_prints_epochs_and_assumptions(cli):
    Path("a.toml").write_text(FILE)
    assert "1, 8, 25, 47, 72, 99" in cli("check", "a.toml").out
    power = cli("check", "a.toml", "--set", 'discount={kind="power", exponent=2}').out
    assert "(c) sublinear horizon: no" in power
    others = cli("check", "a.toml", "--set", "agents.random={}", "--set", "agents.informed={}").out
    (verdict,) = (line for line in others.splitlines() if line.startswith("sublinear regret"))
    assert "thompson, informed: promised" in verdict


def test_the_growth_exponent_is_in_the_report_and_not_in_the_terminal(cli):
    Path("a.toml").write_text(FILE.replace("agents.thompson", "agents.random"))
    assert "Growth" not in cli("run", "a.toml", "--no-plot", "--out", "a").out
    assert cli("report", "a").status == 0
    assert "Growth" in Path("a/report.html").read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("checkpionts=[5]", "did you mean 'checkpoints'"),
        ("checkpoints=[101]", "checkpoints[0] is 101"),
        ("steps=2e9", "1,000,000,000"),
        ("steps=2.5", "whole number"),
        ("runs=1e9", "runs is 1000000000.0"),
        ("seed=-1", "seed"),
        ("truth=2", "truth is 2"),
        ("truth=eahc", "did you mean 'each'"),
        ("metrics=['regert']", "did you mean 'regret'"),
        ("environments.kind=bandit", "environments: unknown kind 'bandit'"),
        ("environments.mean=[1]", "did you mean 'means'"),
        ("environments.means=[[0.5], [0.5, 1]]", "means is ragged"),
        ("environments={kind='mdps'}", "transitions is missing"),
        ("environments=3", "must be a table"),
        ("environments.path=absent.npz", "absent.npz"),
        ("environments.path=pickled.npz", "pickled"),
        ("environments.path=a.toml", "must be an .npz"),
        ("environments.path=typo.npz", "unknown array 'priors'"),
        ("discount.gamma=1", "discount: gamma is 1"),
        ("discount={gamma=0.5}", "kind is missing"),
        ("agents={}", "agents is empty"),
        ("agents.mine={}", "agents.mine: unknown kind"),
        ("agents.thompson.epsilon=0.1", "must be a table such as"),
        ("agents.thompson.epsilon.scael=1", "did you mean 'scale'"),
        ("agents.thompson={epoch_length=2, epsilon={}}", "give one"),
        ("steps.x=1", "not a table"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(cli, change, words):
    Path("a.toml").write_text(FILE)
    np.savez("pickled.npz", prior=np.array([{}, {}]))
    np.savez("typo.npz", priors=[1, 2])
    done = cli("run", "a.toml", "--set", change)
    assert done.status == 2
    assert done.err.startswith("error: a.toml: ")
    assert words in done.err
    assert not Path("results").exists()


def test_bad_files_and_folders(cli):
    Path("wide.toml").write_text(FILE, encoding="utf-16")
    Path("broken.toml").write_text("steps = = 1")
    Path("a.toml").write_text(FILE)
    huge = ("--set", "runs=1e8", "--set", "steps=1e4", "--set", f"checkpoints={[*range(1, 9999)]}")
    for arguments, words in [
        (["absent.toml"], "No such file"),
        (["wide.toml"], "UTF-8"),
        (["broken.toml"], "line 1"),
        (["a.toml", "--out", "a.toml/below"], "cannot write to the folder"),
        (["a.toml", *huge], "would need"),
        (["--example", "rivr"], "did you mean 'river'"),
        ([], "give either"),
    ]:
        done = cli("run", *arguments)
        assert (done.status, words in done.err) == (2, True), done.err


def test_another_experiment_needs_overwrite(cli):
    Path("a.toml").write_text(FILE)
    run = ("run", "a.toml", "--out", "out", *FAST)
    assert cli(*run).status == cli(*run, "--set", "runs=20").status == 0
    assert "--overwrite" in cli(*run, "--set", "seed=1").err
    assert cli(*run, "--set", "seed=1", "--overwrite").status == 0


def test_ctrl_c_ends_cleanly(tmp_path):
    arguments = command("run", "--example", "river", "--set", "steps=1e8", "--out", tmp_path)
    # A shell's background jobs ignore the signal, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "runs of" in process.stderr.readline()
            time.sleep(3)
            process.send_signal(signal.SIGINT)
            message = process.communicate(timeout=60)[1]
        finally:
            process.kill()
            signal.signal(signal.SIGINT, before)
    assert (process.returncode, message.splitlines()[-1]) == (1, "interrupted")
    assert "Traceback" not in message
    assert not {"result.nc", "summary.csv"} & {file.name for file in tmp_path.iterdir()}


def test_imports_stay_light():
    script = """
import sys
from importlib.machinery import PathFinder as Finder
import gril_jax._cli
assert "jax" not in sys.modules
# A GPU image may have none of these, and the core must run there.
absent, find = {"h5netcdf", "tomli_w", "lark", "dask", "distributed", "gymnasium"}, Finder.find_spec
assert not absent & set(sys.modules)
Finder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
import gril_jax as gril
gril.summarise(gril.simulate(gril.envs.trap(), gril.agents.Random(), steps=3, runs=2))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_trace_never_replaces_a_result(cli):
    Path("a.toml").write_text(FILE)
    assert cli("run", "a.toml", "--out", "out", *FAST).status == 0
    assert cli("trace", "a.toml", "--out", "out").status == 2
    assert cli("trace", "a.toml", "--run", "-1").status == 2
    assert cli("trace", "a.toml", "--run", "3").status == 0
    (table,) = Path("results").glob("a-*-run-3/trace.csv")
    with gril.load("out") as result:
        total = result["total_reward"].sel(run=3, t=100).item()
    assert np.loadtxt(table, delimiter=",", skiprows=1, usecols=5).sum() == total


def test_solve_and_a_class_from_files(cli):
    folder = Path("my [files]")
    folder.mkdir()
    for name in ("a", "b"):
        gril.envs.write_pomdp(gril.envs.tiger(members=1), folder / f"{name}.pomdp")
    found = json.loads(
        cli("solve", folder / "a.pomdp", "--json", "--horizon", 2, "--discount", 1).out
    )
    assert (found["lower"], found["upper"]) == pytest.approx((-2, -2))  # listen twice
    assert cli("solve", "absent.pomdp").status == 2
    text = FILE.replace('"bandits"', '"pomdps"').replace("means =", 'files = ["*.pomdp"]\n#')
    (folder / "a.toml").write_text(text)
    printed = cli("check", folder / "a.toml").out
    assert all(words in printed for words in ("['a', 'b']", "seen", "0.95, is ignored"))
    assert cli("run", folder / "a.toml", "--out", "out", *FAST).status == 0
    assert cli("run", "out/experiment.toml", "--out", "out", *FAST).status == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FILE.replace("1e2", "9" * 5000), "over 300 digits"),
        (FILE.replace("0.2", "0x" + "f" * 5000), "over 300 digits"),
        (FILE + '[sweep]\n"' + ".".join("a" * 1500) + '" = [1]', "more than 32 deep"),
        (FILE + "[sweep]\n" + ".".join("a" * 1500) + " = [1]", "more than 32 deep"),
        (FILE + "x = " + "[" * 2000, "more than 32 deep"),
    ],
    ids=range(5),
)
def test_absurd_files_are_refused(cli, text, words):
    Path("a.toml").write_text(text)
    done = cli("check", "a.toml")
    assert (done.status, words in done.err) == (2, True), done.err


def test_a_kind_in_any_letter_case(cli):
    Path("a.toml").write_text(
        FILE.replace("bandits", "Bandits")
        .replace("geometric", "GEOMETRIC")
        .replace("thompson", "Thompson")
    )
    assert "agents.Thompson" in cli("check", "a.toml").out


def test_an_orphan_in_the_users_own_jax_cache_is_mended(cli, monkeypatch):
    Path("mine").mkdir()
    Path("mine/other-cache").write_bytes(bytes(99))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "mine")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", "1000")
    cli("examples")
    assert Path("mine/other-atime").exists()


def test_a_spreadsheet_as_truths_runs_again_from_its_result(cli):
    Path("arms.csv").write_text("Arm;CTR\n=left;70%\nright;20%\n")
    Path("own.toml").write_text(
        'steps = 20\nruns = 8\nmetrics = ["pulls"]\n'
        'discount = { kind = "geometric", gamma = 0.5 }\n'
        'environments = { kind = "bandits", means = [[0.6, 0.4], [0.4, 0.6]] }\n'
        'truths = { kind = "bandits", path = "arms.csv", column = "ctr" }\n[agents.thompson]\n'
    )
    assert cli("run", "own.toml", "--out", "first", "--no-plot").status == 0
    Path("arms.csv").rename("gone.csv")
    assert cli("run", "first/experiment.toml", "--out", "second", "--no-plot").status == 0
    first, second = (Path(x, "summary.csv").read_text() for x in ("first", "second"))
    assert first == second
    assert "pulls[=left]" in first
    assert cli("solve", "first/experiment.toml", "--member", "1", "--out", "plan.npz").status == 0
    with np.load("plan.npz") as plan:
        np.testing.assert_allclose(plan["q"], [[1.0, 1.2]])


def test_a_results_figures_do_not_wait_for_the_library_of_graphs():
    script = """
import sys
from gril_jax._results._storage._folder import load_drawing
load_drawing().result()
assert "matplotlib" in sys.modules and "networkx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
