"""The figures that a result folder and the report get by default."""

import io
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from gril_jax._results._dataset import details_of, experiment_of, figure_names
from gril_jax._results._figures._charts import (
    PER_STEP,
    Chart,
    against,
    is_bayesian,
    over_steps,
    spread,
)
from gril_jax._results._figures._drawing import draw_figure
from gril_jax._results._figures._style import AgentStyles, house_style
from gril_jax._results._points import agents_of, columns_in, key_of, keys_of, points_of, with_keys
from gril_jax._results._statistics._summary import REGRETS
from gril_jax._support._columns import Column

_BOUNDED = {"beta_thompson", "gaussian_thompson", "kl_ucb", "ucb1"}  # by Lai and Robbins


def standard_figures(result: xr.Dataset, summary: pd.DataFrame) -> dict[str, Figure]:
    """The figures of one result, by file name."""
    kinds = {agent.get("kind") for agent in experiment_of(result)["agents"].values()}
    bounded = with_rates(summary, result) if kinds & _BOUNDED else summary
    columns = {column.name: column for column in columns_in(result).values()}
    charts, bayesian = {}, is_bayesian(result)
    for metric in figure_names(columns.values()):
        column = columns["regret" if metric == PER_STEP else metric]
        chart = over_steps(bounded if metric in REGRETS else summary, metric, column, [], bayesian)
        # A first look must show every curve, so those that end far apart get logarithmic axes.
        charts[metric] = chart._replace(grows=chart.grows and not spread(chart.rows)[2])
    return _drawn(charts, agents_of(result))


def sweep_figures(
    summary: pd.DataFrame, keys: Sequence[str], columns: Iterable[Column]
) -> dict[str, Figure]:
    """A figure for each metric and swept key, by file name."""
    charts = {}
    for column in (x for x in columns if x.plotted and x.compared and not x.dim):
        for number, key in enumerate(keys, 1):
            slug = re.sub(r"[^A-Za-z0-9_]+", "_", key_of(key))[:60]
            charts[f"{column.name}_by_{number}_{slug}"] = against(
                summary, column.name, column, keys, key
            )
    return _drawn(charts, summary["agent"].unique().tolist())


def _drawn(charts: dict[str, Chart], agents: list[str]) -> dict[str, Figure]:
    with house_style():
        return {
            name: draw_figure(Figure(), x, AgentStyles(agents))
            for name, x in charts.items()
            if len(x.rows)
        }


def with_rates(summary: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Adds the column `rate`: Lai and Robbins's for the row's truth, or NaN."""
    tables = []
    for values, point in points_of(result):
        rates = details_of(point)["lai_robbins"]
        rates = {"worst": max(rates.values(), default=np.nan)} | rates
        tables.append((values, pd.DataFrame(rates.items(), columns=["truth", "rate"])))
    return summary.merge(with_keys(tables), "left", [*keys_of(result), "truth"])


def warm_up() -> None:
    """Load the fonts and the parser of maths, which the first figure would wait for."""
    figure = Figure(figsize=(1, 1))
    figure.text(0, 0, "step $t$")
    figure.savefig(io.BytesIO())
