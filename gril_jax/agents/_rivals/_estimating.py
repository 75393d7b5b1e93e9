"""Agents that count outcomes, estimate an MDP from the counts, and plan in it.

They are samplers whose draw is that estimate, with a bonus or with noise. Their rewards are moved
onto [0, 1].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Flag, Index, Real, flat_index, pick
from gril_jax._base._checks import checked
from gril_jax._base._records import static
from gril_jax._fast._random import Key, normals
from gril_jax._fast._vectors import count
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._agent import Agent, Choosing
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._sampling._sampler import Belief, Evidence, Sample, Sampler, Use
from gril_jax.agents._sampling._schedules import Doubling, InEpochs, seen_state
from gril_jax.agents._sampling._uses import Replan
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._forms._model import Percept
from gril_jax.planning._tabular._sampled import DrawnMdp, Plausible, tie_ranks

_NEEDS = (_needs.seen_state, _needs.bounded_rewards, _needs.listed_mdp)


class SeenCounts(NamedTuple):
    outcomes: Int[Array, " SAB"]
    plans: Index  # how many have been made


class SeenOutcomes(Belief):
    """How often each state and action had each outcome. ρ is those counts."""

    next_state: Int[Array, "S A B"]
    reward: Float[Array, "S A B"]

    has_private_draws = False

    @staticmethod
    def tables(problem: Problem) -> tuple[Array, Array]:
        form: Any = problem.form
        return form.next_state[0, 0], np.asarray(problem.reward_scale(form.reward[0, 0]))

    def start(self, key: Key) -> SeenCounts:
        return SeenCounts(jnp.zeros(self.reward.size, jnp.int32), jnp.int32(0))

    def locate(self, percept: Percept) -> Index:
        return seen_state(percept, len(self.reward))

    def learn(self, knowledge: SeenCounts, evidence: Evidence) -> SeenCounts:
        outcome = evidence.place, evidence.action, evidence.percept.outcome
        counts = count(knowledge.outcomes, flat_index(self.reward.shape, *outcome), 1)
        return knowledge._replace(outcomes=counts)

    def before_draw(self, knowledge: SeenCounts, key: Key) -> SeenCounts:
        return knowledge._replace(plans=knowledge.plans + 1)

    def draw(self, knowledge: SeenCounts, key: Key) -> Any:
        return knowledge.outcomes.reshape(self.reward.shape).astype(float)

    def absorb(self, knowledge: SeenCounts, counts: Int[Array, "S A B"]) -> SeenCounts:
        return knowledge._replace(outcomes=knowledge.outcomes + counts.ravel())

    def pace(self) -> Pace:
        return Pace(absorbs=True, scratch=8 * int(self.reward.size))


def _planning(belief: SeenOutcomes, problem: Problem, epsilon: Any, **more: Any) -> Sampler:
    schedule = InEpochs.of(problem, epsilon, length=problem.episode_length or None)
    return Sampler(belief, schedule, Replan.of(problem, schedule, belief.next_state, **more))


@dataclass(frozen=True, kw_only=True)
class Ucbvi(Choosing):
    """At each episode's start, plan in the empirical MDP with a bonus, and follow that plan.

    With h steps left and n visits, Q = min(h, mean of r + V(s′), plus `constant` × h / √n), after
    Azar, Osband and Munos (2017). It is h where n is 0. By default `constant` is √(2 ln(2 + k)) in
    episode k, as in Osband's TabulaRL. Without episodes it plans as `Psrl` does, with `epsilon`,
    and h is Γ_t / γ_t.
    """

    constant: float | None = checked(None, _checks.number, 0, 1e6)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)

    kind = "ucbvi"
    needs = _NEEDS

    def prepare(self, problem: Problem) -> Sampler:
        constant = None if self.constant is None else np.float64(self.constant)
        belief = WithBonus(*SeenOutcomes.tables(problem), constant)
        return _planning(belief, problem, self.epsilon, random_ties=self.random_ties, ceiling=1.0)


class WithBonus(SeenOutcomes):
    constant: Real | None

    absorb = SeenOutcomes.absorb  # offered again, since overriding `draw` would void it

    def draw(self, knowledge: SeenCounts, key: Key) -> DrawnMdp:
        counts = super().draw(knowledge, key)
        visits = jnp.sum(counts, axis=-1)
        usual = jnp.sqrt(2 * jnp.log(2.0 + knowledge.plans))
        probs = counts / jnp.maximum(visits, 1)[..., None]
        bonus = (usual if self.constant is None else self.constant) / jnp.sqrt(visits)
        return DrawnMdp(probs, jnp.sum(probs * self.reward, -1), jnp.where(visits > 0, bonus, 1))


@dataclass(frozen=True, kw_only=True)
class Rlsvi(Agent):
    """At each episode's start, fit Q to the steps so far with noise added, and follow that.

    This is the tabular case of Osband, Van Roy, Russo and Wen (2019). With n visits, the prior's
    included, and h steps left, the noise on Q has the deviation 1 / √n + h / n, which is rlberry's.
    The rest is not: here one draw for each state and action serves the whole plan, and no value is
    capped. The manual lists every difference. Without episodes it plans as `Psrl` does, with
    `epsilon`.

    Args:
        mean: of the Gaussian prior on each Q,
        scale: and its standard deviation. The prior is worth (`noise` / `scale`)² visits.
        noise: the deviation of a target r + V(s′). If it is given, Q's is `noise` / √n. Otherwise
            it counts as 1 in the prior's worth.
    """

    mean: float = checked(0.0, _checks.location)
    scale: float = checked(1.0, _checks.spread)
    noise: float | None = checked(None, _checks.spread)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)

    kind = "rlsvi"
    needs = _NEEDS

    def prepare(self, problem: Problem) -> Sampler:
        noise = self.noise or 1.0
        settings = np.array([self.mean, (noise / self.scale) ** 2, noise, self.noise is None])
        return _planning(WithNoise(*SeenOutcomes.tables(problem), *settings), problem, self.epsilon)


class WithNoise(SeenOutcomes):
    mean: Real
    weight: Real  # how many visits the prior is worth
    noise: Real
    per_step: Real  # the part of the deviation that is this times h / n

    absorb = SeenOutcomes.absorb  # offered again, since overriding `draw` would void it

    def draw(self, knowledge: SeenCounts, key: Key) -> DrawnMdp:
        """The empirical MDP, shrunk toward the prior, with Gaussian noise on each Q."""
        counts = super().draw(knowledge, key)
        n = jnp.sum(counts, axis=-1) + self.weight
        z = normals(key, *counts.shape[:2])
        reward = (jnp.sum(counts * self.reward, axis=-1) + self.weight * self.mean) / n
        noisy = reward + self.noise * z / jnp.sqrt(n)
        return DrawnMdp(counts / n[..., None], noisy, self.per_step * z / n)


@dataclass(frozen=True, kw_only=True)
class Ucrl2(Choosing):
    """Follow the best policy of the best plausible MDP, until some visit count has doubled.

    After n visits by step t, a mean reward is plausible within √(7 ln(2SAt / `delta`) / 2n) of its
    estimate, and a row of transitions within √(14 S ln(2At / `delta`) / n) in the 1-norm, as in
    Jaksch, Ortner and Auer (2010). The best policy has the highest average reward, or on a class
    with episodes the highest sum of one.
    """

    delta: float = checked(0.05, _checks.number, 0, 1, ends="()")

    kind = "ucrl2"
    needs = _NEEDS

    def prepare(self, problem: Problem) -> Sampler:
        states, actions = problem.allowed.shape
        length = problem.episode_length
        _limits.check_entries("a few hundred runs' transitions", 256, states, actions, states)
        _limits.check_entries("a few hundred runs' policies", 256, length, states)
        use = BestPlausible(np.float64(self.delta), problem.allowed, length, self.random_ties)
        return Ucrl2Actor(SeenOutcomes(*SeenOutcomes.tables(problem)), Doubling.of(problem), use)


class BestPlausible(Use):
    delta: Real
    allowed: Bool[Array, "S A"]
    episode_length: int = static()
    random_ties: bool = static()

    def start(self) -> Integer[Array, " WS"]:
        states, actions = self.allowed.shape
        return jnp.zeros((self.episode_length or 1) * states, np.min_scalar_type(actions))

    def adopt(self, memory: Sample, rho: Float[Array, "S A B"], t: Index, key: Key) -> Array:
        states, actions = self.allowed.shape
        belief = memory.belief
        steps = jnp.sum(rho) + 1  # t, unless feedback is late
        n = jnp.maximum(jnp.sum(rho, axis=-1), 1)
        level = jnp.log(2 * actions / self.delta * steps)
        places = (
            states * np.arange(states * actions).reshape(n.shape)[..., None] + belief.next_state
        )
        moves = jax.ops.segment_sum(rho.ravel(), places.ravel(), n.size * states)
        bonus = jnp.sqrt(7 * (level + np.log(states)) / (2 * n))
        plausible = Plausible(
            probs=moves.reshape(states, actions, states) / n[..., None],
            radius=jnp.sqrt(14 * states * level / n),
            reward=jnp.where(self.allowed, jnp.sum(rho * belief.reward, -1) / n + bonus, -jnp.inf),
        )
        ranks = tie_ranks(key if self.random_ties else None, states, actions)
        if self.episode_length:
            policy = plausible.episode_policy(self.episode_length, ranks)
        else:
            policy = plausible.gain_policy(1 / jnp.sqrt(steps), ranks)
        return policy.ravel().astype(memory.policy.dtype)

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        row = (t - 1) % (self.episode_length or 1)
        return pick(memory.policy, row * len(self.allowed) + memory.place).astype(jnp.int32)


class Ucrl2Actor(Sampler):
    """Keeps its plan until it is about to take a state and action whose count has doubled."""

    schedule: Doubling

    def due(self, memory: Sample, t: Index) -> Flag:
        pair = memory.place * self.schedule.actions + self.use.action(memory, t, None)
        return pick(memory.clock.taken, pair) >= pick(memory.clock.limit, pair)

    def rebranch(self, memory: Sample, t: Index, key: Key) -> Sample:
        """A future keeps the present plan's choices among ties."""
        return memory

    def pace(self) -> Pace:
        return Pace(scratch=4 * self.schedule.states**2 * self.schedule.actions)
