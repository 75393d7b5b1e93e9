"""The solution of one run's linear system, written so that it is fast when mapped over runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._core._devices import on_gpu
from gril_jax._core._records import Array, Index
from gril_jax._fast._vectors import computed_once, runs_last

_MOST_IN_LANES, _MOST_ELIMINATED = 16, 32  # unknowns


def solve_dominant(matrix: Float[Array, "S S"], right: Float[Array, " S"]) -> Float[Array, " S"]:
    """`jnp.linalg.solve` for a diagonally dominant `matrix`, which needs no pivoting.

    A CPU calls LAPACK for one run at a time, since programs that give it a batch must take turns.
    """
    if len(right) <= _MOST_ELIMINATED:
        eliminate = runs_last(_eliminated) if len(right) <= _MOST_IN_LANES else _eliminated
        return eliminate(jnp.column_stack([matrix, right]))[:, -1]
    solve = jnp.linalg.solve if on_gpu() else jax.custom_batching.sequential_vmap(jnp.linalg.solve)
    return solve(matrix, right)


def _eliminated(system: Float[Array, "S columns ..."]) -> Float[Array, "S columns ..."]:
    """Gauss–Jordan elimination of the first S columns. The runs may be a last axis."""
    rows = np.expand_dims(np.arange(len(system)), tuple(range(1, system.ndim)))

    def clear_column(k: Index, system: Array) -> Array:
        row, column = (lax.dynamic_slice_in_dim(system, k, 1, axis) for axis in (0, 1))
        row = computed_once(row / lax.dynamic_slice_in_dim(row, k, 1, 1))
        return jnp.where(rows == k, row, system - computed_once(column) * row)

    return lax.fori_loop(0, len(system), clear_column, system)
