"""Lay work out so that a CPU does it for a vector of runs, or of members, at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gril_jax._numerics._records import Array, Flag, Index

Shared, Own = TypeVar("Shared"), TypeVar("Own")


def runs_last(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Turn a function of arrays whose last axis is the runs into one for a single run.

    `vmap` puts the runs first, and a CPU cannot vectorise the short axes that then come last.
    The first `shared` arguments are the same for all runs, and have no such axis.
    """

    @jax.custom_batching.custom_vmap
    def single(*args: Array) -> Any:
        found = function(
            *args[:shared], *jax.tree.map(lambda x: jnp.asarray(x)[..., None], args[shared:])
        )
        return jax.tree.map(lambda x: x[..., 0], found)

    @single.def_vmap
    def block(runs: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        own = for_every_run(runs, batched[shared:], args[shared:])
        found = function(*args[:shared], *jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), own))
        turned = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), found)
        return turned, jax.tree.map(lambda _: True, found)

    return single


def for_every_run(runs: int, batched: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    def spread(has_runs: bool, x: Array) -> Array:
        return x if has_runs else jnp.broadcast_to(x, (runs, *jnp.shape(x)))

    return list(jax.tree.map(spread, list(batched), list(args)))


def across(combine: Any, x: Array, axis: int) -> Array:
    """Reduce by a ufunc, keeping the axis. Written out if that is short, it vectorises the last."""
    if x.shape[axis] > 16:
        return combine.reduce(x, axis=axis, keepdims=True)
    return functools.reduce(combine, jnp.split(x, x.shape[axis], axis=axis))


def only_if(wanted: Flag, function: Callable[[Shared, Own], Own], shared: Shared, own: Own) -> Own:
    """`function(shared, own)` if `wanted`, else `own`. Under `vmap`, other runs cost little.

    The runs that want it are taken an eighth of the block at a time.
    """

    @jax.custom_batching.custom_vmap
    def single(shared: Shared, wanted: Flag, own: Own) -> Own:
        return lax.cond(wanted, function, lambda _, same: same, shared, own)

    @single.def_vmap
    def block(runs: int, batched: Any, shared: Shared, *args: Any) -> tuple[Own, Any]:
        wanted, own = for_every_run(runs, batched[1:], args)
        size = -(-runs // 8)
        order = jnp.flatnonzero(wanted, size=8 * size, fill_value=runs).reshape(8, size)

        def some(i: Index, own: Own) -> Own:
            rows = order[i]
            part = lax.optimization_barrier(
                jax.tree.map(lambda x: x.take(rows, 0, mode="clip"), own)
            )
            part = lax.optimization_barrier(jax.vmap(function, (None, 0))(shared, part))
            return jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), own, part)

        found = lax.fori_loop(0, -(-jnp.sum(wanted) // size), some, own)
        return found, jax.tree.map(lambda _: True, found)

    return single(shared, wanted, own)
