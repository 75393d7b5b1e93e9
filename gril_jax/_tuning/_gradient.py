"""The score-function estimate of the regret's gradient. The engine is never differentiated."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gril_jax._engine._driver import Engine, fetch
from gril_jax._kernels._reference import Setup
from gril_jax._numerics._records import Array
from gril_jax._study import _truths
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax._support import _limits
from gril_jax.metrics._regret import Regret
from gril_jax.metrics._score import Score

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
        self.truths = study.problem.truths
        _ = study.problem.optimum  # refuses a class with no solver
        self._regret = Regret().prepare(study.problem, self.actor)
        self._engine = Engine(self._setup(experiment.environments.prior), label, size)

    def _setup(self, prior: Float[Array, " M"]) -> Setup:
        actor = self.actor.replace(belief=self.actor.belief.replace(prior=prior))
        return Setup(actor.belief.model, actor, (self._regret, Score(actor, len(prior))))

    def batch(self, prior: Float[Array, " M"], runs: range) -> Batch:
        engine = self._engine
        engine.use(self._setup(prior))
        streams, members = (x.ravel() for x in _truths.assign(self.experiment, runs))
        state, regret = engine.start(streams, members), np.zeros(len(members))
        gradient = np.zeros((len(members), len(prior)))
        for t in self.experiment.checkpoints.tolist():
            state = engine.advance(state, t + 1)
            found = fetch(engine.read(state), state.runs)
            added, regret = found["regret"] - regret, found["regret"]
            gradient += (added - _baseline(added, members))[:, None] * found["score"]
        return Batch(members, regret, gradient)


def _baseline(values: Float[Array, " N"], members: Int[Array, " N"]) -> Float[Array, " N"]:
    """The mean of the other runs with the same truth, or else of all the others."""
    others = np.bincount(members)[members] - 1
    alike = (np.bincount(members, values)[members] - values) / np.maximum(others, 1)
    return np.where(others > 0, alike, (values.sum() - values) / (len(values) - 1))
