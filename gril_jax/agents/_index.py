"""Agents that take the action of the largest index, which they work out from a conjugate belief."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Bool, Float

from gril_jax._core import _checks
from gril_jax._core._draws import one_of
from gril_jax._core._records import NEVER, Array, Index, Real, pick, static
from gril_jax._core._settings import checked
from gril_jax._core._streams import Key, uniform
from gril_jax._core._vectors import across, computed_once, largest
from gril_jax.agents import _needs
from gril_jax.agents._conjugate import (
    BetaArms,
    Flips,
    GaussianArms,
    LinearWeights,
    Pulls,
    Regression,
)
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, Choosing, Pace, tie_key
from gril_jax.agents._sampler import Belief, Knowledge, Place
from gril_jax.envs._model import Percept
from gril_jax.planning._plan import EPS
from gril_jax.planning._solvers import gittins_indices

_NEWTON_STEPS = 6
_UNTRIED = 1e300  # the index of an arm that has not been pulled


def best_action(values: Float[Array, " A"], key: Key) -> Index:
    """The first that is the largest, to rounding. With a `key`, any of those."""
    values = computed_once(values)
    top = computed_once(across(jnp.maximum, values, 0))
    tied = computed_once(values >= top - 4 * EPS * jnp.abs(top))
    return largest(tied.astype(values.dtype)) if key is None else one_of(tied, key)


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
        values = self.indices(knowledge, memory.place, t, key)
        if self.allowed is not None:
            state = memory.place if len(self.allowed) > 1 else 0
            values = jnp.where(pick(self.allowed, state), values, -jnp.inf)
        action = best_action(values, tie_key(key, self.random_ties))
        return Statistics(knowledge, memory.place), action

    def observe(self, memory: Statistics, t: Index, action: Index, percept: Percept) -> Statistics:
        place, evidence = self.belief.track(memory.place, t, action, percept)
        return Statistics(self.belief.learn(memory.posterior, evidence), place)

    def rebranch(self, memory: Statistics, t: Index, key: Key) -> Statistics:
        return super().rebranch(memory, t, key) if self.belief.has_private_draws else memory

    def pace(self) -> Pace:
        return self.belief.pace()._replace(lengths=(NEVER,), absorbs=False)


class PosteriorMeans(Indexed):
    """`Greedy` on a random family."""

    belief: Any

    def indices(self, knowledge: Any, place: Place, t: Index, key: Key) -> Float[Array, " A"]:
        return self.belief.mean_rewards(knowledge, place)


@dataclass(frozen=True, kw_only=True)
class Ucb1(Choosing):
    """Pull each arm once. Then the largest mean + R √(`constant` ln n / its pulls), after n pulls.

    R is the range of the rewards, or twice the noise of Gaussian ones, or else 1.
    """

    constant: float = checked(2.0, _checks.number, 0, 1e100)

    kind = "ucb1"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Actor:
        parts = GaussianArms.flat(problem), problem.mask, self.random_ties
        return Hoeffding(*parts, problem.reward_scale.span, np.float64(self.constant))


@dataclass(frozen=True, kw_only=True)
class KlUcb(Choosing):
    """Pull each arm once. Then the largest q for which its pulls × KL(mean ‖ q) ≤ ln n.

    The divergence is between Bernoulli laws, for the rewards moved onto [0, 1]. For Gaussian
    rewards it is between Gaussian laws.
    """

    kind = "kl_ucb"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Actor:
        parts = GaussianArms.flat(problem), problem.mask, self.random_ties
        if problem.model.stated_noise():  # KL is (q − mean)² / 2σ², and R is 2σ
            return Hoeffding(*parts, problem.reward_scale.span, np.float64(0.5))
        problem.rely_on_range()
        return Divergence(*parts, problem.reward_scale.span)


class UpperBound(Indexed):
    span: Real  # of the rewards

    @abstractmethod
    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        """For rewards of range 1, where the `budget` is ln n over the arm's pulls."""

    def indices(self, knowledge: Pulls, place: None, t: Index, key: Key) -> Float[Array, " A"]:
        pulls, total = knowledge
        index = self.bound(total / (pulls * self.span), jnp.log(jnp.float64(t - 1)) / pulls)
        return jnp.where(pulls > 0, index, _UNTRIED)


class Hoeffding(UpperBound):
    constant: Real

    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        return mean + jnp.sqrt(self.constant * budget)


class Divergence(UpperBound):
    def bound(self, mean: Float[Array, " A"], budget: Float[Array, " A"]) -> Float[Array, " A"]:
        return kl_index(jnp.clip(mean, 0, 1), budget)


def kl_index(mean: Float[Array, "*A"], budget: Float[Array, "*A"]) -> Float[Array, "*A"]:
    """The largest q with KL(`mean` ‖ q) ≤ `budget`, between Bernoulli laws.

    The divergence is convex in z = −log(1 − q), so Newton's method falls to it from an upper bound.
    """
    rest, level = 1 - mean, budget + entr(mean) + entr(1 - mean)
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
        return Dithering(GaussianArms.flat(problem), problem.mask, True, np.float64(self.rate))


class Dithering(Indexed):
    rate: Real

    def indices(self, knowledge: Pulls, place: None, t: Index, key: Key) -> Float[Array, " A"]:
        pulls, total = knowledge
        means = jnp.where(computed_once(uniform(key) < self.rate), 0, total / pulls)
        return jnp.where(pulls > 0, means, _UNTRIED / np.arange(1, len(pulls) + 1))


@dataclass(frozen=True, kw_only=True)
class Gittins(Choosing):
    """Pull the arm of the largest Gittins index, under `BetaThompson`'s prior and its coin flips.

    A table holds the indices for up to `depth` pulls of an arm. Past that, an index exceeds the
    mean as at the table's edge, but shrunk by 1 / pulls. The result has a bound on each error.
    """

    alpha: float | None = checked(None, _checks.shape)
    beta: float | None = checked(None, _checks.shape)
    depth: int = checked(500, _checks.integer, 1, 4000)

    kind = "gittins"
    needs = (_needs.arms, _needs.unit_rewards)

    def prepare(self, problem: Problem) -> Actor:
        belief, _ = BetaArms.of(problem, self.alpha, self.beta), problem.discount
        beta, alpha = belief.prior[[0, -1]].tolist()
        table, *errors = gittins_indices(alpha, beta, problem.gamma, self.depth)
        problem.note(depth=self.depth, index_error=errors[0], index_error_past_depth=errors[1])
        weight = np.float64(alpha + beta)
        return GittinsTable(belief, problem.mask, self.random_ties, table, weight)


class GittinsTable(Indexed):
    table: Float[Array, "D D"]  # by pulls and wins
    weight: Real  # how many pulls the prior is worth

    def indices(self, knowledge: Flips, place: None, t: Index, key: Key) -> Float[Array, " A"]:
        """An index is a mean with some wins added: as many as for the nearest arm in the table."""
        losses, wins = knowledge.counts.reshape(2, -1)
        pulls = losses + wins
        near_pulls = jnp.minimum(pulls, len(self.table) - 1)
        share = wins.astype(float) / jnp.maximum(pulls, 1)
        near_wins = jnp.round(share * near_pulls).astype(jnp.int32)
        added = pick(self.table, near_pulls, near_wins) * (self.weight + near_pulls) - near_wins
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
