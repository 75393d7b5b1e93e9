"""Write result.nc, whole or a shard at a time, and open it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray as xr

from gril_jax._results._dataset import (
    AXES,
    Notice,
    Shard,
    arrays_of,
    axes_of,
    checked,
    columns_of,
    metrics_of,
    runs_of,
)
from gril_jax._results._statistics._findings import with_findings
from gril_jax._results._storage._seal import append_checksum, deferring_errors, verify
from gril_jax._support._errors import InputError, inside

RESULT, SWEEP = "result.nc", "sweep.json"
_CHUNK = 2**14  # numbers that are stored, and checked, together


def open_result(path: Path) -> xr.Dataset:
    """A result folder, or its result.nc, once it is verified."""
    file = path / RESULT if path.is_dir() else path
    if (path / SWEEP).exists():
        raise InputError(f"{path} holds a sweep, and not one result")
    if not file.is_file():
        raise InputError(f"{path} holds no finished result: there is no {file}")
    with inside(file):
        verify(file)
        return open_verified(file)


def open_verified(file: Path) -> xr.Dataset:
    """Skips the checksum, for a file that was written or verified just now."""
    try:
        opened = xr.open_dataset(file, engine="h5netcdf", cache=False)
    except Exception as error:  # HDF5 raises many types, for damage that no checksum has caught
        raise InputError(f"it is damaged, or not a result ({error})") from None
    result = checked(opened)
    if result is not opened:
        result.set_close(opened.close)
    return result


def write_netcdf(result: xr.Dataset, path: Path) -> None:
    _write_hdf5(result, path)
    append_checksum(path)


def _write_hdf5(result: xr.Dataset, path: Path) -> None:
    packed = {f"environments_{key}": {"zlib": True, "complevel": 1} for key in arrays_of(result)}
    summed = {name: {"fletcher32": True} for name in metrics_of(result)}
    with deferring_errors(path, "w+") as file:
        result.drop_encoding().to_netcdf(file, engine="h5netcdf", encoding=packed | summed)


def write_shards(outline: xr.Dataset, shards: Iterable[Shard], path: Path) -> list[Notice]:
    """Fill `outline` with shards that cover its runs. Returns the notices that they give rise to.

    A chunk holds many runs at few checkpoints, since users most often read one checkpoint.
    """
    _write_hdf5(outline, path)
    runs, room, chunk = runs_of(outline), _CHUNK, {"agent": 1}
    for axis in ("run", "truth", "t"):
        most = room // outline.sizes["truth"] if axis == "run" else room
        chunk[axis] = min(outline.sizes[axis], 2 ** (max(most, 1).bit_length() - 1))
        room //= chunk[axis]
    axes = {name: axes_of(outline, name) for name in columns_of(outline)}
    with deferring_errors(path, "r+") as disk, h5netcdf.File(disk, "r+") as file:
        for shard in shards:
            disk.check()
            start, stop = max(shard.runs.start, runs.start), min(shard.runs.stop, runs.stop)
            kept, place = (slice(start - x.start, stop - x.start) for x in (shard.runs, runs))
            for name, values in shard.metrics.items():
                stored = _variable(file, name, axes[name], np.float64, chunk)
                stored[:, :, place] = values[:, :, kept]
            _variable(file, "member", AXES[1:3], np.int32, chunk)[:, place] = shard.member[:, kept]
    with open_verified(path) as result:
        details, notices = with_findings(result)
    with deferring_errors(path, "r+") as disk, h5netcdf.File(disk, "r+") as file:
        file.attrs["details"] = json.dumps(details)
    append_checksum(path)
    return notices


def _variable(
    file: Any, name: str, axes: tuple[str, ...], dtype: Any, chunk: dict[str, int]
) -> Any:
    if name not in file.variables:
        chunks = tuple(chunk.get(axis, 1) for axis in axes)
        file.create_variable(name, axes, dtype, chunks=chunks, fletcher32=True)
    return file.variables[name]
