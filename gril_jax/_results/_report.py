"""One page that shows a result, or a sweep of them."""

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
import xarray as xr
from matplotlib.figure import Figure

from gril_jax._base._columns import Column
from gril_jax._results import _tables
from gril_jax._results._dataset import columns_in, details_of, experiment_of
from gril_jax._results._figures._pages import page
from gril_jax._results._figures._plots import standard_figures, sweep_figures
from gril_jax._results._statistics._intervals import REGRETS
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._summary import summarise, usual_differences
from gril_jax._results._storage import _sweeps
from gril_jax._results._storage._folder import claim, identity_in
from gril_jax._results._storage._netcdf import SWEEP, open_result
from gril_jax._results._tables import ROUNDING, TextTable

REPORT = "report.html"
_QUANTILES = (
    {"least": 0} | {f"{q:.0%}": q for q in (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)} | {"most": 1}
)
_PROVENANCE = ("part", "versions", "device", "kernels", "compile_seconds", "run_seconds")
_MOST_TRUTHS = 8  # in the tables, which keep those with the largest regrets
_MOST_DRAWN = 24  # points of a sweep that get figures of their own


def write_report(path: Path) -> Path:
    path = path.parent if path.is_file() else path
    points = _sweeps.read_sweep(path).points if (path / SWEEP).exists() else [_sweeps.Point("", {})]
    # Refuse a folder that has no result, before claiming it writes a manifest there.
    open_result(path / points[0].folder).close()
    with claim(path, identity_in(path) or REPORT, overwrite=False, names=[REPORT]) as folder:
        sections, summaries, columns = [], [], dict[str, Column]()
        for point in points:
            with open_result(path / point.folder) as result:
                summaries.append(summarise(result))
                columns |= columns_in(result)
                section = _section(result, summaries[-1], drawn=len(points) <= _MOST_DRAWN)
            sections.append(section | {"point": point.values})
        overview = _overview(points, summaries, columns) if points[0].values else None
        values = {"name": path.resolve().name, "overview": overview, "sections": sections}
        folder.add(REPORT, lambda file: render(REPORT, file, **values))
    return path / REPORT


def _overview(
    points: list[_sweeps.Point], summaries: list[pd.DataFrame], columns: dict[str, Column]
) -> dict[str, Any]:
    summary, keys = _sweeps.joint_summary(points, summaries)
    last = _tables.last_rows(summary, keys)
    metrics = _tables.printed(last, columns)
    return {
        "images": _images(sweep_figures(summary, keys, columns.values())),
        "table": _tables.wide(
            _tables.worst_case_if_many(last, metrics), [*keys, "agent", "truth"], metrics
        ),
    }


def _section(result: xr.Dataset, summary: pd.DataFrame, *, drawn: bool) -> dict[str, Any]:
    details, steps = details_of(result), int(result["t"][-1])
    last = summary[summary["t"] == steps]
    truths = result["truth"].to_numpy().tolist()
    if len(truths) > _MOST_TRUTHS:
        metric, sign = ("regret", 1) if "regret" in result else ("total_reward", -1)
        rows = last[(last["metric"] == metric) & (last["truth"] != "worst")]
        worst = (sign * rows["mean"]).groupby(rows["truth"]).max()
        truths = worst.nlargest(_MOST_TRUTHS).index.tolist()
    end = result.sel(truth=truths, t=[steps])
    return {
        "steps": steps,
        "runs": int(last["runs"].max()),
        "kept": result.sizes["run"],
        "hidden_truths": result.sizes["truth"] - len(truths),
        "notices": details["notices"],
        "images": _images(standard_figures(result, summary)) if drawn else {},
        "means": _tables.wide(last[last["truth"].isin([*truths, "worst"])], ["agent", "truth"]),
        "differences": _tables.wide(usual_differences(Sample(end)), ["agent", "baseline", "truth"]),
        "growth": TextTable(
            ["agent", "truth", "exponent"], _tables.regret_exponents(result.sel(truth=truths)), 2
        ),
        "quantiles": TextTable(["agent", "truth", "of", *_QUANTILES], list(_quantiles(end)), 3),
        "assumptions": details["assumptions"],
        "recoverable": details["recoverable"],
        "bounds": {"error of the members' plans": details["bounds"].get("planning")}
        | details["agents"],
        "provenance": {
            "class": details["class"],
            "digest": result.attrs["digest"],
            "format version": int(result.attrs["format_version"]),
            **{key.replace("_", " "): details.get(key) for key in _PROVENANCE},
        },
        "experiment": tomli_w.dumps(experiment_of(result)),
    }


def _images(figures: dict[str, Any]) -> dict[str, str]:
    return {name: embedded(figure) for name, figure in figures.items()}


def _quantiles(end: xr.Dataset) -> Iterator[list[str]]:
    """Rows of quantiles over the runs. Bandits also get the pseudo-regret's, as in papers."""
    metrics: Sequence[str] = (
        REGRETS[:2] if details_of(end)["class"].get("states") == 1 else ["realised_regret"]
    )
    metrics = metrics if "regret" in end else ["total_reward"]
    for agent, truth in itertools.product(end["agent"].to_numpy(), end["truth"].to_numpy()):
        runs = end.sel(agent=agent, truth=truth)
        rounding = (
            ROUNDING * abs(float(runs["total_reward"].mean())) if "total_reward" in end else 0
        )
        for metric in (metric for metric in metrics if metric in end):
            found = np.quantile(runs[metric].to_numpy(), list(_QUANTILES.values()))
            cells = (f"{value * (abs(value) > rounding):z,.5g}" for value in found)
            yield [agent, truth, metric.replace("_", " "), *cells]


def render(template: str, path: Path, **values: Any) -> None:
    path.write_text(page(template, **values), encoding="utf-8")


def embedded(figure: Figure) -> str:
    """The figure as the address of an image, at twice its size on the page."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=160)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
