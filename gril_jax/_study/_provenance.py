"""What a result says of itself: how it was made, which theorems apply, and what can mislead."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from scipy.special import rel_entr

import gril_jax
from gril_jax._base._arrays import Index
from gril_jax._base._settings import own_settings
from gril_jax._base._sparse import reachable
from gril_jax._base._timelines import windows
from gril_jax._engine._run import Setup
from gril_jax._fast._random import Key
from gril_jax._results._dataset import Notice, notice_details, outline
from gril_jax._results._statistics._intervals import FAR_LESS_LIKELY
from gril_jax._study._digests import family_digest
from gril_jax._study._experiment import Experiment, fixed_truths, possible_truths
from gril_jax._study._study import Study
from gril_jax.agents import Informed, Thompson
from gril_jax.discounts import Epsilon
from gril_jax.discounts._epochs import as_tolerance
from gril_jax.envs._builders._gaussian import Arms, FixedArms
from gril_jax.envs._class import RandomFamily
from gril_jax.envs._forms._model import Form, Model, is_bandit
from gril_jax.envs._forms._pomdp_forms import Pomdps
from gril_jax.envs._forms._tabular import Mdps, Tabular
from gril_jax.planning._plan import RewardUnits
from gril_jax.planning._planner import Planner

_ASSUMPTIONS = ("(a), positive weights", "(b), decreasing weights", "(c), a sublinear horizon")
_MOST_SEARCHED = 2**13  # the most truths whose transition graphs are searched
_FEW = 5  # an outcome that is expected fewer times than this may well never occur


def outline_of(
    study: Study, runs: range, notices: Sequence[Notice] = (), **more: Any
) -> xr.Dataset:
    """The result of these runs without its metrics. `notices` and `more` join its details."""
    experiment, model = study.experiment, study.problem.model
    planners = [x.planner for x in (study.problem, study.agents_problem) if x.planner]
    with own_settings():  # a bound may still have to be planned for
        bounds = {"planning": max(x.bound for x in planners)} if planners else {}
        agents = {
            label: {key: x.bound if isinstance(x, Planner) else x for key, x in use.notes.items()}
            for label, use in study.preparations.items()
        }
        informed, deterministic = study.informed_totals, _deterministic(study)
    details = {
        "class": {
            **experiment.truths.describe(),
            **({"ordinary_reward": RewardUnits.of(model).size} if isinstance(model, Form) else {}),
            **experiment.truths.facts,
        },
        "assumptions": experiment.discount and experiment.discount.assumptions._asdict(),
        "recoverable": _recoverable(experiment),
        "informed": informed,
        "rare": _rare_outcomes(experiment, study.problem.truths),
        "possible_truths": _number_of_truths(experiment),
        "know_truth": [x for x in experiment.agents if _knows_truth(study, x)],
        "deterministic": deterministic,
        "bounds": bounds,
        "agents": agents,
        "lai_robbins": _lai_robbins(experiment),
        **notice_details([*study.notices, *notices]),
        "versions": versions(),
        "family": family_digest(experiment.truths),
        "searched": study.basis.searched,
        **more,
    }
    levels = np.unique(experiment.truths.prior)
    has_rare = np.any((levels[:-1] > 0) & (FAR_LESS_LIKELY * levels[:-1] <= levels[1:]))
    if experiment.truth == "prior" and has_rare:  # intervals are in doubt if no run draws those
        details["prior"] = experiment.truths.prior.tolist()
    return layout_of(study, runs, **details)


def layout_of(study: Study, runs: range, **details: Any) -> xr.Dataset:
    """The outline as far as it is known before any run: only the metrics join these `details`."""
    experiment = study.experiment
    details["metrics"] = [column._asdict() for column in study.columns.values()]
    labels = (np.array(list(x), dtype=object) for x in (experiment.agents, experiment.truth_names))
    axes = [*labels, np.asarray(runs), experiment.checkpoints]
    return outline(
        axes, study.digest, experiment.table, details, experiment.arrays, experiment.sources
    )


def versions() -> dict[str, str]:
    return {
        "gril_jax": gril_jax.__version__,
        "jax": jax.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def _number_of_truths(experiment: Experiment) -> int | None:
    """How many members can be the truth for one label of `truth`. None for a random family."""
    return experiment.truths.possible_truths if experiment.truth == "prior" else 1


def _knows_truth(study: Study, label: str) -> bool:
    """Whether the agent is told the truth, or has a prior on a class with no other member."""
    return study.has_lone_member(label) or study.experiment.agents[label].knows_truth


def _deterministic(study: Study) -> list[str]:
    """The agents whose runs follow from the truth alone: neither they nor it use a random key."""
    model, one = study.problem.model, np.int32(1)  # stands for any member, step or action

    def truth_steps(key: Key, one: Index, model: Model) -> Any:
        return model.step(one, model.reset(one, key)[0], one, one, key)

    def actor_steps(key: Key, one: Index, setup: Setup) -> Any:
        actor, percept = setup.actor, setup.truths.reset(one, jax.random.key(0))[1]
        percept = setup.reader.first(percept)[1] if setup.reader else percept
        return actor.act(actor.resample(actor.start(percept, key), one, key), one, key)

    def uses_key(function: Callable[..., Any], *arguments: Any) -> bool:
        """Whether anything that `function` returns may depend on its random key."""
        jaxpr = jax.make_jaxpr(function)(key, one, *arguments).jaxpr
        random = {id(jaxpr.invars[0])}
        for operation in jaxpr.eqns:
            if random & set(map(id, operation.invars)):
                random |= set(map(id, operation.outvars))
        return bool(random & set(map(id, jaxpr.outvars)))

    key = jax.eval_shape(jax.random.key, 0)
    if study.draws_truths:
        return []
    if isinstance(model, Tabular | Pomdps):  # these draw every outcome, even a certain one
        if model.least_probability(study.problem.truths) < 1 or np.any(model.initial % 1):
            return []
    elif uses_key(truth_steps, model):
        return []
    setups = {label: study.setup_of(label, model, x, ()) for label, x in study.actors.items()}
    return [label for label, x in setups.items() if not uses_key(actor_steps, windows(x, 1)[0])]


def _lai_robbins(experiment: Experiment) -> dict[str, float]:
    """Σ gap / KL(arm ‖ best arm) for each truth of a finite class of Bernoulli or Gaussian arms."""
    environments, model = experiment.truths, experiment.truths.model
    if isinstance(environments, RandomFamily):
        return {}
    if isinstance(model, FixedArms):
        gaps = model.best[:, None] - model.means
        divergence = (gaps / model.noise) ** 2 / 2
    elif isinstance(model, Mdps) and model.states == 1 and np.isin(model.reward, [0, 1]).all():
        means = np.sum(model.probs * model.reward, axis=-1)[:, 0, 0]
        means = means if model.allowed is None else means[:, model.allowed[0]]
        best = means.max(axis=-1, keepdims=True)
        gaps, divergence = best - means, rel_entr(means, best) + rel_entr(1 - means, 1 - best)
    else:
        return {}
    each = np.sum(gaps / np.where(divergence > 0, divergence, np.inf), axis=-1)
    fixed = fixed_truths(experiment)
    values = [each @ environments.prior] if fixed is None else each[fixed]
    return dict(zip(experiment.truth_names, map(float, values), strict=True))


def guarantees(experiment: Experiment) -> dict[str, str]:
    """The regret theorem's verdict for each agent that it is about: Algorithm 1, and `informed`.

    Recoverability is a limit, so only sufficient conditions count.
    """
    discount, shared = experiment.discount, []
    if discount is None:
        shared += ["a discount"]
    else:
        verdicts = zip(_ASSUMPTIONS, discount.assumptions, strict=True)
        shared += [f"assumption {name}" for name, met in verdicts if not met]
    if isinstance(experiment.truths, RandomFamily):
        shared += ["a countable class"]
    if isinstance(experiment.truths.model, Arms):
        shared += ["finitely many percepts, and bounded rewards"]
    truths, reason = possible_truths(experiment), _recoverable(experiment)
    if reason is None:
        shared += ["a sufficient condition for recoverability"]
    found = {}
    for label, agent in experiment.agents.items():
        if isinstance(agent, Thompson) and agent.is_algorithm_1:
            missing = ", and ".join(shared + _missing_for_optimality(agent, experiment, truths))
        elif type(agent) is Informed:
            missing = ", and ".join(shared)
        else:
            continue
        found[label] = (
            f"not established; the study lacks {missing}" if missing else f"promised: {reason}"
        )
    return found


def _missing_for_optimality(agent: Thompson, experiment: Experiment, truths: Any) -> list[str]:
    """The conditions for being asymptotically optimal in mean that the agent does not meet."""
    if experiment.truths is not experiment.environments:
        return ["truths that are known to be in the class"]
    prior = experiment.truths.prior if agent.prior is None else np.array(agent.prior)
    epsilon = as_tolerance("epsilon", agent.epsilon)
    needs = {
        "an epsilon that is known to tend to 0": isinstance(epsilon, Epsilon)
        and epsilon.exponent > 0,
        "a prior above 0 on the truth": prior[truths].all(),
        "feedback that is not late": not experiment.feedback.is_late,
    }
    return [need for need, met in needs.items() if not met]


def _recoverable(experiment: Experiment) -> str | None:
    """Why the truths are recoverable, if a sufficient condition holds."""
    form, discount = experiment.truths.model, experiment.discount
    truths = possible_truths(experiment)
    if getattr(form, "states", 0) == 1 or is_bandit(form):
        return "a class with one state is recoverable"
    if not isinstance(form, Tabular) or discount is None or not discount.horizon_grows:
        return None
    if form.episode_length:
        return "episodes start afresh and the horizon grows, so the class is recoverable"
    if (
        form.phases == 1
        and not isinstance(experiment.truths, RandomFamily)
        and len(truths) <= _MOST_SEARCHED
    ):
        communicate = all(_communicates(form, member) for member in truths)
        return "the truths communicate and the horizon grows" if communicate else None
    return None


def _communicates(form: Tabular, member: int) -> bool:
    """Whether every state that can be reached can reach every other."""
    possible = form.probs[member, 0] > 0
    targets = np.broadcast_to(form.next_state, form.probs.shape)[member, 0][possible]
    starts = np.broadcast_to(form.initial > 0, (form.members, form.states))[member]
    sources, one = np.nonzero(possible)[0], np.arange(form.states) == starts.argmax()
    onward, back = reachable(sources, targets, one), reachable(targets, sources, one)
    return bool(np.all((starts <= onward) & (onward <= back)))


def _rare_outcomes(experiment: Experiment, truths: Any) -> dict[str, float] | None:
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
    (member, action, state, after), probs = form.moves()
    rare = (probs * runs * steps < _FEW) & np.isin(member, truths)
    row, target = (member * form.actions + action) * form.states + state, (member, after)

    def by_row(terms: Any) -> Any:
        return np.bincount(row, terms).reshape(form.mean_reward.shape)

    values = [np.zeros(form.initial.shape)]
    for _ in range(min(steps, 64) if rare.any() else 0):
        values.append(np.max(form.mean_reward + by_row(probs * values[-1][target]), axis=1))
    half = len(values) // 2
    rate = (values[-1] - values[half]) / max(len(values) - 1 - half, 1)
    later = (values[-1] + rate * (steps - len(values) + 1) / 2)[target]
    surprise = later - by_row(probs * later).ravel()[row]
    return float(steps * np.abs(by_row(rare * probs * surprise)).max())
