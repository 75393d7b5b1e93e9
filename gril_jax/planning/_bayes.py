"""The Bayes agent's action: from a certified plan where the class allows one, else by search."""

from abc import ABC, abstractmethod
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._arrays import Formula, Index, Record, Series, Tensor, Timeline, pick, static
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._form import Filter, Form
from gril_jax.envs._mdp_form import Mdps
from gril_jax.planning import _search
from gril_jax.planning._beliefs._interpolation import argmax
from gril_jax.planning._induction import TablePlan, fixed_point
from gril_jax.planning._mixture import Clock
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner
from gril_jax.planning._units import Units

_LARGEST_CROSS = 2**22  # members² × states × outcomes


class BayesPolicy(Record, ABC):
    form: Form

    @abstractmethod
    def action(self, weights: Float[Tensor, " M"], filter: Filter, t: Index) -> Index: ...


class Certified(BayesPolicy):
    clock: Clock
    plan: Plan  # of the mixture

    def action(self, weights: Float[Tensor, " M"], filter: Filter, t: Index) -> Index:
        return self.plan.action(0, self.clock.belief(self.form, weights, filter, t)[None], t)


class Leaves(Record, ABC):
    """An estimate of ξ's normalised value where the search ends."""

    @abstractmethod
    def value(
        self, weights: Float[Tensor, " M"], filter: Filter, t: Index
    ) -> Float[Tensor, ""]: ...


class InformedLeaves(Leaves):
    """As if the truth were revealed there: an upper bound, which puts no value on exploring."""

    plan: Plan

    def value(self, weights: Float[Tensor, " M"], filter: Filter, t: Index) -> Float[Tensor, ""]:
        return jnp.sum(weights * self.plan.value(filter, t))


class CommittedLeaves(Leaves):
    """Keep for ever to the most promising member's policy: a lower bound."""

    promise: Float[Tensor, "S M"]  # each member's optimal value, above that of the worst of the K
    policy: Int[Tensor, " M"]  # its place among the K distinct policies
    values: Float[Tensor, "K S M"]  # of each of those in each member

    def value(self, weights: Float[Tensor, " M"], filter: Index, t: Index) -> Float[Tensor, ""]:
        member = argmax(weights * pick(self.promise, filter))
        return jnp.sum(weights * pick(self.values, pick(self.policy, member), filter))


class Searched(BayesPolicy):
    leaves: Leaves
    shares: Series  # γ_{t+k} / Γ_t for each step k of the search, and then the mass that is left
    units: Units
    depth: int = static()

    def action(self, weights: Float[Tensor, " M"], filter: Filter, t: Index) -> Index:
        shares = self.shares.at(t)

        def leaf(weights: Tensor, filter: Filter) -> Float[Tensor, ""]:
            return shares[-1] * self.leaves.value(weights, filter, t + self.depth)

        q = _search.action_values(self.form, weights, filter, t, shares[:-1], _search.reward, leaf)
        return self.units.best(q, shares[0], weights)


def searched(form: Form, planner: Planner, depth: int) -> tuple[Searched, str]:
    """The policy, and the name of its estimate at the leaves."""
    stationary = isinstance(form, Mdps) and planner.cycle == Cycle(1, 1)
    leaves: Any = InformedLeaves(cast(Plan, _Ahead(planner, depth)))
    name = "the members' optimal values"
    if stationary and form.members * cast(Mdps, form).probs.size <= _LARGEST_CROSS * form.actions:
        leaves, name = _Committed(planner), "the most promising member's policy"
    shares = cast(Series, _Shares(planner.discount, depth))
    return Searched(form, leaves, shares, planner.units, depth), name


class _Ahead(Timeline):
    """The plan for `steps` steps later."""

    def __init__(self, planner: Planner, steps: int) -> None:
        self.planner, self.steps = planner, steps

    def window(self, t: int) -> tuple[Plan, int]:
        plan, end = self.planner.window(t + self.steps)
        return plan, end - self.steps


class _Shares(Formula):
    def __init__(self, discount: Discount, depth: int) -> None:
        self.discount, self.depth = discount, depth

    def evaluate(self, t: Tensor) -> Tensor:
        k = np.arange(self.depth + 1)
        weights = np.where(k < self.depth, self.discount.weight(t[:, None] + k), 1)
        return weights * self.discount.remaining(t[:, None], k)


class _Committed(Timeline):
    """`CommittedLeaves`, made when first needed."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._leaves: CommittedLeaves | None = None

    def window(self, t: int) -> tuple[CommittedLeaves, int]:
        plan, end = self.planner.window(1)
        self._leaves = self._leaves or _committed(jax.device_get(plan))
        return self._leaves, end


def _committed(plan: TablePlan) -> CommittedLeaves:
    """Evaluate every distinct policy in every member, as one class of MDPs with one action."""
    form, weights, (origin, size) = plan.form, plan.scale.weights, plan.scale.units
    policies, place = np.unique(plan.policy[0], axis=0, return_inverse=True)

    def crossed(table: Tensor) -> Tensor:
        whole = np.broadcast_to(table, form.probs.shape)[:, 0]
        taken = whole[:, np.arange(form.states), policies].swapaxes(0, 1)
        return taken.reshape(-1, 1, form.states, 1, taken.shape[-1])

    tables = {name: crossed(getattr(form, name)) for name in ("probs", "next_state", "reward")}
    values, _ = fixed_point(form.replace(**tables), 1, weights, 2000)
    values = values.reshape(len(policies), form.members, -1).swapaxes(1, 2)
    promise = plan.onward[0].T - values.min(axis=(0, 2))[:, None]
    return CommittedLeaves(promise.copy(), place.astype(np.int32), (origin + size * values).copy())
