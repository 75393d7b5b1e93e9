"""The value gap X_t of single histories, and an agent's Bayes value."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from gril_jax._engine._driver import Engine, fetch
from gril_jax._kernels._reference import Run, Setup
from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index, Real, pick
from gril_jax._numerics._timelines import windows
from gril_jax._results._statistics._summary import estimate
from gril_jax._study._experiment import labelled
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.agents import Agent, Problem
from gril_jax.agents._protocol import largest_gap
from gril_jax.discounts import Discount
from gril_jax.discounts._discount import GAP_MASS, lookahead
from gril_jax.discounts._epochs import StepWeights
from gril_jax.envs import EnvironmentClass
from gril_jax.measures._histories import Brancher, Histories, Snapshot, mean_and_noise
from gril_jax.metrics._value_gap import DiscountedGap
from gril_jax.planning import Plan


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
    with jax.enable_x64(True):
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
        "low": xr.where(sure > 0, betaincinv(sure.clip(1), runs - sure + 1, 0.025), 0.0),
        "high": xr.where(maybe < runs, betaincinv(maybe + 1, (runs - maybe).clip(1), 0.975), 1.0),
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
    with jax.enable_x64(True):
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
    engine = Engine(Setup(problem.form, histories.actor, (tally,)), histories.label, runs)
    state = engine.advance(engine.start(now.runs.stream, now.runs.truth), until)
    return {"value": _optimal(problem, now)[0] - fetch(engine.read(state), runs)["gap"]}


def _optimal(problem: Problem, now: Snapshot) -> tuple[Array, Array]:
    """Each run's planned V*_t, and how far the true one can be above it."""
    plan, _ = windows(problem.plan, now.t)
    return jax.device_get(_value_and_error(plan, now.runs, np.int32(now.t)))


@jit
@partial(jax.vmap, in_axes=(None, 0, None))
def _value_and_error(plan: Plan, run: Run, t: Index) -> tuple[Real, Real]:
    values = plan.value(run.counts[0].filter, t)
    return pick(values, run.truth), plan.error_bound(run.truth, run.world, t)
