"""Compute one shard of a study's runs, whole or a stretch of time at once."""

import math
import time
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from gril_jax._arrays import Tensor
from gril_jax._engine._driver import Engine, State, fetch
from gril_jax._errors import InputError
from gril_jax._metrics._value_gap import join_stretches
from gril_jax._results._dataset import Shard
from gril_jax._study import _study, _truths
from gril_jax._timing import timed

Progress: TypeAlias = Callable[[int], None]  # is told how many more steps, over all runs, are done
Job: TypeAlias = range | Shard  # runs to start, or a shard to go on with


class Runner:
    def __init__(self, study: _study.Study) -> None:
        self.study = study
        self._engines: dict[str, Engine] = {}

    def compute(self, job: Job, progress: Progress, patience: float = math.inf) -> Shard:
        """The shard, which is still `pending` if it takes over `patience` seconds."""
        deadline = time.monotonic() + patience

        def halts(steps: int) -> bool:
            progress(steps)
            return time.monotonic() > deadline

        try:
            with jax.enable_x64(True), timed() as seconds:
                shard = self._go_on(job if isinstance(job, Shard) else self._blank(job), halts)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(
                "the device ran out of memory. Stop other programs on it, run fewer at once with "
                "--part, use a smaller class or search depth, or choose --device cpu"
            ) from error
        return shard._replace(seconds=np.add(shard.seconds, [seconds.compiling, seconds.running]))

    def _blank(self, runs: range) -> Shard:
        experiment = self.study.experiment
        _, members = _truths.assign(experiment, runs)
        shape = (len(experiment.agents), *members.shape, len(experiment.checkpoints))
        metrics = {name: np.full(shape, np.nan) for name in self.study.metrics}
        return Shard(runs, members - bool(experiment.environments.draw), metrics)

    def _go_on(self, shard: Shard, halts: Callable[[int], bool]) -> Shard:
        """Agents take turns, and each takes as many runs at once as its state allows."""
        study = self.study
        streams, members = (x.ravel() for x in _truths.assign(study.experiment, shard.runs))
        setups, truths = study.setups_for(streams, members)
        place, *saved = shard.pending or [np.array([0, 0, 1])]
        begun, first, t = place.tolist()
        for row, (label, setup) in list(enumerate(setups.items()))[begun:]:
            if label not in self._engines:
                runs = min(study.experiment.runs, study.shard_runs) * len(shard.member)
                self._engines[label] = Engine(setup, label, runs)
            engine = self._engines[label]
            engine.setup = setup
            together = (
                max(_study.SHARD_BYTES // (engine.run_bytes * engine.block), 1) * engine.block
            )
            while first < len(streams):
                part = slice(first, first + together)
                state = (
                    engine.thaw(saved, t) if saved else engine.start(streams[part], truths[part])
                )
                part, saved = slice(first, first + state.runs), []
                found = {
                    k: x[row].reshape(len(streams), -1)[part] for k, x in shard.metrics.items()
                }
                state = self._run(label, state, found, members[part], halts)
                if state.t <= study.last:
                    place = np.array([row, first, state.t])
                    return shard._replace(pending=(place, *engine.freeze(state)))
                first = part.stop
            first = 0
        return shard._replace(pending=())

    def _run(
        self,
        label: str,
        state: State,
        found: dict[str, Tensor],
        members: Tensor,
        halts: Callable[[int], bool],
    ) -> State:
        """Fill in `found`, the metrics by (run, checkpoint), until the runs end or it halts."""
        study, engine = self.study, self._engines[label]
        checkpoints = study.experiment.checkpoints
        for c in range(np.searchsorted(checkpoints, state.t), len(checkpoints)):
            state = engine.advance(state, int(checkpoints[c]) + 1, halts)
            if state.t <= checkpoints[c]:
                return state
            column = fetch(engine.read(state), state.runs)
            for name in found.keys() & column.keys():
                found[name][:, c] = column[name]
            for run in np.flatnonzero(np.isnan(column.get("posterior_entropy", 0)))[:1]:
                raise InputError(
                    f"agents.{label}: a run refuted every member by step {checkpoints[c]:,}. The "
                    f"class is misspecified: the truth, "
                    f"{study.experiment.environments.names[members[run]]}, has prior 0"
                )
            if state.t <= study.last and halts(0):
                return state
        if "value_gap" in found:
            state = engine.advance(state, study.last + 1, halts)
            if state.t > study.last:
                self._finish_gaps(label, found, fetch(engine.read(state), state.runs)["gap_open"])
        return state

    def _finish_gaps(self, label: str, found: dict[str, Tensor], rest: Tensor) -> None:
        """Join the stretches, and add to the bound what stopping at the last step can lose."""
        problem, checkpoints = self.study.problem, self.study.experiment.checkpoints
        stretches = np.column_stack([found["value_gap"][:, 1:], rest])
        found["value_gap"][:] = join_stretches(stretches, problem.discount, checkpoints)
        lost = self.study.experiment.agents[label]._most_lost(problem, self.study.last + 1)
        left = problem.discount.remaining(checkpoints, self.study.last + 1 - checkpoints)
        found["value_gap_bound"] += lost * left


def steps_done(study: _study.Study, job: Job) -> int:
    if not isinstance(job, Shard):
        return 0
    if not job.pending:
        return len(job.runs) * study.run_steps
    (row, first, t), streams, *_ = job.pending
    return int((row * job.member.size + first) * study.last + len(streams) * (t - 1))
