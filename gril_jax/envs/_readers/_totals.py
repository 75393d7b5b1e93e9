"""Detect a spreadsheet's rows of totals, by their labels or, in any language, by their sums."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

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
        return bool(
            np.any(abs(np.array(candidates) - self.rates[i]) < 0.99 * slack * max(digit, 1e-12))
        )


def _amount(cell: str) -> float:
    if not (found := _AMOUNT.fullmatch(cell)) or len(cell) > 20:
        return np.nan
    whole, decimals = re.sub(r"[^\d-]", "", found[1]), found[2] or ""
    is_group = len(decimals) == 3 and whole.lstrip("-") != "0"
    return float(f"{whole}{'' if is_group else '.'}{decimals}")
