"""The solvers of the built-in forms, and the plans for bandits."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float
from scipy.special import log_ndtr

from gril_jax._core._compiling import jit
from gril_jax._core._draws import one_of
from gril_jax._core._records import Array, Flag, Index, Real, Series, pick
from gril_jax.discounts._discount import Discount
from gril_jax.discounts._epochs import StepWeights
from gril_jax.envs._class import Effort, FiniteClass
from gril_jax.envs._gaussian import Arms, FixedArms, FreshArms
from gril_jax.envs._model import Filter, World
from gril_jax.envs._pomdps import Pomdps
from gril_jax.envs._tabular import Tabular
from gril_jax.planning._beliefs._planner import BeliefPlanner, optimum_bounds, unit_model
from gril_jax.planning._plan import Optimum, Plan, Planner, Solver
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


# The grid of retirement rewards. Like a posterior's deviation, it is finer near 0 and 1.
_RETIREMENT = np.sin(np.linspace(0, np.pi / 2, 768)) ** 2
_MOST_LOOKAHEAD = 3000  # pulls beyond the table's depth


class GittinsIndices(NamedTuple):
    table: Float[np.ndarray, "D D"]  # by (pulls, wins)
    error: float  # a bound on the error of any entry
    error_beyond: float  # a bound on index − posterior mean, for an arm with more pulls


@functools.lru_cache(maxsize=8)
def gittins_indices(alpha: float, beta: float, gamma: float, depth: int) -> GittinsIndices:
    """The indices for up to `depth` pulls, by calibration against a retirement reward.

    An index is the reward per step at which retiring is worth as much as pulling on. The recursion
    starts far past the table, once from a lower bound (nothing more is learnt) and once from an
    upper bound (the mean is revealed). The true index lies between the two results.
    """
    ahead = min(math.ceil(math.log(1e-3 * (1 - gamma)) / math.log(gamma)) + 1, _MOST_LOOKAHEAD)
    with jax.enable_x64(True):
        (table, low), (_, high) = (
            jax.device_get(_calibrated(alpha, beta, gamma, learns, depth, ahead))
            for learns in (0.0, 1.0)
        )
    possible = np.tri(depth + 1, dtype=bool)
    error = np.max(_RETIREMENT[high + 1] - _RETIREMENT[low], where=possible, initial=0)
    beyond = math.sqrt(gamma / (1 - gamma) / (alpha + beta + depth + 1)) / 4
    return GittinsIndices(table, float(error), min(beyond + float(error), 1.0))


@functools.partial(jit, constants_from=4)
def _calibrated(
    alpha: Real, beta: Real, gamma: Real, learns: Real, depth: int, ahead: int
) -> tuple[Array, Array]:
    """The indices, and the grid point just below each. `learns` is 1 for the upper bound."""
    retirement = _RETIREMENT[None]

    def mean_after(pulls: Index, size: int) -> Array:
        return jnp.minimum((alpha + np.arange(size)[:, None]) / (alpha + beta + pulls), 1)

    def gain(surplus: Array, pulls: Index) -> Array:
        """The value of one more pull minus that of retiring, by (wins, retirement reward).

        `surplus` is the optimal value minus that of retiring, one pull later.
        """
        p, after_win = mean_after(pulls, len(surplus)), jnp.pad(surplus[1:], ((0, 1), (0, 0)))
        return (1 - gamma) * (p - retirement) + gamma * (p * after_win + (1 - p) * surplus)

    def back(surplus: Array, pulls: Index) -> tuple[Array, tuple[Array, Array]]:
        found = gain(surplus, pulls)
        below = jnp.clip(jnp.sum(found > 0, axis=1) - 1, 0, len(_RETIREMENT) - 2)
        first, second = (found[np.arange(len(found)), below + k] for k in (0, 1))
        spacing = pick(np.diff(_RETIREMENT), below)
        index = pick(_RETIREMENT, below) + spacing * first / (first - second)
        return jnp.maximum(found, 0), (index, below)

    last = depth + ahead
    p = mean_after(last, last + 1)
    variance = learns * p * (1 - p) / (alpha + beta + last + 1)
    excess = p - retirement
    surplus = (excess + jnp.sqrt(excess**2 + variance)) / 2  # at least E max(excess, 0)
    surplus = lax.fori_loop(1, ahead, lambda k, x: jnp.maximum(gain(x, last - k), 0), surplus)
    _, found = lax.scan(back, surplus[: depth + 2], np.arange(depth + 1), reverse=True)
    return found[0][:, :-1], found[1][:, :-1]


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
