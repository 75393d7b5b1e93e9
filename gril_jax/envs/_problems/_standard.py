"""The problems on which papers compare agents that bring their own prior."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._numerics import _streams
from gril_jax._support import _checks, _limits
from gril_jax.envs._builders._mdps import bernoulli, in_episodes
from gril_jax.envs._contracts._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._mdps import from_branches
from gril_jax.envs._problems._mdps import river_branches


@kind
def standard_river_swim(*, episode_length: int | None = None) -> FiniteClass:
    """The six-state RiverSwim, as a class of one member. The run starts in state 0.

    Action 0 drifts one state down, and pays 0.005 in state 0. Action 1 swims, and pays 1 in state
    5. It goes down, stays or goes up with probabilities 0.05, 0.6 and 0.35; in state 0 with 0, 0.4
    and 0.6; and in state 5 with 0.4, 0.6 and 0.
    """
    swim = np.array([[0, 0.4, 0.6], *[[0.05, 0.6, 0.35]] * 4, [0.4, 0.6, 0]])
    probs = np.stack([np.tile([1, 0, 0], (6, 1)), swim], axis=1)[None]
    form = from_branches(probs, *river_branches(6, drifting_pays=0.005))
    return finite_class(in_episodes(form, episode_length), None, None)


@kind
def one_best_arm(*, arms: int = 10, gap: float = 0.1, best: float = 0.5) -> FiniteClass:
    """Chapelle and Li's Bernoulli bandit: the last arm's mean is `best`, the others' `gap` less."""
    arms, best = _checks.integer("arms", arms, 2, 2**16), _checks.number("best", best, 0, 1)
    means = np.append(np.full(arms - 1, best - _checks.number("gap", gap, 0, best)), best)
    return finite_class(bernoulli(means[None]), None, None)


@kind
def deep_sea(
    *,
    size: int = 6,
    members: int | None = None,
    seed: int = 0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A dive of `size` steps an episode, one row down and one column left or right at each.

    Going right costs 0.01 / `size`, and doing so at every step finds a treasure of 1. Which action
    goes right is drawn for each cell from `seed`. Member m swaps the actions of row i if bit i of m
    is set, so there can be 2^`size` members; by default there are that many, up to 64.
    """
    size = _checks.integer("size", size, 2, 30)
    members = _checks.integer(
        "members", min(2**size, 64) if members is None else members, 1, 2**size
    )
    row, column = np.tril_indices(size)
    _limits.check_entries("with this size and these members, the class", members, len(row), 16)
    drawn = _streams.streams(_checks.integer("seed", seed, 0, 2**63 - 1), row, column)
    right = ((drawn % 2).astype(int) ^ np.arange(members)[:, None] >> row & 1)[..., None] == [0, 1]

    sideways = np.stack([np.maximum(column - 1, 0), column + 1], axis=-1)
    below = ((row + 1) * (row + 2) // 2)[:, None] + sideways
    next_state = np.where(row[:, None] < size - 1, below, 0)[:, None]
    reward = np.outer((column == size - 1) - 0.01 / size, [0, 1])[:, None]
    form = from_branches(np.stack([~right, right], axis=-1).astype(float), next_state, reward)
    return finite_class(in_episodes(form, size), prior, names)
