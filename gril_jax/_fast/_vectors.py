"""Arithmetic on one run's arrays, written so that it is fast when mapped over many runs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Shaped

from gril_jax._base._arrays import Array, Index, Indices, pick
from gril_jax._compiling._devices import on_gpu
from gril_jax._fast._lanes import Own, computed_once, for_every_run, runs_last, under_vmap

MOST_ARMS, MOST_FEATURES = 64, 16  # that are written out


def across(combine: Any, x: Array, axis: int) -> Array:
    """Reduce by a ufunc, keeping the axis. A short one is written out, and then vectorises."""
    if x.shape[axis] > 16:
        return combine.reduce(x, axis=axis, keepdims=True)
    return functools.reduce(combine, jnp.split(x, x.shape[axis], axis=axis))


def larger(first: Array, second: Array) -> Array:
    """`jnp.maximum` in one instruction of a CPU, where it need not pass a NaN on."""
    return lax.select(first > second, first, second)


def select(options: Iterable[Array], index: Indices) -> Array:
    """Each element from the option that its `index` names. With few options this beats look-ups."""
    rows = list(options)
    bit = 1
    while len(rows) > 1:
        is_odd = index & bit != 0
        pairs = zip(rows[::2], rows[1::2], strict=False)
        rows = [lax.select(is_odd, odd, even) for even, odd in pairs] + rows[len(rows) // 2 * 2 :]
        bit *= 2
    return rows[0]


def in_own_rows(table: Shaped[Array, "W R M"], page: Index, rows: Indices) -> Shaped[Array, " M"]:
    """`table[page, rows[m], m]` for each m. A CPU is quicker to choose among a few whole rows."""
    if table.shape[1] > 8 or on_gpu():
        return pick(table, page, rows, jnp.arange(table.shape[2], dtype=jnp.int32))
    return select((pick(table, page, row) for row in range(table.shape[1])), rows)


def folded(combine: Any, term: Callable[..., Array], *rows: Array) -> Array:
    """`term(*rows)`, for the caller to reduce. It is shortened first, by `combine`ing parts."""
    parts = min(len(rows[0]) // 16, 16) if len(rows[0]) % 16 == 0 else 1
    terms = map(term, *(row.reshape(parts, -1) for row in rows))
    return computed_once(functools.reduce(combine, terms))


def count(counts: Shaped[Array, " K"], index: Index, by: Array | float) -> Shaped[Array, " K"]:
    """`counts` with `by` added at `index`. Keep counts flat: XLA copies what a loop reshapes."""
    if on_gpu() and len(counts) <= 256:  # a comparison fuses, where a scatter is a launch
        return counts + jnp.where(np.arange(len(counts)) == index, by, 0).astype(counts.dtype)
    return under_vmap(_add_at, _add_to_block)(counts, index, by)


def added_at(tables: Own, index: Index, terms: Any) -> Own:
    """`count` for a pytree of tables, whose `terms` are costly to compute."""
    return jax.tree.map(lambda table, by: count(table, index, by), tables, computed_once(terms))


def and_one_of(values: Float[Array, " K"], index: Index) -> tuple[Array, Array]:
    """`values` and `values[index]`, where the values are costly to compute."""
    values = computed_once(values)
    return values, row_of(values, index)


def count_arm(counts: Shaped[Array, " K"], index: Index, by: Array | float) -> Shaped[Array, " K"]:
    """As `count`, for a few counts that are carried with the runs as their last axis."""
    return (_add_by_comparison if fits_lanes(len(counts) // 2) else count)(counts, index, by)


@runs_last
def _add_by_comparison(counts: Array, index: Array, by: Array) -> Array:
    index, by = computed_once((index[None], by[None].astype(counts.dtype)))
    return counts + jnp.where(np.arange(len(counts), dtype=np.int32)[:, None] == index, by, 0)


def _add_at(counts: Array, index: Array, by: Array) -> Array:
    place = jnp.asarray(counts).at[index]
    return place.add(by, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)


def _add_to_block(runs: int, batched: list[bool], *args: Array) -> Array:
    """One scatter with flat indices for the block, twice as fast as what `vmap` would make."""
    counts, index, by = for_every_run(runs, batched, args)
    flat = jnp.arange(runs, dtype=jnp.int32) * counts.shape[1] + index
    return _add_at(counts.ravel(), flat, by).reshape(counts.shape)


def sums_by_kind(kinds: Int[Array, " K"], counts: Int[Array, " K"], size: int) -> Int[Array, " C"]:
    """The sum of the `counts` of each of `size` kinds."""
    if size * len(kinds) > 1024 or len(kinds) > 128:
        return jax.ops.segment_sum(counts, kinds, size)

    def masked_sum(kinds: Array, counts: Array) -> Array:
        masks = computed_once(-jax.nn.one_hot(kinds, size, dtype=counts.dtype))
        terms = (mask[:, None] & n[None] for mask, n in zip(masks, counts, strict=True))
        return functools.reduce(jnp.add, terms)

    return runs_last(masked_sum, shared=1)(kinds, counts)


def times_table(counts: Shaped[Array, " C"], table: Float[Array, "C M"]) -> Float[Array, " M"]:
    """`counts` @ `table`. With few rows, the sum fuses with what is around it."""
    counts = computed_once(counts.astype(float))
    if len(counts) > 16:
        return counts @ table
    return functools.reduce(jnp.add, (x * row for x, row in zip(counts, table, strict=True)))


def counted_sum(counts: Int[Array, " K"], values: Float[Array, " K"]) -> Float[Array, ""]:
    """`counts` @ `values`. A short sum is written out, and is then one loop over the runs."""
    if len(counts) > 64:
        return jnp.sum(counts * values)
    pairs = zip(jnp.unstack(counts.astype(float)), jnp.unstack(computed_once(values)), strict=True)
    return functools.reduce(lax.add, (lax.mul(n, x) for n, x in pairs))


def conditioned(
    joint: Float[Array, "... S"], otherwise: Array
) -> tuple[Array, Float[Array, "..."]]:
    """`joint` over its sum, or `otherwise` where that is 0; and the sum, which is a likelihood."""
    joint = computed_once(joint)
    likelihood = computed_once(jnp.sum(joint, axis=-1, keepdims=True))
    return jnp.where(likelihood > 0, joint / likelihood, otherwise), likelihood[..., 0]


def belief_times(belief: Float[Array, "... S"], matrix: Float[Array, "... S K"]) -> Array:
    """A belief times a matrix. With few states, the sum fuses with what is around it."""
    states = belief.shape[-1]
    belief = jnp.expand_dims(belief, range(matrix.ndim - 1 - belief.ndim))
    if states > 16:
        return jnp.einsum("...s,...st->...t", belief, matrix)
    terms = [belief[..., s, None] * matrix[..., s, :] for s in range(states)]
    return sum(terms[1:], terms[0])


def fits_lanes(arms: int, features: int = 0) -> bool:
    """Whether these axes are short enough to be written out."""
    return arms <= MOST_ARMS and features <= MOST_FEATURES


def row_of(rows: Float[Array, "K ..."], index: Index) -> Float[Array, "..."]:
    """`rows[index]`, written so that under `vmap` the result has the runs as its last axis."""

    def block(runs: int, batched: list[bool], rows: Array, index: Array) -> Array:
        (index,) = for_every_run(runs, batched[1:], [index])
        if not batched[0]:
            return computed_once(pick(rows, index))
        lanes = jnp.moveaxis(rows.reshape(*rows.shape[:2], -1), 0, -1)
        picked = pick(lanes, index, np.arange(lanes.shape[1])[:, None], np.arange(runs))
        return computed_once(picked).T.reshape(runs, *rows.shape[2:])

    return under_vmap(pick, block)(rows, index) if fits_lanes(*rows.shape) else pick(rows, index)


def largest(values: Float[Array, " K"]) -> Index:
    """The index of the largest value, or of the first if several are."""
    if fits_lanes(len(values)):
        return _largest_in_lanes(values)
    return jnp.argmax(values).astype(jnp.int32)


@runs_last
def _largest_in_lanes(values: Array) -> Array:
    best = values[0]
    place = jnp.zeros_like(values[0])
    for i in range(1, len(values)):
        better = values[i] > best
        best = jnp.where(better, values[i], best)
        place = jnp.where(better, i, place)
    return computed_once(computed_once(place).astype(jnp.int32))


def times_vector(matrix: Float[Array, "I J"], vector: Float[Array, " J"]) -> Float[Array, " I"]:
    return _times_in_lanes(matrix, vector) if fits_lanes(*matrix.shape) else matrix @ vector


@runs_last
def _times_in_lanes(matrix: Array, vector: Array) -> Array:
    vector = computed_once(vector)
    product = functools.reduce(
        jnp.add, (matrix[:, j] * vector[None, j] for j in range(len(vector)))
    )
    return product if len(product) <= MOST_FEATURES else computed_once(product)


def top_of(logs: Float[Array, " M"]) -> Float[Array, ""]:
    return computed_once(jnp.max(folded(larger, jnp.asarray, logs)))


def from_top(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    return (logs := computed_once(logs)) - top_of(logs)


def argmax(values: Float[Array, "*rows K"]) -> Int[Array, "*rows"]:
    """As `jnp.argmax`, by two plain reductions, which XLA vectorises."""
    size = values.shape[-1]
    top = values == jnp.max(values, axis=-1, keepdims=True)
    places = jnp.where(top, jnp.arange(size, dtype=jnp.float32), size - 1)
    return jnp.min(places, axis=-1).astype(jnp.int32)
