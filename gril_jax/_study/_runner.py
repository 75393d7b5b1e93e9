"""Compute shards of a study's runs, each to its end or until it is time to save its state."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import jax
import numpy as np

from gril_jax._core._compiling import devices
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array
from gril_jax._core._timing import alongside, timed
from gril_jax._engine import _devices
from gril_jax._engine._driver import Engine, State, compile_together, fetch
from gril_jax._results._dataset import Shard
from gril_jax._study import _experiment, _study
from gril_jax._study._study import Study

Progress: TypeAlias = Callable[[int], None]  # is told how many more steps, over all runs, are done
Job: TypeAlias = range | Shard  # runs to start, or a shard to go on with


class Runner:
    def __init__(self, study: _study.Study) -> None:
        self.study = study
        self._engines: dict[str, Engine] = {}
        self._ready_for = 0  # the number of runs that the engines were compiled for

    def compute(self, job: Job, progress: Progress, save_after: float = math.inf) -> Shard:
        """The shard, which is still `pending` if it takes over `save_after` seconds."""
        deadline = time.monotonic() + save_after

        def should_pause(steps: int) -> bool:
            progress(steps)
            return time.monotonic() > deadline

        try:
            with jax.enable_x64(True), timed() as seconds:
                shard = self._continue(
                    job if isinstance(job, Shard) else self._blank(job), should_pause
                )
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(
                "the device ran out of memory. Stop other programs on it, run fewer at once with "
                "--part, use a smaller class or search depth, or choose --device cpu"
            ) from error
        compiling, running = shard.seconds
        return shard._replace(seconds=(compiling + seconds.compiling, running + seconds.running))

    def _blank(self, runs: range) -> Shard:
        experiment = self.study.experiment
        _, members = _experiment.assign(experiment, runs)
        shape = (len(experiment.agents), *members.shape, len(experiment.checkpoints))
        metrics = {k: np.full(shape + x.shape, np.nan) for k, x in self.study.columns.items()}
        return Shard(runs, members - experiment.truths.is_random, metrics)

    def _continue(self, shard: Shard, should_pause: Callable[[int], bool]) -> Shard:
        """Run one agent after another, each on as many runs at once as `SHARD_BYTES` allows."""
        study = self.study
        streams, members = (x.ravel() for x in _experiment.assign(study.experiment, shard.runs))
        setups, truths = study.setups_for(streams, members)
        # Under `until`, blocks made for the most runs would be nearly all padding at first.
        expected = len(shard.runs) if study.experiment.until else study.experiment.runs
        if (runs := min(expected, study.shard_runs) * len(shard.member)) > self._ready_for:
            self._ready_for, steps = runs, math.inf if study.experiment.until else study.last
            made = partial(Engine, runs=runs, kernel=study.experiment.kernel, steps=steps)
            self._engines = {name: made(setup, name) for name, setup in setups.items()}
            compile_together(self._engines.values())
        place, *saved = shard.pending or [np.array([0, 0, 1])]
        begun, first, t = place.tolist()
        for row, (label, setup) in list(enumerate(setups.items()))[begun:]:
            engine = self._engines[label]
            engine.use(setup)
            if shard.kernels[-1:] != (using := ((label, engine.name),)):
                # What another kernel saved has another layout, so those runs start again.
                shard, saved = shard._replace(kernels=shard.kernels + using), []
            together = (
                max(_study.SHARD_BYTES // (engine.run_bytes * engine.block), 1) * engine.block
            )
            while first < len(streams):
                part = slice(first, first + together)
                state = (
                    engine.thaw(saved, t) if saved else engine.start(streams[part], truths[part])
                )
                part, saved = slice(first, first + state.runs), []
                found = {
                    k: x[row].reshape(len(streams), *x.shape[3:])[part]
                    for k, x in shard.metrics.items()
                }
                state = self._run(label, state, found, members[part], should_pause)
                if state.t <= study.last:
                    place = np.array([row, first, state.t])
                    return shard._replace(pending=(place, *engine.freeze(state)))
                first = part.stop
            first = 0
        return shard._replace(pending=())

    def _run(
        self,
        label: str,
        state: State,
        found: dict[str, Array],
        members: Array,
        should_pause: Callable[[int], bool],
    ) -> State:
        """Fill in `found`, the metrics by (run, checkpoint), until the runs end or pause."""
        study, engine = self.study, self._engines[label]
        checkpoints = study.experiment.checkpoints

        def collect(c: int, read: list[dict[str, Array]], runs: int) -> None:
            column = fetch(read, runs)
            for name, shape in ((x.name, x.shape) for x in study.user_columns[label]):
                if np.shape(column.get(name, ())) != (runs, *shape):
                    raise InputError(f"metrics: a tally must read {name}, of shape {list(shape)}")
            for name, own in found.items():
                own[:, c] = column.get(name, column.get(study.columns[name].stand_in, np.nan))
            for run in np.flatnonzero(np.isnan(column.get("posterior_entropy", 0)))[:1]:
                raise InputError(
                    f"agents.{label}: its posterior is NaN by step {checkpoints[c]:,}, in a run of "
                    f"the truth {study.experiment.truths.names[members[run]]}. It may have refuted "
                    "every member"
                )

        with alongside() as then:
            for c in range(np.searchsorted(checkpoints, state.t), len(checkpoints)):
                state = engine.advance(state, int(checkpoints[c]) + 1, should_pause)
                if state.t <= checkpoints[c]:
                    return state
                then(partial(collect, c, engine.read(state), state.runs))
                if state.t <= study.last and should_pause(0):
                    return state
        ahead = [metric for metric in study.built_in if metric.looks_ahead]
        state = engine.advance(state, study.last + 1, should_pause)
        for metric in ahead if state.t > study.last else ():
            end = fetch(engine.read(state), state.runs)
            metric.finish(study.problem, study.experiment.agents[label], found, end)
        return state


def steps_done(study: _study.Study, job: Job) -> int:
    """The steps that a job has taken so far, over all its agents, truths and runs."""
    if not isinstance(job, Shard):
        return 0
    if not job.pending:
        return len(job.runs) * study.run_steps
    (row, first, t), streams, *_ = job.pending
    return int((row * job.member.size + first) * study.last + len(streams) * (t - 1))


SAVE_SECONDS = 60.0  # of work on a shard, after which its state is handed back to be saved


class Pool:
    """Computes shards in this process. `_dask.Cluster` computes them on workers."""

    @property
    def device(self) -> str:
        return _devices.describe(devices())

    def split(self, study: Study, missing: list[range]) -> list[range]:
        """Divide the `missing` runs into the runs of each shard."""
        size = study.shard_runs
        return [runs[i : i + size] for runs in missing for i in range(0, len(runs), size)]

    def run(
        self, study: Study, jobs: Iterable[Job], progress: Progress, *, saving: bool = False
    ) -> Iterator[Shard]:
        """Yields each finished shard, and if `saving` its state every `SAVE_SECONDS` too."""
        runner, save_after = Runner(study), SAVE_SECONDS if saving else math.inf
        for job in jobs:
            yield (shard := runner.compute(job, progress, save_after))
            while shard.pending:
                yield (shard := runner.compute(shard, progress, save_after))
