"""Agents that search the mixture ξ at each step: for reward, or for information."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._base import _checks
from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real
from gril_jax._base._checks import checked
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record, static
from gril_jax._base._timelines import Series
from gril_jax._fast._random import Key, split, uniform
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import tie_key
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._rivals._index import PosteriorMeans
from gril_jax.agents._rivals._learner import Learner, Learnt
from gril_jax.agents._sampling._bayesian import Bayesian
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._class import Effort
from gril_jax.envs._forms._model import Filter, Form, Model, is_bandit
from gril_jax.planning import _search, _uct
from gril_jax.planning._plan import MEMBER_SLACK, RewardUnits, first_best
from gril_jax.planning._planner import DEEPEST, Planner
from gril_jax.planning._search import (
    BayesPolicy,
    Certified,
    Exhaustive,
    Search,
    WithoutLeaves,
    searched,
)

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

    search: Search

    def first(self) -> Any:
        return None

    @abstractmethod
    def propose(
        self, own: Any, posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Any, Flag, Index]:
        """Its next memory, whether step `t` explores, and the action to take if it does."""

    def seek(
        self, posterior: Posterior, t: Index, steps: Index, key: Key, ties: Key, utility: str
    ) -> tuple[Index, Real]:
        """The first action of the best plan for min(`steps`, `depth`), and its expected utility."""
        k = np.arange(steps if isinstance(steps, int) else self.search.depth)
        shares = jnp.where(k < steps, 1 - _IMPATIENCE * k, 0)
        given = posterior.weights, posterior.filter, t, shares, _UTILITIES[utility]
        values = self.search.action_values(*given, split(key, len(k)))
        return first_best(values, 1e-13, ties), jnp.max(values)


class Searching(Learner):
    """Explores when `exploration` says so, and otherwise follows `policy`. One may be None."""

    policy: BayesPolicy | None
    exploration: Exploration | None = None

    def first(self) -> Any:
        return self.exploration and self.exploration.first()

    def act(self, memory: Learnt, t: Index, key: Key) -> tuple[Learnt, Index]:
        posterior, own = memory
        ties = tie_key(key, self.random_ties)
        action: Index = 0
        if self.policy:
            action = self.policy.action(posterior.weights, posterior.filter, t, split(key, 0), ties)
        if self.exploration:
            own, explores, proposed = self.exploration.propose(own, posterior, t, key, ties)
            action = jnp.where(explores, proposed, action)
        return Learnt(posterior, own), action

    def pace(self) -> Pace:
        parts: list[Search | BayesPolicy] = [self.policy] if self.policy else []
        parts += [self.exploration.search] if self.exploration else []
        scratch = max(x.scratch for x in parts)
        cost = sum(x.step_cost for x in parts)
        return Pace((NEVER,), scratch=scratch, step_cost=cost)


@dataclass(frozen=True, kw_only=True)
class Greedy(Bayesian):
    """Take the action whose next reward has the highest mean under the posterior."""

    kind = "greedy"
    needs = (_needs.arms_or_outcomes, _needs.likelihoods)
    maximises_reward = True

    def prepare(self, problem: Problem) -> Actor:
        if problem.draws_truths:
            return PosteriorMeans(self.belief_in(problem), problem.mask, self.random_ties)
        model: Any = problem.model
        policy: BayesPolicy = _LeastGap(model)
        if not is_bandit(model):
            policy = _NextReward(model, RewardUnits.of(problem.form))
        return Searching(model, problem.prior_or(self.prior), self.random_ties, policy)


class _NextReward(BayesPolicy):
    units: RewardUnits

    scratch = 0

    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        now = jnp.ones(1)
        rewards = _search.action_values(self.form, weights, filter, t, now, _search.reward)
        return self.units.best(rewards, 1.0, weights, ties)


class _LeastGap(BayesPolicy):
    """`Greedy` on a bandit whose model gives the arms' gaps, and need not list outcomes."""

    scratch = 0

    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        model: Model = self.form
        gaps = jnp.vectorize(lambda m, a: model.action_gap(m, filter, t, a))(
            *np.indices((model.members, model.actions), np.int32)
        )
        values = model.only_permitted(-weights @ gaps, filter)
        return first_best(values, MEMBER_SLACK * jnp.abs(jnp.max(values)), ties)


@dataclass(frozen=True, kw_only=True)
class Searcher(Bayesian):
    """An agent that can search to a `depth`: every path, or by ρUCT so many `simulations`."""

    depth: int | None = checked(None, _checks.integer, 1, _uct.DEEPEST)
    simulations: int | None = checked(None, _checks.integer, 1, _uct.MOST_SIMULATIONS)

    needs = (_needs.members, _needs.outcomes)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.simulations and (self.depth or 0) > DEEPEST:
            raise InputError(
                f"depth is {self.depth}; without simulations it must be at most {DEEPEST}"
            )

    def search_in(self, form: Form) -> Search:
        if self.simulations:
            return _uct.Uct.of(form, self.depth, self.simulations)
        return Exhaustive(form, _search.choose_depth(form, self.depth))


@dataclass(frozen=True, kw_only=True)
class Bayes(Searcher):
    """Follow the optimal policy of the mixture ξ, as nearly as the class allows.

    A small class gets a plan with a certified bound. A larger one gets a search of fixed depth,
    which has no bound and is not Bayes-optimal. The result's details say which was used.

    Args:
        depth: search to this depth, even if a certified plan is within reach.
        simulations: search by ρUCT, with so many paths at each step. `depth` is then by default 6.
        precision: certified planning stops at this gap, as a share of an ordinary reward,
        work: or after this multiple of the standard amount of work.
    """

    precision: float = checked(1e-6, _checks.number, 1e-12, 1)
    work: float = checked(1.0, _checks.number, 0, 1e6)

    kind = "bayes"

    @property
    def maximises_reward(self) -> bool:
        return not self.simulations

    def prepare(self, problem: Problem) -> Actor:
        prior = problem.prior_or(self.prior)
        if self.depth or self.simulations or not _search.within_reach(problem.form):
            policy = _searched(self, problem)
        else:
            policy = _certified(problem, prior, Effort(self.precision, self.work))
        return Searching(problem.form, prior, self.random_ties, policy)


def _certified(
    problem: Problem, prior: Array, effort: Effort, *, off_policy: bool = False
) -> Certified:
    """`off_policy` says that the agent also takes other actions, which the bound does not cover."""
    form = problem.form
    given = (problem.discount, problem.steps, effort)
    planner = _search.mixture_planner(form, prior, *given, off_policy=off_policy)
    problem.note(planner="belief planning", bound="none" if off_policy else planner)
    return Certified(form, _search.TimeState.of(form), planner)


def _searched(agent: Searcher, problem: Problem) -> BayesPolicy:
    if agent.simulations:
        search = agent.search_in(problem.form)
        problem.note(**search.notes | {"planner": "ρUCT, not Bayes-optimal"}, bound="none")
        return WithoutLeaves.of(search, problem.discount)
    if not isinstance(plan := problem.plan, Planner):
        raise InputError("its search needs a built-in planner, and the class has its own solver")
    depth = _search.choose_depth(problem.form, agent.depth, leaves=True)
    policy, leaves = searched(problem.form, plan, depth)
    problem.note(planner="search, not Bayes-optimal", depth=depth, leaves=leaves, bound="none")
    return policy


def _exploring(agent: Searcher, problem: Problem, exploration: Exploration) -> Searching:
    """The Bayes agent, but for the steps that `exploration` takes."""
    prior = problem.prior_or(agent.prior)
    if _search.within_reach(problem.form):
        policy: BayesPolicy = _certified(problem, prior, Effort(), off_policy=True)
    else:
        policy = _searched(agent, problem)
    problem.note(information_depth=exploration.search.depth)
    if agent.simulations:
        problem.note(information_search="ρUCT", simulations=agent.simulations)
    return Searching(problem.form, prior, agent.random_ties, policy, exploration)


@dataclass(frozen=True, kw_only=True)
class KnowledgeSeeking(Searcher):
    """Maximise the undiscounted expected utility of the next min(H_t(ε_t), `depth`) percepts.

    Args:
        utility: "information_gain", the fall in posterior entropy; "square", −ξ(e); or
            "shannon", −log ξ(e).
        epsilon: ε_t, as for `Thompson`.
        depth: of the search; by default the largest that keeps a step quick.
        simulations: as for `Bayes`.
    """

    utility: str = checked("information_gain", _checks.choice, _UTILITIES)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)

    kind = "knowledge_seeking"
    seeks_reward = False

    def prepare(self, problem: Problem) -> Actor:
        always = _Always.of(problem, self, self.utility)
        problem.note(**always.search.notes, bound="none")
        return Searching(problem.form, problem.prior_or(self.prior), self.random_ties, None, always)


class _Always(Exploration):
    horizons: Series[tuple[Array, Array]]  # ε_t and max(1, H_t(ε_t))
    utility: str = static()

    @classmethod
    def of(cls, problem: Problem, agent: "KnowledgeSeeking | BayesExp", utility: str) -> Self:
        return cls(agent.search_in(problem.form), problem.horizons(agent.epsilon), utility)

    def propose(
        self, own: Any, posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Any, Flag, Index]:
        return (
            own,
            True,
            self.seek(posterior, t, self.horizons.at(t)[1], key, ties, self.utility)[0],
        )


@dataclass(frozen=True, kw_only=True)
class BayesExp(Searcher):
    """If the best expected information gain exceeds ε_t, seek it for H_t(ε_t) steps.

    Otherwise take one step as `Bayes` does. The gain is that of `KnowledgeSeeking`.

    Args:
        epsilon: ε_t, as for `Thompson`.
        depth: of the search for information, and of the Bayes step if that is searched too.
        simulations: as for `Bayes`, for both those searches.
    """

    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)

    kind = "bayes_exp"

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
        action, gain = self.seek(posterior, t, steps, key, ties, self.utility)
        explores = (own > 0) | (gain > epsilon)
        return jnp.where(explores, steps - 1, 0), explores, action


@dataclass(frozen=True, kw_only=True)
class Inq(Searcher):
    """Seek information with a probability that follows the expected gain, and else act as `Bayes`.

    This is the inquisitive agent of Cohen, Catt and Hutter (2019). The expedition (m, k) is the
    plan of m steps, made k < m steps ago, of the largest expected information gain V, in bits. Each
    step follows it with probability min(1 / m² (m + 1), `eta` V).

    Args:
        eta: how inquisitive it is.
        depth: the longest m, and the depth of the Bayes step if that is searched. The paper has
            no such limit, so its theorem does not cover this agent.
        simulations: as for `Bayes`, for each of those searches.
    """

    eta: float = checked(1.0, _checks.number, 0, 1e100)

    kind = "inq"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth:  # it searches once for each length
            _checks.integer("depth", self.depth, 1, DEEPEST)

    def prepare(self, problem: Problem) -> Actor:
        expeditions = _Expeditions(self.search_in(problem.form), np.float64(self.eta))
        return _exploring(self, problem, expeditions)


class _Expeditions(Exploration):
    """`Inq`'s exploration. Its memory is the V of each expedition, by k and m − 1."""

    eta: Real

    def first(self) -> Float[Array, "K K"]:
        return jnp.zeros((self.search.depth,) * 2)

    def propose(
        self, own: Float[Array, "K K"], posterior: Posterior, t: Index, key: Key, ties: Key
    ) -> tuple[Array, Flag, Index]:
        """Gains add up, so an expedition goes on as the best plan of m − k steps from now."""
        lengths = range(1, self.search.depth + 1)
        plans = [self.seek(posterior, t, steps, key, ties, "information_gain") for steps in lengths]
        actions, nats = map(jnp.array, zip(*plans, strict=True))
        gains = jnp.vstack([jnp.maximum(nats, 0) / np.log(2), own[:-1]])
        k, last = np.triu_indices(self.search.depth)  # m − 1
        chances = jnp.minimum(1 / ((last + 1) ** 2 * (last + 2)), self.eta * gains[k, last])
        followed = jnp.sum(jnp.cumsum(chances) <= uniform(key))
        return gains, followed < len(k), actions[last - k].take(followed, mode="clip")
