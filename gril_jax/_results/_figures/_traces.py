"""One run step by step, as a table and as a picture."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gril_jax._results._figures._style import (
    COLOURS,
    nth_pen,
    shortened,
)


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


_COLUMNS = 32  # the most members whose posterior a table or a picture shows
_LINES = 100  # the most epochs that are marked across the panels


def tabulate(trace: xr.Dataset) -> pd.DataFrame:
    """A row for each agent and step, with names for indices where the class has them."""
    table = trace.drop_dims(set(trace.dims) - {"agent", "t"}).to_dataframe().reset_index()
    laws = trace["probability"].to_numpy().reshape(len(table), -1)
    taken = pd.Series(laws[table.index, table["action"]], name="probability of the action")
    names = _labels(trace) | {"drawn": [*trace["member"].to_numpy(), ""]}  # −1 is for none
    for column in table.columns.intersection(names):
        table[column] = np.array(list(names[column]), dtype=object)[table[column]]
    shown = trace["posterior"].isel(member=_leading(trace))
    headers = [f"posterior {name}" for name in shown["member"].to_numpy()]
    posterior = pd.DataFrame(shown.to_numpy().reshape(len(table), -1), columns=headers)
    if len(headers) < trace.sizes["member"]:
        posterior["posterior of the others"] = (1 - posterior.sum(axis=1, skipna=False)).clip(0)
    for k in range(trace.sizes.get("representation", 0)):
        weights = trace["representation_posterior"].isel(representation=k)
        posterior[f"posterior of representation {k}"] = weights.to_numpy().ravel()
    return pd.concat([table, posterior.dropna(axis=1, how="all").round(9), taken], axis=1)


def draw_trace(figure: Figure, trace: xr.Dataset) -> Figure:
    """A column for each agent: its posterior and draws, its actions, percepts and rewards."""
    trace = trace if "agent" in trace.dims else trace.expand_dims("agent")
    agents, labels, members = trace.sizes["agent"], _labels(trace), _leading(trace)
    mazes = "maze" in labels
    believes = any(trace[x].notnull().any() for x in trace if str(x).endswith("posterior"))
    believes |= bool((trace["drawn"] >= 0).any())
    series = ["action", *["observation"] * bool(np.ptp(trace["observation"].values)), "reward"]
    epoch_starts = trace["resampled"] & ~trace["resampled"].all("t")  # unless every step is one
    heights = [3.2] * believes + [1.1] * len(series)
    size = (max(7, 4.2 * agents), sum(heights) + 0.6 * (not believes) + 3.5 * mazes)
    figure.set(size_inches=size, layout_engine="constrained")
    layout = figure.add_gridspec(1 + mazes, 1, height_ratios=[3.5, sum(heights)][1 - mazes :])
    panels = layout[-1].subgridspec(len(heights), agents, height_ratios=heights)
    grid: Any = panels.subplots(sharex=True, sharey="row", squeeze=False)
    maps = layout[0].subgridspec(1, agents)
    for column, axes in enumerate(grid.T):
        run = trace.isel(agent=column)
        if mazes:
            draw_maze(figure.add_subplot(maps[column]), run, labels["maze"])
        image = _draw_posterior(axes[0], run, members) if believes else None
        for ax, name in zip(axes[-len(series) :], series, strict=True):
            values = run[name].to_numpy()
            if name in labels:  # percepts that differ only in their reward share a row
                texts = list(dict.fromkeys(labels[name]))
                values = np.array([texts.index(text) for text in labels[name]])[values]
            ax.plot(run["t"], values, ".", markersize=3, color=COLOURS[0], rasterized=True)
            if name in labels and len(set(labels[name])) <= 8:
                _name_ticks(ax, texts)
            elif name != "reward":
                ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
            ax.set_ylabel(name if column == 0 else "")
            ax.margins(y=0.15)
        starts = run["t"][epoch_starts.isel(agent=column)] - 0.5
        for ax in axes if len(starts) <= _LINES else axes[:1]:
            top = 1 if len(starts) <= _LINES else 0.02
            ax.vlines(starts, 0, top, "0.6", linewidth=0.5, transform=ax.get_xaxis_transform())
        axes[0].set_title(shortened(str(run["agent"].item())), parse_math=False)
        axes[-1].set_xlabel("step $t$")
    if image:
        grid[0, 0].set_ylabel("member")
        figure.colorbar(image, ax=grid[0], label="posterior", ticks=[0, 0.1, 0.5, 1], pad=0.01)
    title = f"Run {trace.attrs['run']}, truth {shortened(trace.attrs['truth'])}."
    title += " Grey lines start epochs." * bool(epoch_starts.any())
    title += " Orange marks the member that is followed." * bool((trace["drawn"] >= 0).any())
    figure.suptitle(title, fontsize=10, parse_math=False)
    return figure


def _draw_posterior(ax: Axes, run: xr.Dataset, members: Any) -> Any:
    t, drawn = run["t"].to_numpy(), run["drawn"].to_numpy()
    image = ax.imshow(
        run["posterior"].isel(member=members).to_numpy().T,
        extent=(t[0] - 0.5, t[-1] + 0.5, -0.5, len(members) - 0.5),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        cmap="Blues",
        norm=PowerNorm(0.5, 0, 1),
    )
    seen = np.isin(drawn, members)
    ax.plot(t[seen], np.searchsorted(members, drawn[seen]), "s", markersize=1.5, color=COLOURS[1])
    if "representation" in run.dims and run["representation_posterior"].notnull().any():
        own = ax.twinx()
        for k, weights in enumerate(run["representation_posterior"].dropna("representation").T):
            own.plot(t, weights, label=str(k), **nth_pen(k))
        own.set_ylim(-0.02, 1.02)
        own.legend(title="posterior of representation", ncols=4, fontsize=8, title_fontsize=8)
    elif run["posterior"].isnull().all():
        ax.text(
            0.5, 0.5, "no posterior over members", ha="center", color="0.4", transform=ax.transAxes
        )
    _name_ticks(ax, run["member"].to_numpy()[members])
    return image


def _name_ticks(ax: Axes, names: Any) -> None:
    texts = [shortened(str(name), 16) for name in names]
    ax.set_yticks(range(len(texts)), texts, parse_math=False, fontsize=9 if len(texts) < 16 else 6)


def _labels(trace: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(trace.attrs["labels"]))


def _leading(trace: xr.Dataset) -> Any:
    """The members to show: the truth, those most often drawn, and those of highest posterior."""
    drawn, members = trace["drawn"].to_numpy(), trace.sizes["member"]
    score = np.nan_to_num(trace["posterior"].to_numpy()).reshape(-1, members).max(axis=0)
    score += np.bincount(drawn[drawn >= 0], minlength=members)
    score[trace["member"].to_numpy() == trace.attrs["truth"]] = np.inf
    return np.sort(np.argsort(-score, kind="stable")[:_COLUMNS])
