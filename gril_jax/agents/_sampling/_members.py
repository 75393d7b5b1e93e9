"""The posterior over a finite class, kept in one of several equivalent ways.

`Members` is Bayes' rule as it is written. On MDPs the counts of outcomes are sufficient, so the
others do less at each step. For machines and POMDPs see `_lagging`.
"""

import math
from functools import partial
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

from gril_jax._base._arrays import NEVER, Array, Index, Real, pick
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import static
from gril_jax._fast import _vectors
from gril_jax._fast._counted import GroupedLogs
from gril_jax._fast._elementary import exponential, log_prior
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import from_top, times_table
from gril_jax._fast._weighted import WeightSums, draw_member, draw_weighted
from gril_jax.agents._protocol._posterior import Misses, Posterior
from gril_jax.agents._protocol._shortcuts import Conditions, Pace
from gril_jax.agents._sampling._lagging import Lagging
from gril_jax.agents._sampling._sampler import Belief, OverMembers, Sampler, Schedule
from gril_jax.envs._forms._model import Filter, Form, Model, Percept, is_bandit
from gril_jax.envs._forms._tabular import Mdps

_LOG_ZERO = -1e200  # in a product with counts, where 0 × −∞ would be NaN


class Members(OverMembers):
    """w(ν | history) for each member ν of `model`, updated by Bayes' rule at every step."""

    model: Model
    prior: Float[Array, " M"]

    def start(self, key: Key) -> Posterior:
        return Posterior(log_prior(self.prior), None)

    def locate(self, percept: Percept) -> Filter:
        return self.model.start(percept)

    def track(self, place: Filter, t: Index, action: Index, percept: Percept) -> tuple[Filter, Any]:
        """The evidence is each member's log-likelihood."""
        return self.model.update(place, t, action, percept)

    def learn(self, knowledge: Posterior, evidence: Float[Array, "..."]) -> Posterior:
        return knowledge.times(evidence)

    def before_draw(self, knowledge: Posterior, key: Key) -> Posterior:
        return knowledge.replace(log_weights=from_top(knowledge.log_weights))

    def draw(self, knowledge: Posterior, key: Key) -> Index:
        return draw_member(key, knowledge.log_weights)

    def arm_means(self, rho: Index, place: Filter, t: Index) -> Float[Array, " A"]:
        if not (is_bandit(self.model) or getattr(self.model, "states", 0) == 1):
            raise InputError("BestArm needs a bandit; on another class, use FollowPlan")
        return _arm_means(self.model, place, t, rho)

    def specialised(self, sampler: Sampler, conditions: Conditions) -> Belief:
        """The cheapest way of keeping the same posterior. On a small MDP that is `Counts`."""
        form = self.model
        epoch = sampler.schedule.mean_epoch
        if not is_plain(form, Mdps):
            return Lagging.if_faster(form, self.prior, sampler, conditions) or self
        if form.states == 1 and not sampler.use.reads_one_filter:  # it may ask for `arm_means`
            return self
        counts = Counts.of(form, self.prior, conditions)
        if products := Products.if_faster(counts, sampler.schedule, conditions):
            return products
        # Rough numbers of operations in an epoch. For 64 rivers, counts win from 7 steps on.
        from_counts = form.log_probs.size / 2 + 8 * form.kinds.size
        step_by_step = epoch * (form.members + 16)
        is_cheap = counts.grouped and counts.grouped.is_small and conditions.cheap_draws
        return counts if from_counts < step_by_step or is_cheap else self


def _arm_means(model: Model, filter: Filter, t: Index, member: Index) -> Float[Array, " A"]:
    """Each action's mean reward in `member` at step `t`, up to a constant."""
    arms = jnp.arange(model.actions, dtype=jnp.int32)
    if is_bandit(model):
        return -jax.vmap(lambda arm: jnp.asarray(model.action_gap(member, filter, t, arm)))(arms)
    form = cast(Form, model)
    return jax.vmap(lambda arm: pick(form.forecast(filter, t, arm).reward, member))(arms)


def member_arm_means(model: Model, filter: Filter, t: Index) -> Float[Array, "M A"]:
    members = jnp.arange(model.members, dtype=jnp.int32)
    return jax.vmap(partial(_arm_means, model, filter, t))(members)


class Counts(OverMembers):
    """Keeps how often each kind of outcome occurred, and works the posterior out for each draw.

    Of the kinds in `Mdps`, five tell rivers apart: a swimmer drifts down, stays or gets up in
    midstream, or stays at the first or at the last state.
    """

    kinds: Int[Array, "S A B"]  # of each outcome; C if it tells nothing about the members
    log_probs: Float[Array, "C M"]
    log_prior: Float[Array, " M"]
    grouped: GroupedLogs | None  # those two again, in groups of members
    refutable: bool = static()  # whether a run may refute every member
    skips_uninformative_outcomes: bool = static()  # those that are as likely in every member

    @classmethod
    def of(cls, form: Mdps, prior: Float[Array, " M"], conditions: Conditions) -> Self:
        table = np.maximum(form.log_probs, _LOG_ZERO)
        refutable = conditions.refutable
        # A small table keeps all its rows, so that its shape does not depend on its numbers.
        skips_uninformative_outcomes = form.members > 16 and not refutable
        tells = (np.ptp(table, axis=1) > 0) | (not skips_uninformative_outcomes)
        tells[0] |= not tells.any()
        kept = np.where(tells, np.cumsum(tells) - 1, tells.sum()).astype(np.int32)
        with np.errstate(divide="ignore"):
            table = table[tells]
            logs = np.log(prior)
        grouped = None if refutable else GroupedLogs.of(logs, table)
        return cls(kept[form.kinds], table, logs, grouped, refutable, skips_uninformative_outcomes)

    def start(self, key: Key) -> Int[Array, " C"]:
        return jnp.zeros(len(self.log_probs), jnp.int32)

    def track(self, place: Index, t: Index, action: Index, percept: Percept) -> tuple[Index, Index]:
        return percept.state, pick(self.kinds, place, action, percept.outcome)

    def learn(self, knowledge: Int[Array, " C"], evidence: Index) -> Int[Array, " C"]:
        tells = evidence < len(knowledge) if self.skips_uninformative_outcomes else True
        return _vectors.count(knowledge, jnp.where(tells, evidence, 0), jnp.int32(tells))

    def absorb(self, knowledge: Int[Array, " C"], counts: Int[Array, "S A B"]) -> Int[Array, " C"]:
        return knowledge + _vectors.sums_by_kind(self.kinds.ravel(), counts.ravel(), len(knowledge))

    def draw(self, knowledge: Int[Array, " C"], key: Key) -> Index:
        """By Bayes' rule, the posterior's log is `log_prior` + counts @ `log_probs`."""
        if self.grouped and self.grouped.is_quick:  # the same draw, without storing the weights
            return self.grouped.draw(knowledge, key)
        return self.posterior(knowledge, None).draw(key)[1]

    def weight_sums(
        self, knowledge: Int[Array, " C"], member: Index
    ) -> tuple[WeightSums, Real] | None:
        if not (self.grouped and (sums := self.grouped.weight_sums(knowledge))):
            return None
        likelihood = jnp.sum(knowledge * pick(self.log_probs.T, member))
        return sums, pick(self.log_prior, member) + likelihood

    def posterior(self, knowledge: Int[Array, " C"], place: Index | None) -> Posterior:
        if not self.refutable:
            total = self.log_prior + times_table(knowledge, self.log_probs)
            return Posterior(jnp.where(total > _LOG_ZERO / 2, total, -jnp.inf), place)
        missed = self.log_probs == _LOG_ZERO
        number = jnp.where(self.log_prior > -jnp.inf, times_table(knowledge, 1.0 * missed), NEVER)
        rest = self.log_prior + times_table(knowledge, jnp.where(missed, 0, self.log_probs))
        misses = Misses(number.astype(jnp.int32), rest)
        return Posterior(misses.log_weights, place, _misses=misses)

    def pace(self) -> Pace:
        return Pace(absorbs=True, scratch=4 * len(self.log_prior))


class Weighed(NamedTuple):
    counts: Int[Array, " C"]
    weights: Float32[Array, " M"]


class Products(OverMembers):
    """For very short epochs: float32 weights, multiplied at each step, so a draw needs no exp.

    The exact counts renew them before they can fade. The largest is then 2¹⁰⁰, and stays above
    2⁻⁸⁰. So a weight that underflows is below 2⁻⁴⁶ of the largest, which no draw resolves.
    """

    exact: Counts
    likelihoods: Float32[Array, "rows M"]  # each row of `exact` over its largest, and then 1
    steps: int = static()  # between renewals

    @classmethod
    def if_faster(cls, exact: Counts, schedule: Schedule, conditions: Conditions) -> Self | None:
        """This belief, or None for epochs over 4 steps or if one outcome can nearly refute."""
        rows, members = exact.log_probs.shape
        short = schedule.mean_epoch <= 4
        fits = members > 16 and rows <= 256 and conditions.late <= 1
        if conditions.cheap_draws or not (short and schedule.lengths and fits):
            return None
        logs = exact.log_probs - exact.log_probs.max(axis=1, keepdims=True)
        steps = int(min(180 * math.log(2) / max(-logs.min(), 1), 32))
        likelihoods = np.vstack([np.exp(logs), np.ones_like(logs[0])]).astype(np.float32)
        return cls(exact, likelihoods, steps) if steps >= 4 else None

    def start(self, key: Key) -> Weighed:
        return self._renewed(self.exact.start(key))

    def track(self, place: Index, t: Index, action: Index, percept: Percept) -> tuple[Index, Index]:
        return self.exact.track(place, t, action, percept)

    def learn(self, knowledge: Weighed, evidence: Index) -> Weighed:
        weights = knowledge.weights * pick(self.likelihoods, evidence)
        return Weighed(self.exact.learn(knowledge.counts, evidence), weights)

    def draw(self, knowledge: Weighed, key: Key) -> Index:
        return draw_weighted(key, knowledge.weights)

    def posterior(self, knowledge: Weighed, place: Index) -> Posterior:
        return self.exact.posterior(knowledge.counts, place)

    def pace(self) -> Pace:
        return Pace(period=self.steps)

    def catch_up(self, knowledge: Weighed) -> Weighed:
        return self._renewed(knowledge.counts)

    def _renewed(self, counts: Int[Array, " C"]) -> Weighed:
        logs = from_top(self.exact.posterior(counts, None).log_weights).astype(jnp.float32)
        return Weighed(counts, (2.0**50 * exponential(logs / 2)) ** 2)


class NoLearning(Belief):
    """For an agent that learns nothing, and at most sees the state."""

    sees_state: bool = static()

    has_private_draws = False

    def start(self, key: Key) -> Index:
        return jnp.int32(0)

    def locate(self, percept: Percept) -> Filter:
        return percept.state if self.sees_state else None

    def learn(self, knowledge: Any, evidence: Any) -> Any:
        return knowledge

    def draw(self, knowledge: Any, key: Key) -> Any:
        return knowledge

    def pace(self) -> Pace:
        return Pace(absorbs=self.sees_state)

    def absorb(self, knowledge: Any, counts: Int[Array, "S A B"]) -> Any:
        return knowledge


class Revealed(NoLearning):
    """Its knowledge is the truth's index. It only tracks where the members are."""

    model: Model

    def locate(self, percept: Percept) -> Filter:
        return self.model.start(percept)

    def track(self, place: Filter, t: Index, action: Index, percept: Percept) -> tuple[Filter, Any]:
        return self.model.update(place, t, action, percept)[0], None

    absorb = NoLearning.absorb  # offered again, since the overrides would void it
