"""The picture of a run's truth with the agent in it, at any one step."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from gril_jax._results._figures import _graphs
from gril_jax._results._figures._classes import draw_maze, draw_sizes, legend_below, maze_shades
from gril_jax._results._figures._style import COLOURS, name_ticks

Show: TypeAlias = Callable[[int], None]  # moves the picture to the step in that place of the run

_AGENT = COLOURS[1]


def sketch_in(trace: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(trace.attrs["sketch"]))


def draw_scene(ax: Axes, run: xr.Dataset, scale: float = 1.0) -> Show:
    """`scale` is the share that `ax` has of the size that a graph wants."""
    sketch = sketch_in(run)
    if sketch["kind"] == "maze":
        return _in_maze(ax, run, sketch)
    if sketch["kind"] == "arms":
        return _on_arms(ax, run, sketch)
    if sketch["kind"] == "graph":
        return _on_graph(ax, run, sketch, scale)
    draw_sizes(ax, sketch["text"])
    return lambda _: None


def _in_maze(ax: Axes, run: xr.Dataset, maze: dict[str, Any]) -> Show:
    posterior, drawn = run["posterior"].to_numpy(), run["drawn"].to_numpy()
    cells, places = np.array(maze["cells"])[:, ::-1], np.array(maze["places"])[:, ::-1]
    path = cells[np.append(run["state"], run["observation"][-1])]
    path = path + np.linspace(-0.25, 0.25, len(path))[:, None]  # so that a way walked twice shows
    follows = (drawn >= 0) & (posterior.shape[1] == len(places))
    (walked,) = ax.plot([], [], color=_AGENT, linewidth=1)
    (agent,) = ax.plot([], [], "o", color=_AGENT, markersize=7, label="agent", zorder=4)
    goal_style: Any = {"markersize": 14, "markerfacecolor": "none", "markeredgewidth": 1.5}
    label = "member followed" if follows.any() else None
    (goal,) = ax.plot([], [], "s", color=_AGENT, label=label, **goal_style)
    image = draw_maze(ax, maze, posterior[0])

    def show(i: int) -> None:
        image.set_data(maze_shades(maze, posterior[i]))
        walked.set_data(*path[: i + 2].T)
        agent.set_data(*path[[i + 1]].T)
        goal.set_data(*places[drawn[[i]][follows[[i]]]].T)

    return show


def _on_arms(ax: Axes, run: xr.Dataset, sketch: dict[str, Any]) -> Show:
    means, taken = run["true_mean"].to_numpy(), run["action"].to_numpy()
    arms = np.arange(means.shape[1])
    bars = ax.bar(arms, means[0], color="0.82", label="true mean")
    ax.bar(0, 0, color=_AGENT, alpha=0.5, label="arm pulled")
    names = ("arm_mean", "arm_low", "arm_high", "drawn_mean")
    laws = [run[x].to_numpy() for x in names if x in run and run[x].notnull().any()]
    if has_laws := len(laws) == len(names):
        (spans,) = ax.plot([], [], color=COLOURS[0], label="posterior, 95%")
        (middles,) = ax.plot([], [], "o", color=COLOURS[0], markersize=4)
        (draws,) = ax.plot([], [], "x", color="black", markersize=6, label="drawn mean")
    low, high = np.nanquantile([means, *laws], [0, 1])
    ax.set(
        xlabel="arm",
        ylabel="mean reward",
        ylim=(min(low, 0), max(high, 0) + (high - low) / 20 or 1),
    )
    name_ticks(ax.xaxis, sketch["arms"])
    legend_below(ax, 0.16)

    def show(i: int) -> None:
        for arm, bar in enumerate(bars):
            bar.set(height=means[i, arm], facecolor=(_AGENT, 0.5) if arm == taken[i] else "0.82")
        if has_laws:
            mean, lows, highs, drawn = (x[i] for x in laws)
            spans.set_data(arms.repeat(3), np.column_stack([lows, highs, np.nan * lows]).ravel())
            middles.set_data(arms, mean)
            draws.set_data(arms + 0.2, drawn)

    return show


def _on_graph(ax: Axes, run: xr.Dataset, sketch: dict[str, Any], scale: float) -> Show:
    places = _graphs.draw_graph(ax, sketch, scale)
    nodes = np.array(sketch["node_of"])[run["state"]]
    ring: Any = {"color": COLOURS[3], "markersize": 30 * max(min(scale, 1), 0.6), "alpha": 0.45}
    (agent,) = ax.plot([], [], "o", zorder=4, label="the state before this step", **ring)
    ax.plot([], [], "o", color=COLOURS[2], markersize=ring["markersize"], label="a start")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), markerscale=0.35, frameon=False, ncols=2)
    return lambda i: agent.set_data(*places[nodes[[i]]].T)
