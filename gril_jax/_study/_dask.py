"""Compute shards on a Dask cluster. Workers need gril_jax, and no shared disk."""

import logging
import os
import pickle
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import cloudpickle
import distributed
import jax
import numpy as np

import gril_jax
from gril_jax._base._errors import InputError
from gril_jax._base._limits import core_ids, cores, power_of_two
from gril_jax._base._settings import own_settings
from gril_jax._compiling._devices import devices
from gril_jax._results._dataset import Shard
from gril_jax._study import _execute
from gril_jax._study._running import Job, Progress, Runner, steps_done
from gril_jax._study._study import Study

_HOST = "127.0.0.1"
_CONNECT_SECONDS = 5
_SMALLEST_SHARD = 64
_ON_WORKERS = "Dask workers, on "


@contextmanager
def local(workers: int) -> Iterator[_execute.Pool]:
    """A cluster on this machine. Each worker gets its share of the cores, or one GPU."""
    on = devices()
    gpus = [] if on[0].platform == "cpu" else [device.id for device in on]
    if gpus and workers > len(gpus):
        raise InputError(f"workers is {workers}, and there are {len(gpus)} GPUs; each needs one")
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            memory_limit=0,
            host=_HOST,
            dashboard_address=f"{_HOST}:0",
            worker_dashboard_address=f"{_HOST}:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(_SharePlugin(workers, gpus))
        yield Cluster(client)


@contextmanager
def joined(address: str) -> Iterator[_execute.Pool]:
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        if not client.nthreads():
            warnings.warn(f"the scheduler at {address} has no workers yet; waiting", stacklevel=2)
        client.register_plugin(_ThreadsPlugin(), name="gril-threads")
        yield Cluster(client)


class Cluster(_execute.Pool):
    is_local = False

    def __init__(self, client: Any) -> None:
        self.client = client

    def split(self, study: Study, missing: list[range]) -> list[range]:
        """Shards as large as the workers' devices allow, but at least two for each worker."""
        platforms = set(self.client.run(_platform).values()) or {"cpu"}
        most = min(map(study.shard_runs_on, platforms))
        share = sum(map(len, missing)) // (2 * self._slots())
        smallest = max(_SMALLEST_SHARD // len(study.experiment.truth_names), 1)
        study.shard_runs = min(most, power_of_two(max(share, smallest)))
        return super().split(study, missing)

    def run(
        self, study: Study, jobs: Iterable[Job], progress: Progress, *, saving: bool = False
    ) -> Iterator[Shard]:
        """Yields shards. Each returns its state after `SAVE_SECONDS`, so little can be lost."""
        study.plan_ahead()
        name, waiting = f"gril-{uuid.uuid4().hex}", iter(jobs)
        sent: dict[Any, tuple[str | None, int]] = {}  # by future: its worker, and the steps before
        self.client.register_plugin(_StudyPlugin(cloudpickle.dumps(study)), name=name)
        running = distributed.as_completed(loop=self.client.loop)

        def submit(job: Job) -> None:
            task = (_compute, name, _versions(), _BoxedJob(job), _execute.SAVE_SECONDS)
            # Dask would give a worker a task for each of its threads, while another had none.
            load = Counter(worker for worker, _ in sent.values())
            worker = min(self.client.nthreads(), key=load.__getitem__, default=None)
            place = {"workers": [worker], "allow_other_workers": True} if worker else {}
            future = self.client.submit(*task, pure=False, **place)
            sent[future] = worker, steps_done(study, job)
            running.add(future)

        try:
            for job in islice(waiting, 2 * self._slots()):
                submit(job)
            for future in running:
                shard = future.result()
                progress(steps_done(study, shard) - sent.pop(future)[1])
                yield shard
                if shard.pending:
                    submit(shard)
                for job in islice(waiting, max(2 * self._slots() - len(sent), 0)):
                    submit(job)
        except distributed.KilledWorker:
            raise OSError("one shard killed several workers; they may need more memory") from None
        except CancelledError:
            raise OSError("the Dask scheduler was lost; run the same command to resume") from None
        finally:
            if self.client.status == "running":
                self.client.cancel(list(sent))
                self.client.unregister_worker_plugin(name)

    def _slots(self) -> int:
        """How many shards run at once: one on each worker, however many threads it has."""
        return max(len(self.client.nthreads()), 1)


class _BoxedJob:
    """Keeps Dask from taking a shard apart in search of futures."""

    def __init__(self, job: Job) -> None:
        self.job = job


class _StudyPlugin(distributed.WorkerPlugin):
    """Sends the study, with its plans, once to each worker, even one that starts later."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def setup(self, worker: Any) -> None:
        self.lock = threading.Lock()  # a running study changes which steps' plans it holds

    @cached_property
    def runner(self) -> Runner:
        """One runner serves all of a worker's tasks, so that a user's code is traced once."""
        with own_settings():
            study: Study = pickle.loads(self.pickled)
        study.check_copy()
        return Runner(study)


class _ThreadsPlugin(distributed.WorkerPlugin):
    """Makes a worker's one shard use as many cores as the worker has threads."""

    def setup(self, worker: Any) -> None:
        if "JAX_NUM_CPU_DEVICES" not in os.environ:
            with suppress(RuntimeError):  # JAX has started there already
                jax.config.update("jax_num_cpu_devices", min(worker.state.nthreads, cores()))


class _SharePlugin(distributed.WorkerPlugin):
    """Gives each local worker its share of the cores, or its own GPU."""

    def __init__(self, workers: int, gpus: list[int]) -> None:
        self.workers, self.gpus = workers, gpus
        self.core_ids, self.cores_each = core_ids(), max(cores() // workers, 1)

    def setup(self, worker: Any) -> None:
        place = worker.name % self.workers
        mine = np.array_split(self.core_ids, self.workers)[place].tolist() or self.core_ids
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, mine)
        with suppress(RuntimeError):  # the user's script may have started JAX when it was imported
            jax.config.update("jax_num_cpu_devices", self.cores_each)
            if self.gpus:
                jax.config.update("jax_cuda_visible_devices", str(self.gpus[place]))
            else:
                jax.config.update("jax_platforms", "cpu")


def _platform() -> str:
    return str(devices()[0].platform)


def _versions() -> str:
    return f"gril_jax {gril_jax.__version__} and JAX {jax.__version__}"


def _compute(name: str, versions: str, boxed: _BoxedJob, save_after: float) -> Shard:
    if versions != _versions():
        raise InputError(f"a worker has {_versions()}, and this process has {versions}")
    plugin: Any = distributed.get_worker().plugins[name]
    with plugin.lock:
        shard = plugin.runner.compute(boxed.job, lambda _: None, save_after)
    ran_on = ((*used[:2], _ON_WORKERS + used[2].removeprefix(_ON_WORKERS)) for used in shard.ran_on)
    return shard._replace(ran_on=tuple(dict.fromkeys(ran_on)))
