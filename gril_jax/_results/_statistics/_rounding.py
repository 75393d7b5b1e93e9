"""An estimate as text, with the digits that its interval warrants."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from gril_jax._results._statistics._summary import REGRETS

MARK = "?"  # after an interval that is doubtful
ROUNDING = 4e-15  # of a regret, as a share of the totals whose difference it is


def intervals(rows: pd.DataFrame) -> dict[str, str]:
    """Each metric's interval as text, for one agent, truth and step. Rounding errors show as 0."""
    total = rows.loc[rows["metric"] == "total_reward", "mean"].abs().sum()
    return {
        row["metric"]: marked_interval(row, ROUNDING * total * (row["metric"] in REGRETS))
        for row in rows.to_dict("records")
    }


def marked_interval(row: Mapping[Any, Any], rounding: float = 0) -> str:
    return interval(row["mean"], row["low"], row["high"], rounding) + MARK * bool(row["doubtful"])


def interval(mean: float, low: float, high: float, rounding: float = 0) -> str:
    width = high - low
    if not math.inf > width > max(1e-9 * abs(mean), rounding):
        return "0" if abs(mean) <= rounding else f"{mean:,.10g}"
    digits = 1 - math.floor(math.log10(width))
    style = f"z,.{max(digits, 0)}f"
    if not -12 < digits < 9:
        style = f".{digits + math.floor(math.log10(max(abs(low), abs(high)))) + 1}g"
    return f"{mean:{style}} [{low:{style}}, {high:{style}}]"
