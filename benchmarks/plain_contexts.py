"""`context_psrl` in float64 NumPy, vectorised over runs: a test oracle and a speed baseline.

A context is the last k pairs of action and percept, as a number whose lowest digit is the newest.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def plan(laws: Floats, rewards: Floats, gamma: float) -> NDArray[np.intp]:
    """The optimal actions [runs, contexts] for percept laws [runs, contexts, actions, percepts]."""
    runs, contexts, actions, percepts = laws.shape
    if contexts == 1:  # No action changes the future.
        return (laws @ rewards).argmax(-1)
    laws = np.ascontiguousarray(np.moveaxis(laws, 0, -1))  # Runs last, for long inner loops.
    immediate = np.einsum("caen,e->can", laws, rewards)
    # A step drops the oldest pair (o), keeps the rest (r) and appends (a, e): no gather is needed.
    discounted = gamma * laws.reshape(actions * percepts, -1, actions, percepts, runs)
    values = np.zeros((contexts, runs))
    while True:
        for _ in range(4):
            ahead = values.reshape(discounted.shape[1:])
            q = np.einsum("oraen,raen->oran", discounted, ahead).reshape(immediate.shape)
            q += immediate
            previous, values = values, q.max(1)
        if np.ptp(values - previous, axis=0).max() < 1e-12:
            return q.argmax(1).T


def context_psrl(
    probs: ArrayLike,
    next_state: ArrayLike,
    rewards: ArrayLike,
    *,
    depth: int,
    gamma: float,
    draws_at: Iterable[int],
    steps: int,
    runs: int,
    concentration: float = 0.5,
    seed: int = 0,
) -> tuple[Floats, Floats]:
    """Total rewards after each step [runs, steps], and final posteriors [runs, depth + 1].

    The truth starts in state 0, with `probs` and `next_state` indexed by [state, action, percept].
    The agent draws before each step in `draws_at`, counted from 1.
    """
    draws = {int(step) for step in draws_at}
    if 1 not in draws:
        raise ValueError("draws_at must include step 1, or the agent starts without a policy")
    rng = np.random.default_rng(seed)
    probs, rewards = np.asarray(probs, np.float64), np.asarray(rewards, np.float64)
    next_state, thresholds = np.asarray(next_state), probs.cumsum(-1)[..., :-1]
    _, actions, percepts = probs.shape
    sizes = (actions * percepts) ** np.arange(depth + 1)
    starts = sizes.cumsum() - sizes  # All representations' contexts share one axis.
    contexts = np.arange(sizes[-1])
    rows = starts + contexts[:, None] % sizes  # [deepest context, representation]
    counts = np.full((runs, sizes.sum(), actions, percepts), concentration, np.float64)
    visits = counts.sum(-1)
    flat_counts, flat_visits = counts.reshape(-1), visits.reshape(-1)
    log_weights = np.tile(-np.log(2) * np.arange(depth + 1), (runs, 1))
    policy = np.zeros((runs, sizes[-1]), np.intp)
    run, state, context = np.arange(runs), np.zeros(runs, np.intp), np.zeros(runs, np.intp)
    first_row = run[:, None] * sizes.sum()
    earned = np.empty((steps, runs))
    for step in range(steps):
        if step + 1 in draws:
            drawn = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(1)
            for k in np.unique(drawn):
                chosen = np.flatnonzero(drawn == k)
                laws = rng.standard_gamma(counts[chosen, starts[k] : starts[k] + sizes[k]])
                laws /= laws.sum(-1, keepdims=True)
                policy[chosen] = plan(laws, rewards, gamma)[:, contexts % sizes[k]]
        action = policy[run, context]
        percept = (rng.random((runs, 1)) >= thresholds[state, action]).sum(1)
        tried = (first_row + rows[context]) * actions + action[:, None]
        seen = tried * percepts + percept[:, None]
        log_weights += np.log(flat_counts[seen] / flat_visits[tried])
        flat_counts[seen] += 1
        flat_visits[tried] += 1
        earned[step] = rewards[percept]
        state = next_state[state, action, percept]
        context = ((context * actions + action) * percepts + percept) % sizes[-1]
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
    return earned.cumsum(0).T, weights / weights.sum(1, keepdims=True)
