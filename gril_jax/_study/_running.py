"""Take shards from checkpoint to checkpoint. Agents and studies that can be stacked go together."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import jax
import numpy as np

from gril_jax._base._arrays import Array
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError
from gril_jax._base._settings import own_settings
from gril_jax._base._threads import alongside
from gril_jax._compiling._jit import timed
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Checkpoints, Engine, Reading, State, compile_together
from gril_jax._engine._run import Setup
from gril_jax._results._dataset import Paused, Shard
from gril_jax._results._statistics._sums import RunSums
from gril_jax._study import _experiment, _study
from gril_jax._study._study import Study

Progress: TypeAlias = Callable[[int], None]  # is told how many more steps, over all runs, are done
Job: TypeAlias = range | Shard  # runs to start, or a shard to go on with
ShouldPause: TypeAlias = Callable[[int], bool]  # is told the same


@dataclass
class _Task:
    """One agent's runs in one shard."""

    study: Study
    label: str
    title: str  # in errors
    setup: Setup
    streams: Array
    truths: Array  # as indices into the setup's
    metrics: dict[str, Array]  # the shard's for this agent, by (run, checkpoint)
    paused: Paused | None  # None once it is done
    skims: bool  # whether it skips the study's `skimmed` columns
    ran_on: tuple[str, str] | None = None  # the kernel and the device

    def record(self, part: slice, checkpoint: int, read: dict[str, Array]) -> None:
        """Put what the runs in `part` have `read` in its place."""
        for column in self.study.user_columns[self.label]:
            if column.name not in read or read[column.name].shape[1:] != column.shape:
                shape = list(column.shape)
                raise InputError(f"metrics: a tally must read {column.name}, of shape {shape}")
        for name, own in self.metrics.items():
            values = read.get(name, read.get(self.study.columns[name].stand_in or name, np.nan))
            # An agent may have only the first entries of a column, such as few representations.
            own[part, checkpoint][*map(slice, np.shape(values))] = values
        for run in np.flatnonzero(np.isnan(read.get("posterior_entropy", 0)))[:1]:
            experiment = self.study.experiment
            truth = self.truths[part][run]
            raise InputError(
                f"{self.title}: its posterior is NaN by step {experiment.checkpoints[checkpoint]:,}"
                f", in a run of the truth {experiment.truths.names[truth]}. It may have refuted "
                "every member"
            )

    def finish(self, part: slice, end: dict[str, Array]) -> None:
        """Complete the metrics that need all checkpoints. `end` was read after the last step."""
        metrics = {name: values[part] for name, values in self.metrics.items()}
        for metric in self.study.built_in:
            agent = self.study.experiment.agents[self.label]
            metric.finish(self.study.problem, agent, metrics, end)


class Runner:
    """Computes shards of one study, or of several side by side. `titles` name those in errors."""

    def __init__(self, *studies: Study, titles: Sequence[str] = ("",)) -> None:
        self._studies, self._titles = studies, titles
        self._engines: dict[Hashable, list[tuple[list[int], Engine]]] = {}  # and their tasks
        self._most_runs = 0  # of a shard so far
        # The arrays of each study's last shard, if only its sums were kept. Filling new memory
        # costs a tenth of such a shard's time.
        self._spare: dict[Study, dict[str, np.ndarray]] = {}

    def compute(self, job: Job, progress: Progress, save_after: float = math.inf) -> Shard:
        """The shard, which is still `pending` if it takes over `save_after` seconds."""
        return self.compute_each([job], progress, save_after)[0]

    def compute_each(
        self, jobs: Sequence[Job], progress: Progress, save_after: float = math.inf
    ) -> list[Shard]:
        """The same, with a job for each study."""
        deadline = time.monotonic() + save_after

        def should_pause(steps: int) -> bool:
            progress(steps)
            return time.monotonic() > deadline

        shards = list(map(self._blank, self._studies, jobs))
        try:
            with own_settings(), timed() as seconds:
                tasks = list(map(_tasks_of, self._studies, self._titles, shards))
                for stacked, engine in self._stacks([x for own in tasks for x in own]):
                    if not _go_on(stacked, engine, should_pause):
                        break
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(
                "the device ran out of memory. Stop other programs on it, run fewer at once with "
                "--part, use a smaller class or search depth, or choose --device cpu"
            ) from error
        each = np.array([seconds.compiling, seconds.running]) / len(shards)
        return list(map(partial(self._after, seconds=each), self._studies, shards, tasks))

    def _blank(self, study: Study, job: Job) -> Shard:
        """The job as a shard. In memory, a checkpoint's values of all runs lie side by side."""
        if isinstance(job, Shard):
            return job
        experiment = study.experiment
        _, members = _experiment.assign(experiment, job)
        shape = (len(experiment.agents), len(experiment.checkpoints), *members.shape)
        is_kept = job.start < study.kept
        metrics = self._spare.pop(study, {})
        if is_kept or any(x.shape[2] != len(job) for x in metrics.values()):
            metrics = {}
        metrics = metrics or {
            name: np.moveaxis(_unfilled(shape, column), 1, 3)
            for name, column in study.columns.items()
            if is_kept or name not in study.skimmed
        }
        pending = tuple(Paused(agent) for agent in range(len(experiment.agents)))
        return Shard(
            job, experiment.truths.recorded(members), metrics, pending=pending, is_kept=is_kept
        )

    def _after(self, study: Study, shard: Shard, tasks: list[_Task], seconds: Array) -> Shard:
        """The shard once its `tasks` have worked on it."""
        ran = [(task.label, *task.ran_on) for task in tasks if task.ran_on]
        shard = shard._replace(
            pending=tuple(task.paused for task in tasks if task.paused),
            seconds=np.add(seconds, shard.seconds).tolist(),
            ran_on=tuple(dict.fromkeys([*shard.ran_on, *ran])),
        )
        if shard.pending or shard.is_kept or not tasks:
            return shard
        self._spare[study] = shard.metrics
        return shard.without_runs()._replace(sums=RunSums.of(shard, study.columns, study.pairs))

    def _stacks(self, tasks: list[_Task]) -> list[tuple[list[_Task], Engine]]:
        """The tasks that go together, with their engine, which is compiled."""
        alike: dict[tuple[Work, Hashable], list[_Task]] = {}
        for task in tasks:
            assert task.paused
            so_far = task.paused._replace(agent=0, state=tuple(x.shape for x in task.paused.state))
            course = (
                so_far,
                task.skims,
                len(task.streams),
                task.study.experiment.checkpoints.tobytes(),
            )
            alike.setdefault((self._work(task), course), []).append(task)
        stacks, new = [], []
        for (work, _), group in alike.items():
            key = work, tuple(task.title for task in group)
            setups, titles = [task.setup for task in group], key[1]
            if key not in self._engines:
                self._engines[key] = list(Engine.for_each(setups, titles, work))
                new += [engine for _, engine in self._engines[key]]
            elif any(task.study.draws_truths for task in group):
                for indices, engine in self._engines[key]:
                    engine.use([setups[i] for i in indices])
            stacks += [([group[i] for i in x], engine) for x, engine in self._engines[key]]
        compile_together(new)
        return stacks

    def _work(self, task: _Task) -> Work:
        study, experiment = task.study, task.study.experiment
        truths = len(experiment.truth_names)
        runs = min(experiment.runs, study.shard_runs) * truths
        if experiment.until:  # blocks made for the most runs would be nearly all padding at first
            runs = self._most_runs = max(self._most_runs, len(task.streams))
        checkpoints, in_all = len(experiment.checkpoints), experiment.runs * truths
        return Work(runs, study.last, checkpoints, in_all, experiment.kernel)


def _unfilled(shape: tuple[int, ...], column: Column) -> np.ndarray:
    """Every number will be written, but for entries that an agent lacks. Zeros cost nothing."""
    return np.full(shape + column.shape, np.nan) if column.shape else np.zeros(shape)


def _tasks_of(study: Study, title: str, shard: Shard) -> list[_Task]:
    if not shard.pending:
        return []
    streams, members = (x.ravel() for x in _experiment.assign(study.experiment, shard.runs))
    setups, truths = study.setups_for(streams, members)
    labels, skims = list(setups), shard.metrics.keys() != study.columns.keys()
    tasks = []
    for paused in shard.pending:
        label = labels[paused.agent]
        own = {
            k: x[paused.agent].reshape(len(streams), *x.shape[3:]) for k, x in shard.metrics.items()
        }
        named = f"{title}{': ' * bool(title)}agents.{label}"
        tasks.append(_Task(study, label, named, setups[label], streams, truths, own, paused, skims))
    return tasks


def _go_on(tasks: list[_Task], engine: Engine, should_pause: ShouldPause) -> bool:
    """Run stacked tasks, on as many runs at once as `SHARD_BYTES` allows. False if they paused."""
    so_far = [task.paused for task in tasks if task.paused]
    (_, first, t, saved_by, state), runs = so_far[0], len(tasks[0].streams)
    kernel = f"{engine.name} for a {engine.platform}"
    together = max(_study.SHARD_BYTES // (engine.run_bytes * engine.block), 1) * engine.block
    # What another kernel saved has another layout, so those runs start again.
    saved = [np.concatenate(x) for x in zip(*(x.state for x in so_far), strict=True)]
    saved = saved if saved_by == kernel else []
    for task in tasks:
        task.ran_on = engine.name, engine.device
    while first < runs:
        part = slice(first, first + (len(state[0]) if saved else together))
        origins = (
            np.concatenate([getattr(x, k)[part] for x in tasks]) for k in ("streams", "truths")
        )
        now, saved = engine.thaw(saved, t) if saved else engine.start(*origins), []
        now = _run(tasks, part, engine, now, should_pause)
        if now.t <= tasks[0].study.last:
            frozen = zip(*(np.split(x, len(tasks)) for x in engine.freeze(now)), strict=True)
            for task, before, own in zip(tasks, so_far, frozen, strict=True):
                task.paused = Paused(before.agent, first, now.t, kernel, own)
            return False
        first += now.runs // len(tasks)
    for task in tasks:
        task.paused = None
    return True


def _run(
    tasks: list[_Task], part: slice, engine: Engine, state: State, should_pause: ShouldPause
) -> State:
    """Fill in the metrics of the runs in `part`, until they end or pause."""
    steps, last = tasks[0].study.experiment.checkpoints.tolist(), tasks[0].study.last
    each = state.runs // len(tasks)

    def by_task(reading: Reading) -> Iterator[tuple[_Task, dict[str, Any]]]:
        columns = reading()
        for k, task in enumerate(tasks):
            yield task, jax.tree.map(itemgetter(slice(k * each, (k + 1) * each)), columns)

    def collect(readings: dict[int, Reading]) -> None:
        for checkpoint, reading in readings.items():
            for task, own in by_task(reading):
                task.record(part, checkpoint, own)

    # The last reading is in full, since it shows a posterior that has become NaN.
    skimmed = len(steps) - 1 if tasks[0].skims else 0
    with alongside() as then:
        checkpoints = Checkpoints(steps, lambda some: then(partial(collect, some)), skimmed)
        state = engine.advance(state, last + 1, should_pause, checkpoints)
    if state.t > last:
        looks_ahead = any(metric.looks_ahead for x in tasks for metric in x.study.built_in)
        for task, end in by_task(engine.read(state) if looks_ahead else dict):
            task.finish(part, end)
    return state


def steps_done(study: Study, job: Job) -> int:
    """The steps that a job has taken so far, over all its agents, truths and runs."""
    if not isinstance(job, Shard):
        return 0
    left = sum((job.member.size - x.first) * study.last for x in job.pending)
    begun = sum(len(x.state[0]) * (x.t - 1) for x in job.pending if x.state)
    return len(job.runs) * study.run_steps - left + begun
