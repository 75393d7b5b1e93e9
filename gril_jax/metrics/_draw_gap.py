"""On POMDPs: the gap between the planner's bounds on the drawn member's value, at each draw."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gril_jax._numerics._records import Index, Real
from gril_jax._support._columns import minor_column
from gril_jax._tallies import Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.agents._thompson import followed_plan
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._beliefs._planner import BeliefPlanner
from gril_jax.planning._plan import Plan


class DrawGap(BuiltIn):
    COLUMNS = (minor_column("draw_gap"), minor_column("largest_draw_gap"))
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        if isinstance(plan := followed_plan(actor), BeliefPlanner):
            return _DrawGaps(plan)
        return None


class Gaps(NamedTuple):
    draws: Real
    total: Real
    largest: Real


class _DrawGaps(Tally):
    plan: Plan

    def start(self, world: World) -> Gaps:
        return Gaps(*jnp.zeros(3))

    def resampled(self, count: Gaps, t: Index, memory: Memory) -> Gaps:
        gap = self.plan.value_slack(memory.policy, memory.belief.filter(memory.place), t)
        return Gaps(count.draws + 1, count.total + gap, jnp.maximum(count.largest, gap))

    def read(self, count: Gaps, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"draw_gap": count.total / count.draws, "largest_draw_gap": count.largest}
