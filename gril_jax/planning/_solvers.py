"""The solvers of the built-in forms."""

from typing import Any

import numpy as np

from gril_jax.discounts._discount import Discount
from gril_jax.envs._class import Effort, FiniteClass
from gril_jax.envs._gaussian import FixedArms, FreshArms
from gril_jax.envs._pomdps import Pomdps
from gril_jax.envs._tabular import Tabular
from gril_jax.planning._bandits import ArmSolver
from gril_jax.planning._beliefs._comparator import optimum_bounds
from gril_jax.planning._beliefs._planner import BeliefPlanner, unit_model
from gril_jax.planning._plan import Optimum, Planner, Solver
from gril_jax.planning._tabular._comparator import episodic_optimum, optimum
from gril_jax.planning._tabular._planner import LeadPlanner, TablePlanner


class TableSolver(Solver):
    exact = True

    def __init__(self, form: Tabular) -> None:
        self.form = form

    def plan(self, discount: Discount, steps: int) -> Planner[Any]:
        by_lead = LeadPlanner.if_smaller(self.form, discount, steps)
        return by_lead or TablePlanner(self.form, discount, steps)

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        in_episodes = 0 < self.form.episode_length < checkpoints[-1]
        return (episodic_optimum if in_episodes else optimum)(self.form, truths, checkpoints)


class BeliefSolver(Solver):
    def __init__(self, form: Pomdps, effort: Effort) -> None:
        self.form, self.effort = form, effort

    def plan(self, discount: Discount, steps: int) -> BeliefPlanner:
        return BeliefPlanner(unit_model(self.form), discount, steps, self.effort)

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        return optimum_bounds(self.form, truths, checkpoints, self.effort)


def solver_of(environments: FiniteClass) -> Solver | None:
    model = environments.model
    if isinstance(model, FixedArms | FreshArms):
        return ArmSolver(model)
    if environments.solver is None and isinstance(model, Tabular):
        return TableSolver(model)
    if environments.solver is None and isinstance(model, Pomdps):
        return BeliefSolver(model, environments.effort)
    return environments.solver
