"""The agent that looks one reward ahead."""

from dataclasses import dataclass

import jax.numpy as jnp

from gril_jax._arrays import Index
from gril_jax._random import Key
from gril_jax.agents._learner import Learner, Mind
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Agent
from gril_jax.planning import _search
from gril_jax.planning._units import Units


@dataclass(frozen=True)
class Greedy(Agent):
    """Take the action whose next reward has the highest mean under the posterior."""

    kind = "greedy"
    _maximises = True

    def prepare(self, problem: Problem) -> "GreedyActor":
        return GreedyActor(problem.form, problem.prior, Units.of(problem.form))


class GreedyActor(Learner):
    units: Units

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        weights, filter = memory.posterior.weights, memory.posterior.filter
        rewards = _search.action_values(self.form, weights, filter, t, jnp.ones(1), _search.reward)
        return memory, self.units.best(rewards, 1.0, weights)
