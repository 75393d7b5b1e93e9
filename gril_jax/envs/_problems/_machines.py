"""Named classes that are not MDPs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._numerics._records import NEVER
from gril_jax._support import _checks
from gril_jax._support._errors import InputError
from gril_jax.envs._builders._exploring import MOST_MEMBERS, ExploredMembers, StepOutcomes
from gril_jax.envs._builders._machines import machines
from gril_jax.envs._contracts._class import (
    EnvironmentClass,
    FiniteClass,
    Reach,
    infinite_truth,
    kind,
)


@kind
def echo(
    *,
    members: int = 6,
    noise: float = 0.3,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Repeat a coin, without knowing which. No fixed function of the last percept does well.

    Each step shows a fair coin. In member m, the action that equals the coin of m + 1 steps ago
    pays 1 with probability 1 − `noise`, and the other with probability `noise`. Coins before the
    first step count as 0.
    """
    lags = range(1, _checks.integer("members", members, 1, 12) + 1)
    noise = _checks.number("noise", noise, 0, 1)

    def step(lag: int, coins: int, action: int) -> StepOutcomes:
        pays = 1 - noise if action == coins >> (lag - 1) else noise
        for coin in (0, 1):
            for reward, prob in enumerate((1 - pays, pays)):
                yield prob / 2, coin, reward, (2 * coins + coin) % 2**lag

    return ExploredMembers(step, lags, start=0, actions=2).machines(prior, names)


@kind
def unlocking() -> EnvironmentClass:
    """The paper's infinite class, in which Thompson sampling explores for ever.

    Member 0 is ν_∞, with prior 1/2. Member k is ν_k, with prior 1 / (2k(k + 1)): from step k on,
    action 0 (α) opens a path to reward 1. Action 1 (β) pays 1/2. The percepts are the rewards.
    """
    return Unlocking()


class Unlocking(EnvironmentClass):
    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        """The members up to 20 past the plans' end.

        The rest act as ν_∞, and are lumped into one.
        """
        last = max(reach.planned + 20, (infinite_truth(truth, MOST_MEMBERS - 2) or 0) + 1)
        if last >= MOST_MEMBERS:
            raise InputError(
                f"unlocking keeps a member for each step of the run and its lookahead, here "
                f"{last + 1:,}, and the limit is {MOST_MEMBERS:,}; take fewer steps"
            )
        k = np.arange(1.0, last)
        prior = np.concatenate([[0.5], 1 / (2 * k * (k + 1)), [1 / (2 * last)]])
        switch_at = np.concatenate([[NEVER], k, [NEVER]])[:, None]
        locked = np.array([[1, 0], [2, 0], [0, 0], [4, 0], [4, 2]])
        unlocked = np.where(locked == 1, 3, locked)
        percept = np.array([[0, 1], [0, 0], [0, 0], [0, 0], [2, 0]])
        made = machines(
            np.broadcast_to(np.eye(3)[percept], (last + 1, 2, 5, 2, 3)),
            np.stack([locked, unlocked])[None, ..., None],
            [0, 0.5, 1],
            switch_at=switch_at,
            prior=prior,
        )
        lumped = {"members": last + 1, "prior_of_last": prior[-1]}
        return dataclasses.replace(
            made, recipe={"kind": "unlocking"}, labels={"action": "αβ"}, facts={"lumped": lumped}
        )
