"""`gril plot` and `gril table`, and how their options name the parts of a result."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gril_jax
from gril_jax._base._errors import InputError, shown, unknown
from gril_jax._cli import _terminal
from gril_jax._cli._terminal import option, printable

if TYPE_CHECKING:
    import xarray as xr


_INCHES = {"": 1, "in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}  # TeX's point


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder, or a sweep's.")]
Select = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Keep only these values of agent, truth, t or a swept key."),
]
Labels = Annotated[
    list[str] | None,
    option("NAME=TEXT", "For an agent, a metric or a swept key; with $maths$.", "--label"),
]
Baseline = Annotated[
    str | None, option("AGENT|KEY=VALUE", "Show paired differences from an agent or a point.")
]


def plot(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A result, a sweep, or an experiment's .toml.")
    ],
    out: Annotated[Path, option("FILE", "A .pdf, .svg or .png file.")] = Path("figure.pdf"),
    metric: Annotated[
        list[str] | None, option("NAME", "By default the regret. Several go side by side.")
    ] = None,
    width: Annotated[str | None, option("SIZE", "In inches, or as in 8.5cm or 246pt.")] = None,
    height: Annotated[str | None, option("SIZE", "By default it follows the width.")] = None,
    select: Select = None,
    truth: Annotated[str | None, option("NAME", "By default the worst case.")] = None,
    baseline: Baseline = None,
    against: Annotated[str | None, option("KEY", "Put a swept key on the x axis.")] = None,
    quantiles: Annotated[
        tuple[float, float] | None, option("LOW HIGH", "Shade between quantiles of the runs.")
    ] = None,
    lai_robbins: Annotated[bool, typer.Option("--lai-robbins", help="Add that bound.")] = False,
    labels: Labels = None,
    colors: Annotated[list[str] | None, option("AGENT=COLOUR", "As in #0072B2.", "--color")] = None,
    xscale: Annotated[str | None, option("SCALE", "linear, log or symlog.")] = None,
    yscale: Annotated[str | None, option("SCALE", "linear, log or symlog.")] = None,
    member: Annotated[str | None, option("M", "Of an experiment's class.")] = None,
    style: Annotated[str | None, option("NAME", "A matplotlib style, or its file.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE even if gril plot did not make it.")
    ] = False,
) -> None:
    """Draw a figure for a paper, with its fonts embedded; or the class of an experiment file."""
    import matplotlib.pyplot as plt

    from gril_jax._results._dataset import agents_of, nameable
    from gril_jax._results._figures._style import check_figure_path, styled, write_figure

    check_figure_path(out, overwrite)
    across, down = _inches("--width", width), _inches("--height", height)
    if _terminal.is_experiment(folder):
        with styled(style):
            figure = gril_jax.plot(
                _terminal.class_in(folder)[0], member=_terminal.name_or_index(member)
            )
            write_figure(figure, out)
    else:
        with _selection(folder, select) as result, styled(style):
            figure = gril_jax.plot(
                result,
                metric or ("regret" if "regret" in result else "total_reward"),
                member=member,
                truth=truth,
                baseline=_baseline(result, baseline),
                against=against,
                quantiles=quantiles,
                lai_robbins=lai_robbins,
                labels=dict(_pairs("--label", labels, nameable(result))),
                colors=dict(_pairs("--color", colors, agents_of(result))),
                xscale=xscale,
                yscale=yscale,
                width=across,
            )
            figure.set_figheight(down or figure.get_figheight())
            write_figure(figure, out)
    plt.close(figure)
    print(printable(f"Wrote {out}"))


def table(
    folder: Folder,
    format: Annotated[str, option("markdown|latex", "LaTeX needs booktabs.")] = "markdown",
    metrics: Annotated[
        list[str] | None, option("NAME", "A column; by default those that run prints.", "--metric")
    ] = None,
    select: Select = None,
    baseline: Baseline = None,
    labels: Labels = None,
    by_agent: Annotated[bool, typer.Option("--by-agent", help="A column for each agent.")] = False,
) -> None:
    """Print the means at the last step, as a table for a paper."""
    from gril_jax._results._dataset import nameable

    with _selection(folder, select) as result:
        text = gril_jax.table(
            result,
            format,
            metrics=metrics or None,
            labels=dict(_pairs("--label", labels, nameable(result))),
            baseline=_baseline(result, baseline),
            by_agent=by_agent,
        )
    print(printable(text), end="")


@contextmanager
def _selection(folder: Path, select: list[str] | None) -> Iterator["xr.Dataset"]:
    from gril_jax._results._dataset import key_of

    with gril_jax.load(folder) as result:
        chosen: dict[str, list[Any]] = {}
        names = [str(x) for x in result.indexes if x != "run"]
        axes = {key_of(x): x for x in names} | {x: x for x in names}
        for key, value in _values("--select", select, result, axes):
            chosen.setdefault(key, []).append(value)
        yield result.sel(
            {key: sorted(set(x), key=None if key == "t" else x.index) for key, x in chosen.items()}
        )


def _baseline(result: "xr.Dataset", typed: str | None) -> str | dict[str, Any] | None:
    from gril_jax._results._dataset import agents_of, key_of, keys_of

    if typed is None or "=" not in typed or typed in agents_of(result):
        return typed
    axes = {key: name for name in keys_of(result) for key in (key_of(name), name)}
    if not axes:
        raise unknown("baseline", typed, agents_of(result))
    return dict(_values("--baseline", [typed], result, axes))


def _values(
    flag: str, typed: list[str] | None, result: "xr.Dataset", axes: dict[str, str]
) -> Iterator[tuple[str, Any]]:
    """For each KEY=VALUE that was typed, the axis that `axes` gives for KEY, and VALUE's label."""
    for key, text in _pairs(flag, typed, list(axes)):
        labels, meanings = result[axes[key]].to_numpy().tolist(), [text]
        with suppress(ValueError):
            meanings.append(json.loads(text))
        if not (found := [x for x in labels if x in meanings or str(x) == text]):
            has = f"has {shown(labels)}"
            if key == "t" and text.isdecimal() and len(text) < 20:
                nearest = min((abs(t - int(text)), t) for t in labels)[1]
                has = f"has no such checkpoint, and the nearest is {nearest}"
            raise InputError(f"{flag} has {key} = {shown(text)}; the result {has}")
        yield axes[key], found[0]


def _pairs(flag: str, typed: list[str] | None, keys: list[str]) -> Iterator[tuple[str, str]]:
    """Split each KEY=VALUE after the longest of `keys` that fits, since a key may contain "="."""
    for text in typed or ():
        if "=" not in text:
            raise InputError(f"{flag} is {shown(text)}; it must have the form NAME=VALUE")
        if not (found := [key for key in keys if re.match(rf"\s*{re.escape(key)}\s*=", text)]):
            raise unknown(f"name in {flag}", text.partition("=")[0], keys)
        key = max(found, key=len)
        yield key, text.partition(key)[2].partition("=")[2].strip()


def _inches(flag: str, typed: str | None) -> float | None:
    if typed is None:
        return None
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(in|cm|mm|pt|)\s*", typed)
    if not (found and 1 <= (inches := float(found[1]) * _INCHES[found[2]]) <= 40):
        raise InputError(
            f"{flag} is {shown(typed)}; it must be from 1 to 40 inches, as in 3.25 or 8.5cm"
        )
    return inches
