"""What the actors that keep a posterior share."""

from typing import NamedTuple

from jaxtyping import Float

from gril_jax._numerics._records import Array, Index
from gril_jax._numerics._streams import Key
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import Model, Percept


class Belief(NamedTuple):
    posterior: Posterior


class Learner(Actor):
    """Its memory is a named tuple with the field `posterior`, which it keeps up to date.

    A subclass adds `act`, and `start` if it keeps more. One that keeps a private draw also adds
    `for_branching`.
    """

    model: Model
    prior: Float[Array, " M"]

    def start(self, percept: Percept, key: Key) -> Memory:
        return Belief(self._first(percept))

    def observe(self, memory: Memory, t: Index, action: Index, percept: Percept) -> Memory:
        return memory._replace(posterior=memory.posterior.observe(self.model, t, action, percept))

    def log_posterior(self, memory: Memory) -> Float[Array, " M"]:
        return memory.posterior.log_weights

    def rebranch(self, memory: Memory, t: Index, key: Key) -> Memory:
        return memory

    def _first(self, percept: Percept) -> Posterior:
        return Posterior.start(self.model, self.prior, percept)
