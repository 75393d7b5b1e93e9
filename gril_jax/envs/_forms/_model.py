"""What an environment is to the engine: a `Model` that steps, and a `Form` that lists outcomes."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Index, Real
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import overrides
from gril_jax._base._records import Record
from gril_jax._fast._random import Key

World: TypeAlias = Any  # one truth's state, as a pytree; agents never see it
Filter: TypeAlias = Any  # every member's state or belief given the history, as a pytree


class Percept(NamedTuple):
    """What an agent receives after an action, and once before the first."""

    outcome: Index = 0  # which of the step's outcomes occurred, in a class that lists them
    observation: Any = 0  # in an MDP, the state arrived in
    reward: Real = math.nan  # NaN if the class hides it
    state: Any = None  # in an MDP, the state in which the next action is taken


class Model(Record, ABC):
    """The members of a class: arrays in its fields, and pure methods for one run.

    A subclass needs `members`, `actions`, `reset` and `step`. Agents that keep a posterior also
    need `update`, and `start` if the members must remember anything but `percept.state`.
    """

    name: ClassVar[str] = "models"  # of its form, in results and messages

    @property
    @abstractmethod
    def members(self) -> int: ...

    @property
    @abstractmethod
    def actions(self) -> int: ...

    @abstractmethod
    def reset(self, member: Index, key: Key) -> tuple[World, Percept]:
        """Start a run whose truth is `member`."""

    @abstractmethod
    def step(
        self, member: Index, world: World, t: Index, action: Index, key: Key
    ) -> tuple[World, Percept]:
        """Take step `t` in `member`."""

    def paid(self, world: World, percept: Percept) -> Real:
        """The reward of the step that ended in `world` with `percept`, even if that hides it."""
        return percept.reward

    def expected_reward(self, member: Index, world: World, t: Index, action: Index) -> Real | None:
        """The mean reward of step `t`, if it is known. It makes `regret` less noisy."""
        return None

    def action_gap(self, member: Index, world: World, t: Index, action: Index) -> Real | None:
        """In a bandit, where no action changes what follows: the best mean less this action's.

        With it, and `expected_reward`, regret is against the best action of each step.
        """
        return None

    def arm_features(self, state: Any) -> Float[Array, "A D"] | None:
        """For linear agents: a vector for each action, given the last percept's `state`."""
        return None

    def stated_range(self) -> tuple[float, float] | None:
        """The least and the largest reward, if they are known. Agents scale their bonuses to it."""
        return None

    def stated_noise(self) -> float | None:
        """The standard deviation of a reward, if that is Gaussian. Agents take it as theirs.

        If the arms of a built-in class differ in it, it is the largest.
        """
        return None

    def usual_reward(self) -> float:
        """For Gaussian rewards: one near the best arms' means, subtracted to keep sums accurate."""
        return 0.0

    def permitted(self, state: Any) -> Bool[Array, " A"] | None:
        """The actions that exist in a state that the agent sees, or None if all always do."""
        return None

    def only_permitted(self, values: Float[Array, " A"], state: Any) -> Float[Array, " A"]:
        """`values`, with −∞ for the actions that do not exist there."""
        permitted = self.permitted(state)
        return values if permitted is None else jnp.where(permitted, values, -jnp.inf)

    def start(self, percept: Percept) -> Filter:
        """The filter before the first action."""
        return percept.state

    def update(
        self, filter: Filter, t: Index, action: Index, percept: Percept
    ) -> tuple[Filter, Float[Array, " M"]]:
        """The filter after step `t`, and each member's log-likelihood of its percept."""
        raise InputError(f"it keeps a posterior, and {type(self).__name__} has no method update")

    def least_probability(self, members: Array) -> float:
        """The least positive probability of an outcome in these `members`, or 1 if unknown."""
        return 1.0

    def describe(self) -> dict[str, Any]:
        """Plain numbers and text about the class, which a result records."""
        return {"form": self.name, "members": self.members, "actions": self.actions}

    def definition(self) -> list[Array]:
        """The tensors from which the others follow. They enter an experiment's digest."""
        return []  # a model of the user's enters by its traced program and its arrays


def has(model: Model, method: str) -> bool:
    """Whether `model` overrides this optional method of `Model`."""
    return overrides(model, Model, method)


def is_bandit(model: Model) -> bool:
    """Whether `model` gives `action_gap` and `expected_reward`. A one-state `Form` need not."""
    return has(model, "action_gap") and has(model, "expected_reward")


def state_in(world: World) -> Any:
    """The truth's state, hidden or not."""
    return getattr(world, "state", world)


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

    def branch(self, t: Index, percept: Percept) -> Index:
        """Which outcome of its `forecast` the `percept` of step `t` is."""
        return percept.outcome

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
