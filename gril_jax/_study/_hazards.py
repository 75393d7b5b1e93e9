"""Facts about the truths that can make a result mislead. `_findings` checks the runs by them."""

from typing import Any, cast

import numpy as np

from gril_jax._study import _truths
from gril_jax._study._experiment import Experiment
from gril_jax.agents import Problem
from gril_jax.envs._forms._machines import Machines, among
from gril_jax.envs._forms._pomdps import Pomdps
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._solvers import TableSolver
from gril_jax.planning._tabular._following import planned_totals
from gril_jax.planning._tabular._planner import TablePlanner

_MOST_MEMBERS, _MOST_STATES = 256, 2**11  # in the sample of truths, and its states in all
_FIRST_RUNS = 2**13  # the sample is taken from the truths of so many runs
_FEW = 5  # an outcome that is expected fewer times than this may well never occur


def informed_totals(
    experiment: Experiment, problem: Problem, random_ties: bool
) -> dict[str, Any] | None:
    """What `informed` would earn in a sample of the truths. It costs up to 3% of the study."""
    form = problem.model
    if not isinstance(form, Tabular) or experiment.truths.is_random or experiment.truths.solver:
        return None
    if form.states == 1 and problem.discount.assumptions.positive:
        return None  # the best action now is the best for every horizon
    planner: Any = problem.planner or TableSolver(form).plan(problem.discount, problem.steps)
    runs = min(experiment.runs, _FIRST_RUNS // len(experiment.truth_names) + 1)
    truths = _truths.assign(experiment, range(runs))[1].ravel()
    distinct = np.random.default_rng(0).permutation(np.unique(truths))
    stationary = planner.cycle and planner.end == 1  # otherwise each step has its own policy
    most = _MOST_MEMBERS if stationary else _MOST_MEMBERS // 8
    members = np.sort(distinct[: np.clip(_MOST_STATES // form.states, 4, most)])
    steps = experiment.runs * len(experiment.truth_names) * experiment.steps
    places = members
    if not isinstance(planner, TablePlanner):  # it holds no table for each step
        few = among(cast(Machines, form), members)
        planner = TablePlanner(few, problem.discount, problem.steps)
        places = np.arange(len(members))
    t, totals = planned_totals(
        planner, places, experiment.checkpoints, 0.02 * (steps + 4e8), random_ties
    )
    return {"t": t, "members": members.tolist(), "totals": totals.tolist()} if t else None


def rare_outcomes(experiment: Experiment, truths: Any) -> dict[str, float] | None:
    """The least probability of an outcome, if it is below 1% and below 5 / runs."""
    form = experiment.truths.model
    least = form.least_probability(truths)
    if least >= min(_FEW / experiment.runs, 0.01):
        return None
    if not isinstance(form, Pomdps):
        return {"least": least}
    return {"least": least, "stake": _hidden_stake(form, truths, experiment.runs, experiment.steps)}


def _hidden_stake(form: Pomdps, truths: Any, runs: int, steps: int) -> float:
    """About how much a POMDP's rare transitions can add to a total, were its states seen."""
    moves, reward = form.transitions[truths], form.mean_reward[truths]
    rare = np.where(moves * runs * steps < _FEW, moves, 0)
    values = [np.zeros((len(moves), 1, form.states, 1))]
    for _ in range(min(steps, 64) if rare.any() else 0):
        values.append(np.max(reward[..., None] + moves @ values[-1], axis=1, keepdims=True))
    half = len(values) // 2
    rate = (values[-1] - values[half]) / max(len(values) - 1 - half, 1)
    later = values[-1] + rate * (steps - len(values) + 1) / 2
    return float(steps * np.abs(np.sum(rare * (later.swapaxes(2, 3) - moves @ later), -1)).max())
