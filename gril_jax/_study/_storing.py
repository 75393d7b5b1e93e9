"""Compute an experiment into a folder, going on from whatever the folder holds."""

import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from gril_jax._base._errors import InputError, inside, shown
from gril_jax._base._limits import format_bytes
from gril_jax._results import _dataset
from gril_jax._results._assembling import Share, Total, gather
from gril_jax._results._dataset import details_of
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._storage._drafts import write_result
from gril_jax._results._storage._folder import claim, file_names, identity_of, load_drawing
from gril_jax._results._storage._netcdf import RESULT, open_verified
from gril_jax._study._execute import Display, Pool, compute, fill_together, notify, result_in
from gril_jax._study._provenance import outline_of, versions
from gril_jax._study._shard_files import ShardFiles, check_disk
from gril_jax._study._study import Study

# Each holds a lock, and perhaps a result, as open files. A process on macOS may have only 256.
_MOST_TOGETHER = 96
_LARGE = 10**9  # bytes of a result, from which a study says what it will write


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


class StoreOptions(NamedTuple):
    pool: Pool
    overwrite: bool = False
    plots: bool = True
    part: Part | None = None
    display: Display = Display()

    @property
    def while_computing(self) -> Display:
        """The display, which at the first steps also starts to load what the plots need."""
        return self.display.also_calling(load_drawing) if self.plots else self.display


class Stored(NamedTuple):
    summary: pd.DataFrame  # of the folder's result
    smaller: xr.Dataset | None  # the result that was asked for, if the folder holds more runs


def store(study: Study, out: Path, options: StoreOptions) -> Stored:
    with _opened(study, out, options) as sink:
        return _completed(sink, options)


def store_each(
    studies: Iterable[tuple[str, Study, Path]], options: StoreOptions
) -> Iterator[Stored]:
    """Store studies that each have a title and a folder. Small ones run side by side."""
    for batch in _batches(studies, options):
        with ExitStack() as folders:
            sinks = {}
            for title, study, out in batch:
                with inside(title):
                    sinks[title] = folders.enter_context(_opened(study, out, options))
            if len(sinks) > 1:
                wanted = {title: (sink, sink.wanted) for title, sink in sinks.items()}
                fill_together(wanted, options.while_computing)
            for title, sink in sinks.items():
                with inside(title):
                    stored = _completed(sink, options)
                yield stored


def _batches(
    studies: Iterable[tuple[str, Study, Path]], options: StoreOptions
) -> Iterator[list[tuple[str, Study, Path]]]:
    """Consecutive studies that are small enough to hold in memory together."""
    batch: list[tuple[str, Study, Path]] = []
    taken = 0.0
    for title, study, out in studies:
        experiment, share = study.experiment, 1.0
        if options.pool.is_local and not experiment.until and experiment.runs <= study.shard_runs:
            size = study.class_bytes + experiment.runs * study.run_bytes
            share = max(size / study.shard_bytes, 1 / _MOST_TOGETHER)
        if batch and (taken + share > 1 or title in (x for x, *_ in batch)):
            yield batch
            batch, taken = [], 0
        batch.append((title, study, out))
        taken += share
        if taken >= 1:  # now, since asking for the next study announces it
            yield batch
            batch, taken = [], 0
    yield batch


@contextmanager
def _opened(study: Study, out: Path, options: StoreOptions) -> Iterator[ShardFiles]:
    """The study's folder, locked, with what it holds of the study."""
    experiment, part, overwrite = study.experiment, options.part, options.overwrite
    wanted = part.runs(experiment.runs) if part else range(experiment.runs)
    study.kept = max(study.kept, wanted.start + 1)  # a result has at least one run of its own
    size = len(wanted[: study.kept - wanted.start]) * study.run_bytes
    check_disk(out, study.run_bytes if experiment.until else size)
    identity = identity_of(study.digest, part, experiment.runs)
    names = file_names(study.columns.values()) + [f"{key}.npz" for key in experiment.classes]
    with (
        claim(out, identity, overwrite=overwrite, names=names) as folder,
        closing(ShardFiles(study, folder, wanted, overwrite)) as sink,
    ):
        size -= len(sink.earlier_kept) * study.run_bytes
        if size >= _LARGE and experiment.keep_runs is None:
            warnings.warn(
                f"it will write {'up to ' * bool(experiment.until)}{format_bytes(size)} to {out}. "
                "With keep_runs = 4096, say, it stores only so many runs, and still counts all",
                stacklevel=5,
            )
        yield sink


def _completed(sink: ShardFiles, options: StoreOptions) -> Stored:
    """Compute what the folder lacks, and publish its files."""
    study, folder, earlier = sink.study, sink.folder, sink.earlier
    runs, notices = compute(study, sink.wanted, sink, options.pool, options.while_computing)
    more: dict[str, Any] = {"part": options.part} if options.part else {}
    smaller, kept = None, sink.kept_of(runs)
    if len(runs) < len(sink.earlier_runs):
        message = f"{folder.path} holds {len(sink.earlier_runs):,} runs already, and keeps them all"
        warnings.warn(message, stacklevel=4)
        if len(runs) > len(sink.earlier_kept):
            smaller = result_in(sink, runs, notices, **more)
    is_same = runs == sink.earlier_runs and kept == sink.earlier_kept
    is_new = len(runs) >= len(sink.earlier_runs) and not is_same

    def write(path: Path) -> Sample:
        if not is_new:
            assert earlier is not None
            shutil.copy(folder.path / RESULT, path)
            # Its runs are summed in the same groups again, so that the summary has the same digits.
            pieces = [
                x for x in sink.costs if x.is_stored and sink.earlier_kept == sink.earlier_runs
            ]
            total = Total(earlier)
            gather((Share(None, sink.get(piece)) for piece in pieces), total, lambda _: None)
            return Sample(open_verified(path), total.sums())
        details = more | _dataset.cost_details(
            sink.used(runs), [] if earlier is None else [earlier]
        )
        if earlier is not None:
            details["versions"] = _dataset.joint_versions(
                [details_of(earlier)["versions"], versions()]
            )
        outline = outline_of(study, kept, notices, **details)
        if sink.draft:
            sample, findings = sink.draft.finish(outline, path)
        else:
            sample, findings = write_result(outline, sink.shares(runs), path)
        notify(findings)
        return sample

    summary = folder.publish(write, plots=options.plots)
    sink.clear(max(runs, sink.earlier_runs, key=len))
    folder.tidy()
    if smaller is None and len(runs) < len(sink.earlier_runs):
        whole = open_verified(folder.path / RESULT)
        smaller = _dataset.without_sums(whole).isel(run=slice(len(runs)))
        smaller.set_close(whole.close)
    return Stored(summary, smaller)
