"""The entry points that run agents."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import xarray as xr
from numpy.typing import ArrayLike

from gril_jax._core._progress import progress_line, tell
from gril_jax._study._execute import Display, complete, open_pool, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._tracing import trace_run
from gril_jax.agents import Agent
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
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
        progress: whether long work shows how far it is, in a terminal or a notebook.
        truths: the class that the truths come from, and that `truth` refers to, if it is not the
            agents' own.
        until: stop before `runs`, once the 95% intervals at the last checkpoint are narrow enough.
            Its keys are `half_width` or `relative`, `metric` ("regret"), and `baseline`, an agent
            from which the paired differences are then meant.

    Returns:
        A variable for each metric, by (agent, truth, run, t).

    Raises:
        InputError: for bad input.
    """
    opening = open_pool(workers, scheduler)
    experiment = Experiment.of(
        environments,
        agents,
        steps=steps,
        discount=discount,
        runs=runs,
        seed=seed,
        truth=truth,
        checkpoints=checkpoints,
        metrics=metrics,
        kernel=kernel,
        truths=truths,
        until=until,
    )
    study = prepare(experiment)
    display = Display(partial(progress_line, quiet=not progress), partial(tell, quiet=not progress))
    with opening as pool:
        if out is None:
            return complete(study, pool, display)
        # Imported here, so that a study in memory needs neither h5netcdf nor tomli-w.
        from gril_jax._results._storage._netcdf import open_result
        from gril_jax._study._storing import StoreOptions, store

        _, wanted = store(study, Path(out), StoreOptions(pool, overwrite, display=display))
    result = open_result(Path(out))
    return result if result.sizes["run"] == wanted else result.isel(run=slice(wanted))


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
) -> xr.Dataset:
    """The very steps that `simulate` counts as run `run`, given the same other arguments.

    `plot` draws the trace, and `save` writes it as CSV and PNG. `until` is the last step to keep.

    Returns:
        By (agent, t): the truth's `state` before the step, the `action`, `observation` and
        `reward`, whether the agent `resampled` before it, and the index of the member that it had
        `drawn`, or −1. By (agent, t, member): the `posterior` after it, or NaN.
    """
    experiment = Experiment.of(
        environments, agents, steps=steps, discount=discount, seed=seed, truth=truth, truths=truths
    )
    return trace_run(experiment, run, until)
