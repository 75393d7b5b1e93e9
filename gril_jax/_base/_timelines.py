"""Data that changes over the steps, which a kernel is given one window of steps at a time."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gril_jax._base import _limits
from gril_jax._base._arrays import NEVER, Array, Index, pick, size_of
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record
from gril_jax._base._settings import own_settings

T = TypeVar("T", covariant=True)
Tree = TypeVar("Tree")


class Timeline(ABC):
    """Data that changes over the steps, and is held on the host a *window* of steps at a time.

    It is a leaf of an actor or a tally, and offers its windows' methods. Before each call of a
    kernel, the driver puts the present window in its place.
    """

    _stays_on_host = True

    @abstractmethod
    def window(self, t: int) -> tuple[Any, int]:
        """A pytree that serves step `t`, and the first later step that it does not serve."""

    @abstractmethod
    def whole(self, last: int) -> Any:
        """One window for all steps up to `last`."""

    def _serving(self, t: Index) -> Any:
        if isinstance(t, jax.core.Tracer):
            raise InputError("a plan or a schedule must be a field of the actor that reads it")
        with own_settings(), jax.ensure_compile_time_eval():
            return self.window(int(t))[0]


def windows(tree: Tree, t: int) -> tuple[Tree, int]:
    """`tree` with each timeline replaced by its window at `t`, and the step where one ends."""
    leaves, structure = jax.tree.flatten(tree)
    opened = [leaf.window(t) if isinstance(leaf, Timeline) else (leaf, NEVER) for leaf in leaves]
    end = min((until for _, until in opened), default=NEVER)
    return jax.tree.unflatten(structure, [window for window, _ in opened]), end


def wholes(tree: Tree, last: int) -> Tree:
    """`tree` with each timeline replaced by one window up to step `last`."""
    return jax.tree.map(lambda x: x.whole(last) if isinstance(x, Timeline) else x, tree)


class Series(ABC, Generic[T]):
    """A value, which may be a pytree, for each step."""

    @abstractmethod
    def at(self, t: Index) -> T: ...


class Fixed(Record, Series[T]):
    value: T

    def at(self, t: Index) -> T:
        return self.value


class Rows(Record, Series[T]):
    """A row of `values` for each step from `first` on."""

    first: Index
    values: T

    def at(self, t: Index) -> T:
        return jax.tree.map(lambda column: pick(column, t - self.first), self.values)


class Pieces(Record, Series[T]):
    """A row of `values` for each stretch of steps."""

    ends: Int[Array, " K"]
    values: T

    def at(self, t: Index) -> T:
        return jax.tree.map(lambda column: pick(column, jnp.sum(self.ends[:-1] <= t)), self.values)


class HostSeries(Timeline, Series[T]):
    def at(self, t: Index) -> T:
        return self._serving(t).at(t)


class Formula(HostSeries[T]):
    """A function of the step that the host evaluates."""

    WIDTH = 2**14
    _latest: Rows[T] | None = None

    @abstractmethod
    def evaluate(self, t: Int[np.ndarray, "..."]) -> T: ...

    def window(self, t: int) -> tuple[Rows[T], int]:
        first = t - (t - 1) % self.WIDTH
        if self._latest is None or self._latest.first != first:
            steps = np.arange(first, first + self.WIDTH)
            self._latest = Rows(np.int32(first), self.evaluate(steps))
        return self._latest, first + self.WIDTH

    def whole(self, last: int) -> Rows[T]:
        _limits.check_entries(
            "a table over the steps", last, size_of(self.evaluate(np.ones(1, int)))
        )
        return Rows(np.int32(1), self.evaluate(np.arange(1, last + 1)))


class Piecewise(HostSeries[T]):
    """A value that the host works out, and that holds for a stretch of steps."""

    @abstractmethod
    def piece(self, t: int) -> tuple[T, int]:
        """The value at step `t`, and the first later step that has another."""

    def window(self, t: int) -> tuple[Series[T], int]:
        value, end = self.piece(t)
        return Fixed(value), end

    def whole(self, last: int) -> Series[T]:
        pieces = [self.piece(1)]
        while pieces[-1][1] <= last:
            _limits.check_entries("a table over the steps", len(pieces), size_of(pieces[0]))
            pieces.append(self.piece(pieces[-1][1]))
        values, ends = zip(*pieces, strict=True)
        return Pieces(np.array(ends), jax.tree.map(lambda *x: np.stack(x), *values))
