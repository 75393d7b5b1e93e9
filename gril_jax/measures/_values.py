"""Futures branched off an agent's histories, its value gaps and values, and recoverability."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._base._settings import own_settings
from gril_jax._base._timelines import windows
from gril_jax._compiling._jit import jit, shapes_of, tuned_jit
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._engine._run import Run, Setup
from gril_jax._engine._stacking import layout
from gril_jax._fast._random import Purpose, fold, key_for, split
from gril_jax._results._statistics._intervals import clopper_pearson
from gril_jax._results._statistics._summary import estimate
from gril_jax._study import _experiment
from gril_jax._study._experiment import Experiment, labelled
from gril_jax._study._study import Study
from gril_jax._tallies import Tally
from gril_jax.agents import Agent, Informed, Problem
from gril_jax.agents._protocol._agent import largest_gap
from gril_jax.discounts import Discount
from gril_jax.discounts._discount import GAP_MASS, lookahead
from gril_jax.discounts._epochs import StepWeights
from gril_jax.envs import EnvironmentClass
from gril_jax.envs._forms._model import Form
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.metrics._behaviour import PosteriorObserver
from gril_jax.metrics._regret import DiscountedGap
from gril_jax.planning import Plan
from gril_jax.planning._tabular._planner import Backups, TablePlan, best_of

_BATCH_BYTES = 2**27
_MOST_BRANCHES = 2**20


class Snapshot(NamedTuple):
    """A batch of runs before the action of step `t`. `runs.tallied[0]` is the class's posterior."""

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
        engine, batches = Engine.of(self._setup, self.label, Work(size, keeping_memory=True)), []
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
            runs = engine.fetch(state)
            if np.isneginf(runs.tallied[0].log_weights).all(axis=-1).any():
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
            shapes_of(rebranch, past.actor, layout(past).memory, 1, jax.random.key(0))
        self._branch = _branch.for_study(past)

    def futures(self, now: Snapshot, until: int) -> dict[str, Array]:
        """What the tally reads before step `until`, by (run, branch)."""
        runs = len(now.runs.stream)
        past, tally = windows((self._histories._setup, self._setup.tallies[0]), now.t)[0]
        grown = self._branch(past, tally, now.runs, np.int32(now.t), np.arange(self.branches))
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(grown))
        label, size = self._histories.label, runs * self.branches
        engine = self._engine = self._engine or Engine.of(
            self._setup, label, Work(size, keeping_memory=True)
        )
        (found,) = engine.readings(engine.resume(flat, now.t), [until - 1])
        return {name: x.reshape(runs, self.branches, *x.shape[1:]) for name, x in found.items()}


@jit
@partial(jax.vmap, in_axes=(None, None, 0, None, None))
@partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _branch(past: Setup, tally: Tally, run: Run, t: Index, number: Index) -> Run:
    """Future `number` of `run` at step `t`, with a random stream of its own."""
    stream = fold(fold(run.stream, jnp.asarray(t) + np.int64(Purpose.BRANCH << 32)), number)
    key, (posterior,) = key_for(stream, Purpose.BRANCH, t), run.tallied
    mixed = isinstance(tally, PosteriorObserver)
    truth = posterior.draw(split(key, 0))[1] if mixed else run.truth
    world = cast(Form, past.truths).world_of(posterior.filter, truth, split(key, 1))
    memory = past.actor.rebranch(run.memory, t, split(key, 2))
    tallied = (posterior if mixed else tally.start(world),)
    return Run(stream, truth, world, memory, tallied, run.fault)


def mean_and_noise(values: Array) -> tuple[Array, Array]:
    """Over the last axis: the mean, and its standard error."""
    spread = (values - values[..., :1]).std(axis=-1, ddof=1)
    return values.mean(axis=-1), spread / np.sqrt(values.shape[-1])


def value_gaps(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    discount: Discount,
    at: ArrayLike,
    runs: int | Sequence[int] = 256,
    branches: int = 256,
    seed: int = 0,
    truth: int | str = "prior",
    steps: float | None = None,
) -> xr.Dataset:
    """X_t = V*(h) − V^π(h) in the truth, for each run's history h before the action of step t.

    Each is the mean over `branches` futures of h. A future redraws whatever h does not fix: a
    hidden state, and the agent's private draws. An agent without `rebranch` is refused.

    Args:
        at: the steps t.
        runs: how many, or their numbers. They are the runs of `simulate` with the same `steps`.
        steps: by default the last of `at`.

    Returns:
        By (truth, run, t): `value_gap`; `noise`, its standard error from branching; and `bound`,
        the most by which the end of the futures and the plan's own error can have lowered it.
    """
    settings = {"discount": discount, "seed": seed, "truth": truth}
    with own_settings():
        histories = Histories(environments, agent, at=at, steps=steps, runs=runs, **settings)
        problem = histories.problem
        tally = DiscountedGap(problem.plan, StepWeights(problem.discount))
        brancher = Brancher(histories, tally, branches)

        def gaps(now: Snapshot) -> dict[str, Array]:
            until, lost = _end_of_future(problem, agent, now.t)
            gap, noise = mean_and_noise(brancher.futures(now, until)["gap"])
            return {"value_gap": gap, "noise": noise, "bound": _optimal(problem, now)[1] + lost}

        return histories.measure(gaps, brancher.branches)


def exceedance(gaps: xr.Dataset, delta: float) -> pd.DataFrame:
    """P(X_t > `delta`), from what `value_gaps` returned.

    Returns:
        The columns truth, t, mean, low, high, undecided and runs. `undecided` is the share of runs
        whose X_t is within two standard errors (and its bound) of `delta`. The 95% Clopper–Pearson
        interval counts those as below it for `low`, and as above it for `high`.
    """
    delta = _checks.number("delta", delta)
    if not isinstance(gaps, xr.Dataset) or not {"value_gap", "noise", "bound"} <= set(gaps):
        raise InputError("gaps must be what value_gaps returned")
    gap, margin, runs = gaps["value_gap"], 2 * gaps["noise"], gaps.sizes["run"]
    sure = (gap - margin > delta).sum("run")
    maybe = (gap + margin + gaps["bound"] > delta).sum("run")
    columns = {
        "mean": (gap > delta).mean("run"),
        "low": (sure.dims, clopper_pearson(sure.to_numpy(), runs)[0]),
        "high": (maybe.dims, clopper_pearson(maybe.to_numpy(), runs)[1]),
        "undecided": (maybe - sure) / runs,
    }
    return xr.Dataset(columns).to_dataframe().reset_index().assign(runs=runs)


def cesaro_gaps(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    discount: Discount,
    at: ArrayLike,
    samples: int = 32,
    runs: int | Sequence[int] = 64,
    branches: int = 32,
    seed: int = 0,
    truth: int | str = "prior",
) -> xr.Dataset:
    """Each run's (X_1 + ... + X_t) / t for t in `at`, from X at uniformly sampled steps.

    Each stretch between two steps of `at` gets `samples` steps, which all runs share; a shorter one
    is taken whole. The rest is as in `value_gaps`, with `cesaro_gap` for `value_gap`, and `noise`
    covering the sampling of steps as well as the branching.
    """
    ends = np.unique(_checks.integers("at", at, "C", "", low=1, high=_limits.STEPS))
    samples = _checks.integer("samples", samples, 2, _limits.CHECKPOINTS // len(ends))
    rng = np.random.default_rng(_checks.integer("seed", seed, 0, 2**63 - 1))
    lengths = np.diff(ends, prepend=0)
    chosen = [
        end - rng.choice(length, min(samples, length), replace=False)
        for end, length in zip(ends, lengths, strict=True)
    ]
    settings: dict[str, Any] = {"runs": runs, "branches": branches, "seed": seed, "truth": truth}
    gaps = value_gaps(
        environments, agent, discount=discount, at=np.hstack(chosen), steps=ends[-1], **settings
    )

    def summed(steps: Array, length: int) -> xr.Dataset:
        part, share = gaps.sel(t=steps), len(steps) / length
        # Sampling steps without replacement adds (1 − share) of their variance. That variance
        # includes the branching noise, and the second term restores the rest of the noise.
        between = part["value_gap"].var("t", ddof=1) if share < 1 else 0
        variance = ((1 - share) * between + share * (part["noise"] ** 2).mean("t")) / len(steps)
        sums = length * part[["value_gap", "bound"]].mean("t")
        return sums.assign(variance=length**2 * variance)

    totals = xr.concat(list(map(summed, chosen, lengths)), "t").cumsum("t")
    totals = totals.assign_coords(t=ends.astype(np.int64)).transpose("truth", "run", "t")
    columns = {
        "cesaro_gap": totals["value_gap"],
        "noise": totals["variance"] ** 0.5,
        "bound": totals["bound"],
    }
    return (xr.Dataset(columns) / totals["t"]).assign(member=gaps["member"])


def bayes_value(
    environments: EnvironmentClass,
    agents: Agent | Mapping[str, Agent],
    *,
    discount: Discount,
    runs: float = 4096,
    seed: int = 0,
) -> pd.DataFrame:
    """Each agent's normalised value at step 1, with the truth drawn from the prior.

    Returns:
        The columns agent, mean, stderr, low, high, bound and runs. `bound` is the most that ending
        the runs can have added to `mean`, and `low` includes it.
    """
    rows = []
    with own_settings():
        for label, agent in labelled(agents).items():
            settings = {"discount": discount, "runs": runs, "seed": seed}
            histories = Histories(environments, agent, at=1, steps=1, **settings)
            until, lost = _end_of_future(histories.problem, agent, 1)
            values = histories.measure(partial(_values, histories, until))["value"]
            mean, stderr, low, high, _ = (x.item() for x in estimate(values))
            rows.append((label, mean, stderr, low - lost, high, lost, values.sizes["run"]))
    return pd.DataFrame(rows, columns=["agent", "mean", "stderr", "low", "high", "bound", "runs"])


def _end_of_future(problem: Problem, agent: Agent, t: int) -> tuple[int, float]:
    """The first step that a future from `t` leaves out, and a bound on the value gap beyond."""
    until = min(t + lookahead(problem.discount, t, GAP_MASS), problem.last) + 1
    mass = problem.discount.remaining(t, until - t)
    return until, float(largest_gap(agent, problem, until) * mass)


def _values(histories: Histories, until: int, now: Snapshot) -> dict[str, Array]:
    """Each run's V* minus its discounted action gaps.

    This has the same mean as the run's discounted rewards, and less variance.
    """
    problem, runs = histories.problem, len(now.runs.stream)
    tally = DiscountedGap(problem.plan, StepWeights(problem.discount))
    engine = Engine.of(Setup(problem.form, histories.actor, (tally,)), histories.label, Work(runs))
    (found,) = engine.readings(engine.start(now.runs.stream, now.runs.truth), [until - 1])
    return {"value": _optimal(problem, now)[0] - found["gap"]}


def _optimal(problem: Problem, now: Snapshot) -> tuple[Array, Array]:
    """Each run's planned V*_t, and how far the true one can be above it."""
    plan, _ = windows(problem.plan, now.t)
    return jax.device_get(_value_and_error(plan, now.runs, np.int32(now.t)))


@jit
@partial(jax.vmap, in_axes=(None, 0, None))
def _value_and_error(plan: Plan, run: Run, t: Index) -> tuple[Real, Real]:
    values = plan.value(run.tallied[0].filter, t)
    return pick(values, run.truth), plan.error_bound(run.truth, run.world, t)


_STEPS_PER_CALL = 1024  # so that Python regains control, and can handle Ctrl-C


def recoverability_gaps(
    environments: EnvironmentClass, *, discount: Discount, at: ArrayLike
) -> xr.Dataset:
    """`sup_π |E^{π*} V*_t − E^π V*_t|` in each member, exactly, for MDPs and machines.

    A member is recoverable if this tends to 0, which no finite t decides.

    Returns:
        By (member, t): `recoverability_gap`, and by t the `bound` on its error from the plan's.
    """
    steps = np.unique(_checks.integers("at", at, "C", "", low=1, high=_limits.STEPS))
    experiment = Experiment.of(
        environments, Informed(), steps=steps[-1], discount=discount, checkpoints=steps
    )
    with own_settings():
        problem = Problem(experiment.environments, discount, experiment.steps)
        if not isinstance(problem.form, Tabular):
            raise InputError("the recoverability gap is known for mdps and machines, not pomdps")
        planner: Any = problem.plan
        gaps = np.stack([_recoverability(planner, t) for t in steps.tolist()], axis=-1)
        bound = np.full(len(steps), 2 * planner.bound)
    names = np.array(experiment.environments.names, dtype=object)
    return xr.Dataset(
        {"recoverability_gap": (("member", "t"), gaps), "bound": ("t", bound)},
        {"member": names, "t": steps.astype(np.int64)},
    )


def _recoverability(planner: Any, t: int) -> Float[np.ndarray, " M"]:
    """Each member's recoverability gap at step `t`.

    It backs V*_t up to step 1 under three policies: the one that minimises E V*_t, the member's
    optimal one, and the one that maximises it.
    """
    plan, _ = planner.window(before := max(t - 1, 1))  # at step 1 any values give a gap of 0
    means = np.stack([_onward(plan, np.int32(before))] * 3)
    while t > 1:
        plan, _ = planner.window(t - 1)
        first = max(int(plan.scale.first), t - _STEPS_PER_CALL)
        means, t = np.asarray(_back(plan, means, np.int32(first), np.int32(t))), first
    worst, optimal, best = np.sum(np.asarray(plan.form.initial) * means, axis=-1)
    return planner.units.size * np.maximum(optimal - worst, best - optimal)


_onward = jit(TablePlan.onward_at)


@tuned_jit
def _back(plan: TablePlan, means: Array, first: Index, stop: Index) -> Float[Array, "3 M S"]:
    backups = Backups.of(plan.form)

    def step(done: Index, means: Array) -> Array:
        t = stop - 1 - done
        worst, optimal, best = (backups.q(plan.form.onward(mean, t), t, 0.0) for mean in means)
        followed = jnp.sum(optimal.T * plan.policies(t), axis=-1)
        return jnp.stack([-best_of(-worst), followed, best_of(best)])

    return lax.fori_loop(0, stop - first, step, means)
