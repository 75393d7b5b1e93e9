"""Draws from tables of probabilities, and from simple laws."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._elementary import exponential
from gril_jax._numerics._records import Array, Index, Indices, Real, pick
from gril_jax._numerics._streams import Key, bits, halves, is_word, uniform
from gril_jax._numerics._vectors import MOST_ARMS, computed_once, on_cpu, runs_last

_TOP = np.uint32(2**32 - 1)
_RARE = 2.0**-20  # 32 bits hold a probability of this size to one part in several thousand


def normal(key: Key, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    return jax.random.normal(jax.random.wrap_key_data(halves(key), impl="threefry2x32"), shape)


def below(key: Key, limit: Index) -> Int[Array, ""]:
    """A uniform whole number from 0 to `limit` − 1."""
    if not is_word(key):
        return jax.random.randint(key, (), 0, limit, jnp.int32)
    return (bits(key).astype(jnp.uint64) * jnp.uint64(limit) >> np.uint64(32)).astype(jnp.int32)


def one_of(marked: Bool[Array, "*rows K"], key: Key = None) -> Int[Array, "*rows"]:
    """The first that is marked in each row. With a `key`: any in the one row, uniformly."""
    if key is None:
        return jnp.argmax(marked, axis=-1).astype(jnp.int32)
    ones = jnp.asarray(marked, jnp.int32)
    if len(ones) > MOST_ARMS:
        ranks = jnp.cumsum(ones)
        return jnp.sum(ranks <= below(key, ranks[-1]), dtype=jnp.int32)
    *before, total = itertools.accumulate(ones)  # written out, it fuses
    skipped = below(key, total)
    return sum(((rank <= skipped).astype(jnp.int32) for rank in before), jnp.int32(0))


def cumulative(probs: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    """The CDF over the last axis. It ends in 1, and an outcome of probability 0 has no range."""
    cdf = probs.cumsum(axis=-1)
    return cdf / cdf[..., -1:]


def thresholds(probs: Float[Array, "*rows K"]) -> Array:
    """The CDF as 32-bit integers, which are quicker to draw against, unless an outcome is rare."""
    if np.any((probs > 0) & (probs < _RARE)):
        return cumulative(probs)
    return (cumulative(probs) * float(_TOP)).round().astype(np.uint32)


def outcome_number(key: Key, table: Array) -> Array | float:
    """The outcome is how many thresholds of a row of `table` this reaches: never the last."""
    return jnp.minimum(bits(key), _TOP - 1) if table.dtype == np.uint32 else uniform(key)


def draw_outcome(key: Key, table: Array, *row: Indices) -> Int[Array, ""]:
    """Invert the CDF in `table[*row]` by bisection."""
    number = outcome_number(key, table)
    size = table.shape[-1]
    if size <= 4:
        passed = [number >= pick(table, *row, i) for i in range(size - 1)]
        return sum((flag.astype(jnp.int32) for flag in passed), jnp.int32(0))
    outcome = jnp.int32(0)
    for level in reversed(range((size - 1).bit_length())):
        probe = jnp.minimum(outcome + (2**level - 1), size - 1)
        outcome = jnp.where(number >= pick(table, *row, probe), probe + 1, outcome)
    return outcome


def draw_member(key: Key, log_weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to exp(`log_weights`), whose maximum is 0."""
    return _draw(key, computed_once(log_weights.astype(jnp.float32)), exponential, -math.inf)


def draw_weighted(key: Key, weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to `weights`."""
    return _draw(key, weights, jnp.asarray, 0)


def _draw(key: Key, members: Array, weigh: Callable[[Array], Array], none: float) -> Array:
    """Draw in proportion to `weigh(members)`, which is never stored. `weigh(none)` is 0.

    It draws a group of about √M members and then one of the group, since one cumulative sum over
    all M costs more than the rest of the work together. Member m is in group m mod `groups`.
    """
    (first, second), size = (halves(key).astype(float) + 0.5) * 2.0**-32, len(members)
    if size <= 16:
        return _invert(first, weigh(members))
    groups = 16 * math.ceil(math.sqrt(size) / 16)  # a whole number of vectors
    grid = jnp.pad(members, (0, -size % groups), constant_values=none).reshape(-1, groups)
    if on_cpu() and len(grid) <= 16:
        sums = functools.reduce(jnp.add, map(weigh, grid))
    else:
        sums = weigh(grid).sum(axis=0)
    group = _invert(first, computed_once(sums))
    column = computed_once(pick(grid, jnp.arange(len(grid)), group))
    return _invert(second, weigh(column)) * groups + group


def _invert(unit: Real, weights: Float[Array, " K"]) -> Int[Array, ""]:
    """The last entry of positive weight whose predecessors' share is at most `unit`."""
    if on_cpu():
        return _invert_in_lanes(unit, weights)
    sums = jnp.cumulative_sum(weights.astype(float), include_initial=True)
    reached = (sums[:-1] <= unit * sums[-1]) & (weights > 0)
    return jnp.max(jnp.where(reached, jnp.arange(len(weights), dtype=jnp.int32), 0))


@runs_last
def _invert_in_lanes(unit: Float[Array, " N"], weights: Float[Array, "K N"]) -> Int[Array, " N"]:
    unit, weights = computed_once((unit, weights))
    size, weights = len(weights), weights.astype(float)
    if size > 16:
        before = np.tri(size + 1, size, -1) @ weights
        reached = (before[:-1] <= unit[None] * before[-1:]) & (weights > 0)
        return jnp.max(jnp.where(reached, jnp.arange(size, dtype=jnp.int32)[:, None], 0), axis=0)
    (*sums, total), found = itertools.accumulate(weights), jnp.zeros_like(unit)
    for i, before in enumerate(sums, 1):
        found = jnp.where((before <= unit * total) & (weights[i] > 0), i, found)
    return computed_once(found.astype(jnp.int32))
