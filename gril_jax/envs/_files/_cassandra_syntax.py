"""Split the text of a .pomdp or .mdp file into its statements."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import lark
import numpy as np

from gril_jax._base._errors import InputError, shown, unknown

# A line that gives one number to one entry of a table. Large files consist of these.
_PLACE = r"[ \t]*:[ \t]*([^\W\d_][\w-]*+|[0-9]++|\*)"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_ENTRY = rf"([TOR]){3 * _PLACE}(?:{_PLACE})?[ \t]+({_NUMBER})(\s++)(?=[TOR]\s*:|\Z)"

# A keyword counts as one only before its colon, so a name may begin with one or equal one.
# A whole run of numbers, or of entries, is one token, which makes large files quick to read.
_GRAMMAR = rf"""
start: statement*
statement: DECLARE (NUMBERS | NAME)*
         | TABLE _place (":" _place)* (NUMBERS | NAME)
         | ENTRIES
_place: NAME | INDEX | STAR

ENTRIES.3: /(?:{_ENTRY}){{1,65536}}/
DECLARE.2: /(discount|values|states|actions|observations|start(\s+(in|ex)clude)?)\s*:/
TABLE.2: /(OO|T|O|R)\s*:/
NAME: /[^\W\d_][\w-]*/
INDEX: /[0-9]+(?![\w.])/
STAR: "*"
NUMBERS: /[-+.0-9](?:[-+.0-9\s]+|(?<=[0-9.])[eE])*+/
%ignore /\s+/
"""
_PARSER = lark.Lark(_GRAMMAR, parser="lalr")
TABLES = ("T", "O", "R", "OO")
_KEYWORDS = ("discount", "values", "states", "actions", "observations", "start", "T", "O", "R")
_EXPECTED = {
    "DECLARE": "a declaration such as states:",
    "TABLE": "T:, O: or R:",
    "NAME": "a name",
    "INDEX": "an index",
    "STAR": "*",
    "NUMBERS": "numbers",
    "COLON": "a colon",
}


class Statement(NamedTuple):
    keyword: str
    line: int
    words: list[lark.Token]


class EntryLines(NamedTuple):
    """Consecutive statements that each give one entry of a table, as columns."""

    keywords: np.ndarray
    lines: np.ndarray
    places: np.ndarray  # four words for each, of which the last may be empty
    numbers: np.ndarray  # as text

    @classmethod
    def of(cls, token: lark.Token) -> "EntryLines":
        fields = np.array(re.findall(_ENTRY, token), dtype=object)
        breaks = np.array([space.count("\n") for space in fields[:, -1]])
        lines = token.line + np.cumsum(breaks) - breaks
        return cls(fields[:, 0], lines, fields[:, 1:5], fields[:, 5])

    def of_table(self, keyword: str) -> "EntryLines":
        return EntryLines(*(column[self.keywords == keyword] for column in self))

    def statements(self) -> Iterator[Statement]:
        for keyword, line, places, number in zip(*self, strict=True):
            words = [lark.Token("NAME", word, line=line) for word in places if word]
            yield Statement(keyword, line, [*words, lark.Token("NUMBERS", number, line=line)])


def parse(text: str) -> list[Statement | EntryLines]:
    _refuse_other_formats(text)
    text = re.sub(r"#.*", "", text)
    try:
        tree = _PARSER.parse(text)
    except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
        _refuse_unknown_keyword(text, error.pos_in_stream or 0)
        ended = getattr(getattr(error, "token", None), "type", None) == "$END"
        met = (
            "the end of the file" if ended else shown(text[error.pos_in_stream :].split(None, 1)[0])
        )
        allowed = getattr(error, "expected", None) or getattr(error, "allowed", ())
        wanted = " or ".join(words for name, words in _EXPECTED.items() if name in allowed)
        hint = "; is the file saved as UTF-16? It must be UTF-8" * ("\0" in text[:100])
        raise InputError(f"line {error.line}: found {met}, and expected {wanted}{hint}") from None
    statements: Any = tree.children
    return [
        EntryLines.of(first)
        if first.type == "ENTRIES"
        else Statement(" ".join(first.rstrip(":").split()), first.line, words)
        for first, *words in (statement.children for statement in statements)
    ]


def _refuse_other_formats(text: str) -> None:
    if text.startswith("\x1f"):
        raise InputError("it is compressed, and is unpacked only if its name ends in .gz")
    if text[:1000].lstrip().startswith("<"):
        raise InputError(
            "it is XML, and gril does not read POMDPX, SARSOP's format; give the problem's "
            ".pomdp file"
        )


def _refuse_unknown_keyword(text: str, place: int) -> None:
    """Report a misspelt keyword, if the parser stopped at one or at its colon."""
    start = text.rfind("\n", 0, place) + 1
    for match in re.finditer(
        r"(?:^|(?<=[^:\s])[ \t]+)\s*([^\W\d][\w-]*)\s*:", text[start : place + 200]
    ):
        if match.start(1) <= place - start < match.end() and match[1] not in _KEYWORDS:
            line = text.count("\n", 0, start + match.start(1)) + 1
            raise InputError(f"line {line}: {unknown('keyword', match[1], _KEYWORDS)}") from None
