"""The agent that learns nothing."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool

from gril_jax._numerics._draws import below, one_of
from gril_jax._numerics._records import Array, Index, pick, static
from gril_jax._numerics._streams import Key
from gril_jax.agents._problem import Problem, mask_of
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.envs._contracts._model import Percept


@dataclass(frozen=True)
class Random(Agent):
    """Take a uniformly random action at every step."""

    kind = "random"

    def prepare(self, problem: Problem) -> "RandomActor":
        return RandomActor(problem.model.actions, mask_of(problem))


class RandomActor(Actor):
    """Its memory is the state, if that decides which actions exist."""

    actions: int = static()
    allowed: Bool[Array, "S A"] | None

    def start(self, percept: Percept, key: Key) -> Index | None:
        return None if self.allowed is None else percept.state

    def act(self, memory: Any, t: Index, key: Key) -> tuple[Index | None, Index]:
        if self.allowed is None:
            return None, below(key, self.actions)
        return memory, one_of(pick(self.allowed, memory), key)

    def observe(self, memory: Any, t: Index, action: Index, percept: Percept) -> Index | None:
        return None if self.allowed is None else percept.state

    def rebranch(self, memory: Any, t: Index, key: Key) -> Any:
        return memory
