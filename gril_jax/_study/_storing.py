"""Compute an experiment into a folder, going on from whatever the folder holds."""

import re
import shutil
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._results._dataset import Shard, details_of, metrics_of, outline, runs_of, shards_of
from gril_jax._results._storage._folder import Folder, claim, file_names, part_mark
from gril_jax._results._storage._netcdf import RESULT, open_fresh, open_result, write_shards
from gril_jax._results._storage._shelf import Shelf
from gril_jax._study._execute import notify
from gril_jax._study._pool import Pool
from gril_jax._study._provenance import header
from gril_jax._study._runner import Job, Progress, steps_done
from gril_jax._study._stopping import stopping_point
from gril_jax._study._study import Study
from gril_jax._support._alongside import alongside
from gril_jax._support._errors import InputError, shown
from gril_jax._support._limits import format_bytes


class Part(NamedTuple):
    """One of `of` nearly equal stretches of an experiment's runs, counted from 1."""

    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"--part is {shown(text)}; it must be I/N, with I from 1 to N")
        return cls(int(found[1]), int(found[2]))

    def runs(self, total: int) -> range:
        if self.of > total:
            raise InputError(f"--part has {self.of:,} parts, and there are only {total:,} runs")
        return range(total * (self.number - 1) // self.of, total * self.number // self.of)


class Storing(NamedTuple):
    pool: Pool
    overwrite: bool = False
    plots: bool = True
    part: Part | None = None
    # Given the steps to take, it yields what to tell of progress.
    bar: Callable[[int], AbstractContextManager[Progress]] = lambda _: nullcontext(lambda _: None)
    tell: Callable[[str], None] = lambda _: None  # is given each forecast of `until`


def store(study: Study, out: Path, how: Storing) -> tuple[pd.DataFrame, int]:
    """Returns the summary, and the runs that were wanted.

    Each shard goes to the disk while the next is computed.
    """
    experiment, part = study.experiment, how.part
    wanted = part.runs(experiment.runs) if part else range(experiment.runs)
    mark = study.digest + (f" {part_mark(*part)} of {experiment.runs}" if part else "")
    _check_disk(out, (1 if experiment.until else len(wanted)) * study.run_bytes)
    names = file_names(study.columns.values()) + [f"{key}.npz" for key in experiment.classes]
    with claim(out, mark, overwrite=how.overwrite, names=names) as folder, ExitStack() as stack:
        notify(study.notices)
        held, shelf = _held(folder, study, wanted, how.overwrite), Shelf(folder.shelf)
        reached, notices = wanted.start, list[str]()
        if held is not None:
            reached = runs_of(stack.enter_context(held)).stop

        def shards_to(runs: int) -> Iterator[Shard]:
            _check_disk(out, (runs - reached) * study.run_bytes)
            yield from () if held is None else shards_of(held.isel(run=slice(runs)))
            for shard in _fill(study, shelf, range(reached, runs), how) if runs > reached else ():
                yield shelf.get(shard.runs)

        if experiment.until:
            runs, notices = stopping_point(study, shards_to, how.tell)
            wanted = range(runs)
            notify(notices)
        if held is not None and reached >= wanted.stop:
            if held.sizes["run"] > len(wanted):
                notify([f"{out} holds {held.sizes['run']:,} runs already, and keeps them all"])
            copy = partial(shutil.copy, out / RESULT)
            return folder.publish(copy, plots=how.plots), len(wanted)

        done = _fill(study, shelf, range(reached, wanted.stop), how)
        seconds = np.sum([shard.seconds for shard in done], axis=0)
        kernels = [pair for shard in done for pair in shard.kernels]
        if held is not None:
            seconds += [details_of(held)[key] for key in ("compile_seconds", "run_seconds")]
            kernels += details_of(held)["kernels"].items()
        head = header(study, seconds, kernels, how.pool.device)
        head.details["notices"] += notices
        if part:
            head.details["part"] = part

        def shards() -> Iterator[Shard]:
            yield from () if held is None else shards_of(held)
            stack.close()
            yield from (shelf.get(shard.runs) for shard in done)

        summary = folder.publish(
            lambda path: notify(write_shards(outline(head, wanted), shards(), path)),
            plots=how.plots,
        )
        shelf.clear(wanted)
        folder.tidy()
        return summary, len(wanted)


def _fill(study: Study, shelf: Shelf, runs: range, how: Storing) -> list[Shard]:
    """Make the shelf cover `runs`. Returns the shards that do, without their arrays."""
    done, begun, missing, reached = {}, {}, [], runs.start
    for shard in shelf.sound(runs):
        if shard.runs.start >= reached and not (shard.pending and shard.runs.stop > runs.stop):
            missing.append(range(reached, shard.runs.start))
            done[shard.runs], reached = shard._replace(metrics={}, pending=()), shard.runs.stop
            if shard.pending:
                begun[shard.runs] = len(shard.runs) * study.run_steps - steps_done(study, shard)
    missing.append(range(reached, runs.stop))
    jobs: Iterator[Job] = chain(map(shelf.get, begun), how.pool.cut(study, missing))
    steps = sum(begun.values()) + sum(map(len, missing)) * study.run_steps
    if not steps:
        return list(done.values())
    with how.bar(steps) as progress, alongside() as then:
        for shard in how.pool.run(study, jobs, progress, saving=True):
            writing = then(partial(shelf.put, shard))
            if shard.pending:  # its arrays are about to change
                writing.result()
            done[shard.runs] = shard._replace(metrics={}, pending=())
    return sorted(done.values(), key=lambda shard: shard.runs.start)


def _held(folder: Folder, study: Study, wanted: range, overwrite: bool) -> xr.Dataset | None:
    """The folder's result, if it is sound and holds the first of the runs that are wanted."""
    experiment, file = study.experiment, folder.path / RESULT
    if not file.exists():
        return None
    try:
        with open_result(file) as held:
            same = held.attrs["digest"] == study.digest
            fits = (
                details_of(held)["versions"]["gril_jax"] == gril_jax.__version__
                and np.array_equal(held["run"], wanted.start + np.arange(held.sizes["run"]))
                and held["agent"].to_numpy().tolist() == list(experiment.agents)
                and held["truth"].to_numpy().tolist() == list(experiment.truth_names)
                and np.array_equal(held["t"], experiment.checkpoints)
                and {*metrics_of(held), "member"} == {*study.columns, "member"} <= set(held)
            )
            if same and fits:
                deque(shards_of(held), maxlen=0)  # a file with no seal still has these sums
                return open_fresh(file)
    except (OSError, InputError) as error:
        if isinstance(error, InputError) and "damaged" not in str(error) and not overwrite:
            raise
        warnings.warn(f"{file} cannot be read, and is computed again", stacklevel=2)
        return None
    if not overwrite:
        raise InputError(
            f"{file} is a selection of this experiment, or from another version of gril_jax, so it "
            "cannot be extended; choose another folder, or replace it with --overwrite"
        )
    return None


def _check_disk(out: Path, size: int) -> None:
    """The result alone, since shards that would double it may be there already."""
    free = shutil.disk_usage(next(x for x in (out, *out.absolute().parents) if x.exists())).free
    if size > free:
        raise InputError(
            f"the result would need {format_bytes(size)} in {out}, and {format_bytes(free)} is free; "
            "use fewer runs or checkpoints"
        )
