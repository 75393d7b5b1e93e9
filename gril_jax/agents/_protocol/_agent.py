"""An agent's settings, which prepare its actor for a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from gril_jax._base import _checks
from gril_jax._base._checks import Settings, checked, is_ours
from gril_jax._fast._random import Key, split
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._problem import Problem
from gril_jax.planning._plan import most_lost

Need: TypeAlias = Callable[[Problem], str | None]


class Agent(Settings, ABC):
    """An agent's settings. They stay on the host, and never enter a kernel."""

    knows_truth: ClassVar[bool] = False  # if so, it is prepared afresh for a random family's truths
    seeks_reward: ClassVar[bool] = True
    ignores_feedback: ClassVar[bool] = False  # whether it learns nothing from its percepts

    @property
    def needs(self) -> tuple[Need, ...]:
        """What a class must have: functions like those of `agents.needs`."""
        return ()

    @property
    def maximises_reward(self) -> bool:
        """Whether each action is the best for the rewards, in some member or in the mixture."""
        return False

    @abstractmethod
    def prepare(self, problem: Problem) -> Actor:
        """The actor for `problem`. Raises `InputError` if the agent cannot serve it."""


@dataclass(frozen=True, kw_only=True)
class Choosing(Agent):
    """An agent whose ties go at random, or with `ties="first"` to the lowest index."""

    ties: str = checked("random", _checks.choice, ("first", "random"))

    @property
    def random_ties(self) -> bool:
        return self.ties == "random"


def tie_key(key: Key, random_ties: bool, number: int = 0) -> Key:
    """The key for the `number`-th tie of a step, or None if ties go to the lowest index."""
    return split(key, 2**33 + number) if random_ties else None


def largest_gap(agent: Agent, problem: Problem, t: int) -> float:
    """A bound on the agent's value gap at step `t`."""
    if problem.draws_truths:  # whose model shows the rewards, and not their means
        return float(np.ptp(problem.form.reward_range()))
    maximises = agent.maximises_reward and is_ours(agent) and problem.shares_members
    return most_lost(problem.form, problem.discount, t, maximises=maximises)
