"""A study that keeps only its first runs has the intervals of one that keeps them all."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax._results import _assembling
from gril_jax._results._storage import _drafts
from gril_jax._study import _execute, _running, _shard_files, _storing, _study

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS, KEPT = 200, 24
POSTERIOR = ["posterior_truth", "posterior_entropy"]
FILE = f"""
steps = 30
runs = {RUNS}
keep_runs = {KEPT}
checkpoints = [3, 10]
metrics = ["pulls", "recent_regret"]
environments = {{ kind = "bandits", means = [[0.7, 0.4], [0.3, 0.6], [0.5, 0.55]] }}
discount = {{ kind = "geometric", gamma = 0.5 }}
agents = {{ thompson = {{}}, ucb1 = {{}}, random = {{}} }}
"""


def study(runs=RUNS, **more):
    made = gril.envs.bandits([[0.7, 0.4], [0.3, 0.6], [0.5, 0.55]])
    kinds = gril.agents
    agents = {"thompson": kinds.Thompson(), "ucb1": kinds.Ucb1(), "random": kinds.Random()}
    settings = {"steps": 30, "checkpoints": [3, 10], "metrics": ["pulls", "recent_regret"]} | more
    return gril.simulate(
        made, agents, discount=gril.discounts.Geometric(0.5), runs=runs, **settings
    )


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(_study, "_CPU_SHARD", 32)


@pytest.fixture(scope="module")
def whole():
    return study()


def same(found, expected):
    """In the columns of `expected`, since a point of a sweep also has its keys."""
    found, expected = (x[expected.columns].reset_index(drop=True) for x in (found, expected))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-9, atol=1e-11)


def assert_counts_all(result, whole, kept=KEPT):
    """It has the first runs of `whole`, and the intervals of all but for the posterior's."""
    first = whole.isel(run=slice(kept))
    for name in (name for name in first.data_vars if "run" in first[name].dims):
        np.testing.assert_allclose(result[name], first[name], atol=1e-12)
    found = gril.summarise(result)
    for source, where in (whole, "not in"), (first, "in"):
        rows = f"metric {where} {POSTERIOR}"
        same(found.query(rows), gril.summarise(source).query(rows))
    for baseline in "thompson", "random":
        rows = f"metric not in {POSTERIOR}"
        same(*(gril.compare(x, baseline=baseline).query(rows) for x in (result, whole)))


@pytest.mark.parametrize("kept", [1, KEPT, 32, RUNS - 1, RUNS, 10**6])
def test_runs_that_are_not_kept_count(kept, whole):
    assert_counts_all(study(keep_runs=kept), whole, kept)


@pytest.mark.parametrize("more", [{"truth": "each"}, {"metrics": ["value_gap"]}], ids=str)
def test_so_they_do_for_the_worst_case_and_for_a_metric_that_looks_ahead(more):
    assert_counts_all(study(keep_runs=KEPT, **more), study(**more))


def test_a_metric_of_the_posterior_that_was_asked_for_counts_all_runs(whole):
    result, rows = (
        study(keep_runs=KEPT, metrics=["posterior_entropy"]),
        "metric == 'posterior_entropy'",
    )
    same(gril.summarise(result).query(rows), gril.summarise(whole).query(rows))


@pytest.mark.parametrize("in_memory", [True, False])
def test_the_folder_has_the_same_and_does_not_grow(in_memory, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(_drafts, "_SMALL", 2**21 if in_memory else 0)
    study(keep_runs=KEPT, out=tmp_path / "a").close()
    study(5 * RUNS, keep_runs=KEPT, out=tmp_path / "b").close()
    with gril.load(tmp_path / "a") as result:
        assert result.attrs["format_version"] == 2
        assert_counts_all(result, whole)
        written = pd.read_csv(tmp_path / "a/summary.csv")
        np.testing.assert_allclose(written["low"], gril.summarise(result)["low"], rtol=1e-12)
        gril.save(result, tmp_path / "copy")
    assert_counts_all(gril.load(tmp_path / "copy"), whole)
    few, many = ((tmp_path / name / "result.nc").stat().st_size for name in "ab")
    assert many < few + 1000


def test_a_result_with_all_its_runs_keeps_the_first_format(whole):
    assert whole.attrs["format_version"] == 1


@pytest.fixture
def computed(monkeypatch):
    """The numbers of the runs that are computed."""
    numbers, blank = [], _running.Runner._blank

    def noting(runner, study, job):
        numbers.extend(getattr(job, "runs", job))
        return blank(runner, study, job)

    monkeypatch.setattr(_running.Runner, "_blank", noting)
    return numbers


@pytest.mark.parametrize(
    ("before", "kept", "again"),
    [
        ((100, KEPT), KEPT, range(100, RUNS)),
        ((10, KEPT), KEPT, range(10, RUNS)),
        ((RUNS, 8), KEPT, range(8, KEPT)),
        ((100, 8), KEPT, [*range(8, KEPT), *range(100, RUNS)]),
        ((100, 50), 50, range(100, RUNS)),
        ((100, None), 100, range(100, RUNS)),
        ((RUNS, None), RUNS, []),
        ((RUNS, KEPT), KEPT, []),
    ],
)
def test_going_on_computes_what_is_new_and_deletes_no_run(
    before, kept, again, whole, tmp_path, computed
):
    study(before[0], keep_runs=before[1], out=tmp_path).close()
    computed.clear()
    assert_counts_all(study(keep_runs=KEPT, out=tmp_path), whole, kept)
    assert sorted(computed) == list(again)
    assert not (tmp_path / "unfinished").exists()


def test_going_on_without_the_key_keeps_every_run(whole, tmp_path):
    study(keep_runs=KEPT, out=tmp_path).close()
    assert_counts_all(result := study(out=tmp_path), whole, RUNS)
    assert result.data_vars.keys() == whole.data_vars.keys()


@pytest.mark.parametrize("fewer", [10, 90])
def test_fewer_runs_leave_the_folder_as_it_is(fewer, whole, tmp_path):
    study(keep_runs=KEPT, out=tmp_path).close()
    before = (tmp_path / "result.nc").read_bytes()
    result = study(fewer, keep_runs=KEPT, out=tmp_path)
    assert_counts_all(result, whole.isel(run=slice(fewer)), KEPT)
    assert (tmp_path / "result.nc").read_bytes() == before


@pytest.mark.parametrize("pausing", [False, True])
@pytest.mark.parametrize("shards", [1, 2, 5])
def test_an_interruption_loses_no_finished_shard(
    shards, pausing, whole, tmp_path, computed, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        compute = _running.Runner.compute

        def interrupted(runner, job, *rest):
            if len(set(computed)) > 32 * shards - 16 and isinstance(job, range):
                raise KeyboardInterrupt
            return compute(runner, job, *rest)

        patch.setattr(_running.Runner, "compute", interrupted)
        patch.setattr(_execute, "SAVE_SECONDS", 0 if pausing else 60)
        study(keep_runs=KEPT, out=tmp_path)
    done = set(computed)
    computed.clear()
    assert len(list(tmp_path.rglob("*.npz"))) == min(shards, 2)  # the kept runs, and one of sums
    assert_counts_all(study(keep_runs=KEPT, out=tmp_path), whole)
    assert sorted([*done, *computed]) == list(range(RUNS))


def test_shards_reach_the_disk_while_a_longer_study_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(_shard_files, "UNSAVED_SECONDS", 0)
    compute, seen = _running.Runner.compute, []

    def looking(*arguments):
        seen.append(sorted(file.name for file in tmp_path.rglob("runs-*.npz")))
        return compute(*arguments)

    monkeypatch.setattr(_running.Runner, "compute", looking)
    study(keep_runs=KEPT, out=tmp_path).close()
    assert seen[-1] == [f"runs-0-{KEPT - 1}.npz"]


@pytest.mark.parametrize("target", [{"half_width": 0.08}, {"half_width": 0.1, "baseline": "ucb1"}])
def test_until_stops_where_it_would(target, tmp_path, monkeypatch):
    monkeypatch.setattr(_study, "_CPU_SHARD", 512)
    whole = study(10**5, until=target)
    assert whole.sizes["run"] > 512
    for _ in range(2):
        assert_counts_all(study(10**5, until=target, keep_runs=KEPT, out=tmp_path), whole)


def test_a_selection_has_all_runs_unless_it_is_by_run(whole):
    result, rows = study(keep_runs=KEPT), f"metric not in {POSTERIOR}"
    for chosen in {"agent": ["random", "thompson"]}, {"agent": "ucb1"}, {"t": [10]}, {"t": 30}:
        same(*(gril.summarise(x.sel(chosen)).query(rows) for x in (result, whole)))
    pair = {"agent": ["random", "ucb1"]}
    same(*(gril.compare(x.sel(pair), baseline="random").query(rows) for x in (result, whole)))
    same(*(gril.summarise(x.isel(run=slice(2, 20))) for x in (result, whole)))


def test_a_metric_that_the_user_has_changed_is_summarised_as_it_now_is():
    result = study(keep_runs=KEPT)
    doubled = result.assign(total_reward=2 * result["total_reward"] + 1)
    found = gril.summarise(doubled).query("metric == 'total_reward' and t == 30")
    assert set(found["runs"]) == {KEPT}
    np.testing.assert_allclose(found["mean"], doubled["total_reward"][:, 0, :, -1].mean("run"))


def test_what_needs_single_runs_says_how_many_it_has(whole):
    result = study(keep_runs=KEPT)
    same(found := gril.tails(result), gril.tails(whole.isel(run=slice(KEPT))))
    assert set(found["runs"]) == {KEPT}
    assert gril.table(result, metrics=["regret"]) == gril.table(whole, metrics=["regret"])
    assert f"posterior truth of the {KEPT} runs that were kept" in gril.table(result)


def test_with_many_agents_other_differences_come_from_the_kept_runs():
    agents = {f"a{i}": gril.agents.Ucb1(constant=0.1 + i / 10) for i in range(13)}
    result = gril.simulate(gril.envs.bandits([0.7, 0.4]), agents, steps=20, runs=64, keep_runs=16)
    assert set(gril.compare(result, baseline="a0")["runs"]) == {64}
    assert set(gril.compare(result, baseline="a5").query("agent != 'a0'")["runs"]) == {16}


@pytest.mark.parametrize("kept", [KEPT, 90])
def test_parts_merge_into_the_whole(kept, whole, cli):
    Path("a.toml").write_text(FILE.replace(f"keep_runs = {KEPT}", f"keep_runs = {kept}"))
    for i in 1, 2, 3:
        assert cli("run", "a.toml", "--part", f"{i}/3", "--out", f"p{i}", "--no-plot").status == 0
    assert cli("merge", "p3", "p1", "p2", "--out", "all", "--no-plot").status == 0
    assert_counts_all(gril.load("all"), whole, kept)


def test_workers_give_the_same(whole):
    assert_counts_all(study(keep_runs=KEPT, workers=2), whole)


def test_the_commands_work_with_it(whole, cli):
    Path("a.toml").write_text(FILE)
    assert f"{RUNS} runs" in cli("run", "a.toml", "--out", "a").out
    assert "keep_runs = 24" in Path("a/experiment.toml").read_text()
    for command in ["report", "a"], ["plot", "a", "--out", "a.png"], ["table", "a"]:
        assert cli(*command).status == 0
    assert f"{KEPT} runs" in Path("a/report.html").read_text()
    assert cli("trace", "a.toml", "--run", 150, "--out", "t").status == 0
    rewards = pd.read_csv("t/trace.csv").query("agent == 'ucb1'")["reward"]
    assert rewards.sum() == whole["total_reward"].sel(agent="ucb1", run=150, t=30).item()


def test_a_sweep_counts_all_runs_and_pairs_the_kept_ones(whole, cli):
    Path("a.toml").write_text(FILE + '[sweep]\n"discount.gamma" = [0.5, 0.8]')
    assert cli("run", "a.toml", "--out", "a", "--no-plot").status == 0
    assert cli("report", "a").status == 0
    sweep, rows = gril.load("a"), "metric == 'regret'"
    found = gril.summarise(sweep).query(f"{rows} and `discount.gamma` == 0.5")
    same(found, gril.summarise(whole).query(rows))
    assert_counts_all(sweep.sel({"discount.gamma": 0.5}), whole)
    between = gril.compare(sweep, baseline={"discount.gamma": 0.5})
    assert set(between["runs"]) == {KEPT}


def test_a_sweep_of_it_and_of_the_runs():
    sweep = gril.sweep(
        lambda runs, kept: study(runs, keep_runs=kept), {"runs": [40, 70], "kept": [8, 50]}
    )
    found = gril.summarise(sweep).query("metric == 'regret' and agent == 'ucb1' and t == 30")
    expected = [study(n)["regret"].sel(agent="ucb1", t=30).mean() for n in (40, 40, 70, 70)]
    np.testing.assert_allclose(found["mean"], expected)


@pytest.mark.parametrize("value", [0, -5, 2.5, "all", True, float("nan"), [4]])
def test_a_bad_value_is_refused(value):
    with pytest.raises(gril.InputError, match="keep_runs"):
        study(keep_runs=value)


def test_a_study_that_would_write_much_says_so_first(tmp_path, monkeypatch, computed):
    monkeypatch.setattr(_storing, "_LARGE", 10_000)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "it will write")
        with pytest.raises(UserWarning, match="keep_runs"):
            study(out=tmp_path)
        assert not computed
        study(keep_runs=100, out=tmp_path).close()


def test_with_all_runs_kept_no_digit_of_the_summary_depends_on_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_assembling, "_GROUP", 5000)  # groups of 64 runs
    study(out=tmp_path / "a").close()
    monkeypatch.setattr(_study, "_CPU_SHARD", 128)
    for runs in 75, RUNS:
        study(runs, out=tmp_path / "b").close()
    for name in "summary.csv", "differences.csv":
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
