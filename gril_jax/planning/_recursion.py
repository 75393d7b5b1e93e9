"""Repeat an undiscounted backup up to 10⁹ times, by jumping along the line that it settles on."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index, Indices, pick

# A pytree that maps the sums of t steps to those of t + 1. It is monotone and convex, passes an
# added constant through, and has ordinary rewards of size about 1.
Backup: TypeAlias = Callable[[Array], Array]

# Each is a multiple of every period up to 4, 6, 7, 10, 12 and 15.
_STRIDES = np.array([12, 60, 420, 2520, 27720, 360360])
_ORDINARY = 2.0**20  # the size up to which values share their rounding, at first
_TRIES = 8  # strides without a jump before the next longer stride is taken


class Recursion(NamedTuple):
    """The sums of one member are `offset + value`."""

    value: Float[Array, "*T S"]  # its smallest in size is 0, so rounding does not grow with t
    offset: Float[Array, "*T"]
    slope: Float[Array, "*T S"]  # what one stride added
    proven: Bool[Array, "*T"]  # whether a jump has borne that slope out
    tries: Int[Array, "*T"]
    reach: Int[Array, "*T"]  # the most strides that the next jump tries


def fresh(value: Array, offset: Array) -> Recursion:
    truths = len(offset)
    slope, proven = np.full(value.shape, np.inf), np.zeros(truths, bool)
    return Recursion(value, offset, slope, proven, np.zeros(truths, int), np.full(truths, 2**31))


def extend(backup: Backup, sums: Recursion, steps: Indices) -> Recursion:
    """Apply each member's `backup` its number of `steps` times. Members are the first axis."""
    while np.asarray(steps).any():
        sums, steps = _stride(backup, sums, steps)
    return sums


@jit
@jax.vmap
def _stride(backup: Backup, sums: Recursion, left: Index) -> tuple[Recursion, Index]:
    """Add one stride of the `left` steps, and then jump ahead if the sums have turned linear.

    A stride maps values convexly. So if it adds the same slope here and at the far end of a line,
    it does so all along the line: no action can overtake the best one in between.
    """

    def repeat(value: Array, steps: Index) -> Array:
        return lax.fori_loop(0, steps, lambda _, v: backup(v), value)

    def agree(first: Array, second: Array, value: Array) -> Array:
        """In each state, to its own rounding and the ordinary states', but not a penalty's."""
        ordinary = jnp.abs(value) < _ORDINARY * 16.0 ** (sums.tries // _TRIES)
        scale = jnp.maximum(jnp.abs(value), jnp.max(jnp.where(ordinary, jnp.abs(value), 0))) + 1
        return jnp.abs(first - second) <= 4 * np.finfo(float).eps * stride * scale

    def finest(value: Array) -> Index:
        return jnp.argmin(jnp.abs(value))

    def stride_at(tries: Index) -> Index:
        return pick(_STRIDES, jnp.minimum(tries // _TRIES, len(_STRIDES) - 1))

    stride = stride_at(sums.tries)
    whole, steps = left >= stride, jnp.minimum(left, stride)
    value = repeat(sums.value, steps)
    linear = whole & agree(value - sums.value, sums.slope, value).all()
    # A proven slope was measured on smaller values, so it has less rounding than a new one.
    slope = jnp.where(whole & ~(linear & sums.proven), value - sums.value, sums.slope)

    strides = jnp.where(linear, jnp.clip(left // stride - 2, 0, sums.reach), 0)
    gain = jnp.where(linear, slope[finest(value)], 0)
    tilt = jnp.where(linear & ~agree(slope, gain, sums.value * ~sums.proven), slope - gain, 0)
    far = value + strides * tilt
    beyond = repeat(far, jnp.where(strides > 0, stride, 0))
    jumped = (strides > 0) & agree(beyond - far, slope, far).all()
    missed = (strides > 0) & ~jumped

    value = jnp.where(jumped, beyond, value)
    tries = sums.tries + (whole & ~linear | missed)
    kept = stride_at(tries) == stride
    extended = Recursion(
        value=value - value[finest(value)],
        offset=sums.offset + value[finest(value)] + jnp.where(jumped, strides * gain, 0),
        slope=jnp.where(kept, slope, jnp.inf),
        proven=kept & (jumped | sums.proven & (linear | ~whole)),
        tries=tries,
        reach=jnp.where(missed, strides // 4 + 1, jnp.minimum(sums.reach << jumped, 2**31)),
    )
    return extended, left - steps - jnp.where(jumped, (strides + 1) * stride, 0)
