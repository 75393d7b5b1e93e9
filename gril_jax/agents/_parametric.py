"""Algorithm 1 on a parametric family: draw θ from particles, and plan for it on the device."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Bool

from gril_jax._numerics._draws import one_of
from gril_jax._numerics._records import Array, Index, pick, static
from gril_jax._numerics._streams import Key
from gril_jax.agents._particles import Particles
from gril_jax.agents._planning import Planned, Planning
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import tie_key
from gril_jax.envs._contracts._family import Family
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._contracts._priors import Theta
from gril_jax.planning._tabular._sampled import Outlook, best_actions
from gril_jax.planning._units import Units


class Guess(NamedTuple):
    posterior: Particles
    rho: Theta  # that was drawn from it
    best: Bool[Array, "WS A"]  # the actions of ρ's optimal policy, for W steps from the draw
    state: Index


class ParametricActor(Planned):
    family: Family
    units: Units
    allowed: Bool[Array, "S A"]
    draws_ties: bool = static()

    @classmethod
    def of(cls, problem: Problem, family: Family, planning: Planning, draws_ties: bool) -> Self:
        problem.note(
            posterior="particles, an approximation",
            particles=family.particles,
            moves=family.moves,
            bound="none",
        )
        return cls(planning, family, Units.of(problem.form), problem.allowed, draws_ties)

    def start(self, percept: Percept, key: Key) -> Guess:
        posterior = Particles.start(self.family, key)
        best = jnp.tile(self.allowed, (self.planning.rows, 1))
        return Guess(posterior, self.family.law.at(posterior.points[0])[0], best, percept.state)

    def resample(self, memory: Guess, t: Index, key: Key) -> Guess:
        posterior, rho = memory.posterior.draw(self.family, key)
        probs, after, reward = self.family.mdp(rho)
        mean = jnp.sum(probs * self.units(reward), axis=-1)
        outlook = Outlook(probs, mean, jnp.where(self.allowed, 0, -jnp.inf))
        best = best_actions(after, self.planning.sweep.at(t), outlook, self.planning.rows)
        return Guess(posterior, rho, best.reshape(memory.best.shape), memory.state)

    def act(self, memory: Guess, t: Index, key: Key) -> tuple[Guess, Index]:
        best = pick(memory.best, self.planning.row(t) * len(self.allowed) + memory.state)
        return memory, one_of(best, tie_key(key, self.draws_ties))

    def observe(self, memory: Guess, t: Index, action: Index, percept: Percept) -> Guess:
        posterior = memory.posterior.observe(self.family, memory.state, action, percept)
        return memory._replace(posterior=posterior, state=percept.state)

    @property
    def scratch(self) -> int:
        return self.family.particles * int(self.family.reward.size)
