"""How often the agent has resampled."""

from typing import Any

import jax.numpy as jnp

from gril_jax._numerics._records import Index
from gril_jax._support._columns import Column
from gril_jax._tallies import Absorbing, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn


class Draws(BuiltIn):
    COLUMNS = (Column("draws"),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Draws()


class _Draws(Absorbing):
    def start(self, world: World) -> Index:
        return jnp.int32(0)

    def resampled(self, draws: Index, t: Index, memory: Memory) -> Index:
        return draws + 1

    def read(self, draws: Index, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"draws": draws}
