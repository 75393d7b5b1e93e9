"""A tally that writes down every step, for traces."""

from typing import Any

import jax
import jax.numpy as jnp

from gril_jax._numerics._records import Index, static
from gril_jax._tallies import Step, Tally
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World


class Recorder(Tally):
    """Keeps the last `length` steps. Step t is in row (t − 1) mod `length`."""

    actor: Actor
    members: int = static()
    length: int = static()

    watches = True

    def start(self, world: World) -> dict[str, Any]:
        whole = ("action", "drawn", "resampled", "learns")
        columns = {name: jnp.full(self.length, -1, jnp.int32) for name in whole}
        reals = ("observation", "state", "reward")
        columns |= {name: jnp.full(self.length, jnp.nan) for name in reals}
        return columns | {"posterior": jnp.full((self.length, self.members), jnp.nan)}

    def update(self, count: dict[str, Any], step: Step) -> dict[str, Any]:
        log_weights = self.actor.log_posterior(step.memory)
        row = {
            "action": step.action,
            "observation": _number(step.observation),
            "reward": step.reward,
            "state": _number(step.state),
            "drawn": self.actor.drawn(step.memory),
            "resampled": step.resampled,
            "learns": log_weights is not None,
            "posterior": None if log_weights is None else jax.nn.softmax(log_weights),
        }
        place = (step.t - 1) % self.length
        return count | {
            name: count[name].at[place].set(jnp.asarray(value, count[name].dtype))
            for name, value in row.items()
            if value is not None
        }

    def read(self, count: dict[str, Any], t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return count


def _number(value: Any) -> Any:
    """A user's model may have any pytree for a state or an observation."""
    return value if jnp.isscalar(value) else None
