"""Find a spreadsheet's row of totals, which would otherwise pass for an arm."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np
from jaxtyping import Float

_WORDS = {"total", "totals", "grand total", "subtotal", "sum", "mean", "average", "overall"}


def named_total(cells: Sequence[str]) -> int | None:
    """The first of a column's `cells` that is one of the usual words, as "Total: account" is."""
    totals = {x for x in set(cells) if x.partition(":")[0].strip().casefold() in _WORDS}
    return min(map(cells.index, totals), default=None)


def unlabelled_total(labels: Sequence[str]) -> int | None:
    """The row that alone has no label."""
    return labels.index("") if len(labels) > 2 and labels.count("") == 1 else None


def summed_total(counts: Float[np.ndarray, "N K"], rates: Sequence[Decimal]) -> int | None:
    """A row whose counts are the sums of two or more others, and whose rate is their pooled rate.

    Most of its counts must add up, since a column of whole numbers may be a price or a year.
    """
    values = np.array(rates, float)
    last_digit = max(10.0 ** min(min(int(x.as_tuple().exponent), 0) for x in rates), 1e-12)
    for row, others in _candidates(np.nan_to_num(counts)):
        parts = np.nan_to_num(counts[others])
        adds_up = (parts.sum(axis=0) == counts[row]) & (counts[row] > 0)
        if len(others) < 2 or 2 * adds_up.sum() <= np.sum(counts[row] > 0):
            continue
        # A column may count the trials behind the rates, or their successes.
        parts = parts[:, adds_up]
        own = values[others]
        trials = np.hstack([parts, parts / np.where(own > 0, own, np.inf)[:, None]])
        pooled = own @ trials / np.maximum(trials.sum(axis=0), 1e-300)
        if np.min(abs(pooled - values[row])) < 0.99 * last_digit:
            return row
    return None


def _candidates(counts: Float[np.ndarray, "N K"]) -> Iterator[tuple[int, np.ndarray]]:
    """Rows in which some count is the sum of the rows just above, just below, or of all others."""
    rows = np.arange(len(counts))
    for column in counts.T:
        for order in rows, rows[::-1]:
            own = column[order]
            before = np.cumsum(own) - own
            starts = np.minimum(np.searchsorted(before, before - own), rows)
            for i in np.flatnonzero((before[starts] == before - own) & (rows - starts > 1)):
                yield int(order[i]), order[starts[i] : i]
        for i in np.flatnonzero((2 * column == column.sum()) & (column > 0)):
            yield int(i), np.delete(rows, i)
