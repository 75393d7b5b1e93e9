"""What a plan offers inside a kernel."""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from gril_jax._numerics._draws import one_of
from gril_jax._numerics._records import Array, Flag, Index, Real, Record, pick
from gril_jax._numerics._streams import Key
from gril_jax._support._overrides import covers
from gril_jax.envs._contracts._model import Filter, World
from gril_jax.planning._units import RewardUnits


class WindowInfo(NamedTuple):
    """The W consecutive steps from `first` that a plan covers, and the units of its tables."""

    first: Index
    weights: Float[Array, " W"]  # λ_t
    units: RewardUnits
    has_mass: Float[Array, " W"]  # 1 where Γ_t > 0, and 0 elsewhere


_ONE_STEP = WindowInfo(np.int32(1), np.ones(1), RewardUnits(*np.arange(2.0)), np.ones(1))


class Plan(Record, ABC):
    """Every member's discounted optimal policy. Values are normalised, in the user's units.

    A subclass needs only `q`. A built-in one covers a window of W steps, which may repeat.
    """

    scale: WindowInfo = field(default=_ONE_STEP, kw_only=True)

    @abstractmethod
    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        """Each member's optimal value of each action at step `t`, after the history in `filter`."""

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        """The action of `member`'s optimal policy."""
        return self.best(pick(self.q(filter, t), member), t)

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        """All the actions that are best for `member`."""
        q = self.scale.units(pick(self.q(filter, t), member))
        return q >= self._least_tied(q, t)

    def choose(self, member: Index, filter: Filter, t: Index, key: Key) -> Index:
        """One of the `tied` actions, uniformly. Without a `key` it is `action`."""
        if key is None or not self.has_ties:
            return self.action(member, filter, t)
        return one_of(self.tied(member, filter, t), key)

    def action_law(
        self, member: Index, filter: Filter, t: Index, random: bool
    ) -> Float[Array, " A"]:
        """The probability that `choose` gives each action, with a key if `random`."""
        tied = self.tied(member, filter, t)
        if not (random and self.has_ties):
            tied = jnp.arange(len(tied)) == self.action(member, filter, t)
        return tied / jnp.sum(tied, dtype=float)

    @property
    def has_ties(self) -> bool:
        """Whether ties can be drawn. Not if a subclass overrides `action` and leaves `tied`."""
        return covers(self, "tied", "action")

    def value(self, filter: Filter, t: Index) -> Float[Array, " M"]:
        """Each member's optimal value."""
        return jnp.max(self.q(filter, t), axis=-1)

    def best(self, values: Float[Array, " K"], t: Index, key: Key = None) -> Index:
        """The index of the largest of some values. Ties go to the lowest, unless there is a key."""
        return self.scale.units.best(values, self._weight(t), key=key)

    def gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        """V*_t − Q*_t(`action`), where the truth `member` is in `world`."""
        q = self._q(member, world, t)
        return self.scale.units.size * (jnp.max(q) - pick(q, action))

    def is_best(self, member: Index, world: World, t: Index, action: Index) -> Flag:
        """Whether `action` ties with the best there."""
        q = self._q(member, world, t)
        return pick(q, action) >= self._least_tied(q, t)

    def error_bound(self, member: Index, world: World, t: Index) -> Real:
        """How far V*_t can be above the planned value there."""
        return 0.0

    def most_lost(self, member: Index) -> Real | None:
        """A bound on any policy's mean value gap, for a model that lists no outcomes."""
        return None

    def value_slack(self, member: Index, filter: Filter, t: Index) -> Real:
        """A quick bound on the error of a member's `value`, if it varies with the history."""
        return 0.0

    def holds(self, t: Index) -> Index | None:
        """For how many steps from `t` on no policy changes, or None if that is never long."""
        return None

    def _q(self, member: Index, world: World, t: Index) -> Float[Array, " A"]:
        """The truth's Q in the planner's units. By default its `world` is passed as the filter."""
        return pick(self.q(world, t), member)

    def _in_reward_units(self, values: Array, t: Index) -> Array:
        origin, size = self.scale.units
        return origin * pick(self.scale.has_mass, self._slot(t)) + size * values

    def _least_tied(self, values: Array, t: Index) -> Real:
        return self.scale.units.least_tied(jnp.max(values), self._weight(t))

    def _slot(self, t: Index) -> Index:
        """The row of step `t` in the window's tables."""
        return jnp.remainder(t - self.scale.first, len(self.scale.weights))

    def _weight(self, t: Index) -> Real:
        return pick(self.scale.weights, self._slot(t))
