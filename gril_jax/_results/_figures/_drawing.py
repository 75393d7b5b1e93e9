"""A chart: a summary's rows as curves, and how its panels, bands, scales and legend are drawn."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError
from gril_jax._results._dataset import details_of, key_of, points_of
from gril_jax._results._figures import _style
from gril_jax._results._figures._style import DASHES, MORE_DASHES, AgentStyles
from gril_jax._results._tables import last_rows

PER_STEP = "regret_per_step"
MOST_PANELS = 36
_MOST_TRUTHS = 8  # whose curves are told apart in one panel
WIDE = 30  # the ratio of sizes beyond which an axis may be logarithmic


class Chart(NamedTuple):
    """All that one figure shows. Its texts are already escaped for matplotlib."""

    # Rows of a summary, with `x`, the `panel`'s title, and the `variant` that tells an agent's
    # curves apart. Optional: `lai_robbins_rate`, and `censored` for a mean that is only a lower
    # bound, since some runs had not finished.
    rows: pd.DataFrame
    column: Column
    xlabel: str
    ylabel: str
    grows: bool  # whether the metric grows with the step; if so, x is logarithmic only if y is
    columns: int = 0  # of panels, if the sweep's last key suggests a number
    ticks: Sequence[str] = ()  # the labels along x, if the swept values are not numbers
    is_difference: bool = False
    is_swept: bool = False  # whether x is a swept key, and not the step


def is_bayesian(result: xr.Dataset) -> bool:
    """Whether every point draws among several truths. A class of one is a fixed instance."""
    return all(details_of(point)["possible_truths"] != 1 for _, point in points_of(result))


def over_steps(
    summary: pd.DataFrame,
    metric: str,
    column: Column,
    keys: Sequence[str],
    bayesian: bool,
    labels: Mapping[str, str],
) -> Chart:
    """The metric against the step, with a panel for each point of a sweep."""
    rows = _rows(summary, metric, keys)
    keys = [key for key in keys if rows[key].nunique() > 1]
    truths = _told_apart(rows["truth"], "truth ", _MOST_TRUTHS)
    variant = (_entries(rows, metric) + ", " + truths).str.strip(", ")
    rows = rows.assign(x=rows["t"], panel=_titles(rows, keys, labels), variant=variant)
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
    bayesian: bool,
    labels: Mapping[str, str],
) -> Chart:
    """Each point's last checkpoint against `key`, for the truth with the largest mean."""
    point = [*keys, "agent"]
    last = last_rows(summary, point)
    unfinished = (last["metric"] == column.finished) & (last["mean"] < 1)
    last = last.assign(censored=unfinished.groupby([last[x] for x in point]).transform("any"))
    rows = _rows(last, metric, keys).dropna(subset="mean")
    several = (rows.groupby(point)["truth"].nunique() > 1).any()
    when = f" after {rows['t'].max():,} steps" if rows["t"].nunique() == 1 else " at the last step"
    title = _title(rows, metric, column, bayesian) + when * (not column.finished)
    title += ", largest of the truths" * bool(several)
    rows = rows.loc[rows.groupby([*point, "metric"], sort=False)["mean"].idxmax()]

    x, ticks = rows[key], {}
    if any(isinstance(value, str | bool) for value in x.tolist()):
        ticks = _style.short_labels(x.tolist(), 36)
        x = x.map({value: i for i, value in enumerate(ticks)})
    others = _titles(rows, [x for x in keys if x != key and rows[x].nunique() > 1], labels)
    entries, panel = _entries(rows, metric), pd.Series("", rows.index)
    if rows["agent"].nunique() > 1 and others.nunique() <= MOST_PANELS:
        panel, others = others, panel
    variant = (entries + ", " + others).str.strip(", ")
    rows = rows.assign(x=x.astype(float), panel=panel, variant=variant, truth="")
    label = labels.get(key_of(key), _style.escaped(_style.shortened(key_of(key), 60)))
    texts = list(map(_style.escaped, ticks.values()))
    return Chart(rows, column, label, title, False, ticks=texts, is_swept=True)


def spread(rows: pd.DataFrame) -> tuple[float, float, bool]:
    """The largest mean, the least nonzero final mean, and whether their ratio is over `WIDE`."""
    top = rows["mean"].abs().max()
    ends = rows if "censored" in rows else rows[rows["x"] == rows["x"].max()]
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
    """Each row's entry, such as the 0 of `pulls[0]`, as a part of its label."""
    return _told_apart(rows["metric"].str[len(metric) + 1 : -1])


def _told_apart(names: pd.Series, prefix: str = "", most: float = math.inf) -> pd.Series:
    """A short label for each row's name, if there are from 2 to `most` names. Otherwise ""."""
    short = _style.short_labels(names.unique().tolist(), 24)
    labels = {name: _style.escaped(prefix + text) for name, text in short.items()}
    return names.map(labels if 1 < len(labels) <= most else lambda _: "").astype(str)


def _titles(rows: pd.DataFrame, keys: Sequence[str], labels: Mapping[str, str]) -> pd.Series:
    """Each row's swept values as a title: "gamma = 0.9" for a number, and a word as it is."""
    ends = [key.rpartition(".")[2] for key in keys]
    titles = pd.Series("", rows.index, dtype=str)
    for key, end in zip(keys, ends, strict=True):
        name = labels.get(key_of(key), _style.escaped(end if ends.count(end) == 1 else key))
        texts: dict[Any, str] = {
            value: _style.escaped(text) if isinstance(value, str) else f"{name} = {text}"
            for value, text in _style.short_labels(rows[key].tolist(), 30).items()
        }
        titles += (", " if key != keys[0] else "") + rows[key].map(texts).astype(str)
    return titles


def _title(rows: pd.DataFrame, metric: str, column: Column, bayesian: bool) -> str:
    title = (column.title if metric == column.name else "") or metric.replace("_", " ")
    title = "regret / t, the running average" if metric == PER_STEP else title
    if column.is_regret:
        kinds = {("prior",): "Bayesian " * bayesian, ("worst",): "worst-case "}
        title = kinds.get(tuple(rows["truth"].unique()), "") + title
    return _style.escaped(_style.shortened(title[0].upper() + title[1:], 60))


_MOST_BANDS = 24  # a panel with more curves than this gets thin lines and no bands
_MOST_NAMED = 25  # entries of a legend
_MOST_INSIDE = 5  # entries of a legend that lies over the curves
_MARKERS = "osDvP"
_FLAGS = {  # by the column that flags a point: its marker, and what the legend says
    "doubtful": ("x", "interval in doubt"),
    "censored": ("^", "some had not {finished}"),
}
_Legend = dict[str, Artist]


def draw_figure(
    figure: Figure,
    chart: Chart,
    styles: AgentStyles,
    *,
    width: float | None = None,
    xscale: str | None = None,
    yscale: str | None = None,
) -> Figure:
    """Size an empty figure for the chart's panels, and fill it."""
    tops = chart.rows["mean"].abs().groupby(chart.rows["panel"], sort=False).max()
    panels, (usual, height) = max(len(tops), 1), mpl.rcParams["figure.figsize"]
    columns = chart.columns if 1 < chart.columns <= 6 else min(panels, 2 if panels == 4 else 3)
    width = width or usual * max(columns / 2.2, 1)
    columns = min(columns, max(int(width / 1.5), 1))
    rows = math.ceil(panels / columns)
    tall = max(height / usual * width / columns, 1.5) + 0.4 * (panels > 1)
    figure.set(size_inches=(width, rows * tall + 0.4 * (panels > 1)), layout_engine="constrained")
    alike = chart.column.is_share or not tops.max() > 10 * tops.min()
    axes = figure.subplots(rows, columns, sharey=bool(alike), squeeze=False).ravel().tolist()
    for spare in axes[panels:]:
        spare.remove()
    entries = draw_panels(axes[:panels], chart, styles, xscale, yscale)
    if panels > 1:
        for ax in axes[:panels]:
            ax.set(xlabel="", ylabel="")
        size = mpl.rcParams["axes.labelsize"]
        figure.supxlabel(chart.xlabel, fontsize=size)
        figure.supylabel(_wrapped(chart.ylabel, figure.get_figheight(), size), fontsize=size)
    if panels == 1 and len(entries) <= _MOST_INSIDE and not chart.ticks:  # dots would pass for data
        legend(axes[0], entries)
    else:
        _legend_above(figure, axes[0] if panels == 1 else None, entries)
    return figure


def side_by_side(figure: Figure, rows: int, columns: int, width: float | None) -> list[Axes]:
    """Size an empty figure for charts that each have a column of panels, and give those by row."""
    usual, height = mpl.rcParams["figure.figsize"]
    width = width or usual * columns / 1.5
    tall = max(height / usual * width / columns, 1.5) + 0.4
    figure.set(size_inches=(width, rows * tall), layout_engine="constrained")
    return figure.subplots(rows, columns, squeeze=False).ravel().tolist()


def draw_panels(
    axes: Sequence[Axes], chart: Chart, styles: AgentStyles, xscale: str | None, yscale: str | None
) -> _Legend:
    """Draw a panel on each of the `axes`. Returns the entries of their joint legend."""
    entries: _Legend = {}
    marks: _Legend = {}
    panels = [rows for _, rows in chart.rows.groupby("panel", sort=False)] or [chart.rows]
    for ax, rows in zip(axes, panels, strict=True):
        entries |= _draw_curves(ax, rows, chart, styles)
        marks |= _draw_marks(ax, rows, chart)
        if len(rows) and (title := rows["panel"].iloc[0]):
            ax.set_title(_wrapped(title, 1.1 * _inches(ax)[0], "medium"), fontsize="medium")
        ax.set_xlabel(chart.xlabel)
        ax.set_ylabel(_wrapped(chart.ylabel, _inches(ax)[1], "medium"))
    for ax, rows in zip(axes, panels, strict=True):
        is_shared = len(ax.get_shared_y_axes().get_siblings(ax)) > 1
        _scale_y(ax, chart.rows if is_shared else rows, chart, yscale)
        _scale_x(ax, rows, chart, xscale)
    if len(entries) > _MOST_NAMED:
        rest = {f"and {len(entries) - _MOST_NAMED + 1:,} more": Line2D([], [], linestyle="")}
        entries = dict(list(entries.items())[: _MOST_NAMED - 1]) | rest
    return entries | marks


def _draw_curves(ax: Axes, rows: pd.DataFrame, chart: Chart, styles: AgentStyles) -> _Legend:
    """Colours show agents and dashes show variants. With one agent, colours show variants too."""
    variants = chart.rows["variant"].unique().tolist()
    is_lone = len(styles.agents) == 1 and not styles.colours
    dashes = DASHES + MORE_DASHES
    table = rows.to_records(index=False)  # far quicker to slice than a DataFrame
    curves = pd.Series(range(len(rows))).groupby(
        [table.agent, table.variant, table.truth], sort=False
    )
    is_crowded = len(curves) > _MOST_BANDS or rows["truth"].nunique() > _MOST_TRUTHS
    entries: _Legend = {}
    for number, ((agent, variant, _), places) in enumerate(curves):
        pen, label, curve = styles.pen(agent), styles.name(agent), table[places.to_numpy()]
        curve = curve[curve["x"].argsort()]
        x, mean, low, high = (curve[name] for name in ("x", "mean", "low", "high"))
        if variant and is_lone:
            pen, label = _style.nth_pen(variants.index(variant)), variant
        elif variant and len(variants) <= len(dashes):
            pen, label = pen | {"linestyle": dashes[variants.index(variant)]}, f"{label}: {variant}"
        if chart.ticks:  # their order means nothing: side by side, with no line to carry dashes
            pen = {"marker": _MARKERS[variants.index(variant) % len(_MARKERS)]} | pen
            x = x + 0.5 * ((number + 0.5) / len(curves) - 0.5)
        pen = ({"marker": "o"} if len(curve) <= 12 else {}) | pen
        pen |= {"linewidth": mpl.rcParams["lines.linewidth"] / 2} if is_crowded else {}
        (line,) = ax.plot(x, mean, **pen)
        if chart.ticks:
            line.set_linestyle("none")
            ax.vlines(x, low, high, color=pen["color"], linewidth=1)
        elif not is_crowded:
            ax.fill_between(x, low, high, color=pen["color"], alpha=0.22, linewidth=0)
        for name, (marker, _) in _FLAGS.items():
            if not is_crowded and name in rows and (marked := curve[name]).any():
                where = x[marked], mean[marked]
                ax.scatter(*where, 16, color=pen["color"], marker=marker, linewidths=0.7, gid=name)
        if label not in entries:  # matplotlib would leave out one that starts with "_"
            line.set_label(f" {label}" if label.startswith("_") else label)
            entries[label] = line
    return entries


def _draw_marks(ax: Axes, rows: pd.DataFrame, chart: Chart) -> _Legend:
    entries: _Legend = {}
    if "lai_robbins_rate" in rows and rows["lai_robbins_rate"].notna().any():
        t, label = np.geomspace(rows["t"].min(), rows["t"].max()), "Lai–Robbins"
        bound = rows["lai_robbins_rate"].max() * np.log(t)
        (entries[label],) = ax.plot(t, bound, "-", color="0.4", linewidth=0.8, label=label)
    if chart.is_difference:
        ax.axhline(0, color="0.4", linewidth=0.6, zorder=1)
    drawn = {artist.get_gid() for artist in ax.collections}
    for name, (marker, text) in _FLAGS.items():
        if name in drawn:
            label = _style.escaped(text.format(finished=chart.column.finished))
            entries[label] = Line2D([], [], color="0.4", marker=marker, markersize=4, linestyle="")
    return entries


def _scale_y(ax: Axes, rows: pd.DataFrame, chart: Chart, scale: str | None) -> None:
    """By default the y axis is logarithmic only for curves that settle far apart."""
    top, least, apart = spread(rows)
    fades = WIDE * rows["mean"][rows["x"] == rows["x"].max()].max() < top  # as errors become rare
    # A logarithmic axis would magnify the means that cannot be told from 0.
    noise = min(rows["high"][(rows["low"] < 0) & (rows["high"] > 0)].max(), top / WIDE)
    noise = noise if noise > 1e-6 * top else 0
    if scale is None and chart.column.is_share and not (chart.is_difference or (fades and apart)):
        ax.set_ylim(-0.02, 1.02)
    elif scale is None and apart and not chart.grows:
        scale = "log" if rows["mean"].min() > 1e-6 * top and not noise else "symlog"
    if scale == "symlog" and least > 0:  # it is linear near 0, which may be crossed
        linear = 10 ** np.floor(np.log10(max(least / 3, top * 1e-5, 10 * noise)))
        ax.set_yscale("symlog", linthresh=linear, linscale=0.6)
        ax.set_ylim(min(-0.15 * linear, 1.1 * rows["mean"].min()), 1.6 * top)
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
    elif scale:
        ax.set_yscale(scale)
    if scale == "log" and (clear := rows["mean"][rows["mean"] > 1e-9 * top]).size:
        ax.set_ylim(clear.min() / 1.5, 1.3 * np.fmax(rows["high"].max(), clear.max()))
    if scale in ("log", "symlog") and apart:
        ax.yaxis.set_minor_locator(NullLocator())  # they take half of a figure's time
    if scale == "log":
        _tick_short_log(ax.yaxis)


def _tick_short_log(axis: Axis) -> None:
    """Within three decades the powers of ten are too few to read by, so mark 1, 2 and 5."""
    low, high = axis.get_view_interval()
    if 5 * low <= high < 1000 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
        axis.set_minor_locator(NullLocator())


def _scale_x(ax: Axes, rows: pd.DataFrame, chart: Chart, scale: str | None) -> None:
    if chart.ticks:
        is_tight = sum(len(x) + 2 for x in chart.ticks) > _letters(_inches(ax)[0], "medium")
        slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if is_tight else {}
        ax.set_xticks(range(len(chart.ticks)), chart.ticks, **slant)
        ax.set_xlim(-0.5, len(chart.ticks) - 0.5)
        return
    is_wide = rows["x"].max() > WIDE * rows["x"].min() > 0
    if chart.is_swept:  # swept values get the axis on which they lie more evenly
        is_wide = _look_geometric(values := np.sort(rows["x"].unique()))
        if not scale and len(values) > 3 and values[0] == 0 and _look_geometric(values[1:]):
            ax.set_xscale("symlog", linthresh=values[1], linscale=0.7)
            ax.set_xlim(-0.15 * values[1], 1.3 * values[-1])
            scale = "symlog"
    would_bend = chart.grows and ax.get_yscale() == "linear"
    scale = scale or ("log" if is_wide and not would_bend else None)
    if scale and scale != ax.get_xscale():
        ax.set_xscale(scale)
    if scale in ("log", "symlog") and _are_few_and_apart(values := rows["x"].unique(), ax):
        ax.xaxis.set_major_locator(FixedLocator(values.tolist()))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    elif scale == "log" and chart.is_swept and rows["x"].max() < 100 * rows["x"].min():
        _tick_short_log(ax.xaxis)
    elif scale == "log" and is_wide:
        ax.xaxis.set_minor_locator(NullLocator())
    elif ax.get_xscale() == "linear" and (rows["x"] % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _look_geometric(values: Any) -> bool:
    """Whether rising values span a factor of 8, and their logarithms leave no wider gap."""
    if len(values) < 2 or not 0 < 8 * values[0] <= values[-1]:
        return False
    linear, logarithmic = (np.diff(x).max() / np.ptp(x) for x in (values, np.log(values)))
    return bool(logarithmic <= linear)


def _are_few_and_apart(values: Any, ax: Axes) -> bool:
    """Whether each value can have a tick of its own on a logarithmic axis."""
    gaps = np.diff(np.log(np.sort(values[values > 0])))
    room = _letters(_inches(ax)[0], "medium") / (len(f"{values.max():g}") + 1)
    return bool(len(gaps) and gaps.min() > gaps.sum() / min(room, 8))


def legend(owner: Axes | Figure, entries: Mapping[str, Artist], **options: Any) -> None:
    if not entries:
        return
    made = owner.legend(list(entries.values()), list(entries), **options)
    for text, label in zip(made.get_texts(), entries, strict=True):
        if not (text.get_usetex() or _has_maths(label)):
            text.set(text=label.replace(r"\$", "$"), parse_math=False)


def _legend_above(figure: Figure, ax: Axes | None, entries: _Legend) -> None:
    """Put the legend above the panels, in as many columns as fit, and add its height."""
    size, (width, height) = mpl.rcParams["legend.fontsize"], figure.get_size_inches()
    fit = _letters(width - 0.7, size) // (max(map(len, entries), default=0) + 8)
    rows = math.ceil(len(entries) / max(fit, 1))
    figure.set_figheight(height + rows * 1.5 * _points(size) / 72)
    layout = {"ncols": math.ceil(len(entries) / max(rows, 1)), "columnspacing": 1}
    if ax is None:
        legend(figure, entries, loc="outside upper center", **layout)
    else:
        legend(ax, entries, loc="lower center", bbox_to_anchor=(0.5, 1), **layout)


def _has_maths(text: str) -> bool:
    return text.count("$") > text.count(r"\$")


def _inches(ax: Axes) -> list[float]:
    """The panel's width and height, before the layout has settled them."""
    return [pixels / ax.figure.dpi for pixels in ax.bbox.size]


def _points(size: str | float) -> float:
    return FontProperties(size=size).get_size_in_points()


def _letters(inches: float, size: str | float) -> int:
    """About how many letters of this font size fit in that length."""
    return int(inches * 72 / (0.55 * _points(size)))


def _wrapped(text: str, inches: float, size: str | float) -> str:
    """`text` in lines of about equal length. Text with maths keeps the lines that it has."""
    lines = math.ceil(len(text) / max(_letters(inches, size), 12))
    if _has_maths(text) or not text:
        return text
    tries = (textwrap.wrap(text, most, break_long_words=False) for most in itertools.count(8))
    return "\n".join(next(found for found in tries if len(found) <= lines))
