"""Whether the paper's theorems promise an agent sublinear regret."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from gril_jax._study import _truths
from gril_jax._study._experiment import Experiment
from gril_jax.agents import Agent, Informed, Thompson
from gril_jax.discounts import Epsilon
from gril_jax.discounts._epochs import as_tolerance
from gril_jax.envs._contracts._model import is_bandit
from gril_jax.envs._forms._arms import Arms
from gril_jax.envs._forms._tabular import Tabular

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
    truths, reason = _truths.possible_truths(experiment), recoverable(experiment)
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
    truths = _truths.possible_truths(experiment)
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
