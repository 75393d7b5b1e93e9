"""The format's grammar: text in, a list of statements out."""

import re
from functools import cache
from typing import Any, NamedTuple

import lark
import numpy as np
from numpy.typing import NDArray

from gril_jax._support._errors import InputError, shown, unknown

# A keyword counts as one only before its colon, so a name may begin with one or equal one.
# A whole run of numbers is one token, which makes large matrices quick to read.
_GRAMMAR = r"""
start: statement*
statement: DECLARE (NUMBERS | NAME)*
         | TABLE _place (":" _place)* (NUMBERS | NAME)
_place: NAME | INDEX | STAR

DECLARE.2: /(discount|values|states|actions|observations|start(\s+(in|ex)clude)?)\s*:/
TABLE.2: /(OO|T|O|R)\s*:/
NAME: /[^\W\d_][\w-]*/
INDEX: /[0-9]+(?![\w.])/
STAR: "*"
NUMBERS: /[-+.0-9](?:[-+.0-9\s]+|(?<=[0-9.])[eE])*+/
%ignore /\s+/
"""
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


def parse(text: str) -> list[Statement]:
    text = re.sub(r"#.*", "", text)
    try:
        tree = _parser().parse(text)
    except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
        _refuse_unknown_keyword(text, error.pos_in_stream or 0)
        ended = getattr(getattr(error, "token", None), "type", None) == "$END"
        found = (
            "the end of the file" if ended else shown(text[error.pos_in_stream :].split(None, 1)[0])
        )
        allowed = getattr(error, "expected", None) or getattr(error, "allowed", ())
        wanted = " or ".join(words for name, words in _EXPECTED.items() if name in allowed)
        hint = "; is the file saved as UTF-16? It must be UTF-8" * ("\0" in text[:100])
        raise InputError(f"line {error.line}: found {found}, and expected {wanted}{hint}") from None
    statements: Any = tree.children
    return [
        Statement(" ".join(keyword.rstrip(":").split()), keyword.line, words)
        for keyword, *words in (statement.children for statement in statements)
    ]


def _refuse_unknown_keyword(text: str, place: int) -> None:
    """Report a misspelt keyword, if the parser stopped at one or at its colon."""
    start = text.rfind("\n", 0, place) + 1
    for found in re.finditer(
        r"(?:^|(?<=[^:\s])[ \t]+)\s*([^\W\d][\w-]*)\s*:", text[start : place + 200]
    ):
        if found.start(1) <= place - start < found.end() and found[1] not in _KEYWORDS:
            line = text.count("\n", 0, start + found.start(1)) + 1
            raise InputError(f"line {line}: {unknown('keyword', found[1], _KEYWORDS)}") from None


def single_words(statement: Statement) -> list[lark.Token]:
    """Its words, with each run of numbers taken apart. Each knows its line."""
    return [
        lark.Token(token.type, word, line=(token.line or 1) + below)
        for token in statement.words
        for below, line in enumerate(token.split("\n"))
        for word in line.split()
    ]


def numbers(text: str) -> NDArray[np.float64]:
    try:
        found = np.array(text.split(), dtype=np.float64)
    except ValueError as error:
        raise InputError(f"expected a number: {str(error)[:100]}") from None
    if not np.isfinite(found).all():
        raise InputError("a number is too large")
    return found


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")
