"""A model that lists its outcomes, so that agents can look ahead and planners can solve it."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._records import Array, Index
from gril_jax._numerics._streams import Key
from gril_jax.envs._contracts._model import Filter, Model, World


class Forecast(NamedTuple):
    """What each member expects of one action. E is the number of outcomes."""

    probs: Float[Array, "E M"]
    filter: Filter  # after each outcome, along a first axis
    reward: Float[Array, " M"]  # the mean
    entropy: Float[Array, " M"]  # of `probs`


class Percepts(NamedTuple):
    """For each state that the agent sees, action and outcome. A hidden reward is NaN."""

    observation: Int[np.ndarray, "S A E"]
    reward: Float[np.ndarray, "S A E"]
    possible: Bool[np.ndarray, "S A E"]  # in some member


class Form(Model):
    """The members of a class as stacked tensors. One random number picks a step's outcome."""

    shows_state: ClassVar[bool] = False  # whether the agent sees one state that all members share

    @property
    @abstractmethod
    def states(self) -> int: ...

    @property
    @abstractmethod
    def outcomes(self) -> int:
        """E, the number of outcomes in a forecast."""

    @property
    def filter_size(self) -> int:
        """About how many numbers a posterior and its filter hold."""
        return self.members

    @abstractmethod
    def forecast(self, filter: Filter, t: Index, action: Index) -> Forecast:
        """Every outcome of taking `action` at step `t`."""

    @abstractmethod
    def world_of(self, filter: Filter, member: Index, key: Key) -> World:
        """Where `member` is after the history in `filter`. A hidden state is drawn."""

    @abstractmethod
    def beliefs(self, filter: Filter) -> Float[Array, "M S"]:
        """Each member's law of its state."""

    @abstractmethod
    def reward_range(self) -> tuple[float, float]:
        """The least and the largest reward that some member can give. For the host."""

    def stated_range(self) -> tuple[float, float]:
        return self.reward_range()

    def percepts(self) -> Percepts | None:
        """Each outcome's observation and reward, for matching with a model of another form."""
        return None

    @property
    def reads_observation(self) -> bool:
        """Whether finding a percept's outcome needs its observation, and not only its reward."""
        return self.states > 1

    @property
    def outcome_rewards(self) -> Array:
        """The reward of each outcome."""
        return np.array(self.reward_range())

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        """The mean of a table like `outcome_rewards`, by member, state and action.

        K counts the states of all phases. For the host.
        """
        return np.reshape(rewards, (1, -1, 1))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"states": self.states, "reward_range": self.reward_range()}
