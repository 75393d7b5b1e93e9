"""Which planner and which optimum each built-in form gets, and the plan for Gaussian arms."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_ndtr

from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._base._timelines import Series
from gril_jax._fast._random import one_of
from gril_jax.discounts._discount import Discount
from gril_jax.discounts._epochs import StepWeights
from gril_jax.envs._builders._gaussian import Arms, FixedArms, FreshArms
from gril_jax.envs._class import FiniteClass
from gril_jax.envs._forms._model import Filter, World
from gril_jax.envs._forms._pomdp_forms import DensePomdps
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._optimum import Optimum, Solver
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner
from gril_jax.planning._pomdps._solver import PomdpSolver
from gril_jax.planning._tabular._comparator import episodic_optimum, optimum
from gril_jax.planning._tabular._planner import LeadPlanner, TablePlanner


class ArmPlan(Plan):
    model: Arms
    top: Float[Array, " M"]  # the expected mean of a step's best arm, over its features
    span: Float[Array, " M"]  # the same minus that of the worst arm
    weights: Series[Array]  # λ_t

    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        means, now = self.model.arm_means(np.arange(len(self.top)), filter), self.weights.at(t)
        return now * means + (1 - now) * self.top[:, None]

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        return one_of(self.tied(member, filter, t))

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        means = self.model.arm_means(member, filter)
        return (means == jnp.max(means)) | (self.weights.at(t) == 0)

    def gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return self.weights.at(t) * self.model.action_gap(member, world, t, action)

    def is_best(self, member: Index, world: World, t: Index, action: Index) -> Flag:
        return self.gap(member, world, t, action) == 0

    def most_lost(self, member: Index) -> Real:
        return pick(self.span, member)


class ArmSolver(Solver):
    exact = True

    def __init__(self, model: FixedArms | FreshArms) -> None:
        self.model = model
        if isinstance(model, FixedArms):
            self.best, self.span = model.best, np.ptp(model.means, axis=1)
        else:  # an arm's mean is N(0, |θ|² / D)
            self.best = np.sqrt(np.mean(model.weights**2, axis=1)) * expected_maximum(model.arms)
            self.span = 2 * self.best

    def plan(self, discount: Discount, steps: int) -> ArmPlan:
        return ArmPlan(self.model, self.best, self.span, StepWeights(discount))

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        return Optimum(np.outer(checkpoints, self.best[truths]))


def expected_maximum(number: int) -> float:
    """E max of `number` independent standard normal draws.

    The density is smooth, so the trapezoid rule is exact to rounding.
    """
    z, step = np.linspace(-12, 12, 2401, retstep=True)
    density = number * np.exp((number - 1) * log_ndtr(z) - z**2 / 2) / np.sqrt(2 * np.pi)
    return float(step * np.sum(z * density))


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


def solver_of(
    environments: FiniteClass, discount: Discount | None = None, steps: int = 1
) -> Solver | None:
    """For a study with this `discount`, and so many `steps`."""
    model = environments.model
    if isinstance(model, FixedArms | FreshArms):
        return ArmSolver(model)
    if environments.solver is None and isinstance(model, Tabular):
        return TableSolver(model)
    if environments.solver is None and isinstance(model, DensePomdps | SparsePomdps):
        return PomdpSolver(model, environments.effort, discount, steps)
    return environments.solver
