"""A run's ring of K rows, in which row k is kept at place k mod K.

If all runs of a block are at the same row, that row is one slice of the block. `vmap` alone would
gather or scatter it, and where the runs are the last axis XLA would then copy the whole ring.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from gril_jax._base._arrays import Array, Index
from gril_jax._fast._lanes import Own, Shared, as_laid_out

Ring: TypeAlias = Any  # a pytree of arrays, whose first axes have the length K


def empty_ring(length: int, row: Any) -> Ring:
    return jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), row)


def at_row(ring: Ring, k: Index) -> Any:
    return as_laid_out(_read)(k, ring)


def with_row(ring: Ring, k: Index, row: Any) -> Ring:
    def write(runs_axis: int, k: Index, rows: Array, row: Array) -> Array:
        axis = runs_axis + 1
        return lax.dynamic_update_index_in_dim(rows, row, jnp.uint32(k) % rows.shape[axis], axis)

    return jax.tree.map(lambda x, y: as_laid_out(write)(k, x, jnp.asarray(y, x.dtype)), ring, row)


def over_rows(
    take: Callable[[Shared, Index, Any, Own], Own],
    shared: Shared,
    span: tuple[Index, Index],
    ring: Ring,
    own: Own,
) -> Own:
    """`own` after `take(shared, k, row k, own)` for each k in `range(*span)`."""

    def loop(runs_axis: int, common: Any, ring: Ring, own: Own) -> Own:
        shared, (first, end) = common

        def turn(k: Index, own: Own) -> Own:
            each = jax.vmap(partial(take, shared, k), runs_axis, runs_axis)
            return each(_read(runs_axis, k, ring), own)

        return lax.fori_loop(first, end, turn, own)

    return as_laid_out(loop)((shared, span), ring, own)


def _read(runs_axis: int, k: Index, ring: Ring) -> Any:
    def of(rows: Array, axis: int = runs_axis + 1) -> Array:
        return lax.dynamic_index_in_dim(rows, jnp.uint32(k) % rows.shape[axis], axis, False)

    return jax.tree.map(of, ring)
