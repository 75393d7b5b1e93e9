"""Put a result together from its shards: the runs that it keeps, the sums of all, and findings."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from gril_jax._base._limits import power_of_two
from gril_jax._base._threads import alongside, read_ahead
from gril_jax._results import _dataset
from gril_jax._results._dataset import AXES, Notice, Shard
from gril_jax._results._statistics._findings import with_findings
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import RunSums, as_variables, usual_pairs

_GROUP = 2**23  # the most numbers that are summed at once


class Share(NamedTuple):
    """What one shard gives to a result. Shares come in the order of their runs."""

    kept: Shard | None  # runs to store one by one
    counted: Shard | None  # runs, or their sums, to add to the sums of all


class Total:
    """The sums of a result's runs, which are added in their order.

    They are summed in groups that end at the multiples of one size, so that no digit depends on
    where shards end. A shard that has only sums is a group of its own.
    """

    def __init__(self, outline: xr.Dataset) -> None:
        self._columns = _dataset.columns_of(outline)
        baseline = _dataset.experiment_of(outline).get("until", {}).get("baseline")
        self._pairs = usual_pairs(outline["agent"].to_numpy().tolist(), baseline)
        self._group_runs = power_of_two(_GROUP // _dataset.numbers_per_run(outline))
        self._group: list[Shard] = []  # the parts of the one that has not ended
        self._sums: RunSums | None = None

    def add(self, counted: Shard) -> None:
        if counted.sums:
            self._end_group()
            self._group.append(counted)
            self._end_group()
            return
        left, size = counted.runs, self._group_runs
        while left:
            own = left[: size - left.start % size]
            self._group.append(counted.cut(own))
            if own.stop % size == 0:
                self._end_group()
            left = left[len(own) :]

    def sums(self) -> RunSums | None:
        """Once every run is added."""
        self._end_group()
        return self._sums

    def _end_group(self) -> None:
        if self._group:
            sums = RunSums.of(_joined(self._group), self._columns, self._pairs)
            self._sums = self._sums + sums if self._sums else sums
            self._group = []


def gather(shares: Iterable[Share], total: Total, keep: Callable[[Shard], None]) -> None:
    """Give each kept shard to `keep`, while another thread adds the counted runs to `total`."""
    with alongside() as then:
        for kept, counted in read_ahead(shares):
            if counted:
                then(partial(total.add, counted))
            if kept:
                keep(kept)


def _joined(shards: list[Shard]) -> Shard:
    """Consecutive shards as one. Each checkpoint's values stay side by side in memory."""
    if len(shards) == 1:
        return shards[0]

    def metric(name: str) -> np.ndarray:
        parts = [np.moveaxis(shard.metrics[name], 3, 1) for shard in shards]
        return np.moveaxis(np.concatenate(parts, axis=3), 1, 3)

    members = np.concatenate([shard.member for shard in shards], axis=1)
    runs = range(shards[0].runs.start, shards[-1].runs.stop)
    return Shard(runs, members, {name: metric(name) for name in shards[0].metrics})


def in_memory(outline: xr.Dataset, shares: Iterable[Share]) -> tuple[Sample, list[Notice]]:
    """The result with its sums, and the notices that its runs lead to."""
    shards: list[Shard] = []
    total = Total(outline)
    gather(shares, total, shards.append)
    kept = _joined(shards)
    variables = {name: (_dataset.axes_of(outline, name), x) for name, x in kept.metrics.items()}
    result = outline.assign(variables | {"member": (AXES[1:3], kept.member)})
    return completed(result, total.sums())


def completed(result: xr.Dataset, sums: RunSums | None) -> tuple[Sample, list[Notice]]:
    """With its findings, and with the `sums` as variables if it does not keep all their runs."""
    details, notices = with_findings(Sample(result, sums))
    result = result.assign_attrs(details=json.dumps(details))
    if sums and len(sums.runs) > result.sizes["run"]:
        result = as_variables(result, sums)
    return Sample(result, sums), notices
