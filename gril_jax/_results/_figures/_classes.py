"""Pictures of a class, and of the one member in which a run takes place."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from gril_jax._base import _checks
from gril_jax._base._errors import InputError
from gril_jax._results._figures import _graphs
from gril_jax._results._figures._style import COLOURS, escaped, name_ticks, nth_pen, shortened

_MOST_GRAPHS, _MOST_BARS = 4, 6  # members that are drawn one by one
_WIDEST = 15.0  # inches
POSTERIOR: dict[str, Any] = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1)}  # its shades


def draw_class(figure: Figure, environments: Any, member: int | str | None) -> Figure:
    from gril_jax.envs import _sketches  # which loads JAX, as a stored result need not
    from gril_jax.envs._class import RandomFamily, Reach

    made = environments.for_study(Reach(1, 1), "prior")
    if isinstance(made, RandomFamily):
        raise InputError(
            f"the class has no members to draw ({made.sizes}); plot or animate a trace of one run"
        )
    if member is not None and not isinstance(member, Integral):
        member = made.names.index(_checks.choice("member", member, made.names))
    every = np.arange(len(made))
    chosen = every if member is None else every[[_checks.integer("member", member, 0, every[-1])]]
    names, first = np.array(made.names, dtype=object), _sketches.sketch_of(made, chosen[0])
    figure.set_layout_engine("constrained")
    title = made.sizes
    if first["kind"] == "maze":
        figure.set_size_inches(5, 5)
        weights = made.prior * np.isin(every, chosen)
        draw_maze(
            figure.subplots(),
            first | {"dispenser": None if member is None else first["dispenser"]},
            0.15 * weights / weights.max(),
        )
        title += "\nThe dispenser is in one of the blue cells." * (member is None)
    elif first["kind"] == "arms" and (means := _sketches.arm_means(made.model)) is not None:
        figure.set_size_inches(6, 3.6)
        _draw_means(figure.subplots(), means[chosen], first["arms"], names[chosen])
    elif first["kind"] == "graph":
        shown = np.unique(np.linspace(0, len(chosen) - 1, _MOST_GRAPHS).round().astype(int))
        sketches = {names[m]: _sketches.sketch_of(made, m) for m in chosen[shown]}
        _draw_members(figure, sketches)
        if any(0 < len(x.get("nodes", ())) < len(x.get("node_of", ())) for x in sketches.values()):
            title += "\nStates that act alike are one node, and those out of reach are left out."
        if len(shown) < len(chosen):
            title += f"\n{len(shown)} members are shown. To see another, give its name as member."
    else:
        figure.set_size_inches(6, 1.6)
        draw_sizes(figure.subplots())
    figure.suptitle(escaped(title), fontsize=10)
    return figure


def _draw_members(figure: Figure, sketches: dict[str, dict[str, Any]]) -> None:
    sizes = np.array(
        [_graphs.inches(x) if x["kind"] == "graph" else (3, 1) for x in sketches.values()]
    )
    width, height = np.max(sizes, axis=0)
    columns = 2 if 2 * width <= _WIDEST and len(sketches) in (2, 4) else 1
    rows, scale = math.ceil(len(sketches) / columns), min(_WIDEST / max(width, height), 1)
    heights = np.reshape(sizes, (rows, columns, 2))[..., 1].max(axis=1)
    figure.set_size_inches(
        max(scale * columns * width, 5), scale * heights.sum() + 0.3 * rows + 0.5
    )
    axes: Any = figure.subplots(rows, columns, squeeze=False, height_ratios=heights)
    for ax, (name, sketch) in zip(axes.flat, sketches.items(), strict=True):
        if sketch["kind"] == "graph":
            _graphs.draw_graph(ax, sketch, scale)
        else:
            draw_sizes(ax)
        ax.set_title(escaped(f"member {shortened(name)}"), fontsize=9)


def draw_sizes(ax: Axes, sizes: str = "") -> None:
    text = "It is not drawn, since it is too large\nor does not list its states."
    ax.text(0.5, 0.5, escaped(f"{sizes}\n{text}".strip()), ha="center", va="center", color="0.3")
    ax.set_axis_off()


def _draw_means(ax: Axes, means: np.ndarray, arms: list[str], members: np.ndarray) -> None:
    """Bars for a few members, and otherwise a shade for each member and arm."""
    if len(members) > _MOST_BARS or means.size > 200 * len(members):
        image = ax.imshow(means, aspect="auto", interpolation="nearest", origin="lower")
        ax.figure.colorbar(image, ax=ax, label="mean reward")
        name_ticks(ax.yaxis, members)
        ax.set_ylabel("member")
    else:
        width = 0.8 / len(members)
        for k, (own, name) in enumerate(zip(means, members, strict=True)):
            places = np.arange(len(arms)) + (k + 0.5) * width - 0.4
            ax.bar(
                places,
                own,
                width,
                color=nth_pen(k)["color"],
                label=escaped(f"member {shortened(name)}"),
            )
        ax.set_ylabel("mean reward")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    name_ticks(ax.xaxis, arms)
    ax.set_xlabel("arm")


def draw_maze(ax: Axes, maze: dict[str, Any], weights: np.ndarray) -> AxesImage:
    """With each possible place of the dispenser shaded by its weight."""
    shades: Any = POSTERIOR | {"cmap": colormaps["Blues"].with_extremes(bad="0.25")}
    image = ax.imshow(maze_shades(maze, weights), **shades)
    grid = np.array([list(row) for row in maze["rows"]])
    for name, where, marker, colour in (
        ("start", maze["cells"][:1], "o", COLOURS[2]),
        ("dispenser", [maze["dispenser"]] if maze["dispenser"] else [], "*", COLOURS[4]),
        ("trap", np.argwhere(grid == "T"), "x", "black"),
    ):
        if len(where):
            ax.plot(*np.transpose(where)[::-1], marker, color=colour, markersize=11, label=name)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(True)
    legend_below(ax)
    return image


def maze_shades(maze: dict[str, Any], weights: np.ndarray) -> np.ndarray:
    shades = np.where(np.array([list(row) for row in maze["rows"]]) == "#", np.nan, 0)
    if len(weights) == len(maze["places"]):  # else the agent's class is another
        shades[tuple(np.transpose(maze["places"]))] = np.nan_to_num(weights)
    return shades


def legend_below(ax: Axes, below: float = 0) -> None:
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -below), ncols=3, frameon=False, fontsize=8)
