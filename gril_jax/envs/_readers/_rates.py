"""Read one bandit's arms from a column of a CSV file."""

import csv
import io
import os
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from gril_jax._support import _limits
from gril_jax._support._errors import InputError, inside, shown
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
        marked = next((line for line, cells in rows if "%" in cells[place]), None)
        rates = []
        for line, cells in rows:
            with inside(f"row {line}"):
                rates.append(_rate(cells[place], in_percent, marked))
        if (total := find_total([cells for _, cells in rows], place, rates)) is not None:
            line, cells = rows[total]
            raise InputError(
                f"row {line}, {shown(cells)}, looks like a total or a mean of other rows. Remove "
                "all such rows; if it is an arm, give the rates as a list in means"
            )
        return list(map(float, rates)), _labels(rows, place)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _limits.FILE_BYTES:
            raise InputError(f"it is over {_limits.FILE_BYTES:,} bytes, the limit")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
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
    """Of all separators and rows, the header is the fullest one that has the `column`."""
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


def _rate(cell: str, in_percent: bool, marked: int | None) -> Decimal:
    """`marked` is a row whose rate has a percent sign."""
    cell = unicodedata.normalize("NFKC", cell)
    digits = cell.removeprefix("'").removesuffix("%").strip()
    if not _NUMBER.fullmatch(digits):
        raise InputError(f"the rate is {shown(cell)}; it must be a number, as in 0.12 or 12%")
    mantissa, _, exponent = digits.replace(",", ".").lower().partition("e")
    percent = in_percent or cell.endswith("%")
    rate = Decimal(f"{mantissa}e{int(exponent[:9] or 0) - 2 * percent}")  # so 7% is just 0.07
    if marked and not percent and rate:
        raise InputError(
            f"the rate {shown(cell)} has no % sign, and that of row {marked} has; write both alike"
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
