"""Draw a chart: its panels, curves, bands, scales and legend."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from gril_jax._results._figures._charts import WIDE, Chart, spread
from gril_jax._results._figures._style import DASHES, AgentStyles, escaped, nth_pen

_MOST_BANDS = 24  # a panel with more curves than this gets thin lines and no bands
_MOST_NAMED = 25  # entries of a legend
_MOST_INSIDE = 5  # entries of a legend that lies over the curves
_MARKERS = "osDvP"
_FLAGS = {  # by the column that flags a point: its marker, and what the legend says
    "doubtful": ("x", "interval in doubt"),
    "short": ("^", "some had not {finished}"),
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
    curves = rows.groupby(["agent", "variant", "truth"], sort=False)
    is_crowded = len(curves) > _MOST_BANDS or rows["truth"].nunique() > 8
    is_thin = is_crowded or rows["truth"].nunique() > 1
    entries: _Legend = {}
    for number, ((agent, variant, _), curve) in enumerate(curves):
        pen, label, curve = styles.pen(agent), styles.name(agent), curve.sort_values("x")
        if variant and is_lone:
            pen, label = nth_pen(variants.index(variant)), variant
        elif variant and len(variants) <= len(DASHES):
            pen, label = pen | {"linestyle": DASHES[variants.index(variant)]}, f"{label}: {variant}"
        if chart.ticks:  # their order means nothing: side by side, with no line to carry dashes
            pen = {"marker": _MARKERS[variants.index(variant) % len(_MARKERS)]} | pen
            curve = curve.assign(x=curve["x"] + 0.5 * ((number + 0.5) / len(curves) - 0.5))
        pen = ({"marker": "o"} if len(curve) <= 12 else {}) | pen
        pen |= {"linewidth": mpl.rcParams["lines.linewidth"] / 2} if is_thin else {}
        (line,) = ax.plot(curve["x"], curve["mean"], **pen)
        if chart.ticks:
            line.set_linestyle("none")
            ax.vlines(curve["x"], curve["low"], curve["high"], color=pen["color"], linewidth=1)
        elif not is_crowded:
            band = curve["x"], curve["low"], curve["high"]
            ax.fill_between(*band, color=pen["color"], alpha=0.22, linewidth=0)
        for name, (marker, _) in _FLAGS.items():
            if name in curve and len(marked := curve[curve[name]]) and not is_crowded:
                places = marked["x"], marked["mean"]
                ax.scatter(*places, 16, color=pen["color"], marker=marker, linewidths=0.7, gid=name)
        if label not in entries:  # matplotlib would leave out one that starts with "_"
            line.set_label(f" {label}" if label.startswith("_") else label)
            entries[label] = line
    return entries


def _draw_marks(ax: Axes, rows: pd.DataFrame, chart: Chart) -> _Legend:
    entries: _Legend = {}
    if "rate" in rows and rows["rate"].notna().any():
        t, label = np.geomspace(rows["t"].min(), rows["t"].max()), "Lai–Robbins"
        bound = rows["rate"].max() * np.log(t)
        (entries[label],) = ax.plot(t, bound, "-", color="0.4", linewidth=0.8, label=label)
    if chart.is_difference:
        ax.axhline(0, color="0.4", linewidth=0.6, zorder=1)
    drawn = {artist.get_gid() for artist in ax.collections}
    for name, (marker, text) in _FLAGS.items():
        if name in drawn:
            label = escaped(text.format(finished=chart.column.finished))
            entries[label] = Line2D([], [], color="0.4", marker=marker, markersize=4, linestyle="")
    return entries


def _scale_y(ax: Axes, rows: pd.DataFrame, chart: Chart, scale: str | None) -> None:
    """By default the y axis is logarithmic only for curves that settle far apart."""
    top, least, apart = spread(rows)
    if scale is None and chart.column.is_share and not chart.is_difference:
        ax.set_ylim(-0.02, 1.02)
    elif scale is None and apart and not chart.grows:
        scale = "log" if rows["mean"].min() > 1e-6 * top else "symlog"
    if scale == "symlog" and least > 0:  # it is linear near 0, which may be crossed
        linear = 10 ** np.floor(np.log10(max(least / 3, top * 1e-5)))
        ax.set_yscale("symlog", linthresh=linear, linscale=0.6)
        ax.set_ylim(min(-0.15 * linear, 1.1 * rows["mean"].min()), 1.6 * top)
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
    elif scale:
        ax.set_yscale(scale)
    if scale == "log" and (clear := rows["mean"][rows["mean"] > 1e-9 * top]).size:
        ax.set_ylim(clear.min() / 1.5, 1.3 * np.fmax(rows["high"].max(), clear.max()))
    if scale in ("log", "symlog") and apart:
        ax.yaxis.set_minor_locator(NullLocator())  # they take half of a figure's time


def _scale_x(ax: Axes, rows: pd.DataFrame, chart: Chart, scale: str | None) -> None:
    if chart.ticks:
        is_tight = sum(len(x) + 2 for x in chart.ticks) > _letters(_inches(ax)[0], "medium")
        slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if is_tight else {}
        ax.set_xticks(range(len(chart.ticks)), chart.ticks, **slant)
        ax.set_xlim(-0.5, len(chart.ticks) - 0.5)
        return
    is_wide = rows["x"].max() > WIDE * rows["x"].min() > 0
    would_bend = chart.grows and ax.get_yscale() == "linear"
    if scale := scale or ("log" if is_wide and not would_bend else None):
        ax.set_xscale(scale)
    if scale == "log" and _are_few_and_apart(values := rows["x"].unique()):
        ax.xaxis.set_major_locator(FixedLocator(values.tolist()))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    elif scale == "log" and is_wide:
        ax.xaxis.set_minor_locator(NullLocator())
    elif ax.get_xscale() == "linear" and (rows["x"] % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _are_few_and_apart(values: Any) -> bool:
    """Whether each value can have a tick of its own on a logarithmic axis."""
    gaps = np.diff(np.log(np.sort(values[values > 0])))
    return bool(len(gaps) and gaps.min() > gaps.sum() / 8)


def legend(owner: Axes | Figure, entries: Mapping[str, Artist], **options: Any) -> None:
    if not entries:
        return
    # Matplotlib leaves out a label that starts with "_", so the real ones are set afterwards.
    made = owner.legend(list(entries.values()), ["?"] * len(entries), **options)
    for text, label in zip(made.get_texts(), entries, strict=True):
        if text.get_usetex() or _has_maths(label):
            text.set_text(label)
        else:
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
