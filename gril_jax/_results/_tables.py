"""The last checkpoint as a table for the terminal, LaTeX or Markdown. Users' text stays text."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._base import _checks
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, shown
from gril_jax._results._dataset import SUMS, columns_in, key_of, keys_of, nameable, points_of
from gril_jax._results._statistics._intervals import REGRETS
from gril_jax._results._statistics._summary import (
    Baseline,
    compare,
    estimate,
    growth_exponent,
    summarise,
)

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # which, like a star, would be read as an option of the row before
    "*": "{*}",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "∞": r"$\infty$",
}
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":  # pdfLaTeX has them only as maths
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _LATEX[_letter] = f"$\\{_name.title() if _letter.isupper() else _name.lower()}$"


def latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in " ".join(text.split())))


def markdown(text: str) -> str:
    """An underscore within a word, and an ampersand that starts no entity, need no escape."""
    special = r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)"
    return re.sub(special, r"\\\g<0>", " ".join(text.split())).replace("<", "&lt;")


def escaped_but_maths(label: str, escape: Callable[[str], str]) -> str:
    pieces = re.split(r"(\s*(?<!\\)\$.+?(?<!\\)\$\s*)", label)
    bar = r"\\vert " if escape is markdown else "|"  # which would end a Markdown cell
    return "".join(
        re.sub(r"(?<!\\)\|", bar, piece) if i % 2 else escape(piece.replace(r"\$", "$"))
        for i, piece in enumerate(pieces)
    )


def checked_labels(labels: Mapping[str, str] | None, names: list[str]) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise InputError(f"labels is {shown(labels)}; it must be a dict of texts by agent")
    return {
        _checks.choice("name in labels", name, names): _checks.label(f"labels[{name!r}]", text)
        for name, text in (labels or {}).items()
    }


def _latex_table(
    header: list[str], rows: list[list[str]], labels: int, comments: list[str], notes: list[str]
) -> str:
    first, *body = (" & ".join(row) + r" \\" for row in [header, *rows])
    lines = [
        *(f"% {comment}" for comment in comments),
        r"\begin{tabular}{" + "l" * labels + "r" * (len(header) - labels) + "}",
        *(r"\toprule", first, r"\midrule", *body, r"\bottomrule"),
        *(rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {note}}} \\" for note in notes),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _markdown_table(
    header: list[str], rows: list[list[str]], labels: int, _: list[str], notes: list[str]
) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    return "\n\n".join(["\n".join(lines), *notes]) + "\n"


class Format(NamedTuple):
    text: Callable[[str], str]
    number: Callable[[str], str]
    # From the header, the rows, how many columns are labels, comments for the author, and notes.
    table: Callable[[list[str], list[list[str]], int, list[str], list[str]], str]


FORMATS = {
    "latex": Format(latex, lambda cell: cell.replace("-", "$-$"), _latex_table),
    "markdown": Format(markdown, str, _markdown_table),
}


MARK = "?"  # after an interval that is doubtful
ROUNDING = 4e-15  # of a regret, as a share of the totals whose difference it is
DOUBT = f"{MARK} The runs are too few to support this interval, and it may be too narrow"
_MOST_TRUTHS = 9  # with more truths than this, only the worst case is shown


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    labels: int  # how many of the first columns say what a row is about

    @property
    def has_doubts(self) -> bool:
        return any(cell.endswith(MARK) for row in self.rows for cell in row[self.labels :])


def table(
    result: xr.Dataset,
    format: str = "markdown",
    *,
    metrics: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    baseline: Baseline | None = None,
    by_agent: bool = False,
) -> str:
    """Each agent's means at the last checkpoint, as `mean [low, high]` with a 95% interval.

    Args:
        result: what `simulate` or `load` returned, or a selection from it. A sweep has rows for
            each point.
        format: "markdown", or "latex" for a `tabular` that needs the package booktabs.
        metrics: the columns; by default those that `gril run` prints.
        labels: what to call agents, swept keys or metrics. They may hold maths between dollars.
        baseline: as in `compare`. The cells are then paired differences from it.
        by_agent: whether each agent has columns of its own, in place of rows.
    """
    style = FORMATS[_checks.choice("format", format, FORMATS)]
    keys, columns = keys_of(result), columns_in(result)
    ends = sorted({int(point["t"].max()) for _, point in points_of(result)})
    end = result.sel(t=ends) if "t" in result.dims else result
    labels = checked_labels(labels, nameable(result))
    rows = last_rows(summarise(end) if baseline is None else compare(end, baseline), keys)
    if rows.empty:
        raise InputError("nothing here has a truth and a checkpoint in common with the baseline")
    metrics = _metrics(rows, metrics, columns)
    rows = rows[rows["metric"].isin([*metrics, "total_reward"])]
    comments, kept = [caption(rows, metrics)], _kept_note(rows, metrics)
    if baseline is not None and rests_on_kept_runs(rows, result):
        kept = f"differences of the {_span(rows['runs'])} runs that were kept"
    # Metrics that rest on the kept runs alone share a row with the others.
    same_row = [x for x in (*keys, "agent", "baseline") if x in rows]
    rows = rows.assign(runs=rows.groupby(same_row)["runs"].transform("max"))
    about = _label_columns(rows, keys, baseline)
    found = wide(worst_case_if_many(rows, metrics), about, metrics)

    named = {agent: escaped_but_maths(text, style.text) for agent, text in labels.items()}
    cells = [
        [
            named[cell] if key in ("agent", "baseline") and cell in named else style.text(cell)
            for key, cell in zip(about, row, strict=False)
        ]
        + [style.number(cell) for cell in row[found.labels :]]
        for row in found.rows
    ]
    titles = {key: named[key_of(key)] for key in keys if key_of(key) in named}
    titles |= {_heading(x): named[x] for x in metrics if x in named}
    header = [titles.get(x, style.text(x)) for x in found.header]
    written = TextTable(header, cells, found.labels)
    if by_agent:
        written = _agents_across(written, about.index("agent"))
    notes = [DOUBT] * found.has_doubts + [style.text(f"With {kept}")] * bool(kept)
    return style.table(*written, comments, notes)


def _agents_across(long: TextTable, place: int) -> TextTable:
    """The same with a column for each agent and metric. Its agents are in the column `place`."""
    about = [k for k in range(long.labels) if k != place]
    metrics = long.header[long.labels :]
    agents = list(dict.fromkeys(row[place] for row in long.rows))
    cells: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for row in long.rows:
        cells.setdefault(tuple(row[k] for k in about), {})[row[place]] = row[long.labels :]
    blank = [""] * len(metrics)
    rows = [
        [*labels, *(cell for agent in agents for cell in own.get(agent, blank))]
        for labels, own in cells.items()
    ]
    titles = agents if len(metrics) == 1 else [f"{x}: {y}" for x in agents for y in metrics]
    return TextTable([*(long.header[k] for k in about), *titles], rows, len(about))


def rests_on_kept_runs(rows: pd.DataFrame, result: xr.Dataset) -> bool:
    """Whether the `rows` all leave out the runs that `result` holds only as sums."""
    return SUMS[0] in result and int(rows["runs"].max()) <= result.sizes["run"]


def _label_columns(rows: pd.DataFrame, keys: list[str], baseline: Baseline | None) -> list[str]:
    """The columns that label a row, less those that are constant or repeat a swept key."""
    kept = ["agent", *(baseline if isinstance(baseline, Mapping) else ())]
    swept = [rows[key].map(str) for key in keys]
    own = [x for x in ("truth", "t", "runs") if not any(map(rows[x].map(str).equals, swept))]
    varying = [x for x in (*keys, "agent", *own) if x in kept or rows[x].nunique() > 1]
    return varying + ["baseline"] * (baseline is not None)


def _metrics(
    rows: pd.DataFrame, given: Sequence[str] | None, columns: dict[str, Column]
) -> list[str]:
    """The metrics to show. A name such as `pulls` stands for `pulls[0]`, `pulls[1]` and so on."""
    present = rows["metric"].unique().tolist()
    if given is None:
        return printed(rows, columns)
    known = {x: [x] for x in present}
    for entry in (x for x in present if columns[x].name != x):
        known.setdefault(columns[entry].name, []).append(entry)
    names = [given] if isinstance(given, str) else given
    return [entry for name in names for entry in known[_checks.choice("metric", name, known)]]


def printed(rows: pd.DataFrame, columns: dict[str, Column]) -> list[str]:
    present = set(rows["metric"])
    return [name for name, column in columns.items() if column.printed and name in present]


def last_rows(summary: pd.DataFrame, keys: Sequence[str] = ()) -> pd.DataFrame:
    """The rows of each point's last checkpoint."""
    ends = summary.groupby(list(keys))["t"].transform("max") if keys else summary["t"].max()
    return summary[summary["t"] == ends]


def worst_case_if_many(rows: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """With over `_MOST_TRUTHS` truths, only the worst case's rows, if the `metrics` have any."""
    worst = rows["truth"] == "worst"
    if rows["truth"].nunique() > _MOST_TRUTHS and rows.loc[worst, "metric"].isin(metrics).any():
        return rows[worst | (rows["truth"] == "prior")]
    return rows


def wide(rows: pd.DataFrame, about: list[str], metrics: Sequence[str] | None = None) -> TextTable:
    """A row for each value of the columns `about`, and a column for each metric that has a cell."""
    shown = [x for x in metrics or rows["metric"].unique() if (rows["metric"] == x).any()]
    body = []
    for labels, group in rows.groupby(about, sort=False):
        total = group.loc[group["metric"] == "total_reward", "mean"].abs().sum()
        cells = {
            row["metric"]: marked_interval(row, ROUNDING * total * (row["metric"] in REGRETS))
            for row in group.to_dict("records")
        }
        if cells.keys() & set(shown):
            first = group[group["metric"] == next(x for x in shown if x in cells)].iloc[0]
            if member := first.get("worst_truth"):
                labels = tuple(
                    f"worst: {member}" if key == "truth" else x
                    for key, x in zip(about, labels, strict=True)
                )
            texts = (
                f"{x:,}" if key in ("t", "runs") else str(x)
                for key, x in zip(about, labels, strict=True)
            )
            body.append([*texts, *(cells.get(metric, "") for metric in shown)])
    header = [*("steps" if x == "t" else x for x in about), *map(_heading, shown)]
    return TextTable(header, body, len(about))


def _heading(metric: str) -> str:
    return re.sub(r"^[^[]+", lambda name: name[0].replace("_", " "), metric)


def caption(rows: pd.DataFrame, metrics: Sequence[str]) -> str:
    runs, note = _span(rows["runs"][_in_full(rows)]), _kept_note(rows, metrics)
    return (
        f"After {_span(rows['t'])} steps: means of {runs} runs [95% interval]"
        + f"; {note}" * bool(note)
    )


def _kept_note(rows: pd.DataFrame, metrics: Sequence[str]) -> str:
    """It names those of the `metrics` that rest on fewer runs than the others."""
    fewer = rows[~_in_full(rows) & rows["metric"].isin(metrics)]
    names = ", ".join(fewer["metric"].unique()).replace("_", " ")
    return f"{names} of the {_span(fewer['runs'])} runs that were kept" if names else ""


def _in_full(rows: pd.DataFrame) -> pd.Series:
    point = [x for x in rows.columns[: rows.columns.get_loc("metric")] if x != "truth"]
    return rows["runs"] == rows.groupby(point)["runs"].transform("max")


def _span(numbers: pd.Series) -> str:
    return " to ".join(f"{x:,}" for x in sorted({numbers.min(), numbers.max()}))


def marked_interval(row: Mapping[Any, Any], rounding: float = 0) -> str:
    return interval(row["mean"], row["low"], row["high"], rounding) + MARK * bool(row["doubtful"])


def interval(mean: float, low: float, high: float, rounding: float = 0) -> str:
    """An estimate with the digits that its interval warrants. Within `rounding` of 0 it is 0."""
    width = high - low
    if not math.inf > width > max(1e-9 * abs(mean), rounding):
        return "0" if abs(mean) <= rounding else f"{mean:,.10g}"
    digits = 1 - math.floor(math.log10(width))
    style = f"z,.{max(digits, 0)}f"
    if not -12 < digits < 9:
        style = f".{digits + math.floor(math.log10(max(abs(low), abs(high)))) + 1}g"
    return f"{mean:{style}} [{low:{style}}, {high:{style}}]"


def regret_exponents(result: xr.Dataset) -> list[list[str]]:
    """Rows of an agent, a truth and the exponent as text, where the regret is clearly above 0."""
    late = result.sel(t=result["t"] >= result["t"].max() / 10)
    if "regret" not in result or late.sizes["t"] < 2:
        return []
    metric = "expected_regret" if "expected_regret" in result else "regret"
    rounding = 1e-9 * np.abs(late["total_reward"].isel(run=0, t=-1).to_numpy())
    first = np.stack(
        [estimate(x).low[:, 0] for x in late[metric].isel(t=[0]).transpose("agent", ...)]
    )
    rows = growth_exponent(late, metric=metric)[(first > rounding).ravel()].dropna(subset="mean")
    return [[x["agent"], x["truth"], marked_interval(x)] for x in rows.to_dict("records")]
