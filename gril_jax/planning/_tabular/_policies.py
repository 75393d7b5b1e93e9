"""Policy iteration for all members at once, whose work does not grow with the horizon."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import splu

from gril_jax._numerics._records import Array
from gril_jax.envs._forms._tabular import MdpArrays
from gril_jax.planning._units import EPS

_GROUP_OUTCOMES = 2**19  # solved at once, which bounds the memory of the LU factors


def iterate_policies(
    form: MdpArrays, t: int, weight: float, value: Float[Array, "M S"]
) -> tuple[Float[np.ndarray, "M S"], Float[np.ndarray, "M S"]]:
    """V* under step `t`'s dynamics and a constant λ = `weight`, and its Bellman residual.

    It starts from the policy that is greedy for `value`. Residuals are in extended precision, since
    otherwise a horizon of 10⁵ steps would cost five digits.
    """
    phases, value = np.sum(np.asarray(form.switch_at) <= t, axis=-1), np.asarray(value)
    tables, count = form.full_arrays(), min(form.probs.size // _GROUP_OUTCOMES + 1, form.members)
    groups = np.array_split(np.arange(form.members), count)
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

    def advantages(value: np.ndarray, rows: Any = ...) -> np.ndarray:
        """Q − V, from differences of V, since rows of probabilities sum to 1 only to rounding."""
        own = value[..., None] if rows is ... else value
        rise = np.sum(probs[rows] * (value.ravel()[after[rows]] - own[..., None]), axis=-1)
        return now[rows] - weight * own + later * rise

    found = np.asarray(value)
    for _ in range(4 * math.isqrt(states.size)):  # each sweep saves about one solve, and is cheaper
        found = np.max(
            now + (1 - weight) * np.einsum("msab,msab->msa", probs, found.ravel()[after]), -1
        )
    found = found.astype(np.longdouble)
    policy = advantages(found).argmax(axis=-1)
    for _ in range(20 + 2 * states.size):
        taken = members, states, policy
        solve = _linear_solver(float(later) * probs[taken], after[taken])
        found = np.zeros_like(found)  # drops the rounding of an earlier policy's large penalties
        for _ in range(3):
            found += solve(advantages(found, taken).astype(float).ravel()).reshape(found.shape)
        advantage = advantages(found)
        better = advantage.max(axis=-1) > advantage[taken] + EPS / 2 * (1 + np.abs(found))
        if not better.any():
            break
        policy = np.where(better, advantage.argmax(axis=-1), policy)
    return found.astype(float), np.abs(advantage.max(axis=-1)).astype(float)


def _linear_solver(
    shares: Float[np.ndarray, "M S B"], after: Int[np.ndarray, "M S B"]
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that solves x = b + Σ shares × x[after] for x, given b.

    It does not pivot, so a huge penalty adds no rounding to states that cannot reach it.
    """
    size, possible = math.prod(shares.shape[:2]), shares.ravel() > 0
    rows = np.repeat(np.arange(size), shares.shape[-1])[possible]
    moves = csc_array((shares.ravel()[possible], (rows, after.ravel()[possible])), (size, size))
    options = {"SymmetricMode": True}
    return splu(eye_array(size, format="csc") - moves, "MMD_AT_PLUS_A", 0, options=options).solve
