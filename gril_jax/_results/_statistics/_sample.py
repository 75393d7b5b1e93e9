"""A result's moments over its runs: from the sums of all where it has those, or else run by run."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from gril_jax._base._limits import power_of_two
from gril_jax._base._threads import read_ahead
from gril_jax._results import _dataset
from gril_jax._results._dataset import AXES
from gril_jax._results._statistics._intervals import Moments, StudyFacts
from gril_jax._results._statistics._sums import LUCK, Pair, PowerSums, RunSums, held_by

_SLAB = 2**20  # the most numbers that are read from a stored result at once


class Sample:
    """One result, not a sweep. Its `sums` are by default those that it holds, if any."""

    def __init__(self, result: xr.Dataset, sums: RunSums | None = None) -> None:
        self.result, self.sums = result, sums or held_by(result)
        self._own: dict[str, Moments] = {}

    @cached_property
    def variables(self) -> dict[str, _dataset.Variable]:
        return _dataset.variables_of(self.result)

    @cached_property
    def facts(self) -> StudyFacts:
        members = self.sums.members if self.sums else self.result.get("member")
        return StudyFacts.of(self.result, None if members is None else np.asarray(members))

    @property
    def runs(self) -> int:
        """All that count, for each truth."""
        return len(self.sums.runs) if self.sums else self.result.sizes["run"]

    def at_the_end(self) -> "Sample":
        return Sample(self.result.isel(t=[-1]), self.sums and self.sums.at_the_end())

    def moments(self, name: str) -> Moments:
        """Of a metric, by (entry, agent, truth, t)."""
        if name not in self._own:
            summed = self.sums and self.sums.own.get(name)
            self._own[name] = Moments.of(summed) if summed else moments_of(self.result[name])
        return self._own[name]

    def differences(self, name: str, pairs: Sequence[Pair]) -> Moments:
        """By (entry, pair, truth, t): each pair's second agent less its first."""
        summed = self.sums and self.sums.differences(name, pairs)
        events = self.moments(name).event
        sums = summed or _sums_of(self.result[name], pairs)
        return Moments.of(sums).as_differences(*(events[:, x] for x in np.transpose(pairs)))

    @cached_property
    def luck(self) -> Moments:
        """`regret` less `realised_regret`, of a sample `at_the_end`."""
        summed = self.sums and self.sums.own.get(LUCK)
        regret, realised = self.result["regret"], self.result["realised_regret"]
        return Moments.of(summed or _sums_of(regret, less=realised))


def moments_of(values: xr.DataArray, less: xr.DataArray | None = None) -> Moments:
    """The moments over runs by (entry, agent, truth, t), of `values` or of `values` − `less`."""
    moments = Moments.of(_sums_of(values, less=less))
    if less is None:
        return moments
    return moments.as_differences(moments_of(values).event, moments_of(less).event)


@np.errstate(invalid="ignore")  # a metric may be infinite
def _sums_of(
    values: xr.DataArray, pairs: Sequence[Pair] = (), less: xr.DataArray | None = None
) -> PowerSums:
    """Read a slab at a time. With `pairs`, the axis of the agents has those pairs' differences."""
    axes = (next((x for x in values.dims if x not in AXES), "entry"), "agent", "truth", "t", "run")
    entries, agents, truths, checkpoints, runs = (values.sizes.get(axis, 1) for axis in axes)
    # A slab takes the entries of one stored chunk, then as many runs, truths and entries as fit.
    together = min(values.encoding.get("preferred_chunks", {}).get(axes[0], 1), entries)
    room = _SLAB // (agents * checkpoints * together)
    size = min(runs, power_of_two(room))
    steps = together * max(room // (size * truths), 1), max(room // size, 1), size
    cuts = [
        [slice(first, first + step) for first in range(0, length, step)]
        for length, step in zip((entries, truths, runs), steps, strict=True)
    ]

    def read(source: xr.DataArray, place: tuple[slice, ...]) -> NDArray[np.float64]:
        chosen = dict(zip((axes[0], "truth", "run"), place, strict=True))
        part = source.variable.isel(chosen, missing_dims="ignore").compute()
        return np.ascontiguousarray(part.set_dims(axes).to_numpy(), float)

    def summed(slab: NDArray[np.float64]) -> PowerSums:
        if not pairs:
            return PowerSums.of(slab)
        some = (np.transpose(pairs[i : i + agents]) for i in range(0, len(pairs), agents))
        tables = [PowerSums.of(slab[:, others] - slab[:, bases]).table for bases, others in some]
        return PowerSums(slab.shape[-1], np.concatenate(tables, axis=2))

    sources, places = [values] if less is None else [values, less], list(itertools.product(*cuts))
    slabs: Any = ([read(x, place) for x in sources] for place in places)
    table = np.empty((9, entries, len(pairs) or agents, truths, checkpoints))
    for (entry, truth, run), sides in zip(
        places, read_ahead(slabs) if places[1:] else slabs, strict=True
    ):
        sums = summed(sides[0] if less is None else sides[0] - sides[1])
        if run.start:
            sums = PowerSums(run.start, table[:, entry, :, truth]).then(sums)
        table[:, entry, :, truth] = sums.table
    return PowerSums(runs, table)
