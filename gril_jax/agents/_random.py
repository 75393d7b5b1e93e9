"""The agent that learns nothing."""

from dataclasses import dataclass

from gril_jax._numerics._draws import below
from gril_jax._numerics._records import Index, static
from gril_jax._numerics._streams import Key
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.envs._contracts._model import Percept


@dataclass(frozen=True)
class Random(Agent):
    """Take a uniformly random action at every step."""

    kind = "random"

    def prepare(self, problem: Problem) -> "RandomActor":
        return RandomActor(problem.model.actions)


class RandomActor(Actor):
    actions: int = static()

    def start(self, percept: Percept, key: Key) -> None:
        return None

    def act(self, memory: None, t: Index, key: Key) -> tuple[None, Index]:
        return None, below(key, self.actions)

    def rebranch(self, memory: None, t: Index, key: Key) -> None:
        return None
