"""Means, quantiles and tail means over runs, with their 95% intervals."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from gril_jax._core import _checks
from gril_jax._core._columns import Column
from gril_jax._core._errors import InputError
from gril_jax._results._dataset import (
    AXES,
    details_of,
    experiment_of,
    metrics_of,
    notices_in,
    series_of,
)
from gril_jax._results._points import at_each_point
from gril_jax._results._statistics._intervals import (
    FEWEST_EFFECTIVE,
    Estimate,
    Flags,
    Moments,
    PowerSums,
    undrawn_mass,
    worst_of,
)

_COLUMNS = ["agent", "truth", "t", "statistic", "level", "value", "low", "high", "doubtful"]


def tails(
    result: xr.Dataset, metric: str = "realised_regret", *, levels: Sequence[float] = (0.9,)
) -> pd.DataFrame:
    """Rows of agent, truth, t, statistic, level, value, low, high and doubtful.

    `statistic` is "quantile", or "cvar": the mean of the largest 1 − `level` of the runs. `low` and
    `high` are a 95% interval. A quantile's holds for any law, and is infinite at an end that the
    runs are too few to bound.
    """
    return at_each_point(result, lambda point: _tails(point, metric, levels))


def _tails(result: xr.Dataset, metric: str, levels: Sequence[float]) -> pd.DataFrame:
    series = series_of(result)
    values = series[_checks.choice("metric", metric, series)].values
    if metric == "expected_regret":
        raise InputError("one run's expected_regret means nothing; use realised_regret")
    shares = np.atleast_1d(_checks.array("levels", levels, "K", ""))
    _checks.require("levels", shares, (shares > 0) & (shares < 1), "it must be between 0 and 1")
    rows = []
    for agent, truth, t in itertools.product(
        *(result[x].to_numpy() for x in ("agent", "truth", "t"))
    ):
        runs = np.sort(values.sel(agent=agent, truth=truth, t=t).to_numpy())
        for level in () if np.isnan(runs).all() else shares.tolist():
            quantile = _quantile(runs, level)
            rows += [(agent, truth, t, "quantile", level, *quantile)]
            rows += [(agent, truth, t, "cvar", level, *_cvar(runs, level, quantile[0]))]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _quantile(runs: NDArray[np.float64], level: float) -> tuple[float, float, float, bool]:
    """A quantile and its interval. The number of sorted `runs` below the true one is binomial."""
    from scipy.stats import binom  # slow to import

    first, last = binom.ppf([0.025, 0.975], len(runs), level).astype(int)
    low, high = np.r_[-np.inf, runs, np.inf][[first, last + 1]]
    value = np.quantile(runs, level, method="inverted_cdf")
    return float(value), low, high, bool(first == 0 or last == len(runs))


@np.errstate(invalid="ignore")
def _cvar(
    runs: NDArray[np.float64], level: float, quantile: float
) -> tuple[float, float, float, bool]:
    """The mean of q + max(x − q, 0) / (1 − `level`). An error in q hardly moves it."""
    terms, sums = quantile + np.maximum(runs - quantile, 0) / (1 - level), PowerSums(1)
    sums.add(..., terms[:, None], is_first=True)
    mean, _, low, high, doubtful = (x.item() for x in sums.moments(len(runs)).estimate())
    return mean, low, high, bool(doubtful or len(runs) * (1 - level) < 10)


COLUMNS = ["agent", "truth", "metric", "t", "mean", "stderr", "low", "high", "runs", "doubtful"]
REGRETS = ("regret", "realised_regret", "expected_regret")
_FIXED_FOR_INFORMED = ("regret", "expected_regret", "optimal_actions", "value_gap")
_SLAB = 2**20  # the most numbers that are read from a stored result at once


def summarise(result: xr.Dataset) -> pd.DataFrame:
    """A tidy table of agent, truth, metric, t, mean, stderr, low, high, runs and doubtful.

    `low` and `high` are a 95% interval for the mean, corrected for skew, or binomial where the runs
    are all 0 or 1. `doubtful` is true where it cannot be trusted. If each member was the truth in
    turn, the regrets also have rows for the truth `worst`. A sweep adds a column for each swept
    key.
    """
    return at_each_point(result, _summarise)


def _summarise(result: xr.Dataset) -> pd.DataFrame:
    agents, truths = (result[axis].to_numpy().tolist() for axis in ("agent", "truth"))
    has_worst = experiment_of(result)["truth"] == "each" and (
        len(truths) > 1 or details_of(result)["class"]["members"] == 1
    )
    frames, series, facts = [], series_of(result), StudyFacts.of(result)
    moments = {metric: moments_of(x.values) for metric, x in series.items()}
    for metric, (_, column) in series.items():
        each = moments[metric]
        slack = moments[column.slack].mean if column.slack in moments else 0
        found = facts.estimate(each, column, [agents])
        frames.append(
            tidy(result, {"agent": agents}, truths, metric, found._replace(high=found.high + slack))
        )
        if has_worst and column.is_regret:
            widened = facts.estimate(each, column, [agents], 0.05 / len(truths))
            worst = worst_of(each, widened._replace(high=widened.high + slack), found.doubtful)
            frames.append(tidy(result, {"agent": agents}, ["worst"], metric, worst))
    return joined(frames, COLUMNS)


def for_stopping(result: xr.Dataset, metric: str, baseline: str | None) -> tuple[Estimate, Flags]:
    """Each agent's estimate, or its difference from a `baseline`, and whether it is exact.

    A sample that has missed a tail gives a narrow interval, and a stopping rule would favour such
    samples. So here an interval is in doubt unless its variance rests on 30 effective runs, not 10.
    """
    agents, (values, column) = result["agent"].to_numpy().tolist(), series_of(result)[metric]
    pairs = [(agents.index(baseline), i) for i, x in enumerate(agents) if baseline not in (None, x)]
    moments, facts = moments_of(values, pairs), StudyFacts.of(result)._replace(caution=3)
    sides = np.array(agents)[np.transpose(pairs)] if pairs else [agents]
    return facts.estimate(moments, column, sides), facts.is_exact(column, sides)


def only_metric(result: xr.Dataset, column: Column) -> xr.Dataset:
    """`result` without the metrics that a summary of `column` does not need."""
    return result.drop_vars(set(metrics_of(result)) - {column.name, column.slack, column.finished})


def estimate(values: xr.DataArray, less: xr.DataArray | None = None) -> Estimate:
    """For one agent: the mean over runs of `values`, or of its difference from `less`."""
    return Estimate(*(x[0] for x in moments_of(values, less=less).estimate()))


@np.errstate(invalid="ignore")  # a metric may be infinite
def moments_of(
    values: xr.DataArray,
    pairs: Sequence[tuple[int, int]] | None = None,
    less: xr.DataArray | None = None,
) -> Moments:
    """The moments over runs for each agent, or for each of the `pairs` second minus first."""
    agents, truths, runs, checkpoints = (values.sizes.get(axis, 1) for axis in AXES)
    sums = PowerSums(len(pairs or range(agents)), truths, checkpoints)
    size = min(runs, 2 ** (max(_SLAB // (agents * checkpoints), 1).bit_length() - 1))
    rows = max(_SLAB // (agents * checkpoints * size), 1)
    for row, run in itertools.product(range(0, truths, rows), range(0, runs, size)):
        place = {"truth": slice(row, row + rows), "run": slice(run, run + size)}
        slab = _slab(values, place) if less is None else _slab(values, place) - _slab(less, place)
        for start in range(0, len(sums.first), agents):
            cells = slice(start, start + agents), place["truth"]
            bases, others = np.transpose(pairs[cells[0]]) if pairs else (0, 0)
            part = slab[others] - slab[bases] if pairs else slab
            sums.add(cells, part, is_first=run == 0)
    found = sums.moments(runs)
    if not pairs and less is None:
        return found
    own = moments_of(values).event
    one, other = own[np.array(pairs).T] if less is None else (own, moments_of(less).event)
    return found._replace(event=np.where(one == other, one, np.nan), paired=True)


class StudyFacts(NamedTuple):
    """What is known about a study beyond its runs' values, and bears on their intervals."""

    t: NDArray[Any]
    ordinary: float  # the size of a typical reward
    span: float  # the largest reward minus the least
    undrawn: float  # the prior mass of rare members that no run drew
    missing_outcomes: list[str]  # the agents whose runs missed rare outcomes that matter
    informed: list[str]  # the agents that know the truth
    deterministic: list[str]  # those with no randomness, if runs met every truth
    caution: int = 1  # multiplies the effective runs that an interval needs

    @classmethod
    def of(cls, result: xr.Dataset) -> "StudyFacts":
        details = details_of(result)
        low, high = details["class"].get("reward_range", (0, 1))
        undrawn = 0.0
        if "prior" in details and "member" in result:
            undrawn = undrawn_mass(np.array(details["prior"]), result["member"].to_numpy())
        missing = [x.agent for x in notices_in(details) if x.agent and x.kind == "rare_outcomes"]
        ordinary = details["class"].get("ordinary_reward", 0)
        informed, deterministic = details["know_truth"], details["deterministic"]
        if deterministic and len(np.unique(result.get("member", 0))) < details["possible_truths"]:
            deterministic = []
        t = result["t"].to_numpy()
        return cls(t, ordinary, high - low, undrawn, missing, informed, deterministic)

    def is_exact(self, column: Column, agents: ArrayLike) -> Flags:
        """Whether runs that all agree show the only value, rather than miss a rare one.

        `agents` has a row of labels, or for differences a row for each side.
        """
        known = self.deterministic + self.informed * (column.name in _FIXED_FOR_INFORMED)
        return np.asarray(np.isin(agents, known).all(axis=0))[:, None, None]

    def estimate(
        self, moments: Moments, column: Column, agents: ArrayLike, alpha: float = 0.05
    ) -> Estimate:
        """The interval is also in doubt if undrawn members could move the mean by a half-width."""
        in_rewards = column.is_regret or column.name == "total_reward"
        # The variance of expected_regret comes from rare runs, so it needs twice as many.
        fewest = self.caution * FEWEST_EFFECTIVE * (2 if column.name == "expected_regret" else 1)
        exact = self.is_exact(column, agents) | (column.name in REGRETS)  # a regret is no event
        found = moments.estimate(alpha, 1e-12 * self.t * self.ordinary * in_rewards, fewest, exact)
        if column.is_share and not moments.paired:
            found = found._replace(low=found.low.clip(0, 1), high=found.high.clip(0, 1))
        # A binomial interval holds for any count, unless the runs have yet to show larger values.
        doubtful = found.doubtful & ((moments.event != 1) | in_rewards | (moments.runs < 2))
        stake = 1 if column.is_share else self.t * (self.span if in_rewards else 1)
        doubtful |= self.undrawn * stake > (found.high - found.low) / 2
        suspect = np.isin(agents, self.missing_outcomes)[..., None, None].any(axis=0)
        return found._replace(doubtful=doubtful | suspect & in_rewards)


def _slab(values: xr.DataArray, place: dict[str, slice]) -> NDArray[np.float64]:
    part = values.variable.isel(place).compute()
    part = part if "agent" in part.dims else part.set_dims(["agent", *part.dims])
    return np.ascontiguousarray(part.transpose(*AXES).to_numpy(), float)


def tidy(
    result: xr.Dataset,
    labels: dict[str, list[str]],
    truths: list[str],
    metric: str,
    found: Estimate,
) -> pd.DataFrame:
    """`found` as rows, indexed by its first axis. An entry that is all NaN gets no rows."""
    place, truth, c = np.indices(found.mean.shape).reshape(3, -1)
    named = {key: np.array(names, dtype=object)[place] for key, names in labels.items()}
    named |= {"truth": np.array(truths, dtype=object)[truth], "t": result["t"].to_numpy()[c]}
    figures = {name: column.ravel() for name, column in found._asdict().items()}
    frame = pd.DataFrame(named | figures | {"metric": metric, "runs": result.sizes["run"]}, place)
    return frame[np.asarray(~np.isnan(found.mean).all(axis=(1, 2)))[place]]


def joined(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    if not frames:
        return pd.DataFrame(columns=columns)
    return pd.concat(frames).sort_index(kind="stable", ignore_index=True)[columns]
