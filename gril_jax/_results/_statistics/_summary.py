"""Means over runs, with their standard errors and 95% intervals."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import stdtrit

from gril_jax._results._dataset import (
    AXES,
    checked,
    details_of,
    experiment_of,
    metrics_of,
    series_of,
)
from gril_jax._support import _checks
from gril_jax._support._columns import Column

COLUMNS = ["agent", "truth", "metric", "t", "mean", "stderr", "low", "high", "runs"]
REGRETS = ("regret", "realised_regret")
ROUNDING = 4e-15  # of a regret, as a share of the totals whose difference it is
_SLAB = 2**20  # the most numbers that are read from a stored result at once


class Estimate(NamedTuple):
    """Each by (truth, t), and perhaps first by agent."""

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
    agents, truths = (result[axis].to_numpy().tolist() for axis in ("agent", "truth"))
    has_worst = experiment_of(result)["truth"] == "each" and (
        len(truths) > 1 or _members(result) == 1
    )
    frames, series = [], series_of(result)
    estimates = {metric: _estimates(x.values) for metric, x in series.items()}
    for metric, (_, column) in series.items():
        found = estimates[metric]
        if column.slack in estimates:
            found = found._replace(high=found.high + estimates[column.slack].mean)
        frames.append(_tidy(result, {"agent": agents}, truths, metric, found))
        if has_worst and column.is_regret:
            worst = _worst(found, result.sizes["run"])
            frames.append(_tidy(result, {"agent": agents}, ["worst"], metric, worst))
    return _joined(frames, COLUMNS)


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
    pairs = list(itertools.combinations(range(len(agents)), 2))
    if baseline is not None:
        base = agents.index(_checks.choice("baseline", baseline, agents))
        pairs = [(base, other) for other in range(len(agents)) if other != base]
    labels = {
        key: [agents[pair[i]] for pair in pairs] for i, key in enumerate(["baseline", "agent"])
    }
    frames = [
        _tidy(result, labels, truths, metric, _estimates(values, pairs))
        for metric, (values, column) in series_of(result).items()
        if column.compared and pairs
    ]
    return _joined(frames, [COLUMNS[0], "baseline", *COLUMNS[1:]])


def only(result: xr.Dataset, column: Column) -> xr.Dataset:
    """`result` without the metrics that a summary of `column` does not need."""
    return result.drop_vars(set(metrics_of(result)) - {column.name, column.slack})


def estimate(values: xr.DataArray, less: xr.DataArray | None = None) -> Estimate:
    """For one agent: the mean over runs of `values`, or of its difference from `less`."""
    return Estimate(*(x[0] for x in _estimates(values, less=less)))


@np.errstate(invalid="ignore")  # a metric may be infinite
def _estimates(
    values: xr.DataArray,
    pairs: Sequence[tuple[int, int]] | None = None,
    less: xr.DataArray | None = None,
) -> Estimate:
    """For each agent, or for each of the `pairs` the second less the first, in one pass.

    Sums are measured from the first run, so that equal runs give a standard error of exactly 0.
    """
    agents, truths, runs, checkpoints = (values.sizes.get(axis, 1) for axis in AXES)
    first, sums, squares = np.zeros((3, len(pairs or range(agents)), truths, checkpoints))
    size = min(runs, 2 ** (max(_SLAB // (agents * checkpoints), 1).bit_length() - 1))
    rows = max(_SLAB // (agents * checkpoints * size), 1)
    for row, run in itertools.product(range(0, truths, rows), range(0, runs, size)):
        place = {"truth": slice(row, row + rows), "run": slice(run, run + size)}
        slab = _slab(values, place) if less is None else _slab(values, place) - _slab(less, place)
        for start in range(0, len(first), agents):
            cells = slice(start, start + agents), place["truth"]
            bases, others = np.transpose(pairs[cells[0]]) if pairs else (0, 0)
            part = slab[others] - slab[bases] if pairs else slab
            if run == 0:
                first[cells] = np.where(np.isfinite(part[:, :, 0]), part[:, :, 0], 0)
            apart = part - first[cells][:, :, None]
            sums[cells] += apart.sum(axis=2)
            squares[cells] += np.einsum("atrc,atrc->atc", apart, apart)
    mean = first + sums / runs
    stderr = np.sqrt(np.maximum(squares - sums**2 / runs, 0) / (runs * (runs - 1) or np.nan))
    margin = _quantile(runs, 0.05) * stderr
    return Estimate(mean, stderr, mean - margin, mean + margin)


def _members(result: xr.Dataset) -> int:
    return int(details_of(result)["class"]["members"] or 0)


def _slab(values: xr.DataArray, place: dict[str, slice]) -> NDArray[np.float64]:
    part = values.variable.isel(place).compute()
    part = part if "agent" in part.dims else part.set_dims(["agent", *part.dims])
    return np.ascontiguousarray(part.transpose(*AXES).to_numpy(), float)


def _quantile(runs: int, alpha: float) -> Any:
    return stdtrit(runs - 1, 1 - alpha / 2) if runs > 1 else np.nan


def _worst(each: Estimate, runs: int) -> Estimate:
    """The largest mean is biased upward, so its interval comes from Bonferroni intervals."""
    extra = (_quantile(runs, 0.05 / each.mean.shape[1]) - _quantile(runs, 0.05)) * each.stderr
    worst = each.mean.argmax(axis=1, keepdims=True)
    return Estimate(
        mean=np.take_along_axis(each.mean, worst, axis=1),
        stderr=np.take_along_axis(each.stderr, worst, axis=1),
        low=(each.low - extra).max(axis=1, keepdims=True),
        high=(each.high + extra).max(axis=1, keepdims=True),
    )


def _tidy(
    result: xr.Dataset,
    labels: dict[str, list[str]],
    truths: list[str],
    metric: str,
    found: Estimate,
) -> pd.DataFrame:
    """Its index is the place along `found`'s first axis. One that is all NaN gets no rows."""
    place, truth, c = np.indices(found.mean.shape).reshape(3, -1)
    named = {key: np.array(names, dtype=object)[place] for key, names in labels.items()}
    named |= {"truth": np.array(truths, dtype=object)[truth], "t": result["t"].to_numpy()[c]}
    figures = {name: column.ravel() for name, column in found._asdict().items()}
    frame = pd.DataFrame(named | figures | {"metric": metric, "runs": result.sizes["run"]}, place)
    return frame[np.asarray(~np.isnan(found.mean).all(axis=(1, 2)))[place]]


def _joined(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    if not frames:
        return pd.DataFrame(columns=columns)
    return pd.concat(frames).sort_index(kind="stable", ignore_index=True)[columns]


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
