"""How an agent's class reads the percepts of a truth that is of another form, or is a user's."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Flag, Index, Real, Record, pick, static
from gril_jax.envs._contracts._model import Percept


class Reader(Record, ABC):
    """Translates a truth's percepts into the class's. It may carry a context between steps."""

    checks: bool = static()  # whether an unknown percept can arrive, and so must be checked for

    def first(self, percept: Percept) -> tuple[Any, Percept]:
        """The first context, and the translated percept before the first action."""
        return None, percept

    @abstractmethod
    def read(self, context: Any, action: Index, percept: Percept) -> tuple[Any, Percept, Flag]:
        """The next context, the translated percept, and whether the class knows that percept."""

    @property
    def rule(self) -> str:
        """For the error message: why a percept is unknown."""
        return "no outcome of the class has that reward and observation"


class InRange(Reader):
    """Passes a percept on, if its reward is one that the agent can take."""

    low: Real
    high: Real

    def read(self, context: None, action: Index, percept: Percept) -> tuple[None, Percept, Flag]:
        return None, percept, (percept.reward >= self.low) & (percept.reward <= self.high)

    @property
    def rule(self) -> str:
        return (
            f"it needs rewards from {self.low:g} to {self.high:g}. Give the model a stated_range, "
            "or use ucb1 or gaussian_thompson"
        )


class RewardAlone(Reader):
    """Passes on only the reward, for a class of Gaussian arms."""

    def first(self, percept: Percept) -> tuple[None, Percept]:
        return None, Percept(jnp.int32(0), jnp.int32(0), jnp.zeros(()))

    def read(self, context: None, action: Index, percept: Percept) -> tuple[None, Percept, Flag]:
        return None, self.first(percept)[1]._replace(reward=percept.reward), True


class Matching(Reader):
    """Finds the class's outcome with a percept's observation and reward.

    Its context is the state.
    """

    observations: Int[Array, "#S #A E"]
    rewards: Float[Array, "#S #A E"]
    start: Index | None  # the default first state; None if the class's state is not seen
    reads_observation: bool = static()
    reads_reward: bool = static()

    def first(self, percept: Percept) -> tuple[Index, Percept]:
        state = self._state(percept, 0 if self.start is None else self.start)
        return state, self._percept(jnp.int32(0), state, jnp.zeros(()), state)

    def read(self, context: Index, action: Index, percept: Percept) -> tuple[Index, Percept, Flag]:
        observations, rewards = (
            pick(x, context, action) for x in (self.observations, self.rewards)
        )
        fits = jnp.ones(len(rewards), bool)
        fits &= observations == percept.observation if self.reads_observation else True
        fits &= rewards == percept.reward if self.reads_reward else True
        outcome = jnp.argmax(fits).astype(jnp.int32)
        seen, state = pick(observations, outcome), self._state(percept, pick(observations, outcome))
        reward = jnp.asarray(percept.reward if self.reads_reward else jnp.nan, float)
        return state, self._percept(outcome, seen, reward, state), jnp.any(fits)

    def _state(self, percept: Percept, otherwise: Index) -> Index:
        if self.start is None or not self.reads_observation:
            return jnp.int32(0)
        return jnp.int32(otherwise if percept.state is None else percept.state)

    def _percept(self, outcome: Index, observation: Index, reward: Real, state: Index) -> Percept:
        return Percept(outcome, observation, reward, None if self.start is None else state)
