"""Linear algebra for one run, written so that it is fast when mapped over runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._base._arrays import Array, Index
from gril_jax._compiling._devices import on_gpu
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._vectors import (
    across,
    fits_lanes,
)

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


def regressed(mean: Array, root: Array, x: Array, reward: Any, noise: Any) -> tuple[Array, Array]:
    """The law N(`mean`, Σ = `root` `root`ᵀ) of θ, given a `reward` of x·θ plus Gaussian `noise`.

    With v = xᵀΣx + noise², the mean gains Σx (reward − x·mean) / v, and Σ loses Σx xᵀΣ / v.
    Potter's form of that updates the root, so Σ stays positive definite.
    """
    update = runs_last(_potter) if fits_lanes(0, len(mean)) else _potter
    return update(mean, root, x, reward, noise)


def _potter(mean: Array, root: Array, x: Array, reward: Any, noise: Any) -> tuple[Array, Array]:
    """The runs may be a last axis."""
    seen = computed_once(_total(root * x[:, None], 0))
    along = computed_once(_total(root * seen[None], 1))  # the covariance of θ and the reward
    variance = _total(seen**2, 0) + noise**2  # of the reward
    surprise = reward - _total(x * mean, 0)
    gain, shrink = computed_once((surprise / variance, 1 / (variance + noise * jnp.sqrt(variance))))
    return mean + gain[None] * along, root - (shrink[None] * along)[:, None] * seen[None]


def lengths(features: Float[Array, "A D"], root: Float[Array, "D D"]) -> Float[Array, " A"]:
    """The length of each row of `features @ root`."""
    if fits_lanes(*features.shape):
        return _lengths_in_lanes(features, root)
    return jnp.linalg.norm(features @ root, axis=1)


@runs_last
def _lengths_in_lanes(features: Array, root: Array) -> Array:
    terms = [features[:, i, None] * root[None, i] for i in range(len(root))]
    return jnp.sqrt(_total(computed_once(sum(terms[1:], terms[0])) ** 2, 1))


def _total(terms: Array, axis: int) -> Array:
    return across(jnp.add, terms, axis).squeeze(axis)
