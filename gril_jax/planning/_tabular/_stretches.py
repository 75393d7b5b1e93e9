"""What each of a few stationary policies earns in each truth over n steps. On the host."""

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
        """`policies` gives the probability of each action in each state."""
        each = under_policy(policies[:, None], *(x[truths, 0][None] for x in form.full_arrays()))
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
        """For each length n and first state: E[the first n rewards + `last` of the end state]."""
        value = np.broadcast_to(last[:, None], self.reward.shape).ravel()
        found, done = np.empty((len(lengths), *self.reward.shape)), 0
        for i in np.argsort(lengths):
            for _ in range(lengths[i] - done):
                value = self.reward.ravel() + self.moves @ value
            found[i], done = value.reshape(self.reward.shape), lengths[i]
        return found


def under_policy(
    policy: Float[np.ndarray, "... S A"], probs: Array, next_state: Array, reward: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Markov chain of a stochastic `policy`: [S, A, B] becomes [S, actions taken × B]."""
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
    own = under_policy(policies, *(x[:, 0] for x in form.full_arrays()))
    probs, after, reward = (x[:, None, :, None] for x in own)
    unused: Any = {"cuts": probs, "evidence": np.zeros(probs.shape[2:], int), "allowed": None}
    chains = form.replace(probs=probs, next_state=after, reward=reward, **unused)
    return optimum(chains, truths, steps)
