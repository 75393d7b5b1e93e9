"""Discounted values of finite chains and of finite MDPs, held as sparse matrices on the host.

Values are normalised: a step is `weight` × its reward + (1 − `weight`) × what follows. A linear
solver only proposes values. One backup then shows how far they can be out, so the bounds hold.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import bicgstab, splu

from gril_jax.planning._plan import EPS

FEW_STATES = 400  # of a chain that is always solved by factorising
_DENSE = 100  # up to so many, a sparse matrix costs more to set up than a dense one to factorise
_KRYLOV_STEPS = 60
_SLOW = 0.004  # below this weight, sweeps alone take too long to converge
_MOST_POLICIES = 1000


def is_cheap_to_factorise(moves: csr_array) -> bool:
    """Whether a chain is so small, or has so few branches, that its LU factors stay small."""
    states = moves.shape[1]
    branches = moves.nnz / moves.shape[0]
    return states <= FEW_STATES or (states <= 4096 and branches <= 4) or branches <= 1.2


class Chain(NamedTuple):
    """A Markov chain with rewards."""

    reward: Float[np.ndarray, " K"]
    moves: csr_array

    def backup(self, values: Float[np.ndarray, " K"], weight: float) -> Float[np.ndarray, " K"]:
        return weight * self.reward + (1 - weight) * (self.moves @ values)

    def solved(
        self, guess: Float[np.ndarray, " K"], weight: float, *, insist: bool = False
    ) -> Float[np.ndarray, " K"] | None:
        """Its values, up to the solver's error. None if sweeps are quicker, unless we `insist`.

        Where Krylov's method fails the chain mixes slowly, and then its factors tend to be small.
        """
        is_cheap = is_cheap_to_factorise(self.moves)
        if not (is_cheap or insist or weight < _SLOW):
            return None
        if len(guess) <= _DENSE:  # the transpose's diagonal dominates, so no row is exchanged
            factors = lu_factor((np.eye(len(guess)) - (1 - weight) * self.moves.toarray()).T)
            return lu_solve(factors, weight * self.reward, trans=1)
        system = eye_array(len(guess), format="csr") - (1 - weight) * self.moves
        if not is_cheap:
            with np.errstate(all="ignore"):
                limits = {"rtol": 1e-13, "maxiter": _KRYLOV_STEPS}
                values, failed = bicgstab(system, weight * self.reward, guess, **limits)
                errors = (np.abs(self.backup(x, weight) - x).max() for x in (values, guess))
                is_better = next(errors) < next(errors)
            if not (insist and (failed or not is_better)):
                return values if is_better else None
        # Without pivoting, a huge penalty adds no rounding to the states that never meet it.
        return np.asarray(splu(system.T, diag_pivot_thresh=0).solve(weight * self.reward, "T"))

    def settled(
        self, values: Float[np.ndarray, " K"], weight: float, sweeps: int
    ) -> tuple[Float[np.ndarray, " K"], float]:
        """`values` after up to so many backups, and how far all further ones can lower them."""
        for _ in range(sweeps):
            before = values
            values = self.backup(values, weight)
            change = _beyond_rounding(values - before, values)
            if np.abs(change).max() <= 1e-9 * weight:
                break
        return values, -change.min(initial=0) * (1 - weight) / weight

    def visits(
        self, starts: Float[np.ndarray, " K"], weight: float, sweeps: int
    ) -> Float[np.ndarray, " K"]:
        """About the discounted number of visits to each state."""
        visits = starts
        back = self.moves.T
        for _ in range(sweeps):
            visits = starts + (1 - weight) * (back @ visits)
        return visits


class Decisions(NamedTuple):
    """An MDP. Row n × A + a of `moves` is for action a in state n."""

    reward: Float[np.ndarray, "N A"]
    moves: csr_array

    def q(self, values: Float[np.ndarray, " N"], weight: float) -> Float[np.ndarray, "N A"]:
        later = (self.moves @ values).reshape(self.reward.shape)
        return weight * self.reward + (1 - weight) * later

    def following(self, policy: Int[np.ndarray, " N"]) -> Chain:
        rows = np.arange(len(policy)) * self.reward.shape[1] + policy
        return Chain(self.reward.ravel()[rows], self.moves[rows])

    def tightened(
        self, upper: Float[np.ndarray, " N"], weight: float, sweeps: int, *, insist: bool = False
    ) -> Float[np.ndarray, " N"]:
        """A lower `upper` bound on the optimal values: by policy iteration, or else by `sweeps`."""
        values = upper
        residual = np.inf
        for done in range(_MOST_POLICIES if insist or is_cheap_to_factorise(self.moves) else 3):
            for _ in range(min(2**done - 1, 256)):  # or a policy would gain one step of a corridor
                values = row_max(self.q(values, weight))
            chain = self.following(self.q(values, weight).argmax(axis=1))
            if (solved := chain.solved(values, weight, insist=insist)) is None:
                break
            values = solved
            gain = _beyond_rounding(row_max(self.q(values, weight)) - values, values)
            before = residual
            residual = max(gain.max(), 0)
            upper = np.minimum(upper, values + residual / weight)
            if np.abs(gain).max() <= 1e-11 * weight or before <= residual < 1e-13:
                return upper
        for _ in range(sweeps):
            upper = np.minimum(upper, row_max(self.q(upper, weight)))
        return upper


def row_max(table: Float[np.ndarray, "N A"]) -> Float[np.ndarray, " N"]:
    """As `table.max(axis=1)`, which is slow for short rows."""
    return np.ascontiguousarray(table.T).max(axis=0)


def _beyond_rounding(change: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`change`, or 0 where it is only the rounding of `values`, which is large for a penalty."""
    return np.where(np.abs(change) > 8 * EPS * np.abs(values), change, 0)
