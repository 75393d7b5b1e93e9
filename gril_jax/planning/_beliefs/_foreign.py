"""Off-policy beliefs: those that a member reaches when another is the truth, or acts."""

from typing import Any

import numpy as np

from gril_jax.planning._beliefs._search import Search, belief_key

_ROLLOUTS, _STEPS = 64, 48
_REDRAW, _EXPLORE = 0.15, 0.2  # each step's probability of a new member, and of a random action


def off_policy_beliefs(search: Search) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each member's beliefs in 64 rollouts of 48 steps, commonest first, and their frequencies."""
    joint, (alphas, actions, *_) = search.model.joint, search.round.bounds
    members, choices = joint.shape[:2]
    uniform = np.random.default_rng(0).random
    rollouts = np.arange(_ROLLOUTS)
    truth, followed = (members * uniform((2, _ROLLOUTS))).astype(int)
    beliefs = np.tile(search.beliefs[:, search.start], (_ROLLOUTS, 1, 1))
    possible = np.ones((_ROLLOUTS, members), bool)
    met: list[dict[bytes, list[Any]]] = [{} for _ in range(members)]
    for _ in range(_STEPS):
        redraw, member, explore, random, percept = uniform((5, _ROLLOUTS))
        followed = np.where(redraw < _REDRAW, (member * members).astype(int), followed)
        best = np.einsum("rks,rs->rk", alphas[followed], beliefs[rollouts, followed]).argmax(axis=1)
        any_action = (random * choices).astype(int)
        action = np.where(explore < _EXPLORE, any_action, actions[followed, best])
        for r in rollouts:
            cdf = (beliefs[r, truth[r]] @ joint[truth[r], action[r]]).sum(axis=-1).cumsum()
            seen = np.searchsorted(cdf / cdf[-1], percept[r], side="right")
            after = np.einsum("ms,mst->mt", beliefs[r], joint[:, action[r], seen])
            possible[r] &= after.any(axis=-1)
            kept = after[possible[r]]
            beliefs[r, possible[r]] = kept / kept.sum(axis=-1, keepdims=True)
            recorded = (r + np.arange(members)) % (members // 16 + 1) == 0  # up to 16 members
            for m in np.flatnonzero(possible[r] & recorded):
                met[m].setdefault(belief_key(beliefs[r, m]), [beliefs[r, m].copy(), 0])[1] += 1
    ranked = [sorted(found.values(), key=lambda entry: -entry[1]) for found in met]
    counts = [np.array([count for _, count in entries], float) for entries in ranked]
    points = [np.array([belief for belief, _ in entries]) for entries in ranked]
    return points, [count / max(count.sum(), 1) for count in counts]
