"""One run of a study, step by step."""

import json
import warnings
from typing import Any

import jax
import numpy as np
import xarray as xr

from gril_jax._core import _checks, _limits
from gril_jax._engine._driver import Engine, fetch
from gril_jax._study import _experiment
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax.envs._model import Form
from gril_jax.metrics._behaviour import Recorder

LONGEST = 10**6
_CELLS = 2**25  # the most steps × members of the posterior
_PAGE = 256  # steps that are recorded on the device at once


def trace_run(experiment: Experiment, run: Any, until: Any) -> xr.Dataset:
    run = _checks.integer("run", run, 0, _limits.RUNS - 1)
    form, labels = experiment.truths.model, experiment.truths.labels
    names = experiment.environments.names
    most = min(experiment.steps, LONGEST, _CELLS // len(names))
    if until is None and most < experiment.steps:
        warnings.warn(f"the trace shows the first {most:,} steps, the most it holds", stacklevel=3)
    until = most if until is None else _checks.integer("until", until, 1, most)
    streams, members = (x[0] for x in _experiment.assign(experiment, range(run, run + 1)))
    truth = experiment.truths.names[members[0]]
    if experiment.truth == "each":
        warnings.warn(f"the trace is of the truth {truth}; set truth for another", stacklevel=3)

    with jax.enable_x64(True):
        study = Study(experiment)
        actors = study.actors
        if experiment.truths.is_random:
            study.shard_runs, truth = 1, "drawn for this run"
            setups, _ = study.setups_for(streams, members)
            actors = {label: setup.actor for label, setup in setups.items()}
            form = experiment.truths.draw_truths(streams)
        traces = []
        for label, actor in actors.items():
            recorder = Recorder(actor, len(names), _PAGE)
            setup = study.setup_of(label, form, actor, [recorder])
            engine = Engine(setup, label, 1, experiment.kernel)
            state, pages = engine.start(streams, members), []
            while state.t <= until:
                state = engine.advance(state, min(state.t + _PAGE, until + 1))
                pages.append(fetch(engine.read(state), 1))
            traces.append({k: np.concatenate([x[k][0] for x in pages])[:until] for k in pages[0]})

    columns = {name: np.stack([trace[name] for trace in traces]) for name in traces[0]}
    del columns["learns"]
    columns["resampled"] = columns["resampled"] == 1
    for name in ("state", "observation") if isinstance(form, Form) else ():
        columns[name] = columns[name].astype(np.int32)
    order = ("state", "action", "observation", "reward", "resampled", "drawn", "posterior")
    axes = ("agent", "t", "member")
    coords = {
        "agent": np.array(list(experiment.agents), dtype=object),
        "t": np.arange(1, until + 1),
        "member": np.array(names, dtype=object),
    }
    attrs = {"run": run, "truth": truth, "digest": study.digest}
    variables = {name: (axes[: columns[name].ndim], columns[name]) for name in order}
    return xr.Dataset(variables, coords, attrs | {"labels": json.dumps(labels)})
