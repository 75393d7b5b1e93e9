"""Put a result together from its shards: the runs that it keeps, the sums of all, and findings."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from gril_jax._core._threads import read_ahead
from gril_jax._results import _dataset
from gril_jax._results._dataset import AXES, Notice, Shard
from gril_jax._results._statistics._findings import with_findings
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import RunSums, as_variables, usual_pairs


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

    def summed() -> Iterator[tuple[Shard | None, RunSums | None]]:
        for kept, counted in shares:
            yield kept, counted and RunSums.of(counted, columns, pairs)

    total = None
    for kept, sums in read_ahead(summed()):
        if kept:
            keep(kept)
        if sums:
            total = total + sums if total else sums
    return total


def in_memory(outline: xr.Dataset, shares: Iterable[Share]) -> tuple[Sample, list[Notice]]:
    """The result with its sums, and the notices that its runs lead to."""
    shards: list[Shard] = []
    sums = gather(outline, shares, shards.append)
    variables = {
        name: (_dataset.axes_of(outline, name), _joined([x.metrics[name] for x in shards]))
        for name in shards[0].metrics
    }
    members = np.concatenate([shard.member for shard in shards], axis=1)
    return completed(outline.assign(variables | {"member": (AXES[1:3], members)}), sums)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Along the runs. Each checkpoint's values stay side by side in memory."""
    return np.moveaxis(np.concatenate([np.moveaxis(x, 3, 1) for x in parts], axis=3), 1, 3)


def completed(result: xr.Dataset, sums: RunSums | None) -> tuple[Sample, list[Notice]]:
    """With its findings, and with the `sums` as variables if it does not keep all their runs."""
    details, notices = with_findings(Sample(result, sums))
    result = result.assign_attrs(details=json.dumps(details))
    if sums and len(sums.runs) > result.sizes["run"]:
        result = as_variables(result, sums)
    return Sample(result, sums), notices
