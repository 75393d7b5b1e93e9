"""Agents that keep a posterior and decide at each step: their base, and two simple ones."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from gril_jax._base import _checks
from gril_jax._base._arrays import Array, Index, Real
from gril_jax._base._checks import checked
from gril_jax._base._overriding import offers
from gril_jax._base._records import static
from gril_jax._fast._elementary import log_prior
from gril_jax._fast._random import Key, below, cumulative, draw_outcome, one_of, split, uniform
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import tie_key
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._bayesian import Bayesian
from gril_jax.envs._forms._model import Filter, Model, Percept
from gril_jax.planning._plan import MEMBER_SLACK, Plan


class Learnt(NamedTuple):
    posterior: Posterior
    own: Any  # whatever else the agent keeps


class Learner(Actor):
    """Keeps the posterior over a finite class, and decides afresh at each step. Add `act`."""

    model: Model
    prior: Float[Array, " M"]
    random_ties: bool = static()

    def first(self) -> Any:
        """What the agent keeps beside the posterior, before the first step."""
        return None

    def start(self, percept: Percept, key: Key) -> Learnt:
        return Learnt(Posterior.start(self.model, self.prior, percept), self.first())

    def observe(self, memory: Learnt, t: Index, action: Index, percept: Percept) -> Learnt:
        return Learnt(memory.posterior.observe(self.model, t, action, percept), memory.own)

    def place_in(self, memory: Learnt) -> Filter:
        return memory.posterior.filter

    def with_place(self, memory: Learnt, place: Filter) -> Learnt:
        return Learnt(memory.posterior.replace(filter=place), memory.own)

    def log_posterior(self, memory: Learnt) -> Float[Array, " M"]:
        return memory.posterior.log_weights

    def rebranch(self, memory: Learnt, t: Index, key: Key) -> Learnt:
        return memory


_TO_FOLLOW = (_needs.members, _needs.likelihoods, _needs.policies)


@dataclass(frozen=True, kw_only=True)
class Optimistic(Bayesian):
    """At each step, follow the kept member whose optimal value is now the highest.

    Args:
        threshold: a member is dropped for good once its likelihood is below this share of the best
            kept member's. The likelihood leaves out the prior; members of prior 0 are never kept.
    """

    threshold: float = checked(0.01, _checks.number, 0, 1, ends="(]")

    kind = "optimistic"
    needs = _TO_FOLLOW
    maximises_reward = True

    def prepare(self, problem: Problem) -> Actor:
        parts = problem.model, problem.prior_or(self.prior), self.random_ties
        return OptimisticActor(*parts, problem.plan, np.log(self.threshold))


class Plausibles(NamedTuple):
    member: Index  # that is followed
    kept: Bool[Array, " M"]


class OptimisticActor(Learner):
    plan: Plan
    log_threshold: Real

    def first(self) -> Plausibles:
        return Plausibles(jnp.int32(0), log_prior(self.prior) > -jnp.inf)

    def act(self, memory: Learnt, t: Index, key: Key) -> tuple[Learnt, Index]:
        posterior, (_, kept) = memory
        likelihood = jnp.where(kept, posterior.log_weights - log_prior(self.prior), -jnp.inf)
        kept &= likelihood >= jnp.max(likelihood) + self.log_threshold - MEMBER_SLACK
        values = jnp.where(kept, self.plan.value(posterior.filter, t), -jnp.inf)
        member = self.plan.best(values, t, tie_key(key, self.random_ties, 1))
        action = self.plan.choose(member, posterior.filter, t, tie_key(key, self.random_ties))
        return Learnt(posterior, Plausibles(member, kept)), action

    def drawn(self, memory: Learnt) -> Index:
        return memory.own.member


@dataclass(frozen=True, kw_only=True)
class Mdl(Bayesian):
    """At each step, act optimally for the member of largest posterior.

    Args:
        bursts: whether step i starts, with probability 1 / i, a burst of ⌈log₂ i⌉ + 1 uniformly
            random steps, itself included. None starts during another.
    """

    bursts: bool = checked(True, _checks.flag)

    kind = "mdl"
    needs = _TO_FOLLOW

    @property
    def maximises_reward(self) -> bool:
        return not self.bursts

    def prepare(self, problem: Problem) -> Actor:
        parts = problem.model, problem.prior_or(self.prior), self.random_ties
        return MdlActor(*parts, problem.plan, self.bursts)


class Burst(NamedTuple):
    member: Index  # that is followed, or −1 in a burst
    left: Index  # the random steps still to come
    law: Float[Array, " 33"] | None = None  # of `left` given the history, if futures will branch


class MdlActor(Learner):
    plan: Plan
    bursts: bool = static()
    branches: bool = static(default=False)

    def first(self) -> Burst:
        return Burst(jnp.int32(0), jnp.int32(0), jnp.eye(1, 33)[0] if self.branches else None)

    def act(self, memory: Learnt, t: Index, key: Key) -> tuple[Learnt, Index]:
        posterior, (_, left, law) = memory
        member = one_of(self._leaders(posterior), tie_key(key, self.random_ties, 1))
        action = self.plan.choose(member, posterior.filter, t, tie_key(key, self.random_ties))
        starts = self.bursts & (left == 0) & (uniform(split(key, 0)) * t < 1)
        left = jnp.where(starts, _burst_length(t), left)
        permitted = self.model.permitted(posterior.filter)
        at_random = below(key, self.model.actions) if permitted is None else one_of(permitted, key)
        action = jnp.where(left > 0, at_random, action)
        law = None if law is None else self._law_after(law, posterior, t, action)
        burst = Burst(jnp.where(left > 0, -1, member), jnp.maximum(left - 1, 0), law)
        return Learnt(posterior, burst), action

    def drawn(self, memory: Learnt) -> Index:
        return memory.own.member

    def for_branching(self) -> Actor:
        return self.replace(branches=self.bursts and offers(self, "for_branching"))

    def rebranch(self, memory: Learnt, t: Index, key: Key) -> Learnt:
        if not self.branches:
            return Actor.rebranch(self, memory, t, key) if self.bursts else memory
        left = draw_outcome(key, cumulative(memory.own.law))
        return Learnt(memory.posterior, Burst(memory.own.member, left))

    def _leaders(self, posterior: Posterior) -> Bool[Array, " M"]:
        return posterior.log_weights >= jnp.max(posterior.log_weights) - MEMBER_SLACK

    def _law_after(self, law: Array, posterior: Posterior, t: Index, action: Index) -> Array:
        """Bayes' rule for the steps left in a burst, given that step `t` took `action`."""
        members = jnp.arange(self.model.members)
        leaders = self._leaders(posterior)
        leaders = leaders if self.random_ties else members == one_of(leaders)
        each = jax.vmap(lambda m: self.plan.action_law(m, posterior.filter, t, self.random_ties))
        calm = law[0] * (1 - 1 / t) * jnp.mean(each(members)[:, action], where=leaders)
        bursting = jnp.append(law[1:], 0).at[_burst_length(t) - 1].add(law[0] / t)
        permitted = self.model.permitted(posterior.filter)
        choices = self.model.actions if permitted is None else jnp.sum(permitted)
        after = (bursting / choices).at[0].add(calm)
        return after / jnp.sum(after)


def _burst_length(t: Index) -> Index:
    return 33 - lax.clz(jnp.int32(t - 1))
