"""How often each action was taken."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Int

from gril_jax._numerics._records import Array, Index, static
from gril_jax._numerics._vectors import count
from gril_jax._support._columns import Column
from gril_jax._tallies import Absorbing, CountedSteps, Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn


class Pulls(BuiltIn):
    COLUMNS = (Column("pulls", dim="action", printed=False),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        return [self.COLUMNS[0]._replace(labels=list(problem.action_names))]

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Pulls(problem.model.actions)


class _Pulls(Absorbing):
    actions: int = static()

    watches = True

    def start(self, world: World) -> Int[Array, " A"]:
        return jnp.zeros(self.actions, jnp.int32)

    def update(self, pulls: Int[Array, " A"], step: Step) -> Int[Array, " A"]:
        return count(pulls, step.action, 1)

    def absorb(self, pulls: Int[Array, " A"], steps: CountedSteps) -> Int[Array, " A"]:
        return pulls + jnp.sum(steps.counts, axis=(0, 2), dtype=jnp.int32)

    def read(self, pulls: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"pulls": pulls}
