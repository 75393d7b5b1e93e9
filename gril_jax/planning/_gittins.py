"""Gittins indices of an arm with a Beta prior, with a bound on their error."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._settings import own_settings
from gril_jax._compiling._jit import jit

# The grid of retirement rewards. Like a posterior's deviation, it is finer near 0 and 1.
_RETIREMENT = np.sin(np.linspace(0, np.pi / 2, 768)) ** 2
_MOST_LOOKAHEAD = 3000  # pulls beyond the table's depth


class GittinsIndices(NamedTuple):
    table: Float[np.ndarray, "D D"]  # by (pulls, wins)
    error: float  # a bound on the error of any entry
    error_beyond: float  # a bound on index − posterior mean, for an arm with more pulls


@functools.lru_cache(maxsize=8)
def gittins_indices(alpha: float, beta: float, gamma: float, depth: int) -> GittinsIndices:
    """The indices for up to `depth` pulls, by calibration against a retirement reward.

    An index is the reward per step at which retiring is worth as much as pulling on. The recursion
    starts far past the table, once from a lower bound (nothing more is learnt) and once from an
    upper bound (the mean is revealed). The true index lies between the two results.
    """
    ahead = min(math.ceil(math.log(1e-3 * (1 - gamma)) / math.log(gamma)) + 1, _MOST_LOOKAHEAD)
    with own_settings():
        (table, low), (_, high) = (
            jax.device_get(_calibrated(alpha, beta, gamma, learns, depth, ahead))
            for learns in (0.0, 1.0)
        )
    possible = np.tri(depth + 1, dtype=bool)
    error = np.max(_RETIREMENT[high + 1] - _RETIREMENT[low], where=possible, initial=0)
    beyond = math.sqrt(gamma / (1 - gamma) / (alpha + beta + depth + 1)) / 4
    return GittinsIndices(table, float(error), min(beyond + float(error), 1.0))


@functools.partial(jit, constants_from=4)
def _calibrated(
    alpha: Real, beta: Real, gamma: Real, learns: Real, depth: int, ahead: int
) -> tuple[Array, Array]:
    """The indices, and the grid point just below each. `learns` is 1 for the upper bound."""
    retirement = _RETIREMENT[None]

    def mean_after(pulls: Index, size: int) -> Array:
        return jnp.minimum((alpha + np.arange(size)[:, None]) / (alpha + beta + pulls), 1)

    def gain(surplus: Array, pulls: Index) -> Array:
        """The value of one more pull minus that of retiring, by (wins, retirement reward).

        `surplus` is the optimal value minus that of retiring, one pull later.
        """
        p, after_win = mean_after(pulls, len(surplus)), jnp.pad(surplus[1:], ((0, 1), (0, 0)))
        return (1 - gamma) * (p - retirement) + gamma * (p * after_win + (1 - p) * surplus)

    def back(surplus: Array, pulls: Index) -> tuple[Array, tuple[Array, Array]]:
        found = gain(surplus, pulls)
        below = jnp.clip(jnp.sum(found > 0, axis=1) - 1, 0, len(_RETIREMENT) - 2)
        first, second = (found[np.arange(len(found)), below + k] for k in (0, 1))
        spacing = pick(np.diff(_RETIREMENT), below)
        index = pick(_RETIREMENT, below) + spacing * first / (first - second)
        return jnp.maximum(found, 0), (index, below)

    last = depth + ahead
    p = mean_after(last, last + 1)
    variance = learns * p * (1 - p) / (alpha + beta + last + 1)
    excess = p - retirement
    surplus = (excess + jnp.sqrt(excess**2 + variance)) / 2  # at least E max(excess, 0)
    surplus = lax.fori_loop(1, ahead, lambda k, x: jnp.maximum(gain(x, last - k), 0), surplus)
    _, found = lax.scan(back, surplus[: depth + 2], np.arange(depth + 1), reverse=True)
    return found[0][:, :-1], found[1][:, :-1]
