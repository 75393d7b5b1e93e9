"""An agent's histories, stopped at chosen steps, and futures branched off them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from gril_jax._core import _checks, _limits
from gril_jax._core._compiling import afresh, jit
from gril_jax._core._errors import InputError, inside, shown
from gril_jax._core._records import Array, Index, is_built_in
from gril_jax._core._streams import Purpose, fold, key_for, split
from gril_jax._core._timelines import windows
from gril_jax._engine._driver import Engine, fetch, layout
from gril_jax._engine._reference import Run, Setup
from gril_jax._study import _experiment
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax._tallies import Tally
from gril_jax.agents import Agent
from gril_jax.envs._model import Form
from gril_jax.metrics._posterior import PosteriorObserver

_BATCH_BYTES = 2**27
_MOST_BRANCHES = 2**20


class Snapshot(NamedTuple):
    """A batch of runs before the action of step `t`. `runs.counts[0]` is the class's posterior."""

    t: int
    runs: Run


class Histories:
    """The runs that `simulate` makes from the same arguments. `steps` defaults to the last `at`."""

    def __init__(
        self, environments: Any, agent: Any, *, at: Any, steps: Any, runs: Any, **settings: Any
    ) -> None:
        if not isinstance(agent, Agent):
            raise InputError(f"agent is {shown(agent)}; it must be one agent")
        most = _limits.STEPS if steps is None else _checks.integer("steps", steps, 1, _limits.STEPS)
        self.at = np.unique(_checks.integers("at", at, "C", "", low=1, high=most))
        if np.ndim(runs):
            self.numbers = _checks.integers("runs", runs, "N", low=0, high=_limits.RUNS - 1)
        else:
            self.numbers = np.arange(_checks.integer("runs", runs, 1, _limits.RUNS), dtype=np.int32)
        self.experiment = Experiment.of(
            environments, agent, steps=steps or self.at[-1], checkpoints=self.at, **settings
        )
        cells = len(self.experiment.truth_names) * len(self.numbers) * len(self.at)
        _limits.check_memory("the measure", 64 * cells, "use fewer runs, or fewer steps in at")
        study = Study(self.experiment)
        self.problem = study.problem
        ((self.label, self.actor),) = study.actors.items()
        self.observer = PosteriorObserver(self.problem.form, self.problem.prior)
        self._setup = Setup(self.problem.form, self.actor.for_branching(), (self.observer,))

    def measure(self, of: Callable[[Snapshot], dict[str, Array]], copies: int = 1) -> xr.Dataset:
        """The arrays that `of` gives for each snapshot, by (truth, run, t).

        Batches are sized so that `of` can hold so many `copies` of each run in memory.
        """
        streams, members = _experiment.assign(self.experiment, self.numbers)
        fit = min(_BATCH_BYTES // (64 + 32 * self.problem.form.filter_size), 2**17)
        size = min(max(fit // copies, 1), streams.size)
        engine, batches = Engine(self._setup, self.label, size, keeping_memory=True), []
        for first in range(0, streams.size, size):
            # Pad, so that it compiles once.
            rows = np.minimum(np.arange(first, first + size), streams.size - 1)
            found = list(map(of, self._snapshots(engine, streams.flat[rows], members.flat[rows])))
            batches.append({name: np.stack([x[name] for x in found], -1) for name in found[0]})
        joined = {
            name: np.concatenate([x[name] for x in batches])[: streams.size] for name in batches[0]
        }
        dims = "truth", "run", "t"
        truths = np.array(self.experiment.truth_names, dtype=object)
        return xr.Dataset(
            {name: (dims, x.reshape(*streams.shape, -1)) for name, x in joined.items()}
            | {"member": (("truth", "run"), members)},
            {"truth": truths, "run": self.numbers, "t": self.at.astype(np.int64)},
        )

    def _snapshots(self, engine: Engine, streams: Array, members: Array) -> Iterator[Snapshot]:
        state = engine.start(streams, members)
        for t in self.at.tolist():
            state = engine.advance(state, t)
            runs = fetch(state.blocks, state.runs)
            if np.isneginf(runs.counts[0].log_weights).all(axis=-1).any():
                raise InputError(f"a run refuted every member by step {t:,}: its truth has prior 0")
            yield Snapshot(t, runs)


class Brancher:
    """Runs futures of a history. Each redraws the hidden state and the agent's private draws.

    If `tally` is a `PosteriorObserver`, each also redraws the truth from the posterior, so that the
    futures follow the mixture ξ.
    """

    def __init__(self, histories: Histories, tally: Tally, branches: Any) -> None:
        self.branches = _checks.integer("branches", branches, 2, _MOST_BRANCHES)
        self._histories = histories
        self._setup = Setup(histories.problem.form, histories.actor, (tally,))
        self._engine: Engine | None = None
        with inside(f"agent {histories.label}"):  # refuse at once an agent that cannot branch
            past, _ = windows(histories._setup, 1)
            rebranch = type(past.actor).rebranch
            rebranch = rebranch if is_built_in(past) else afresh(rebranch)
            jax.eval_shape(rebranch, past.actor, layout(past).memory, 1, jax.random.key(0))
        self._branch = _branch.for_study(past)

    def futures(self, now: Snapshot, until: int) -> dict[str, Array]:
        """What the tally reads before step `until`, by (run, branch)."""
        runs = len(now.runs.stream)
        past, tally = windows((self._histories._setup, self._setup.tallies[0]), now.t)[0]
        grown = self._branch(past, tally, now.runs, np.int32(now.t), np.arange(self.branches))
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(grown))
        label, size = self._histories.label, runs * self.branches
        engine = self._engine = self._engine or Engine(
            self._setup, label, size, keeping_memory=True
        )
        state = engine.advance(engine.resume(flat, now.t), until)
        found = fetch(engine.read(state), state.runs)
        return {name: x.reshape(runs, self.branches, *x.shape[1:]) for name, x in found.items()}


@jit
@partial(jax.vmap, in_axes=(None, None, 0, None, None))
@partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _branch(past: Setup, tally: Tally, run: Run, t: Index, number: Index) -> Run:
    """Future `number` of `run` at step `t`, with a random stream of its own."""
    stream = fold(fold(run.stream, jnp.asarray(t) + np.int64(Purpose.BRANCH << 32)), number)
    key, (posterior,) = key_for(stream, Purpose.BRANCH, t), run.counts
    mixed = isinstance(tally, PosteriorObserver)
    truth = posterior.draw(split(key, 0))[1] if mixed else run.truth
    world = cast(Form, past.truths).world_of(posterior.filter, truth, split(key, 1))
    memory = past.actor.rebranch(run.memory, t, split(key, 2))
    counts = (posterior if mixed else tally.start(world),)
    return Run(stream, truth, world, memory, counts, run.fault)


def mean_and_noise(values: Array) -> tuple[Array, Array]:
    """Over the last axis: the mean, and its standard error."""
    spread = (values - values[..., :1]).std(axis=-1, ddof=1)
    return values.mean(axis=-1), spread / np.sqrt(values.shape[-1])
