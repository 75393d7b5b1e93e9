"""Loops that may be unrolled, since each turn of one costs a GPU several launches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gril_jax._base._arrays import Index
from gril_jax._compiling._devices import on_gpu

Carry = TypeVar("Carry")

_FEW_TURNS = 8
_TURNS = jax.make_user_context(1)  # its value is a part of the key of each of JAX's caches


def unrolled(turns: int) -> AbstractContextManager[None]:
    """Within, `repeat` and `scan` write out so many turns at a time."""
    return _TURNS(turns)


def repeat(first: Index, end: Index, body: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop`, whose bounds may be traced."""
    if (size := _TURNS.value) == 1:
        return lax.fori_loop(first, end, body, carry)
    body = jax.jit(body)  # noqa: TID251  # so that it is traced once
    rounds = lax.max(end - first, 0 * end) // size

    def several(number: Index, carry: Carry) -> Carry:
        for k in range(size):
            carry = body(first + number * size + k, carry)
        return carry

    return lax.fori_loop(first + rounds * size, end, body, lax.fori_loop(0, rounds, several, carry))


def scan(body: Callable[..., Any], carry: Any, rows: Any, *, reverse: bool = False) -> Any:
    return lax.scan(body, carry, rows, reverse=reverse, unroll=_TURNS.value)


def short_scan(body: Callable[..., Any], carry: Any, rows: Any) -> Any:
    """`lax.scan` over a few rows. A GPU fuses them all."""
    return lax.scan(body, carry, rows, unroll=on_gpu())


def written_out(body: Callable[..., Any], carry: Any, turns: int) -> Any:
    """`lax.scan` over the numbers of the `turns`. A few are written out, and so fuse."""
    if turns > _FEW_TURNS:
        return lax.scan(body, carry, np.arange(turns, dtype=np.int32))
    rows = []
    for turn in range(turns):
        carry, row = body(carry, turn)
        rows.append(row)
    return carry, jax.tree.map(lambda *x: jnp.stack(x), *rows)
