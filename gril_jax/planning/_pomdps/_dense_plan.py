"""The plan for small POMDPs, as a kernel reads it: α-vectors and beliefs over all their states."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._records import static
from gril_jax._fast._ties import least_marked, near_the_top
from gril_jax._fast._vectors import across, argmax
from gril_jax.envs._forms._pomdp_forms import HiddenState
from gril_jax.planning._plan import Plan
from gril_jax.planning._pomdps._dense_backups import DenseBounds, DenseModel, over_reached
from gril_jax.planning._pomdps._interpolation import (
    LEAST_GAIN,
    MOST_TO_PIVOT,
    ROUNDING,
    Simplex,
    largest_share,
)


class DensePlan(Plan):
    """The policy takes the first action of the best α-vector, and so earns the lower bound."""

    model: DenseModel
    reached: Int[Array, "M S"] | None  # the class's number of each of the model's states
    beliefs: Float[Array, "M N S"]  # the first S are the corners
    now: DenseBounds  # with the leading axes W and M
    onward: Float[Array, "W M K S"]  # the α-vectors of the next step
    has_ties: bool = static(default=True)  # whether actions tie at any of the `beliefs`

    def action(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Index:
        alphas, actions = (pick(x, self._slot(t), member) for x in self.now[:2])
        values = across(jnp.add, alphas * self._own(member, pick(filter, member))[None], 1)[:, 0]
        good = near_the_top(values, partial(self._least_tied, t=t))
        return least_marked(good, actions, self.model.reward.shape[1] - 1)

    def tied(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Bool[Array, " A"]:
        """The best actions by one step of lookahead. Each earns at least the lower bound."""
        if not self.has_ties:
            return np.arange(self.model.reward.shape[1]) == self.action(member, filter, t)
        q = self._q(member, HiddenState(0, pick(filter, member), 0.0), t)
        return q >= self._least_tied(q, t)

    def q(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, "M A"]:
        """One step of lookahead on the lower bound."""
        alphas = pick(self.onward, self._slot(t))
        q = jax.vmap(partial(self._lookahead, t=t))(self.model, alphas, self._all_own(filter))
        return self._in_reward_units(q, t)

    def value(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, " M"]:
        alphas = pick(self.now.alphas, self._slot(t))
        return self._in_reward_units(jax.vmap(_lower_at)(self._all_own(filter), alphas), t)

    def gap(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        """The action's gap from the lower bound L. Discounted, the gaps sum to L − V^π."""
        taken = DenseModel(*(pick(table, member, action) for table in self.model))
        belief = self._own(member, world.belief)
        q = self._lookahead(taken, pick(self.onward, self._slot(t), member), belief, t)
        return self.scale.units.size * (self._lower(member, belief, t) - q)

    def error_bound(self, member: Index, world: HiddenState, t: Index) -> Real:
        pivot = self.beliefs.shape[-1] <= MOST_TO_PIVOT
        return self._width(member, self._own(member, world.belief), t, pivot=pivot)

    def value_slack(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Real:
        return self._width(member, self._own(member, pick(filter, member)), t, pivot=False)

    def _own(self, member: Index, belief: Array) -> Float[Array, " S"]:
        return over_reached(belief, self.reached, member)

    def _all_own(self, filter: Array) -> Float[Array, "M S"]:
        return filter if self.reached is None else jnp.take_along_axis(filter, self.reached, 1)

    def _q(self, member: Index, world: HiddenState, t: Index) -> Float[Array, " A"]:
        model = DenseModel(*(pick(table, member) for table in self.model))
        alphas = pick(self.onward, self._slot(t), member)
        return self._lookahead(model, alphas, self._own(member, world.belief), t)

    def _width(self, member: Index, belief: Array, t: Index, *, pivot: bool) -> Real:
        """The distance between the bounds on a member's value at `belief`, in reward units."""
        upper, informed = (pick(x, self._slot(t), member) for x in self.now[2:])
        mixed = interpolated(pick(self.beliefs, member), upper, belief, pivot=pivot)
        width = jnp.minimum(mixed, jnp.max(informed @ belief)) - self._lower(member, belief, t)
        return self.scale.units.size * jnp.maximum(width, 0)

    def _lower(self, member: Index, belief: Array, t: Index) -> Real:
        return _lower_at(belief, pick(self.now.alphas, self._slot(t), member))

    def _lookahead(self, model: DenseModel, alphas: Array, belief: Array, t: Index) -> Array:
        after = jnp.einsum("s,...st->...t", belief, model.joint)
        later = jnp.sum(_lower_at(after, alphas), axis=-1)
        return self._weight(t) * (model.reward @ belief) + (1 - self._weight(t)) * later


def _lower_at(beliefs: Float[Array, "*rows S"], alphas: Float[Array, "K S"]) -> Array:
    return jnp.max(beliefs @ alphas.T, axis=-1)


def interpolated(
    beliefs: Float[Array, "N S"],
    upper: Float[Array, " N"],
    point: Float[Array, " S"],
    *,
    pivot: bool,
) -> Real:
    """The `upper` bound at `point`: by the sawtooth rule, or if it may `pivot` on the hull."""
    corners = upper[: len(point)]
    fits = largest_share(jnp.asarray(point)[:, None], beliefs.T, 0)
    sawtooth = corners @ point - jnp.max(fits * (beliefs @ corners - upper))
    if not pivot:
        return sawtooth
    usable = jnp.where((fits > 0) & (jnp.max(fits) < 1 - ROUNDING), upper, jnp.inf)

    def gains(simplex: Simplex) -> Float[Array, " N"]:
        return beliefs @ simplex.plane(upper) - usable

    def exchange(carry: tuple[Index, Simplex, Array]) -> tuple[Index, Simplex, Array]:
        simplex = carry[1].entered(argmax(carry[2]), beliefs)
        return carry[0] + 1, simplex, gains(simplex)

    def goes_on(carry: tuple[Index, Simplex, Array]) -> Array:
        return (carry[0] < carry[1].most_pivots) & (jnp.max(carry[2]) > LEAST_GAIN)

    first = Simplex.of_corners(jnp.asarray(point))
    start: tuple[Index, Simplex, Array] = 0, first, gains(first)
    _, simplex, _ = lax.while_loop(goes_on, exchange, start)
    hull = jnp.where(simplex.gives(point, beliefs), simplex.shares @ upper[simplex.nodes], jnp.inf)
    return jnp.minimum(hull, sawtooth)
