"""What a figure shows: a summary's rows as curves, against the step or against a swept value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._core._columns import Column
from gril_jax._core._errors import InputError
from gril_jax._results._dataset import details_of
from gril_jax._results._figures._style import escaped, short_labels, shortened
from gril_jax._results._points import key_of, points_of
from gril_jax._results._tables import last_rows

PER_STEP = "regret_per_step"
MOST_PANELS = 36
WIDE = 30  # the ratio of sizes beyond which an axis may be logarithmic


class Chart(NamedTuple):
    """All that one figure shows. Its texts are already escaped for matplotlib."""

    # Rows of a summary, with `x`, the `panel`'s title, and the `variant` that tells an agent's
    # curves apart. Optional: Lai and Robbins's `rate`, and `short` where a mean is a lower bound.
    rows: pd.DataFrame
    column: Column
    xlabel: str
    ylabel: str
    grows: bool  # whether the metric grows with the step; if so, x is logarithmic only if y is
    columns: int = 0  # of panels, if the sweep's last key suggests a number
    ticks: Sequence[str] = ()  # the labels along x, if the swept values are not numbers
    is_difference: bool = False


def is_bayesian(result: xr.Dataset) -> bool:
    """Whether every point draws among several truths. A class of one is a fixed instance."""
    return all(details_of(point)["possible_truths"] != 1 for _, point in points_of(result))


def over_steps(
    summary: pd.DataFrame, metric: str, column: Column, keys: Sequence[str], bayesian: bool
) -> Chart:
    """The metric against the step, with a panel for each point of a sweep."""
    rows = _rows(summary, metric, keys)
    keys = [key for key in keys if rows[key].nunique() > 1]
    rows = rows.assign(x=rows["t"], panel=_titles(rows, keys), variant=_entries(rows, metric))
    if (panels := rows["panel"].nunique()) > MOST_PANELS:
        raise InputError(
            f"{panels:,} points are too many for a panel each, and the limit is {MOST_PANELS}; "
            "select some, or plot against a swept key"
        )
    sizes = rows["mean"].abs().groupby(rows["t"]).max()
    rises = len(sizes) < 2 or sizes.iloc[-1] > 2 * sizes.iloc[0]
    grows = metric != PER_STEP and not column.is_share and (column.is_regret or bool(rises))
    title = _title(rows, metric, column, bayesian)
    title += ", for each truth" * bool((rows.groupby("panel")["truth"].nunique() > 1).any())
    columns = rows[keys[-1]].nunique() if len(keys) > 1 else 0
    return Chart(rows, column, "step $t$", title, grows, columns)


def against(
    summary: pd.DataFrame,
    metric: str,
    column: Column,
    keys: Sequence[str],
    key: str,
    bayesian: bool = False,
) -> Chart:
    """Each point's last checkpoint against `key`, for the truth with the largest mean."""
    point = [*keys, "agent"]
    last = last_rows(summary, point)
    unfinished = (last["metric"] == column.finished) & (last["mean"] < 1)
    last = last.assign(short=unfinished.groupby([last[x] for x in point]).transform("any"))
    rows = _rows(last, metric, keys).dropna(subset="mean")
    several = (rows.groupby(point)["truth"].nunique() > 1).any()
    title = _title(rows, metric, column, bayesian) + " at the last step" * (not column.finished)
    title += ", largest of the truths" * bool(several)
    rows = rows.loc[rows.groupby([*point, "metric"], sort=False)["mean"].idxmax()]

    x, ticks = rows[key], {}
    if any(isinstance(value, str | bool) for value in x.tolist()):
        ticks = short_labels(x.tolist(), 36)
        x = x.map({value: i for i, value in enumerate(ticks)})
    others = _titles(rows, [x for x in keys if x != key and rows[x].nunique() > 1])
    entries, panel = _entries(rows, metric), pd.Series("", rows.index)
    if rows["agent"].nunique() > 1 and others.nunique() <= MOST_PANELS:
        panel, others = others, panel
    variant = (entries + ", " + others).str.strip(", ")
    rows = rows.assign(x=x.astype(float), panel=panel, variant=variant, truth="")
    label = escaped(shortened(key_of(key), 60))
    return Chart(rows, column, label, title, False, ticks=list(map(escaped, ticks.values())))


def spread(rows: pd.DataFrame) -> tuple[float, float, bool]:
    """The largest mean, the least nonzero final mean, and whether their ratio is over `WIDE`."""
    top = rows["mean"].abs().max()
    ends = rows if "short" in rows else rows[rows["x"] == rows["x"].max()]
    least = ends["mean"].abs().where(lambda x: x > 1e-6 * top).min()
    return top, least, bool(top > WIDE * least and rows["mean"].min() >= -top / 10)


def _rows(summary: pd.DataFrame, metric: str, keys: Sequence[str]) -> pd.DataFrame:
    """The metric's rows. Where a point has a worst case over the truths, only its rows."""
    names = summary["metric"]
    if metric == PER_STEP:
        rows = summary[names == "regret"]
        rows = rows.assign(**{key: rows[key] / rows["t"] for key in ("mean", "low", "high")})
    else:
        rows = summary[(names == metric) | names.str.startswith(f"{metric}[")]
    worst = rows["truth"] == "worst"
    has_worst = worst.groupby([rows[x] for x in (*keys, "agent")]).transform("any")
    return rows[worst | ~has_worst].replace([np.inf, -np.inf], np.nan)


def _entries(rows: pd.DataFrame, metric: str) -> pd.Series:
    names = rows["metric"].unique().tolist()
    labels = short_labels([name[len(metric) + 1 : -1] for name in names], 24).values()
    entries = dict(zip(names, map(escaped, labels), strict=True))
    return rows["metric"].map(entries if len(names) > 1 else lambda _: "").astype(str)


def _titles(rows: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """Each row's swept values as a title: "gamma = 0.9" for a number, and a word as it is."""
    ends, titles = [key.rpartition(".")[2] for key in keys], pd.Series("", rows.index, dtype=str)
    for key, end in zip(keys, ends, strict=True):
        name = end if ends.count(end) == 1 else key
        texts: dict[Any, str] = {
            value: escaped(text if isinstance(value, str) else f"{name} = {text}")
            for value, text in short_labels(rows[key].tolist(), 30).items()
        }
        titles += (", " if key != keys[0] else "") + rows[key].map(texts).astype(str)
    return titles


def _title(rows: pd.DataFrame, metric: str, column: Column, bayesian: bool) -> str:
    title = (column.title if metric == column.name else "") or metric.replace("_", " ")
    if column.is_regret:
        kinds = {("prior",): "Bayesian " * bayesian, ("worst",): "worst-case "}
        title = kinds.get(tuple(rows["truth"].unique()), "") + title
    return escaped(shortened(title[0].upper() + title[1:], 60))
