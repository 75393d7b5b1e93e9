"""Random streams in which any number can be reached directly.

A run's stream is a 64-bit word hashed from (seed, truth, run). Its random word for a purpose and a
step is mix(stream + mix(counter)), where `mix` is the output function of SplitMix64 (Steele, Lea
and Flood, 2014). Nothing depends on which runs share a block, and the inner `mix` is computed once
for the whole block.

The outer `mix` is left to whoever draws: a key stands for a place in SplitMix64's sequence. So the
draws are right for any JAX key, `jax.random.key(0)` included.
"""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt32, UInt64
from numpy.typing import NDArray

from gril_jax._core._records import Array, Index, Indices, Real


class Hashed(NamedTuple):
    """A key whose outer `mix` is done, which a tight loop takes more quickly than a JAX key."""

    word: UInt64[Array, ""]


Key: TypeAlias = Any  # any key that `jax.random` accepts; our own draws also take a `Hashed`
Words: TypeAlias = UInt64[Array, "..."]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Undoes `word_of`'s multiplication, so that a `Hashed` and the JAX key for it give the same draws.
_INVERSE_GOLDEN = np.uint64(pow(int(_GOLDEN), -1, 2**64))


class Purpose(IntEnum):
    """What a key is for. Stored results depend on these numbers."""

    TRUTH = 0
    ENVIRONMENT = 1
    START = 2
    RESAMPLE = 3
    ACT = 4
    BRANCH = 5


def mix(word: Words) -> Words:
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return word ^ word >> np.uint64(31)


def fold(word: Words, number: Indices) -> Words:
    """A fresh word for each `number`. Serves NumPy and JAX arrays."""
    return mix(word + _splitmix(number))


def _splitmix(place: Any) -> Words:
    return mix((place.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def streams(seed: int, truth: NDArray[Any], run: NDArray[Any]) -> NDArray[np.uint64]:
    """The stream of each (truth, run), computed on the host."""
    word = fold(np.zeros(1, np.uint64), np.array([seed], np.uint64))
    return np.asarray(fold(fold(word, truth), run))


def key_for(stream: UInt64[Array, ""], purpose: Purpose, t: Index) -> Key:
    return _folded(stream, jnp.asarray(t, jnp.uint64) + np.uint64(purpose << 32))


def noise_for(stream: UInt64[Array, ""], t: Index) -> Hashed:
    """The environment's key of step `t`."""
    return Hashed(fold(stream, jnp.asarray(t, jnp.uint64) + np.uint64(Purpose.ENVIRONMENT << 32)))


def split(key: Key, number: Index) -> Key:
    """A fresh key for each `number`, much cheaper than `jax.random.fold_in`."""
    if not is_word(key):
        return jax.random.fold_in(key, number)
    return _folded(word_of(key), jnp.asarray(number))


def halves(key: Key) -> UInt32[jax.Array, " 2"]:
    """The key's 64 random bits."""
    return _split_word(word_of(key)) if is_word(key) else jax.random.bits(key, (2,), jnp.uint32)


def bits(key: Key) -> UInt32[Array, ""]:
    return (word_of(key) >> np.uint64(32)).astype(jnp.uint32) if is_word(key) else halves(key)[0]


def uniform(key: Key) -> Real:
    """A float64 in (0, 1), from 52 of the key's bits."""
    if not is_word(key):
        return jax.random.uniform(key)
    return ((word_of(key) >> np.uint64(12)).astype(jnp.float64) + 0.5) * 2.0**-52


def is_word(key: Key) -> bool:
    """Whether the key is one 64-bit word, and JAX may now compute with those."""
    if isinstance(key, Hashed):
        return True
    return bool(jax.enable_x64.value) and jax.random.key_data(key).shape == (2,)


def word_of(key: Key) -> UInt64[Array, ""]:
    if isinstance(key, Hashed):
        return key.word
    high, low = jax.random.key_data(key)
    return _splitmix(high.astype(jnp.uint64) << np.uint64(32) | low.astype(jnp.uint64))


def _folded(word: UInt64[Array, ""], number: Indices) -> Key:
    """The key whose `word_of` is `fold(word, number)`."""
    place = (word + _splitmix(number)) * _INVERSE_GOLDEN - np.uint64(1)
    return jax.random.wrap_key_data(_split_word(place), impl="threefry2x32")


def _split_word(word: UInt64[Array, ""]) -> UInt32[jax.Array, " 2"]:
    # One shift and not a stack of two, so that XLA fuses the key into the code that uses it.
    return (jnp.asarray(word)[None] >> 32 - 32 * jnp.arange(2, dtype=jnp.uint64)).astype(jnp.uint32)
