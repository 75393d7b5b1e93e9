"""A result that is written while its runs are computed is the one that a single shard gives."""

import errno
import shutil

import numpy as np
import pytest
import xarray as xr

import gril_jax as gril
from gril_jax._results import _dataset
from gril_jax._results._storage import _drafts, _folder
from gril_jax._results._storage._merging import merge
from gril_jax._study import _execute, _running, _shard_files, _study
from gril_jax._study._execute import Pool, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._storing import Part, StoreOptions, store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS, SHARD = 75, 16


def stored(out, runs=RUNS, pool=None, part=None, **more):
    """Two agents, two truths, and a metric with an axis of its own."""
    arms = gril.envs.bandits([[0.7, 0.4], [0.3, 0.6]])
    agents = {"ucb1": gril.agents.Ucb1(), "random": gril.agents.Random()}
    settings = {"steps": 30, "checkpoints": [3, 10], "metrics": ["pulls"], "truth": "each"} | more
    experiment = Experiment.of(arms, agents, runs=runs, **settings)
    store(prepare(experiment), out, StoreOptions(pool or Pool(), plots=False, part=part))
    return out


def assert_same(out, expected):
    with gril.load(out) as found, gril.load(expected) as whole:
        xr.testing.assert_equal(found, whole)
        details = [details_but_times(x) for x in (found, whole)]
    assert details[0] == details[1]
    for name in "summary.csv", "differences.csv":
        assert (out / name).read_text() == (expected / name).read_text()
    assert not (out / "unfinished").exists()


def details_but_times(result):
    details = _dataset.details_of(result)
    assert details.pop("run_seconds") > 0
    del details["compile_seconds"]
    return details


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def computed(whole, monkeypatch):
    """The runs that are computed, in shards of `SHARD` runs that each fill a part of a chunk."""
    runs, compute = [], _running.Runner.compute

    def noting(runner, job, *rest):
        shard = compute(runner, job, *rest)
        runs.extend(() if shard.pending else shard.runs)
        return shard

    monkeypatch.setattr(_study, "_CPU_SHARD", 2 * SHARD)
    monkeypatch.setattr(_drafts, "_CHUNK", 128)
    monkeypatch.setattr(_shard_files, "UNSAVED_SECONDS", np.inf)
    monkeypatch.setattr(_running.Runner, "compute", noting)
    return runs


def after_each_shard(monkeypatch, call):
    put = _shard_files.ShardFiles.put

    def putting(sink, shard):
        put(sink, shard)
        call(sink, shard)

    monkeypatch.setattr(_shard_files.ShardFiles, "put", putting)


def test_a_short_study_holds_no_shard_and_writes_each_once(whole, computed, tmp_path, monkeypatch):
    held = []
    after_each_shard(monkeypatch, lambda sink, _: held.append(len(sink._shards)))
    monkeypatch.setattr(_shard_files, "write_shard", lambda *_: pytest.fail("an .npz was written"))
    assert_same(stored(tmp_path), whole)
    assert held == [0] * 5


def test_a_longer_study_saves_its_first_shards_too(whole, computed, tmp_path, monkeypatch):
    files = []

    def look(sink, shard):
        files.append(len(list(tmp_path.rglob("runs-*.npz"))))
        if len(files) == 2:
            sink._saves_from = 0

    after_each_shard(monkeypatch, look)
    monkeypatch.setattr(_shard_files, "read_shard", lambda *_: pytest.fail("an .npz was read"))
    assert_same(stored(tmp_path), whole)
    assert files == [0, 0, 3, 4, 4]


@pytest.mark.parametrize("moment", ["computing", "finishing", "publishing"])
def test_an_interruption_loses_no_run_of_the_draft(moment, whole, computed, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "computing":
            after_each_shard(patch, lambda _, shard: shard.runs.start == SHARD and interrupt())
        elif moment == "finishing":
            patch.setattr(_drafts, "append_checksum", interrupt)
        else:
            patch.setattr(_folder, "summary_of", interrupt)
        stored(tmp_path)
    assert {x.suffix for x in (tmp_path / "unfinished").rglob("*.*")} == {".npz"}
    computed.clear()
    assert_same(stored(tmp_path), whole)
    assert computed == list(range(2 * SHARD, RUNS) if moment == "computing" else [])


def test_no_run_is_taken_from_a_draft_that_could_not_be_written(
    whole, computed, tmp_path, monkeypatch
):
    add = _drafts.Draft.add

    def failing(draft, shares):
        if draft.missing_runs.start == 2 * SHARD:
            raise OSError(errno.ENOSPC, "No space left on device")
        add(draft, shares)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(_drafts.Draft, "add", failing)
        stored(tmp_path)
    assert [x.name for x in (tmp_path / "unfinished").rglob("*.*")] == ["runs-32-47.npz"]
    assert_same(stored(tmp_path), whole)


def test_a_draft_that_a_kill_has_left_takes_no_room(whole, computed, tmp_path, monkeypatch):
    left = tmp_path / "killed"
    with monkeypatch.context() as patch:
        after_each_shard(
            patch, lambda _, x: x.runs.start == 4 * SHARD and shutil.copytree(tmp_path / "a", left)
        )
        stored(tmp_path / "a")
    (draft,) = left.rglob("*.partial")
    usage, size = shutil.disk_usage(tmp_path), draft.stat().st_size
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if draft.exists() else size)
    )
    assert_same(stored(left), whole)


def test_shards_in_any_order(whole, computed, tmp_path):
    class Shuffling(Pool):
        def split(self, study, missing):
            shards = super().split(study, missing)
            return [shards[i] for i in (1, 0, 4, 3, 2)]

    assert_same(stored(tmp_path, pool=Shuffling()), whole)


def test_shards_that_pause(whole, computed, tmp_path, monkeypatch):
    monkeypatch.setattr(_execute, "SAVE_SECONDS", 0)
    assert_same(stored(tmp_path), whole)


@pytest.mark.parametrize("before", [{"runs": 21}, {"keep_runs": 21}, {"runs": 40, "keep_runs": 5}])
def test_a_result_grows(before, whole, computed, tmp_path):
    stored(tmp_path, **before)
    assert_same(stored(tmp_path), whole)


def test_the_parts_of_a_job_array(whole, computed, tmp_path):
    parts = [stored(tmp_path / str(i), part=Part(i, 2)) for i in (1, 2)]
    merge(parts, tmp_path / "all", overwrite=False, plots=False)
    assert_same(tmp_path / "all", whole)
