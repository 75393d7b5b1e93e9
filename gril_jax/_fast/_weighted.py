"""Members' weights: a draw in proportion to them, and the sums that give their entropy."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Complex, Float, Int

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._fast import _vectors
from gril_jax._fast._elementary import exponential
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._random import Key, halves
from gril_jax._fast._vectors import from_top


def draw_member(key: Key, log_weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Member m, with a probability in proportion to exp(`log_weights[m]`). The largest is 0.

    Its law is that of `jax.random.categorical(key, log_weights)`, with the weights in float32.
    The functions below only make that quick.
    """
    return _draw(key, computed_once(log_weights.astype(jnp.float32)), exponential, -math.inf)


def draw_weighted(key: Key, weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to `weights`."""
    return _draw(key, weights, jnp.asarray, 0)


def _draw(key: Key, members: Array, weigh: Callable[[Array], Array], none: float) -> Array:
    """Draw in proportion to `weigh(members)`, which is never stored. `weigh(none)` is 0."""
    grid = in_groups(members, none)

    def weights_in(group: Index) -> Array:
        return weigh(computed_once(pick(grid, jnp.arange(len(grid)), group)))

    sums = functools.reduce(jnp.add, map(weigh, grid)) if len(grid) <= 16 else weigh(grid).sum(0)
    return draw_in_two_stages(key, computed_once(sums), weights_in)


def in_groups(members: Float[Array, " M"], filler: float) -> Float[Array, "K G"]:
    """Member m goes to group m mod G. G is about √M, in whole vectors."""
    groups = min(16 * math.ceil(math.sqrt(len(members)) / 16), len(members))
    pad = members.__array_namespace__().pad
    return pad(members, (0, -len(members) % groups), constant_values=filler).reshape(-1, groups)


def draw_in_two_stages(
    key: Key, sums: Float[Array, " G"], weights_in: Callable[[Index], Float[Array, " K"]]
) -> Int[Array, ""]:
    """Draw a group by the `sums` of its weights, and then one of its members.

    One cumulative sum over all M would cost more than the rest of the work together.
    """
    first, second = (halves(key).astype(float) + 0.5) * 2.0**-32
    weights = weights_in(group := _invert(first, sums))
    return group if len(weights) == 1 else _invert(second, weights) * len(sums) + group


def _invert(unit: Real, weights: Float[Array, " K"]) -> Int[Array, ""]:
    """The last entry of positive weight whose predecessors' share is at most `unit`."""
    return runs_last(_invert_in_lanes)(unit, weights)


def _invert_in_lanes(unit: Float[Array, " N"], weights: Float[Array, "K N"]) -> Int[Array, " N"]:
    unit, weights = computed_once((unit, weights))
    size = len(weights)
    weights = weights.astype(float)
    if size > 16:
        before = np.tri(size + 1, size, -1) @ weights
        reached = (before[:-1] <= unit[None] * before[-1:]) & (weights > 0)
        return jnp.max(jnp.where(reached, jnp.arange(size, dtype=jnp.int32)[:, None], 0), axis=0)
    *sums, total = itertools.accumulate(jnp.unstack(weights))
    point = unit * total  # below the total, and never within the empty range of a weight of 0
    passed = sum((jnp.where(x <= point, 1.0, 0.0) for x in sums), jnp.zeros_like(unit))
    return computed_once(passed.astype(jnp.int32))


class WeightSums(NamedTuple):
    """Σ w and Σ w log w, for the weights w = exp(log-weights − `top`)."""

    top: Real
    terms: Complex[Array, ""]  # the sum of their `weight_terms`

    @classmethod
    def of(cls, log_weights: Float[Array, " M"]) -> "WeightSums":
        logs = (log_weights := computed_once(log_weights)) - (top := _vectors.top_of(log_weights))
        weights = computed_once(exponential(logs))
        return cls(top, jnp.sum(_vectors.folded(jnp.add, weight_terms, weights, logs)))

    @property
    def entropy(self) -> Real:
        return jnp.log(self.terms.real) - self.terms.imag / self.terms.real

    def probability(self, log_weight: Real) -> Real:
        return exponential(jnp.minimum(log_weight - self.top, 0)) / self.terms.real


def weight_terms(weights: Array, logs: Array) -> Complex[Array, "..."]:
    """w and w log w, as a complex number, so that one loop sums both."""
    finite = _vectors.larger(logs, jnp.full_like(logs, -1000))  # since 0 × −∞ is NaN
    return lax.complex(weights, weights * finite)


def relative_weights(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """Unnormalised posterior weights whose largest is 1, in float32 as the sampler draws them."""
    return computed_once(exponential(computed_once(from_top(logs).astype(jnp.float32))))
