"""Bounds on the optimal value of one .pomdp or .mdp file."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from numpy.typing import NDArray

from gril_jax._numerics._records import Real
from gril_jax._support import _checks
from gril_jax._support._errors import InputError
from gril_jax.envs._builders._mdps import mdps
from gril_jax.envs._forms._pomdps import stack
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.envs._readers._model import FileModel
from gril_jax.planning._beliefs._planner import unit_model
from gril_jax.planning._beliefs._search import Budget, Search
from gril_jax.planning._tabular._sweeps import fixed_point, in_units, states_met, sweep
from gril_jax.planning._units import Units

LONGEST_HORIZON = 10**4


class Solution(NamedTuple):
    """Bounds on the optimal value at the start: in the file's units, and not normalised."""

    lower: float
    upper: float
    action: str | None  # the first of the best plan found; None for an MDP
    beliefs: int  # how many the search kept
    seconds: float


def solve(
    path: str | os.PathLike[str],
    *,
    horizon: int | None = None,
    discount: float | None = None,
    precision: float = 1e-3,
    timeout: float = 60,
) -> Solution:
    """Solve a file as other solvers do: rewards are hidden, and the first is not discounted.

    Args:
        path: a .pomdp or .mdp file. If it has `values: cost`, the bounds are on the least cost.
        horizon: the number of steps; by default there is no end.
        discount: from 0 to 1, in place of the file's. 1 needs a `horizon`.
        precision: stop when the bounds are this close.
        timeout: the seconds after which the search returns the bounds that it has.
    """
    from gril_jax.envs._readers._cassandra import read  # needs lark

    precision = _checks.number("precision", precision, 0, ends="(]")
    began, budget = (
        time.monotonic(),
        Budget(seconds=_checks.number("timeout", timeout, 0, ends="(]")),
    )
    model = read(Path(path))
    if discount is None and model.discount is None:
        raise InputError(f"{path}: it has no discount; give one with --discount")
    gamma = _checks.number("discount", model.discount if discount is None else discount, 0, 1)
    if horizon is not None:
        horizon = _checks.integer("horizon", horizon, 1, LONGEST_HORIZON)
        weights = 1 / np.cumsum(gamma ** np.arange(horizon))[::-1]
    elif gamma == 1:
        raise InputError(f"{path}: with discount 1 the value needs an end; give --horizon")
    else:
        weights = np.array([1 - gamma])
    with jax.enable_x64(True):
        if model.observations is None:
            lower, upper, action, beliefs = *_solve_mdp(model, weights, horizon), None, 0
        else:
            lower, upper, action, beliefs = _solve_pomdp(model, weights, horizon, precision, budget)
    lower, upper = (float(x / weights[0]) for x in (lower, max(lower, upper)))
    if model.costs:
        lower, upper = 0 - upper, 0 - lower
    return Solution(lower, upper, action, beliefs, time.monotonic() - began)


def _solve_mdp(model: FileModel, weights: NDArray[Any], horizon: int | None) -> tuple[Real, Real]:
    made = mdps(model.transitions[None], model.rewards[None, ..., 0], start=model.start)
    form, units = in_units(cast(Tabular, made.form))
    exact = Units(0.0, 1.0)
    if horizon is None:
        value, errors = fixed_point(form, 1, weights, 10**7)
        policy = np.asarray(sweep(form, value, 1, 1, weights, exact)[2])[0]
        error = errors[states_met(form, policy[..., None] == np.arange(form.actions))].max()
    else:
        value, error = sweep(form, np.zeros((1, form.states)), 1, horizon, weights, exact)[0], 0
    middle = units.origin + units.size * (np.asarray(value)[0] @ model.start)
    return middle - units.size * error, middle + units.size * error


def _solve_pomdp(
    model: FileModel, weights: NDArray[Any], horizon: int | None, precision: float, budget: Budget
) -> tuple[Real, Real, str, int]:
    tables = (model.transitions, model.observations, model.rewards, model.start)
    form = stack(*(np.asarray(table)[None] for table in tables), rewards_seen=False)
    unit, _, (origin, size), _ = unit_model(form)
    search, enough = Search(unit, form.initial), 0.999 * precision * weights[0] / size
    if horizon is None:
        search.stationary(weights[0], enough, budget)
    else:
        search.finite(weights, np.eye(1, horizon)[0], enough, budget)
    bounds = search.round.bounds
    values = bounds.alphas[0] @ model.start
    action = model.actions.labels[bounds.actions[0, values.argmax()]]
    upper = bounds.upper[0, search.start]
    return origin + size * values.max(), origin + size * upper, action, int(search.counts[0])
