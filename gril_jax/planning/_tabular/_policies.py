"""Policy iteration for all members at once, whose work does not grow with the horizon."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import splu

from gril_jax._numerics._records import Array
from gril_jax.envs._forms._tabular import Tables
from gril_jax.planning._units import EPS

_TOGETHER = 2**19  # outcomes, which bounds the memory of the factors


def iterate_policies(
    form: Tables, t: int, weight: float, value: Float[Array, "M S"]
) -> tuple[Float[np.ndarray, "M S"], Float[np.ndarray, "M S"]]:
    """V where step `t` and its λ repeat for ever, and how much one more backup would change it.

    It starts from the policy that is greedy for `value`. Residuals are in extended precision, so
    that a horizon of 10⁵ steps does not cost five digits.
    """
    phases, value = np.sum(np.asarray(form.switch_at) <= t, axis=-1), np.asarray(value)
    tables = [
        np.broadcast_to(x, form.probs.shape) for x in (form.probs, form.next_state, form.reward)
    ]
    groups = np.array_split(
        np.arange(form.members), min(form.probs.size // _TOGETHER + 1, form.members)
    )
    found = [_iterate(weight, value[x], *(table[x, phases[x]] for table in tables)) for x in groups]
    value, change = map(np.concatenate, zip(*found, strict=True))
    return value, change


def _iterate(
    weight: float, value: np.ndarray, *tables: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    probs, after, reward = tables
    members, states = np.ogrid[: len(value), : value.shape[1]]
    after = after + states.size * members[..., None, None]  # among the states of all members
    now, later = weight * np.sum(probs * reward, axis=-1), 1 - np.longdouble(weight)

    def gains(value: np.ndarray, rows: Any = ...) -> np.ndarray:
        """Q − V. Rows of probabilities sum to 1 only to rounding, so it is measured from V."""
        own = value[..., None] if rows is ... else value
        rise = np.sum(probs[rows] * (value.ravel()[after[rows]] - own[..., None]), axis=-1)
        return now[rows] - weight * own + later * rise

    found = np.asarray(value)
    for _ in range(4 * math.isqrt(states.size)):  # each sweep saves about one solve, and is cheaper
        found = np.max(
            now + (1 - weight) * np.einsum("msab,msab->msa", probs, found.ravel()[after]), -1
        )
    found = found.astype(np.longdouble)
    policy = gains(found).argmax(axis=-1)
    for _ in range(20 + 2 * states.size):
        taken = members, states, policy
        solve = _solver(float(later) * probs[taken], after[taken])
        found = np.zeros_like(found)  # an earlier policy's penalties would leave their rounding
        for _ in range(3):
            found += solve(gains(found, taken).astype(float).ravel()).reshape(found.shape)
        gain = gains(found)
        better = gain.max(axis=-1) > gain[taken] + EPS / 2 * (1 + np.abs(found))
        if not better.any():
            break
        policy = np.where(better, gain.argmax(axis=-1), policy)
    return found.astype(float), np.abs(gain.max(axis=-1)).astype(float)


def _solver(
    shares: Float[np.ndarray, "M S B"], after: Int[np.ndarray, "M S B"]
) -> Callable[[np.ndarray], np.ndarray]:
    """Of x = b + Σ shares × x[after]. Without pivots, a pit touches no state that avoids it."""
    size, possible = math.prod(shares.shape[:2]), shares.ravel() > 0
    rows = np.repeat(np.arange(size), shares.shape[-1])[possible]
    moves = csc_array((shares.ravel()[possible], (rows, after.ravel()[possible])), (size, size))
    options = {"SymmetricMode": True}
    return splu(eye_array(size, format="csc") - moves, "MMD_AT_PLUS_A", 0, options=options).solve
