"""Write a result.nc a shard at a time."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from gril_jax._base._limits import power_of_two
from gril_jax._results import _dataset
from gril_jax._results._assembling import Share, Total, completed, gather, in_memory
from gril_jax._results._dataset import AXES, Notice, Shard
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._storage._netcdf import (
    append_checksum,
    deferring_errors,
    open_verified,
    write_hdf5,
    write_netcdf,
)

_SMALL = 2**21  # numbers of a result that is put together in memory, and written at once
_CHUNK = 2**14  # numbers that are stored, and checked, together
_CHUNK_ENTRIES = 64  # the most along a metric's own axis, such as the actions of `pulls`


def write_result(
    outline: xr.Dataset, shares: Iterable[Share], path: Path
) -> tuple[Sample, list[Notice]]:
    """Fill `outline` with shards that cover its runs. Also gives the notices that they lead to."""
    if _dataset.numbers_per_run(outline) * outline.sizes["run"] <= _SMALL:
        sample, notices = in_memory(outline, shares)
        write_netcdf(sample.result, path)
        return sample, notices
    with closing(Draft(outline, path)) as draft:
        draft.add(shares)
        return draft.finish(outline, path)


class Draft:
    """A result.nc that gets its runs in their order, and its details last."""

    def __init__(self, outline: xr.Dataset, path: Path) -> None:
        """Of the `outline`'s details it needs only the metrics."""
        self.missing_runs = _dataset.runs_of(outline)
        self._first_run = self.missing_runs.start
        self._path = path
        self._metrics = list(_dataset.columns_of(outline))
        self._total = Total(outline)
        write_hdf5(outline, path)
        with deferring_errors(path, "r+") as disk, h5netcdf.File(disk, "r+") as file:
            for name in self._metrics:
                _create(file, name, _dataset.axes_of(outline, name), np.float64)
            _create(file, "member", AXES[1:3], np.int32)
        self._content = io.FileIO(path)  # stays readable once the file is moved or deleted

    def close(self) -> None:
        self._content.close()

    def add(self, shares: Iterable[Share]) -> None:
        """If this fails, the runs that were added before may be lost too."""
        with deferring_errors(self._path, "r+") as disk, h5py.File(disk, "r+") as file:
            stored = {name: file[name] for name in (*self._metrics, "member")}

            def keep(shard: Shard) -> None:
                disk.check()
                place = self._place_of(shard.runs)
                stored["member"][:, place] = shard.member
                for name, values in shard.metrics.items():
                    for agent, some in _rows_of_chunks(stored[name]):
                        stored[name][agent, :, place, some] = values[agent, :, :, some]
                self.missing_runs = self.missing_runs[len(shard.runs) :]

            gather(shares, self._total, keep)

    def read(self, runs: range) -> Shard:
        """Runs that were added. In memory, a checkpoint's values of all runs lie side by side."""
        place, metrics = self._place_of(runs), {}
        with h5py.File(self._content, "r") as file:
            for name in self._metrics:
                stored = file[name]
                agents, truths, _, checkpoints, *own = stored.shape
                by_checkpoint = np.empty((agents, checkpoints, truths, len(runs), *own))
                metrics[name] = np.moveaxis(by_checkpoint, 1, 3)
                for agent, some in _rows_of_chunks(stored):
                    metrics[name][agent, :, :, some] = stored[agent, :, place, some]
            return Shard(runs, file["member"][:, place], metrics)

    def _place_of(self, runs: range) -> slice:
        return slice(runs.start - self._first_run, runs.stop - self._first_run)

    def finish(self, outline: xr.Dataset, path: Path) -> tuple[Sample, list[Notice]]:
        """Move it to `path`, with the `outline`'s details. Also gives the notices of its runs."""
        assert not self.missing_runs
        self._path.replace(path)
        _append(xr.Dataset(attrs=outline.attrs), path)
        sums, axes = self._total.sums(), {"agent", "truth", "t"}
        with open_verified(path) as stored:
            sample, notices = completed(stored, sums)
            added = sample.result.drop_vars(stored.variables.keys() - axes)
        _append(added.drop_encoding().drop_vars(axes), path)
        append_checksum(path)
        return Sample(open_verified(path), sums), notices


def _append(more: xr.Dataset, path: Path) -> None:
    with deferring_errors(path, "r+") as disk:
        more.to_netcdf(disk, "a", engine="h5netcdf")


def _rows_of_chunks(metric: h5py.Dataset) -> Iterator[tuple[int, slice]]:
    """An agent and some checkpoints at a time, in the order in which HDF5 is fastest."""
    agents, _, _, checkpoints, *_ = metric.shape
    step = metric.chunks[3]
    for agent, first in itertools.product(range(agents), range(0, checkpoints, step)):
        yield agent, slice(first, first + step)


def _create(file: h5netcdf.File, name: str, axes: tuple[str, ...], dtype: Any) -> None:
    """A variable that is chunked for reading one checkpoint at a time."""
    sizes = {axis: dimension.size for axis, dimension in file.dimensions.items()}
    chunk = {"agent": 1} | {x: min(sizes[x], _CHUNK_ENTRIES) for x in axes if x not in AXES}
    for axis in ("run", "truth", "t"):
        room = _CHUNK // math.prod(chunk.values()) // (sizes["truth"] if axis == "run" else 1)
        chunk[axis] = min(sizes[axis], power_of_two(room))
    chunks = tuple(chunk[axis] for axis in axes)
    file.create_variable(name, axes, dtype, chunks=chunks, fletcher32=True)
