"""The layout of a result."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from gril_jax._support._columns import Column, minor_column
from gril_jax._support._errors import InputError

FORMAT_VERSION = 1
AXES = ("agent", "truth", "run", "t")
TRUTHS = "truths_"  # starts the key of an array of the truths, where they are not the class
_PIECE = 2**22  # the most numbers of one metric that are copied at once
_ARRAY = "environments_"  # starts the name of a variable that holds one of the class's arrays


class Header(NamedTuple):
    """All of a result but its runs."""

    agents: tuple[str, ...]
    truths: tuple[str, ...]
    checkpoints: NDArray[np.int64]
    experiment: dict[str, Any]
    arrays: dict[str, NDArray[Any]]
    digest: str
    details: dict[str, Any]
    sources: dict[str, bytes]  # the Python files that the experiment names


class Shard(NamedTuple):
    """Some runs of every agent and truth."""

    runs: range
    member: NDArray[np.int32]  # each run's truth, by (truth, run)
    metrics: dict[str, NDArray[np.float64]]  # by (agent, truth, run, t), and any own axis
    seconds: Any = (0.0, 0.0)  # of compiling, and of running
    pending: tuple[NDArray[Any], ...] = ()  # where its computation stands, if that is unfinished
    kernels: tuple[tuple[str, str], ...] = ()  # each agent and the kernel that ran it, in turn


def outline(header: Header, runs: range) -> xr.Dataset:
    """A result that still lacks its metrics."""
    arrays = {
        _ARRAY + key: ([f"{key}_{axis}" for axis in range(array.ndim)], array)
        for key, array in header.arrays.items()
    }
    labels = [np.array(names, dtype=object) for names in (header.agents, header.truths)]
    coords = dict(zip(AXES, [*labels, np.asarray(runs), header.checkpoints], strict=True))
    coords |= {x["dim"]: _labels(x["labels"]) for x in header.details["metrics"] if x["dim"]}
    attrs = {
        "format_version": FORMAT_VERSION,
        "digest": header.digest,
        "experiment": json.dumps(header.experiment),
        "details": json.dumps(header.details),
        "sources": json.dumps({k: x.decode("latin-1") for k, x in header.sources.items()}),
    }
    return xr.Dataset(arrays, coords, attrs)


def _labels(labels: list[str | int]) -> NDArray[Any]:
    numbers = all(isinstance(label, int) for label in labels)
    return np.array(labels) if numbers else np.array(list(map(str, labels)), dtype=object)


def assemble(header: Header, shards: Sequence[Shard]) -> xr.Dataset:
    result = outline(header, range(shards[0].runs.start, shards[-1].runs.stop))
    for name in shards[0].metrics:
        result[name] = (
            axes_of(result, name),
            np.concatenate([shard.metrics[name] for shard in shards], axis=2),
        )
    result["member"] = AXES[1:3], np.concatenate([shard.member for shard in shards], axis=1)
    return result


def shards_of(result: xr.Dataset) -> Iterator[Shard]:
    """A result of consecutive runs, in pieces that fit in memory."""
    runs, names = runs_of(result), metrics_of(result)
    size = max(_PIECE * len(runs) // max(result[x].size for x in names), 1)
    size = 2 ** (size.bit_length() - 1)
    for first in range(0, len(runs), size):
        part = result.isel(run=slice(first, first + size))
        metrics = {name: part[name].transpose(*AXES, ...).to_numpy() for name in names}
        yield Shard(runs[first : first + size], part["member"].to_numpy(), metrics)


def runs_of(result: xr.Dataset) -> range:
    return range(int(result["run"][0]), int(result["run"][-1]) + 1)


def checked(result: Any) -> xr.Dataset:
    """`result`, with any axis that a selection dropped put back."""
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
    return result


def is_trace(result: Any) -> bool:
    return isinstance(result, xr.Dataset) and "resampled" in result


def metrics_of(result: xr.Dataset) -> list[str]:
    found = result.data_vars.items()
    return [str(name) for name, x in found if set(x.dims) >= set(AXES) and name != "member"]


def columns_of(result: xr.Dataset) -> dict[str, Column]:
    """How the study's metrics described themselves. Version 0.1.0 had only built-in ones."""
    if (listed := details_of(result).get("metrics")) is None:
        from gril_jax.metrics._registry import COLUMNS  # slow to import

        return COLUMNS
    return {x["name"]: Column(**x) for x in listed}


def axes_of(result: xr.Dataset, name: str) -> tuple[str, ...]:
    dim = columns_of(result)[name].dim
    return (*AXES, dim) if dim else AXES


class Variable(NamedTuple):
    values: xr.DataArray  # by the four axes
    column: Column


def series_of(result: xr.Dataset) -> dict[str, Variable]:
    """Each metric, and of one with an axis of its own each entry, named as in `pulls[0]`."""
    found, columns = {}, columns_of(result)
    for name in metrics_of(result):
        values, column = result[name], columns.get(name, minor_column(name))
        if column.dim in values.coords:
            values = values if column.dim in values.dims else values.expand_dims(column.dim)
            for i, label in enumerate(values[column.dim].to_numpy()):
                found[f"{name}[{label}]"] = Variable(values.isel({column.dim: i}), column)
        elif values.ndim == len(AXES):
            found[name] = Variable(values, column)
    return found


def kernels_by_agent(pairs: Iterable[Sequence[str]]) -> dict[str, str]:
    """From (agent, names) pairs. Several kernels serve an agent only across kinds of device."""
    found: dict[str, set[str]] = {}
    for agent, names in pairs:
        found.setdefault(agent, set()).update(names.split(", "))
    return {agent: ", ".join(sorted(names)) for agent, names in found.items()}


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
