"""Work on only those rows of a table that are in use, where the table's size is fixed."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gril_jax._base._arrays import Array, Index
from gril_jax._compiling._devices import on_gpu

Carry = TypeVar("Carry")

_ROWS, _GPU_ROWS = 64, 1024  # of a chunk


def whole_chunks(rows: int) -> int:
    """The size of a table that has room for so many `rows`."""
    chunk = _GPU_ROWS if rows > _GPU_ROWS else _ROWS if rows > _ROWS else 1
    return -(-rows // chunk) * chunk


def over_chunks(
    body: Callable[[Index, int, Carry], Carry], rows: int, used: Index, carry: Carry
) -> Carry:
    """`body(first row, size, carry)` for consecutive chunks, until they cover the `used` rows.

    Under `vmap` all runs take as many chunks as any needs. So what `body` does to the rows beyond a
    run's own must not matter.
    """
    size = min(_GPU_ROWS if on_gpu() else _ROWS, rows)
    if size == rows:
        return body(jnp.int32(0), size, carry)
    chunks = (_most_of_any_run(used) + size - 1) // size
    return lax.fori_loop(jnp.int32(0), chunks, lambda i, x: body(i * size, size, x), carry)


def with_rows(tables: Carry, first: Index, rows: Any) -> Carry:
    """The `tables` with these `rows` from `first` on."""
    put = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
    return jax.tree.map(put, tables, rows)


def rows_of(tables: Carry, first: Index, size: int) -> Carry:
    take = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
    return jax.tree.map(take, tables)


@jax.custom_batching.custom_vmap
def _most_of_any_run(number: Index) -> Index:
    """One bound for all runs, since a loop whose bound differs copies all that it carries."""
    return number


@_most_of_any_run.def_vmap
def _of_block(runs: int, batched: list[bool], number: Array) -> tuple[Array, bool]:
    return _most_of_any_run(jnp.max(number)), False
