"""A plain loop over the steps of N Markov chains, made fast by packing numbers into words."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt32

from gril_jax._base._arrays import Array, Index
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._loops import repeat
from gril_jax._fast._vectors import select

STATE_BITS = 4
_COUNT_BITS = 8
MOST_STEPS = 2**_COUNT_BITS - 1  # of one walk, so that no count overflows


def count_edges(
    step: Callable[[Array, Index], Array],
    leads_to: Int[Array, "E N"],
    state: Int[Array, " N"],
    first: Index,
    end: Index,
) -> tuple[Int[Array, " N"], Int[Array, "E N"]]:
    """For each run, the last `edge` and the `counts` of this loop:

        for t in range(first, end):
            edge = step(state, t)
            counts[edge] += 1
            state = leads_to[edge]

    XLA gives a fused loop one output. So one loop takes as many steps as have their edges fit in a
    word, and a second counts those edges.
    """
    edges, runs = leads_to.shape
    step = jax.jit(step)  # noqa: TID251  # so that it is traced once
    edge_bits = edges.bit_length()
    per_word = min(32 // edge_bits, 8)
    latest = edge_bits * (per_word - 1)  # where in a word its last edge starts
    # The walk starts from one more edge, which leads to the first state.
    arrivals = computed_once(_pack(jnp.vstack([leads_to, state]), STATE_BITS))

    def walk(word: Array, live: Array, t: Array) -> Array:
        """The edges of the next steps, the first in the lowest bits. `word` has those before."""
        edge = word >> latest
        taken = jnp.zeros_like(word)
        for k in range(per_word):
            after = step(_entry(arrivals, edge, STATE_BITS), t[k])
            edge = jnp.where(live[k] > 0, after, edge)
            taken |= edge << (edge_bits * k)
        return computed_once(taken)

    def count(counts: Array, word: Array, live: Array) -> Array:
        """Add 1 to each edge's byte. Elsewhere the shift is out of range, which gives 0."""
        starts = 32 * np.arange(len(counts), dtype=np.uint32)[:, None]
        for k in range(per_word):
            edge = (word[None] >> (edge_bits * k)) & (2**edge_bits - 1)
            counts += live[k] << (edge * _COUNT_BITS - starts)
        return counts

    def turn(number: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        t = first + number * per_word + np.arange(per_word, dtype=np.int32)
        live = computed_once((t < end).astype(jnp.uint32))
        word = walk(carry[0], live, t)
        return word, count(carry[1], word, live)

    none = _pack(jnp.zeros_like(leads_to), _COUNT_BITS)
    start: tuple[Array, Array] = jnp.full(runs, edges << latest, jnp.uint32), none
    word, counts = repeat(jnp.int32(0), -((first - end) // per_word), turn, start)
    shifts = np.arange(0, 32, _COUNT_BITS, dtype=np.uint32)[None, :, None]
    counts = computed_once(((counts[:, None] >> shifts) & MOST_STEPS).astype(jnp.int32))
    return (word >> latest).astype(jnp.int32), counts.reshape(-1, runs)[:edges]


def _pack(numbers: Int[Array, "K N"], bits: int) -> UInt32[Array, "W N"]:
    """Small numbers side by side in words. One instruction shifts a vector of runs."""
    each = 32 // bits
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    padded = computed_once(padded).reshape(-1, each, padded.shape[1])
    return reduce(jnp.add, (padded[:, i] << i * bits for i in range(each)))


def _entry(words: UInt32[Array, "W N"], k: UInt32[Array, " N"], bits: int) -> Array:
    """Each run's `numbers[k]`, where `words` is `_pack(numbers, bits)`."""
    each = 32 // bits
    word = k >> (each.bit_length() - 1)
    place = k & (each - 1)
    return (select(words, word) >> (place * bits)) & (2**bits - 1)
