"""Tables of means, differences, growth exponents and tails."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gril_jax._base import _checks
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, shown
from gril_jax._results import _dataset
from gril_jax._results._dataset import AXES, Values
from gril_jax._results._statistics import _intervals
from gril_jax._results._statistics._intervals import Estimate, Flags, Moments
from gril_jax._results._statistics._sample import Sample, moments_of
from gril_jax._results._statistics._sums import MOST_PAIRED, PowerSums

_COLUMNS = ["agent", "truth", "metric", "t", "mean", "stderr", "low", "high", "runs", "doubtful"]
_SUMMARY_COLUMNS = [*_COLUMNS, "worst_truth"]
_PAIRED_COLUMNS = ["agent", "baseline", *_COLUMNS[1:]]

Baseline = str | Mapping[str, Any]
_Points = list[tuple[Values, xr.Dataset]]


def summarise(result: xr.Dataset) -> pd.DataFrame:
    """Rows of agent, truth, metric, t, mean, stderr, low, high, runs, doubtful and worst_truth.

    `low` and `high` are a 95% interval for the mean, corrected for skew, or binomial where the runs
    are all 0 or 1. `doubtful` is true where it cannot be trusted. If each member was the truth in
    turn, the regrets also have rows for the truth `worst`, whose `worst_truth` names that member.
    A sweep adds a column for each swept key.
    """
    return _dataset.at_each_point(result, lambda point: summary_of(Sample(point)))


def summary_of(sample: Sample) -> pd.DataFrame:
    result, variables, facts = sample.result, sample.variables, sample.facts
    agents, truths = (result[axis].to_numpy().tolist() for axis in ("agent", "truth"))
    has_worst = _dataset.experiment_of(result)["truth"] == "each" and (
        len(truths) > 1 or _dataset.details_of(result)["class"]["members"] == 1
    )
    frames = []
    for metric, (_, column, entries) in variables.items():
        each = sample.moments(metric)
        slack = sample.moments(column.slack).mean if column.slack in variables else 0
        found = facts.estimate(each, column, [agents])
        found = found._replace(high=found.high + slack)
        frames.append(_tidy(result, found, entries, each.runs, agent=agents))
        if has_worst and column.is_regret:
            widened = facts.estimate(each, column, [agents], 0.05 / len(truths))
            worst = _intervals.worst_of(
                each, widened._replace(high=widened.high + slack), found.doubtful
            )
            rows = _tidy(result, worst, entries, each.runs, each.mean.argmax(axis=-2), agent=agents)
            frames.append(rows.assign(worst_truth=rows["truth"], truth="worst"))
    return _joined(
        [x.assign(worst_truth=x.get("worst_truth", "")) for x in frames], _SUMMARY_COLUMNS
    )


def compare(result: xr.Dataset, baseline: Baseline | None = None) -> pd.DataFrame:
    """Each agent's metrics less a baseline's, in the form of `summarise`, with a column `baseline`.

    Agents meet the same truths and noise, so these intervals are usually far narrower than the
    agents' own. Each is a 95% interval on its own, with no allowance for how many there are.

    Args:
        result: what `simulate` or `load` returned.
        baseline: an agent's label; by default each agent is compared with every earlier one. For a
            sweep it may be swept values, as in `{"discount.gamma": 0.9}`: each agent is then
            compared with itself at those values, over the runs and checkpoints that both have, and
            for `recent_regret` only where the checkpoint before is the same too. A
            sweep of a lone agent is by default compared with its first point.
    """
    points = list(_dataset.points_of(result))
    agents = np.atleast_1d(result["agent"]).tolist()
    if baseline is None and len(agents) == 1 < len(points):
        baseline = points[0][0]
    if isinstance(baseline, Mapping):
        _check_values(baseline, _dataset.keys_of(result), points)
        return _dataset.with_keys(_across_points(points, dict(baseline)))
    if baseline is not None:
        _checks.choice("baseline", baseline, agents)
    return _dataset.with_keys(
        (values, _between_agents(Sample(point), baseline)) for values, point in points
    )


def usual_differences(sample: Sample) -> pd.DataFrame:
    """Of every pair of agents, or if they are many, of each from the first."""
    agents = sample.result["agent"].to_numpy().tolist()
    return _between_agents(sample, None if len(agents) <= MOST_PAIRED else agents[0])


def _between_agents(sample: Sample, baseline: str | None) -> pd.DataFrame:
    agents = sample.result["agent"].to_numpy().tolist()
    every_pair = itertools.combinations(range(len(agents)), 2)
    pairs = list(every_pair) if baseline is None else _pairs(agents, baseline)
    summed = {*sample.sums.pairs, *(x[::-1] for x in sample.sums.pairs)} if sample.sums else set()
    frames = []
    # Pairs that were not summed rest on the kept runs, so they are taken apart from the others.
    for in_sums in True, False:
        places = np.flatnonzero([(pair in summed) == in_sums for pair in pairs])
        some = [pairs[place] for place in places]
        bases, others = ([agents[pair[side]] for pair in some] for side in (0, 1))
        for name, (_, column, entries) in sample.variables.items() if some else ():
            if column.compared:
                moments = sample.differences(name, some)
                found = sample.facts.estimate(moments, column, [bases, others])
                rows = _tidy(
                    sample.result, found, entries, moments.runs, agent=others, baseline=bases
                )
                frames.append(rows.set_axis(places[rows.index]))
    return _joined(frames, _PAIRED_COLUMNS)


def _pairs(agents: list[str], baseline: str | None) -> list[tuple[int, int]]:
    """The baseline's index with each other agent's. A point of a sweep may lack the baseline."""
    bases = [place for place, agent in enumerate(agents) if agent == baseline]
    return [(base, other) for base in bases for other in range(len(agents)) if other != base]


def _check_values(baseline: Mapping[str, Any], keys: list[str], points: _Points) -> None:
    if not (keys and baseline):
        raise InputError(
            f"baseline is {shown(baseline)}; it must be an agent's label, or values of a sweep"
        )
    for key, value in baseline.items():
        _checks.choice("swept key", key, keys)
        if value not in (known := list(dict.fromkeys(values[key] for values, _ in points))):
            raise InputError(f"baseline has {key} = {shown(value)}; the sweep has {shown(known)}")


def _across_points(points: _Points, baseline: Values) -> Iterator[tuple[Values, pd.DataFrame]]:
    results = {tuple(values.values()): point for values, point in points}
    for values, point in points:
        base = results.get(tuple((values | baseline).values()), point)
        frames = (
            [] if base is point else list(_differences(point, base, _dataset.described(baseline)))
        )
        yield values, _joined(frames, _PAIRED_COLUMNS)


def _differences(result: xr.Dataset, base: xr.Dataset, name: str) -> Iterator[pd.DataFrame]:
    """`result` minus `base`, run by run. The uncertainty of each optimum widens the interval."""
    result, base = map(_dataset.without_sums, (result, base))
    both_facts = Sample(result).facts, Sample(base).facts
    same_windows = [end for _, end in _windows(result) & _windows(base)]
    result, base = xr.align(result, base, join="inner", copy=False)
    if not all(result.sizes[axis] for axis in AXES):
        return
    agents, t = result["agent"].to_numpy().tolist(), result["t"].to_numpy()
    variables, others = _dataset.variables_of(result), _dataset.variables_of(base)
    for metric, (values, column, entries) in variables.items():
        if column.compared and metric in others:
            moments = moments_of(values, less=others[metric].values)
            found, again = (x._replace(t=t).estimate(moments, column, [agents]) for x in both_facts)
            above, below = (
                moments_of(x[column.slack].values).mean if column.slack in x else 0
                for x in (variables, others)
            )
            found = found._replace(
                low=np.minimum(found.low, again.low) - below,
                high=np.maximum(found.high, again.high) + above,
                doubtful=found.doubtful | again.doubtful,
            )
            rows = _tidy(
                result, found, entries, moments.runs, agent=agents, baseline=[name] * len(agents)
            )
            yield rows[rows["t"].isin(same_windows)] if metric == "recent_regret" else rows


def _windows(result: xr.Dataset) -> set[tuple[int, int]]:
    """Each of the study's checkpoints with the one before, even if a selection lacks that."""
    return set(itertools.pairwise([0, *_dataset.experiment_of(result)["checkpoints"]]))


def growth_exponent(
    result: xr.Dataset, *, since: float | None = None, metric: str = "regret"
) -> pd.DataFrame:
    """The least-squares slope of log mean `metric` against log t: 1 for linear growth.

    It describes the checkpoints from `since` on, by default those of the last tenfold of steps, and
    no limit. The 95% interval is by the delta method over runs, so it allows for checkpoints of one
    run being correlated. Where a mean is not above 0 there is no slope, and the row holds NaN.

    Returns:
        The columns agent, truth, mean, stderr, low, high, runs and doubtful.
    """
    return _dataset.at_each_point(result, lambda point: _exponents(point, since, metric))


@np.errstate(invalid="ignore")  # a metric may be infinite
def _exponents(result: xr.Dataset, since: float | None, metric: str) -> pd.DataFrame:
    values = _dataset.entry_of(result, metric)
    since = float(result["t"].max()) / 10 if since is None else _checks.number("since", since, 0)
    values = values.sel(t=result["t"] >= since)
    if values.sizes["t"] < 2:
        raise InputError(f"a slope needs two checkpoints from step {since:g} on; there are fewer")
    logs = np.log(values["t"].to_numpy())
    weights = (logs - logs.mean()) / np.sum((logs - logs.mean()) ** 2)
    frames = []
    for agent in result["agent"].to_numpy().tolist():
        curves = values.sel(agent=agent)
        means = estimate(curves).mean
        means = np.where(means > 0, means, np.nan)
        # To first order, each run moves the slope by its relative distance from the mean curve.
        slopes = np.log(means) @ weights[:, None]
        for c, weight in enumerate(weights):
            runs = curves.variable.isel(t=c).compute().transpose("truth", "run").to_numpy()
            slopes = slopes + weight * (runs / means[:, [c]] - 1)
        found = estimate(xr.DataArray(slopes, dims=("truth", "run")))
        columns = {name: column[:, 0] for name, column in found._asdict().items()}
        frames.append(pd.DataFrame({"agent": agent, "truth": result["truth"], **columns}))
    table = pd.concat(frames, ignore_index=True)
    table.insert(len(table.columns) - 1, "runs", result.sizes["run"])
    return table


def tails(
    result: xr.Dataset, metric: str = "realised_regret", *, levels: Sequence[float] = (0.9,)
) -> pd.DataFrame:
    """Rows of agent, truth, t, statistic, level, value, low, high, doubtful and runs.

    `statistic` is "quantile", or "cvar": the mean of the largest 1 − `level` of the runs. `low` and
    `high` are a 95% interval. A quantile's holds for any law, and is infinite at an end that the
    runs are too few to bound. It uses only the runs that were kept.
    """
    return _dataset.at_each_point(result, lambda point: _tails(point, metric, levels))


def _tails(result: xr.Dataset, metric: str, levels: Sequence[float]) -> pd.DataFrame:
    values = _dataset.entry_of(result, metric)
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
    columns = ["agent", "truth", "t", "statistic", "level", "value", "low", "high", "doubtful"]
    return pd.DataFrame(rows, columns=columns).assign(runs=result.sizes["run"])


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
    terms = quantile + np.maximum(runs - quantile, 0) / (1 - level)
    mean, _, low, high, doubtful = (
        x.item() for x in Moments.of(PowerSums.of(terms[None])).estimate()
    )
    return mean, low, high, bool(doubtful or len(runs) * (1 - level) < 10)


def for_stopping(sample: Sample, metric: str, baseline: str | None) -> tuple[Estimate, Flags]:
    """Each agent's estimate, or its difference from a `baseline`, and whether it is exact.

    A sample that has missed a tail gives a narrow interval, and a stopping rule would favour such
    samples. So here an interval is in doubt unless its variance rests on 30 effective runs, not 10.
    """
    agents = sample.result["agent"].to_numpy().tolist()
    column, pairs = _dataset.columns_of(sample.result)[metric], _pairs(agents, baseline)
    moments = sample.differences(metric, pairs) if pairs else sample.moments(metric)
    facts = sample.facts._replace(caution=3)
    sides = np.array(agents)[np.transpose(pairs)] if pairs else [agents]
    return facts.estimate(moments, column, sides), facts.is_exact(column, sides)


def only_metric(result: xr.Dataset, column: Column) -> xr.Dataset:
    """`result` without the metrics that a summary of `column` does not need."""
    return result.drop_vars(
        set(_dataset.metrics_of(result)) - {column.name, column.slack, column.finished}
    )


def estimate(values: xr.DataArray, less: xr.DataArray | None = None) -> Estimate:
    """For one agent: the mean over runs of `values`, or of its difference from `less`."""
    return Estimate(*(x[0, 0] for x in moments_of(values, less=less).estimate()))


def _tidy(
    result: xr.Dataset,
    found: Estimate,
    entries: list[str],
    runs: int,
    truths: NDArray[np.intp] | None = None,
    **labels: list[str],
) -> pd.DataFrame:
    """`found` as rows, indexed by its second axis, which the `labels` name.

    An agent that lacks an entry, so that its means are all NaN, gets no rows for it. `truths`
    gives each row's truth, by its index, if `found` has only one for each.
    """
    entry, place, truth, c = np.indices(found.mean.shape).reshape(4, -1)
    truth = truth if truths is None else truths.ravel()
    named = {key: np.array(names, dtype=object)[place] for key, names in labels.items()}
    named["truth"] = result["truth"].to_numpy().astype(object)[truth]
    named |= {"metric": np.array(entries, dtype=object)[entry], "t": result["t"].to_numpy()[c]}
    figures = {name: column.ravel() for name, column in found._asdict().items()}
    frame = pd.DataFrame(named | figures | {"runs": runs}, place)
    return frame[np.asarray(~np.isnan(found.mean).all(axis=(2, 3)))[entry, place]]


def _joined(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    if not frames:
        return pd.DataFrame(columns=columns)
    return pd.concat(frames).sort_index(kind="stable", ignore_index=True)[columns]
