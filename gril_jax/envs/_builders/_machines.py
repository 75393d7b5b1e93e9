"""Classes of finite-state machines, from a user's arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._numerics._records import NEVER
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.envs._contracts._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._machines import stack_machines

MOST_PHASES = 64


@kind
def machines(
    percepts: ArrayLike,
    next_state: ArrayLike,
    rewards: ArrayLike,
    *,
    start: ArrayLike = 0,
    switch_at: ArrayLike | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Members that each keep their own state. The agent sees only the percept, one of E.

    Args:
        percepts: `[M, S, A, E]`, the probability of each percept.
        next_state: `[M, S, A, E]`, the state that each percept leads to; an axis of size 1 is
            repeated. A refuted member still moves by this table.
        rewards: `[E]`, the reward that each percept carries.
        start: `[M]` first states, or one for all.
        switch_at: `[M, P − 1]` steps. With it both tensors are `[M, P, S, A, E]`, and phase p + 1
            of member m holds from step `switch_at[m][p]` on.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    layout = "M S A E" if switch_at is None else "M P S A E"
    probs = _checks.distributions("percepts", percepts, "M S A E", "M P S A E")
    if probs.ndim != len(layout.split()):
        raise InputError(
            f"percepts has shape {list(probs.shape)}; it must be [M, P, S, A, E] with switch_at, "
            "and [M, S, A, E] without"
        )
    members, states = probs.shape[0], probs.shape[-3]
    _limits.check_memory("the class", 60 * probs.size, "use a smaller one")
    moves = _checks.integers("next_state", next_state, layout, low=0, high=states - 1)
    moves = _checks.broadcast("next_state", moves, layout, probs.shape)
    paid = _checks.rewards("rewards", rewards, "E")
    if paid.shape != probs.shape[-1:]:
        raise _checks.wrong_shape("rewards", paid, "E", probs.shape[-1:])
    first = _checks.integers("start", start, "M", "", low=0, high=states - 1)
    first = _checks.broadcast("start", np.atleast_1d(first), "M", (members,))
    if switch_at is None:
        probs, moves, switches = probs[:, None], moves[:, None], np.zeros((members, 0), np.int32)
    else:
        switches = _switches(switch_at, members, probs.shape[1])
    return finite_class(stack_machines(probs, moves, paid, first, switches), prior, names)


def _switches(switch_at: ArrayLike, members: int, phases: int) -> NDArray[np.int32]:
    if phases > MOST_PHASES:
        raise InputError(f"percepts has {phases:,} phases; the limit is {MOST_PHASES}")
    steps = _checks.array("switch_at", switch_at, "M P-1", low=1)
    if steps.shape != (members, phases - 1):
        raise _checks.wrong_shape("switch_at", steps, "M P-1", (members, phases - 1))
    _checks.require("switch_at", steps, steps == np.floor(steps), "it must be a whole number")
    ordered = np.diff(steps, prepend=1) >= 0
    _checks.require("switch_at", steps, ordered, "a member's steps must be in ascending order")
    return np.minimum(steps, NEVER).astype(np.int32)
