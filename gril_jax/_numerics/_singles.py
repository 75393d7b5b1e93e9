"""Many uniform and normal draws from one key, in float32, for a vector of runs at once."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from gril_jax._numerics._elementary import polynomial
from gril_jax._numerics._records import Array
from gril_jax._numerics._streams import Hashed, Key, halves, is_word, word_of
from gril_jax._numerics._vectors import computed_once, runs_last

Halves: TypeAlias = UInt32[Array, "2 N"]  # of each run's key

_SINE = [(-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]


def normals(key: Key, *shape: int, deviation: float = 1.0) -> Float[Array, "..."]:
    """Of mean 0, as float32. None is beyond 6.66 deviations, which has a chance below 2⁻³⁵."""

    size = math.prod(shape)

    def block(key: Halves) -> Array:
        """A radius and an angle give two draws. Each stage is stored, so none is done twice."""
        key, places = computed_once(key), np.arange((size + 1) // 2, dtype=np.uint32)[:, None]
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
    """Draws from (0, 1], as float32."""
    places = np.arange(math.prod(shape), dtype=np.uint32)[:, None]
    return next(units_of(halves(key)[:, None], places)).reshape(shape)


def _halves_once(key: Key) -> Array:
    return halves(Hashed(computed_once(word_of(key))) if is_word(key) else key)


def box_muller(units: Iterator[Array], precision: Array | float) -> Array:
    """A normal draw of mean 0, from the next two `units`."""
    radius, angle = jnp.sqrt(jnp.log(next(units)) / (-0.5 * precision)), 2 * next(units) - 1
    return radius * angle * polynomial(_SINE, angle**2)


def units_of(key: Halves, number: UInt32[Array, "*K"]) -> Iterator[Float[Array, "*K N"]]:
    """Uniform numbers in (0, 1], from 31 bits: most processors convert only signed vectors."""
    for word in _words(key, number):
        yield ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


def _words(key: Halves, number: UInt32[Array, "*K"]) -> Iterator[UInt32[Array, "*K N"]]:
    """Fresh for each `number`: the later rounds of a Feistel network.

    It works in 32 bits, since one 64-bit number would halve the vectors of all that follows.
    """
    left, right = key[1:], _mix(key[:1] + _mix(number + np.uint32(0x9E3779B9)))
    while True:
        left, right = right, _mix(left + right)
        yield right


def _mix(word: UInt32[Array, "*K"]) -> UInt32[Array, "*K"]:
    """MurmurHash3's final mix."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
