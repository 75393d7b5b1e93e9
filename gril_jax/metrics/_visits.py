"""Exploration: how many of the truth's states a run has been in, the first one included."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Bool

from gril_jax._numerics._records import Array, Index
from gril_jax._support._columns import Column
from gril_jax._tallies import Absorbing, CountedSteps, Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import World, state_in
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.metrics._protocol import BuiltIn


class StatesVisited(BuiltIn):
    COLUMNS = (Column("states_visited"),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        _ = problem.form  # raises unless the model has numbered states
        return self.COLUMNS

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Visits(problem.form)


class _Visits(Absorbing):
    form: Form

    def start(self, world: World) -> Bool[Array, " S"]:
        return self._one_hot(state_in(world))

    def update(self, count: Array, step: Step) -> Bool[Array, " S"]:
        visited = count | self._one_hot(state_in(step.after))
        if step.percept.state is None:
            return visited
        # When an episode ends, the state arrived in is the observation, and `after` is a restart.
        return visited | self._one_hot(step.percept.observation)

    def absorb(self, count: Array, steps: CountedSteps) -> Bool[Array, " S"]:
        arrivals = cast(Tabular, self.form).next_state
        return jnp.asarray(count).at[arrivals.ravel()].max(steps.counts.ravel() > 0)

    def read(self, count: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"states_visited": jnp.sum(count, dtype=jnp.float64)}

    def _one_hot(self, state: Index) -> Bool[Array, " S"]:
        return jnp.arange(self.form.states, dtype=jnp.int32) == state
