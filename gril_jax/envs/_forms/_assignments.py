"""A tensor given by assignments with wildcards, of which the last one to each entry holds."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._errors import InputError

ANY = -1  # in an index, the wildcard


class Entries(NamedTuple):
    """The nonzero entries of a tensor, in ascending order."""

    places: tuple[np.ndarray, ...]  # an array of indices for each axis
    values: np.ndarray

    @classmethod
    def of(cls, tensor: Any) -> "Entries":
        index = np.nonzero(tensor)
        return cls(index, np.asarray(tensor[index]))


class _Pattern(NamedTuple):
    """The assignments with wildcards on the same axes, but for those that a later one repeats."""

    sizes: NDArray[np.int64]  # the tensor's shape, with 1 for each wildcard
    keys: NDArray[np.int64]  # ascending flat indices in that shape
    order: NDArray[np.int64]  # the place of each among all assignments
    values: NDArray[np.float64]


class Assignments:
    """Entries that are never assigned are 0. Time and memory follow the nonzero values given."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape
        self._places: list[Any] = [[[ANY] * len(shape)]]
        self._values: list[Any] = [[0.0]]

    @classmethod
    def of(cls, rows: NDArray[np.float64], *shape: int) -> Self:
        """From a row for each assignment: its indices, and then its value."""
        made = cls(*shape)
        made.assign_each(rows[:, :-1].astype(int), rows[:, -1])
        return made

    @property
    def rows(self) -> NDArray[np.float64]:
        """As `of` takes them."""
        return np.column_stack([np.concatenate(self._places), np.concatenate(self._values)])

    def assign(self, index: Sequence[int], values: Any) -> None:
        """`tensor[index] = values`: a number, or an array or a SciPy matrix for the last axes."""
        whole = [*index, *[ANY] * (len(self.shape) - len(index))]
        self._places.append([whole])
        self._values.append([0.0 if values.ndim else float(values)])
        if values.ndim:
            nonzero = values.nonzero()
            places = np.tile(whole, (len(nonzero[0]), 1))
            places[:, -values.ndim :] = np.transpose(nonzero)
            self._places.append(places)
            self._values.append(values[nonzero])

    def assign_each(self, places: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        """One assignment for each row of `places`, in turn."""
        self._places.append(places)
        self._values.append(values)

    def at(self, *index: NDArray[np.int64]) -> NDArray[np.float64]:
        """The entries at these indices, one array for each axis, which are broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in index))
        entries = np.zeros(shape)
        latest = np.zeros(shape, int)
        for sizes, keys, order, values in self._patterns:
            wanted = np.ravel_multi_index(index, tuple(sizes), mode="clip")
            place = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            later = (keys[place] == wanted) & (order[place] > latest)
            entries[later] = values[place[later]]
            latest[later] = order[place[later]]
        return entries

    def nonzero(self) -> Entries:
        candidates = []
        for sizes, keys, _, values in self._patterns:
            given = keys[values != 0]
            free = tuple(self.shape // sizes)
            what = "with so many states, the nonzero probabilities"
            count = len(given) * np.prod(free, dtype=float)
            _limits.check_entries(what, len(given), *free)
            _limits.check_memory(what, 100 * count, "use a smaller model")
            if len(given):
                first = np.ravel_multi_index(np.unravel_index(given, tuple(sizes)), self.shape)
                spread = np.ravel_multi_index(tuple(np.indices(free, sparse=True)), self.shape)
                candidates.append(np.add.outer(first, spread).ravel())
        flat = np.unique(np.concatenate([np.zeros(0, int), *candidates]))
        values = self.at(*np.unravel_index(flat, self.shape))
        return Entries(np.unravel_index(flat[values != 0], self.shape), values[values != 0])

    def distributions(self, name: str) -> Entries:
        """`nonzero`, checked and renormalised as `_checks.distributions` does it for four axes."""
        index, values = self.nonzero()
        for i in np.flatnonzero(values < 0)[:1]:
            place = ", ".join(str(x[i]) for x in index)
            raise InputError(f"{name}[{place}] is {values[i]:.10g}; it must be at least 0")
        sums = np.zeros(self.shape[:3])
        np.add.at(sums, index[:3], values)
        _checks.distributions(name, sums[..., None], "M S A 1")
        return Entries(index, values / np.where(np.abs(sums - 1) < 1e-15, 1, sums)[index[:3]])

    @cached_property
    def _patterns(self) -> list[_Pattern]:
        places = np.concatenate(self._places)
        values = np.concatenate(self._values)
        wild = (places == ANY) @ 2 ** np.arange(len(self.shape))
        patterns = []
        for pattern in np.unique(wild):
            order = np.flatnonzero(wild == pattern)[::-1]
            sizes = np.where(places[order[0]] == ANY, 1, self.shape)
            keys = np.ravel_multi_index(tuple(places[order].T), tuple(sizes), mode="clip")
            keys, last = np.unique(keys, return_index=True)
            patterns.append(_Pattern(sizes, keys, order[last], values[order[last]]))
        return patterns
