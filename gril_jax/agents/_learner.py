"""Agents that keep a posterior and decide afresh at each step: by one member, or by a search."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from gril_jax._core import _checks
from gril_jax._core._checks import checked
from gril_jax._core._errors import InputError
from gril_jax._core._overriding import offers
from gril_jax._core._records import NEVER, Array, Flag, Index, Real, Record, Series, static
from gril_jax._fast._random import Key, below, cumulative, draw_outcome, one_of, split, uniform
from gril_jax._fast._vectors import log_prior
from gril_jax.agents import _needs
from gril_jax.agents._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._index import PosteriorMeans
from gril_jax.agents._members import Members
from gril_jax.agents._particles import ParticleBelief
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Choosing, Pace, tie_key
from gril_jax.agents._sampler import Belief
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._class import Effort
from gril_jax.envs._model import Filter, Form, Model, Percept, has, is_bandit
from gril_jax.planning import _search
from gril_jax.planning._plan import DEEPEST, MEMBER_SLACK, Plan, Planner, RewardUnits, first_best
from gril_jax.planning._search import BayesPolicy, Certified, searched


def _weights(name: str, given: Any) -> tuple[float, ...]:
    return tuple(_checks.array(name, given, "M", low=0).tolist())


@dataclass(frozen=True, kw_only=True)
class Bayesian(Choosing):
    """An agent with a posterior. Its `prior` is `[M]` non-negative weights, by default the class's.

    The truth is drawn from the class's own either way.
    """

    prior: Sequence[float] | None = checked(None, _weights)

    def belief_in(self, problem: Problem) -> Belief:
        """The posterior under the class's own prior: over its members, or a family's truths."""
        made = problem.environments
        if not made.is_random:
            return Members(problem.model, problem.prior_or(self.prior))
        if self.prior is not None:
            raise InputError("prior weighs the members of a finite class; a family has its own")
        if made.family:
            return ParticleBelief.of(problem, made.family)
        if made.stated.alpha:
            return (BetaArms if problem.has_arms else DirichletMdp).of(problem)
        return (LinearWeights if has(problem.model, "arm_features") else GaussianArms).of(problem)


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
        members, leaders = jnp.arange(self.model.members), self._leaders(posterior)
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


_TO_SEARCH = (_needs.members, _needs.outcomes)
_UTILITIES = {
    "information_gain": _search.information,
    "square": _search.square,
    "shannon": _search.shannon,
}
# Each later step counts this much less. Otherwise a plan with a step to spare would tie with
# waiting first, and an agent that plans afresh at every step could wait for ever.
_IMPATIENCE = 1e-9


class Exploration(Record, ABC):
    """When to act for information, and how."""

    form: Form
    depth: int = static()

    def first(self) -> Any:
        return None

    @abstractmethod
    def propose(
        self, own: Any, posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Any, Flag, Index]:
        """Its next memory, whether step `t` explores, and the action to take if it does."""

    def seek(
        self, posterior: Posterior, t: Index, steps: Index, ties: Key, utility: str
    ) -> tuple[Index, Real]:
        """The first action of the best plan for min(`steps`, `depth`), and its expected utility."""
        k = np.arange(steps if isinstance(steps, int) else self.depth)
        shares = jnp.where(k < steps, 1 - _IMPATIENCE * k, 0)
        values = _search.action_values(
            self.form, posterior.weights, posterior.filter, t, shares, _UTILITIES[utility]
        )
        return first_best(values, 1e-13, ties), jnp.max(values)


class Searching(Learner):
    """Explores when `exploration` says so, and otherwise follows `policy`. One may be None."""

    policy: BayesPolicy | None
    exploration: Exploration | None = None

    def first(self) -> Any:
        return self.exploration and self.exploration.first()

    def act(self, memory: Learnt, t: Index, key: Key) -> tuple[Learnt, Index]:
        (posterior, own), ties = memory, tie_key(key, self.random_ties)
        action = (
            self.policy.action(posterior.weights, posterior.filter, t, ties) if self.policy else 0
        )
        if self.exploration:
            own, explores, proposed = self.exploration.propose(own, posterior, t, key, ties)
            action = jnp.where(explores, proposed, action)
        return Learnt(posterior, own), action

    def pace(self) -> Pace:
        tree = self.exploration and _search.tree_size(self.exploration.form, self.exploration.depth)
        return Pace((NEVER,), scratch=max(tree or 0, self.policy.scratch if self.policy else 0))


@dataclass(frozen=True, kw_only=True)
class Greedy(Bayesian):
    """Take the action whose next reward has the highest mean under the posterior."""

    kind = "greedy"
    needs = (_needs.arms_or_outcomes, _needs.likelihoods)
    maximises_reward = True

    def prepare(self, problem: Problem) -> Actor:
        if problem.environments.is_random:
            return PosteriorMeans(self.belief_in(problem), problem.mask, self.random_ties)
        model: Any = problem.model
        policy: BayesPolicy = _LeastGap(model)
        if not is_bandit(model):
            policy = _NextReward(model, RewardUnits.of(problem.form))
        return Searching(model, problem.prior_or(self.prior), self.random_ties, policy)


class _NextReward(BayesPolicy):
    units: RewardUnits

    scratch = 0

    def action(self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key) -> Index:
        now = jnp.ones(1)
        rewards = _search.action_values(self.form, weights, filter, t, now, _search.reward)
        return self.units.best(rewards, 1.0, weights, key)


class _LeastGap(BayesPolicy):
    """`Greedy` on a bandit whose model gives the arms' gaps, and need not list outcomes."""

    scratch = 0

    def action(self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key) -> Index:
        model: Model = self.form
        gaps = jnp.vectorize(lambda m, a: model.action_gap(m, filter, t, a))(
            *np.indices((model.members, model.actions), np.int32)
        )
        values = model.only_permitted(-weights @ gaps, filter)
        return first_best(values, MEMBER_SLACK * jnp.abs(jnp.max(values)), key)


@dataclass(frozen=True, kw_only=True)
class Bayes(Bayesian):
    """Follow the optimal policy of the mixture ξ, as nearly as the class allows.

    A small class gets a plan with a certified bound. A larger one gets a search of fixed depth,
    which has no bound and is not Bayes-optimal. The result's details say which was used.

    Args:
        depth: search to this depth, even if a certified plan is within reach.
        precision: certified planning stops at this gap, as a share of an ordinary reward,
        work: or after this multiple of the standard amount of work.
    """

    depth: int | None = checked(None, _checks.integer, 1, DEEPEST)
    precision: float = checked(1e-6, _checks.number, 1e-12, 1)
    work: float = checked(1.0, _checks.number, 0, 1e6)

    kind = "bayes"
    needs = _TO_SEARCH
    maximises_reward = True

    def prepare(self, problem: Problem) -> Actor:
        prior = problem.prior_or(self.prior)
        policy = _bayes_policy(problem, prior, self.depth, Effort(self.precision, self.work))
        return Searching(problem.form, prior, self.random_ties, policy)


def _bayes_policy(
    problem: Problem, prior: Array, depth: int | None, effort: Effort, *, off_policy: bool = False
) -> BayesPolicy:
    """`off_policy` says that the agent also takes other actions, which the bound does not cover."""
    form = problem.form
    if depth is None and _search.within_reach(form):
        given = problem.discount, problem.steps, effort
        planner = _search.mixture_planner(form, prior, *given, off_policy=off_policy)
        problem.note(planner="belief planning", bound="none" if off_policy else planner)
        return Certified(form, _search.TimeState.of(form), planner)
    if not isinstance(plan := problem.plan, Planner):
        raise InputError("its search needs a built-in planner, and the class has its own solver")
    depth = _search.choose_depth(form, depth, leaves=True)
    policy, leaves = searched(form, plan, depth)
    problem.note(planner="search, not Bayes-optimal", depth=depth, leaves=leaves, bound="none")
    return policy


def _exploring(agent: "BayesExp | Inq", problem: Problem, exploration: Exploration) -> Searching:
    """The Bayes agent, but for the steps that `exploration` takes."""
    prior = problem.prior_or(agent.prior)
    depth = None if _search.within_reach(problem.form) else agent.depth
    policy = _bayes_policy(problem, prior, depth, Effort(), off_policy=True)
    problem.note(information_depth=exploration.depth)
    return Searching(problem.form, prior, agent.random_ties, policy, exploration)


@dataclass(frozen=True, kw_only=True)
class KnowledgeSeeking(Bayesian):
    """Maximise the undiscounted expected utility of the next min(H_t(ε_t), `depth`) percepts.

    Args:
        utility: "information_gain", the fall in posterior entropy; "square", −ξ(e); or
            "shannon", −log ξ(e).
        epsilon: ε_t, as for `Thompson`.
        depth: of the search; by default the largest that keeps a step quick.
    """

    utility: str = checked("information_gain", _checks.choice, _UTILITIES)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    depth: int | None = checked(None, _checks.integer, 1, DEEPEST)

    kind = "knowledge_seeking"
    needs = _TO_SEARCH
    seeks_reward = False

    def prepare(self, problem: Problem) -> Actor:
        always = _Always.of(problem, self, self.utility)
        problem.note(planner="search", depth=always.depth, bound="none")
        return Searching(problem.form, problem.prior_or(self.prior), self.random_ties, None, always)


class _Always(Exploration):
    horizons: Series[tuple[Array, Array]]  # ε_t and max(1, H_t(ε_t))
    utility: str = static()

    @classmethod
    def of(cls, problem: Problem, agent: "KnowledgeSeeking | BayesExp", utility: str) -> Self:
        depth = _search.choose_depth(problem.form, agent.depth)
        return cls(problem.form, depth, problem.horizons(agent.epsilon), utility)

    def propose(
        self, own: Any, posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Any, Flag, Index]:
        return own, True, self.seek(posterior, t, self.horizons.at(t)[1], ties, self.utility)[0]


@dataclass(frozen=True, kw_only=True)
class BayesExp(Bayesian):
    """If the best expected information gain exceeds ε_t, seek it for H_t(ε_t) steps.

    Otherwise take one step as `Bayes` does. The gain is that of `KnowledgeSeeking`.

    Args:
        epsilon: ε_t, as for `Thompson`.
        depth: of the search for information, and of the Bayes step if that is searched too.
    """

    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    depth: int | None = checked(None, _checks.integer, 1, DEEPEST)

    kind = "bayes_exp"
    needs = _TO_SEARCH

    def prepare(self, problem: Problem) -> Actor:
        return _exploring(self, problem, _InSpells.of(problem, self, "information_gain"))


class _InSpells(_Always):
    """`BayesExp`'s exploration. Its memory is the number of steps left in the present spell."""

    def first(self) -> Index:
        return jnp.int32(0)

    def propose(
        self, own: Index, posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Index, Flag, Index]:
        epsilon, horizon = self.horizons.at(t)
        steps = jnp.where(own > 0, own, horizon)
        action, gain = self.seek(posterior, t, steps, ties, self.utility)
        explores = (own > 0) | (gain > epsilon)
        return jnp.where(explores, steps - 1, 0), explores, action


@dataclass(frozen=True, kw_only=True)
class Inq(Bayesian):
    """Seek information with a probability that follows the expected gain, and else act as `Bayes`.

    This is the inquisitive agent of Cohen, Catt and Hutter (2019). The expedition (m, k) is the
    plan of m steps, made k < m steps ago, of the largest expected information gain V, in bits. Each
    step follows it with probability min(1 / m² (m + 1), `eta` V).

    Args:
        eta: how inquisitive it is.
        depth: the longest m, and the depth of the Bayes step if that is searched. The paper has
            no such limit, so its theorem does not cover this agent.
    """

    eta: float = checked(1.0, _checks.number, 0, 1e100)
    depth: int | None = checked(None, _checks.integer, 1, DEEPEST)

    kind = "inq"
    needs = _TO_SEARCH

    def prepare(self, problem: Problem) -> Actor:
        longest = _search.choose_depth(problem.form, self.depth)
        return _exploring(self, problem, _Expeditions(problem.form, longest, np.float64(self.eta)))


class _Expeditions(Exploration):
    """`Inq`'s exploration. Its memory is the V of each expedition, by k and m − 1."""

    eta: Real

    def first(self) -> Float[Array, "K K"]:
        return jnp.zeros((self.depth, self.depth))

    def propose(
        self, own: Float[Array, "K K"], posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Array, Flag, Index]:
        """Gains add up, so an expedition goes on as the best plan of m − k steps from now."""
        lengths = range(1, self.depth + 1)
        plans = [self.seek(posterior, t, steps, ties, "information_gain") for steps in lengths]
        actions, nats = map(jnp.array, zip(*plans, strict=True))
        gains = jnp.vstack([jnp.maximum(nats, 0) / np.log(2), own[:-1]])
        k, last = np.triu_indices(self.depth)  # m − 1
        chances = jnp.minimum(1 / ((last + 1) ** 2 * (last + 2)), self.eta * gains[k, last])
        followed = jnp.sum(jnp.cumsum(chances) <= uniform(key))
        return gains, followed < len(k), actions[last - k].take(followed, mode="clip")
