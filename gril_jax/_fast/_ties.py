"""The best of some values, where several may tie. Plainly, each is `jnp.argmax` or `jnp.max`."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Index, Real
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._random import Key, one_of
from gril_jax._fast._vectors import across, largest

_EPS = float(np.finfo(float).eps)


def best_action(values: Float[Array, " A"], key: Key) -> Index:
    """The first action whose value is the largest, to rounding. With a `key`, any such action."""
    tied = _tied(values)
    return largest(tied.astype(values.dtype)) if key is None else one_of(tied, key)


def _tied(values: Float[Array, " A"]) -> Bool[Array, " A"]:
    values = computed_once(values)
    top = computed_once(across(jnp.maximum, values, 0))
    return computed_once(values >= top - 4 * _EPS * jnp.abs(top))


def law_of_best(values: Float[Array, " A"], random_ties: bool) -> Float[Array, " A"]:
    """Each action's probability of being the one that `best_action` gives."""
    tied = _tied(values) if random_ties else np.arange(len(values)) == best_action(values, None)
    return tied / jnp.sum(tied, dtype=float)


def near_the_top(
    values: Float[Array, " K"], least_tied: Callable[[Array], Real]
) -> Bool[Array, " K"]:
    """`values >= least_tied(values.max())`."""
    values = computed_once(values)
    return values >= computed_once(least_tied(across(jnp.maximum, values, 0)))


def least_marked(marked: Bool[Array, " K"], numbers: Int[Array, " K"], most: int) -> Index:
    """`numbers[marked].min()`, for numbers that are at `most` so large."""
    return computed_once(across(jnp.minimum, jnp.where(marked, numbers, most), 0)[0])


def best_of_others(values: Float[Array, " A"]) -> Float[Array, " A"]:
    """For each value, the largest of all the others."""
    leads = jnp.arange(len(values)) == computed_once(jnp.argmax(values))
    best, second = computed_once((jnp.max(values), jnp.max(values, where=~leads, initial=-np.inf)))
    return computed_once(jnp.where(leads, second, best))
