"""How much an agent has learnt: the truth's posterior, and the posterior's entropy."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Float

from gril_jax._numerics._elementary import exponential, from_top
from gril_jax._numerics._records import Array, Index, pick, static
from gril_jax._support._columns import Column, minor_column
from gril_jax._tallies import Absorbing, Step, Tally
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Percept, World, state_in
from gril_jax.metrics._protocol import BuiltIn


class PosteriorMetrics(BuiltIn):
    COLUMNS = (
        Column("posterior_truth", "posterior of the truth", compared=False, is_share=True),
        minor_column("posterior_entropy", "posterior entropy (nats)"),
    )
    standard = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        return self.COLUMNS if problem.shares_members else self.COLUMNS[1:]

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return PosteriorTally(actor, problem.shares_members)


class PosteriorTally(Absorbing):
    actor: Actor
    has_truth: bool = static()  # whether the truth is a member of the agent's class

    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        log_weights = self.actor.log_posterior(memory)
        if log_weights is None:
            return {}
        logs = from_top(log_weights)
        weights = exponential(logs)
        total = jnp.sum(weights)
        surprise = -jnp.sum(weights * jnp.maximum(logs, -1000))  # the floor avoids 0 × ∞
        found = {"posterior_entropy": jnp.log(total) + surprise / total}
        if self.has_truth:
            found["posterior_truth"] = pick(weights, truth) / total
        return found


class PosteriorObserver(Tally):
    """Keeps the class's posterior, whether or not the agent does."""

    form: Form
    prior: Float[Array, " M"]

    def start(self, world: World) -> Posterior:
        return Posterior.start(self.form, self.prior, Percept(0, 0, 0.0, state_in(world)))

    def update(self, count: Posterior, step: Step) -> Posterior:
        return count.observe(self.form, step.t, step.action, step.percept)

    def read(self, count: Posterior, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"weights": count.weights}
