"""Read the arms' rates from a spreadsheet, and refuse a row of totals."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from gril_jax._core._errors import InputError, inside, shown
from gril_jax._core._files import read_text

_WORDS = {"total", "totals", "grand total", "subtotal", "sum", "mean", "average", "overall"}
# Between any currency signs: digits in groups, then decimals. "1,200" and "1.200" are both 1200.
_AMOUNT = re.compile(r"[^\w.,-]*(-?(?:[1-9]\d{0,2}(?:[., '’]\d{2,3})*?|\d+))(?:[.,](\d+))?[^\w%]*")
_CHANCE = 0.01  # a row is a total if the chance that an arm matches as well is below this


def find_total(rows: list[list[str]], place: int, rates: Sequence[Decimal]) -> int | None:
    """The index of a row that sums up those above it or those below. `place` is the rates' column.

    It may sum up all of them, or those since the last subtotal.
    """
    for i, cells in enumerate(rows):
        if cells[0].partition(":")[0].strip().casefold() in _WORDS:
            return i
    if (down := _Sheet(rows, place, rates).first_total()) is not None:
        return down
    up = _Sheet(rows[::-1], place, rates[::-1]).first_total()
    return None if up is None else len(rows) - 1 - up


class _Sheet:
    def __init__(self, rows: list[list[str]], place: int, rates: Sequence[Decimal]) -> None:
        amounts, texts = [], []
        for cells in (x for k, x in enumerate(zip(*rows, strict=True)) if k != place):
            column = np.array(list(map(_amount, cells)))
            is_text = 2 * np.isnan(column).sum() > len(rows)
            numbers_the_rows = set(np.diff(column[~np.isnan(column)])) in ({1}, {-1})
            if is_text or numbers_the_rows:
                texts.append(cells)
            else:
                amounts.append(column)
        self.amounts = np.reshape(amounts, (-1, len(rows))).T  # NaN where a cell has no number
        self.sums = np.cumsum(np.nan_to_num(self.amounts), axis=0)
        self.is_count = np.all(np.nan_to_num(self.amounts) % 1 == 0, axis=0)
        labels = next((cells for cells in texts if 2 * sum(map(bool, cells)) > len(rows)), ())
        self.unlabelled = {i for i, label in enumerate(labels) if not label}
        self.rates = np.array(rates, float)
        self.last_digit = np.array([10.0 ** min(int(x.as_tuple().exponent), 0) for x in rates])

    def first_total(self) -> int | None:
        start, last = 0, len(self.rates) - 1
        for i in range(1, last + 1):
            chance, first = min((self._chance_of_sum(x, i), x) for x in {0, start} - {i})
            # Round numbers often add up by chance, so they must also stand where a total would.
            placed = i == last or i in self.unlabelled or start > 0
            if chance < 1 and i - first > 1 and (chance < _CHANCE or placed):
                return i
            start = i + 1 if chance < 1 else start
        return last if last > 1 and self._ends_in_a_summary() else None

    def _chance_of_sum(self, first: int, i: int) -> float:
        """The chance that row `i` matches the sums of rows `first` to `i` − 1 by coincidence.

        It is 1 if the row does not match them.
        """
        own, sums = self.amounts[i], self.sums[i - 1] - (self.sums[first - 1] if first else 0)
        # The most that rounding can lose.
        cents = np.where(self.is_count, 0, 0.005 * (i - first + 1))
        adds_up = (abs(own - sums) <= cents) & (own >= 0.01)
        if adds_up.sum() <= np.sum(self.is_count & (abs(own - sums) > 0)):
            return 1
        parts, rates = np.nan_to_num(self.amounts[first:i, adds_up]), self.rates[first:i]
        resolution = np.gcd.reduce(np.rint(100 * parts).astype(np.int64)) / 100
        chance = float(np.prod(np.maximum(resolution, 2 * cents[adds_up]) / own[adds_up]))
        # A column may count the trials behind the rates, or their successes.
        trials = np.hstack([parts, parts / np.where(rates > 0, rates, np.inf)[:, None]])
        pooled = rates @ trials / np.maximum(trials.sum(axis=0), 1e-300)
        if self._rounds_to([*pooled, rates.mean(), rates.sum()], first, i):
            return min(chance, 0.5)
        return chance if chance < _CHANCE and rates.min() <= self.rates[i] <= rates.max() else 1

    def _ends_in_a_summary(self) -> bool:
        """Whether the last row's rate is the others' sum or mean, and no count contradicts that."""
        last, own = len(self.rates) - 1, self.amounts[-1]
        rates, means = self.rates[:-1], self.sums[-2] / last
        if np.any(self.is_count & (abs(own - means) > 0.5) & (own != self.sums[-2])):
            return False
        is_mean = self._rounds_to([rates.mean()], 0, last)
        is_sum = self._rounds_to([rates.sum()], 0, last, last**0.5)  # rounding errors add up
        if self.unlabelled == {last}:
            return bool(is_sum or rates.min() <= self.rates[-1] <= rates.max())
        # A match says little if the rates lie on a coarse grid. A mean often needs a finer one.
        divisors = np.gcd.accumulate(np.rint(1e12 * self.rates).astype(np.int64))
        coarser, resolution = divisors[-2:] / 1e12
        is_fine = resolution < _CHANCE * np.ptp(rates) * (2 if resolution < coarser else 0.5)
        averaged = np.any((abs(own - means) <= 0.5) & (np.ptp(self.amounts, axis=0) > 50))
        return last > 2 and bool(
            (is_sum and resolution < 2 * _CHANCE * last * self.rates[-1])
            or (is_mean and (averaged or is_fine))
        )

    def _rounds_to(self, candidates: Sequence[float], first: int, i: int, slack: float = 1) -> bool:
        """Whether row `i`'s rate is one of the `candidates`, to the digits that the sheet shows."""
        digit = self.last_digit[first : i + 1].min()
        nearest = np.nanmin(abs(np.array(candidates) - self.rates[i]))
        return bool(nearest < 0.99 * slack * max(digit, 1e-12))


def _amount(cell: str) -> float:
    if not (found := _AMOUNT.fullmatch(cell)) or len(cell) > 20:
        return np.nan
    whole, decimals = re.sub(r"[^\d-]", "", found[1]), found[2] or ""
    is_group = len(decimals) == 3 and whole.lstrip("-") != "0"
    return float(f"{whole}{'' if is_group else '.'}{decimals}")


Row = tuple[int, list[str]]  # its line, and its cells

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def read_rates(path: Any, column: str) -> tuple[list[float], list[str] | None]:
    """The rates, and the rows' labels if some other column tells all rows apart."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {shown(path)}; it must name a CSV file")
    with inside(path):
        header, place, rows = _table(read_text(Path(path)), column)
        rows = [(line, _padded(line, cells, header)) for line, cells in rows]
        if not rows:
            raise InputError(f"it has no row under the heading {header[place]!r}")
        in_percent = "%" in header[place]
        percent_row = next((line for line, cells in rows if "%" in cells[place]), None)
        rates = []
        for line, cells in rows:
            with inside(f"row {line}"):
                rates.append(_rate(cells[place], in_percent, percent_row))
        if (total := find_total([cells for _, cells in rows], place, rates)) is not None:
            line, cells = rows[total]
            raise InputError(
                f"row {line}, {shown(cells)}, looks like a total or a mean of other rows. Remove "
                "all such rows; if it is an arm, give the rates as a list in means"
            )
        return list(map(float, rates)), _labels(rows, place)


def _key(cell: str) -> str:
    return " ".join(cell.replace("_", " ").split()).casefold()


def _rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"row {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _table(text: str, column: str) -> tuple[list[str], int, list[Row]]:
    """The header, the index of `column` in it, and the rows below.

    Every separator is tried. The header is the row with the most cells that includes `column`.
    """
    tables = [_rows(text, separator) for separator in ";\t,|"]
    headers = [
        (rows, i)
        for rows in tables
        for i, (_, cells) in enumerate(rows)
        if _key(column) in map(_key, cells)
    ]
    if not headers:
        fullest = max((cells for rows in tables for _, cells in rows[:20]), key=len, default=[])
        raise InputError(f"no row has the heading {column!r}; its fullest is {shown(fullest)}")
    rows, i = max(headers, key=lambda found: sum(map(bool, found[0][found[1]][1])))
    line, header = rows[i]
    place, *others = (k for k, cell in enumerate(header) if _key(cell) == _key(column))
    if others:
        raise InputError(f"row {line} has the heading {column!r} twice; rename one")
    return header, place, [row for row in rows[i + 1 :] if row[1] != header]


def _padded(line: int, cells: list[str], header: list[str]) -> list[str]:
    if any(cells[len(header) :]):
        raise InputError(
            f"row {line} has more cells than the header, {shown(cells)}; put quotes around a cell "
            "that has a comma"
        )
    return (cells + [""] * len(header))[: len(header)]


def _rate(cell: str, in_percent: bool, percent_row: int | None) -> Decimal:
    """`percent_row` is the line of some rate that has a percent sign, if any has."""
    cell = unicodedata.normalize("NFKC", cell)
    digits = cell.removeprefix("'").removesuffix("%").strip()
    if not _NUMBER.fullmatch(digits):
        raise InputError(f"the rate is {shown(cell)}; it must be a number, as in 0.12 or 12%")
    mantissa, _, exponent = digits.replace(",", ".").lower().partition("e")
    percent = in_percent or cell.endswith("%")
    # So that 7% is exactly 0.07.
    rate = Decimal(f"{mantissa}e{int(exponent[:9] or 0) - 2 * percent}")
    if percent_row and not percent and rate:
        raise InputError(
            f"the rate {shown(cell)} has no % sign, and that of row {percent_row} has; "
            "write both alike"
        )
    if not 0 <= rate <= 1:
        raise InputError(f"the rate is {shown(cell)}; it must be from 0 to 1, or from 0% to 100%")
    return rate


def _labels(rows: list[Row], place: int) -> list[str] | None:
    """The first column of text whose cells all differ."""
    for k, cells in enumerate(zip(*(cells for _, cells in rows), strict=True)):
        numbers = all(_NUMBER.fullmatch(cell.rstrip("% ")) for cell in cells)
        if k != place and all(cells) and len(set(cells)) == len(cells) and not numbers:
            return list(cells)
    first = [cells[0] for _, cells in rows]  # such as the arms' numbers
    whole = place > 0 and all(map(str.isdigit, first)) and len(set(first)) == len(first)
    return first if whole else None
