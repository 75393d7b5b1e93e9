"""The mean value gap: E[X_t] = E[Σ_{k≥t} (Γ_k / Γ_t) (V*_k − Q*_k(a_k))].

A run sums only from one checkpoint to the next, so a step adds to one number. The host joins those
partial sums afterwards.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gril_jax._core._columns import Column, minor_column
from gril_jax._core._records import Array, Index, Real
from gril_jax._core._settings import unchanged
from gril_jax._core._timelines import Formula, Series
from gril_jax._tallies import Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, Memory, largest_gap
from gril_jax.discounts._discount import GAP_MASS, Discount
from gril_jax.envs._model import World
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._plan import Plan


class ValueGap(BuiltIn):
    COLUMNS = (
        Column("value_gap", "mean value gap", slack="value_gap_bound"),
        minor_column("value_gap_bound"),
    )
    looks_ahead = True

    def notices(self, problem: Problem) -> list[str]:
        mass = problem.discount.remaining(problem.steps, problem.last + 1 - problem.steps)
        early = (
            f"the value gap stops at step {problem.last:,}, where {mass:.2g} of the discount's "
            "mass is left; see the metric value_gap_bound"
        )
        return [early] if mass > GAP_MASS else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if unchanged(problem.truth_plan, Plan, "most_lost"):
            _ = problem.form  # raises unless the model lists its outcomes, which the bound needs
        return GapTally(problem.truth_plan, SinceCheckpoint(problem.discount, problem.checkpoints))

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Join the partial sums backwards, and add the mass beyond the last step to the bound."""
        gaps, t, remaining = found["value_gap"], problem.checkpoints, problem.discount.remaining
        gaps[:] = np.column_stack([gaps[:, 1:], end["gap_open"]])
        for c in reversed(range(len(t) - 1)):
            gaps[:, c] += remaining(t[c], t[c + 1] - t[c]) * gaps[:, c + 1]
        if (lost := end.get("most_lost")) is None:
            lost = largest_gap(agent, problem, problem.last + 1)
        found["value_gap_bound"] += np.reshape(lost, (-1, 1)) * remaining(t, problem.last + 1 - t)


class SinceCheckpoint(Formula[tuple[Array, Array]]):
    """For each step t: whether it is a checkpoint, and Γ_t / Γ_c for the latest checkpoint c."""

    def __init__(self, discount: Discount, checkpoints: Array) -> None:
        self.discount, self.starts = discount, np.union1d([1], checkpoints)

    def evaluate(self, t: Array) -> tuple[Array, Array]:
        start = self.starts[np.searchsorted(self.starts, t, side="right") - 1]
        return t == start, self.discount.remaining(start, t - start)


class _GapSums(NamedTuple):
    closed: Real  # the sum between the last two checkpoints
    open: Real  # the sum since the last checkpoint
    world: World  # before the last step


class GapTally(Tally):
    plan: Plan
    since_checkpoint: Series[tuple[Array, Array]]

    def start(self, world: World) -> _GapSums:
        return _GapSums(jnp.float64(0), jnp.float64(0), world)

    def update(self, count: _GapSums, step: Step) -> _GapSums:
        starts, mass = self.since_checkpoint.at(step.t)
        gap = mass * self.plan.gap(step.truth, step.world, step.t, step.action)
        closed = jnp.where(starts, count.open, count.closed)
        return _GapSums(closed, jnp.where(starts, 0, count.open) + gap, step.world)

    def read(self, count: _GapSums, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        """`value_gap` is still a partial sum here. `ValueGap.finish` adds the later ones."""
        error = self.plan.error_bound(truth, count.world, t)
        found = {"value_gap": count.closed, "gap_open": count.open, "value_gap_bound": error}
        return found | {"most_lost": self.plan.most_lost(truth)}


class _WeightedSum(NamedTuple):
    mass: Real  # Γ_t / Γ_s
    gap: Real


class DiscountedGap(Tally):
    """Σ_{t≥s} (Γ_t / Γ_s) (V*_t − Q*_t(a_t)), where s is the step at which the tally starts."""

    plan: Plan
    weights: Series[Array]

    def start(self, world: World) -> _WeightedSum:
        return _WeightedSum(jnp.float64(1), jnp.float64(0))

    def update(self, count: _WeightedSum, step: Step) -> _WeightedSum:
        gap = self.plan.gap(step.truth, step.world, step.t, step.action)
        mass = count.mass * (1 - self.weights.at(step.t))
        return _WeightedSum(mass, count.gap + count.mass * gap)

    def read(self, count: _WeightedSum, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"gap": count.gap}
