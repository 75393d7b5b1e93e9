"""The gradient of the log-probability of Thompson sampling's draws, by its prior's logits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from gril_jax._numerics._records import Array, Index, static
from gril_jax._tallies import Absorbing
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World


class Score(Absorbing):
    """Sums one_hot(drawn) − posterior over the draws, for the score-function gradient in tuning."""

    actor: Actor
    members: int = static()

    def start(self, world: World) -> Float[Array, " M"]:
        return jnp.zeros(self.members)

    def resampled(self, count: Array, t: Index, memory: Memory) -> Float[Array, " M"]:
        drawn, log_weights = self.actor.drawn(memory), self.actor.log_posterior(memory)
        assert log_weights is not None
        return count + jax.nn.one_hot(drawn, self.members) - jax.nn.softmax(log_weights)

    def read(self, count: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"score": count}
