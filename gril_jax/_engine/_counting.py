"""A counting loop for a CPU, on small numbers that are packed into 32-bit words.

The runs are the last axis. Shifts and comparisons take a vector of runs at once; look-ups do not.
"""

from collections.abc import Callable
from functools import reduce
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, UInt32

from gril_jax._core._records import Array, Index
from gril_jax._core._vectors import computed_once, select

_COUNT_BITS = 8
MOST_STEPS = 2**_COUNT_BITS - 1  # of one `count_steps`


def count_steps(
    step: Callable[..., Array],
    numbers: Callable[[Index, Array], Any],
    streams: Array,
    codes: int,
    first: Index,
    end: Index,
) -> tuple[Int[Array, " N"], Int[Array, "codes N"]]:
    """For each of N `streams`, the last `code` and the `counts` of this loop:

        code = codes
        for t in range(first, end):
            code = step(code, *numbers(t, stream))
            counts[code] += 1

    XLA gives a fused loop one output. So one loop takes as many steps as have their codes fit in a
    word, and a second counts those codes.
    """
    code_bits = codes.bit_length()
    per_word = min(32 // code_bits, 8)
    latest = code_bits * (per_word - 1)  # where in a word its last code starts

    def fill_word(turn: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (word, counts), t = carry, first + turn * per_word + np.arange(per_word, dtype=np.int32)
        # The 64-bit hashes are stored first. In one loop with them, the rest is half as fast.
        random = jax.vmap(jax.vmap(numbers, (None, 0)), (0, None))(t, streams)
        live, random = computed_once(((t < end).astype(jnp.uint32), random))
        code, word = word >> latest, jnp.zeros_like(word)
        for k in range(per_word):
            code = jnp.where(live[k] > 0, step(code, *jax.tree.map(itemgetter(k), random)), code)
            word |= code << (code_bits * k)
        word, starts = computed_once(word), 32 * np.arange(len(counts), dtype=np.uint32)
        for k in range(per_word):  # a shift gives 0 in each word of `counts` but the code's own
            code = (word[None] >> (code_bits * k)) & (2**code_bits - 1)
            counts += live[k] << (code * _COUNT_BITS - starts[:, None])
        return word, counts

    none = pack(jnp.zeros((codes, len(streams)), jnp.int32), _COUNT_BITS)
    start = jnp.full(len(streams), codes << latest, jnp.uint32), none
    word, counts = lax.fori_loop(0, -((first - end) // per_word), fill_word, start)
    shifts = np.arange(0, 32, _COUNT_BITS, dtype=np.uint32)[None, :, None]
    counts = computed_once(((counts[:, None] >> shifts) & MOST_STEPS).astype(jnp.int32))
    return (word >> latest).astype(jnp.int32), counts.reshape(-1, len(streams))[:codes]


def pack(numbers: Int[Array, "K N"], bits: int) -> UInt32[Array, "W N"]:
    each = 32 // bits
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    padded = computed_once(padded).reshape(-1, each, padded.shape[1])
    return reduce(jnp.add, (padded[:, i] << i * bits for i in range(each)))


def packed_entry(words: UInt32[Array, "W N"], k: UInt32[Array, " N"], bits: int) -> Array:
    """Each run's `numbers[k]`, where `words` is `pack(numbers, bits)`."""
    each = 32 // bits
    word, place = k >> (each.bit_length() - 1), k & (each - 1)
    return (select(words, word) >> (place * bits)) & (2**bits - 1)
