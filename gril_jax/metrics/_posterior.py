"""Metrics of an agent's posterior, and of its draws from it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from gril_jax._core._columns import Column, minor_column
from gril_jax._core._records import Array, Index, Real, pick, static
from gril_jax._core._vectors import computed_once, exponential, from_top, total_of
from gril_jax._tallies import Absorbing, Step, Tally
from gril_jax.agents._particles import ParticleBelief
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.agents._sampler import Sample
from gril_jax.agents._thompson import followed_plan
from gril_jax.envs._model import Form, Percept, World, state_in
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._beliefs._planner import BeliefPlanner
from gril_jax.planning._plan import Plan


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
        weights = computed_once(exponential(logs))
        total = total_of(weights)
        surprise = -total_of(weights * jnp.maximum(logs, -1000))  # the floor avoids 0 × ∞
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


class Refuted(BuiltIn):
    COLUMNS = (Column("refuted", "share that refuted the class", is_share=True, compared=False),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Refuted()


class _Refuted(Absorbing):
    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        memory = memory.posterior if isinstance(memory, Sample) else memory
        parts = jax.tree.leaves(memory, is_leaf=lambda part: isinstance(part, Posterior))
        found = [part.refuted for part in parts if isinstance(part, Posterior)]
        return {"refuted": jnp.all(jnp.array(found)).astype(float)} if found else {}


class ParticleHealth(BuiltIn):
    COLUMNS = (
        minor_column("effective_particles", "least effective sample size", printed=True),
        minor_column("acceptance_rate", is_share=True, printed=True),
    )
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        has_particles = isinstance(getattr(actor, "belief", None), ParticleBelief)
        return _Health() if has_particles else None


class _Health(Tally):
    """Carries the least effective sample size of any draw."""

    def start(self, world: World) -> Real:
        return jnp.float64(jnp.inf)

    def resampled(self, least: Real, t: Index, memory: Memory) -> Real:
        return jnp.minimum(least, memory.posterior.effective)

    def read(self, least: Real, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"effective_particles": least, "acceptance_rate": memory.posterior.accepted}


class DrawGap(BuiltIn):
    COLUMNS = (minor_column("draw_gap"), minor_column("largest_draw_gap"))
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        if isinstance(plan := followed_plan(actor), BeliefPlanner):
            return _DrawGaps(plan)
        return None


class Gaps(NamedTuple):
    draws: Real
    total: Real
    largest: Real


class _DrawGaps(Tally):
    plan: Plan

    def start(self, world: World) -> Gaps:
        return Gaps(*jnp.zeros(3))

    def resampled(self, count: Gaps, t: Index, memory: Memory) -> Gaps:
        gap = self.plan.value_slack(memory.policy, memory.belief.filter(memory.place), t)
        return Gaps(count.draws + 1, count.total + gap, jnp.maximum(count.largest, gap))

    def read(self, count: Gaps, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"draw_gap": count.total / count.draws, "largest_draw_gap": count.largest}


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
