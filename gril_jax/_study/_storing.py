"""Compute an experiment into a folder, going on from whatever the folder holds."""

import re
import shutil
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._core._errors import DamagedError, InputError, inside, shown
from gril_jax._core._limits import format_bytes
from gril_jax._results import _dataset
from gril_jax._results._basis import Basis
from gril_jax._results._dataset import Shard, details_of, metrics_of
from gril_jax._results._storage._folder import Folder, claim, file_names, identity_of
from gril_jax._results._storage._netcdf import (
    RESULT,
    open_result,
    open_verified,
    stored_shards,
    write_shards,
)
from gril_jax._results._storage._shards import read_shard, write_shard
from gril_jax._study._execute import Display, Pool, Sink, compute, fill_together, notify
from gril_jax._study._provenance import outline_of, versions
from gril_jax._study._study import Study

# Each holds a lock, and perhaps a result, as open files. A process on macOS may have only 256.
_MOST_TOGETHER = 96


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


def store(study: Study, out: Path, options: StoreOptions) -> tuple[pd.DataFrame, int]:
    """Returns the summary, and the number of runs that were wanted. `out` may hold more."""
    with _opened(study, out, options) as sink:
        return _completed(sink, options)


def store_each(
    studies: Iterable[tuple[str, Study, Path]], options: StoreOptions
) -> Iterator[pd.DataFrame]:
    """The summaries of studies that each have a title and a folder. Small ones run side by side."""
    for batch in _batches(studies, options):
        with ExitStack() as folders:
            sinks = {}
            for title, study, out in batch:
                with inside(title):
                    sinks[title] = folders.enter_context(_opened(study, out, options))
            if len(sinks) > 1:
                fill_together({k: (x, x.wanted) for k, x in sinks.items()}, options.display)
            for title, sink in sinks.items():
                with inside(title):
                    summary, _ = _completed(sink, options)
                yield summary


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
    yield batch


@contextmanager
def _opened(study: Study, out: Path, options: StoreOptions) -> Iterator["ShardFiles"]:
    """The study's folder, locked, with what it holds of the study."""
    experiment, part, overwrite = study.experiment, options.part, options.overwrite
    wanted = part.runs(experiment.runs) if part else range(experiment.runs)
    _check_disk(out, (1 if experiment.until else len(wanted)) * study.run_bytes)
    identity = identity_of(study.digest, part, experiment.runs)
    names = file_names(study.columns.values()) + [f"{key}.npz" for key in experiment.classes]
    with (
        claim(out, identity, overwrite=overwrite, names=names) as folder,
        closing(ShardFiles(study, folder, wanted, overwrite)) as sink,
    ):
        yield sink


def _completed(sink: "ShardFiles", options: StoreOptions) -> tuple[pd.DataFrame, int]:
    """Compute what the folder lacks, and publish its files."""
    study, folder = sink.study, sink.folder
    runs, done, notices = compute(study, sink.wanted, sink, options.pool, options.display)
    if sink.earlier_runs > len(runs):
        message = f"{folder.path} holds {sink.earlier_runs:,} runs already, and keeps them all"
        warnings.warn(message, stacklevel=4)

    def write(path: Path) -> None:
        if sink.earlier_runs >= len(runs):
            shutil.copy(folder.path / RESULT, path)
        else:
            more = _dataset.cost_details(done, [] if sink.earlier is None else [sink.earlier])
            more |= {"part": options.part} if options.part else {}
            if sink.earlier is not None:
                before = details_of(sink.earlier)["versions"]
                more["versions"] = _dataset.joint_versions([before, versions()])
            outline = outline_of(study, runs, notices, **more)
            notify(write_shards(outline, (sink.get(shard.runs) for shard in done), path))
        sink.close()  # since the earlier result is about to be replaced

    summary = folder.publish(write, plots=options.plots)
    sink.clear(runs)
    folder.tidy()
    return summary, len(runs)


class ShardFiles(Sink):
    """A folder's runs: those of its earlier result, then an .npz for each later shard."""

    resumable = True

    def __init__(self, study: Study, folder: Folder, wanted: range, overwrite: bool) -> None:
        self.study, self.folder, self.wanted, self.overwrite = study, folder, wanted, overwrite
        self.earlier = earlier = _earlier_result(folder, study, wanted, overwrite)
        self.path = folder.shard_folder
        self.earlier_runs = 0 if earlier is None else earlier.sizes["run"]
        self.pieces = [] if earlier is None else _dataset.pieces_of(earlier)

    def check_room(self, runs: int) -> None:
        _check_disk(self.folder.path, (runs - self.earlier_runs) * self.study.run_bytes)

    def scan(self, within: range) -> Iterator[Shard]:
        """The stored shards that start in `within`. A file that fails its checksums is deleted."""
        if self.earlier is not None:
            pieces = (runs for runs in self.pieces if runs.start in within)
            yield from (_dataset.shard_of(self.earlier, runs, []) for runs in pieces)
        for runs in (x for x in self._ranges() if x.start in within[self.earlier_runs :]):
            try:
                shard, basis = read_shard(self._file(runs), runs)
            except DamagedError:
                warnings.warn(f"{self._file(runs)} is damaged, and is computed again", stacklevel=2)
                self._file(runs).unlink()
                continue
            if not (unlike := basis.difference(self.study.basis)):
                yield shard
            elif self.overwrite:
                self._file(runs).unlink()
            else:
                raise _cannot_go_on(self.path, unlike)

    def put(self, shard: Shard) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_shard(shard, self.study.basis, self._file(shard.runs))

    def get(self, runs: range) -> Shard:
        if self.earlier is not None and runs in self.pieces:
            return _dataset.shard_of(self.earlier, runs, self.study.columns)
        return read_shard(self._file(runs), runs)[0]

    def close(self) -> None:
        if self.earlier is not None:
            self.earlier.close()

    def clear(self, done: range) -> None:
        """Remove the shards whose runs are all among those `done`, and what a kill left."""
        for runs in self._ranges():
            if runs.start in done and runs[-1] in done:
                self._file(runs).unlink()
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    def _ranges(self) -> list[range]:
        names = (re.fullmatch(r"runs-(\d+)-(\d+)\.npz", x.name) for x in self.path.glob("*"))
        found = [range(int(name[1]), int(name[2]) + 1) for name in names if name]
        return sorted(found, key=lambda runs: (runs.start, -runs.stop))

    def _file(self, runs: range) -> Path:
        return self.path / f"runs-{runs.start}-{runs[-1]}.npz"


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
    if stored.sizes["run"] < len(wanted) and (unlike := basis.difference(study.basis)):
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
            "free; use fewer runs or checkpoints"
        )
