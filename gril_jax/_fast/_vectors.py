"""Arithmetic on one run's arrays, written so that it is fast when mapped over many runs.

XLA vectorises only a last axis on a CPU, so short axes are written out and the runs are put last.
That layout suits a GPU too, where neighbouring threads then read neighbouring numbers.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Shaped

from gril_jax._core._devices import on_gpu
from gril_jax._core._records import Array, Flag, Index, Indices, pick

Shared = TypeVar("Shared")
Own = TypeVar("Own")

MOST_ARMS, MOST_FEATURES = 64, 16  # that are written out


def computed_once(arrays: Own) -> Own:
    """The same arrays, behind a barrier. A CPU would compute a fused value again for each use."""
    return arrays if on_gpu() else lax.optimization_barrier(arrays)


def _under_vmap(
    single: Callable[..., Any], block: Callable[..., Any], shared: int = 0
) -> Callable[..., Any]:
    """`single`, which `vmap` turns into `block(runs, batched, *args)`.

    `block` takes the first `shared` arguments to be the same for all runs. Within a `cond` on which
    the runs differ, `vmap` gives each run its own copy of everything, and `single` is then mapped.
    """
    # The `jit` holds its constants, which such a `cond` would copy too, and JAX would then refuse.
    function = jax.custom_batching.custom_vmap(jax.jit(single))  # noqa: TID251

    @function.def_vmap
    def mapped(runs: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(batched[:shared])):
            found = jax.vmap(single)(*_for_every_run(runs, batched, args))
        else:
            found = block(runs, batched, *args)
        return found, jax.tree.map(lambda _: True, found)

    differentiable = jax.custom_jvp(lambda *args: function(*args))  # or `grad` would refuse it
    differentiable.defjvp(functools.partial(jax.jvp, single))
    return differentiable


def run_by_run(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` calls for one run after another. The `jit` holds its constants."""
    return jax.custom_batching.sequential_vmap(jax.jit(function))  # noqa: TID251


def runs_last(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Turn a function of arrays whose last axis is the runs into one for a single run.

    The first `shared` arguments are the same for all runs. They have no such axis.
    """

    def single(*args: Array) -> Any:
        own = jax.tree.map(lambda x: jnp.asarray(x)[..., None], args[shared:])
        return jax.tree.map(lambda x: x[..., 0], function(*args[:shared], *own))

    def block(runs: int, batched: list[bool], *args: Array) -> Any:
        own = _for_every_run(runs, batched[shared:], args[shared:])
        return move_axis(function(*args[:shared], *move_axis(own, 0, -1)), -1, 0)

    return _under_vmap(single, block, shared)


def over_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for each run of a block that has the runs as its last axis."""
    return jax.vmap(function, -1, -1, axis_name="lanes")


def spare_lanes() -> int:
    """Runs to add, since rows a power of 2 apart would evict each other from a CPU's cache."""
    return 0 if on_gpu() else 8


def as_laid_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `runs_last`, for `function(the axis of the runs, shared, *own)`.

    That axis is the one that the kernel has: −1 within `over_lanes`, and otherwise 0.
    """
    with contextlib.suppress(NameError):
        lax.axis_size("lanes")
        return runs_last(functools.partial(function, -1), shared=1)

    def block(runs: int, batched: list[Any], shared: Any, *own: Any) -> Any:
        return function(0, shared, *_for_every_run(runs, batched[1:], own))

    def single(*args: Any) -> Any:
        return jax.tree.map(lambda x: x[0], block(1, jax.tree.map(lambda _: False, [*args]), *args))

    return _under_vmap(single, block, shared=1)


def move_axis(tree: Own, source: int, destination: int) -> Own:
    return cast(Own, jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree))


def _for_every_run(runs: int, batched: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    def spread(has_runs: bool, x: Array) -> Array:
        return x if has_runs else jnp.broadcast_to(x, (runs, *jnp.shape(x)))

    return list(jax.tree.map(spread, list(batched), list(args)))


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
    rows, bit = list(options), 1
    while len(rows) > 1:
        is_odd, pairs = index & bit != 0, zip(rows[::2], rows[1::2], strict=False)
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
    return _under_vmap(_add_at, _add_to_block)(counts, index, by)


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
    counts, index, by = _for_every_run(runs, batched, args)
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


def only_if(wanted: Flag, function: Callable[..., Own], shared: Any, own: Own, *read: Any) -> Own:
    """`function(shared, own, *read)` if `wanted`, else `own`. All runs have one `shared`.

    The runs that want it are taken an eighth of the block at a time, and the others cost little.
    """
    if isinstance(wanted, bool):
        return function(shared, own, *read) if wanted else own

    def single(shared: Any, wanted: Flag, own: Own, read: Any) -> Own:
        return lax.cond(wanted, lambda own: function(shared, own, *read), lambda same: same, own)

    def block(runs: int, batched: Any, shared: Any, *args: Any) -> Own:
        (wanted, own, read), size = _for_every_run(runs, batched[1:], args), -(-runs // 8)
        each = jax.vmap(functools.partial(function, shared))

        def in_eighths(own: Own) -> Own:
            order = jnp.flatnonzero(wanted, size=8 * size, fill_value=runs).reshape(8, size)

            def some(i: Index, own: Own) -> Own:
                part = jax.tree.map(lambda x: x.at[order[i]].get(mode="clip"), (own, *read))
                found = computed_once(each(*computed_once(part)))
                return jax.tree.map(lambda x, y: x.at[order[i]].set(y, mode="drop"), own, found)

            return lax.fori_loop(0, -(-jnp.sum(wanted) // size), some, own)

        taken = in_eighths if batched[1] else lambda own: each(own, *read)
        return lax.cond(jnp.any(wanted), taken, lambda x: x, own)

    return _under_vmap(single, block, shared=1)(shared, wanted, own, read)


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
        (index,) = _for_every_run(runs, batched[1:], [index])
        if not batched[0]:
            return computed_once(pick(rows, index))
        lanes = jnp.moveaxis(rows.reshape(*rows.shape[:2], -1), 0, -1)
        found = pick(lanes, index, np.arange(lanes.shape[1])[:, None], np.arange(runs))
        return computed_once(found).T.reshape(runs, *rows.shape[2:])

    return _under_vmap(pick, block)(rows, index) if fits_lanes(*rows.shape) else pick(rows, index)


def largest(values: Float[Array, " K"]) -> Index:
    """The index of the largest value, or of the first if several are."""
    if fits_lanes(len(values)):
        return _largest_in_lanes(values)
    return jnp.argmax(values).astype(jnp.int32)


@runs_last
def _largest_in_lanes(values: Array) -> Array:
    best, place = values[0], jnp.zeros_like(values[0])
    for i in range(1, len(values)):
        better = values[i] > best
        best, place = jnp.where(better, values[i], best), jnp.where(better, i, place)
    return computed_once(computed_once(place).astype(jnp.int32))


def times_vector(matrix: Float[Array, "I J"], vector: Float[Array, " J"]) -> Float[Array, " I"]:
    return _times_in_lanes(matrix, vector) if fits_lanes(*matrix.shape) else matrix @ vector


@runs_last
def _times_in_lanes(matrix: Array, vector: Array) -> Array:
    vector = computed_once(vector)
    found = functools.reduce(jnp.add, (matrix[:, j] * vector[None, j] for j in range(len(vector))))
    return found if len(found) <= MOST_FEATURES else computed_once(found)


_EXP = [1 / math.factorial(k) for k in range(13)]
_ATANH = [1 / k for k in range(1, 23, 2)]
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)


def top_of(logs: Float[Array, " M"]) -> Float[Array, ""]:
    return computed_once(jnp.max(folded(larger, jnp.asarray, logs)))


def from_top(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    return (logs := computed_once(logs)) - top_of(logs)


def exponential(logs: Float[Array, "*shape"], cut: float = -math.inf) -> Float[Array, "*shape"]:
    """exp of numbers up to 0. It is 0 below `cut`, and where it would underflow, which is slow."""
    about = np.finfo(logs.dtype)
    least = math.ceil(math.log(about.tiny)) + 1
    zero, word = logs < max(least, cut), np.dtype(f"uint{about.bits}").type
    if on_gpu():
        return jnp.where(zero, 0, jnp.exp(jnp.where(zero, 0, logs)))
    # 2ⁿ times a short series, which needs no division. The bits of 2ⁿ are all 0 at `least` − 2.
    logs = jnp.where(zero, least - 2, logs)
    rounding = 1.5 * 2**about.nmant + about.maxexp - 1
    bits = (logs * (1 / math.log(2)) + rounding).view(word)  # it ends in the exponent of 2ⁿ
    n = (bits | word(2 ** (about.bits - 2))).view(logs.dtype) - rounding  # which XLA cannot cancel
    series = polynomial(_EXP[: 13 if about.bits == 64 else 7], logs - n * math.log(2))
    return series * (bits << about.nmant).view(logs.dtype)


def argmax(values: Float[Array, "*rows K"]) -> Int[Array, "*rows"]:
    """As `jnp.argmax`, by two plain reductions, which XLA vectorises."""
    size = values.shape[-1]
    top = values == jnp.max(values, axis=-1, keepdims=True)
    places = jnp.where(top, jnp.arange(size, dtype=jnp.float32), size - 1)
    return jnp.min(places, axis=-1).astype(jnp.int32)


def log_prior(prior: Float[Array, " M"]) -> Float[Array, " M"]:
    """The log of each weight, even of one below 2⁻¹⁰²², which XLA's arithmetic takes for 0."""
    prior = jnp.asarray(prior, float)
    about = jnp.finfo(prior.dtype)
    multiple = lax.bitcast_convert_type(prior, f"int{about.bits}").astype(float)
    tiny = jnp.log(jnp.maximum(multiple, 0)) + math.log(about.smallest_subnormal)
    return jnp.where(prior >= about.tiny, jnp.log(prior), tiny)


def polynomial(coefficients: list[float], x: Array) -> Array | float:
    first, *rest = coefficients
    return first + x * polynomial(rest, x) if rest else first


def logarithm(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The log of float64 probabilities: x is 2^e × m with m near 1, and log m is a short series."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    e = (bits - _ROOT_HALF) >> 52
    m = lax.bitcast_convert_type(bits - (e << 52), jnp.float64)
    s = (m - 1) / (m + 1)
    found = e.astype(jnp.int32).astype(x.dtype) * math.log(2) + 2 * s * polynomial(_ATANH, s * s)
    return jnp.where(x >= np.finfo(np.float64).tiny, found, -jnp.inf)
