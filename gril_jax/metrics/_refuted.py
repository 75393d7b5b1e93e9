"""Whether a run has refuted every member of the agent's class."""

from typing import Any

import jax
import jax.numpy as jnp

from gril_jax._numerics._records import Index
from gril_jax._support._columns import Column
from gril_jax._tallies import Absorbing, Tally
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.agents._sampler import Sample
from gril_jax.metrics._protocol import BuiltIn


class Refuted(BuiltIn):
    COLUMNS = (Column("refuted", "share that refuted the class", is_share=True, compared=False),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Refuted()


class _Refuted(Absorbing):
    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        memory = memory.posterior if isinstance(memory, Sample) else memory
        parts = jax.tree.leaves(memory, is_leaf=lambda part: isinstance(part, Posterior))
        found = [part.refuted for part in parts if isinstance(part, Posterior)]
        return {"refuted": jnp.all(jnp.array(found)).astype(float)} if found else {}
