"""The types of arrays, and look-ups in them."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Integer

Array: TypeAlias = jax.Array | np.ndarray  # NumPy's on the host, and JAX's in a kernel
Index: TypeAlias = Integer[Array, ""] | np.integer | int  # a step, member, state or action
Indices: TypeAlias = Integer[Array, "..."] | Index  # any number of them
Real: TypeAlias = Float[Array, ""] | float
Flag: TypeAlias = Bool[Array, ""] | bool
NEVER = 2**31 - 1  # a step that no run reaches


def pick(table: Array, *index: Indices) -> jax.Array:
    """`table[*index]` by one flat, unchecked look-up. An axis of size 1 takes any index."""
    axes = table.shape[: len(index)]
    rest = table.shape[len(index) :]
    rows = jnp.asarray(table).reshape(math.prod(axes), *rest)
    if len(rows) == 1:
        picked = rows[0]
    else:  # `rows[flat]` would also compute an index for each of the other axes
        flat = flat_index(axes, *index)[..., None]
        kept = tuple(range(flat.ndim - 1, flat.ndim - 1 + len(rest)))
        layout = lax.GatherDimensionNumbers(kept, (0,), (0,))
        picked = lax.gather(rows, flat, layout, (1, *rest), mode="promise_in_bounds")
    return jnp.broadcast_to(picked, np.broadcast_shapes(*map(np.shape, index)) + rest)


def flat_index(shape: tuple[int, ...], *index: Indices) -> Int[jax.Array, "..."]:
    flat = jnp.int32(0)
    for size, i in zip(shape, index, strict=True):
        if size > 1:
            before, i = jnp.broadcast_arrays(flat, jnp.asarray(i, jnp.int32))
            flat = before * size + i
    return flat


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of their shapes."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def key_as_data(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
