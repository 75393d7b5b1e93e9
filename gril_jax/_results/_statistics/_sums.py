"""Sums over runs, from which every interval follows. They can be added up a shard at a time.

A result that does not keep all its runs holds these sums, as the variables in `SUMS`.
"""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from gril_jax._base._columns import Column
from gril_jax._base._limits import cores
from gril_jax._results import _dataset
from gril_jax._results._dataset import FORMAT_VERSION, SUMS, Shard

Cells: TypeAlias = NDArray[np.float64]  # by (entry, agent, truth, t), or by the last of those axes
Pair: TypeAlias = tuple[int, int]  # a baseline and another agent, by their indices

MOST_PAIRED = 12  # agents. With more, only their differences from the first are summed and stored
LUCK = "regret less realised_regret, at the end"
_IN_CACHE = 2**15  # numbers that are taken together
_STATISTICS = ("origin", "unit", "least", "most", "nonzero", "sum1", "sum2", "sum3", "sum4")


class PowerSums(NamedTuple):
    """For each cell: the extremes, the number of runs that are not 0, and sums of four powers.

    The powers are of a run's distance from the `origin`, which is the first run, so that equal runs
    give a standard error of exactly 0. They are in a `unit` that keeps the fourth finite.
    """

    runs: int
    table: NDArray[np.float64]  # the `_STATISTICS`, each by cell

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> "PowerSums":
        """`values` has the runs as its last axis."""
        *cells, runs = values.shape
        rows, size = values.reshape(-1, runs), max(_IN_CACHE // runs, 1)
        table = np.hstack([_table(rows[i : i + size]) for i in range(0, len(rows), size)])
        return cls(runs, table.reshape(-1, *cells))

    @np.errstate(invalid="ignore", over="ignore")  # a metric may be infinite
    def then(self, later: "PowerSums") -> "PowerSums":
        """The sums of both groups of runs."""
        origin, _, least, most, nonzero = self.table[:5]
        least, most = np.minimum(least, later.table[2]), np.maximum(most, later.table[3])
        unit = _unit(origin, least, most)
        powers = self._about(origin, unit) + later._about(origin, unit)
        table = np.concatenate([[origin, unit, least, most, nonzero + later.table[4]], powers])
        return PowerSums(self.runs + later.runs, table)

    def _about(self, origin: Cells, unit: Cells) -> Cells:
        """The sums of powers from another origin and in another unit, by the binomial theorem."""
        shift, scale = (self.table[0] - origin) / unit, self.table[1] / unit
        own = [self.runs, *(x * scale ** (k + 1) for k, x in enumerate(self.table[5:]))]
        terms = (
            [math.comb(n, k) * own[k] * shift ** (n - k) for k in range(n + 1)] for n in range(1, 5)
        )
        return np.stack([sum(x) for x in terms])

    def negated(self) -> "PowerSums":
        origin, unit, least, most, nonzero, *powers = self.table
        signed = (x * (-1) ** (k + 1) for k, x in enumerate(powers))
        return PowerSums(
            self.runs, np.stack([-origin, unit, -most, -least, nonzero, *signed]) + 0.0
        )


@np.errstate(invalid="ignore")
def _table(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = np.ascontiguousarray(rows)
    origin = np.where(np.isfinite(rows[:, 0]), rows[:, 0], 0)
    least, most, nonzero = rows.min(axis=1), rows.max(axis=1), np.count_nonzero(rows != 0, axis=1)
    unit = _unit(origin, least, most)
    apart = rows - origin[:, None]
    apart *= 1 / unit[:, None]
    squares = apart * apart
    higher = (np.einsum("cr,cr->c", squares, x) for x in (apart, squares))
    return np.stack([origin, unit, least, most, nonzero, apart.sum(1), squares.sum(1), *higher])


def _unit(origin: Cells, least: Cells, most: Cells) -> Cells:
    """A power of 2 that no distance from the origin exceeds."""
    largest = np.maximum(abs(least - origin), abs(most - origin))
    return np.maximum(np.ldexp(1.0 * (largest > 0), np.frexp(largest)[1]), 2.0**-1000)


def usual_pairs(agents: Sequence[str], baseline: str | None = None) -> list[Pair]:
    """Every pair of a few agents. Of many, each with the first, and with any other `baseline`."""
    every = itertools.combinations(range(len(agents)), 2)
    if len(agents) <= MOST_PAIRED:
        return list(every)
    bases = {0, agents.index(baseline) if baseline else 0}
    return [pair for pair in every if not bases.isdisjoint(pair)]


class RunSums(NamedTuple):
    """The sums of consecutive runs, by the name of a metric."""

    runs: range
    own: dict[str, PowerSums]  # by (entry, agent, truth, t)
    pairs: list[Pair]
    paired: dict[str, PowerSums]  # by (entry, pair, truth, t), of each agent less its baseline
    members: list[int]  # that were the truth of some run

    @classmethod
    def of(cls, shard: Shard, columns: Mapping[str, Column], pairs: list[Pair]) -> "RunSums":
        """Of the shard's metrics, unless it has its `sums` already."""
        if shard.sums:
            return shard.sums
        metrics = {name: _runs_last(values) for name, values in shard.metrics.items()}
        compared = [name for name in metrics if pairs and columns[name].compared]

        @np.errstate(invalid="ignore")  # of ∞ − ∞, in whichever thread it runs
        def differences(values: Cells) -> PowerSums:
            each = [PowerSums.of(values[:, b] - values[:, a]).table for a, b in pairs]
            return PowerSums(len(shard.runs), np.stack(each, axis=2))

        with ThreadPoolExecutor(cores()) as threads, np.errstate(invalid="ignore"):
            each = threads.map if len(shard.runs) > 1024 else map
            own = dict(zip(metrics, each(_by_agent, metrics.values()), strict=True))
            paired = dict(
                zip(compared, each(differences, [metrics[x] for x in compared]), strict=True)
            )
            if {"regret", "realised_regret"} <= metrics.keys():
                luck = metrics["regret"][..., -1:, :] - metrics["realised_regret"][..., -1:, :]
                table = PowerSums.of(luck).table.repeat(metrics["regret"].shape[-2], axis=-1)
                own[LUCK] = PowerSums(len(shard.runs), table)
        return cls(shard.runs, own, pairs, paired, np.unique(shard.member).tolist())

    def __add__(self, other: "RunSums") -> "RunSums":  # type: ignore[override]
        """With those of the runs next to them. What only one of the two has summed is left out."""
        first, second = sorted((self, other), key=lambda sums: sums.runs.start)
        pairs = [pair for pair in first.pairs if pair in second.pairs]
        own = {k: x.then(second.own[k]) for k, x in first.own.items() if k in second.own}
        paired = {
            name: sums.then(theirs)
            for name in first.paired
            if (sums := first.differences(name, pairs))
            and (theirs := second.differences(name, pairs))
        }
        members = sorted({*first.members, *second.members})
        return RunSums(range(first.runs.start, second.runs.stop), own, pairs, paired, members)

    def differences(self, name: str, pairs: Sequence[Pair]) -> PowerSums | None:
        """By (entry, pair, truth, t), if it has each of those `pairs` one way or the other."""
        places = {pair: i for i, pair in enumerate(self.pairs)}
        if not (
            pairs and name in self.paired and all(x in places or x[::-1] in places for x in pairs)
        ):
            return None
        chosen = [places[x if x in places else x[::-1]] for x in pairs]
        sums = PowerSums(len(self.runs), self.paired[name].table[:, :, chosen])
        as_summed = np.array([x in places for x in pairs])[:, None, None]
        return (
            sums
            if as_summed.all()
            else sums._replace(table=np.where(as_summed, sums.table, sums.negated().table))
        )

    def at_the_end(self) -> "RunSums":
        """Those of the last checkpoint."""
        own, paired = (
            {name: x._replace(table=x.table[..., -1:]) for name, x in part.items()}
            for part in (self.own, self.paired)
        )
        return self._replace(own=own, paired=paired)


def _runs_last(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A shard's metric by (entry, agent, truth, t, run)."""
    return (values if values.ndim == 5 else values[..., None]).transpose(4, 0, 1, 3, 2)


def _by_agent(values: NDArray[np.float64]) -> PowerSums:
    """The sums of `_runs_last`, taken in the order in which a shard lies in memory."""
    each = [
        [PowerSums.of(x.swapaxes(0, 1)).table.swapaxes(1, 2) for x in entry] for entry in values
    ]
    return PowerSums(values.shape[-1], np.moveaxis(np.array(each), 2, 0))


def as_variables(result: xr.Dataset, sums: RunSums) -> xr.Dataset:
    """`result`, which has only the first of the runs, with the `sums` of them all."""
    columns, kept = _dataset.columns_of(result), _dataset.runs_of(result)

    def labels(part: dict[str, PowerSums]) -> NDArray[Any]:
        entries = (_dataset.entries_of(columns.get(name, Column(name))) for name in part)
        return np.array([entry for own in entries for entry in own], dtype=object)

    own = np.concatenate([x.table for x in sums.own.values()], axis=1)
    # Each agent's index follows it through any selection or renaming, and finds its pairs.
    index = np.broadcast_to(np.arange(own.shape[2])[:, None, None], own.shape[1:])
    variables = {
        SUMS[0]: (_OWN_AXES, np.concatenate([own, [index, np.full(index.shape, len(sums.runs))]]))
    }
    coords = {
        _OWN_AXES[0]: np.array([*_STATISTICS, "agent", "runs"], dtype=object),
        _OWN_AXES[1]: labels(sums.own),
    }
    if sums.paired:
        variables[SUMS[1]] = (
            _PAIRED_AXES,
            np.concatenate([x.table for x in sums.paired.values()], axis=1),
        )
        coords[_PAIRED_AXES[0]] = np.array(_STATISTICS, dtype=object)
        coords[_PAIRED_AXES[1]] = labels(sums.paired)
        coords[_PAIRED_AXES[2]] = np.array([f"{a} {b}" for a, b in sums.pairs], dtype=object)
    about = {"runs": len(sums.runs), "kept": [kept.start, kept.stop], "members": sums.members}
    details = json.dumps(_dataset.details_of(result) | {"sums": about})
    return (
        result.assign_coords(coords)
        .assign(variables)
        .assign_attrs(details=details, format_version=FORMAT_VERSION)
    )


_OWN_AXES = ("sums.statistic", "sums.entry", "agent", "truth", "t")
_PAIRED_AXES = ("sums.paired_statistic", "sums.paired_entry", "sums.pair", "truth", "t")


def held_by(result: xr.Dataset) -> RunSums | None:
    """The sums of a result that does not keep all its runs, for its agents, truths and steps.

    It is None once runs have been selected. A metric whose values have been changed is left out.
    """
    about = _dataset.details_of(result).get("sums")
    if not about or SUMS[0] not in result or "run" in result[SUMS[0]].dims:
        return None
    if not np.array_equal(result["run"], np.arange(*about["kept"])):
        return None
    stored = result[SUMS[0]].sel({_OWN_AXES[0]: [*_STATISTICS, "agent", "runs"]})
    *_, index, runs = table = stored.transpose(*_OWN_AXES).to_numpy()
    if (runs != about["runs"]).any():
        return None
    entries = {name: x.entries for name, x in _dataset.variables_of(result).items()}
    own = _by_metric(table[:-2], stored[_OWN_AXES[1]], entries | {LUCK: [LUCK]}, about["runs"])
    own = {k: x for k, x in own.items() if k == LUCK or _starts_as(result[k], x)}
    all_runs = range(about["kept"][0], about["kept"][0] + about["runs"])
    if SUMS[1] not in result:
        return RunSums(all_runs, own, [], {}, about["members"])
    # A selection of one agent gives every variable that axis.
    stored = result[SUMS[1]].isel(agent=0, missing_dims="ignore", drop=True)
    places = {int(agent): place for place, agent in enumerate(index[0, :, 0, 0])}
    listed = [tuple(map(int, label.split())) for label in stored[_PAIRED_AXES[2]].to_numpy()]
    pairs = {
        i: (places[a], places[b]) for i, (a, b) in enumerate(listed) if {a, b} <= places.keys()
    }
    stored = stored.sel({_PAIRED_AXES[0]: list(_STATISTICS)})
    table = stored.transpose(*_PAIRED_AXES).to_numpy()[:, :, list(pairs)]
    entries = {name: entries[name] for name in own if name != LUCK}
    paired = _by_metric(table, stored[_PAIRED_AXES[1]], entries, about["runs"])
    return RunSums(all_runs, own, list(pairs.values()), paired, about["members"])


def _by_metric(
    table: NDArray[np.float64], labels: xr.DataArray, entries: dict[str, list[str]], runs: int
) -> dict[str, PowerSums]:
    places = {label: i for i, label in enumerate(labels.to_numpy())}
    return {
        name: PowerSums(runs, table[:, [places[entry] for entry in own]])
        for name, own in entries.items()
        if places.keys() >= set(own)
    }


def _starts_as(values: xr.DataArray, sums: PowerSums) -> bool:
    """Whether the first run is the origin of the `sums`, as it is unless values were changed."""
    first = values.variable.isel(run=0).compute().transpose(..., "agent", "truth", "t").to_numpy()
    origin, unit = sums.table[:2]
    return not np.any(
        np.isfinite(first) & (abs(first - origin) > 1e-6 * (abs(origin) + unit) + 1e-12)
    )
