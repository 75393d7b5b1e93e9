"""What each member's own stationary policy earns in it, for the notice of a discount's regret."""

import numpy as np
from jaxtyping import Float, Int

from gril_jax.planning._tabular._comparator import Chains
from gril_jax.planning._tabular._planner import TablePlanner

_MOST_DENSE = 2**24  # members × states³, up to which a chain's matrix is squared
_OVERHEAD = 4000  # Python's cost for one step, counted in outcomes


def planned_totals(
    planner: TablePlanner, members: Int[np.ndarray, " N"], steps: int, work: float, ties: bool
) -> Float[np.ndarray, " N"]:
    """Each member's expected total after `steps`. `ties` says whether those are drawn.

    A chain that is too large to square is followed for `work`, counted in outcomes visited, and
    its later rewards are extrapolated.
    """
    form, policy = planner.form, planner.window(1)[0].shares(ties, (0, members))
    chains = Chains.of(policy, *(x[members, 0] for x in form.full_arrays()))
    law = np.broadcast_to(form.initial, (form.members, form.states))[members]
    if law.size * form.states**2 <= _MOST_DENSE:
        totals = _by_squaring(chains, law, steps)
    else:
        affordable = int(work / (_OVERHEAD + law.size * form.probs.shape[-1]))
        totals = _by_steps(chains, law, steps, min(steps, max(affordable, 8)))
    return np.asarray(planner.units.origin * steps + planner.units.size * totals)


def _by_squaring(chains: Chains, law: Float[np.ndarray, "N S"], steps: int) -> np.ndarray:
    members, states = law.shape
    matrix = chains.move(np.repeat(np.eye(states)[:, None], members, axis=1)).swapaxes(0, 1)
    reward, totals = chains.reward[..., None], np.zeros(members)
    while steps:  # `matrix` and `reward` are those of 1, 2, 4, ... steps
        if steps % 2:
            totals += np.sum(law * reward[..., 0], axis=-1)
            law = (law[:, None] @ matrix)[:, 0]
        reward = reward + matrix @ reward
        matrix = matrix @ matrix
        steps //= 2
    return totals


def _by_steps(chains: Chains, law: Float[np.ndarray, "N S"], steps: int, taken: int) -> np.ndarray:
    rewards = []
    for _ in range(taken):
        rewards.append(np.sum(law * chains.reward, axis=-1))
        law = chains.move(law)
    return np.sum(rewards, axis=0) + (steps - taken) * np.mean(rewards[taken // 2 :], axis=0)
