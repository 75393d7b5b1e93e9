"""Agents that learn Q values, and no model: Q-learning, and its Bayesian form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Bool, Float

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._base._checks import checked
from gril_jax._base._records import static
from gril_jax._fast._gamma import gammas
from gril_jax._fast._random import Key, coin, normals, split
from gril_jax._fast._ties import best_action, best_of_others, law_of_best
from gril_jax._fast._vectors import across, added_at
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent, Choosing, Need, tie_key
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._schedules import seen_state
from gril_jax.envs._forms._model import Percept


class QMemory(NamedTuple):
    state: Index
    q: Any  # a flat array over states and actions, or a tuple of them


class Bootstrapping(Actor):
    """Learns toward r + γ × a value of the next state, or r alone at an episode's end."""

    gamma: Real
    episode_length: int = static()
    allowed: Bool[Array, "S A"]

    @staticmethod
    def parts(problem: Problem) -> tuple[Real, int, Array]:
        return np.float64(problem.gamma), problem.episode_length, problem.allowed

    def place_in(self, memory: QMemory) -> Index:
        return memory.state

    def with_place(self, memory: QMemory, place: Index) -> QMemory:
        return memory._replace(state=place)

    def rebranch(self, memory: QMemory, t: Index, key: Key) -> QMemory:
        return memory

    def _weight(self, t: Index) -> Real:
        """The weight of the next state's value in the target of step `t`."""
        if not self.episode_length:
            return self.gamma
        return jnp.where(t % self.episode_length == 0, 0, self.gamma)

    def _states(self, percept: Percept) -> tuple[Index, Index]:
        """Where a step arrived, and where the next one is taken."""
        states = len(self.allowed)
        return 0 if states == 1 else percept.observation, seen_state(percept, states)

    def _pairs(self, state: Index) -> Array:
        actions = self.allowed.shape[1]
        return state * actions + np.arange(actions, dtype=np.int32)


@dataclass(frozen=True, kw_only=True)
class QLearning(Agent):
    """Q starts at `initial`, and moves by `step_size` toward r + γ max Q(s′).

    At an episode's end it moves toward r. With probability `rate` the action is uniformly random,
    and otherwise the best, ties at random. It needs a geometric discount, or episodes.
    """

    rate: float = checked(0.1, _checks.number, 0, 1)
    step_size: float = checked(0.1, _checks.number, 0, 1, ends="(]")
    initial: float = checked(0.0, _checks.number, -_limits.REWARD, _limits.REWARD)

    kind = "q_learning"
    needs = (_needs.seen_state,)

    def prepare(self, problem: Problem) -> Actor:
        settings = np.array([self.rate, self.step_size, self.initial])
        return QActor(*Bootstrapping.parts(problem), *settings)


class QActor(Bootstrapping):
    rate: Real
    step_size: Real
    initial: Real

    def start(self, percept: Percept, key: Key) -> QMemory:
        q = jnp.where(self.allowed.ravel(), self.initial, -jnp.inf)
        return QMemory(self._states(percept)[1], q)

    def act(self, memory: QMemory, t: Index, key: Key) -> tuple[QMemory, Index]:
        q = pick(memory.q, self._pairs(memory.state))
        dithers = coin(key, self.rate) & (q > -jnp.inf)
        return memory, best_action(jnp.where(dithers, 0, q), tie_key(key, True))

    def action_law(self, memory: QMemory, t: Index, drew: Flag) -> Float[Array, " A"]:
        q = pick(memory.q, self._pairs(memory.state))
        anything = law_of_best(jnp.where(q > -jnp.inf, 0, q), True)
        return self.rate * anything + (1 - self.rate) * law_of_best(q, True)

    def observe(self, memory: QMemory, t: Index, action: Index, percept: Percept) -> QMemory:
        pair = memory.state * self.allowed.shape[1] + action
        arrived, state = self._states(percept)
        later = across(jnp.maximum, pick(memory.q, self._pairs(arrived)), 0)[0]
        error = percept.reward + self._weight(t) * later - pick(memory.q, pair)
        return QMemory(state, added_at(memory.q, pair, self.step_size * error))


@dataclass(frozen=True, kw_only=True)
class BayesianQ(Choosing):
    """Keep a Normal-Gamma law on each state and action's return.

    A step counts as one sample of r + γ × the return of the next state's best action, by its first
    two moments, after Dearden, Friedman and Russell (1998). It needs a geometric discount, or
    episodes. That paper tunes its priors for each problem, so the defaults are ours.

    Args:
        selection: "sampling" takes the largest of drawn Q values; "vpi" the largest mean plus the
            value of perfect information about it.
        mean: of the prior; by default the middle of the possible returns.
        count: how many samples that mean is worth.
        shape: of the Gamma prior on the precision, above 1.
        rate: of that; by default such that a return's deviation is the range of one reward. A
            wider one, such as the range of returns, takes far longer to learn.
    """

    selection: str = checked("sampling", _checks.choice, ("sampling", "vpi"))
    mean: float | None = checked(None, _checks.location)
    count: float = checked(1.0, _checks.shape)
    shape: float = checked(2.0, _checks.number, 1, 1e9, ends="(]")
    rate: float | None = checked(None, _checks.spread)

    kind = "bayesian_q"

    @property
    def needs(self) -> tuple[Need, ...]:
        return (_needs.seen_state, *[_needs.typical_reward] * (self.mean is None))

    def prepare(self, problem: Problem) -> Actor:
        gamma = problem.gamma
        length = problem.episode_length or np.inf
        horizon = length if gamma == 1 else (1 - gamma**length) / (1 - gamma)
        span = problem.reward_scale.span
        stated = problem.environments.stated.mean
        middle = sum(problem.reward_range) / 2 if stated is None else float(np.mean(stated))
        mean = horizon * middle if self.mean is None else self.mean
        rate = self.rate or float((self.shape - 1) * span**2)
        problem.note(mean=mean, rate=rate)
        prior = NormalGamma(*np.array([mean, self.count, self.shape, rate]))
        samples = self.selection == "sampling"
        return BayesianQActor(*Bootstrapping.parts(problem), prior, samples, self.random_ties)


class NormalGamma(NamedTuple):
    """A return is N(Q, 1/τ). τ is Gamma(`shape`, `rate`), and Q is N(`mean`, 1/`number` τ)."""

    mean: Array
    number: Array
    shape: Array
    rate: Array

    @property
    def variance(self) -> Array:
        """The variance of one return."""
        return (self.number + 1) / self.number * self.rate / (self.shape - 1)

    @property
    def scale(self) -> Array:
        """Q is `mean` plus this times Student's t, with 2 `shape` degrees of freedom."""
        return jnp.sqrt(self.rate / (self.shape * self.number))

    def change(self, mean: Real, variance: Real) -> "NormalGamma":
        """What one sample with these moments adds to each of the four parameters."""
        surprise = mean - self.mean
        more = self.number + 1
        rate = (variance + self.number * surprise**2 / more) / 2
        return NormalGamma(surprise / more, jnp.ones(()), jnp.full((), 0.5), rate)

    def draw(self, key: Key) -> Float[Array, " A"]:
        stretch = jnp.sqrt(self.shape / gammas(split(key, 0), self.shape))
        return self.mean + self.scale * stretch * normals(split(key, 1), len(self.mean))

    def excess(self, distance: Array) -> Array:
        """E max(Q − `mean` − `distance`, 0). Past 10⁴ degrees of freedom it takes 10⁴."""
        z = distance / self.scale
        nu = jnp.minimum(2 * self.shape, 1e4)
        tail = betainc(nu / 2, 0.5, nu / (nu + z**2)) / 2
        return self.scale * ((nu + z**2) / (nu - 1) * jax.scipy.stats.t.pdf(z, nu) - z * tail)


class BayesianQActor(Bootstrapping):
    prior: NormalGamma
    samples: bool = static()
    random_ties: bool = static()

    def start(self, percept: Percept, key: Key) -> QMemory:
        q = NormalGamma(*(jnp.full(self.allowed.size, x) for x in self.prior))
        return QMemory(self._states(percept)[1], q)

    def act(self, memory: QMemory, t: Index, key: Key) -> tuple[QMemory, Index]:
        q, means = self._row(memory.q, memory.state)
        if self.samples:
            index = q.draw(key)
        else:  # knowing one Q pays if it would cross the best mean of the other actions
            rivals = best_of_others(means)
            index = q.mean + jnp.where(rivals > -jnp.inf, q.excess(jnp.abs(rivals - q.mean)), 0)
        index = jnp.where(means > -jnp.inf, index, -jnp.inf)
        return memory, best_action(index, tie_key(key, self.random_ties))

    def observe(self, memory: QMemory, t: Index, action: Index, percept: Percept) -> QMemory:
        pair = memory.state * self.allowed.shape[1] + action
        arrived, state = self._states(percept)
        later, means = self._row(memory.q, arrived)
        weight = self._weight(t)
        leads = means == jnp.max(means)  # of several, none is favoured
        variance = jnp.mean(later.variance, where=leads)
        sample = percept.reward + weight * jnp.max(means), weight**2 * variance
        change = NormalGamma(*(pick(x, pair) for x in memory.q)).change(*sample)
        q = added_at(memory.q, pair, change)
        return QMemory(state, q)

    def _row(self, q: NormalGamma, state: Index) -> tuple[NormalGamma, Float[Array, " A"]]:
        """A state's laws, and their means with −∞ for the actions that do not exist."""
        row = NormalGamma(*(pick(x, self._pairs(state)) for x in q))
        return row, jnp.where(pick(self.allowed, state), row.mean, -jnp.inf)
