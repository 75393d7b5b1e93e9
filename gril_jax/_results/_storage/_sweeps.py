"""A sweep's folder, and opening what a study stored as one Dataset."""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tomli_w
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from gril_jax._core._columns import Column
from gril_jax._core._errors import InputError
from gril_jax._results import _dataset
from gril_jax._results._dataset import FORMAT_VERSION, POINT, Values
from gril_jax._results._migration import migrated_sweep
from gril_jax._results._storage._netcdf import RESULT, SWEEP, open_result, open_verified
from gril_jax._results._storage._text import write_csv, write_figures

NAMES = (SWEEP, "summary.csv", "experiment.toml")


class Point(NamedTuple):
    folder: str
    values: dict[str, Any]  # by swept key, each `as_cell`


class StoredSweep(NamedTuple):
    """The contents of sweep.json."""

    points: list[Point]
    experiment: dict[str, Any]  # the experiment file, with its [sweep]
    identity: str | None  # the folder's, in case gril.json is damaged


def as_cell(value: Any) -> Any:
    """A number or a word as it is, and a list or a table as text."""
    if isinstance(value, int | float | str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def point_of(cells: dict[str, Any], digest: str) -> Point:
    """Its folder's name shows the values, in characters that every file system takes.

    It ends in a hash of the values and `digest`: long values are cut, and a digest omits `runs`.
    """
    words = " ".join(f"{key.rpartition('.')[2]} {cell}" for key, cell in cells.items())
    slug = re.sub(r"[^A-Za-z0-9_.]+", "-", words).strip("-.")[:60]
    hashed = hashlib.sha256(json.dumps([digest, cells], sort_keys=True).encode()).hexdigest()
    return Point(f"{slug}-{hashed[:8]}", cells)


def read_sweep(path: Path) -> StoredSweep:
    try:
        index = migrated_sweep(json.loads((path / SWEEP).read_bytes()))
        points = [Point(Path(folder).name, values) for folder, values in index["points"]]
        return StoredSweep(points, index["experiment"], index["mark"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path / SWEEP} is damaged ({error}); run the sweep again with --overwrite"
        ) from None


def conflict(stored: list[Point], wanted: list[Point]) -> bool:
    """Whether some swept values have another folder, and so another experiment, in each list."""
    folders = {json.dumps(values, sort_keys=True): folder for folder, values in wanted}
    return any(folders.get(json.dumps(x, sort_keys=True), own) != own for own, x in stored)


def write_sweep(
    sweep: StoredSweep, summaries: list[pd.DataFrame], home: Path, stage: Path, *, plots: bool
) -> None:
    """Write a sweep's own files into `stage`. Its points' folders are in `home`."""
    points, experiment, identity = sweep
    frames = [  # a swept `runs` or `truth` has its column already
        summary.assign(**{key: x for key, x in point.values.items() if key not in summary})
        for point, summary in zip(points, summaries, strict=True)
    ]
    write_csv(pd.concat(frames, ignore_index=True), stage / "summary.csv")
    (stage / "experiment.toml").write_text(tomli_w.dumps(experiment), encoding="utf-8")
    index = {"points": points, "experiment": experiment, "mark": identity}
    (stage / SWEEP).write_text(json.dumps(index, default=str))
    if plots:
        from gril_jax._results._figures._plots import sweep_figures  # slow to import

        columns = dict[str, Column]()
        for point in points:
            with open_verified(home / point.folder / RESULT) as result:
                columns |= _dataset.columns_in(result)
        write_figures(sweep_figures(*joint_summary(points, summaries), columns.values()), stage)


def joint_summary(
    points: list[Point], summaries: list[pd.DataFrame]
) -> tuple[pd.DataFrame, list[str]]:
    """As `summarise` gives it for the sweep, and the columns of its swept keys."""
    keys = list(map(_dataset.dimension_of, points[0].values))
    values = [dict(zip(keys, point.values.values(), strict=True)) for point in points]
    return _dataset.with_keys(zip(values, summaries, strict=True)), keys


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a result folder, or its result.nc. Values are read when used, and no code is run.

    A sweep has a dimension for each swept key, and NaN where a point lacks some of the runs,
    checkpoints, agents or truths. A key that is a name already, as `runs` is, becomes `sweep.runs`.
    """
    path = Path(path)
    if not (path / SWEEP).exists():
        return open_result(path)
    points, table, _ = read_sweep(path)
    with ExitStack() as files:
        results = [files.enter_context(open_result(path / folder)) for folder, _ in points]
        sweep = join([values for _, values in points], results)
        sweep.attrs["experiment"] = json.dumps(table)
        sweep.set_close(files.pop_all().close)
    return sweep


def join(points: Sequence[Values], results: Sequence[xr.Dataset]) -> xr.Dataset:
    """The `points` are every combination of the keys' values, with the last key changing first."""
    variables = [
        {name: x[name].variable for name in [*_dataset.metrics_of(x), "member"]} for x in results
    ]
    dims = {name: x.dims for own in variables for name, x in own.items()}
    axes = {str(axis): _union(results, axis) for axis in set().union(*dims.values())}
    keys = {}
    for key in points[0]:
        values = {json.dumps(point[key]): point[key] for point in points}.values()
        kinds = {float if type(value) is int else type(value) for value in values}
        dtype = None if kinds in ({float}, {bool}) else object
        keys[_dataset.dimension_of(key, {*axes, *dims})] = np.array(list(values), dtype)
    shape = tuple(map(len, keys.values()))
    if math.prod(shape) != len(points):
        raise InputError(f"{SWEEP} lacks some of its points; run the sweep again")

    grid = np.arange(len(points)).reshape(shape)
    sweep = xr.Dataset(coords=keys | dict(sorted(axes.items())) | {POINT: (list(keys), grid)})
    places = [
        {axis: x.indexes[axis].get_indexer(axes[axis]) for axis in axes if axis in x.dims}
        for x in results
    ]
    for name, own in dims.items():
        parts = [(x.get(name), place) for x, place in zip(variables, places, strict=True)]
        padded = _Padded(grid, parts, {axis: len(axes[str(axis)]) for axis in own})
        lazy: Any = indexing.LazilyIndexedArray(padded)
        sweep[name] = xr.Variable([*keys, *own], indexing.CopyOnWriteArray(lazy))
    records = [_record(x, list(own), axes) for x, own in zip(results, variables, strict=True)]
    return sweep.assign_attrs(
        format_version=FORMAT_VERSION, keys=json.dumps(list(keys)), points=json.dumps(records)
    )


def _union(results: Sequence[xr.Dataset], axis: Any) -> NDArray[Any]:
    labels = pd.unique(np.concatenate([x[axis].to_numpy() for x in results if axis in x.dims]))
    return np.sort(labels) if axis in ("run", "t") else labels


def _record(
    result: xr.Dataset, variables: list[str], axes: dict[str, NDArray[Any]]
) -> dict[str, Any]:
    """What `points_of` needs to cut this result out of the sweep."""
    attrs = {key: result.attrs[key] for key in ("digest", "experiment", "details")}
    labelled = [axis for axis in axes if axis in result.dims and axis != "run"]
    return {
        "attrs": attrs | {"format_version": int(result.attrs["format_version"])},
        "variables": variables,
        "lacks": {x: pd.Index(axes[x]).drop(result.indexes[x]).tolist() for x in labelled},
        "runs": (_dataset.runs_of(result).start, _dataset.runs_of(result).stop),
    }


# A point's variable, if it has one, and its index for each of the sweep's on each axis, or −1.
_Part = tuple[xr.Variable | None, dict[Any, NDArray[np.intp]]]


class _Padded(BackendArray):
    """One variable of all the points, read when indexed, with NaN where a point lacks a label."""

    def __init__(self, grid: NDArray[np.intp], parts: list[_Part], sizes: dict[Any, int]) -> None:
        self.grid, self.parts, self.axes = grid, parts, list(sizes)
        self.shape = (*grid.shape, *sizes.values())
        whole = [x for x, _ in parts if x is not None and x.sizes == sizes]
        self.dtype = whole[0].dtype if len(whole) == len(parts) else np.dtype(float)

    def __getitem__(self, key: Any) -> Any:
        outer = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, outer, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        chosen = [np.arange(size)[k] for size, k in zip(self.shape, key, strict=True)]
        wanted, rank = [np.atleast_1d(x) for x in chosen], self.grid.ndim
        found = np.full(tuple(map(len, wanted)), np.nan)
        for place, point in np.ndenumerate(self.grid[np.ix_(*wanted[:rank])]):
            variable, places = self.parts[point]
            if variable is not None and set(variable.dims) == set(self.axes):
                own = {
                    axis: places[axis][x] for axis, x in zip(self.axes, wanted[rank:], strict=True)
                }
                if all((x >= 0).any() for x in own.values()):
                    part = variable.isel({axis: _as_slice(x[x >= 0]) for axis, x in own.items()})
                    cells = np.ix_(*(x >= 0 for x in own.values()))
                    found[place][cells] = part.compute().transpose(*self.axes).to_numpy()
        return found.reshape([len(x) for x in chosen if x.ndim]).astype(self.dtype, copy=False)


def _as_slice(places: NDArray[np.intp]) -> slice | NDArray[np.intp]:
    """HDF5 reads a slice far faster than a list."""
    return slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places
