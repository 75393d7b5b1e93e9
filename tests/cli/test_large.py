"""However a study is cut up, killed or spread out, its runs are those of one plain call."""

import errno
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import psutil
import pytest

import gril_jax as gril
from gril_jax._experiments import _sweep
from gril_jax._experiments._build import build
from gril_jax._experiments._file import read_table
from gril_jax._results._storage._folder import claim
from gril_jax._results._storage._sweeps import point_of
from gril_jax._simulate import open_pool
from gril_jax._study import _dask, _execute, _running, _study
from gril_jax._study._execute import complete, prepare
from gril_jax._study._shard_files import ShardFiles
from gril_jax._study._storing import StoreOptions, store
from gril_jax.planning._solvers import TableSolver

FILE = """\
steps = 40
runs = 48
checkpoints = [3, 20]
metrics = ["value_gap"]
[environments]
kind = "chain"
members = 3
[discount]
kind = "geometric"
gamma = 0.5
[agents.thompson]
[agents.mine]
kind = "python"
factory = "mine.py:Sticky"
first = 1
"""
MINE = """\
import jax
import gril_jax as gril

class Sticky(gril.agents.Agent):
    def __init__(self, first):
        self.first = first

    def prepare(self, problem):
        return StickyActor(self.first)

class StickyActor(gril.agents.Actor):
    first: int

    def start(self, percept, key):
        return key

    def act(self, memory, t, key):
        return memory, (self.first + jax.random.key_data(memory)[0] % 2).astype("int32") % 2
"""
FAST = ("--no-plot", "--quiet")
RUN = ("run", "a.toml", "--out", "out", *FAST)


def write(folder):
    (folder / "a.toml").write_text(FILE)
    (folder / "mine.py").write_text(MINE)


def study_in(folder):
    return prepare(build(read_table(folder / "a.toml"), folder))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("plain"))
    study = study_in(folder)
    study.shard_runs = 16
    return complete(study, _execute.Pool())


@pytest.fixture
def computed(cli, tmp_path, monkeypatch):
    """Sets up shards of 16 runs, and lists those that are begun."""
    write(tmp_path)
    begun, blank = [], _running.Runner._blank

    def listing(runner, study, job):
        begun.extend([job] * isinstance(job, range))
        return blank(runner, study, job)

    monkeypatch.setattr(_study, "_CPU_SHARD", 16)
    monkeypatch.setattr(_running.Runner, "_blank", listing)
    return begun


def assert_holds(out, plain):
    with gril.load(out) as found:
        assert found.attrs["digest"] == plain.attrs["digest"]
        for name in ("member", "run", *study_metrics(plain)):
            np.testing.assert_array_equal(found[name], plain[name])
    assert not (Path(out) / "unfinished").exists()


def study_metrics(result):
    return [name for name in result.data_vars if "t" in result[name].dims]


def test_more_runs_add_only_the_missing_and_fewer_lose_none(plain, cli, computed):
    assert cli(*RUN, "--set", "runs=21").status == cli(*RUN).status == 0
    assert "keeps them all" in cli(*RUN, "--set", "runs=9").err
    assert computed == [range(16), range(16, 21), range(21, 37), range(37, 48)]
    assert_holds("out", plain)
    assert cli("run", "out/experiment.toml", "--out", "out", *FAST).status == 0
    assert len(computed) == 4


def test_a_full_disk_at_saved_states(plain, cli, computed, monkeypatch):
    monkeypatch.setattr(_execute, "SAVE_SECONDS", 0)
    put, tries, saved = ShardFiles.put, 0, itertools.count()

    def fills_up(self, shard):
        put(self, shard)
        if next(saved) in (0, 1, 2, 3, 5, 8, 12) or not shard.pending:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ShardFiles, "put", fills_up)
    while (done := cli(*RUN, "--set", "runs=16")).status:
        assert (done.status, "No space left" in done.err) == (1, True)
        tries += 1
    assert tries > 6
    assert computed == [range(16)]
    assert_holds("out", plain.isel(run=range(16)))


KILLED = """
import os, signal
from gril_jax import _cli
from gril_jax._study._shard_files import ShardFiles
from gril_jax._study import _study
from gril_jax._study import _execute
_study._CPU_SHARD, _execute.SAVE_SECONDS, put = 16, 0, ShardFiles.put
def dies(self, shard):
    put(self, shard)
    if shard.runs.start == 32:
        os.kill(os.getpid(), signal.SIGKILL)
ShardFiles.put = dies
_cli.main()
"""


def test_a_kill_and_a_damaged_shard(plain, cli, computed):
    killed = subprocess.run([sys.executable, "-c", KILLED, *RUN], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert not Path("out/result.nc").exists()
    (shard,) = Path("out").glob("*/*/runs-16-31.npz")
    damaged = bytearray(shard.read_bytes())
    with np.load(shard) as stored:
        damaged[damaged.index(stored["metric regret"].tobytes())] ^= 1
    shard.write_bytes(damaged)
    assert "is damaged" in cli(*RUN).err
    assert computed == [range(16, 32)]
    assert_holds("out", plain)


def test_a_damaged_result_is_computed_again(plain, cli, computed):
    cli(*RUN)
    stored = bytearray(Path("out/result.nc").read_bytes())
    stored[stored.index(plain["regret"][0, 0, 0].to_numpy().tobytes())] ^= 1
    Path("out/result.nc").write_bytes(stored)
    assert "computed again" in cli(*RUN).err
    assert_holds("out", plain)


def test_edited_code_is_another_experiment(cli, computed):
    cli(*RUN)
    Path("mine.py").write_text(MINE + "# a remark\n")
    assert "holds another experiment" in cli(*RUN).err
    Path("mine.py").write_text(MINE + "1 / 0\n")
    assert "mine.py, line 19: ZeroDivisionError" in cli(*RUN).err
    assert cli("report", "out").status == 0  # which runs no code


def test_an_edited_object_is_another_experiment(tmp_path):
    def digest(text):
        exec(text, names := {"__name__": "script"})
        agents = {"a": names["Sticky"](1), "b": gril.agents.Thompson(epsilon=names["epsilon"])}
        settings = {"steps": 9, "discount": gril.discounts.Geometric(0.9)}
        return prepare(_study.Experiment.of(gril.envs.trap(), agents, **settings)).digest

    text = MINE + "SCALE = 0.25\ndef epsilon(t): return SCALE / t\n"
    edits = [
        ("", ""),
        ("0.25", "0.75"),
        ("/ t", "/ t / 9"),
        ("[0] % 2", "[1] % 2"),
        ("= first", "= 0"),
    ]
    assert digest(text) == digest(text)
    assert len({digest(text.replace(*edit)) for edit in edits}) == len(edits)


def test_twin_files_read_their_own_data(cli):
    code = (
        "import pathlib, gril_jax\n"
        "def make(): return gril_jax.envs.bandits([float(pathlib.Path(__file__).parent.name)])"
    )
    for mean in "01":
        Path(mean).mkdir()
        Path(mean, "arms.py").write_text(code)
    Path("a.toml").write_text(
        'steps = 3\nruns = 2\nenvironments.kind = "python"\n[agents.random]\n'
        '[sweep]\nenvironments.factory = ["0/arms.py:make", "1/arms.py:make"]'
    )
    assert cli(*RUN).status == 0
    totals = pd.read_csv("out/summary.csv").query("metric == 'total_reward' and t == 3")
    assert totals["mean"].tolist() == [0, 3]


def test_points_that_one_digest_covers_have_their_own_folders():
    cells = [{"label": "long" * 20, "until.half_width": width} for width in (0.5, 0.1)]
    assert len({point_of(x, "the same digest").folder for x in cells}) == 2


def test_two_commands_on_one_folder(cli, computed):
    with claim(Path("out"), "any", overwrite=False):
        assert "another gril command is writing" in cli(*RUN).err


def test_parts(plain, cli, computed):
    for i in "123":
        assert cli("run", "a.toml", "--part", f"{i}/3", "--out", i, *FAST).status == 0
    cli("run", "a.toml", "--part", "3/3", "--set", "seed=1", "--out", "other", *FAST)
    for parts, words in [
        (["1", "1", "2"], "missing: 3; and these are given more than once: 1"),
        (["1", "2", "other"], "different experiments"),
        (["1", "2", "absent"], "no finished result"),
    ]:
        done = cli("merge", *parts, "--out", "out")
        assert (done.status, words in done.err) == (2, True), done.err
    assert cli("merge", "3", "1", "2", "--out", "out", "--no-plot").status == 0
    assert_holds("out", plain)
    assert [cli(*RUN, "--part", x).status for x in ("0/3", "4/3", "1/49", "one")] == [2] * 4


def test_a_sweep(plain, cli, computed):
    Path("a.toml").write_text(FILE + "[sweep]\ndiscount.gamma = [0.4, 0.5]\n")
    assert cli(*RUN).status == 0
    compiled = []

    def listen(event, *_, **about):
        if event.endswith("backend_compile_duration"):
            compiled.append(about)

    jax.monitoring.register_event_duration_secs_listener(listen)
    longer = ("--set", 'sweep={"discount.gamma"=[0.4, 0.5, 0.6]}')  # which all get one kernel
    assert cli("run", "a.toml", "--out", "out", "--quiet", *longer).status == 0
    jax.monitoring.unregister_event_duration_listener(listen)
    assert (len(computed), compiled) == (9, [])
    assert pd.read_csv("out/summary.csv")["discount.gamma"].unique().tolist() == [0.4, 0.5, 0.6]
    assert Path("out/regret_by_1_discount_gamma.png").exists()
    assert_holds(next(Path("out").glob("gamma-0.5-*")), plain)

    for i in "12":
        cli("run", "out/experiment.toml", "--part", f"{i}/2", "--out", i, *FAST)
    assert cli("merge", "1", "2", "--out", "joined", "--no-plot").status == 0
    assert Path("joined/summary.csv").read_text() == Path("out/summary.csv").read_text()
    assert cli("report", "joined").status == 0
    bad = cli("run", "a.toml", "--set", "sweep.discount.gamma=[0.5, 2]")
    assert "with discount.gamma = 2: discount: gamma is 2" in bad.err
    assert not Path("results").exists()


@pytest.mark.parametrize(("room", "studies"), [(2**28, 4), (1, 7)])
def test_a_sweep_of_agents_plans_once_for_each_discount(cli, computed, monkeypatch, room, studies):
    lists = "[sweep]\ndiscount.gamma = [0.4, 0.5]\nagents.thompson.epoch_length = [1, 3]\n"
    Path("a.toml").write_text(FILE + lists)
    made, planned, plan = [], [], TableSolver.plan
    monkeypatch.setattr(_sweep, "_KEPT_BYTES", room)
    monkeypatch.setattr(_sweep, "prepare", lambda *x: made.append(1) or prepare(*x))
    monkeypatch.setattr(TableSolver, "plan", lambda *x: planned.append(x[1].gamma) or plan(*x))
    assert cli(*RUN).status == 0
    assert len(made) == studies  # with no room, all but the first are made again
    assert planned == [0.4, 0.5] * (1 if studies == 4 else 2)
    last = ("--set", "sweep={}", "--set", "agents.thompson.epoch_length=3")
    assert cli("run", "a.toml", "--out", "alone", *last, *FAST).status == 0
    with gril.load("alone") as alone:
        assert_holds(next(Path("out").glob("gamma-0.5-epoch_length-3-*")), alone)


def test_keys_that_vary_together(cli):
    Path("a.toml").write_text(
        'steps = 9\nruns = 4\nmetrics = ["recent_regret"]\nfeedback.delay = 2\n'
        'environments = {kind = "random_bandits", arms = 2, alpha = [1, 9]}\n'
        'agents = {a.kind = "epsilon_greedy", b.kind = "epsilon_greedy"}\n[sweep]\n'
        "agents.a.rate = [0, 0.5]\nagents.b.rate = [1, 1]\nseed = [0, 1]\n"
        'together = ["agents.a.rate", "agents.b.rate"]'
    )
    assert cli(*RUN).status == 0
    assert cli("run", "out/experiment.toml", "--out", "out", "--set", "runs=5", *FAST).status == 0
    with gril.load("out") as sweep:
        assert sweep["recent_regret"].shape[:5] == (2, 2, 2, 1, 5)
    with gril.load(next(Path("out").glob("rate-0.5-seed-1-*"))) as point:
        table = json.loads(point.attrs["experiment"])
        assert [x["rate"] for x in table["agents"].values()] == [0.5, 1]
        assert table["feedback"] == {"delay": 2, "batch": 1}
        assert gril.drawn_truths(point)["means"].sel(action=1).min() > 0.5  # of Beta(9, 1)
    for change, message in [
        ("sweep.agents.b.rate=[1]", "agents.b.rate lists 1 values, and agents.a.rate 2"),
        ('sweep.together=["seed", "sead"]', "unknown key in together 'sead'"),
        ('sweep.together=[["seed"], ["seed"]]', "together lists a key twice"),
        ('sweep.together=["agents.b.rate", "seed"]', "agents.b.rate lists a value twice"),
    ]:
        assert message in cli("check", "a.toml", "--set", change).err


def test_points_whose_factory_makes_another_class_share_no_plan(cli):
    Path("arms.py").write_text(
        "import gril_jax\nmeans = [[0, 1], [1, 0]]\n"
        "def make(): return gril_jax.envs.bandits([means.pop()])"
    )
    Path("a.toml").write_text(
        'steps = 3\nruns = 2\nenvironments = {kind = "python", factory = "arms.py:make"}\n'
        'discount = {kind = "geometric", gamma = 0.5}\n'
        "[agents.thompson]\n[sweep]\nagents.thompson.epoch_length = [1, 2]"
    )
    assert cli(*RUN).status == 0
    totals = pd.read_csv("out/summary.csv").query("metric == 'total_reward' and t == 3")
    assert totals["mean"].tolist() == [3, 3]


def test_two_workers_of_which_one_is_killed(plain, tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(_dask, "_SMALLEST_SHARD", 16)
    monkeypatch.setattr(_execute, "SAVE_SECONDS", 0)
    put, victims = ShardFiles.put, []

    def kills(self, shard):
        put(self, shard)
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    monkeypatch.setattr(ShardFiles, "put", kills)
    with open_pool(2, None) as pool:
        pids = list(pool.client.run(os.getpid).values())
        sockets = [x for pid in (os.getpid(), *pids) for x in psutil.Process(pid).net_connections()]
        assert {x.laddr.ip for x in sockets if x.status == "LISTEN"} == {"127.0.0.1"}
        victims.append(pids[0])
        store(study_in(tmp_path), tmp_path / "out", StoreOptions(pool, plots=False))
        assert not psutil.pid_exists(pids[0])
    assert_holds(tmp_path / "out", plain)


def test_an_unreachable_scheduler(cli, computed, monkeypatch):
    monkeypatch.setattr(_dask, "_CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli(*RUN, "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    assert (done.status, "cannot reach a Dask scheduler" in done.err) == (2, True)


def test_out_in_python(tmp_path):
    run = partial(gril.simulate, gril.envs.trap(), gril.agents.Random(), steps=5)
    for runs in (3, 8):
        with run(runs=runs, out=tmp_path) as found:
            np.testing.assert_array_equal(found["regret"], run(runs=runs)["regret"])
    with pytest.warns(UserWarning, match="keeps them all"), run(runs=4, out=tmp_path) as found:
        np.testing.assert_array_equal(found["regret"], run(runs=4)["regret"])


@pytest.mark.parametrize("values", ["[0.5, 0.6]", "[0.7]"])
def test_a_sweep_whose_input_changed(cli, computed, values):
    Path("a.toml").write_text(FILE + "[sweep]\ndiscount.gamma = [0.5]\n")
    assert cli(*RUN).status == 0
    Path("out/gril.json").write_text('{"dige')
    assert cli(*RUN).status == 0
    summary, again = (
        Path("out/summary.csv").read_text(),
        ("--set", f"sweep.discount.gamma={values}"),
    )
    Path("mine.py").write_text(MINE + "# edited\n")
    done = cli(*RUN, *again)
    assert (done.status, "a file that it reads changed" in done.err) == (2, True)
    assert Path("out/summary.csv").read_text() == summary
    assert cli(*RUN, *again, "--overwrite").status == 0


def test_code_that_calls_the_host_is_named_as_the_cause(cli, computed):
    talks = "def act(self, memory, t, key):\n        jax.debug.callback(lambda: None)"
    Path("mine.py").write_text(MINE.replace("def act(self, memory, t, key):", talks))
    small = ("--set", "runs=2", "--set", "steps=20", "--set", "metrics=[]")
    for i in "12":
        assert cli("run", "a.toml", "--part", f"{i}/2", "--out", i, *small, *FAST).status == 0
    assert "calls the host" in cli("merge", "1", "2", "--out", "joined").err
    sweep = (*RUN, *small, "--set", "sweep.seed=[0]")
    assert cli(*sweep).status == 0
    assert "calls the host" in cli(*sweep).err


def test_a_worker_with_threads_is_one_slot(plain, tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(_dask, "_SMALLEST_SHARD", 1)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": True}
    with (
        _dask.distributed.LocalCluster(
            n_workers=1, threads_per_worker=8, worker_dashboard_address="127.0.0.1:0", **local
        ) as cluster,
        open_pool(None, cluster.scheduler_address) as pool,
    ):
        study = study_in(tmp_path)
        assert list(map(len, pool.split(study, [range(48)]))) == [16] * 3
        result = complete(study, pool)
    np.testing.assert_allclose(result["regret"], plain["regret"], atol=1e-12)
    device = json.loads(result.attrs["details"])["device"]
    assert device == f"Dask workers, on {min(8, _dask.cores())} × cpu"


def test_with_workers_no_gpu_memory_is_taken_in_advance(monkeypatch):
    """JAX reads the variable when it starts, which preparing the study may make it do."""

    def prepare(experiment):
        raise LookupError(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("gril_jax._simulate.prepare", prepare)
    for workers, value in ((None, "None"), (2, "false")):
        with pytest.raises(LookupError, match=value):
            gril.simulate(gril.envs.trap(), gril.agents.Random(), steps=1, workers=workers)
