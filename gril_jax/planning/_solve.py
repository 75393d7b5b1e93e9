"""`solve`: bounds and a plan for one MDP or POMDP, as other solvers give them."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import NDArray

from gril_jax._base import _checks, _progress
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._base._settings import own_settings
from gril_jax.envs._builders._pomdps import of_file
from gril_jax.envs._class import Effort, EnvironmentClass, FiniteClass, RandomFamily
from gril_jax.envs._forms._pomdp_forms import Pomdps
from gril_jax.envs._forms._tabular import Machines, Mdps, Tabular, among, stand_ins
from gril_jax.planning._pomdps._search import Budget, Search
from gril_jax.planning._pomdps._solver import PomdpSolver
from gril_jax.planning._tabular import _planner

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
    policy: Int[np.ndarray, "... S"] | None = None  # an MDP's; by step, with a horizon or episodes
    q: Float[np.ndarray, "... S A"] | None = None  # as `policy`; infinitely bad if not allowed
    alphas: Float[np.ndarray, "K S"] | None = None  # a POMDP's: some plans' values in each state
    alpha_actions: Int[np.ndarray, " K"] | None = None  # the first action of each of those plans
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
    with own_settings():
        if isinstance(form, Pomdps):
            bounds, plan, first, beliefs = _solve_pomdp(form, weights, horizon, precision, budget)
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
    from gril_jax.envs._files._cassandra import read  # needs lark

    file = read(path)
    labels = {"state": file.states.labels, "action": file.actions.labels}
    with inside(path):
        return of_file(file), labels, file.discount, file.costs


def _member(made: Any, member: int | str | None) -> Any:
    """One member of a class, as a form that has no others."""
    if not isinstance(made, FiniteClass) or isinstance(made, RandomFamily):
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
    form: Any, weights: NDArray[Any], horizon: int | None, precision: float, budget: Budget
) -> tuple[tuple[Any, Any], dict[str, Any], int, int]:
    """The normalised bounds, the plan, its first action, and the number of beliefs."""
    solver = PomdpSolver(form, Effort())
    (origin, size), search = solver.units, Search(solver.members[0])
    enough = float(0.999 * precision * weights[0] / size)
    for _ in _progress.counted([search], "planning"):
        if horizon is None:
            search.stationary(weights[0], enough, budget)
        else:
            search.finite(weights, np.eye(1, horizon)[0], enough, budget)
    alphas, actions = search.solution(weights[0], form.states)
    plan = {"alphas": (origin + size * alphas) / weights[0], "alpha_actions": actions}
    values = alphas @ form.initial[0]
    bounds = origin + size * values.max(), origin + size * search.bounds.upper[0]
    return bounds, plan, int(actions[values.argmax()]), len(search.graph)
