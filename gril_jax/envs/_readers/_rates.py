"""Read one bandit's arms from a column of a CSV file."""

import csv
import io
import os
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from gril_jax._support._errors import InputError, inside, shown
from gril_jax._support._files import read_text
from gril_jax.envs._readers._totals import find_total

Row = tuple[int, list[str]]  # its line, and its cells

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def read_rates(path: Any, column: str) -> tuple[list[float], list[str] | None]:
    """The rates, and the rows' labels if some other column tells all rows apart."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {shown(path)}; it must name a CSV file")
    with inside(path):
        header, place, rows = _table(_text(Path(path)), column)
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


def _text(path: Path) -> str:
    try:
        return read_text(path)
    except UnicodeDecodeError:
        raise InputError('it is not UTF-8 text; save it as "CSV UTF-8"') from None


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
