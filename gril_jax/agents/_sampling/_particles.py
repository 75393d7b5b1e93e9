"""A posterior over the θ of a parametric family, as particles: sequential Monte Carlo.

The counts of outcomes are sufficient, so no cost grows with the steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._fast._elementary import exponential, log_of_costly
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._random import Key, below, cumulative, split, uniform, uniforms
from gril_jax._fast._vectors import count, from_top
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._sampling._sampler import Belief, Evidence
from gril_jax.envs._forms._priors import Family, Theta
from gril_jax.planning._plan import RewardUnits
from gril_jax.planning._tabular._sampled import DrawnMdp

_IMPOSSIBLE = -1e4  # the log-probability of what θ rules out, far below any that float64 holds
_SHARES = 2.0 ** -np.arange(0, 32, 2)  # of the evidence still to come, that a stage may take
_MOST_STAGES = 64


class Swarm(NamedTuple):
    """N equally weighted particles. At heat h, the log-density of each is `old` + h × `new`."""

    points: Float[Array, "N D"]
    old: Float[Array, " N"]  # of the prior, and the outcomes before the last draw
    new: Float[Array, " N"]  # of the outcomes since


class Particles(NamedTuple):
    points: Float[Array, "N D"]
    weighed: Int[Array, " SAB"]  # the counts of outcomes whose posterior the points follow
    counts: Int[Array, " SAB"]  # of all outcomes so far
    effective: Real  # the effective sample size at the last draw
    accepted: Real  # the share of its proposals that moved a particle


class ParticleBelief(Belief):
    """ρ is the θ of one particle."""

    family: Family
    units: RewardUnits

    @classmethod
    def of(cls, problem: Problem, family: Family) -> Self:
        problem.note(
            posterior="particles, an approximation",
            particles=family.particles,
            moves=family.moves,
            bound="none",
        )
        return cls(family, RewardUnits.of(problem.form))

    def start(self, key: Key) -> Particles:
        family = self.family
        points = jax.vmap(family.law.sample)(jax.random.split(key, family.particles))
        none = jnp.zeros(family.reward.size, jnp.int32)
        farthest = 1e300
        points = jnp.nan_to_num(points, posinf=farthest, neginf=-farthest)
        return Particles(points, none, none, jnp.float64(family.particles), jnp.float64(0))

    def learn(self, knowledge: Particles, evidence: Evidence) -> Particles:
        """An outcome that no θ allows changes nothing."""
        place, known = self.family.outcome(evidence.place, evidence.action, evidence.percept)
        return knowledge._replace(counts=count(knowledge.counts, place, jnp.int32(known)))

    def before_draw(self, knowledge: Particles, key: Key) -> Particles:
        """Take in the new outcomes, in stages that each keep half of the effective particles."""
        family = self.family
        points, weighed, counts, *_ = knowledge
        fresh = counts - weighed

        def swarm_at(points: Float[Array, "N D"]) -> Swarm:
            return Swarm(points, *log_densities(family, points, weighed, fresh))

        def stage(now: _Stage) -> _Stage:
            swarm = now.swarm
            own = split(key, now.number)
            share, effective = _share(swarm.new, now.left, now.number + 1 == _MOST_STAGES)
            swarm = resampled(swarm, share * swarm.new, split(own, 0))
            left = now.left - share
            swarm, accepted = moved(swarm, swarm_at, 1 - left, family.moves, split(own, 1))
            least = jnp.minimum(now.effective, effective)
            return _Stage(swarm, left, now.number + 1, least, accepted)

        first = _Stage(swarm_at(points), jnp.float64(1), jnp.int32(0), *jnp.full(2, jnp.inf))
        last = lax.while_loop(lambda now: now.left > 0, stage, first)
        effective = jnp.minimum(last.effective, _distinct(last.swarm.points))
        return Particles(last.swarm.points, counts, counts, effective, last.accepted)

    def draw(self, knowledge: Particles, key: Key) -> Theta:
        points = knowledge.points
        return self.family.law.at(pick(points, below(key, len(points))))[0]

    def drawn_mdp(self, rho: Theta) -> DrawnMdp:
        probs, _, reward = self.family.mdp(rho)
        return DrawnMdp(probs, jnp.sum(probs * self.units(reward), axis=-1))

    def mean_rewards(self, knowledge: Particles, place: Index) -> Float[Array, " A"]:
        def of(point: Array) -> Array:
            return self.drawn_mdp(self.family.law.at(point)[0]).reward[place]

        return jnp.mean(jax.vmap(of)(knowledge.points), axis=0)

    def blank_draw(self) -> Theta:
        return self.family.law.at(jnp.zeros(self.family.dimension))[0]

    def pace(self) -> Pace:
        return Pace(scratch=self.family.particles * int(self.family.reward.size))


class _Stage(NamedTuple):
    swarm: Swarm
    left: Real  # the share of the new evidence that is still to be taken in
    number: Index
    effective: Real
    accepted: Real


def log_densities(
    family: Family, points: Float[Array, "N D"], before: Array, since: Array
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """log prior + `before` · log probs, and `since` · log probs."""
    theta, prior = jax.vmap(family.law.at)(points)
    probs = jax.vmap(lambda theta: family.mdp(theta).probs.ravel(), out_axes=1)(theta)
    logs = computed_once(jnp.maximum(log_of_costly(probs), _IMPOSSIBLE))
    old, new = jnp.stack([before, since]).astype(float) @ logs
    return prior + old, new


def resampled(swarm: Swarm, log_weights: Float[Array, " N"], key: Key) -> Swarm:
    """Systematically: each particle gets its expected number of copies, rounded up or down."""
    size = len(log_weights)
    ends = jnp.ceil(size * cumulative(exponential(from_top(log_weights))) - uniform(key))
    parents = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends.astype(jnp.int32)].add(1, mode="drop"))
    return Swarm(*(pick(x, parents) for x in swarm))


def moved(
    swarm: Swarm, swarm_at: Callable[[Array], Swarm], heat: Real, moves: int, key: Key
) -> tuple[Swarm, Real]:
    """Metropolis steps, and the share that moved a particle.

    A step is a multiple of the difference between two particles, after ter Braak's differential
    evolution, so it has the posterior's size and shape with no tuning. Where the prior's density is
    unknown no particle can enter, so none may leave.
    """
    anchors = swarm.points
    size, dimension = swarm.points.shape

    def move(swarm: Swarm, number: Index) -> tuple[Swarm, Real]:
        first, second, length, coin = computed_once(uniforms(split(key, number), 4, size))
        start, end = (
            pick(anchors, jnp.ceil(size * x).astype(jnp.int32) - 1) for x in (first, second)
        )
        step = 2.5 / math.sqrt(2 * dimension) * (0.1 + 1.4 * length)[:, None] * (end - start)
        tried = swarm_at(computed_once(swarm.points + step))
        gain = tried.old - swarm.old + heat * (tried.new - swarm.new)
        taken = computed_once(
            (jnp.log(coin) < gain) & jnp.any(step != 0, axis=1) & (swarm.old > -jnp.inf)
        )
        points = jnp.where(taken[:, None], tried.points, swarm.points)
        logs = (jnp.where(taken, x, y) for x, y in zip(tried[1:], swarm[1:], strict=True))
        return Swarm(points, *logs), jnp.mean(taken, dtype=float)

    swarm, shares = lax.scan(move, swarm, jnp.arange(moves))
    return swarm, jnp.mean(shares)


def _share(logs: Float[Array, " N"], left: Real, is_last: Flag) -> tuple[Real, Real]:
    """The most of what is `left` that keeps half of the effective particles, and their number."""
    tempered = (left * _SHARES[:, None] * from_top(logs)[None]).astype(jnp.float32)
    weights = jnp.exp(jnp.maximum(tempered, -40))  # so that no square underflows, which is slow
    sizes = jnp.sum(weights, axis=1) ** 2 / jnp.sum(weights**2, axis=1)
    too_few = jnp.sum(sizes[:-1] < len(logs) / 2)
    choice = jnp.where(is_last, 0, too_few)
    return left * pick(_SHARES, choice), pick(sizes, choice).astype(float)


def _distinct(points: Float[Array, "N D"]) -> Real:
    """The effective sample size, where copies of one point count as one heavier particle."""
    marks = jnp.sort(jnp.sum(points, axis=1))
    place = np.arange(len(marks))
    first_copy = lax.cummax(jnp.where(marks != jnp.roll(marks, 1), place, 0))
    return len(marks) ** 2 / jnp.sum(2.0 * (place - first_copy) + 1)
