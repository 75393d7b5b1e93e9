"""A stored or open result is never lost, and never mixed with another."""

import copy
import errno
import fcntl
import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._results._storage import _locking, _merging, _opened
from gril_jax._study import _storing
from gril_jax._study._execute import Display, Pool, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._storing import Part, StoreOptions, store
from gril_jax.planning._solvers import PomdpSolver
from tests.support import script


def stored(out, runs=8, gap=0.3, made=None, **options):
    made = made or gril.envs.bandits([0.9, 0.9 - gap])
    experiment = Experiment.of(made, gril.agents.Random(), steps=20, runs=runs, checkpoints=[])
    store(prepare(experiment), out, StoreOptions(Pool(), plots=False, **options))
    return gril.load(out)


def regrets(result):
    return result["regret"].to_numpy()


@pytest.mark.parametrize("plots", [True, False])
def test_the_figures_code_loads_beside_the_steps_and_only_for_plots(tmp_path, monkeypatch, plots):
    events = []

    @contextmanager
    def bar(steps):
        yield events.append

    monkeypatch.setattr(_storing, "load_drawing", lambda: events.append("load"))
    arms = gril.envs.bandits([0.9, 0.6])
    study = prepare(Experiment.of(arms, gril.agents.Random(), steps=20, runs=8))
    store(study, tmp_path, StoreOptions(Pool(), plots=plots, display=Display(bar)))
    assert ("load" in events) == (tmp_path / "regret.png").exists() == plots
    assert sum(steps for steps in events if steps != "load") == 20 * 8


def test_it_also_loads_beside_studies_that_run_together(tmp_path, monkeypatch):
    loads = []
    monkeypatch.setattr(_storing, "load_drawing", lambda: loads.append("load"))
    arms, agent = gril.envs.bandits([0.9, 0.6]), gril.agents.Random()
    points = [
        (name, prepare(Experiment.of(arms, agent, steps=20, runs=8, seed=seed)), tmp_path / name)
        for seed, name in enumerate("ab")
    ]
    assert len(list(_storing.store_each(points, StoreOptions(Pool())))) == 2
    assert loads


def test_an_open_result_outlives_its_folder(tmp_path):
    first = stored(tmp_path / "a")
    before, twin = regrets(first), copy.deepcopy(first)
    stored(tmp_path / "a", gap=0.8, overwrite=True).close()
    others = [gril.load(tmp_path / "a") for _ in range(130)]  # more than xarray keeps open
    shutil.rmtree(tmp_path / "a")
    np.testing.assert_array_equal([regrets(first), regrets(twin)], [before] * 2)
    assert regrets(others[0]).mean() > 2 * before.mean()


@pytest.mark.parametrize("how", ["closed", "pickled", "one too many", "copied over"])
def test_a_result_that_cannot_keep_its_file_says_when_it_has_changed(how, tmp_path, monkeypatch):
    monkeypatch.setattr(_opened, "_MOST_HELD", 0 if how == "one too many" else 999)
    result = stored(tmp_path / "a")
    before = regrets(result)
    if how == "closed":
        result.close()
    if how == "pickled":
        result = pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(regrets(result), before)
    stored(tmp_path / "b", gap=0.8).close()
    (shutil.copy if how == "copied over" else shutil.move)(
        tmp_path / "b/result.nc", tmp_path / "a/result.nc"
    )
    with pytest.raises(gril.InputError, match="has changed since it was opened"):
        regrets(result)


def test_a_file_that_another_program_holds_is_not_damaged(tmp_path):
    stored(tmp_path, runs=64).close()
    job = f"""
        made, agent = gril.envs.bandits([0.9, 0.9 - 0.3]), gril.agents.Random()
        out = {str(tmp_path)!r}
        left_open = gril.simulate(made, agent, steps=20, runs=8, checkpoints=[], out=out)
    """
    with h5py.File(tmp_path / "result.nc", "r+"):
        script(job)
    assert gril.load(tmp_path).sizes["run"] == 64


def test_a_file_that_another_program_is_changing_is_left_alone(tmp_path):
    stored(tmp_path, runs=64).close()
    with h5py.File(tmp_path / "result.nc", "r+") as file:
        file["regret"][0, 0, 0, 0] = 5
        with pytest.raises(gril.InputError, match="another program is changing it"):
            stored(tmp_path)


def interrupted(out, monkeypatch, **settings):
    """Leave a finished shard, and no result."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gril_jax._study._storing.write_result", raising(KeyboardInterrupt()))
        stored(out, **settings)


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize("finished", [True, False])
def test_an_error_of_the_disk_is_not_damage(finished, tmp_path, monkeypatch):
    stored(tmp_path, runs=64).close() if finished else interrupted(tmp_path, monkeypatch, runs=64)
    files = {x: x.read_bytes() for x in tmp_path.rglob("*.n*")}
    read, failing = Path.read_bytes, raising(OSError(errno.EIO, "Input/output error"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(_opened.Reader, "readinto", failing)
        patch.setattr(Path, "read_bytes", lambda x: failing() if x.suffix == ".npz" else read(x))
        stored(tmp_path, runs=8)
    assert files == {x: x.read_bytes() for x in tmp_path.rglob("*.n*")}


def another_jax(patch):
    patch.setattr(jax, "__version__", "0.10.99")
    return "different versions of JAX"


def another_search(patch):
    """As when another BLAS rounds otherwise, and the search ends with other bounds."""
    optimum = PomdpSolver.optimum

    def looser(*args):
        found = optimum(*args)
        return found.replace(upper=found.upper + 1e-3)

    patch.setattr(PomdpSolver, "optimum", looser)
    return "different plans or comparators"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", [another_jax, another_search])
def test_runs_of_unlike_nodes_are_not_joined(change, tmp_path, monkeypatch):
    made = gril.envs.tiger(members=1)
    whole, begun, first, second = (tmp_path / x for x in ("whole", "begun", "1", "2"))
    stored(whole, made=made).close()
    stored(first, made=made, part=Part(1, 2)).close()
    interrupted(begun, monkeypatch, made=made)
    words = change(monkeypatch)
    stored(second, made=made, part=Part(2, 2)).close()
    with pytest.raises(gril.InputError, match=words):
        _merging.merge([first, second], tmp_path / "merged", overwrite=False)
    for folder in whole, begun:
        with pytest.raises(gril.InputError, match=words):
            stored(folder, runs=16, made=made)
    assert stored(whole, made=made).sizes["run"] == 8  # which adds no run
    assert stored(begun, runs=16, made=made, overwrite=True).sizes["run"] == 16


def test_a_merge_records_every_version(tmp_path, monkeypatch):
    stored(tmp_path / "1", part=Part(1, 2)).close()
    ours = np.__version__
    monkeypatch.setattr(np, "__version__", "2.99")
    stored(tmp_path / "2", part=Part(2, 2)).close()
    _merging.merge([tmp_path / "1", tmp_path / "2"], tmp_path / "all", overwrite=False, plots=False)
    assert f'"numpy": "{ours}, 2.99"' in gril.load(tmp_path / "all").attrs["details"]


KILLED_ELSEWHERE = """
    import errno, fcntl, os, pathlib, socket
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks")
    fcntl.flock, socket.gethostname = flock, lambda: "another-node"
    from gril_jax._results._storage import _locking
    _locking.LEASE_SECONDS = 0.5
    with _locking.locked(pathlib.Path({!r})):
        os._exit(0)
"""


@pytest.mark.parametrize("answer", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_job_goes_on_and_a_live_one_is_left_alone(
    answer, tmp_path, monkeypatch
):
    script(KILLED_ELSEWHERE.format(str(tmp_path)))
    assert "another-node" in (tmp_path / ".gril.lease").read_text()
    monkeypatch.setattr(fcntl, "flock", raising(OSError(answer, "no locks")))
    monkeypatch.setattr(_locking, "LEASE_SECONDS", 0.5)
    with _locking.locked(tmp_path) as check:
        with pytest.raises(gril.InputError, match=r"is writing to .*\.gril\.lease"):
            stored(tmp_path)
        check()
