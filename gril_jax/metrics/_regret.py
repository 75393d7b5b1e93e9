"""KahanSum reward, realised regret, and the estimate of regret that has less noise."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax.tree_util import Partial

from gril_jax._numerics._records import Index, Real
from gril_jax._support._columns import Column, minor_column
from gril_jax._tallies import KahanSum, Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import Model, World, is_bandit
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.metrics._sums import summed


class Regret(BuiltIn):
    COLUMNS = (
        Column("regret", is_regret=True, slack="optimum_gap"),
        minor_column("realised_regret", is_regret=True, slack="optimum_gap"),
        Column("total_reward", plotted=False),
        minor_column("optimum_gap"),
    )
    standard = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        if is_bandit(problem.model):
            return self.COLUMNS[:3]
        if problem.solver is None:
            return [Column("total_reward")]
        return self.COLUMNS[:3] if problem.solver.exact else self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        lacking = "there is no regret, since the class has no solver to give the largest totals"
        return [lacking] if problem.solver is None and not is_bandit(problem.model) else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if is_bandit(problem.model):
            return GapRegret(problem.model)
        if problem.solver is None:
            return summed("total_reward", Partial(_reward), problem.model, by_outcome=True)
        return problem.optimum.estimator(problem.model, problem.truths, problem.checkpoints)


def _reward(step: Step) -> Real:
    return step.reward


class GapRegret(Tally):
    """In a bandit: regret is the sum of the chosen arms' gaps, and so is never negative."""

    model: Model

    def start(self, world: World) -> tuple[KahanSum, ...]:
        return (KahanSum(jnp.zeros(()), jnp.zeros(())),) * 3

    def update(self, totals: tuple[KahanSum, ...], step: Step) -> tuple[KahanSum, ...]:
        place = step.truth, step.world, step.t, step.action
        gap, mean = (
            cast(Real, of(*place)) for of in (self.model.action_gap, self.model.expected_reward)
        )
        return tuple(map(KahanSum.add, totals, (gap, mean - step.reward, step.reward)))

    def read(self, totals: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        gaps, bad_luck, received = (total.value for total in totals)
        return {"regret": gaps, "realised_regret": gaps + bad_luck, "total_reward": received}
