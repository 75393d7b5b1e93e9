"""The one loop that runs a study: its shards, and how many runs it takes to reach a `Target`.

A target's intervals are checked at a few numbers of runs, each chosen from the earlier runs alone.
So the final number depends on the seed, and on no worker, clock or restart.
"""

import datetime
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import xarray as xr

from gril_jax._core import _limits
from gril_jax._core._errors import InputError
from gril_jax._core._settings import own_settings
from gril_jax._core._threads import alongside
from gril_jax._results._dataset import Notice, Shard, assemble, columns_of, cost_details
from gril_jax._results._statistics._findings import with_findings
from gril_jax._results._statistics._intervals import StudyFacts
from gril_jax._results._statistics._summary import for_stopping
from gril_jax._study._experiment import Experiment, Target
from gril_jax._study._provenance import outline_of
from gril_jax._study._running import Job, Progress, Runner, steps_done
from gril_jax._study._study import Study

SAVE_SECONDS = 60.0  # of work on a shard, after which its state is handed back to be saved


class Pool:
    """Computes shards in this process. `_dask.Cluster` computes them on workers."""

    is_local = True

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


class Missing(NamedTuple):
    """What a sink lacks of some runs."""

    done: dict[range, Shard]  # its shards among them, without their metrics
    begun: list[range]  # those of them that are unfinished
    absent: list[range]
    steps: int  # that are still to be taken

    @classmethod
    def of(cls, study: Study, runs: range, sink: Sink) -> "Missing":
        done, begun, absent, reached, steps = {}, [], [], runs.start, 0
        for shard in sink.scan(runs):
            if shard.runs.start >= reached and not (shard.pending and shard.runs.stop > runs.stop):
                absent.append(range(reached, shard.runs.start))
                done[shard.runs], reached = shard.without_runs(), shard.runs.stop
                if shard.pending:
                    begun.append(shard.runs)
                    steps += len(shard.runs) * study.run_steps - steps_done(study, shard)
        absent.append(range(reached, runs.stop))
        return cls(done, begun, absent, steps + sum(map(len, absent)) * study.run_steps)

    def jobs(self, study: Study, sink: Sink, pool: Pool) -> Iterator[Job]:
        return chain(map(sink.get, self.begun), pool.split(study, self.absent))


def _fill(study: Study, runs: range, sink: Sink, pool: Pool, display: Display) -> list[Shard]:
    """Make the sink cover `runs`. Each shard is put there while the next is computed."""
    missing = Missing.of(study, runs, sink)
    if missing.steps:
        jobs = missing.jobs(study, sink, pool)
        with display.bar(missing.steps) as progress, alongside() as then:
            for shard in pool.run(study, jobs, progress, saving=sink.resumable):
                writing = then(partial(sink.put, shard))
                if shard.pending:  # its arrays are about to change
                    writing.result()
                missing.done[shard.runs] = shard.without_runs()
    return sorted(missing.done.values(), key=lambda shard: shard.runs.start)


def fill_together(sinks: Mapping[str, tuple[Sink, range]], display: Display) -> None:
    """Compute side by side what small studies lack of some runs, so that they can be stacked.

    `sinks` are by the studies' titles. One that lacks more than a single shard is left as it is.
    """
    jobs, steps = {}, 0
    for title, (sink, runs) in sinks.items():
        missing = Missing.of(sink.study, runs, sink)
        if len(own := list(missing.jobs(sink.study, sink, Pool()))) == 1:
            jobs[title], steps = own[0], steps + missing.steps
    runner = Runner(*(sinks[title][0].study for title in jobs), titles=list(jobs))
    with display.bar(steps) if jobs else nullcontext(lambda _: None) as progress:
        unfinished = set(jobs)
        while unfinished:
            shards = runner.compute_each(list(jobs.values()), progress, SAVE_SECONDS)
            jobs = dict(zip(jobs, shards, strict=True))
            for title, shard in zip(jobs, shards, strict=True):
                if title in unfinished and shard.ran_on:
                    sinks[title][0].put(shard)
                if not shard.pending:
                    unfinished.discard(title)


def complete(study: Study, pool: Pool, display: Display = Display()) -> xr.Dataset:
    """The study's result, in memory."""
    sink = Sink(study)
    _, done, notices = compute(study, range(study.experiment.runs), sink, pool, display)
    return result_of(study, [sink.get(shard.runs) for shard in done], notices)


def result_of(study: Study, shards: Sequence[Shard], notices: Sequence[Notice] = ()) -> xr.Dataset:
    runs = range(shards[-1].runs.stop)
    outline = outline_of(study, runs, notices, **cost_details(shards))
    result = assemble(outline, shards)
    details, findings = with_findings(result)
    notify(findings)
    return result.assign_attrs(details=json.dumps(details))


def notify(notices: Iterable[Notice]) -> None:
    for notice in notices:
        warnings.warn(str(notice), stacklevel=5)  # the caller of `simulate`
