"""A plan of α-vectors, as kernels read it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from gril_jax._numerics._compiling import sized_jit
from gril_jax._numerics._records import Array, Index, Real, pick, static
from gril_jax.envs._forms._pomdps import HiddenState
from gril_jax.planning._beliefs._backups import (
    BeliefGraph,
    Bounds,
    Pomdp,
    action_values,
    backup_bounds,
    lower_at,
    over_members,
)
from gril_jax.planning._beliefs._interpolation import interpolate
from gril_jax.planning._plan import Plan
from gril_jax.planning._units import tie_slack


class BeliefPlan(Plan):
    """The policy takes the first action of the best α-vector, and so earns the lower bound."""

    model: Pomdp
    beliefs: Float[Array, "M N S"]
    now: Bounds  # with the leading axes W and M
    onward: Float[Array, "W M K S"]  # the α-vectors of the next step
    has_ties: bool = static(default=True)  # whether actions tie at any of the `beliefs`

    def action(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Index:
        alphas, actions = (pick(x, self._slot(t), member) for x in self.now[:2])
        values = jnp.sum(alphas * pick(filter, member)[None], axis=-1)
        good = values >= self._least_tied(values, t)
        return jnp.min(jnp.where(good, actions, self.model.reward.shape[1] - 1))

    def tied(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Bool[Array, " A"]:
        """The best actions by one step of lookahead. Each earns at least the lower bound."""
        if not self.has_ties:
            return np.arange(self.model.reward.shape[1]) == self.action(member, filter, t)
        q = self._q(member, HiddenState(0, pick(filter, member), 0.0), t)
        return q >= self._least_tied(q, t)

    def q(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, "M A"]:
        """One step of lookahead on the lower bound."""

        def of(model: Pomdp, alphas: Array, belief: Array) -> Float[Array, " A"]:
            return self._lookahead(model, alphas, belief, t)

        alphas = pick(self.onward, self._slot(t))
        return self._in_reward_units(jax.vmap(of)(self.model, alphas, filter), t)

    def value(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, " M"]:
        alphas = pick(self.now.alphas, self._slot(t))
        return self._in_reward_units(jax.vmap(lower_at)(filter, alphas), t)

    def gap(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        """Measured from the lower bound L, so the discounted gaps sum to L − the agent's value."""
        taken = Pomdp(*(pick(table, member, action) for table in self.model))
        q = self._lookahead(taken, pick(self.onward, self._slot(t), member), world.belief, t)
        return self.scale.units.size * (self._lower(member, world.belief, t) - q)

    def _q(self, member: Index, world: HiddenState, t: Index) -> Float[Array, " A"]:
        model = Pomdp(*(pick(table, member) for table in self.model))
        return self._lookahead(model, pick(self.onward, self._slot(t), member), world.belief, t)

    def error_bound(self, member: Index, world: HiddenState, t: Index) -> Real:
        return self._width(member, world.belief, t, pivot=True)

    def value_slack(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Real:
        return self._width(member, pick(filter, member), t, pivot=False)

    def _width(self, member: Index, belief: Array, t: Index, *, pivot: bool) -> Real:
        """The distance between the bounds on a member's value at `belief`, in reward units."""
        upper, informed = (pick(x, self._slot(t), member) for x in self.now[2:])
        mixed = interpolate(pick(self.beliefs, member), upper, belief, pivot=pivot).of(upper)
        width = jnp.minimum(mixed, jnp.max(informed @ belief)) - self._lower(member, belief, t)
        return self.scale.units.size * jnp.maximum(width, 0)

    def _lower(self, member: Index, belief: Array, t: Index) -> Real:
        return lower_at(belief, pick(self.now.alphas, self._slot(t), member))

    def _lookahead(self, model: Pomdp, alphas: Array, belief: Array, t: Index) -> Array:
        later = jnp.sum(lower_at(jnp.einsum("s,...st->...t", belief, model.joint), alphas), axis=-1)
        return self._weight(t) * (model.reward @ belief) + (1 - self._weight(t)) * later


@sized_jit
def sweep(
    model: Pomdp, graph: BeliefGraph, bounds: Bounds, steps: Index, weights: Float[Array, " W"]
) -> tuple[Bounds, tuple[Bounds, Array, Bool[Array, " W"]]]:
    """Back `bounds` up through `steps` steps with these λ_t.

    Also returns, for each step, its bounds, the next step's α-vectors, and whether actions tie.
    """

    def back(done: Index, carry: tuple[Bounds, Any]) -> tuple[Bounds, Any]:
        later, slot = carry[0], steps - 1 - done
        now, lower = over_members(partial(backup_bounds, weight=weights[slot]), model, graph, later)
        q = jax.vmap(partial(action_values, weight=weights[slot]))(model, graph, lower)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return now, jax.tree.map(write, carry[1], (now, later.alphas, any_tie(q, weights[slot])))

    empty = jax.tree.map(lambda x: jnp.zeros((len(weights), *x.shape), x.dtype), bounds)
    return lax.fori_loop(0, steps, back, (bounds, (empty, empty.alphas, weights < 0)))


def any_tie(q: Float[Array, "*rows A"], weight: Real) -> Bool[Array, ""]:
    best = q.max(axis=-1, keepdims=True)
    return ((q >= best - tie_slack(best, weight)).sum(axis=-1) > 1).any()
