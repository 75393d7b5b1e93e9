"""The one loop that runs a study: its shards, and how many runs it takes to reach a `Target`.

A target's intervals are checked at a few numbers of runs, each chosen from the earlier runs alone.
So the final number depends on the seed, and on no worker, clock or restart.
"""

import datetime
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import xarray as xr

from gril_jax._core import _limits
from gril_jax._core._compiling import timed
from gril_jax._core._devices import describe, devices
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array
from gril_jax._core._settings import own_settings
from gril_jax._engine._blocks import fetch
from gril_jax._engine._driver import Engine, State, compile_together
from gril_jax._results._dataset import Notice, Shard, assemble, columns_of, cost_details
from gril_jax._results._statistics._findings import with_findings
from gril_jax._results._statistics._intervals import StudyFacts
from gril_jax._results._statistics._summary import for_stopping
from gril_jax._study import _experiment, _study
from gril_jax._study._experiment import Experiment, Target
from gril_jax._study._provenance import outline_of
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
            with own_settings(), timed() as seconds:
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
            self._ready_for = runs
            made = partial(
                Engine,
                runs=runs,
                kernel=study.experiment.kernel,
                steps=study.last,
                checkpoints=len(study.experiment.checkpoints),
                grows=bool(study.experiment.until),
            )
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
                part = slice(first, first + (len(saved[0]) if saved else together))
                # Runs of one truth go together, since they find the same members hopeless.
                order = np.argsort(truths[part], kind="stable")
                origins = streams[part][order], truths[part][order]
                state, saved = engine.thaw(saved, t) if saved else engine.start(*origins), []
                found = {
                    k: x[row].reshape(len(streams), *x.shape[3:])[part]
                    for k, x in shard.metrics.items()
                }
                state = self._run(
                    label, state, found, np.argsort(order), members[part], should_pause
                )
                if state.t <= study.last:
                    place = np.array([row, first, state.t])
                    return shard._replace(pending=(place, *engine.freeze(state)))
                first += state.runs
            first = 0
        return shard._replace(pending=())

    def _run(
        self,
        label: str,
        state: State,
        found: dict[str, Array],
        places: Array,
        members: Array,
        should_pause: Callable[[int], bool],
    ) -> State:
        """Fill in `found`, the metrics by (run, checkpoint), until the runs end or pause.

        `places` says where in `state` each of those runs is.
        """
        study, engine = self.study, self._engines[label]
        checkpoints = study.experiment.checkpoints

        def collect(c: int, read: list[dict[str, Array]]) -> None:
            column = fetch(read, places)
            for name, shape in ((x.name, x.shape) for x in study.user_columns[label]):
                if np.shape(column.get(name, ())) != (len(places), *shape):
                    raise InputError(f"metrics: a tally must read {name}, of shape {list(shape)}")
            for name, own in found.items():
                values = column.get(name, column.get(study.columns[name].stand_in, np.nan))
                # An agent may have only the first entries of a column, such as few representations.
                own[:, c][*map(slice, np.shape(values))] = values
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
                then(partial(collect, c, engine.read(state)))
                if state.t <= study.last and should_pause(0):
                    return state
        state = engine.advance(state, study.last + 1, should_pause)
        for metric in study.built_in if state.t > study.last else ():
            end = fetch(engine.read(state), places) if metric.looks_ahead else {}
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
        return describe(devices())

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


_PILOT = 256  # the runs at the first check
_GRAIN = 64  # later numbers of runs are multiples of this
_MARGIN = 1.1  # times the forecast of runs, so that the next check is most often the last
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8


def stopping_point(
    study: Study, shards_to: Callable[[int], Iterable[Shard]], tell: Callable[[str], None]
) -> tuple[int, list[Notice]]:
    """The number of runs to keep. `shards_to(n)` computes the first n, and gives their shards."""
    target, most = study.experiment.until, study.experiment.runs
    assert target
    runs, spent, before = min(_PILOT, most), 0.0, 0
    while True:
        result, seconds = _final_values(study, target, shards_to(runs), runs)
        ratio, doubtful = _shortfall(result, target)
        if ratio <= 1 and not doubtful:
            return runs, []
        state = f"an interval is {ratio:.3g} times too wide"
        if ratio <= 1:
            state = "the intervals are narrow enough, but too few runs carry some variance"
        elif ratio == math.inf:
            state = "a mean is 0 or its runs all agree, which shows no relative precision"
        needed = runs * max(_MARGIN * ratio**2, 2 if doubtful else _LEAST_GROWTH)
        if runs == most:
            more = f"; it would take about {needed:,.0f}" * (1 < ratio < math.inf)
            text = f"until was not met in all {most:,} runs: {state}{more}"
            return runs, [Notice("until_not_met", text)]
        pace, spent = (seconds - spent) / (runs - before), seconds
        left = datetime.timedelta(seconds=round(min(pace * (min(needed, most) - runs), 1e9)))
        wait = f", and {left} more at the pace so far" if pace > 0 else ""
        tell(f"After {runs:,} runs {state}. The forecast is {min(needed, most):,.0f} runs{wait}")
        before = runs
        runs = min(math.ceil(min(needed, _MOST_GROWTH * runs) / _GRAIN) * _GRAIN, most)


def _final_values(
    study: Study, target: Target, shards: Iterable[Shard], runs: int
) -> tuple[xr.Dataset, float]:
    """The target's metric at the last checkpoint, and the seconds that those runs took."""
    ends, seconds = [], 0.0
    for shard in shards:
        last = shard.metrics[target.metric][..., -1:].copy()
        ends.append(Shard(shard.runs, shard.member, {target.metric: last}))
        seconds += shard.seconds[1]
    outline = outline_of(study, range(ends[-1].runs.stop)).isel(t=[-1])
    return assemble(outline, ends).isel(run=slice(runs)), seconds


@np.errstate(divide="ignore", invalid="ignore")
def _shortfall(result: xr.Dataset, target: Target) -> tuple[float, bool]:
    """How many times too wide the widest interval is, and whether any is in doubt."""
    (mean, stderr, low, high, doubtful), exact = for_stopping(
        result, target.metric, target.baseline
    )
    if not (present := ~np.isnan(mean)).any():
        raise InputError(f"until: no agent has an interval of {target.metric} to narrow")
    rounding = 1e-11 * float(result["t"][0]) * StudyFacts.of(result).ordinary
    wanted = target.half_width or (target.relative or 0) * np.abs(mean)
    ratios = np.where(high - low <= rounding, 0, (high - low) / 2 / wanted)
    if target.relative and not columns_of(result)[target.metric].is_share:
        # A value too rare to have been met could be of any size.
        ratios[(4 * stderr <= rounding) & ~exact] = np.inf
    ratios = np.nan_to_num(ratios[present], nan=np.inf, posinf=np.inf)
    return float(ratios.max()), bool(doubtful[present].any())


class Display(NamedTuple):
    """What shows a study's progress. By default nothing does."""

    # Given the number of steps to take, it yields the function that is told of those done.
    bar: Callable[[int], AbstractContextManager[Progress]] = lambda _: nullcontext(lambda _: None)
    tell: Callable[[str], None] = lambda _: None  # is given each forecast of `until`


class Sink:
    """Keeps a study's shards in memory. `_storing.ShardFiles` keeps them in a folder."""

    resumable = False  # whether it also wants unfinished shards now and then

    def __init__(self, study: Study) -> None:
        self.study, self.shards = study, dict[range, Shard]()

    def check_room(self, runs: int) -> None:
        """Refuse if a result of so many runs would not fit."""
        needed = self.study.working_bytes + 2 * runs * self.study.run_bytes
        _limits.check_memory("the result", needed, "pass out, or use fewer runs or checkpoints")

    def scan(self, within: range) -> Iterable[Shard]:
        """Its shards that start in `within`, in order. Their metrics may be left out."""
        return sorted(self.shards.values(), key=lambda shard: shard.runs.start)

    def put(self, shard: Shard) -> None:
        if not shard.pending:
            self.shards[shard.runs] = shard

    def get(self, runs: range) -> Shard:
        return self.shards[runs]


def prepare(experiment: Experiment, twin: Study | None = None) -> Study:
    with own_settings():
        return Study(experiment, twin)


def compute(
    study: Study, wanted: range, sink: Sink, pool: Pool, display: Display
) -> tuple[range, list[Shard], list[Notice]]:
    """Compute what `sink` lacks of the runs that are `wanted`, or of as many as `until` needs.

    Returns those runs, the shards that cover them without their metrics, and `until`'s notices.
    """
    notify(study.notices)
    done, notices = list[Shard](), list[Notice]()

    def shards_to(runs: int) -> Iterator[Shard]:
        sink.check_room(runs)
        done[:] = _fill(study, wanted[:runs], sink, pool, display)
        return (sink.get(shard.runs) for shard in done)

    if study.experiment.until:
        runs, notices = stopping_point(study, shards_to, display.tell)
        wanted = wanted[:runs]
    else:
        shards_to(len(wanted))
    notify(notices)
    return wanted, done, notices


def _fill(study: Study, runs: range, sink: Sink, pool: Pool, display: Display) -> list[Shard]:
    """Make the sink cover `runs`. Each shard is put there while the next is computed."""
    done, steps_left, missing, reached = {}, {}, [], runs.start
    for shard in sink.scan(runs):
        if shard.runs.start >= reached and not (shard.pending and shard.runs.stop > runs.stop):
            missing.append(range(reached, shard.runs.start))
            done[shard.runs], reached = shard._replace(metrics={}, pending=()), shard.runs.stop
            if shard.pending:
                whole = len(shard.runs) * study.run_steps
                steps_left[shard.runs] = whole - steps_done(study, shard)
    missing.append(range(reached, runs.stop))
    if steps := sum(steps_left.values()) + sum(map(len, missing)) * study.run_steps:
        jobs: Iterator[Job] = chain(map(sink.get, steps_left), pool.split(study, missing))
        with display.bar(steps) as progress, alongside() as then:
            for shard in pool.run(study, jobs, progress, saving=sink.resumable):
                writing = then(partial(sink.put, shard))
                if shard.pending:  # its arrays are about to change
                    writing.result()
                done[shard.runs] = shard._replace(metrics={}, pending=())
    return sorted(done.values(), key=lambda shard: shard.runs.start)


def complete(study: Study, pool: Pool, display: Display = Display()) -> xr.Dataset:
    """The study's result, in memory."""
    sink = Sink(study)
    _, done, notices = compute(study, range(study.experiment.runs), sink, pool, display)
    return result_of(study, [sink.get(shard.runs) for shard in done], pool.device, notices)


def result_of(
    study: Study, shards: Sequence[Shard], device: str, notices: Sequence[Notice] = ()
) -> xr.Dataset:
    runs = range(shards[-1].runs.stop)
    outline = outline_of(study, runs, notices, device=device, **cost_details(shards))
    result = assemble(outline, shards)
    details, findings = with_findings(result)
    notify(findings)
    return result.assign_attrs(details=json.dumps(details))


def notify(notices: Iterable[Notice]) -> None:
    for notice in notices:
        warnings.warn(str(notice), stacklevel=5)  # the caller of `simulate`


@contextmanager
def alongside() -> Iterator[Callable[[Callable[[], None]], Future[None]]]:
    """Yields a function that waits for the previous task, then starts a task in another thread.

    A task's error is raised by the next call, or on leaving the context.
    """
    with ThreadPoolExecutor(1) as thread:
        latest: list[Future[None]] = []

        def then(task: Callable[[], None]) -> Future[None]:
            for earlier in latest:
                earlier.result()
            latest[:] = [thread.submit(task)]
            return latest[0]

        yield then
        for last in latest:
            last.result()
