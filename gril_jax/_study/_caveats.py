"""What a result must say of itself: which theorems apply, and what in the truths can mislead."""

from typing import Any, cast

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from gril_jax._study import _experiment
from gril_jax._study._experiment import Experiment
from gril_jax.agents import Agent, Informed, Problem, Thompson
from gril_jax.discounts import Epsilon
from gril_jax.discounts._epochs import as_tolerance
from gril_jax.envs._gaussian import Arms
from gril_jax.envs._model import is_bandit
from gril_jax.envs._pomdps import Pomdps
from gril_jax.envs._tabular import Machines, Tabular, among
from gril_jax.planning._solvers import TableSolver
from gril_jax.planning._tabular._following import planned_totals
from gril_jax.planning._tabular._planner import TablePlanner

_ASSUMPTIONS = ("(a), positive weights", "(b), decreasing weights", "(c), a sublinear horizon")
_MOST_SEARCHED = 2**13  # the most truths whose transition graphs are searched


def guarantees(experiment: Experiment) -> dict[str, str]:
    """A verdict for each agent. Recoverability is a limit, so only sufficient conditions count."""
    discount, shared = experiment.discount, []
    if discount is None:
        shared += ["a discount"]
    else:
        verdicts = zip(_ASSUMPTIONS, discount.assumptions, strict=True)
        shared += [f"assumption {name}" for name, met in verdicts if not met]
    if experiment.truths.is_random:
        shared += ["a countable class"]
    if isinstance(experiment.truths.model, Arms):
        shared += ["finitely many percepts, and bounded rewards"]
    truths, reason = _experiment.possible_truths(experiment), recoverable(experiment)
    if reason is None:
        shared += ["a sufficient condition for recoverability"]
    found = {}
    for label, agent in experiment.agents.items():
        missing = ", and ".join(shared + _missing_for_optimality(agent, experiment, truths))
        found[label] = f"not established; it lacks {missing}" if missing else f"promised: {reason}"
    return found


def _missing_for_optimality(agent: Agent, experiment: Experiment, truths: Any) -> list[str]:
    """The conditions for being asymptotically optimal in mean that the agent does not meet."""
    if type(agent) is Informed:
        return []
    if type(agent) is not Thompson or agent.epoch_length or agent.schedule:
        return ["a theorem that the agent is optimal in mean"]
    if experiment.truths is not experiment.environments:
        return ["truths that are known to be in the class"]
    prior = experiment.truths.prior if agent.prior is None else np.array(agent.prior)
    epsilon = as_tolerance(agent.epsilon)
    needs = {
        "an epsilon that is known to tend to 0": isinstance(epsilon, Epsilon)
        and epsilon.exponent > 0,
        "a prior above 0 on the truth": prior[truths].all(),
    }
    return [need for need, met in needs.items() if not met]


def recoverable(experiment: Experiment) -> str | None:
    """Why the truths are recoverable, if a sufficient condition holds."""
    form, discount = experiment.truths.model, experiment.discount
    truths = _experiment.possible_truths(experiment)
    if getattr(form, "states", 0) == 1 or is_bandit(form):
        return "a class with one state is recoverable"
    if not isinstance(form, Tabular) or discount is None or not discount.horizon_grows:
        return None
    if form.episode_length:
        return "episodes start afresh and the horizon grows, so the class is recoverable"
    if form.phases == 1 and not experiment.truths.is_random and len(truths) <= _MOST_SEARCHED:
        communicate = all(_communicates(form, member) for member in truths)
        return "the truths communicate and the horizon grows" if communicate else None
    return None


def _communicates(form: Tabular, member: int) -> bool:
    """Whether every state that can be reached can reach every other."""
    possible = form.probs[member, 0] > 0
    targets = np.broadcast_to(form.next_state, form.probs.shape)[member, 0][possible]
    edges = (np.nonzero(possible)[0], targets)
    graph = coo_array((np.ones(len(targets)), edges), shape=(form.states,) * 2).tocsr()
    starts = np.flatnonzero(np.broadcast_to(form.initial, (form.members, form.states))[member])
    onward, back = (
        set(breadth_first_order(x, starts[0], return_predecessors=False)) for x in (graph, graph.T)
    )
    return set(starts) <= onward <= back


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
    truths = _experiment.assign(experiment, range(runs))[1].ravel()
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
