"""Means over runs, with their standard errors and 95% intervals."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import stdtrit

from gril_jax._results._dataset import checked, details_of, experiment_of, metrics_of, series_of
from gril_jax._support import _checks
from gril_jax._support._columns import Column

COLUMNS = ["agent", "truth", "metric", "t", "mean", "stderr", "low", "high", "runs"]
REGRETS = ("regret", "realised_regret")
ROUNDING = 4e-15  # of a regret, as a share of the totals whose difference it is
_SLAB = 2**23  # the most numbers that are read from a stored result at once


class Estimate(NamedTuple):
    """Each by (truth, t)."""

    mean: NDArray[np.float64]
    stderr: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def summarise(result: xr.Dataset) -> pd.DataFrame:
    """A tidy table with the columns agent, truth, metric, t, mean, stderr, low, high and runs.

    `low` and `high` are a 95% Student interval for the mean. If each member was the truth in turn,
    the regrets also have rows for the truth `worst`.
    """
    result = checked(result)
    truths, runs = result["truth"].to_numpy().tolist(), result.sizes["run"]
    has_worst = experiment_of(result)["truth"] == "each" and (
        len(truths) > 1 or _members(result) == 1
    )
    frames, series = [], series_of(result)
    for agent in result["agent"].to_numpy().tolist():
        for metric, (values, column) in series.items():
            found = estimate(values.sel(agent=agent))
            if np.isnan(found.mean).all():
                continue
            if column.slack in result:
                slack = estimate(result[column.slack].sel(agent=agent)).mean
                found = found._replace(high=found.high + slack)
            frames.append(tidy(result, agent, truths, metric, found))
            if has_worst and column.is_regret:
                frames.append(tidy(result, agent, ["worst"], metric, _worst(found, runs)))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=COLUMNS)


def compare(result: xr.Dataset, baseline: str | None = None) -> pd.DataFrame:
    """Each agent's metrics less a baseline's, in the form of `summarise`, with a column `baseline`.

    Agents meet the same truths and noise, so these intervals are usually far narrower than the
    agents' own. Each is a 95% interval on its own, with no allowance for how many there are.

    Args:
        result: what `simulate` or `load` returned.
        baseline: an agent's label; by default each agent is compared with every earlier one.
    """
    result = checked(result)
    agents, truths = (result[axis].to_numpy().tolist() for axis in ("agent", "truth"))
    pairs = list(itertools.combinations(agents, 2))
    if baseline is not None:
        _checks.choice("baseline", baseline, agents)
        pairs = [(baseline, agent) for agent in agents if agent != baseline]
    frames, series = [], series_of(result)
    for base, agent in pairs:
        for metric, values in ((k, x.values) for k, x in series.items() if x.column.compared):
            found = estimate(values.sel(agent=agent), values.sel(agent=base))
            if not np.isnan(found.mean).all():
                frames.append(tidy(result, agent, truths, metric, found).assign(baseline=base))
    columns = [COLUMNS[0], "baseline", *COLUMNS[1:]]
    return (
        pd.concat(frames, ignore_index=True)[columns] if frames else pd.DataFrame(columns=columns)
    )


def only(result: xr.Dataset, column: Column) -> xr.Dataset:
    """`result` without the metrics that a summary of `column` does not need."""
    return result.drop_vars(set(metrics_of(result)) - {column.name, column.slack})


@np.errstate(invalid="ignore")  # a metric may be infinite
def estimate(values: xr.DataArray, less: xr.DataArray | None = None) -> Estimate:
    """The mean over runs of `values`, or of its difference from `less`, run by run."""
    truths, runs, checkpoints = (values.sizes[axis] for axis in ("truth", "run", "t"))
    mean, stderr = np.full((2, truths, checkpoints), np.nan)
    rows = max(_SLAB // runs, 1)
    columns = max(rows // truths, 1)
    for row in range(0, truths, rows):
        for column in range(0, checkpoints, columns):
            cells = slice(row, row + rows), slice(column, column + columns)
            slab = _slab(values, *cells) - (0 if less is None else _slab(less, *cells))
            mean[cells] = slab.mean(axis=-1)
            if runs > 1:  # measured from the first run, so that equal runs give exactly 0
                stderr[cells] = (slab - slab[..., :1]).std(axis=-1, ddof=1) / np.sqrt(runs)
    margin = _quantile(runs, 0.05) * stderr
    return Estimate(mean, stderr, mean - margin, mean + margin)


def _members(result: xr.Dataset) -> int:
    return int(details_of(result)["class"]["members"] or 0)


def _slab(values: xr.DataArray, truths: slice, checkpoints: slice) -> NDArray[np.float64]:
    part = values.isel(truth=truths, t=checkpoints).compute()
    return np.ascontiguousarray(part.transpose("truth", "t", "run").to_numpy())


def _quantile(runs: int, alpha: float) -> Any:
    return stdtrit(runs - 1, 1 - alpha / 2) if runs > 1 else np.nan


def _worst(each: Estimate, runs: int) -> Estimate:
    """The largest mean is biased upward, so its interval comes from Bonferroni intervals."""
    extra = (_quantile(runs, 0.05 / len(each.mean)) - _quantile(runs, 0.05)) * each.stderr
    worst = each.mean.argmax(axis=0, keepdims=True)
    return Estimate(
        mean=np.take_along_axis(each.mean, worst, axis=0),
        stderr=np.take_along_axis(each.stderr, worst, axis=0),
        low=(each.low - extra).max(axis=0, keepdims=True),
        high=(each.high + extra).max(axis=0, keepdims=True),
    )


def tidy(
    result: xr.Dataset, agent: str, truths: list[str], metric: str, found: Estimate
) -> pd.DataFrame:
    t = result["t"].to_numpy()
    labels = {"agent": agent, "truth": np.repeat(truths, len(t)), "metric": metric}
    figures = {name: column.ravel() for name, column in found._asdict().items()}
    return pd.DataFrame(
        labels | {"t": np.tile(t, len(truths))} | figures | {"runs": len(result.run)}
    )


def intervals(rows: pd.DataFrame) -> dict[str, str]:
    """Each metric's as text, for one agent, truth and step. A regret within rounding is 0."""
    total = rows.loc[rows["metric"] == "total_reward", "mean"].abs().sum()
    return {
        row.metric: interval(
            row.mean, row.low, row.high, ROUNDING * total * (row.metric in REGRETS)
        )
        for row in rows.itertuples()
    }


def interval(mean: float, low: float, high: float, rounding: float = 0) -> str:
    """As text, with the digits that the interval's width warrants."""
    width = high - low
    if not math.inf > width > max(1e-9 * abs(mean), rounding):
        return "0" if abs(mean) <= rounding else f"{mean:,.10g}"
    digits = 1 - math.floor(math.log10(width))
    style = f"z,.{max(digits, 0)}f"
    if not -12 < digits < 9:
        style = f".{digits + math.floor(math.log10(max(abs(low), abs(high)))) + 1}g"
    return f"{mean:{style}} [{low:{style}}, {high:{style}}]"
