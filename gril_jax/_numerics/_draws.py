"""Draws from tables of probabilities, and from simple laws."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._elementary import exponential
from gril_jax._numerics._records import Array, Indices, Real, pick
from gril_jax._numerics._streams import Key, bits, halves, is_word, split, uniform
from gril_jax._numerics._tunable import tunable

_TOP = np.uint32(2**32 - 1)
_RARE = 2.0**-20  # 32 bits hold a probability of this size to one part in several thousand


def normal(key: Key, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    return jax.random.normal(jax.random.wrap_key_data(halves(key), impl="threefry2x32"), shape)


def below(key: Key, limit: int) -> Int[Array, ""]:
    """A uniform whole number from 0 to `limit` − 1."""
    if not is_word(key):
        return jax.random.randint(key, (), 0, limit, jnp.int32)
    return (bits(key).astype(jnp.uint64) * np.uint64(limit) >> np.uint64(32)).astype(jnp.int32)


def one_of(marked: Bool[Array, "*rows K"], key: Key = None) -> Int[Array, "*rows"]:
    """The first that is marked in each row; with a `key`, a uniformly random one."""
    if key is None:
        return jnp.argmax(marked, axis=-1).astype(jnp.int32)
    rows = jnp.arange(math.prod(marked.shape[:-1]))
    units = jnp.reshape(
        jax.vmap(lambda row: uniform(split(key, row)))(rows), (*marked.shape[:-1], 1)
    )
    ranks = jnp.cumsum(marked, axis=-1)
    return jnp.argmax(ranks > units * ranks[..., -1:], axis=-1).astype(jnp.int32)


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


@tunable
def draw_member(key: Key, log_weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to exp(`log_weights`), whose maximum is 0."""
    return draw_weighted(key, exponential(log_weights.astype(jnp.float32)))


@tunable
def draw_weighted(key: Key, weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to `weights`.

    It draws a group of about √M members and then one of the group, since one cumulative sum over
    all M costs more than the rest of the work together. Member m is in group m mod `groups`.
    """
    first, second = unit_pair(key)
    groups = group_count(len(weights))
    grid = jnp.pad(weights, (0, -len(weights) % groups)).reshape(-1, groups)
    group = _invert(first, grid.sum(axis=0))
    return _invert(second, grid[:, group]) * groups + group


def unit_pair(key: Key) -> Float[Array, " 2"]:
    """Two uniform numbers in (0, 1), of 32 bits each."""
    return (halves(key).astype(float) + 0.5) * 2.0**-32


def group_count(members: int) -> int:
    """√M, up to a whole number of vectors. Trajectories depend on it."""
    return 16 * math.ceil(math.sqrt(members) / 16)


def _invert(unit: Real, weights: Float[Array, " K"]) -> Int[Array, ""]:
    """The last entry of positive weight whose predecessors' share is at most `unit`."""
    sums = jnp.cumulative_sum(weights.astype(float), include_initial=True)
    reached = (sums[:-1] <= unit * sums[-1]) & (weights > 0)
    return jnp.max(jnp.where(reached, jnp.arange(len(weights), dtype=jnp.int32), 0))
