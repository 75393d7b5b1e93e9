"""A sweep's Dataset, taken apart into the results of its points."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._core._columns import Column
from gril_jax._core._errors import InputError
from gril_jax._results._dataset import AXES, checked, variables_of

POINT = "sweep.point"  # the coordinate that gives each point's place in the attribute `points`
Values = dict[str, Any]  # of one point, by swept key


def is_sweep(result: Any) -> bool:
    return isinstance(result, xr.Dataset) and "points" in result.attrs


def dimension_of(key: str, taken: Collection[str] = ()) -> str:
    """What a sweep calls a swept key: `sweep.runs` for `runs`, which names a column already."""
    return f"sweep.{key}" if key in ("runs", "truth") or key in taken else key


def key_of(dimension: str) -> str:
    return dimension.removeprefix("sweep.")


def keys_of(result: xr.Dataset) -> list[str]:
    """The swept keys, including any that a selection has fixed at one value."""
    if not is_sweep(result):
        return []
    if POINT not in result.coords:
        raise InputError(f"the sweep has lost its coordinate {POINT!r}; select without drop=True")
    listed = [key for key in json.loads(result.attrs["keys"]) if key in result.coords]
    return list(dict.fromkeys([*listed, *map(str, result[POINT].dims)]))


def points_of(result: xr.Dataset) -> Iterator[tuple[Values, xr.Dataset]]:
    """Each point's values, and its result without the padding. A plain result is one point."""
    if not (keys := keys_of(result)):
        result = checked(result)
        if not all(result.sizes[axis] for axis in AXES):
            raise InputError("this selection from the result is empty")
        yield {}, result
        return
    records, places, found = json.loads(result.attrs["points"]), result[POINT], False
    for place in np.ndindex(places.shape):
        point = result.isel(dict(zip(places.dims, place, strict=True)))
        own = _unpadded(point.drop_vars([*keys, POINT]), records[int(point[POINT])])
        if all(own.sizes.values()):
            found = True
            yield {key: point[key].item() for key in keys}, own
    if not found:
        raise InputError("no point of the sweep has runs in this selection")


def _unpadded(point: xr.Dataset, record: dict[str, Any]) -> xr.Dataset:
    point = point.drop_vars(set(point.data_vars) - set(record["variables"]))
    point.attrs = record["attrs"]
    point = checked(point)
    own = {
        axis: ~point.indexes[axis].isin(x)
        for axis, x in record["lacks"].items()
        if axis in point.dims
    }
    own["run"] = point.indexes["run"].isin(pd.RangeIndex(*record["runs"]))
    point = point.isel({axis: np.flatnonzero(x) for axis, x in own.items() if not x.all()})
    if "member" in point and point["member"].dtype == float:
        point["member"] = point["member"].astype(np.int32)
    return point


def at_each_point(
    result: xr.Dataset, tabulate: Callable[[xr.Dataset], pd.DataFrame]
) -> pd.DataFrame:
    return with_keys((values, tabulate(point)) for values, point in points_of(result))


def with_keys(tables: Iterable[tuple[Values, pd.DataFrame]]) -> pd.DataFrame:
    """The points' tables as one, which starts with a column for each swept key."""
    frames = [table.assign(**values)[[*values, *table]] for values, table in tables]
    return pd.concat([x for x in frames if len(x)] or frames[:1], ignore_index=True)


def agents_of(result: xr.Dataset) -> list[str]:
    """The study's agents in order, including those that a selection has left out."""
    points = json.loads(result.attrs["points"]) if is_sweep(result) else [{"attrs": result.attrs}]
    listed = [agent for x in points for agent in json.loads(x["attrs"]["experiment"])["agents"]]
    return list(dict.fromkeys([*listed, *np.atleast_1d(result["agent"]).tolist()]))


def columns_in(result: xr.Dataset) -> dict[str, Column]:
    """The column of each metric, and of each entry such as `pulls[0]`, at any point."""
    variables = (x for _, point in points_of(result) for x in variables_of(point).values())
    return {entry: x.column for x in variables for entry in x.entries}


def described(values: Values) -> str:
    return ", ".join(f"{key} = {value}" for key, value in values.items())
