"""The results of a sweep's points as one Dataset, and a sweep in Python."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from gril_jax._base import _checks
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._results import _dataset
from gril_jax._results._dataset import INPUTS, POINT, SUMS, Values

MOST_POINTS = 10**4


def sweep(function: Callable[..., xr.Dataset], values: Mapping[str, Iterable[Any]]) -> xr.Dataset:
    """Call `function` at every combination of the `values`, and join what it returns.

    Args:
        function: takes each key as a keyword, and returns what `simulate` does.
        values: for each key, a list of its values, or a dict of them by the name to show.

    Returns:
        One Dataset with a dimension for each key, as `load` gives for a stored sweep.
    """
    if not (callable(function) and isinstance(values, Mapping) and values):
        raise InputError('a sweep takes a function and its values, such as {"delay": [0, 10]}')
    axes = {_checks.label("a swept key", key): _by_cell(key, x) for key, x in values.items()}
    check_size(map(len, axes.values()))
    points = [dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())]
    results = []
    for point in points:
        with inside(f"with {_dataset.described(point)}"):
            result = function(**{key: axes[key][cell] for key, cell in point.items()})
            if _dataset.is_sweep(result):
                raise InputError("the function returned a sweep; give all keys to one sweep")
            results.append(_dataset.checked(result))
    return join(points, results)


def _by_cell(key: str, values: Any) -> dict[Any, Any]:
    """The `values` of one key, by what the Dataset calls them."""
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not listed:
        raise InputError(f"{key} is {shown(values)}; it must be a list of values")
    listed = [x.tolist() if isinstance(x, np.generic) else x for x in listed]
    given = values.values() if isinstance(values, Mapping) else listed
    if len(found := dict(zip(map(as_cell, listed), given, strict=True))) < len(listed):
        raise InputError(f"{key} lists two values that look alike; name them, in a dict")
    return found


def check_size(lengths: Iterable[int]) -> None:
    if (points := math.prod(lengths)) > MOST_POINTS:
        raise InputError(f"it has {points:,} points; the limit is {MOST_POINTS:,}")


def as_cell(value: Any) -> Any:
    """A number or a word as it is, but 1e2 as 100; and a list or a table as text."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if isinstance(value, int | float | str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def join(points: Sequence[Values], results: Sequence[xr.Dataset]) -> xr.Dataset:
    """One Dataset of all `results`. The `points` are a full grid, whose last key changes first."""
    variables = [
        {name: x[name].variable for name in [*_dataset.metrics_of(x), "member", *SUMS] if name in x}
        for x in results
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
        raise InputError("the sweep lacks some of its points; run it again")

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
    # Only `save` needs each point's class and Python files, so they are no part of the data.
    sweep.encoding[INPUTS] = [_dataset.inputs_of(result) for result in results]
    return sweep.assign_attrs(
        format_version=max(int(x.attrs["format_version"]) for x in results),
        keys=json.dumps(list(keys)),
        points=json.dumps(records),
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
    """`places` as a slice if they are consecutive, which HDF5 reads far faster than a list."""
    return slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places
