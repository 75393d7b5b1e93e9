"""How code for one run is laid out over many: barriers, and rules of its own for `vmap`.

XLA vectorises only a last axis on a CPU, so short axes are written out and the runs are put last.
That layout suits a GPU too, where neighbouring threads then read neighbouring numbers.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from gril_jax._base._arrays import Array, Flag, Index
from gril_jax._compiling._devices import on_gpu

Shared = TypeVar("Shared")
Own = TypeVar("Own")


def computed_once(arrays: Own) -> Own:
    """The same arrays, behind a barrier. A CPU would compute a fused value again for each use."""
    return arrays if on_gpu() else lax.optimization_barrier(arrays)


def under_vmap(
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
            results = jax.vmap(single)(*for_every_run(runs, batched, args))
        else:
            results = block(runs, batched, *args)
        return results, jax.tree.map(lambda _: True, results)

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
        own = for_every_run(runs, batched[shared:], args[shared:])
        return move_axis(function(*args[:shared], *move_axis(own, 0, -1)), -1, 0)

    return under_vmap(single, block, shared)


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
        return function(0, shared, *for_every_run(runs, batched[1:], own))

    def single(*args: Any) -> Any:
        return jax.tree.map(lambda x: x[0], block(1, jax.tree.map(lambda _: False, [*args]), *args))

    return under_vmap(single, block, shared=1)


def move_axis(tree: Own, source: int, destination: int) -> Own:
    return cast(Own, jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree))


def for_every_run(runs: int, batched: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    def spread(has_runs: bool, x: Array) -> Array:
        return x if has_runs else jnp.broadcast_to(x, (runs, *jnp.shape(x)))

    return list(jax.tree.map(spread, list(batched), list(args)))


def only_if(wanted: Flag, function: Callable[..., Own], shared: Any, own: Own, *read: Any) -> Own:
    """`function(shared, own, *read)` if `wanted`, else `own`. All runs have one `shared`.

    The runs that want it are taken an eighth of the block at a time, and the others cost little.
    """
    if isinstance(wanted, bool):
        return function(shared, own, *read) if wanted else own

    def single(shared: Any, wanted: Flag, own: Own, read: Any) -> Own:
        return lax.cond(wanted, lambda own: function(shared, own, *read), lambda same: same, own)

    def block(runs: int, batched: Any, shared: Any, *args: Any) -> Own:
        wanted, own, read = for_every_run(runs, batched[1:], args)
        size = -(-runs // 8)
        each = jax.vmap(functools.partial(function, shared))

        def in_eighths(own: Own) -> Own:
            order = jnp.flatnonzero(wanted, size=8 * size, fill_value=runs).reshape(8, size)

            def some(i: Index, own: Own) -> Own:
                part = jax.tree.map(lambda x: x.at[order[i]].get(mode="clip"), (own, *read))
                changed = computed_once(each(*computed_once(part)))
                return jax.tree.map(lambda x, y: x.at[order[i]].set(y, mode="drop"), own, changed)

            return lax.fori_loop(0, -(-jnp.sum(wanted) // size), some, own)

        taken = in_eighths if batched[1] else lambda own: each(own, *read)
        return lax.cond(jnp.any(wanted), taken, lambda x: x, own)

    return under_vmap(single, block, shared=1)(shared, wanted, own, read)
