"""Compute all of an experiment's runs, in memory."""

import json
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from gril_jax._results._dataset import Shard, assemble
from gril_jax._results._statistics._findings import with_findings
from gril_jax._study._experiment import Experiment
from gril_jax._study._pool import Pool
from gril_jax._study._provenance import header
from gril_jax._study._stopping import stopping_point
from gril_jax._study._study import Study
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, needs_extra
from gril_jax._support._progress import progress_line, tell


def prepare(experiment: Experiment) -> Study:
    with jax.enable_x64(True):
        return Study(experiment)


def complete(study: Study, pool: Pool, *, quiet: bool = True) -> xr.Dataset:
    experiment, shards = study.experiment, list[Shard]()

    def shards_to(runs: int) -> list[Shard]:
        needed = study.working_bytes + 2 * runs * study.run_bytes
        _limits.check_memory("the result", needed, "pass out, or use fewer runs or checkpoints")
        if not shards:
            notify(study.notices)
        more = range(shards[-1].runs.stop if shards else 0, runs)
        with progress_line(len(more) * study.run_steps, quiet=quiet) as progress:
            shards.extend(
                x for x in pool.run(study, pool.cut(study, [more]), progress) if not x.pending
            )
        shards.sort(key=lambda shard: shard.runs.start)
        return shards

    if experiment.until:
        notices = stopping_point(study, shards_to, partial(tell, quiet=quiet)).notices
    else:
        notices, _ = [], shards_to(experiment.runs)
    seconds = np.sum([shard.seconds for shard in shards], axis=0)
    head = header(study, seconds, [pair for shard in shards for pair in shard.kernels], pool.device)
    head.details["notices"] += notices
    notify(notices)
    return finished(assemble(head, shards))


def finished(result: xr.Dataset) -> xr.Dataset:
    details, notices = with_findings(result)
    notify(notices)
    return result.assign_attrs(details=json.dumps(details))


def notify(notices: list[str]) -> None:
    for notice in notices:
        warnings.warn(notice, stacklevel=4)


def open_pool(workers: Any, scheduler: Any) -> AbstractContextManager[Pool]:
    """Call it before JAX starts, which by default takes most of the GPU that a worker needs.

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
