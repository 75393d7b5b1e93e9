"""The contract between a class's stacked tensors and the code that runs on them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from gril_jax._arrays import Index, Record, Tensor
from gril_jax._random import Key

World: TypeAlias = Any  # where one truth is; agents never see it
Filter: TypeAlias = Any  # where every member is, given the history


class Percept(NamedTuple):
    """What an agent receives after an action, and once before the first."""

    outcome: Index  # which of the step's outcomes occurred, in the class's own order
    observation: Index  # in an MDP, the state arrived in
    reward: Float[Tensor, ""]  # NaN if the class hides it
    state: Index | None = None  # in an MDP, the state in which the next action is taken


class Forecast(NamedTuple):
    """What each member expects of one action. E is the number of outcomes."""

    probs: Float[Tensor, "E M"]
    filter: Filter  # after each outcome, along a first axis
    reward: Float[Tensor, " M"]  # the mean
    entropy: Float[Tensor, " M"]  # of `probs`


class Form(Record, ABC):
    """The members of a class as stacked tensors. Methods are pure, and serve one run."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def members(self) -> int: ...

    @property
    @abstractmethod
    def states(self) -> int: ...

    @property
    @abstractmethod
    def actions(self) -> int: ...

    @property
    @abstractmethod
    def outcomes(self) -> int:
        """How many a forecast has."""

    @property
    def filter_size(self) -> int:
        """About how many numbers a posterior and its filter hold."""
        return self.members

    @abstractmethod
    def reset(self, member: Index, key: Key) -> tuple[World, Percept]:
        """Start a run whose truth is `member`."""

    @abstractmethod
    def step(
        self, member: Index, world: World, t: Index, action: Index, key: Key
    ) -> tuple[World, Percept]:
        """Take step `t` in `member`. One random number picks the outcome."""

    def paid(self, world: World, percept: Percept) -> Float[Tensor, ""]:
        """The reward of the step that gave these, even if the percept hides it."""
        return percept.reward

    @abstractmethod
    def start(self, percept: Percept) -> Filter:
        """The filter before the first action."""

    @abstractmethod
    def update(
        self, filter: Filter, t: Index, action: Index, percept: Percept
    ) -> tuple[Filter, Float[Tensor, " M"]]:
        """The filter after step `t`, and each member's log-probability of its percept."""

    @abstractmethod
    def forecast(self, filter: Filter, t: Index, action: Index) -> Forecast:
        """Every outcome of taking `action` at step `t`."""

    @abstractmethod
    def world_of(self, filter: Filter, member: Index, key: Key) -> World:
        """Where `member` is after the history in `filter`. A hidden state is drawn."""

    @abstractmethod
    def beliefs(self, filter: Filter) -> Float[Tensor, "M S"]:
        """Each member's law of its state."""

    @abstractmethod
    def reward_range(self) -> tuple[float, float]:
        """The least and the largest reward that some member can give. For the host."""

    @property
    def _rewards(self) -> Tensor:
        """The reward of each outcome."""
        raise NotImplementedError

    def _mean(self, rewards: Tensor) -> Float[np.ndarray, "M K A"]:
        """Of a table like `_rewards`, in each of the K states of all phases. For the host."""
        raise NotImplementedError

    @abstractmethod
    def definition(self) -> list[Tensor]:
        """The tensors from which the others follow. They enter an experiment's digest."""
