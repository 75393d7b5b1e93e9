"""Bandit agents that pull the arm of the largest index, such as an upper confidence bound."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Bool, Float, Int

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real, pick
from gril_jax._base._checks import PerArm, checked
from gril_jax._base._overriding import overrides
from gril_jax._base._records import static
from gril_jax._fast._random import Key, coin
from gril_jax._fast._ties import best_action, law_of_best
from gril_jax._fast._vectors import across
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent, Choosing, tie_key
from gril_jax.agents._protocol._problem import Feedback, Problem
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._sampling._conjugate import (
    FORGOTTEN,
    ArmTotals,
    Averages,
    BetaArms,
    Flips,
    LinearWeights,
    Regression,
)
from gril_jax.agents._sampling._sampler import Belief, Knowledge, Place
from gril_jax.envs._forms._model import Percept
from gril_jax.planning._gittins import gittins_indices

_NEWTON_STEPS = 6
_UNTRIED = 1e300  # the index of an arm that has not been pulled


class Statistics(NamedTuple):
    """An index agent's memory."""

    posterior: Knowledge
    place: Place


class Indexed(Actor):
    belief: Belief
    allowed: Bool[Array, "S A"] | None
    random_ties: bool = static()

    @abstractmethod
    def indices(self, knowledge: Any, place: Place, t: Index, key: Key) -> Float[Array, " A"]: ...

    def start(self, percept: Percept, key: Key) -> Statistics:
        return Statistics(self.belief.start(key), self.belief.locate(percept))

    def act(self, memory: Statistics, t: Index, key: Key) -> tuple[Statistics, Index]:
        knowledge = self.belief.before_draw(memory.posterior, key)
        values = self._allowed(self.indices(knowledge, memory.place, t, key), memory.place)
        action = best_action(values, tie_key(key, self.random_ties))
        return Statistics(knowledge, memory.place), action

    def _allowed(self, values: Float[Array, " A"], place: Place) -> Float[Array, " A"]:
        if self.allowed is None:
            return values
        return jnp.where(
            pick(self.allowed, place if len(self.allowed) > 1 else 0), values, -jnp.inf
        )

    def action_law(self, memory: Statistics, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        if overrides(self.belief, Belief, "before_draw"):  # which draws particles
            return None
        values = self._allowed(self.indices(*memory, t, None), memory.place)
        return law_of_best(values, self.random_ties)

    def observe(self, memory: Statistics, t: Index, action: Index, percept: Percept) -> Statistics:
        place, evidence = self.belief.track(memory.place, t, action, percept)
        return Statistics(self.belief.learn(memory.posterior, evidence), place)

    def arm_estimates(self, memory: Statistics, t: Index, key: Key) -> Float[Array, " A"] | None:
        return self.belief.arm_estimates(memory.posterior, memory.place, key)

    def place_in(self, memory: Statistics) -> Place:
        return memory.place

    def with_place(self, memory: Statistics, place: Place) -> Statistics:
        return memory._replace(place=place)

    def rebranch(self, memory: Statistics, t: Index, key: Key) -> Statistics:
        return super().rebranch(memory, t, key) if self.belief.has_private_draws else memory

    def pace(self) -> Pace:
        return self.belief.pace()._replace(lengths=(NEVER,))


class PosteriorMeans(Indexed):
    """`Greedy` on a random family."""

    belief: Any

    def indices(self, knowledge: Any, place: Place, t: Index, key: Key) -> Float[Array, " A"]:
        return self.belief.mean_rewards(knowledge, place)


@dataclass(frozen=True, kw_only=True)
class Ucb1(Choosing):
    """Pull each arm once. Then the largest mean + R √(`constant` ln n / its pulls), after n pulls.

    R is the range of the rewards, or twice the noise of Gaussian ones, or else 1. With
    `forgetting`, all pulls and rewards so far are multiplied by 1 − that before each new one.
    """

    constant: float = checked(2.0, _checks.number, 0, 1e100)
    forgetting: float = checked(0.0, _checks.number, 0, 1)

    kind = "ucb1"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Actor:
        parts = UpperBound.parts(problem, self, self.forgetting)
        return Hoeffding(*parts, self.constant * problem.noise_shares**2)


@dataclass(frozen=True, kw_only=True)
class KlUcb(Choosing):
    """Pull each arm once. Then the largest q for which its pulls × KL(mean ‖ q) ≤ ln n.

    The divergence is between Bernoulli laws, for the rewards moved onto [0, 1]. For Gaussian
    rewards it is between Gaussian laws.
    """

    kind = "kl_ucb"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Actor:
        parts = UpperBound.parts(problem, self, 0.0)
        if problem.model.stated_noise():  # KL is (q − mean)² / 2σ², and R is 2σ
            return Hoeffding(*parts, 0.5 * problem.noise_shares**2)
        problem.rely_on_range()
        return Divergence(*parts)


class UpperBound(Indexed):
    belief: Averages
    span: Real  # of the rewards
    feedback: Feedback

    @staticmethod
    def parts(
        problem: Problem, agent: Choosing, forgetting: float
    ) -> tuple[Any, Any, bool, Real, Feedback]:
        belief = Averages.flat(problem, forgetting)
        span = problem.reward_scale.span
        feedback = Feedback(*np.array(problem.feedback, np.int32))
        return belief, problem.mask, agent.random_ties, span, feedback

    @abstractmethod
    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        """Each arm's upper bound, for rewards of range 1. `budget` is ln n / the arm's pulls."""

    def indices(self, knowledge: ArmTotals, place: Any, t: Index, key: Key) -> Float[Array, " A"]:
        pulls, total = knowledge
        fades = self.belief.retention is not None
        n = across(jnp.add, pulls, 0) if fades else jnp.float64(self.feedback.heard(t))
        index = self.bound(total / (pulls * self.span), jnp.log(n) / pulls)
        untried = _UNTRIED if place is None else _UNTRIED / (1 + place)
        return jnp.where(pulls > FORGOTTEN, index, untried)


class Hoeffding(UpperBound):
    constant: Float[Array, " #A"]

    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        return mean + jnp.sqrt(self.constant * budget)


class Divergence(UpperBound):
    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        return kl_index(jnp.clip(mean, 0, 1), budget)


def kl_index(mean: Float[Array, "*A"], budget: Float[Array, "*A"]) -> Float[Array, "*A"]:
    """The largest q with KL(`mean` ‖ q) ≤ `budget`, between Bernoulli laws.

    The divergence is convex in z = −log(1 − q), so Newton's method falls to it from an upper bound.
    """
    rest = 1 - mean
    level = budget + entr(mean) + entr(1 - mean)
    reach = jnp.sqrt(budget * jnp.minimum(2 * rest, 0.5))
    reach = jnp.minimum(reach, budget + jnp.sqrt(budget * (budget + 2 * mean)))
    z = jnp.minimum(level / rest, -jnp.log1p(-jnp.minimum(mean + reach, 1)))
    for _ in range(_NEWTON_STEPS):
        q = 1 - jnp.exp(-z)
        z -= (rest * z - mean * jnp.log(q) - level) * q / (q - mean)
    return jnp.where((rest > 0) & (budget > 0), 1 - jnp.exp(-z), mean)


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Agent):
    """Pull each arm once, in order. Then with probability `rate` any arm, and otherwise the best.

    Ties between the means go at random.
    """

    rate: float = checked(0.1, _checks.number, 0, 1)

    kind = "epsilon_greedy"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Actor:
        return Dithering(Averages.flat(problem), problem.mask, True, np.float64(self.rate))


class Dithering(Indexed):
    rate: Real

    pace = Indexed.pace  # offered again, since overriding `action_law` would void it

    def indices(self, knowledge: ArmTotals, place: Any, t: Index, key: Key) -> Float[Array, " A"]:
        return self._values(knowledge, place, coin(key, self.rate))

    def _values(self, knowledge: ArmTotals, place: Any, dithers: Flag) -> Float[Array, " A"]:
        pulls, total = knowledge
        turn = np.arange(1, len(pulls) + 1) + (0 if place is None else len(pulls) * place)
        return jnp.where(pulls > 0, jnp.where(dithers, 0, total / pulls), _UNTRIED / turn)

    def action_law(self, memory: Statistics, t: Index, drew: Flag) -> Float[Array, " A"]:
        best, anything = (
            law_of_best(self._allowed(self._values(*memory, x), 0), True) for x in (False, True)
        )
        return self.rate * anything + (1 - self.rate) * best


@dataclass(frozen=True, kw_only=True)
class Gittins(Choosing):
    """Pull the arm of the largest Gittins index, under `BetaThompson`'s prior and its coin flips.

    A table holds the indices for up to `depth` pulls of an arm. Past that, an index exceeds the
    mean as at the table's edge, but shrunk by 1 / pulls. The result has a bound on each error.
    """

    alpha: PerArm | None = checked(None, _checks.each, _checks.shape)
    beta: PerArm | None = checked(None, _checks.each, _checks.shape)
    depth: int = checked(500, _checks.integer, 1, 4000)

    kind = "gittins"
    needs = (_needs.arms, _needs.unit_rewards)

    def prepare(self, problem: Problem) -> Actor:
        _ = problem.discount  # an index needs one, even on a class with episodes
        belief = BetaArms.of(problem, self.alpha, self.beta)
        priors, which = np.unique(belief.prior.reshape(2, -1).T, axis=0, return_inverse=True)
        _limits.check_entries("the tables of indices", len(priors), self.depth + 1, self.depth + 1)
        each = (gittins_indices(a, b, problem.gamma, self.depth) for b, a in priors.tolist())
        tables, near, far = zip(*each, strict=True)
        problem.note(depth=self.depth, index_error=max(near), index_error_past_depth=max(far))
        which = which if len(priors) > 1 else which[:1]
        parts = np.stack(tables), which.astype(np.int32), priors.sum(axis=1)[which]
        return GittinsTable(belief, problem.mask, self.random_ties, *parts)


class GittinsTable(Indexed):
    tables: Float[Array, "K D D"]  # by prior, pulls and wins
    table_of: Int[Array, " #A"]  # each arm's table
    weight: Float[Array, " #A"]  # how many pulls its prior is worth

    def indices(self, knowledge: Flips, place: None, t: Index, key: Key) -> Float[Array, " A"]:
        """An index is a mean with some wins added: as many as for the nearest arm in the table."""
        losses, wins = knowledge.counts.reshape(2, -1)
        pulls = losses + wins
        near_pulls = jnp.minimum(pulls, self.tables.shape[1] - 1)
        share = wins.astype(float) / jnp.maximum(pulls, 1)
        near_wins = jnp.round(share * near_pulls).astype(jnp.int32)
        near_index = pick(self.tables, self.table_of, near_pulls, near_wins)
        added = near_index * (self.weight + near_pulls) - near_wins
        return (wins + added) / (self.weight + pulls)


@dataclass(frozen=True, kw_only=True)
class LinUcb(Choosing):
    """Pull the arm whose posterior mean plus `width` standard deviations of that is largest.

    The posterior is `LinearThompson`'s. The default width is 1 + √(ln(2 / δ) / 2) at δ = 0.05,
    from Li, Chu, Langford and Schapire (2010).
    """

    scale: float | None = checked(None, _checks.spread)
    noise: float | None = checked(None, _checks.spread)
    width: float = checked(1 + math.sqrt(math.log(2 / 0.05) / 2), _checks.number, 0, 1e6)

    kind = "lin_ucb"
    needs = (_needs.features,)

    def prepare(self, problem: Problem) -> Actor:
        belief = LinearWeights.of(problem, self.scale, self.noise)
        return LinearBound(belief, None, self.random_ties, np.float64(self.width))


class LinearBound(Indexed):
    belief: LinearWeights
    width: Real

    def indices(self, knowledge: Regression, place: Any, t: Index, key: Key) -> Float[Array, " A"]:
        means = self.belief.mean_rewards(knowledge, place)
        return means + self.width * self.belief.deviations(knowledge, place)
