"""Random numbers: streams in which any number can be reached directly, and draws from them.

A run's stream is a 64-bit word hashed from (seed, truth, run). Its key for a purpose and a step is
the stream XOR the word that SplitMix64 (Steele, Lea and Flood, 2014) has at that counter. Nothing
depends on which runs share a block, and that word is computed once for the whole block.

Whoever draws hashes the key, by `bits` or `word_of`. So the draws are right for any JAX key,
`jax.random.key(0)` included.
"""

import itertools
import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32, UInt64
from numpy.typing import NDArray

from gril_jax._base._arrays import Array, Index, Indices, pick
from gril_jax._fast import _vectors
from gril_jax._fast._elementary import polynomial
from gril_jax._fast._lanes import computed_once, runs_last

Key: TypeAlias = Any  # any key that `jax.random` accepts; our own draws also take a `BareKey`
Words: TypeAlias = UInt64[Array, "..."]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Purpose(IntEnum):
    """What a key is for. Stored results depend on these numbers."""

    TRUTH = 0
    ENVIRONMENT = 1
    START = 2
    RESAMPLE = 3
    ACT = 4
    BRANCH = 5
    METRIC = 6


class BareKey(NamedTuple):
    """A key's two halves. A tight loop takes them more quickly than a JAX key."""

    high: UInt32[Array, "..."]
    low: UInt32[Array, "..."]

    @classmethod
    def of(cls, word: Words) -> "BareKey":
        return cls((word >> np.uint64(32)).astype(np.uint32), word.astype(np.uint32))

    def at(self, purpose: Purpose, t: Index) -> "BareKey":
        """Where `self` is a run's stream: the key that `key_for` gives for `purpose` and `t`."""
        high, low = BareKey.of(_word_at(purpose, t))
        return BareKey(self.high ^ high, self.low ^ low)


def mix(word: Words) -> Words:
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return word ^ word >> np.uint64(31)


def fold(word: Words, number: Indices) -> Words:
    """Hash `number` into `word`, which gives a fresh word. It serves NumPy and JAX arrays."""
    return mix(word + _splitmix(number))


def _splitmix(place: Any) -> Words:
    return mix((place.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def streams(seed: int, truth: NDArray[Any], run: NDArray[Any]) -> NDArray[np.uint64]:
    """The stream of each (truth, run), computed on the host."""
    word = fold(np.zeros(1, np.uint64), np.array([seed], np.uint64))
    return np.asarray(fold(fold(word, truth), run))


def key_for(stream: UInt64[Array, ""], purpose: Purpose, t: Index) -> Key:
    return _as_key(stream ^ _word_at(purpose, t))


def noise_for(stream: UInt64[Array, ""], t: Index) -> BareKey:
    """The environment's key of step `t`."""
    return BareKey.of(stream ^ _word_at(Purpose.ENVIRONMENT, t))


def _word_at(purpose: Purpose, t: Index) -> Words:
    return _splitmix(jnp.asarray(t, jnp.uint64) + np.uint64(purpose << 32))


def split(key: Key, number: Index) -> Key:
    """A fresh key for each `number`, much cheaper than `jax.random.fold_in`."""
    if not is_word(key):
        return jax.random.fold_in(key, number)
    return _as_key(word_of(key) ^ _splitmix(jnp.asarray(number)))


def halves(key: Key) -> UInt32[jax.Array, " 2"]:
    """The key's 64 random bits."""
    return _split_word(word_of(key)) if is_word(key) else jax.random.bits(key, (2,), jnp.uint32)


def bits(key: Key) -> UInt32[Array, "..."]:
    """32 random bits, with no 64-bit arithmetic, which is slow in vectors.

    The multipliers are from the hash-prospector project. `benchmarks/bits.py` tests the result.
    """
    if not is_word(key):
        return halves(key)[0]
    high, low = _bare(key)
    word = (low ^ np.uint32(0x9E3779B9)) * np.uint32(0x21F0AAAD)
    word = ((word ^ word >> 15) + high) * np.uint32(0x735A2D97)
    return word ^ word >> 15


def uniform(key: Key) -> Float[Array, "..."]:
    """A float64 in (0, 1). Its first 32 bits of 52 are `bits`, so the two draw the same outcome."""
    if not is_word(key):
        return jax.random.uniform(key)
    rest = word_of(key) >> np.uint64(12) & np.uint64(2**20 - 1)
    return (bits(key).astype(float) * 2.0**20 + rest.astype(float) + 0.5) * 2.0**-52


def coin(key: Key, chance: Array | float) -> Bool[Array, ""]:
    """True with this `chance`."""
    return computed_once(uniform(key) < chance)


def is_word(key: Key) -> bool:
    """Whether the key is one 64-bit word, and JAX may now compute with those."""
    return bool(jax.enable_x64.value) and len(_bare(key)) == 2


def word_of(key: Key) -> Words:
    """64 random bits: the first output of SplitMix64, with the key as its seed."""
    high, low = _bare(key)
    return mix((high.astype(jnp.uint64) << np.uint64(32) | low.astype(jnp.uint64)) + _GOLDEN)


def _bare(key: Key) -> BareKey | Array:
    return key if isinstance(key, BareKey) else jax.random.key_data(key)


def _as_key(word: UInt64[Array, ""]) -> Key:
    return jax.random.wrap_key_data(_split_word(word), impl="threefry2x32")


def _split_word(word: UInt64[Array, ""]) -> UInt32[jax.Array, " 2"]:
    # One shift and not a stack of two, so that XLA fuses the key into the code that uses it.
    return (jnp.asarray(word)[None] >> 32 - 32 * jnp.arange(2, dtype=jnp.uint64)).astype(jnp.uint32)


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
    """The index of each row's first mark. With a `key`: any mark of the one row, uniformly."""
    if key is None:
        return jnp.argmax(marked, axis=-1).astype(jnp.int32)
    ones = jnp.asarray(marked, jnp.int32)
    if len(ones) > _vectors.MOST_ARMS:
        ranks = jnp.cumsum(ones)
        return jnp.sum(ranks <= below(key, ranks[-1]), dtype=jnp.int32)
    # Written out, it fuses. The total is summed the other way, or XLA would store each part of it.
    before = itertools.accumulate(ones[:-1])
    total = sum(list(ones)[::-1], jnp.int32(0))
    skipped = computed_once(below(key, computed_once(total)))
    return computed_once(sum(((x <= skipped).astype(jnp.int32) for x in before), jnp.int32(0)))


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
    """A random number on the scale of `table`. The thresholds that it reaches give the outcome."""
    return jnp.minimum(bits(key), _TOP - 1) if table.dtype == np.uint32 else uniform(key)


def draw_outcome(key: Key, table: Array, *row: Indices) -> Int[Array, ""]:
    """Invert the CDF in `table[*row]`: by counting in a short row, or else by bisection."""
    number = outcome_number(key, table)
    size = table.shape[-1]
    if size <= 16:
        cuts = (
            [pick(table, *row, i) for i in range(size - 1)] if size <= 4 else pick(table, *row)[:-1]
        )
        return sum(((number >= cut).astype(jnp.int32) for cut in cuts), jnp.int32(0))
    outcome = jnp.int32(0)
    for level in reversed(range((size - 1).bit_length())):
        probe = jnp.minimum(outcome + (2**level - 1), size - 1)
        outcome = jnp.where(number >= pick(table, *row, probe), probe + 1, outcome)
    return outcome


Halves: TypeAlias = UInt32[Array, "2 N"]  # of each run's key

_SINE = [(-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]


def normals(key: Key, *shape: int, deviation: float = 1.0) -> Float[Array, "..."]:
    """Normal draws of mean 0, in float32. The tail past 6.66 deviations, of 2⁻³⁵, is cut off."""

    size = math.prod(shape)

    def block(key: Halves) -> Array:
        """A radius and an angle give two draws. Each stage is stored, so none is done twice."""
        key = computed_once(key)
        places = np.arange((size + 1) // 2, dtype=np.uint32)[:, None]
        first, second = computed_once(
            (next(units_of(key, places)), next(units_of(key[::-1], places)))
        )
        radius = computed_once(jnp.sqrt(-2 * deviation**2 * jnp.log(first)))
        angle = 4 * second[None] - np.array([2, 1], np.float32)[: min(size, 2), None, None]
        angle = jnp.abs(jnp.where(angle > 2, angle - 4, angle)) - 1  # in quarter turns
        draws = computed_once(radius[None] * angle * polynomial(_SINE, angle**2))
        return draws.reshape(-1, key.shape[1])[:size].reshape(*shape, -1)

    return runs_last(block)(_halves_once(key))


def uniforms(key: Key, *shape: int) -> Float[Array, "..."]:
    """Uniform draws from (0, 1], in float32."""
    places = np.arange(math.prod(shape), dtype=np.uint32)[:, None]
    return next(units_of(halves(key)[:, None], places)).reshape(shape)


def _halves_once(key: Key) -> Array:
    return _split_word(computed_once(word_of(key))) if is_word(key) else halves(key)


def box_muller(units: Iterator[Array], precision: Array | float) -> Array:
    """A normal draw of mean 0, from the next two `units`."""
    radius = jnp.sqrt(jnp.log(next(units)) / (-0.5 * precision))
    angle = 2 * next(units) - 1
    return radius * angle * polynomial(_SINE, angle**2)


def units_of(key: Halves, number: UInt32[Array, "*K"]) -> Iterator[Float[Array, "*K N"]]:
    """Uniform numbers in (0, 1], from 31 bits: most processors convert only signed vectors."""
    for word in _words(key, number):
        yield ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


def _words(key: Halves, number: UInt32[Array, "*K"]) -> Iterator[UInt32[Array, "*K N"]]:
    """An endless stream of random words for each `number`, from rounds of a Feistel network.

    It works in 32 bits, since one 64-bit number would halve the vectors of all that follows.
    """
    left = key[1:]
    right = _mix(key[:1] + _mix(number + np.uint32(0x9E3779B9)))
    while True:
        left, right = right, _mix(left + right)
        yield right


def _mix(word: UInt32[Array, "*K"]) -> UInt32[Array, "*K"]:
    """MurmurHash3's final mix."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
