"""On a parametric family: the particles' effective sample size, and their acceptance rate."""

from typing import Any

import jax.numpy as jnp

from gril_jax._numerics._records import Index, Real
from gril_jax._support._columns import minor_column
from gril_jax._tallies import Tally
from gril_jax.agents._particles import ParticleBelief
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn


class ParticleHealth(BuiltIn):
    COLUMNS = (
        minor_column("effective_particles", "least effective sample size", printed=True),
        minor_column("acceptance_rate", is_share=True, printed=True),
    )
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        has_particles = isinstance(getattr(actor, "belief", None), ParticleBelief)
        return _Health() if has_particles else None


class _Health(Tally):
    """Carries the least effective sample size of any draw."""

    def start(self, world: World) -> Real:
        return jnp.float64(jnp.inf)

    def resampled(self, least: Real, t: Index, memory: Memory) -> Real:
        return jnp.minimum(least, memory.posterior.effective)

    def read(self, least: Real, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"effective_particles": least, "acceptance_rate": memory.posterior.accepted}
