"""The descent, its score-function gradient, and its test on runs that it never saw."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from scipy.special import softmax, stdtrit

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array
from gril_jax._base._errors import InputError, shown
from gril_jax._base._settings import own_settings
from gril_jax._compiling._jit import Retraced, jit
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._engine._run import Setup
from gril_jax._results._statistics._summary import summarise
from gril_jax._study import _experiment
from gril_jax._study._execute import Pool, complete, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax.agents import Thompson
from gril_jax.agents._wrappers._feedback import with_feedback
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
from gril_jax.envs._class import RandomFamily
from gril_jax.metrics._behaviour import Score
from gril_jax.metrics._regret import Regret

_STRETCHES = 12  # parts of a run. The regret in each is credited only to the draws before its end


class Batch(NamedTuple):
    """N runs. The mean of `gradient` over a truth's runs is unbiased for that truth's regret."""

    member: Int[Array, " N"]
    regret: Float[Array, " N"]
    gradient: Float[Array, "N M"]


class GradientEstimator:
    """Makes batches of an experiment with one `Thompson`. The prior is data, so none recompiles."""

    def __init__(self, experiment: Experiment, runs: int) -> None:
        ends = np.unique(np.geomspace(1, experiment.steps, _STRETCHES).round().astype(np.int64))
        self.experiment = dataclasses.replace(experiment, checkpoints=ends, runs=_limits.RUNS)
        study, size = Study(self.experiment), runs * len(experiment.truth_names)
        _limits.check_memory(
            "a batch", 64 * size * len(experiment.environments), "use a smaller one"
        )
        self.actor: Any
        ((label, self.actor),) = study.actors.items()
        self._problem, self.truths = study.problem, study.problem.truths
        _ = study.problem.optimum  # refuses a class with no solver
        self._regret = Regret().prepare(study.problem, self.actor)
        self._engine = Engine.of(self._setup(experiment.environments.prior), label, Work(size))

    def _setup(self, prior: Float[Array, " M"]) -> Setup:
        actor = self.actor.replace(belief=self.actor.belief.replace(prior=prior))
        model, tallies = actor.belief.model, (self._regret, Score(actor, len(prior)))
        return Setup(model, with_feedback(actor, self._problem, model, None), tallies)

    def batch(self, prior: Float[Array, " M"], runs: range) -> Batch:
        engine = self._engine
        engine.use([self._setup(prior)])
        streams, members = (x.ravel() for x in _experiment.assign(self.experiment, runs))
        state, regret = engine.start(streams, members), np.zeros(len(members))
        gradient = np.zeros((len(members), len(prior)))
        for found in engine.readings(state, self.experiment.checkpoints):
            added, regret = found["regret"] - regret, found["regret"]
            gradient += (added - _baseline(added, members))[:, None] * found["score"]
        return Batch(members, regret, gradient)


def _baseline(values: Float[Array, " N"], members: Int[Array, " N"]) -> Float[Array, " N"]:
    """The mean of the other runs with the same truth, or else of all the others."""
    others = np.bincount(members)[members] - 1
    alike = (np.bincount(members, values)[members] - values) / np.maximum(others, 1)
    return np.where(others > 0, alike, (values.sum() - values) / (len(values) - 1))


OBJECTIVES = {"bayes": "prior", "worst": "each"}  # and their truths
_SOFTNESS = 0.03  # members whose regret is within about this share of the worst count with it


class Tuning(NamedTuple):
    agent: Thompson  # with the new `prior`
    regret: pd.DataFrame  # the rows before, after and change; the columns mean, low and high
    improved: bool  # whether the change's 95% interval lies below 0
    curve: pd.Series  # the objective in each iteration's batch


def tune_prior(
    environments: EnvironmentClass,
    agent: Thompson | None = None,
    *,
    discount: Discount,
    steps: float,
    objective: str = "bayes",
    runs: float = 4096,
    seed: int = 0,
    iterations: int = 200,
    batch: int = 2048,
    optimiser: optax.GradientTransformation | None = None,
) -> Tuning:
    """Lower Thompson sampling's regret after `steps` steps by changing its prior.

    It finds a local minimum at best. A member that starts with weight 0 keeps it.

    Args:
        agent: its epochs, and the prior to start from; `Thompson()` by default.
        objective: "bayes", the regret with truths drawn from the class's own prior, or "worst",
            the largest over the members.
        runs: that measure the regret before and after, for each member if "worst". The descent
            never sees them.
        iterations: of the descent.
        batch: the runs of one iteration, in all.
        optimiser: for the prior's logits; by default Adam, at a rate that falls from 0.2 to 0.
    """
    truth = OBJECTIVES[_checks.choice("objective", objective, OBJECTIVES)]
    start = agent or Thompson()
    experiment = Experiment.of(
        environments, start, discount=discount, steps=steps, runs=runs, seed=seed, truth=truth
    )
    experiment = dataclasses.replace(experiment, checkpoints=experiment.checkpoints[-1:])
    return tune(experiment, iterations, batch, optimiser, lambda _: None)


def tune(
    experiment: Experiment,
    iterations: Any,
    batch: Any,
    optimiser: Any,
    progress: Callable[[int], None],
) -> Tuning:
    """`experiment` has one agent, and the truth of the objective."""
    (agent,) = experiment.agents.values()
    if not isinstance(agent, Thompson):
        raise InputError(
            f"the agent is {shown(agent)}; only Thompson sampling's prior can be tuned"
        )
    if experiment.truths is not experiment.environments:
        raise InputError("a prior is tuned on the class's own members, so it takes no truths")
    if isinstance(experiment.truths, RandomFamily):
        raise InputError("a prior is tuned over a finite class, and this is a random family")
    _checks.integer("runs", experiment.runs, 2, _limits.RUNS)
    iterations = _checks.integer("iterations", iterations, 1, 10**5)
    size = max(_checks.integer("batch", batch, 2, 2**20) // len(experiment.truth_names), 2)
    optimiser = optimiser or optax.adam(optax.cosine_decay_schedule(0.2, iterations), b2=0.95)
    with own_settings():
        estimator, curve = GradientEstimator(experiment, size), []
        start = estimator.actor.belief.prior
        for member in estimator.truths[start[estimator.truths] == 0][:1]:
            name = experiment.environments.names[member]
            raise InputError(f"member {name} can be the truth, so its prior must start above 0")
        logits = np.log(np.where(start > 0, start, 1))
        state, update = optimiser.init(logits), Retraced(jit(optimiser.update))
        for first in range(experiment.runs, experiment.runs + iterations * size, size):
            found = estimator.batch(_prior(logits, start), range(first, first + size))
            regret, gradient = _objective(found, worst=experiment.truth == "each")
            change, state = update(gradient / (abs(regret) or 1), state, logits)
            logits = logits + np.asarray(change)
            curve.append(regret)
            progress(len(found.regret) * experiment.steps)

    tuned = dataclasses.replace(agent, prior=_prior(logits, start).tolist())
    test = dataclasses.replace(experiment, agents={"before": agent, "after": tuned}, factories={})
    regrets = _compare(complete(prepare(test), Pool()).isel(t=[-1]))
    series = pd.Series(curve, name="regret").rename_axis("iteration")
    return Tuning(tuned, regrets, bool(regrets["high"]["change"] < 0), series)


def _prior(logits: Any, start: Any) -> Any:
    """The prior with these logits. A weight is 0 if and only if it started at 0."""
    return softmax(np.where(start > 0, np.maximum(logits, logits.max() - 600), -np.inf))


def _objective(found: Batch, *, worst: bool) -> tuple[Any, Any]:
    """The objective and its gradient. The worst case's is of a soft maximum, which is smooth."""
    if not worst:
        return found.regret.mean(), found.gradient.mean(axis=0)
    members = found.gradient.shape[1]
    each = found.regret.reshape(members, -1).mean(axis=1)
    weights = softmax(each / (_SOFTNESS * np.abs(each).max() or 1))
    return each.max(), weights @ found.gradient.reshape(members, -1, members).mean(axis=1)


def _compare(result: xr.Dataset) -> pd.DataFrame:
    """Regret before, after, and the change max_μ min_ν (after_μ − before_ν), by Bonferroni."""
    rows = summarise(result).query("metric == 'regret'").groupby("agent", sort=False).last()
    before, after = result["regret"].to_numpy()[..., 0]
    (truths, runs), means = before.shape, after.mean(axis=1)[:, None] - before.mean(axis=1)
    variance = after.var(axis=1, ddof=1)[:, None] + before.var(axis=1, ddof=1)
    np.fill_diagonal(variance, (after - before).var(axis=1, ddof=1))  # these runs share their noise
    margin = stdtrit(runs - 1, 1 - 0.025 / truths**2) * np.sqrt(variance / runs)
    table = rows[["mean", "low", "high"]].rename_axis(None)
    table.loc["change"] = [x.min(axis=1).max() for x in (means, means - margin, means + margin)]
    return table
