"""Random streams in which any number can be reached directly, and draws from them.

A run's stream is a 64-bit word hashed from (seed, truth, run). Its random word for a purpose and a
step is mix(stream + mix(counter)), where `mix` is the output function of SplitMix64 (Steele, Lea
and Flood, 2014). Nothing depends on which runs share a block, and the inner `mix` is computed once
for the whole block.

The outer `mix` is left to whoever draws: a key stands for a place in SplitMix64's sequence. So the
draws here are right for any JAX key, `jax.random.key(0)` included.
"""

import itertools
import math
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt32, UInt64
from numpy.typing import NDArray

from gril_jax._arrays import Index, Tensor, pick, runs_last
from gril_jax._elementary import exponential


class Hashed(NamedTuple):
    """A key whose outer `mix` is done, which a tight loop takes more quickly than a JAX key."""

    word: UInt64[Tensor, ""]


Key: TypeAlias = Any  # any key that `jax.random` accepts; the draws here also take a `Hashed`

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_UNDO_GOLDEN = np.uint64(pow(int(_GOLDEN), -1, 2**64))
_TOP = np.uint32(2**32 - 1)
_RARE = 2.0**-20  # 32 bits hold a probability of this size to one part in several thousand


class Purpose(IntEnum):
    """What a key is for. Stored results depend on these numbers."""

    TRUTH = 0
    ENVIRONMENT = 1
    START = 2
    RESAMPLE = 3
    ACT = 4
    BRANCH = 5


def mix(word: Tensor) -> Tensor:
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return word ^ word >> np.uint64(31)


def fold(word: Tensor, number: Tensor) -> Tensor:
    """A fresh word for each `number`. Serves NumPy and JAX arrays."""
    return mix(word + _splitmix(number))


def _splitmix(place: Tensor) -> Tensor:
    return mix((place.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def streams(seed: int, truth: NDArray[Any], run: NDArray[Any]) -> NDArray[np.uint64]:
    """The stream of each (truth, run), computed on the host."""
    word = fold(np.zeros(1, np.uint64), np.array([seed], np.uint64))
    return np.asarray(fold(fold(word, truth), run))


def key_for(stream: UInt64[Tensor, ""], purpose: Purpose, t: Index) -> Key:
    return _folded(stream, jnp.asarray(t, jnp.uint64) + np.uint64(purpose << 32))


def noise_for(stream: UInt64[Tensor, ""], t: Index) -> Hashed:
    """The environment's key of step `t`."""
    return Hashed(fold(stream, jnp.asarray(t, jnp.uint64) + np.uint64(Purpose.ENVIRONMENT << 32)))


def split(key: Key, number: Index) -> Key:
    """A fresh key for each `number`, much cheaper than `jax.random.fold_in`."""
    if not _cheap(key):
        return jax.random.fold_in(key, number)
    return _folded(_word(key), jnp.asarray(number))


def halves(key: Key) -> UInt32[Tensor, " 2"]:
    """The key's 64 random bits."""
    return _split_word(_word(key)) if _cheap(key) else jax.random.bits(key, (2,), jnp.uint32)


def bits(key: Key) -> UInt32[Tensor, ""]:
    return (_word(key) >> np.uint64(32)).astype(jnp.uint32) if _cheap(key) else halves(key)[0]


def uniform(key: Key) -> Float[Tensor, ""]:
    """A float64 in (0, 1), from 52 of the key's bits."""
    if not _cheap(key):
        return jax.random.uniform(key)
    return ((_word(key) >> np.uint64(12)).astype(jnp.float64) + 0.5) * 2.0**-52


def normal(key: Key, shape: tuple[int, ...]) -> Float[Tensor, "*shape"]:
    return jax.random.normal(jax.random.wrap_key_data(halves(key), impl="threefry2x32"), shape)


def below(key: Key, limit: int) -> Int[Tensor, ""]:
    """A uniform whole number from 0 to `limit` − 1."""
    if not _cheap(key):
        return jax.random.randint(key, (), 0, limit, jnp.int32)
    return (bits(key).astype(jnp.uint64) * np.uint64(limit) >> np.uint64(32)).astype(jnp.int32)


def cumulative(probs: Float[Tensor, "*rows K"]) -> Float[Tensor, "*rows K"]:
    """The CDF over the last axis. It ends in 1, and an outcome of probability 0 has no range."""
    cdf = probs.cumsum(axis=-1)
    return cdf / cdf[..., -1:]


def thresholds(probs: Float[np.ndarray, "*rows K"]) -> Tensor:
    """The CDF as 32-bit integers, which are quicker to draw against, unless an outcome is rare."""
    if np.any((probs > 0) & (probs < _RARE)):
        return cumulative(probs)
    return (cumulative(probs) * float(_TOP)).round().astype(np.uint32)


def outcome_number(key: Key, table: Tensor) -> Tensor:
    """The outcome is how many thresholds of a row of `table` this reaches: never the last."""
    return jnp.minimum(bits(key), _TOP - 1) if table.dtype == np.uint32 else uniform(key)


def draw_outcome(key: Key, table: Tensor, *row: Index) -> Int[Tensor, ""]:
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


def draw_member(key: Key, log_weights: Float[Tensor, " M"]) -> Int[Tensor, ""]:
    """Draw in proportion to exp(`log_weights`), whose maximum is 0.

    It draws a group of about √M members and then one of the group, since one cumulative sum over
    all M costs more than the rest of the work together.
    """
    members = len(log_weights)
    first, second = (halves(key).astype(float) + 0.5) * 2.0**-32
    logs = lax.optimization_barrier(log_weights.astype(jnp.float32))  # so that vectors are long
    if members <= 16:
        return _invert(first, exponential(logs))
    groups = 16 * math.ceil(math.sqrt(members) / 16)
    grid = jnp.pad(logs, (0, -members % groups), constant_values=-jnp.inf).reshape(-1, groups)
    sums = sum(map(exponential, grid)) if len(grid) <= 16 else exponential(grid).sum(axis=0)
    group = _invert(first, lax.optimization_barrier(sums))
    column = lax.optimization_barrier(pick(grid, jnp.arange(len(grid)), group))
    return _invert(second, exponential(column)) * groups + group


@runs_last
def _invert(uniform: Float[Tensor, " N"], weights: Float[Tensor, "K N"]) -> Int[Tensor, " N"]:
    """The last entry of positive weight whose predecessors' share is at most `uniform`."""
    uniform, weights = lax.optimization_barrier((uniform, weights))
    size, weights = len(weights), weights.astype(float)
    if size > 16:
        before = np.tri(size + 1, size, -1) @ weights
        reached = (before[:-1] <= uniform * before[-1]) & (weights > 0)
        return jnp.max(jnp.where(reached, jnp.arange(size, dtype=jnp.int32)[:, None], 0), axis=0)
    (*sums, total), found = itertools.accumulate(weights), jnp.zeros_like(uniform)
    for i, before in enumerate(sums, 1):  # written out, it is vectorised over the runs
        found = jnp.where((before <= uniform * total) & (weights[i] > 0), i, found)
    return lax.optimization_barrier(found.astype(jnp.int32))


def _cheap(key: Key) -> bool:
    """Whether the key is one 64-bit word, and JAX may now compute with those."""
    if isinstance(key, Hashed):
        return True
    return bool(jax.enable_x64.value) and jax.random.key_data(key).shape == (2,)


def _word(key: Key) -> UInt64[Tensor, ""]:
    if isinstance(key, Hashed):
        return key.word
    high, low = jax.random.key_data(key)
    return _splitmix(high.astype(jnp.uint64) << np.uint64(32) | low.astype(jnp.uint64))


def _folded(word: UInt64[Tensor, ""], number: Tensor) -> Key:
    """The key whose `_word` is `fold(word, number)`."""
    place = (word + _splitmix(number)) * _UNDO_GOLDEN - np.uint64(1)
    return jax.random.wrap_key_data(_split_word(place), impl="threefry2x32")


def _split_word(word: UInt64[Tensor, ""]) -> UInt32[Tensor, " 2"]:
    # One shift and not a stack of two, so that XLA fuses the key into the code that uses it.
    return (word[None] >> 32 - 32 * jnp.arange(2, dtype=jnp.uint64)).astype(jnp.uint32)
