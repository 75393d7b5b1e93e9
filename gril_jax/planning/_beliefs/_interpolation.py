"""Write a belief as a convex combination of known ones.

The optimal value is convex, so the same combination of upper bounds is an upper bound, at any step
and under any discount. The first S known beliefs are the corners, so one always exists.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Index, pick

_MOST_STATES_TO_PIVOT = 40  # beyond it, too many pivots are needed to gain much
_ROUNDING = 1e-11  # the largest 1-norm error of an interpolated belief


class Interpolation(NamedTuple):
    """A belief as Σ `shares` × the known beliefs at the indices `nodes`."""

    nodes: Int[Array, "*rows S"]
    shares: Float[Array, "*rows S"]

    def of(self, values: Float[Array, " N"]) -> Float[Array, "*rows"]:
        taken = pick(values, self.nodes)
        return jnp.sum(self.shares * taken, axis=-1)


class _Simplex(NamedTuple):
    interpolation: Interpolation
    inverse: Float[Array, "S S"]  # of the matrix whose columns are the basis's beliefs


_Pivoting: TypeAlias = tuple[Index, _Simplex, Index, Array]  # pivots, basis, next node, its gain


def argmax(values: Float[Array, "*rows K"]) -> Int[Array, "*rows"]:
    """As `jnp.argmax`, by two plain reductions, which XLA vectorises."""
    size = values.shape[-1]
    top = values == jnp.max(values, axis=-1, keepdims=True)
    places = jnp.where(top, jnp.arange(size, dtype=jnp.float32), size - 1)
    return jnp.min(places, axis=-1).astype(jnp.int32)


def interpolate(
    beliefs: Float[Array, "N S"],
    cost: Float[Array, " N"],
    target: Float[Array, " S"],
    *,
    pivot: bool = True,
) -> Interpolation:
    """A convex combination of `beliefs` that equals `target` and has a low `cost`.

    The sawtooth rule takes as much as it can of the single best belief, and corners for the rest.
    That is the first pivot of the simplex method, and with `pivot` more follow, down to the lower
    convex hull. The hull's error falls with the square of the beliefs' spacing, and the sawtooth's
    only linearly.
    """
    states = len(target)
    present = beliefs.T > 1e-200
    reciprocal, absent = jnp.where(present, 1 / beliefs.T, 0), jnp.where(present, 0.0, 2.0)

    def narrow(s: Index, fits: Array) -> Array:
        return jnp.minimum(fits, target[s] * reciprocal[s] + absent[s])

    fits = lax.fori_loop(0, states, narrow, jnp.ones(len(beliefs)), unroll=min(states, 12))
    same = fits > 1 - _ROUNDING / 10
    node = argmax(jnp.where(same, jnp.inf, fits * (beliefs @ cost[:states] - cost)))
    corners = Interpolation(jnp.arange(states, dtype=jnp.int32), target)
    sawtooth, _ = _enter(corners, node, beliefs[node])
    if not pivot or states > _MOST_STATES_TO_PIVOT:
        return sawtooth

    usable = jnp.where((fits > 0) & ~jnp.any(same), cost, jnp.inf)

    def entering(simplex: _Simplex) -> tuple[Index, Array]:
        gains = beliefs @ (cost[simplex.interpolation.nodes] @ simplex.inverse) - usable
        node = argmax(gains)
        return node, gains[node]

    def exchange(carry: _Pivoting) -> _Pivoting:
        done, (mix, inverse), node, _ = carry
        direction = jnp.sum(inverse * beliefs[None, node], axis=-1)
        mix, leaving = _enter(mix, node, direction)
        row = jnp.sum(inverse * leaving[:, None], axis=0) / jnp.sum(direction * leaving)
        simplex = _Simplex(mix, inverse - jnp.outer(direction - leaving, row))
        return done + 1, simplex, *entering(simplex)

    def goes_on(carry: _Pivoting) -> Array:
        return (carry[0] < 3 * states + 12) & (carry[3] > 1e-13)

    start: _Pivoting = (0, _Simplex(corners, jnp.eye(states)), node, jnp.float64(1))
    found = lax.while_loop(goes_on, exchange, start)[1].interpolation
    exact = jnp.sum(jnp.abs(found.shares @ beliefs[found.nodes] - target)) < _ROUNDING
    return jax.tree.map(lambda new, old: jnp.where(exact, new, old), found, sawtooth)


def _enter(
    mix: Interpolation, node: Index, direction: Float[Array, " S"]
) -> tuple[Interpolation, Array]:
    """One simplex pivot: add as much of `node` as keeps all shares ≥ 0.

    Also returns a one-hot vector of the node that left.
    """
    room = jnp.where(direction > 1e-13, mix.shares / direction, jnp.inf)
    leaving, amount = jnp.arange(len(room)) == jnp.argmin(room), jnp.min(room)
    shares = jnp.where(leaving, amount, jnp.maximum(mix.shares - amount * direction, 0))
    return Interpolation(jnp.where(leaving, node, mix.nodes), shares), leaving.astype(jnp.float64)
