"""`trace`: one run of a study, step by step."""

import json
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import betaincinv, ndtri

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, size_of
from gril_jax._base._limits import power_of_two
from gril_jax._base._settings import option, own_settings
from gril_jax._base._timelines import windows
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine, compile_together
from gril_jax._engine._run import Setup
from gril_jax._engine._stacking import layout
from gril_jax._fast._random import Key
from gril_jax._results._dataset import OPAQUE, frame_steps
from gril_jax._study import _experiment
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax._tallies import Step
from gril_jax.agents._protocol._actor import Actor, pace_of
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._conjugate import BetaArms
from gril_jax.agents._wrappers._repeating import Repeating, Repeats
from gril_jax.discounts._discount import Discount
from gril_jax.envs._class import EnvironmentClass
from gril_jax.envs._forms._model import Form, Model
from gril_jax.envs._forms._pomdp_forms import Pomdps
from gril_jax.envs._sketches import has_arm_means, sketch_of
from gril_jax.metrics._protocol import shapes_at_a_step
from gril_jax.metrics._recording import Recorder, stated_law

_LONGEST = 10**6  # the most steps of a trace
_CELLS = 2**25  # the most steps × members of the posterior, or × actions or hidden states
_MOST_OPTIMA = 1000  # a trace of up to so many steps has the optimum's total at each
_PAGE = 256  # steps that are recorded on the device at once
_REPEATS = 10_000  # of a draw, which give a standard error of at most 0.005
_SURE_STEPS = 10_000  # on arms, a trace of up to so many steps always has those repeats
_SECONDS, _PILOT_STEPS = 5.0, 128  # otherwise one agent's take this long, as its first steps show
_ROUND_BYTES = 2**22  # of the repeats that are taken at once
_ALWAYS = {
    **dict.fromkeys(["state", "action", "observation", "reward", "resampled", "drawn"], ()),
    "posterior": ("member",),
    "probability": ("choice",),
}
_AXES = _ALWAYS | {  # these others are left out of a trace where they are all NaN
    **dict.fromkeys(["regret", "realised_regret"], ()),
    **dict.fromkeys(["true_mean", "arm_mean", "arm_low", "arm_high", "drawn_mean"], ("choice",)),
    "belief": ("hidden",),
    "representation_posterior": ("representation",),
}


def trace(
    environments: EnvironmentClass,
    agents: Agent | Mapping[str, Agent],
    *,
    steps: float,
    discount: Discount | None = None,
    seed: int = 0,
    truth: int | str = "prior",
    run: int = 0,
    until: int | None = None,
    truths: EnvironmentClass | None = None,
    feedback: Mapping[str, int] | None = None,
    repeats: int | None = None,
) -> xr.Dataset:
    """The very steps that `simulate` counts as run `run`, given the same other arguments.

    `plot` draws the trace, `animate` plays it, and `save` writes it as CSV and PNG.

    Args:
        until: the last step to keep.
        repeats: how often a step's draws are repeated with other keys, where an agent states no
            action probabilities. By default 10,000 on arms, up to 10,000 steps. Otherwise it is as
            many, up to 10,000, as take about five seconds for each agent.

    Returns:
        By (agent, t): the truth's `state` before the step, the `action`, `observation` and
        `reward`, whether the agent `resampled` before it, and the index of the member that it had
        `drawn`, or −1. By (agent, t, member): the `posterior` after it, or NaN. By (agent, t,
        choice): the `probability` that the agent gave each action, whose standard error is at most
        the agent's `probability_error`. The manual lists what some classes and agents add.
    """
    given: Any = {"seed": seed, "truth": truth, "truths": truths, "feedback": feedback}
    experiment = Experiment.of(environments, agents, steps=steps, discount=discount, **given)
    return trace_run(experiment, run, until, repeats)


def trace_run(experiment: Experiment, run: Any, until: Any, repeats: Any = None) -> xr.Dataset:
    run = _checks.integer("run", run, 0, _limits.RUNS - 1)
    repeats = repeats if repeats is None else _checks.integer("repeats", repeats, 0, 10**8)
    model, names = experiment.truths.model, experiment.environments.names
    hidden = isinstance(model, Pomdps) and experiment.truths is experiment.environments
    hidden_states = getattr(model, "states", 0) * hidden
    most = min(experiment.steps, _LONGEST, _CELLS // max(len(names), model.actions, hidden_states))
    if until is None and most < experiment.steps:
        warnings.warn(f"the trace shows the first {most:,} steps, the most it holds", stacklevel=3)
    until = most if until is None else _checks.integer("until", until, 1, most)
    streams, members = (x[0] for x in _experiment.assign(experiment, range(run, run + 1)))
    truth = experiment.truths.names[members[0]]
    if experiment.truth == "each":
        warnings.warn(f"the trace is of the truth {truth}; set truth for another", stacklevel=3)

    with own_settings():
        study = Study(experiment)
        problem, actors = study.for_runs(streams)
        truth = "drawn for this run" if study.draws_truths else truth
        if repeats is None and study.digest.endswith(OPAQUE):
            repeats = 0  # or a print in the agent's code would be repeated too
        if repeats is None and problem.has_arms and until <= _SURE_STEPS:
            repeats = _REPEATS
        tracer = _Tracer(study, problem, streams, members, until, hidden_states)
        optimum = tracer.optimum()
        each = [tracer.of(label, actor, repeats, optimum) for label, actor in actors.items()]
        sketch = sketch_of(problem.environments, int(members[0]), experiment.truths.labels)

    steps = xr.concat(each, "agent", data_vars="all", join="outer")
    coords = {
        "agent": np.array(list(actors), dtype=object),
        "member": np.array(names, dtype=object),
    }
    attrs = {"run": run, "truth": truth, "digest": study.digest}
    attrs |= {"labels": json.dumps(experiment.truths.labels), "sketch": json.dumps(sketch)}
    return steps.assign_coords(coords).assign_attrs(attrs)


class _Tracer(NamedTuple):
    """Takes one run of each agent, in the truth `members[0]` of `problem`."""

    study: Study
    problem: Problem
    streams: Array
    members: Array
    until: int
    hidden_states: int

    def optimum(self) -> np.ndarray | None:
        """The truth's largest totals. A long trace has them at an animation's steps, or NaN."""
        made, experiment = self.problem.environments, self.study.experiment
        if has_arm_means(made.model) or not self.problem.solver:
            return None
        is_long = self.until > _MOST_OPTIMA
        steps = frame_steps(self.until) if is_long else np.arange(1, self.until + 1)
        totals = np.full(self.until, np.nan)
        own = Problem(
            made, None, experiment.steps, truths=np.asarray(self.members), checkpoints=steps
        )
        totals[steps - 1] = own.optimum.total[:, 0]
        return totals

    def of(
        self, label: str, actor: Actor, repeats: int | None, optimum: Array | None
    ) -> xr.Dataset:
        model, members = self.problem.model, len(self.study.experiment.environments)
        sizes = members, model.actions, _PAGE, has_arm_means(model), self.hidden_states
        setup = self.study.setup_of(label, model, actor, [Recorder(actor, *sizes)])
        stated = shapes_at_a_step(_law_at, self._agents_model(label), windows(actor, 1)[0])
        if stated is not None or option("jax_disable_jit"):
            engine, error = self._engine(setup, label), np.nan if stated is None else 0.0
        else:
            engine, repeats = self._repeating(setup, label, repeats)
            error = 0.5 / math.sqrt(repeats + 1) if repeats else np.nan
        pages = list(self._pages(engine, self.until))
        columns = {
            name: np.concatenate([x[name] for x in pages])[: self.until] for name in pages[0]
        }
        if (counts := columns.pop("counts", None)) is not None and repeats:
            columns["probability"] = counts / counts.sum(axis=1, keepdims=True)
        columns = self._completed(columns, actor, optimum)
        variables = {
            name: (("t", *axes), columns[name])
            for name, axes in _AXES.items()
            if name in _ALWAYS or not np.isnan(columns.get(name, np.nan)).all()
        }
        steps = xr.Dataset(variables | {"probability_error": error})
        places = {axis: np.arange(size) + (axis == "t") for axis, size in steps.sizes.items()}
        return steps.assign_coords(places)

    def _agents_model(self, label: str) -> Model:
        knows_truth = self.study.experiment.agents[label].knows_truth
        return (self.problem if knows_truth else self.study.agents_problem).model

    def _completed(
        self, columns: dict[str, Any], actor: Actor, optimum: Array | None
    ) -> dict[str, Any]:
        """With what is worked out on the host."""
        columns["resampled"] = columns["resampled"] == 1
        for name in ("state", "observation") if isinstance(self.problem.model, Form) else ():
            columns[name] = columns[name].astype(np.int32)
        columns["regret"] = columns["gap"].cumsum()
        if optimum is not None:
            columns["realised_regret"] = optimum - columns["reward"].cumsum()
        if "drawn_mean" in columns:  # a draw holds until the next
            latest = np.maximum.accumulate(np.arange(self.until) * columns["resampled"])
            columns["drawn_mean"] = columns["drawn_mean"][latest]
        mean, deviation = columns["arm_mean"], columns["arm_deviation"]
        for name, level in ("arm_low", 0.025), ("arm_high", 0.975):
            columns[name] = mean + ndtri(level) * deviation
            if isinstance(getattr(actor, "belief", None), BetaArms):
                weight = mean * (1 - mean) / deviation**2 - 1
                columns[name] = betaincinv(weight * mean, weight * (1 - mean), level)
        return columns

    def _engine(self, setup: Setup, label: str) -> Engine:
        return Engine.of(setup, label, Work(1, kernel=self.study.experiment.kernel))

    def _repeating(self, setup: Setup, label: str, wanted: int | None) -> tuple[Engine, int]:
        """An engine that repeats each step's draws, and how often: at least `wanted`, if given."""
        pace = pace_of(setup.actor)
        each = size_of(layout(setup).memory) + 8 * pace.scratch + 64 * pace.step_cost
        fitting = min(_ROUND_BYTES // each, wanted or 2**24 // self.until)
        width = power_of_two(min(max(fitting, 4), 1024))

        def in_rounds(rounds: int) -> Setup:
            shape = _PAGE, self.problem.model.actions
            return setup.replace(actor=Repeating(setup.actor, np.int32(rounds), width, shape))

        engine, rounds = self._engine(in_rounds(1), label), math.ceil((wanted or 0) / width)
        if wanted is None:
            compile_together([engine])
            began, steps = time.perf_counter(), min(self.until, _PILOT_STEPS)
            list(self._pages(engine, steps))
            seconds = (time.perf_counter() - began) * self.until / steps
            rounds = min(power_of_two(int(_SECONDS / seconds)), math.ceil(_REPEATS / width))
        engine.use([in_rounds(rounds)])
        return engine, rounds * width

    def _pages(self, engine: Engine, until: int) -> Iterator[dict[str, np.ndarray]]:
        state = engine.start(self.streams, self.members)
        for end in [*range(_PAGE, until, _PAGE), until]:
            state = engine.advance(state, end + 1)
            page = engine.read(state)()
            if isinstance(getattr(engine.layout.memory, "kept", None), Repeats):
                repeats = engine.fetch(state, lambda run: run.memory.kept)
                page |= {"counts": repeats.counts, "drawn_mean": repeats.drawn_means}
            yield {name: values[0] for name, values in page.items()}


def _law_at(actor: Actor, step: Step, key: Key) -> Array | None:
    return stated_law(actor, step.memory, step)
