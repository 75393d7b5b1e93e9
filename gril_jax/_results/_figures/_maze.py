"""A gridworld trace as a map: the maze, the path, and the last posterior over places."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from gril_jax._results._figures._style import COLOURS


def draw_maze(ax: Axes, run: xr.Dataset, maze: dict[str, Any]) -> None:
    cells, places = np.array(maze["cells"]), np.array(maze["places"])
    grid = np.array([list(row) for row in maze["rows"]])
    posterior = np.where(grid == "#", np.nan, 0)
    posterior[tuple(places.T)] = np.nan_to_num(run["posterior"].isel(t=-1))
    ax.imshow(
        posterior, cmap=colormaps["Blues"].with_extremes(bad="0.25"), norm=PowerNorm(0.5, 0, 1)
    )
    path = cells[np.append(run["state"], run["observation"][-1])]
    drift = np.linspace(-0.25, 0.25, len(path))[:, None]  # so that a path walked twice shows twice
    ax.plot(*(path + drift).T[::-1], color=COLOURS[1], linewidth=1)
    truth = places[run["member"].to_numpy() == run.attrs["truth"]]
    for name, where, marker, colour in (
        ("start", path[:1], "o", COLOURS[2]),
        ("dispenser", truth, "*", COLOURS[4]),
        ("trap", np.argwhere(grid == "T"), "x", "black"),
    ):
        if len(where):
            ax.plot(*where.T[::-1], marker, color=colour, markersize=9, label=name)
    ax.set(xticks=[], yticks=[])
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False, fontsize=8)
