"""Compute an experiment into a folder, going on from whatever the folder holds."""

import re
import shutil
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._core._errors import InputError, shown
from gril_jax._core._limits import format_bytes
from gril_jax._results import _dataset
from gril_jax._results._dataset import Shard, details_of, metrics_of
from gril_jax._results._storage._folder import Folder, claim, file_names, identity_of
from gril_jax._results._storage._netcdf import RESULT, open_result, open_verified, write_shards
from gril_jax._results._storage._shelf import ShardFiles
from gril_jax._study._execute import SILENT, Display, compute, notify
from gril_jax._study._provenance import outline_of
from gril_jax._study._runner import Pool
from gril_jax._study._study import Study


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
    display: Display = SILENT


def store(study: Study, out: Path, options: StoreOptions) -> tuple[pd.DataFrame, int]:
    """Returns the summary, and the number of runs that were wanted. `out` may hold more."""
    experiment, (pool, overwrite, plots, part, display) = study.experiment, options
    wanted = part.runs(experiment.runs) if part else range(experiment.runs)
    _check_disk(out, (1 if experiment.until else len(wanted)) * study.run_bytes)
    identity = identity_of(study.digest, part, experiment.runs)
    names = file_names(study.columns.values()) + [f"{key}.npz" for key in experiment.classes]
    with (
        claim(out, identity, overwrite=overwrite, names=names) as folder,
        closing(_Disk(study, folder, _earlier_result(folder, study, wanted, overwrite))) as sink,
    ):
        runs, done, notices = compute(study, wanted, sink, pool, display)
        if sink.earlier_runs > len(runs):
            message = f"{out} holds {sink.earlier_runs:,} runs already, and keeps them all"
            warnings.warn(message, stacklevel=3)

        def write(path: Path) -> None:
            if sink.earlier_runs >= len(runs):
                shutil.copy(out / RESULT, path)
            else:
                more = _dataset.cost_details(done, [] if sink.earlier is None else [sink.earlier])
                more |= {"part": part} if part else {}
                outline = outline_of(study, runs, notices, device=pool.device, **more)
                notify(write_shards(outline, (sink.get(shard.runs) for shard in done), path))
            sink.close()  # since the earlier result is about to be replaced

        summary = folder.publish(write, plots=plots)
        sink.files.clear(runs)
        folder.tidy()
    return summary, len(runs)


class _Disk:
    """The sink of a folder: the runs of its earlier result, and a file for each later shard."""

    resumable = True

    def __init__(self, study: Study, folder: Folder, earlier: xr.Dataset | None) -> None:
        self.study, self.path, self.earlier = study, folder.path, earlier
        self.files = ShardFiles(folder.shard_folder)
        self.earlier_runs = 0 if earlier is None else earlier.sizes["run"]
        self.pieces = [] if earlier is None else _dataset.pieces_of(earlier)

    def check_room(self, runs: int) -> None:
        _check_disk(self.path, (runs - self.earlier_runs) * self.study.run_bytes)

    def scan(self, within: range) -> Iterator[Shard]:
        if self.earlier is not None:
            pieces = (runs for runs in self.pieces if runs.start in within)
            yield from (_dataset.shard_of(self.earlier, runs, []) for runs in pieces)
        yield from self.files.scan(within[self.earlier_runs :])

    def put(self, shard: Shard) -> None:
        self.files.put(shard)

    def get(self, runs: range) -> Shard:
        if self.earlier is not None and runs in self.pieces:
            return _dataset.shard_of(self.earlier, runs, self.study.columns)
        return self.files.get(runs)

    def close(self) -> None:
        if self.earlier is not None:
            self.earlier.close()


def _earlier_result(
    folder: Folder, study: Study, wanted: range, overwrite: bool
) -> xr.Dataset | None:
    """The folder's result, if it is intact and holds the first of the runs that are wanted."""
    experiment, file = study.experiment, folder.path / RESULT
    if not file.exists():
        return None
    try:
        with open_result(file) as stored:
            same = stored.attrs["digest"] == study.digest
            fits = (
                details_of(stored)["versions"]["gril_jax"] == gril_jax.__version__
                and np.array_equal(stored["run"], wanted.start + np.arange(stored.sizes["run"]))
                and stored["agent"].to_numpy().tolist() == list(experiment.agents)
                and stored["truth"].to_numpy().tolist() == list(experiment.truth_names)
                and np.array_equal(stored["t"], experiment.checkpoints)
                and {*metrics_of(stored), "member"} == {*study.columns, "member"} <= set(stored)
            )
            if same and fits:
                deque(_dataset.shards_of(stored), maxlen=0)  # HDF5 checks each chunk that it reads
                return open_verified(file)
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
    """`size` is the result's. Its shards take as much again, but may be on the disk already."""
    free = shutil.disk_usage(next(x for x in (out, *out.absolute().parents) if x.exists())).free
    if size > free:
        raise InputError(
            f"the result would need {format_bytes(size)} in {out}, and {format_bytes(free)} is "
            "free; use fewer runs or checkpoints"
        )
