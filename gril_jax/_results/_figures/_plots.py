"""`plot`, and the figures that a folder and the report get by default."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gril_jax._base import _checks
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, shown
from gril_jax._results import _dataset
from gril_jax._results._figures import _drawing
from gril_jax._results._figures._classes import draw_class
from gril_jax._results._figures._drawing import PER_STEP, Chart, draw_figure, draw_panels
from gril_jax._results._figures._measures import draw_measure, is_measure
from gril_jax._results._figures._style import (
    AgentStyles,
    ShownOnce,
    escaped,
    house_style,
    shortened,
)
from gril_jax._results._figures._traces import draw_trace
from gril_jax._results._statistics._intervals import REGRETS
from gril_jax._results._statistics._summary import Baseline, compare, only_metric, summarise, tails
from gril_jax._results._tables import checked_labels, rests_on_kept_runs

_BOUNDED = {"beta_thompson", "gaussian_thompson", "kl_ucb", "ucb1"}  # by Lai and Robbins


def standard_figures(result: xr.Dataset, summary: pd.DataFrame) -> dict[str, Figure]:
    """The figures of one result, by file name."""
    kinds = {agent.get("kind") for agent in _dataset.experiment_of(result)["agents"].values()}
    bounded = with_rates(summary, result) if kinds & _BOUNDED else summary
    columns = {column.name: column for column in _dataset.columns_in(result).values()}
    charts, bayesian = {}, _drawing.is_bayesian(result)
    for metric in _dataset.figure_names(columns.values()):
        column = columns["regret" if metric == PER_STEP else metric]
        chart = _drawing.over_steps(
            bounded if metric in REGRETS else summary, metric, column, [], bayesian, labels={}
        )
        # A first look must show every curve, so those that end far apart get logarithmic axes.
        charts[metric] = chart._replace(grows=chart.grows and not _drawing.spread(chart.rows)[2])
    return _drawn(charts, _dataset.agents_of(result))


def sweep_figures(
    summary: pd.DataFrame, keys: Sequence[str], columns: Iterable[Column]
) -> dict[str, Figure]:
    """A figure for each metric and swept key, by file name."""
    charts = {}
    for column in (x for x in columns if x.plotted and x.compared and not x.dim):
        for number, key in enumerate(keys, 1):
            slug = re.sub(r"[^A-Za-z0-9_]+", "_", _dataset.key_of(key))[:60]
            charts[f"{column.name}_by_{number}_{slug}"] = _drawing.against(
                summary, column.name, column, keys, key, bayesian=False, labels={}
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
    """Adds the column `lai_robbins_rate`: Lai and Robbins's for the row's truth, or NaN."""
    tables = []
    for values, point in _dataset.points_of(result):
        rates = _dataset.details_of(point)["lai_robbins"]
        rates = {"worst": max(rates.values(), default=np.nan)} | rates
        tables.append((values, pd.DataFrame(rates.items(), columns=["truth", "lai_robbins_rate"])))
    return summary.merge(_dataset.with_keys(tables), "left", [*_dataset.keys_of(result), "truth"])


def warm_up() -> None:
    """Load the fonts and the parser of maths, which the first figure would wait for."""
    figure = Figure(figsize=(1, 1))
    figure.text(0, 0, "step $t$")
    figure.savefig(io.BytesIO())


_SCALES = ("linear", "log", "symlog")


def plot(
    result: Any,
    metric: str | Sequence[str] = "regret",
    *,
    member: str | int | None = None,
    truth: str | int | None = None,
    baseline: Baseline | None = None,
    against: str | None = None,
    quantiles: tuple[float, float] | None = None,
    lai_robbins: bool = False,
    labels: Mapping[str, str] | None = None,
    colors: Mapping[str, Any] | None = None,
    xscale: str | None = None,
    yscale: str | None = None,
    width: float | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Draw each agent's mean of `metric` against the step, with its 95% band.

    It follows the current matplotlib style. An agent has one colour in any selection from a result.

    Args:
        result: what `simulate` or `load` returned. A sweep gets a panel for each point, and a
            `trace` its own picture. So do a class of environments, and a measure against the step.
        metric: one of the result's metrics, an entry such as "pulls[0]", or "regret_per_step",
            which is the regret over t. A list of them is drawn side by side.
        member: of a class, the one to draw. By default it shows a few, or all arms' means.
        truth: which to show, if each member was the truth in turn. By default regrets show the
            worst case, and other metrics a line for each member.
        baseline: as in `compare`. The curves are then paired differences from it.
        against: a swept key. Each point's last checkpoint is then drawn against its value.
        quantiles: two levels, such as (0.05, 0.95). The band is then between those quantiles of
            the runs, for a truth that is not the worst case.
        lai_robbins: on Bernoulli or Gaussian bandits, also draw Σ gap / KL(arm ‖ best) × ln t.
            It is the asymptotic lower bound for an agent that does well on all such bandits.
        labels: what to call agents, swept keys, or the metric, whose label is the whole
            title of the y axis. They may hold maths between dollars.
        colors: matplotlib colours for some of the agents.
        xscale: "linear", "log" or "symlog". By default linear growth is a straight line.
        yscale: the same. By default it is linear, unless curves settle far apart.
        width: of a new figure, in inches.
        ax: where to draw, with one Axes for each panel; by default in a new figure.
    """
    import matplotlib.pyplot as plt  # chooses a backend, which saving a result does not need

    new_figure = partial(plt.figure, FigureClass=ShownOnce)
    width = None if width is None else _checks.number("width", width, 1, 100)
    is_class = hasattr(result, "for_study")  # importing its type would load JAX
    if member is not None and not is_class:
        raise InputError("member chooses from a class of environments; for a result, give truth")
    if is_class or _dataset.is_trace(result):
        if ax is not None:
            raise InputError(
                f"a {'class' if is_class else 'trace'} fills a figure of its own, so it takes no ax"
            )
        with house_style():
            return (
                draw_class(new_figure(), result, member)
                if is_class
                else draw_trace(new_figure(), result)
            )
    if is_measure(result):
        with house_style():
            own: Any = ax or new_figure(layout="constrained").subplots()
            draw_measure(
                own, result, None if metric == "regret" and metric not in result else metric
            )
            return own.get_figure(root=True)
    if not isinstance(result, xr.Dataset):
        raise InputError(
            f"it is {shown(result)}; plot takes a result, a trace, a class, or a measure's Dataset"
        )
    for name, scale in (("xscale", xscale), ("yscale", yscale)):
        _checks.choice(name, "linear" if scale is None else scale, _SCALES)
    labels = checked_labels(labels, _dataset.nameable(result))
    styles = AgentStyles.of(_dataset.agents_of(result), labels, colors)
    metrics = metric if isinstance(metric, list | tuple) and metric else [metric]
    shared = result, styles, truth, baseline, against, quantiles, lai_robbins
    charts = [_chart(name, *shared) for name in metrics]
    rows = {max(chart.rows["panel"].nunique(), 1) for chart in charts}
    if len(rows) > 1:
        raise InputError("some points of the sweep lack one of these metrics; plot them apart")
    panels = max(rows) * len(charts)

    with house_style():
        if ax is None and len(charts) == 1:
            scales = {"xscale": xscale, "yscale": yscale}
            return draw_figure(new_figure(), charts[0], styles, width=width, **scales)
        if ax is None:
            ax = _drawing.side_by_side(new_figure(), max(rows), len(charts), width)
        axes = np.ravel(np.array(ax, dtype=object)).tolist()
        if not all(isinstance(x, Axes) for x in axes):
            raise InputError(f"ax is {shown(ax)}; it must be matplotlib's Axes")
        if len(axes) != panels:
            raise InputError(f"ax holds {len(axes)} Axes, and this plot has {panels} panels")
        entries = dict[str, Any]()
        for i, chart in enumerate(charts):
            entries |= draw_panels(axes[i :: len(charts)], chart, styles, xscale, yscale)
        _drawing.legend(axes[0], entries)
        return axes[0].get_figure(root=True)


def _chart(
    metric: Any,
    result: xr.Dataset,
    styles: AgentStyles,
    truth: str | int | None,
    baseline: Baseline | None,
    against: str | None,
    quantiles: tuple[float, float] | None,
    lai_robbins: bool,
) -> Chart:
    keys, column = _dataset.keys_of(result), _column(result, metric)
    rows = _estimates(result, column, baseline, quantiles, truth)
    if lai_robbins:
        rows = with_rates(rows, result)
        if (
            metric not in REGRETS
            or against
            or baseline is not None
            or rows["lai_robbins_rate"].isna().all()
        ):
            raise InputError(
                "lai_robbins is for the regret on a finite class of Bernoulli or Gaussian bandits, "
                "against the step"
            )
    bayesian = _drawing.is_bayesian(result)
    if against is None:
        chart = _drawing.over_steps(rows, metric, column, keys, bayesian, styles.labels)
    elif not keys:
        raise InputError("against names a swept key, and this result is not a sweep")
    else:
        key = {_dataset.key_of(name): name for name in keys}.get(against, against)
        _checks.choice("swept key", key, keys)
        chart = _drawing.against(rows, metric, column, keys, key, bayesian, styles.labels)
    if quantiles is not None:
        some = f" of {result.sizes['run']:,} runs" * (_dataset.SUMS[0] in result)
        low, high = quantiles
        chart = chart._replace(ylabel=f"{chart.ylabel}, quantiles {low:g} to {high:g}{some}")
    if baseline is not None:
        whose = _whose(baseline, styles)
        whose += f", in {rows['runs'].max():,} runs" * rests_on_kept_runs(rows, result)
        chart = chart._replace(ylabel=f"{chart.ylabel},\nless that {whose}", is_difference=True)
    return chart._replace(ylabel=styles.labels.get(metric, chart.ylabel))


def _whose(baseline: Baseline, styles: AgentStyles) -> str:
    """As "of thompson" for an agent, or "at gamma = 0.9" for a point of a sweep."""
    if isinstance(baseline, str):
        return f"of {styles.name(baseline)}"
    values = {
        styles.labels.get(key, escaped(key)): escaped(shortened(str(value), 30))
        for key, value in baseline.items()
    }
    return f"at {_dataset.described(values)}"


def _column(result: xr.Dataset, metric: str) -> Column:
    entries = _dataset.columns_in(result)
    columns = {column.name: column for column in entries.values()} | entries
    columns |= {PER_STEP: columns["regret"]} if "regret" in columns else {}
    return columns[_checks.choice("metric", metric, columns)]


def _estimates(
    result: xr.Dataset,
    column: Column,
    baseline: Baseline | None,
    levels: Any,
    truth: str | int | None,
) -> pd.DataFrame:
    result = only_metric(result, column)
    if baseline is not None and levels is not None:
        raise InputError("give either a baseline or quantiles; a difference has a 95% band")
    rows = summarise(result) if baseline is None else compare(result, baseline)
    if baseline is not None and rows.empty:
        raise InputError(f"nothing here has a difference in {column.name} from the baseline")
    if truth is not None:
        rows = rows[
            rows["truth"] == _checks.choice("truth", str(truth), rows["truth"].unique().tolist())
        ]
    return rows if levels is None else _between_quantiles(result, rows, levels, column)


def _between_quantiles(
    result: xr.Dataset, summary: pd.DataFrame, levels: Any, column: Column
) -> pd.DataFrame:
    if np.shape(levels) != (2,):
        raise InputError(f"quantiles is {shown(levels)}; it must be two levels, as in (0.05, 0.95)")
    names = summary["metric"].str.partition("[")[0]
    rows = summary[
        (summary["truth"] != "worst")
        & ((names == column.name) | (summary["metric"] == column.name))
    ]
    if rows.empty:
        raise InputError(
            "the worst case has no runs of its own, and so no quantiles; choose a truth"
        )
    frames, cell = [], [*_dataset.keys_of(result), "agent", "truth", "t"]
    for metric, own in rows.groupby("metric", sort=False):
        found = tails(result, str(metric), levels=levels).query("statistic == 'quantile'")
        ends = found.groupby(cell, sort=False)["value"].agg(low="min", high="max")
        frames.append(own.drop(columns=["low", "high", "doubtful"]).join(ends, cell))
    return pd.concat(frames)
