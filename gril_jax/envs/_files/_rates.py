"""A bandit's arms from a spreadsheet: a row for each arm, or a log with a row for each visitor."""

import os
import re
import unicodedata
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gril_jax._base._errors import InputError, inside, shown
from gril_jax.envs._files._sheets import Sheet, amount, read_sheet
from gril_jax.envs._files._totals import named_total, summed_total, unlabelled_total

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_TRUTH_VALUES = {"true": 1, "false": 0, "yes": 1, "no": 0}
_MOST_CERTAIN = 20  # arms that all pay 0 or 1 for sure. More such rows are surely visitors
_MOST_LISTED = 12


class Arms(NamedTuple):
    rates: list[float]
    names: list[str] | None
    visitors: list[int] | None = None  # of each arm, in a log

    def __str__(self) -> str:
        names = self.names or [str(number) for number in range(len(self.rates))]
        listed = [f"{name} {rate:.4g}" for name, rate in zip(names, self.rates, strict=True)]
        if self.visitors:
            listed = [f"{x} ({rows:,} rows)" for x, rows in zip(listed, self.visitors, strict=True)]
        more = ", ..." * (len(listed) > _MOST_LISTED)
        return f"{len(listed):,} arms: {', '.join(listed[:_MOST_LISTED])}{more}"


def read_arms(path: Any, column: str, arm: str | None) -> Arms:
    """`column` is the heading of the rates or rewards, and `arm` that of the labels."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {shown(path)}; it must name a CSV file")
    with inside(path):
        sheet = read_sheet(Path(path), column)
        place = sheet.place_of(column)
        others = [k for k, cells in enumerate(sheet.columns) if k != place and any(cells)]
        texts = [k for k in others if _is_text(sheet.columns[k])]
        given = None if arm is None else sheet.place_of(arm)
        if given == place:
            raise InputError(f"arm and column are both {arm!r}; arm must head the arms' labels")
        for k in {0, *texts[:1], given or 0}:
            _refuse_total(sheet, named_total(sheet.columns[k]))
        rates = _rates(sheet, place)
        if set(rates) <= {0, 1}:
            labels = _labels_of_log(sheet, others, texts) if given is None else given
            if labels is not None and _repeats(sheet.columns[labels]):
                return _from_log(sheet, labels, rates)
        return _from_table(sheet, others, texts if given is None else [given], rates)


def _is_text(cells: list[str]) -> bool:
    """Whether most of the distinct cells are neither numbers nor amounts, such as $1,200 or 3%."""
    filled = set(cells) - {""}
    words = sum(np.isnan(amount(x)) and not _NUMBER.fullmatch(x.rstrip("% ")) for x in filled)
    return bool(2 * words >= len(filled))


def _repeats(cells: list[str]) -> bool:
    return len(set(cells) - {""}) < len(cells) - cells.count("")


def _labels_of_log(sheet: Sheet, others: list[int], texts: list[int]) -> int | None:
    """Where every reward is 0 or 1: the one column that can name the arms, or None for no log."""
    repeating = [k for k in others if _repeats(sheet.columns[k])]
    varying = [k for k in repeating if len(set(sheet.columns[k])) > 1] or repeating
    words = [k for k in varying if k in texts]
    if len(words) == 1:
        return words[0]
    if varying:
        candidates = ", ".join(repr(sheet.header[k]) for k in words or varying)
        raise InputError(
            "every reward is 0 or 1, so it seems to have a row for each visitor; give arm, the "
            f"heading of the arms' labels. Those whose cells repeat are {candidates}"
        )
    if len(sheet.lines) > _MOST_CERTAIN:
        raise InputError(
            "every reward is 0 or 1, so it seems to have a row for each visitor, but no column "
            "says which arm each met. If each row is an arm, give arm, the heading of its label"
        )
    return None


def _from_log(sheet: Sheet, place: int, rewards: list[Decimal]) -> Arms:
    labels = sheet.columns[place]
    if "" in labels:
        line = sheet.lines[labels.index("")]
        raise InputError(f"row {line} has nothing under {sheet.header[place]!r}; name its arm")
    visitors = Counter(labels)
    _refuse_misspelt(sheet, labels)
    wins = Counter(label for label, reward in zip(labels, rewards, strict=True) if reward)
    names = sorted(visitors, key=_natural_order)
    return Arms([wins[x] / visitors[x] for x in names], names, [visitors[x] for x in names])


def _refuse_misspelt(sheet: Sheet, labels: list[str]) -> None:
    """Two spellings of one label would split an arm's visitors in two."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, label)) != label:
            raise InputError(
                f"row {sheet.lines[labels.index(label)]} has the arm {label!a}, and an earlier one "
                f"{first!a}. Spell them alike if they are one arm, and more unlike if they are two"
            )


def _natural_order(label: str) -> str:
    """With this key, "v2" comes before "v10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label)


def _from_table(sheet: Sheet, others: list[int], naming: list[int], rates: list[Decimal]) -> Arms:
    """A row for each arm. `naming` are the columns that may name the arms."""
    numbers = {k: np.array(list(map(amount, sheet.columns[k]))) for k in others if k not in naming}
    numbering = [k for k, x in numbers.items() if set(np.diff(x[~np.isnan(x)])) == {1}]
    counts = [x for k, x in numbers.items() if k not in numbering and not np.any(x % 1 > 0)]
    distinct = [k for k in naming if not _repeats(sheet.columns[k])]
    if naming and not distinct:
        label, _ = Counter(filter(None, sheet.columns[naming[0]])).most_common(1)[0]
        raise InputError(
            f"{shown(label)} has several rows, whose weights are unknown. Give a row for each arm, "
            "or a row for each visitor with rewards of 0 or 1; or give arm, the heading of labels "
            "that tell the rows apart"
        )
    serials = [k for k in numbering if k == 0 and numbers[k][0] in (0, 1)]
    labels = [sheet.columns[k] for k in distinct + serials]
    for cells in labels[:1]:
        _refuse_total(sheet, unlabelled_total(cells))
    _refuse_total(sheet, summed_total(np.reshape(counts, (-1, len(rates))).T, rates))
    return Arms(list(map(float, rates)), next(filter(all, labels), None))


def _refuse_total(sheet: Sheet, row: int | None) -> None:
    if row is not None:
        raise InputError(
            f"row {sheet.lines[row]}, {shown([cells[row] for cells in sheet.columns])}, looks like "
            "a total of other rows. Remove it; if it is an arm, give the rates as a list in means"
        )


def _rates(sheet: Sheet, place: int) -> list[Decimal]:
    cells = sheet.columns[place]
    known = dict[str, Decimal]()
    percent_row = next((line for line, x in zip(sheet.lines, cells, strict=True) if "%" in x), None)
    for line, cell in zip(sheet.lines, cells, strict=True):
        if cell not in known:
            with inside(f"row {line}"):
                known[cell] = _rate(cell, "%" in sheet.header[place], percent_row)
    return [known[cell] for cell in cells]


def _rate(cell: str, in_percent: bool, percent_row: int | None) -> Decimal:
    """`percent_row` is the line of some rate that has a percent sign, if any has."""
    cell = unicodedata.normalize("NFKC", cell)
    if cell.casefold() in _TRUTH_VALUES:
        return Decimal(_TRUTH_VALUES[cell.casefold()])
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
