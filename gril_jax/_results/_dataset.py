"""The layout of a result, and of a sweep's."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gril_jax._base import _checks
from gril_jax._base._columns import Column, minor_column
from gril_jax._base._errors import InputError
from gril_jax._base._limits import power_of_two
from gril_jax._results._migration import migrated_details

if TYPE_CHECKING:
    from gril_jax._results._statistics._sums import RunSums

FORMAT_VERSION = 2  # of a result with `SUMS`. One that keeps all its runs has format 1
SUMS = ("sums.own", "sums.paired")  # the variables that hold sums over runs that are not kept
AXES = ("agent", "truth", "run", "t")
TRUTHS = "truths_"  # starts the keys of the truths' arrays, if `truths` was given
OPAQUE = "-opaque"  # ends the digest of a study whose traced program hides some of its work
_PIECE = 2**22  # the most numbers of one metric that are copied at once
_ARRAY = "environments_"  # starts the name of a variable that holds one of the class's arrays


class Notice(NamedTuple):
    """Something that a reader of the result should know. Code goes by `kind`, never by `text`."""

    kind: str
    text: str
    agent: str | None = None  # the label of the agent that it is about

    def __str__(self) -> str:
        return self.text if self.agent is None else f"agents.{self.agent}: {self.text}"


class Paused(NamedTuple):
    """How far one agent has got in an unfinished shard."""

    agent: int  # its index
    first: int = 0  # the runs before this one have ended
    t: int = 1  # the step before which the next ones are
    kernel: str = ""  # that left them there
    state: tuple[Any, ...] = ()  # their arrays


class Shard(NamedTuple):
    """Consecutive runs of every agent and truth, which are stored together."""

    runs: range
    member: NDArray[np.int32]  # each run's truth, by (truth, run)
    metrics: dict[str, NDArray[np.float64]]  # by (agent, truth, run, t), and any own axis
    seconds: Sequence[float] = (0.0, 0.0)  # of compiling, and of running
    pending: tuple[Paused, ...] = ()  # the agents that are unfinished
    ran_on: tuple[tuple[str, ...], ...] = ()  # an agent, a kernel that ran it, and the device
    is_kept: bool = True  # otherwise, once it has ended, it has `sums` and no `metrics` or `member`
    sums: "RunSums | None" = None

    def cut(self, runs: range) -> "Shard":
        """Some of its runs. One that is not kept has no part but the whole."""
        if runs == self.runs:
            return self
        own = slice(runs.start - self.runs.start, runs.stop - self.runs.start)
        metrics = {name: values[:, :, own] for name, values in self.metrics.items()}
        return self._replace(runs=runs, member=self.member[:, own], metrics=metrics)

    def joined(self, other: "Shard") -> "Shard":
        """With its neighbour, where both have only sums."""
        assert self.sums
        assert other.sums
        sums, ran_on = self.sums + other.sums, tuple(dict.fromkeys(self.ran_on + other.ran_on))
        seconds = np.add(self.seconds, other.seconds).tolist()
        return self._replace(runs=sums.runs, seconds=seconds, ran_on=ran_on, sums=sums)

    def without_runs(self) -> "Shard":
        """What is small enough to hold for every shard of a study."""
        return self._replace(member=self.member[:, :0].copy(), metrics={}, pending=(), sums=None)


def outline(
    axes: Sequence[Any],
    digest: str,
    experiment: dict[str, Any],
    details: dict[str, Any],
    arrays: dict[str, NDArray[Any]],
    sources: dict[str, bytes],
) -> xr.Dataset:
    """A result that still lacks its metrics. `axes` has the labels along each of `AXES`."""
    variables = {
        _ARRAY + key: ([f"{key}_{axis}" for axis in range(array.ndim)], array)
        for key, array in arrays.items()
    }
    coords = dict(zip(AXES, axes, strict=True))
    coords |= {x["dim"]: _labels(x["labels"]) for x in details["metrics"] if x["dim"]}
    attrs = {
        "format_version": 1,
        "digest": digest,
        "experiment": json.dumps(experiment),
        "details": json.dumps(details),
        "sources": json.dumps({name: x.decode("latin-1") for name, x in sources.items()}),
    }
    return xr.Dataset(variables, coords, attrs)


def _labels(labels: list[str | int]) -> NDArray[Any]:
    numbers = all(isinstance(label, int) for label in labels)
    return np.array(labels) if numbers else np.array(list(map(str, labels)), dtype=object)


def pieces_of(result: xr.Dataset, size: int = 0) -> list[range]:
    """A result's consecutive runs, in ranges of that `size`, or else that fit in memory."""
    runs = runs_of(result)
    size = size or power_of_two(
        _PIECE * len(runs) // max(result[x].size for x in metrics_of(result))
    )
    return [runs[first : first + size] for first in range(0, len(runs), size)]


def shard_of(result: xr.Dataset, runs: range, metrics: Iterable[str]) -> Shard:
    part = result.sel(run=slice(runs[0], runs[-1]))
    values = {name: part[name].transpose(*AXES, ...).to_numpy() for name in metrics}
    return Shard(runs, part["member"].to_numpy(), values)


def shard_with(sums: "RunSums") -> Shard:
    """A shard that has only these `sums`."""
    return Shard(sums.runs, np.empty((0, 0), np.int32), {}, is_kept=False, sums=sums)


def shards_of(result: xr.Dataset) -> Iterator[Shard]:
    return (shard_of(result, runs, metrics_of(result)) for runs in pieces_of(result))


def runs_of(result: xr.Dataset) -> range:
    return range(int(result["run"][0]), int(result["run"][-1]) + 1)


def checked(result: Any) -> xr.Dataset:
    """`result` in the present layout, with any axis that a selection dropped put back."""
    if not isinstance(result, xr.Dataset) or "format_version" not in result.attrs:
        raise InputError("this is not a result of gril; pass what `simulate` or `load` returned")
    if result.attrs["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"the result has format version {result.attrs['format_version']}, and this gril_jax "
            f"reads up to {FORMAT_VERSION}; upgrade it"
        )
    for axis in AXES:
        if axis not in result.coords:
            raise InputError(
                f"the result has lost its axis {axis!r}; select from it, but keep that"
            )
        if axis not in result.dims:
            arrays = [name for name in result.data_vars if str(name).startswith(_ARRAY)]
            result = (
                result.drop_vars(arrays).expand_dims(axis).merge(result[arrays].drop_vars(axis))
            )
    if "details" in result.attrs:  # a sweep has them for each point instead
        details = details_of(result)
        if (migrated := migrated_details(details, result.variables)).keys() != details.keys():
            result = result.assign_attrs(details=json.dumps(migrated))
    return result


def is_trace(result: Any) -> bool:
    return isinstance(result, xr.Dataset) and "resampled" in result


def frame_steps(steps: int) -> NDArray[np.int64]:
    """Those that an animation of a trace shows: all of a few, or else 200 that are evenly apart."""
    return np.unique(np.linspace(1, steps, 200).round().astype(np.int64))


def metrics_of(result: xr.Dataset) -> list[str]:
    found = result.data_vars.items()
    return [
        str(name) for name, x in found if set(x.dims) >= set(AXES) and name not in ("member", *SUMS)
    ]


def columns_of(result: xr.Dataset) -> dict[str, Column]:
    return {x["name"]: Column(**x) for x in details_of(result)["metrics"]}


def numbers_per_run(outline: xr.Dataset) -> int:
    """Of all metrics, agents, truths and checkpoints."""
    entries = sum(math.prod(column.shape) for column in columns_of(outline).values())
    return entries * math.prod(outline.sizes[axis] for axis in AXES if axis != "run")


def axes_of(result: xr.Dataset, name: str) -> tuple[str, ...]:
    dim = columns_of(result)[name].dim
    return (*AXES, dim) if dim else AXES


class Variable(NamedTuple):
    values: xr.DataArray  # by the four axes, and any axis of its own
    column: Column
    entries: list[str]  # what a summary calls it: `regret`, or `pulls[0]`, `pulls[1]` and so on


def variables_of(result: xr.Dataset) -> dict[str, Variable]:
    """Each metric that can be summarised, by name."""
    found, columns = {}, columns_of(result)
    for name in metrics_of(result):
        values, column = result[name], columns.get(name, minor_column(name))
        if column.dim in values.coords:
            if entries := entries_of(
                column._replace(labels=np.atleast_1d(values[column.dim]).tolist())
            ):
                found[name] = Variable(values, column, entries)
        elif values.ndim == len(AXES):
            found[name] = Variable(values, column, [name])
    return found


def entries_of(column: Column) -> list[str]:
    return [f"{column.name}[{label}]" for label in column.labels] if column.dim else [column.name]


def without_sums(result: xr.Dataset) -> xr.Dataset:
    """As if its kept runs were all that it had."""
    details = {key: x for key, x in details_of(result).items() if key != "sums"}
    bare = result.drop_dims([dim for dim in result.dims if str(dim).startswith("sums.")])
    return bare.assign_attrs(details=json.dumps(details), format_version=1)


def entry_of(result: xr.Dataset, name: str) -> xr.DataArray:
    """A metric, or one entry such as `pulls[0]`, by the four axes."""
    places = {
        entry: (x, i) for x in variables_of(result).values() for i, entry in enumerate(x.entries)
    }
    (values, column, _), i = places[_checks.choice("metric", name, places)]
    return values.isel({column.dim: i}, missing_dims="ignore")


def cost_details(shards: Sequence[Shard], results: Sequence[xr.Dataset] = ()) -> dict[str, Any]:
    """The seconds, kernels and devices that all of these took, as a result's details list them."""
    seconds, ran = [x.seconds for x in shards], [used for x in shards for used in x.ran_on]
    pairs, devices = [(agent, kernel) for agent, kernel, _ in ran], {device for *_, device in ran}
    for details in map(details_of, results):
        seconds.append((details["compile_seconds"], details["run_seconds"]))
        pairs += details["kernels"].items()
        devices.update(details["device"].split("; "))
    kernels: dict[str, set[str]] = {}  # an agent has several only across kinds of device
    for agent, names in pairs:
        kernels.setdefault(agent, set()).update(names.split(", "))
    compiling, running = np.sum(seconds, axis=0).tolist()
    return {
        "kernels": {agent: ", ".join(sorted(names)) for agent, names in kernels.items()},
        "device": "; ".join(sorted(devices)),
        "compile_seconds": compiling,
        "run_seconds": running,
    }


def joint_versions(each: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Every version of each package with which some part of a result was made."""
    found: dict[str, set[str]] = {}
    for package, versions in (pair for part in each for pair in part.items()):
        found.setdefault(package, set()).update(versions.split(", "))
    return {package: ", ".join(sorted(versions)) for package, versions in found.items()}


def notice_details(notices: Sequence[Notice]) -> dict[str, Any]:
    """`notices` for a result's details: as sentences for people, and as records for programs."""
    return {"notices": list(map(str, notices)), "notice_records": [x._asdict() for x in notices]}


def notices_in(details: Mapping[str, Any]) -> list[Notice]:
    return [Notice(**record) for record in details["notice_records"]]


def figure_names(columns: Iterable[Column]) -> list[str]:
    """The figures of a result folder."""
    names = [column.name for column in columns if column.plotted]
    return [x for name in names for x in [name, *["regret_per_step"] * (name == "regret")]]


def experiment_of(result: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(result.attrs["experiment"]))


def details_of(result: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(result.attrs["details"]))


def sources_of(result: xr.Dataset) -> dict[str, bytes]:
    stored = json.loads(result.attrs["sources"])
    return {f"{Path(name).stem}.py": text.encode("latin-1") for name, text in stored.items()}


def arrays_of(result: xr.Dataset) -> dict[str, NDArray[Any]]:
    names = [str(name) for name in result.data_vars if str(name).startswith(_ARRAY)]
    return {name.removeprefix(_ARRAY): result[name].to_numpy() for name in names}


def inputs_of(result: xr.Dataset) -> xr.Dataset:
    """The class's arrays and the Python files, which a point of a sweep lacks."""
    arrays = {k: x.variable for k, x in result.data_vars.items() if str(k).startswith(_ARRAY)}
    return xr.Dataset(arrays, attrs={"sources": result.attrs.get("sources", "{}")})


def arrays_for(table: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The `arrays` that belong to the `table` "environments" or "truths", by their keys there."""
    own = (key for key in arrays if key.startswith(TRUTHS) == (table == "truths"))
    return {key.removeprefix(TRUTHS): arrays[key] for key in own}


POINT = "sweep.point"  # the coordinate that gives each point's place in the attribute `points`
INPUTS = "inputs"  # the key, in a sweep's encoding, of each point's `inputs_of`
Values = dict[str, Any]  # of one point, by swept key


def is_sweep(result: Any) -> bool:
    return isinstance(result, xr.Dataset) and "points" in result.attrs


def dimension_of(key: str, taken: Collection[str] = ()) -> str:
    """What a sweep calls a swept key: `sweep.runs` for `runs`, which names a column already."""
    return f"sweep.{key}" if key in ("runs", "truth") or key in taken else key


def key_of(dimension: str) -> str:
    return dimension.removeprefix("sweep.")


def nameable(result: xr.Dataset) -> list[str]:
    """What a figure or a table can give a label to: agents, swept keys and metrics."""
    return [*agents_of(result), *map(key_of, keys_of(result)), *columns_in(result)]


def keys_of(result: xr.Dataset) -> list[str]:
    """The swept keys, including any that a selection has fixed at one value."""
    if not is_sweep(result):
        return []
    if POINT not in result.coords:
        raise InputError(f"the sweep has lost its coordinate {POINT!r}; select without drop=True")
    listed = [key for key in json.loads(result.attrs["keys"]) if key in result.coords]
    return list(dict.fromkeys([*listed, *map(str, result[POINT].dims)]))


def points_of(result: xr.Dataset, *, whole: bool = False) -> Iterator[tuple[Values, xr.Dataset]]:
    """Each point's values, and its result without the padding. A plain result is one point.

    If `whole`, each also has its class's arrays and Python files, where the sweep has kept them.
    """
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
        if whole:
            kept = result.encoding.get(INPUTS)
            inputs = kept[int(point[POINT])] if kept else inputs_of(own)
            own = own.assign(inputs.variables).assign_attrs(inputs.attrs)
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
