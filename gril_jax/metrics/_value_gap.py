"""The mean value gap: E[X_t] = E[Σ_{k≥t} (Γ_k / Γ_t) (V*_k − Q*_k(a_k))].

The sum is kept in stretches from one checkpoint to the next, so a step adds to one number.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gril_jax._numerics._records import Array, Index, Real
from gril_jax._numerics._timelines import Formula, Series
from gril_jax._support._columns import Column, minor_column
from gril_jax._tallies import Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, Memory, largest_gap
from gril_jax.discounts._discount import GAP_MASS, Discount
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._plan import Plan


class ValueGap(BuiltIn):
    COLUMNS = (
        Column("value_gap", "mean value gap", slack="value_gap_bound"),
        minor_column("value_gap_bound"),
    )
    looks_ahead = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        if type(problem.truth_plan).most_lost is Plan.most_lost:
            _ = problem.form
        return self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        mass = problem.discount.remaining(problem.steps, problem.last + 1 - problem.steps)
        early = (
            f"the value gap stops at step {problem.last:,}, where {mass:.2g} of the discount's "
            "mass is left; see the metric value_gap_bound"
        )
        return [early] if mass > GAP_MASS else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return GapTally(problem.truth_plan, Stretches(problem.discount, problem.checkpoints))

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Join the stretches, and add to the bound what stopping at the last step can lose."""
        gaps, t, remaining = found["value_gap"], problem.checkpoints, problem.discount.remaining
        gaps[:] = np.column_stack([gaps[:, 1:], end["gap_open"]])
        for c in reversed(range(len(t) - 1)):
            gaps[:, c] += remaining(t[c], t[c + 1] - t[c]) * gaps[:, c + 1]
        if (lost := end.get("most_lost")) is None:
            lost = largest_gap(agent, problem, problem.last + 1)
        found["value_gap_bound"] += np.reshape(lost, (-1, 1)) * remaining(t, problem.last + 1 - t)


class Stretches(Formula[tuple[Array, Array]]):
    """For each step: whether it is a checkpoint, and Γ_t over Γ of the last checkpoint."""

    def __init__(self, discount: Discount, checkpoints: Array) -> None:
        self.discount, self.starts = discount, np.union1d([1], checkpoints)

    def evaluate(self, t: Array) -> tuple[Array, Array]:
        start = self.starts[np.searchsorted(self.starts, t, side="right") - 1]
        return t == start, self.discount.remaining(start, t - start)


class Sums(NamedTuple):
    closed: Real  # the stretch before the last checkpoint
    open: Real  # the one since
    world: World  # before the last step


class GapTally(Tally):
    plan: Plan
    stretches: Series[tuple[Array, Array]]

    def start(self, world: World) -> Sums:
        return Sums(jnp.float64(0), jnp.float64(0), world)

    def update(self, count: Sums, step: Step) -> Sums:
        starts, mass = self.stretches.at(step.t)
        gap = mass * self.plan.gap(step.truth, step.world, step.t, step.action)
        closed = jnp.where(starts, count.open, count.closed)
        return Sums(closed, jnp.where(starts, 0, count.open) + gap, step.world)

    def read(self, count: Sums, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        """Its `value_gap` is one stretch, until `ValueGap.finish` adds the later ones."""
        doubt = self.plan.error_bound(truth, count.world, t)
        found = {"value_gap": count.closed, "gap_open": count.open, "value_gap_bound": doubt}
        return found | {"most_lost": self.plan.most_lost(truth)}


class Ahead(NamedTuple):
    mass: Real  # Γ_t over Γ of the first step
    gap: Real


class Future(Tally):
    """The one sum from whichever step it starts at."""

    plan: Plan
    weights: Series[Array]

    def start(self, world: World) -> Ahead:
        return Ahead(jnp.float64(1), jnp.float64(0))

    def update(self, count: Ahead, step: Step) -> Ahead:
        gap = self.plan.gap(step.truth, step.world, step.t, step.action)
        return Ahead(count.mass * (1 - self.weights.at(step.t)), count.gap + count.mass * gap)

    def read(self, count: Ahead, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"gap": count.gap}
