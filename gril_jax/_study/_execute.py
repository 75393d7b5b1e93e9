"""The one loop that runs a study: it computes the shards that a sink lacks."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import xarray as xr

from gril_jax._base._settings import own_settings
from gril_jax._base._threads import alongside
from gril_jax._results._assembling import in_memory
from gril_jax._results._dataset import Notice, Shard, cost_details
from gril_jax._results._statistics._sums import RunSums
from gril_jax._study._experiment import Experiment
from gril_jax._study._provenance import outline_of
from gril_jax._study._running import Job, Progress, Runner
from gril_jax._study._sink import Missing, Piece, Sink
from gril_jax._study._stopping import stopping_point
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


class Display(NamedTuple):
    """What shows a study's progress. By default nothing does."""

    # Given the number of steps to take, it yields the function that is told of those done.
    bar: Callable[[int], AbstractContextManager[Progress]] = lambda _: nullcontext(lambda _: None)
    tell: Callable[[str], None] = lambda _: None  # is given each forecast of `until`

    def also_calling(self, call: Callable[[], object]) -> "Display":
        """The same display, which also makes this `call` whenever steps are done."""

        @contextmanager
        def bar(steps: int) -> Iterator[Progress]:
            with self.bar(steps) as show:

                def progress(done: int) -> None:
                    show(done)
                    call()

                yield progress

        return self._replace(bar=bar)


def prepare(experiment: Experiment, twin: Study | None = None) -> Study:
    with own_settings():
        return Study(experiment, twin)


def compute(
    study: Study, wanted: range, sink: Sink, pool: Pool, display: Display
) -> tuple[range, list[Notice]]:
    """Compute what `sink` lacks of the runs that are `wanted`, or of as many as `until` needs.

    Returns those runs, and `until`'s notices.
    """
    notify(study.notices)
    if not (target := study.experiment.until):
        _fill(wanted, sink, pool, display)
        return wanted, []

    def at_the_end(shard: Shard) -> RunSums:
        if shard.sums:
            return shard.sums.at_the_end()
        last = {target.metric: shard.metrics[target.metric][..., -1:]}
        return RunSums.of(shard._replace(metrics=last), study.columns, study.pairs)

    def sums_to(runs: int) -> tuple[RunSums, float]:
        _fill(wanted[:runs], sink, pool, display)
        pieces = sink.counted(wanted[:runs])
        each = (at_the_end(sink.get(piece).cut(own)) for piece, own in pieces.items())
        return reduce(operator.add, each), sum(sink.costs[x].seconds[1] for x in pieces)

    runs, notices = stopping_point(study, sums_to, display.tell)
    notify(notices)
    return wanted[:runs], notices


def _jobs(missing: Missing, sink: Sink, pool: Pool) -> Iterator[Job]:
    return chain(map(sink.get, missing.begun), pool.split(sink.study, missing.absent))


def _fill(runs: range, sink: Sink, pool: Pool, display: Display) -> None:
    """Make the sink cover `runs`. Each shard is put there while the next is computed."""
    sink.check_room(len(sink.kept_of(runs)))
    summed = set[Piece]()
    while (missing := sink.missing(runs)).steps:
        jobs = _jobs(missing, sink, pool)
        with display.bar(missing.steps) as progress, alongside() as then:
            for shard in pool.run(sink.study, jobs, progress, saving=sink.resumable):
                if shard.sums:
                    then(partial(sink.put_joined, shard, summed))
                elif not shard.pending:
                    then(partial(sink.put, shard))
                elif sink.resumable:  # its arrays are about to change, so it is saved first
                    then(partial(sink.put, shard)).result()


def fill_together(sinks: Mapping[str, tuple[Sink, range]], display: Display) -> None:
    """Compute side by side what small studies lack of some runs, so that they can be stacked.

    `sinks` are by the studies' titles.
    """
    missing = {title: sink.missing(runs) for title, (sink, runs) in sinks.items()}
    if not (steps := sum(x.steps for x in missing.values())):
        return
    waiting = {title: _jobs(x, sinks[title][0], Pool()) for title, x in missing.items()}
    with display.bar(steps) as progress:
        while jobs := {title: job for title, own in waiting.items() if (job := next(own, None))}:
            runner = Runner(*(sinks[title][0].study for title in jobs), titles=list(jobs))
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
    return result_in(sink, *compute(study, range(study.experiment.runs), sink, pool, display))


def result_in(sink: Sink, runs: range, notices: Sequence[Notice] = (), **more: Any) -> xr.Dataset:
    """The result of these `runs`, in memory. `more` joins its details."""
    more = cost_details(sink.used(runs)) | more
    outline = outline_of(sink.study, sink.kept_of(runs), notices, **more)
    sample, findings = in_memory(outline, sink.shares(runs, summing=False))
    notify(findings)
    return sample.result


def notify(notices: Iterable[Notice]) -> None:
    for notice in notices:
        warnings.warn(str(notice), stacklevel=5)  # the caller of `simulate`
