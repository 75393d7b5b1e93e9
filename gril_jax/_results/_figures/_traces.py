"""One run step by step, as a table and as a picture."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gril_jax._results._figures._classes import POSTERIOR
from gril_jax._results._figures._scenes import draw_scene, sketch_in
from gril_jax._results._figures._style import COLOURS, escaped, name_ticks, nth_pen, shortened

_COLUMNS = 32  # the most members whose posterior a table or a picture shows
_ARMS = 10  # the most whose posterior a picture shows
_LINES = 100  # the most epochs that are marked across the panels
_KEY_WIDTH = 90  # letters
_TRUTH = COLOURS[2]


def tabulate(trace: xr.Dataset) -> pd.DataFrame:
    """A row for each agent and step, with names for indices where the class has them."""
    by_step = trace.drop_dims(set(trace.dims) - {"agent", "t"}).drop_vars("probability_error")
    table = by_step.to_dataframe().reset_index()
    laws = trace["probability"].to_numpy().reshape(len(table), -1)
    taken = pd.Series(laws[table.index, table["action"]], name="probability of the action")
    error = trace["probability_error"].broadcast_like(trace["action"]).to_numpy().ravel()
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
    parts = [table, posterior.dropna(axis=1, how="all").round(9), taken]
    return pd.concat(parts, axis=1).assign(**{"its standard error, at most": error})


class Panels(NamedTuple):
    """The panels that are drawn against the step, from the top down. All agents have the same."""

    heights: dict[str, float]  # in inches
    members: np.ndarray  # whose posterior is shown

    @classmethod
    def of(cls, trace: xr.Dataset) -> "Panels":
        def has(name: str) -> bool:
            return name in trace and bool(trace[name].notnull().any())

        members = _leading(trace)
        believes = bool(
            has("posterior") or has("representation_posterior") or (trace["drawn"] >= 0).any()
        )
        heights = {
            "member": believes * float(np.clip(0.9 + 0.25 * len(members), 1.6, 3.2)),
            "mean": 2.6 * has("arm_mean"),
            "hidden state": 1.4 * ("belief" in trace or sketch_in(trace).get("is_hidden", False)),
            "action": 1.1,
            "observation": 1.1 * bool(np.ptp(trace["observation"].values) > 0),
            "reward": 1.1,
            "regret": 1.1 * (has("regret") or has("realised_regret")),
        }
        return cls({name: height for name, height in heights.items() if height}, members)

    def draw(self, axes: Sequence[Axes], run: xr.Dataset, *, named: bool = True) -> Any:
        """One agent's run. Returns the image of its posterior, if it has that panel."""
        image = None
        for ax, name in zip(axes, self.heights, strict=True):
            if name == "member":
                image = _draw_posterior(ax, run, self.members)
            elif name in _DRAWN_BY:
                _DRAWN_BY[name](ax, run)
            else:
                _draw_series(ax, run, name)
            is_realised = name == "regret" and "regret" not in run
            ax.set_ylabel(("realised\nregret" if is_realised else name) * named)
        starts = run["t"][run["resampled"] & ~run["resampled"].all()] - 0.5  # unless all are
        for ax in axes if len(starts) <= _LINES else axes[:1]:
            top = 1 if len(starts) <= _LINES else 0.02
            ax.vlines(starts, 0, top, "0.6", linewidth=0.5, transform=ax.get_xaxis_transform())
        axes[-1].set_xlabel("step $t$")
        axes[-1].xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return image

    def key(self, trace: xr.Dataset) -> str:
        """What the marks mean, and what is left out."""
        members, arms = trace.sizes["member"], trace.sizes["choice"]
        epochs = (trace["resampled"] & ~trace["resampled"].all("t")).any()
        notes = [
            (epochs, "Grey lines start epochs."),
            (
                (trace["drawn"] >= 0).any(),
                "Orange is the member followed, and green the truth.",
            ),
            (
                "member" in self.heights and len(self.members) < members,
                f"Only {len(self.members)} of the {members:,} members are shown.",
            ),
            (
                "mean" in self.heights,
                "Each arm has its posterior's mean and 95% band. Draws are dots; truths, dashes.",
            ),
            (
                "mean" in self.heights and arms > _ARMS,
                f"Only the {_ARMS} most pulled of {arms:,} arms are shown.",
            ),
            ("belief" in trace, "The hidden state is green, over the followed member's belief."),
        ]
        return textwrap.fill(" ".join(text for applies, text in notes if applies), _KEY_WIDTH)


def title_of(trace: xr.Dataset) -> str:
    return f"Run {trace.attrs['run']}, truth {shortened(trace.attrs['truth'])}."


def draw_trace(figure: Figure, trace: xr.Dataset) -> Figure:
    """A column for each agent: its posterior and draws, its actions, percepts and rewards."""
    trace = trace if "agent" in trace.dims else trace.expand_dims("agent")
    agents, panels, mazes = (
        trace.sizes["agent"],
        Panels.of(trace),
        sketch_in(trace)["kind"] == "maze",
    )
    heights = list(panels.heights.values())
    size = (max(7, 4.2 * agents), sum(heights) + 0.8 + 3.5 * mazes)
    figure.set(size_inches=size, layout_engine="constrained")
    layout = figure.add_gridspec(1 + mazes, 1, height_ratios=[3.5, sum(heights)][1 - mazes :])
    cells = layout[-1].subgridspec(len(heights), agents, height_ratios=heights)
    grid: Any = cells.subplots(sharex=True, squeeze=False)
    maps = layout[0].subgridspec(1, agents)
    for column, axes in enumerate(grid.T):
        run = trace.isel(agent=column)
        if mazes:
            draw_scene(figure.add_subplot(maps[column]), run)(run.sizes["t"] - 1)
        image = panels.draw(axes, run, named=column == 0)
        axes[0].set_title(shortened(str(run["agent"].item())), parse_math=False)
    for name, row in zip(panels.heights, grid, strict=True):
        if name in ("reward", "regret"):  # on one scale, so that agents can be compared
            limits = [ax.get_ylim() for ax in row]
            for ax in row:
                ax.set_ylim(np.min(limits), np.max(limits))
    if image:
        figure.colorbar(image, ax=grid[0], label="posterior", ticks=[0, 0.1, 0.5, 1], pad=0.01)
    title = f"{title_of(trace)}\n{panels.key(trace)}".strip()
    figure.suptitle(title, fontsize=10, parse_math=False)
    return figure


def label_of(run: xr.Dataset, name: str, value: Any) -> str:
    """The user's own word for a value of the `action`, `observation` or `state`."""
    labels = _labels(run).get(name)
    return str(labels[int(value)]) if labels else f"{value:.4g}"


def _draw_series(ax: Axes, run: xr.Dataset, name: str) -> None:
    """Labels that are numbers stand at their values. Others get a row each, if they occur."""
    values, labels = run[name].to_numpy(), np.array(list(_labels(run).get(name, ())), dtype=object)
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy()
    if len(labels) and not np.isfinite(numbers).all():
        texts = pd.unique(labels if len(set(labels)) <= 8 else labels[np.unique(values)])
        values = pd.Index(texts).get_indexer(labels[values])
        name_ticks(ax.yaxis, texts, most=8)
        ax.set_ylim(-0.5, len(texts) - 0.5)
    else:
        values = numbers[values] if len(labels) else values
        ax.yaxis.set_major_locator(MaxNLocator(4, integer=bool(np.all(values % 1 == 0))))
        ax.margins(y=0.15)
    ax.plot(run["t"], values, ".", markersize=3, color=COLOURS[0], rasterized=True)


def _draw_regret(ax: Axes, run: xr.Dataset) -> None:
    regret = run["regret" if "regret" in run else "realised_regret"].dropna("t")
    ax.plot(regret["t"], regret, color=COLOURS[0], linewidth=1)


def _strip(ax: Axes, run: xr.Dataset, weights: xr.DataArray) -> Any:
    """A row of shades for each of some `weights`."""
    t = run["t"].to_numpy()
    extent = (t[0] - 0.5, t[-1] + 0.5, -0.5, weights.shape[1] - 0.5)
    style: Any = {"origin": "lower", "aspect": "auto", "interpolation": "nearest", **POSTERIOR}
    return ax.imshow(weights.to_numpy().T, extent=extent, **style)


def _draw_hidden(ax: Axes, run: xr.Dataset) -> None:
    states = run.sizes.get("hidden", int(run["state"].max()) + 1)
    if "belief" in run:
        _strip(ax, run, run["belief"])
    dots: Any = {
        "markersize": 5,
        "markeredgecolor": "white",
        "markeredgewidth": 0.3,
        "rasterized": True,
    }
    ax.plot(run["t"], run["state"], ".", color=_TRUTH, **dots)
    name_ticks(ax.yaxis, list(_labels(run).get("state", range(states))), most=8)


def _draw_arms(ax: Axes, run: xr.Dataset) -> None:
    t, pulls = run["t"], np.bincount(run["action"], minlength=run.sizes["choice"])
    if run["arm_mean"].isnull().all():
        _say(ax, "no posterior over each arm's mean")
        return
    for k, arm in enumerate(np.sort(np.argsort(-pulls, kind="stable")[:_ARMS])):
        own, colour = run.isel(choice=arm), nth_pen(k)["color"]
        name = escaped(shortened(label_of(run, "action", arm), 16))
        ax.plot(t, own["arm_mean"], color=colour, linewidth=1, label=f" {name}")
        ax.fill_between(
            t,
            own["arm_low"],
            own["arm_high"],
            color=colour,
            alpha=0.12,
            linewidth=0,
            rasterized=True,
        )
        ax.plot(t, own["true_mean"], "--", color=colour, linewidth=0.7)
        if "drawn_mean" in own:
            ax.plot(
                t,
                own["drawn_mean"],
                ".",
                color=colour,
                markersize=min(2, 600 / len(t)),
                alpha=0.6,
                rasterized=True,
            )
    ax.legend(
        ncols=5, fontsize=7, loc="lower right", frameon=True, columnspacing=0.8, handlelength=1
    )


_DRAWN_BY = {"mean": _draw_arms, "hidden state": _draw_hidden, "regret": _draw_regret}


def _draw_posterior(ax: Axes, run: xr.Dataset, members: Any) -> Any:
    t, drawn = run["t"].to_numpy(), run["drawn"].to_numpy()
    image = _strip(ax, run, run["posterior"].isel(member=members))
    seen = np.isin(drawn, members)
    ax.plot(t[seen], np.searchsorted(members, drawn[seen]), "s", markersize=1.5, color=COLOURS[1])
    if "representation" in run.dims and run["representation_posterior"].notnull().any():
        own = ax.twinx()
        for k, weights in enumerate(run["representation_posterior"].dropna("representation").T):
            own.plot(t, weights, label=str(k), **nth_pen(k))
        own.set_ylim(-0.02, 1.02)
        own.legend(title="posterior of representation", ncols=4, fontsize=8, title_fontsize=8)
    elif run["posterior"].isnull().all():
        _say(ax, "no posterior over members")
    names = run["member"].to_numpy()[members]
    name_ticks(ax.yaxis, names, most=_COLUMNS)
    for place in np.flatnonzero(names == run.attrs["truth"]):
        ax.get_yticklabels()[place].set(color=_TRUTH, fontweight="bold")
    return image


def _say(ax: Axes, text: str) -> None:
    ax.text(0.5, 0.5, text, ha="center", color="0.4", transform=ax.transAxes)


def _labels(trace: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(trace.attrs["labels"]))


def _leading(trace: xr.Dataset) -> Any:
    """The members to show: the truth, those most often drawn, and those of highest posterior."""
    drawn, members = trace["drawn"].to_numpy(), trace.sizes["member"]
    score = np.nan_to_num(trace["posterior"].to_numpy()).reshape(-1, members).max(axis=0)
    score += np.bincount(drawn[drawn >= 0], minlength=members)
    score[trace["member"].to_numpy() == trace.attrs["truth"]] = np.inf
    return np.sort(np.argsort(-score, kind="stable")[:_COLUMNS])
