"""Compute an experiment into a folder, going on from whatever the folder holds."""

import math
import re
import shutil
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._base._errors import DamagedError, InputError, inside, shown
from gril_jax._base._limits import format_bytes
from gril_jax._results import _dataset
from gril_jax._results._assembling import Share, gather
from gril_jax._results._basis import Basis
from gril_jax._results._dataset import Shard, details_of, metrics_of
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import RunSums, held_by
from gril_jax._results._storage._folder import Folder, claim, file_names, identity_of, load_drawing
from gril_jax._results._storage._netcdf import (
    RESULT,
    open_result,
    open_verified,
    stored_shards,
    write_result,
)
from gril_jax._results._storage._shards import read_shard, write_shard
from gril_jax._study._execute import Display, Pool, compute, fill_together, notify, result_in
from gril_jax._study._provenance import outline_of, versions
from gril_jax._study._sink import Piece, Sink
from gril_jax._study._study import Study

# Each holds a lock, and perhaps a result, as open files. A process on macOS may have only 256.
_MOST_TOGETHER = 96
UNSAVED_SECONDS = 10.0  # from a study's start, in which finished shards wait in memory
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
def _opened(study: Study, out: Path, options: StoreOptions) -> Iterator["ShardFiles"]:
    """The study's folder, locked, with what it holds of the study."""
    experiment, part, overwrite = study.experiment, options.part, options.overwrite
    wanted = part.runs(experiment.runs) if part else range(experiment.runs)
    study.kept = max(study.kept, wanted.start + 1)  # a result has at least one run of its own
    size = len(wanted[: study.kept - wanted.start]) * study.run_bytes
    _check_disk(out, study.run_bytes if experiment.until else size)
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


def _completed(sink: "ShardFiles", options: StoreOptions) -> Stored:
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
            shares = (Share(None, sink.get(piece)) for piece in pieces)
            return Sample(open_verified(path), gather(earlier, shares, lambda _: None))
        details = more | _dataset.cost_details(
            sink.used(runs), [] if earlier is None else [earlier]
        )
        if earlier is not None:
            details["versions"] = _dataset.joint_versions(
                [details_of(earlier)["versions"], versions()]
            )
        sample, findings = write_result(
            outline_of(study, kept, notices, **details), sink.shares(runs), path
        )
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


class ShardFiles(Sink):
    """A folder's runs: those of its earlier result, and an .npz for each later shard."""

    resumable = True

    def __init__(self, study: Study, folder: Folder, wanted: range, overwrite: bool) -> None:
        super().__init__(study)
        self.folder, self.wanted, self.path = folder, wanted, folder.shard_folder
        self.earlier = _earlier_result(folder, study, wanted, overwrite)
        self.earlier_kept = self.earlier_runs = range(0)
        self._saves_from = -math.inf if self._files() else time.monotonic() + UNSAVED_SECONDS
        if self.earlier is not None:
            self._list_earlier(self.earlier)
        for runs, is_kept in self._files():
            if runs.start in wanted:
                self._list_file(runs, is_kept, overwrite)

    def _list_earlier(self, earlier: xr.Dataset) -> None:
        self.earlier_kept = self.earlier_runs = _dataset.runs_of(earlier)
        self.study.kept = max(self.study.kept, self.earlier_kept.stop)  # no stored run is deleted
        costless = Shard(range(0), np.empty((0, 0), np.int32), {})  # its details have the costs
        for runs in _dataset.pieces_of(earlier, self.study.shard_runs):
            self.costs[Piece(runs, True, is_stored=True)] = costless
        if sums := held_by(earlier):
            self.earlier_runs = sums.runs
            if self._suffice(sums):
                self.costs[Piece(sums.runs, False, is_stored=True)] = costless

    def _list_file(self, runs: range, is_kept: bool, overwrite: bool) -> None:
        """A file that fails its checksums is deleted."""
        file = self._file(runs, is_kept)
        try:
            shard, basis = read_shard(file, runs)
        except DamagedError:
            warnings.warn(f"{file} is damaged, and is computed again", stacklevel=2)
            file.unlink()
            return
        if unlike := basis.difference(self.study.basis):
            if not overwrite:
                raise _cannot_go_on(self.path, unlike)
            file.unlink()
        elif self._suffice(shard.sums) if shard.sums else self._needed() <= shard.metrics.keys():
            self.costs[self.piece_of(shard)] = shard.without_runs()

    def _needed(self) -> set[str]:
        return self.study.columns.keys() - self.study.skimmed

    def _suffice(self, sums: RunSums) -> bool:
        """Whether they have all that this study sums, which another `until` may change."""
        return self._needed() <= sums.own.keys() and set(self.study.pairs) <= set(sums.pairs)

    def check_room(self, runs: int) -> None:
        _check_disk(self.folder.path, (runs - len(self.earlier_kept)) * self.study.run_bytes)

    def get(self, piece: Piece) -> Shard:
        if not piece.is_stored:
            return self._shards.get(piece) or read_shard(self._file(*piece[:2]), piece.runs)[0]
        assert self.earlier is not None
        if sums := not piece.is_kept and held_by(self.earlier):
            return _dataset.shard_with(sums)
        return _dataset.shard_of(self.earlier, piece.runs, self.study.columns)

    def _save(self, piece: Piece, shard: Shard) -> None:
        """A study that ends within seconds writes its runs only once, into its result."""
        self._shards[piece] = shard
        held = sum(len(x.runs) for x in self._shards if x.is_kept) * self.study.run_bytes
        if shard.pending or held > self.study.held_bytes or time.monotonic() > self._saves_from:
            self._write_held()

    def _write_held(self) -> None:
        self._saves_from = -math.inf
        for piece in list(self._shards):
            self.folder.check_lock()
            self.path.mkdir(parents=True, exist_ok=True)
            write_shard(self._shards[piece], self.study.basis, self._file(*piece[:2]))
            del self._shards[piece]

    def _delete(self, piece: Piece) -> None:
        if not self._shards.pop(piece, None):
            self._file(*piece[:2]).unlink()

    def close(self) -> None:
        with suppress(OSError, InputError):  # shards are left only after another error
            self._write_held()
        if self.earlier is not None:
            self.earlier.close()

    def clear(self, done: range) -> None:
        """Remove the shards whose runs are all among those `done`, and what a kill left."""
        for runs, is_kept in self._files():
            if runs.start in done and runs[-1] in done:
                self._file(runs, is_kept).unlink()
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        self._shards.clear()

    def _files(self) -> list[tuple[range, bool]]:
        """Each file's runs, and whether those are kept."""
        names = (re.fullmatch(r"(runs|sums)-(\d+)-(\d+)\.npz", x.name) for x in self.path.glob("*"))
        return [(range(int(x[2]), int(x[3]) + 1), x[1] == "runs") for x in names if x]

    def _file(self, runs: range, is_kept: bool) -> Path:
        return self.path / f"{'runs' if is_kept else 'sums'}-{runs.start}-{runs[-1]}.npz"


def _earlier_result(
    folder: Folder, study: Study, wanted: range, overwrite: bool
) -> xr.Dataset | None:
    """The folder's result, if it is intact and holds the first of the runs that are wanted."""
    file = folder.path / RESULT
    if not file.exists():
        return None
    try:
        with open_result(file) as stored:
            _check_fit(stored, study, wanted, file)
            deque(stored_shards(stored), maxlen=0)
    except DamagedError:
        warnings.warn(f"{file} is damaged, and is computed again", stacklevel=2)
        return None
    except InputError:
        if not overwrite:
            raise
        return None
    return open_verified(file)


def _check_fit(stored: xr.Dataset, study: Study, wanted: range, file: Path) -> None:
    """Refuse a stored result that is not the beginning of the study's."""
    experiment, basis = study.experiment, Basis.of(details_of(stored))
    fits = (
        stored.attrs["digest"] == study.digest
        and basis.gril_jax == gril_jax.__version__
        and np.array_equal(stored["run"], wanted.start + np.arange(stored.sizes["run"]))
        and stored["agent"].to_numpy().tolist() == list(experiment.agents)
        and stored["truth"].to_numpy().tolist() == list(experiment.truth_names)
        and np.array_equal(stored["t"], experiment.checkpoints)
        and {*metrics_of(stored), "member"} == {*study.columns, "member"} <= set(stored)
    )
    if not fits:
        raise InputError(
            f"{file} is a selection of this experiment, or from another version of gril_jax, so it "
            "cannot be extended; choose another folder, or replace it with --overwrite"
        )
    adds = Sample(stored).runs < len(wanted) or stored["run"][-1] < min(study.kept, wanted.stop) - 1
    if adds and (unlike := basis.difference(study.basis)):
        raise _cannot_go_on(file, unlike)


def _cannot_go_on(stored: Path, unlike: str) -> InputError:
    return InputError(
        f"the runs in {stored} and those that would be added are made with {unlike}. To start "
        "afresh, choose another folder, or give --overwrite"
    )


def _check_disk(out: Path, size: int) -> None:
    """Refuse a result of `size` bytes that cannot fit. Its shards may be on the disk already."""
    free = shutil.disk_usage(next(x for x in (out, *out.absolute().parents) if x.exists())).free
    if size > free:
        raise InputError(
            f"the result would need {format_bytes(size)} in {out}, and {format_bytes(free)} is "
            "free; set keep_runs, or use fewer checkpoints"
        )
