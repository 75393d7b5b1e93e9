"""The tally of a trace, which keeps every step."""

from typing import Any

import jax
import jax.numpy as jnp

from gril_jax._base._arrays import Array, Index, pick
from gril_jax._base._overriding import offers
from gril_jax._base._records import static
from gril_jax._tallies import Memory, Step, Tally
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._posterior import posteriors_in
from gril_jax.agents._sampling._conjugate import shows_arms
from gril_jax.agents._sampling._contexts import representation_weights
from gril_jax.envs._forms._model import World
from gril_jax.metrics._behaviour import representations_of


class Recorder(Tally):
    """Keeps the last `length` steps. Step t is in row (t − 1) mod `length`."""

    actor: Actor
    members: int = static()
    actions: int = static()
    length: int = static()
    on_arms: bool = static(default=False)  # whether the truth has a mean for each arm
    hidden_states: int = static(default=0)  # of the members, if the truth is a POMDP among them

    needs_full_state = True

    def start(self, world: World) -> dict[str, Any]:
        whole = ("action", "drawn", "resampled")
        columns = {name: jnp.full(self.length, -1, jnp.int32) for name in whole}
        reals = ("observation", "state", "reward", "gap")
        columns |= {name: jnp.full(self.length, jnp.nan) for name in reals}
        rows = {
            "posterior": self.members,
            "probability": self.actions,
            "belief": self.hidden_states,
        }
        rows |= dict.fromkeys(
            ("true_mean", "arm_mean", "arm_deviation"), self.on_arms * self.actions
        )
        rows["representation_posterior"] = representations_of(self.actor)
        return columns | {name: jnp.full((self.length, x), jnp.nan) for name, x in rows.items()}

    def update(self, count: dict[str, Any], step: Step) -> dict[str, Any]:
        log_weights = self.actor.log_posterior(step.memory)
        row = {
            "probability": stated_law(self.actor, step.acted_on, step),
            "representation_posterior": representation_weights(step.memory),
            "action": step.action,
            "observation": _number(step.observation),
            "reward": step.reward,
            "state": _number(step.state),
            "drawn": self.actor.drawn(step.memory),
            "resampled": step.resampled,
            "posterior": None if log_weights is None else jax.nn.softmax(log_weights),
            "belief": self._followed_belief(step) if self.hidden_states else None,
        }
        if self.on_arms:
            row |= {"true_mean": step.means, "gap": step.gap}
        if self.on_arms and shows_arms(belief := getattr(step.memory, "belief", None)):
            laws = belief.arm_laws(step.memory.knowledge, step.acted_on.place)
            row["arm_mean"], row["arm_deviation"] = laws
        place = (step.t - 1) % self.length
        return count | {
            name: count[name].at[place].set(jnp.asarray(value, count[name].dtype))
            for name, value in row.items()
            if value is not None
        }

    def read(self, count: dict[str, Any], t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return count

    def _followed_belief(self, step: Step) -> Array | None:
        """That of the member whose policy the agent follows, before the action."""
        memory, member = step.acted_on, self.actor.drawn(step.memory)
        if belief := getattr(memory, "belief", None):
            filter = belief.filter(memory.place)
        else:
            filter = next((posterior.filter for posterior in posteriors_in(memory)), None)
        if member is None or getattr(filter, "shape", ())[1:] != (self.hidden_states,):
            return None
        return jnp.where(member >= 0, pick(filter, jnp.maximum(member, 0)), jnp.nan)


def stated_law(actor: Actor, acted_on: Memory, step: Step) -> Array | None:
    """The action probabilities that the actor itself gives, if it does."""
    return (
        actor.action_law(acted_on, step.t, step.resampled) if offers(actor, "action_law") else None
    )


def _number(value: Any) -> Any:
    """`value` if it is one number. A user's state or observation may be any pytree."""
    return value if jnp.isscalar(value) else None
