"""Lay work out so that a CPU does it for a vector of runs, or of members, at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gril_jax._numerics._records import Array


def runs_last(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Turn a function of arrays whose last axis is the runs into one for a single run.

    `vmap` puts the runs first, and a CPU cannot vectorise the short axes that then come last.
    The first `shared` arguments are the same for all runs, and have no such axis.
    """

    @jax.custom_batching.custom_vmap
    def single(*args: Array) -> Any:
        found = function(*args[:shared], *(jnp.asarray(x)[..., None] for x in args[shared:]))
        return jax.tree.map(lambda x: x[..., 0], found)

    @single.def_vmap
    def block(runs: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        own = for_every_run(runs, batched[shared:], args[shared:])
        found = function(*args[:shared], *(jnp.moveaxis(x, 0, -1) for x in own))
        turned = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), found)
        return turned, jax.tree.map(lambda _: True, found)

    return single


def for_every_run(runs: int, batched: list[bool], args: tuple[Array, ...]) -> list[Array]:
    pairs = zip(args, batched, strict=True)
    return [x if has_runs else jnp.broadcast_to(x, (runs, *jnp.shape(x))) for x, has_runs in pairs]


def across(combine: Any, x: Array, axis: int) -> Array:
    """Reduce by a ufunc, keeping the axis. Written out if that is short, it vectorises the last."""
    if x.shape[axis] > 16:
        return combine.reduce(x, axis=axis, keepdims=True)
    return functools.reduce(combine, jnp.split(x, x.shape[axis], axis=axis))
