"""The Bayes agent's action: from a certified plan where the class allows one, else by search."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._draws import one_of
from gril_jax._numerics._records import Array, Index, Real, Record, pick, static
from gril_jax._numerics._streams import Key
from gril_jax._numerics._timelines import Fixed, Formula, Piecewise, Series
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Filter
from gril_jax.envs._forms._mdps import plain_mdps
from gril_jax.envs._forms._tabular import MdpArrays
from gril_jax.planning._beliefs._interpolation import argmax
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner
from gril_jax.planning._search import _expectimax
from gril_jax.planning._search._mixture import TimeState
from gril_jax.planning._tabular._planner import TablePlan
from gril_jax.planning._tabular._sweeps import fixed_point
from gril_jax.planning._units import RewardUnits

_LARGEST_CROSS = 2**22  # of members² × states × outcomes, for `CommittedValue`


class BayesPolicy(Record, ABC):
    form: Form

    @abstractmethod
    def action(self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key) -> Index:
        """Ties go to the lowest action, unless there is a `key`."""

    @property
    def scratch(self) -> int:
        """About how many numbers one run needs while it chooses an action."""
        return 2**10


class Certified(BayesPolicy):
    """Follows a plan for the mixture ξ as one POMDP, whose error has a bound."""

    time: TimeState
    plan: Plan  # of the mixture

    def action(self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key) -> Index:
        belief = self.time.belief(self.form, weights, filter, t)[None]
        action, permitted = self.plan.choose(0, belief, t, key), self.form.permitted(filter)
        if permitted is None:
            return action
        if key is not None:
            return one_of(self.plan.tied(0, belief, t) & permitted, key)
        # An action that is not allowed is a copy of the first that is.
        return jnp.where(pick(permitted, action), action, one_of(permitted))


class LeafValue(Record, ABC):
    """An estimate of ξ's normalised value at the leaves of the search."""

    @abstractmethod
    def value(self, weights: Float[Array, " M"], filter: Filter, t: Index) -> Real: ...


class InformedValue(LeafValue):
    """The value if the truth were revealed at the leaf: an upper bound that ignores exploring."""

    plan: Plan

    def value(self, weights: Float[Array, " M"], filter: Filter, t: Index) -> Real:
        return jnp.sum(weights * self.plan.value(filter, t))


class CommittedValue(LeafValue):
    """The value of following one member's policy for ever: a lower bound.

    The member is the one with the largest posterior weight × `advantage`.
    """

    advantage: Float[Array, "S M"]  # each member's optimal value minus the least of `values`
    policy: Int[Array, " M"]  # the index of each member's policy among the K distinct ones
    values: Float[Array, "K S M"]  # of each distinct policy in each member

    def value(self, weights: Float[Array, " M"], filter: Index, t: Index) -> Real:
        member = argmax(weights * pick(self.advantage, filter))
        return jnp.sum(weights * pick(self.values, pick(self.policy, member), filter))


class Searched(BayesPolicy):
    """Expectimax to a fixed `depth`, with an estimate of the value at the leaves."""

    leaves: Series[LeafValue]
    shares: Series[Array]  # γ_{t+k} / Γ_t for each step k of the search, then the remaining mass
    units: RewardUnits
    depth: int = static()

    @property
    def scratch(self) -> int:
        return _expectimax.tree_size(self.form, self.depth)

    def action(self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key) -> Index:
        shares = self.shares.at(t)

        def leaf(weights: Array, filter: Filter) -> Real:
            return shares[-1] * self.leaves.at(t).value(weights, filter, t + self.depth)

        q = _expectimax.action_values(
            self.form, weights, filter, t, shares[:-1], _expectimax.reward, leaf
        )
        return self.units.best(q, shares[0], weights, key)


def searched(form: Form, planner: Planner[Any], depth: int) -> tuple[Searched, str]:
    """The policy, and the name of its estimate at the leaves."""
    leaves: Series[LeafValue] = _InformedValues(planner, depth)
    name = "the members' optimal values"
    crossed = form.members**2 * form.states * form.outcomes
    if plain_mdps(form) and planner.cycle == Cycle(1, 1) and crossed <= _LARGEST_CROSS:
        leaves, name = _CommittedValues(planner), "the most promising member's policy"
    shares = _SearchShares(planner.discount, depth)
    return Searched(form, leaves, shares, planner.units, depth), name


class _InformedValues(Piecewise[LeafValue]):
    """`InformedValue` with the plan of the leaves' step, which is so many `steps` later."""

    def __init__(self, planner: Planner[Any], steps: int) -> None:
        self.planner, self.steps = planner, steps

    def piece(self, t: int) -> tuple[LeafValue, int]:
        plan, end = self.planner.window(t + self.steps)
        return InformedValue(plan), end - self.steps

    def whole(self, last: int) -> Series[LeafValue]:
        return Fixed(InformedValue(self.planner.whole(last + self.steps)))


class _SearchShares(Formula[Array]):
    def __init__(self, discount: Discount, depth: int) -> None:
        self.discount, self.depth = discount, depth

    def evaluate(self, t: Array) -> Array:
        k = np.arange(self.depth + 1)
        weights = np.where(k < self.depth, self.discount.weight(t[:, None] + k), 1)
        return weights * self.discount.remaining(t[:, None], k)


class _CommittedValues(Piecewise[LeafValue]):
    """`CommittedValue`, computed when it is first needed."""

    def __init__(self, planner: Planner[TablePlan]) -> None:
        self.planner = planner
        self._leaves: CommittedValue | None = None

    def piece(self, t: int) -> tuple[CommittedValue, int]:
        plan, end = self.planner.window(1)
        self._leaves = self._leaves or _committed(jax.device_get(plan))
        return self._leaves, end


def _committed(plan: TablePlan) -> CommittedValue:
    """Evaluate every distinct policy in every member, as one class of MDPs with one action."""
    form, weights, (origin, size) = plan.form, plan.scale.weights, plan.scale.units
    policies, place = np.unique(plan.policy[0], axis=0, return_inverse=True)

    def crossed(table: Array) -> Array:
        taken = table[:, 0][:, np.arange(form.states), policies].swapaxes(0, 1)
        return taken.reshape(-1, 1, form.states, 1, taken.shape[-1])

    probs, after, reward = map(crossed, form.full_arrays())
    never = np.zeros((len(probs), 0), np.int32)
    chains = MdpArrays(probs, probs, after, reward, form.initial, never, 0)
    values, _ = fixed_point(chains, 1, weights, 2000)
    values = values.reshape(len(policies), form.members, -1).swapaxes(1, 2)
    advantage = plan.onward[0].T - values.min(axis=(0, 2))[:, None]
    return CommittedValue(advantage.copy(), place.astype(np.int32), (origin + size * values).copy())
