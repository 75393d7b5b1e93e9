"""What each of a few fixed policies earns in each truth, over stretches of steps. On the host."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from gril_jax._numerics._records import Array
from gril_jax.envs._forms._mdps import Mdps
from gril_jax.planning._tabular._comparator import BiasedOptimum, optimum


class Chains(NamedTuple):
    """One step of K policies in T truths, as one chain over (state, policy, truth)."""

    moves: csr_array
    reward: Float[np.ndarray, "S K T"]

    @classmethod
    def of(
        cls, form: Mdps, truths: Int[np.ndarray, " T"], policies: Float[np.ndarray, "K S A"]
    ) -> "Chains":
        """A policy is each action's chance in each state."""
        tables = (
            np.broadcast_to(x, form.probs.shape)[truths, 0]
            for x in (form.probs, form.next_state, form.reward)
        )
        each = under(policies[:, None], *(x[None] for x in tables))
        probs, after, reward = (np.moveaxis(x, 2, 0) for x in each)  # [S, K, T, B]
        places = np.arange(probs[..., 0].size).reshape(*probs.shape[:-1], 1)
        targets = after.astype(np.int64) * places[0].size + places[0]
        rows = np.broadcast_to(places, probs.shape)
        moves = csr_array((probs.ravel(), (rows.ravel(), targets.ravel())), (places.size,) * 2)
        moves.eliminate_zeros()
        return cls(moves, np.sum(probs * reward, axis=-1))

    def earned(
        self, lengths: Int[np.ndarray, " N"], last: Float[np.ndarray, "S T"]
    ) -> Float[np.ndarray, "N S K T"]:
        """From each state: the expected rewards of so many steps, plus `last` of where they end."""
        value = np.broadcast_to(last[:, None], self.reward.shape).ravel()
        found, done = np.empty((len(lengths), *self.reward.shape)), 0
        for i in np.argsort(lengths):
            for _ in range(lengths[i] - done):
                value = self.reward.ravel() + self.moves @ value
            found[i], done = value.reshape(self.reward.shape), lengths[i]
        return found


def under(
    policy: Float[np.ndarray, "... S A"], probs: Array, next_state: Array, reward: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One step under a `policy` of chances. [S, A, B] becomes [S, the taken actions × B]."""
    taken = np.argsort(-policy, axis=-1, kind="stable")[..., : np.max(np.sum(policy > 0, axis=-1))]
    chances = np.take_along_axis(policy, taken, -1)[..., None]
    rows = [np.take_along_axis(x, taken[..., None], -2) for x in (probs, next_state, reward)]
    probs, next_state, reward = (
        x.reshape(*x.shape[:-2], -1) for x in (chances * rows[0], *rows[1:])
    )
    return probs, next_state, reward


def own_totals(
    form: Mdps, truths: Int[np.ndarray, " T"], policies: Float[np.ndarray, "M S A"], steps: Array
) -> BiasedOptimum:
    """What each truth's own policy earns in it: the optimum of an MDP with no other action."""
    tables = (form.probs, form.next_state, form.reward)
    own = under(policies, *(np.broadcast_to(x, form.probs.shape)[:, 0] for x in tables))
    probs, after, reward = (x[:, None, :, None] for x in own)
    unused: Any = {"cuts": probs, "evidence": np.zeros(probs.shape[2:], int), "allowed": None}
    return optimum(
        form.replace(probs=probs, next_state=after, reward=reward, **unused), truths, steps
    )
