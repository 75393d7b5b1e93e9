"""Put a result together from its shards: the runs that it keeps, the sums of all, and findings."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from gril_jax._base._limits import power_of_two
from gril_jax._base._threads import read_ahead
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


def gather(
    outline: xr.Dataset, shares: Iterable[Share], keep: Callable[[Shard], None]
) -> RunSums | None:
    """Give each kept shard to `keep`, and add up the sums. The next share is read meanwhile."""
    columns, until = _dataset.columns_of(outline), _dataset.experiment_of(outline).get("until", {})
    pairs = usual_pairs(outline["agent"].to_numpy().tolist(), until.get("baseline"))

    numbers = sum(math.prod(column.shape) for column in columns.values())
    numbers *= math.prod(outline.sizes[axis] for axis in AXES if axis != "run")

    def summed() -> Iterator[tuple[Shard | None, list[RunSums]]]:
        for kept, groups in _in_groups(shares, power_of_two(_GROUP // numbers)):
            yield kept, [RunSums.of(group, columns, pairs) for group in groups]

    total = None
    for kept, each in read_ahead(summed()):
        if kept:
            keep(kept)
        for sums in each:
            total = total + sums if total else sums
    return total


def _in_groups(shares: Iterable[Share], size: int) -> Iterator[tuple[Shard | None, list[Shard]]]:
    """Each share's kept shard, and the groups of counted runs that it completes.

    Groups end at the multiples of `size`, so that no digit depends on where shards end. A shard
    that has only sums is a group of its own.
    """
    waiting: list[Shard] = []

    def ended() -> list[Shard]:
        parts, waiting[:] = waiting[:], []
        return [_joined(parts)] if parts else []

    for kept, counted in shares:
        groups = [*ended(), counted] if counted and counted.sums else []
        left = counted.runs if counted and not counted.sums else range(0)
        while counted and left:
            waiting.append(counted.cut(own := left[: size - left.start % size]))
            groups += ended() if own.stop % size == 0 else []
            left = left[len(own) :]
        yield kept, groups
    yield None, ended()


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
    sums = gather(outline, shares, shards.append)
    kept = _joined(shards)
    variables = {name: (_dataset.axes_of(outline, name), x) for name, x in kept.metrics.items()}
    return completed(outline.assign(variables | {"member": (AXES[1:3], kept.member)}), sums)


def completed(result: xr.Dataset, sums: RunSums | None) -> tuple[Sample, list[Notice]]:
    """With its findings, and with the `sums` as variables if it does not keep all their runs."""
    details, notices = with_findings(Sample(result, sums))
    result = result.assign_attrs(details=json.dumps(details))
    if sums and len(sums.runs) > result.sizes["run"]:
        result = as_variables(result, sums)
    return Sample(result, sums), notices
