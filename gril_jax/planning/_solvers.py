"""The solvers of the built-in forms, the plans for bandits, and `solve` for one problem."""

import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from scipy.special import log_ndtr

from gril_jax._core import _checks
from gril_jax._core._compiling import jit
from gril_jax._core._errors import InputError, inside, shown
from gril_jax._core._random import one_of
from gril_jax._core._records import Array, Flag, Index, Real, Series, pick
from gril_jax.discounts._discount import Discount, StepWeights
from gril_jax.envs._class import Effort, EnvironmentClass, FiniteClass
from gril_jax.envs._gaussian import Arms, FixedArms, FreshArms
from gril_jax.envs._model import Filter, World
from gril_jax.envs._pomdp_forms import DensePomdps, Pomdps
from gril_jax.envs._pomdps import of_file
from gril_jax.envs._sparse_pomdps import SparsePomdps
from gril_jax.envs._tabular import Machines, Mdps, Tabular, among, stand_ins
from gril_jax.planning._beliefs._planner import BeliefPlanner, optimum_bounds, unit_model
from gril_jax.planning._beliefs._search import Budget, Search
from gril_jax.planning._blocks._member import members_of
from gril_jax.planning._blocks._planner import BlockPlanner, block_optimum
from gril_jax.planning._blocks._search import BlockSearch
from gril_jax.planning._plan import Optimum, Plan, Planner, RewardUnits, Solver
from gril_jax.planning._tabular import _planner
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
    def __init__(self, form: DensePomdps, effort: Effort) -> None:
        self.form, self.effort = form, effort

    def plan(self, discount: Discount, steps: int) -> BeliefPlanner:
        return BeliefPlanner(unit_model(self.form), discount, steps, self.effort)

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        return optimum_bounds(self.form, truths, checkpoints, self.effort)


class BlockSolver(Solver):
    def __init__(self, form: SparsePomdps, effort: Effort) -> None:
        self.form, self.effort = form, effort

    def plan(self, discount: Discount, steps: int) -> BlockPlanner:
        return BlockPlanner(self.form, discount, steps, self.effort)

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        return block_optimum(self.form, truths, checkpoints, self.effort)


def solver_of(environments: FiniteClass) -> Solver | None:
    model = environments.model
    if isinstance(model, FixedArms | FreshArms):
        return ArmSolver(model)
    if environments.solver is None and isinstance(model, Tabular):
        return TableSolver(model)
    if environments.solver is None and isinstance(model, DensePomdps):
        return BeliefSolver(model, environments.effort)
    if environments.solver is None and isinstance(model, SparsePomdps):
        return BlockSolver(model, environments.effort)
    return environments.solver


LONGEST_HORIZON = 10**4


class Solution(NamedTuple):
    """Bounds on the optimal value at the start, and the plan that was found.

    Values are in the problem's own units, and not normalised. `gril_jax.save` writes the plan.
    """

    lower: float
    upper: float
    action: str | None  # the first of the best plan found; None for an MDP
    beliefs: int  # how many the search kept
    seconds: float
    # Of an MDP. With a horizon or episodes, each has the step as one more, first axis.
    policy: Int[np.ndarray, "... S"] | None = None
    q: Float[np.ndarray, "... S A"] | None = None  # infinitely bad where an action is not allowed
    # Of a POMDP: the values of some plans in each state, and the first action of each.
    alphas: Float[np.ndarray, "K S"] | None = None
    alpha_actions: Int[np.ndarray, " K"] | None = None
    state_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    costs: bool = False  # if so, the least value is the best


def solve(
    problem: str | os.PathLike[str] | EnvironmentClass,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    precision: float = 1e-3,
    timeout: float = 60,
    member: int | str | None = None,
) -> Solution:
    """Solve as other solvers do: the first reward is not discounted, and a file hides its rewards.

    Args:
        problem: a .pomdp or .mdp file, or a class. If a file has `values: cost`, values are costs.
        horizon: the number of steps; by default there is no end.
        discount: from 0 to 1, in place of a file's. 1 needs a `horizon`.
        precision: stop when the bounds are this close.
        timeout: the seconds after which the search returns the bounds that it has.
        member: of a class that has several, the index or the name of the one to solve.
    """
    precision = _checks.number("precision", precision, 0, ends="(]")
    began = time.monotonic()
    budget = Budget(seconds=_checks.number("timeout", timeout, 0, ends="(]"))
    if isinstance(problem, str | os.PathLike):
        if member is not None:
            raise InputError(f"{problem}: a file holds one problem, so it takes no member")
        source, (form, labels, in_file, costs) = f"{problem}: ", _of_file(Path(problem))
    else:
        source, form, in_file, costs = "", _member(problem, member), None, False
        labels = dict(getattr(problem, "labels", {}))
    if discount is None and in_file is None:
        raise InputError(
            f"{source}it has no discount; give one with --discount (in Python, discount=)"
        )
    discount = getattr(discount, "gamma", discount)
    gamma = _checks.number("discount", in_file if discount is None else discount, 0, 1)
    if horizon is not None:
        horizon = _checks.integer("horizon", horizon, 1, LONGEST_HORIZON)
        weights = 1 / np.cumsum(gamma ** np.arange(horizon))[::-1]
    elif gamma == 1:
        raise InputError(f"{source}with discount 1 the value needs an end; give --horizon")
    else:
        weights = np.full(getattr(form, "episode_length", 0) or 1, 1 - gamma)
    names: dict[str, Any] = {
        f"{key}_names": tuple(map(str, labels.get(key, range(size))))
        for key, size in (("state", form.states), ("action", form.actions))
    }
    with jax.enable_x64(True):
        if isinstance(form, Pomdps):
            solver: Any = _solve_sparse if isinstance(form, SparsePomdps) else _solve_pomdp
            bounds, plan, first, beliefs = solver(form, weights, horizon, precision, budget)
            action = names["action_names"][first]
        else:
            (bounds, plan), action, beliefs = _solve_mdp(form, weights, horizon), None, 0
    lower, upper = (float(x / weights[0]) for x in (bounds[0], max(bounds)))
    if costs:
        lower, upper = 0 - upper, 0 - lower
        plan |= {key: 0 - plan[key] for key in plan.keys() & {"q", "alphas"}}
    seconds = time.monotonic() - began
    return Solution(lower, upper, action, beliefs, seconds, **plan, **names, costs=costs)


def _of_file(path: Path) -> tuple[Any, dict[str, Any], float | None, bool]:
    from gril_jax.envs._cassandra import read  # needs lark

    file = read(path)
    labels = {"state": file.states.labels, "action": file.actions.labels}
    with inside(path):
        return of_file(file), labels, file.discount, file.costs


def _member(made: Any, member: int | str | None) -> Any:
    """One member of a class, as a form that has no others."""
    if not isinstance(made, FiniteClass) or made.is_random:
        raise InputError(f"it is {shown(made)}; it must be a file's path, or a finite class")
    if member is None and len(made) > 1:
        names = shown(list(made.names))
        raise InputError(f"the class has the members {names}; choose one with member, or --member")
    if isinstance(member, str):
        member = made.names.index(_checks.choice("member", member, made.names))
    rows, form = [_checks.integer("member", member or 0, 0, len(made) - 1)], made.form
    if isinstance(form, Pomdps):
        return form.restacked(np.array(rows))
    if isinstance(form, Mdps):
        return form.replace(
            probs=form.probs[rows], cuts=form.cuts[rows], switch_at=form.switch_at[rows]
        )
    if isinstance(form, Machines) and form.phases == 1:
        return among(form, np.array(rows))
    raise InputError("it solves MDPs, POMDPs and machines that do not change with time")


def _solve_mdp(
    given: Tabular, weights: NDArray[Any], horizon: int | None
) -> tuple[tuple[float, float], dict[str, Any]]:
    form, units = _planner.in_units(given)
    last, errors = np.zeros((1, form.states)), np.zeros((1, form.states))
    if horizon is None:
        last, errors = map(np.asarray, _planner.fixed_point(form, 1, weights, 10**7))
    first, (onward, policy, _) = jax.device_get(
        _planner.sweep(form, last, 1, len(weights), weights, units)
    )
    taken = np.any(policy[..., None] == np.arange(form.actions), axis=0)
    error = units.size * errors[_planner.states_met(form, taken)].max()
    middle = units.origin + units.size * ((first if horizon else last)[0] @ form.initial[0])

    probs, after, means = form.probs[0, 0], form.next_state[0, 0], form.mean_of(form.reward)[0]
    later = np.array([np.sum(probs * value[after], axis=-1) for value in onward[:, 0]])
    share, policy = weights[:, None, None], policy[:, 0].astype(np.int64)
    q = (units.origin + units.size * (share * means + (1 - share) * later)) / share
    if (allowed := getattr(form, "allowed", None)) is not None:
        q = np.where(allowed, q, -np.inf)
        policy = stand_ins(allowed)[np.arange(form.states), policy]
    step = slice(None) if horizon or form.episode_length else 0
    return (middle - error, middle + error), {"policy": policy[step], "q": q[step]}


def _solve_pomdp(
    form: DensePomdps, weights: NDArray[Any], horizon: int | None, precision: float, budget: Budget
) -> tuple[tuple[float, float], dict[str, Any], int, int]:
    unit, _, (origin, size), _ = unit_model(form)
    search, enough = Search(unit, form.initial), 0.999 * precision * weights[0] / size
    if horizon is None:
        search.stationary(weights[0], enough, budget)
    else:
        search.finite(weights, np.eye(1, horizon)[0], enough, budget)
    alphas, actions, upper, _ = (np.asarray(x[0]) for x in search.round.bounds)
    values = np.asarray(search.graph.beliefs)[0] @ alphas.T
    best = np.asarray(values.argmax(axis=-1))
    kept = np.unique(best)
    plan = {"alphas": (origin + size * alphas[kept]) / weights[0], "alpha_actions": actions[kept]}
    bounds = origin + size * values[search.start].max(), origin + size * upper[search.start]
    return bounds, plan, int(actions[best[search.start]]), int(search.counts[0])


_MOST_ALPHA_ENTRIES = 2**24  # of a large POMDP's `Solution.alphas`


def _solve_sparse(
    form: SparsePomdps, weights: NDArray[Any], horizon: int | None, precision: float, budget: Budget
) -> tuple[tuple[float, float], dict[str, Any], int, int]:
    origin, size = units = RewardUnits.of(form)
    (member,) = members_of(form, units, [0])
    search, enough = BlockSearch(member), float(0.999 * precision * weights[0] / size)
    if horizon is None:
        search.stationary(weights[0], enough, budget)
    else:
        search.finite(weights, np.eye(1, horizon)[0], enough, budget)
    graph, (flat, actions, upper, _) = search.graph, search.bounds
    kept = np.union1d(0, graph.choose(flat, weights[0]).follow)
    kept = kept[: max(_MOST_ALPHA_ENTRIES // form.states, 1)]
    alphas = np.array([graph.spread(flat, node) for node in kept])
    plan = {"alphas": (origin + size * alphas) / weights[0], "alpha_actions": actions[kept]}
    values = alphas @ member.start
    bounds = origin + size * values.max(), origin + size * upper[0]
    return bounds, plan, int(actions[kept[values.argmax()]]), len(graph)
