"""A CSV file as people save it: any separator, with titles and empty rows, and amounts as shown."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gril_jax._base._errors import InputError, shown, unknown
from gril_jax._base._files import read_text

Row = tuple[int, list[str]]  # its line, and its cells

_SEPARATORS = ";\t,|"
_MOST_ABOVE = 1000  # rows above the header
# Between any currency signs: digits in groups, then decimals. "1,200" and "1.200" are both 1200.
_AMOUNT = re.compile(r"[^\w.,-]*(-?(?:[1-9]\d{0,2}(?:[., '’]\d{2,3})*?|\d+))(?:[.,](\d+))?[^\w%]*")


class Sheet(NamedTuple):
    header: list[str]
    columns: list[list[str]]  # the cells below each heading
    lines: list[int]  # of each row, in the file

    def place_of(self, heading: str) -> int:
        """The column with this `heading`, in any letter case."""
        places = [k for k, cell in enumerate(self.header) if _key(cell) == _key(heading)]
        if not places:
            raise unknown("heading", heading, list(filter(None, self.header)))
        if len(places) > 1:
            raise InputError(f"it has the heading {heading!r} twice; rename one")
        return places[0]


def read_sheet(path: Path, heading: str) -> Sheet:
    """Every separator is tried. The header is the row with the most cells that has `heading`."""
    text = read_text(path)
    tops = {x: list(islice(_rows(text, x), _MOST_ABOVE)) for x in _SEPARATORS}
    headers = [
        (separator, line, cells)
        for separator, rows in tops.items()
        for line, cells in rows
        if _key(heading) in map(_key, cells)
    ]
    if not headers:
        fullest = max((x for rows in tops.values() for _, x in rows[:20]), key=len, default=[])
        raise InputError(f"no row has the heading {heading!r}; its fullest is {shown(fullest)}")
    separator, start, header = max(headers, key=lambda candidate: sum(map(bool, candidate[2])))
    sheet = Sheet(header, [[] for _ in header], [])
    for line, cells in _rows(text, separator):
        if line > start and cells != header:
            sheet.lines.append(line)
            for column, cell in zip(sheet.columns, _padded(line, cells, header), strict=True):
                column.append(cell)
    if not sheet.lines:
        raise InputError(f"it has no row under the heading {heading!r}")
    return sheet


def _key(cell: str) -> str:
    return " ".join(cell.replace("_", " ").split()).casefold()


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for typed in reader:
            if any(cells := [" ".join(cell.split()) for cell in typed]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"row {reader.line_num}: {error}") from None


def _padded(line: int, cells: list[str], header: list[str]) -> list[str]:
    if any(cells[len(header) :]):
        raise InputError(
            f"row {line} has more cells than the header, {shown(cells)}; put quotes around a cell "
            "that has a comma"
        )
    return (cells + [""] * len(header))[: len(header)]


def amount(cell: str) -> float:
    """The count or the sum of money in a cell, or NaN."""
    if len(cell) > 20 or not (match := _AMOUNT.fullmatch(cell)):
        return math.nan
    whole = re.sub(r"[^\d-]", "", match[1])
    decimals = match[2] or ""
    is_group = len(decimals) == 3 and whole.lstrip("-") != "0"
    return float(f"{whole}{'' if is_group else '.'}{decimals}")
