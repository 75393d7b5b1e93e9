"""The `Plan`: each member's optimal policy, and the units in which its values are compared.

Users often forbid an action by a huge penalty, so no tolerance here depends on the range of the
rewards. Each is relative to the value that it applies to, with a typical reward as its floor.
"""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._base._overriding import overrides
from gril_jax._base._records import Record
from gril_jax._fast._random import Key, one_of
from gril_jax.discounts._discount import Discount
from gril_jax.envs._forms._model import Filter, Form, World

EPS = float(np.finfo(float).eps)
MEMBER_SLACK = 1e-9  # two members' log-weights tie if they are within so many nats
_ORDINARY = 1000  # a reward is extreme if it is this much farther from the origin than the nearest


class RewardUnits(NamedTuple):
    """A reward r counts as (r − `origin`) / `size`, which is about 1 unless r is extreme."""

    origin: Real  # a reward close to a best action's mean, so that an offset costs no digits
    size: Real  # a power of 2, so that scaling is exact

    @classmethod
    def of(cls, form: Form) -> "RewardUnits":
        rewards = np.asarray(form.outcome_rewards)
        means = form.mean_of(form.outcome_rewards)
        best = means.max(axis=-1)
        origin = rewards.flat[np.abs(rewards - best.flat[np.abs(best).argmin()]).argmin()]
        pairs = (rewards, np.abs(rewards)), (means, form.mean_of(np.abs(rewards)))
        apart = np.hstack([np.abs(x - origin)[np.abs(x - origin) > 8 * EPS * y] for x, y in pairs])
        if not len(apart):
            return cls(origin, np.float64(2.0 ** np.frexp(origin)[1]))
        size = max(apart[apart <= _ORDINARY * apart.min()].max(), 1e-200 * apart.max())
        return cls(origin, np.float64(2.0 ** (np.frexp(size)[1] - 1)))

    def __call__(self, reward: Array) -> Array:
        return (reward - self.origin) / self.size

    @property
    def rounding(self) -> Real:
        """The rounding error that the user's rewards already have, in these units."""
        return 4 * EPS * jnp.abs(self.origin) / self.size

    def least_tied(self, best: Array, weight: Real) -> Array:
        """The least value that ties with `best`, both in these units, where λ_t is `weight`."""
        return best - tie_slack(best, weight) - weight * self.rounding

    def best(
        self,
        values: Float[Array, " K"],
        weight: Real,
        posterior: Array | None = None,
        key: Key = None,
    ) -> Int[Array, ""]:
        """The index of the first largest of normalised `values`, which are in the user's units.

        `weight` is λ_t. With a `key`, ties are drawn uniformly. If the values are means under a
        `posterior`, its rounding error also counts towards a tie.
        """
        top = self(jnp.max(values))
        doubt = 0 if posterior is None else MEMBER_SLACK * (1 - jnp.max(posterior))
        posterior_error = weight * doubt * (1 + jnp.abs(top))
        slack = tie_slack(top, weight) + posterior_error + 2 * self.rounding
        return first_best(values, self.size * slack, key)


def first_best(
    values: Float[Array, "*rows K"], slack: Array | float, key: Key = None
) -> Int[Array, "*rows"]:
    """The lowest index whose value is within `slack` of the largest; with a `key`, any of them."""
    return one_of(values >= jnp.max(values, axis=-1, keepdims=True) - slack, key)


def tie_slack(best: Array, weight: Real) -> Array:
    """How far below `best` a normalised value still ties with it, where λ_t is `weight`."""
    return jnp.clip(1e-9 * weight, 1e-14, 2e-12) * (1 + jnp.abs(best))


def most_lost(form: Form, discount: Discount, t: int, *, maximises: bool) -> float:
    """A bound on V* − V^π from step `t` on: the range of the mean rewards that π can get.

    An agent that `maximises` reward, in a member or in the mixture, never takes an action that
    costs more at once than all later steps can make up for.
    """
    means = form.mean_of(form.outcome_rewards)
    shared = 0 if form.shows_state else (0, 1)  # the member, and the state if it is hidden
    least, most = np.atleast_2d(means.min(axis=shared), means.max(axis=shared))
    span = float(most.max() - least.min())
    sure = least.max(axis=-1, keepdims=True)
    if not maximises or span == 0:
        return span
    beyond = max(min(1e-9 * float(RewardUnits.of(form).size) / span, 1e-9), 1e-300)
    weight = _least_weight(discount, t, beyond)
    taken = weight * (sure - most) <= 2 * (most.max() - sure.min())
    return min(float(most.max() - least[taken].min() + beyond * span), span)


def _least_weight(discount: Discount, t: int, mass: float) -> float:
    """The least λ above 0, from step `t` until only `mass` of Γ_t is left."""
    cycle = discount.cycle
    period = 1000
    steps = t + np.arange(min(max(cycle.start - t, 0), 10**6) + period if cycle else period)
    weights = discount.weight(np.append(steps, steps[:period] + discount.horizon(t, mass)))
    return float(weights[weights > 0].min(initial=1))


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

    scale: WindowInfo = field(default=_ONE_STEP, kw_only=True)  # the window's steps and units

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
        return overrides(self, Plan, "tied") or not overrides(self, Plan, "action")

    def value(self, filter: Filter, t: Index) -> Float[Array, " M"]:
        """Each member's optimal value."""
        return jnp.max(self.q(filter, t), axis=-1)

    def best(self, values: Float[Array, " K"], t: Index, key: Key = None) -> Index:
        """The index of the largest of some values. Ties go to the lowest, unless there is a key."""
        return self.scale.units.best(values, self._weight(t), key=key)

    def gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        """`V*_t − Q*_t(action)`, where the truth `member` is in `world`."""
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
