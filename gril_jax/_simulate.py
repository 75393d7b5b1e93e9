"""The entry points that run agents."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import xarray as xr
from numpy.typing import ArrayLike

from gril_jax._base import _checks
from gril_jax._base._arrays import Index
from gril_jax._base._checks import check_shape
from gril_jax._base._errors import InputError, needs_extra, shown
from gril_jax._base._progress import is_watched, progress_bar, showing_planning
from gril_jax._base._records import is_built_in
from gril_jax._base._timelines import wholes
from gril_jax._compiling._devices import on_device
from gril_jax._compiling._jit import afresh
from gril_jax._engine import _reference
from gril_jax._engine._run import Run, Setup
from gril_jax._fast._random import Key, halves
from gril_jax._study import _experiment
from gril_jax._study._execute import Display, Pool, complete, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._tallies import Memory, Step
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._preparing import prepared
from gril_jax.agents._protocol._problem import Problem
from gril_jax.discounts._discount import Discount
from gril_jax.envs._class import EnvironmentClass, RandomFamily
from gril_jax.envs._forms._model import World
from gril_jax.metrics._protocol import Metric


def simulate(
    environments: EnvironmentClass,
    agents: Agent | Mapping[str, Agent],
    *,
    steps: float,
    discount: Discount | None = None,
    runs: float = 1024,
    seed: int = 0,
    truth: int | str = "prior",
    checkpoints: ArrayLike | None = None,
    metrics: Sequence[str | Metric | type[Metric]] = (),
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    kernel: str = "auto",
    progress: bool = True,
    truths: EnvironmentClass | None = None,
    until: Mapping[str, float | str] | None = None,
    feedback: Mapping[str, int] | None = None,
    device: str | None = None,
    keep_runs: float | None = None,
) -> xr.Dataset:
    """Run agents on a class of environments. All of them meet the same truths and noise.

    Args:
        environments: a class from `gril_jax.envs`.
        agents: one agent, or several by label.
        steps: the length of a run.
        discount: needed if an agent or a metric uses it.
        runs: how many runs, for each truth.
        seed: with a run's number, it fixes all of that run's random numbers.
        truth: "prior" to draw it in each run, a member's index or name, or "each" member in turn.
        checkpoints: the steps at which metrics are read; by default about 50, log-spaced.
        metrics: those wanted beyond the standard ones: names, or from `gril_jax.metrics`.
        out: a folder for the result, which then need not fit in memory. The same call resumes it,
            and one with more `runs` extends it.
        overwrite: whether `out` may lose another experiment that it holds.
        workers: start so many Dask workers on this machine,
        scheduler: or use those of the Dask scheduler at this address.
        kernel: "auto" for the fastest that serves each agent, or "reference" for the plain one.
            The result's details name those that were used.
        progress: whether long work shows how far it is, in a terminal or a notebook.
        truths: the class that the truths come from, and that `truth` refers to, if it is not the
            agents' own.
        until: stop before `runs`, once the 95% intervals at the last checkpoint are narrow enough.
            Its keys are `half_width` or `relative`, `metric` ("regret"), and `baseline`, an agent
            from which the paired differences are then meant.
        feedback: makes every agent learn late. Percepts reach it after every `batch` (1) steps,
            once they are `delay` (0) steps old. It always knows where it is.
        device: "cpu" or "gpu". By default a GPU if JAX finds one, unless the runs are too few to
            fill it. The result's details say where they ran.
        keep_runs: how many runs to keep one by one; by default all. The others still count in
            summaries, differences, tables, plots and `until`.

    Returns:
        A variable for each metric, by (agent, truth, run, t).

    Raises:
        InputError: for bad input.
    """
    arguments = dict(locals())
    opening = open_pool(workers, scheduler)
    experiment = Experiment.of(**{key: arguments[key] for key in _experiment.KEYS})
    display = Display()
    if progress and is_watched():
        display = Display(partial(progress_bar, stays=False), partial(print, file=sys.stderr))
    with on_device(device), showing_planning(quiet=not progress), ExitStack() as closing:
        study = prepare(experiment)
        pool = closing.enter_context(opening)
        if out is None:
            return complete(study, pool, display)  # whose `Runner` calls `Engine.advance`
        # Imported here, so that a study in memory needs neither h5netcdf nor tomli-w.
        from gril_jax._results._storage._netcdf import RESULT, open_verified
        from gril_jax._study._storing import StoreOptions, store

        _, smaller = store(study, Path(out), StoreOptions(pool, overwrite, display=display))
    return open_verified(Path(out) / RESULT) if smaller is None else smaller


def open_pool(workers: Any, scheduler: Any) -> AbstractContextManager[Pool]:
    """What computes the shards. Call it before JAX starts, which takes most of a GPU's memory.

    No worker starts until the context is entered.
    """
    if workers is None and scheduler is None:
        return nullcontext(Pool())
    if workers is not None and scheduler is not None:
        raise InputError("workers starts a cluster and scheduler joins one; give one of them")
    with needs_extra("dask", "workers or a scheduler"):
        from gril_jax._study import _dask
    if workers is None:
        return _dask.joined(_checks.label("scheduler", scheduler))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return _dask.local(_checks.integer("workers", workers, 1, 1024))


class RunState(NamedTuple):
    """One run before step `t`."""

    t: Index
    run: Run

    @property
    def memory(self) -> Memory:
        return self.run.memory

    @property
    def world(self) -> World:
        return self.run.world


def interaction(
    environments: EnvironmentClass, agent: Agent, *, steps: float, discount: Discount | None = None
) -> tuple[Callable[[Key, Index], RunState], Callable[[RunState], tuple[RunState, Step]]]:
    """Plan on the host, and return `init(key, truth)` and `step(state)`.

    They are the reference kernel's own, and need `jax.enable_x64`. `init` gives a state, which has
    `t`, the agent's `memory` and the truth's `world`. `step` gives the next one, and what a metric
    sees of the step. Its `reward` is NaN after `steps` steps, for a truth that is no member, and
    from an impossible action on.
    """
    _require_x64()
    if not isinstance(agent, Agent):
        raise InputError(f"agent is {shown(agent)}; it must be one agent")
    experiment = Experiment.of(environments, agent, steps=steps, discount=discount)
    made, last = experiment.environments, experiment.steps
    if isinstance(made, RandomFamily):
        raise InputError(
            "interaction takes a finite class, and this one draws a member for each run"
        )
    actor, _ = prepared(agent, Problem(made, discount, last))
    setup = jax.device_put(wholes(Setup(made.model, actor, ()), last))

    def init(key: Key, truth: Index) -> RunState:
        _require_x64()
        if not isinstance(truth, jax.core.Tracer):
            _checks.integer("truth", truth, 0, len(made) - 1)
        check_shape("truth", member := jnp.asarray(truth, jnp.int32), ())
        high, low = halves(key).astype(jnp.uint64)
        return RunState(jnp.int32(1), _reference.start(setup, high << 32 | low, member))

    def step(state: RunState) -> tuple[RunState, Step]:
        _require_x64()
        t = jnp.minimum(state.t, last)
        run, resampled = _reference.resample_if_due(setup, state.run, t)
        run, seen = _reference.tallied_step(setup, run, t, jnp.asarray(resampled))
        sound = (state.t <= last) & (run.truth >= 0) & (run.truth < len(made))
        sound &= run.fault is None or run.fault.kind == 0
        reward = jnp.where(sound, seen.reward, jnp.nan)
        seen = seen._replace(
            t=state.t, reward=reward, memory=run.memory, truths=None, acted_on=None
        )
        return RunState(state.t + 1, run), seen

    return (init, step) if is_built_in(setup) else (afresh(init), afresh(step))


def _require_x64() -> None:
    if not jax.enable_x64.value:
        raise InputError("interaction works in 64 bits; use it within `with jax.enable_x64(True):`")
