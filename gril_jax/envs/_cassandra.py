"""Read .pomdp and .mdp files."""

import glob
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import lark
import numpy as np
from numpy.typing import NDArray

from gril_jax._core import _checks, _limits
from gril_jax._core._errors import InputError, inside, shown, unknown
from gril_jax._core._files import read_text
from gril_jax.envs._class import RESERVED_NAMES


class Space(NamedTuple):
    """The states, the actions or the observations."""

    size: int
    names: tuple[str, ...] | None = None  # None if the file gave a count

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.size)))


class FileModel(NamedTuple):
    """An MDP has the states as its observations, and `observations` None."""

    states: Space
    actions: Space
    signals: Space
    transitions: NDArray[np.float64]  # [S, A, S]
    observations: NDArray[np.float64] | None  # [A, S, O]
    rewards: NDArray[np.float64]  # [S, A, S, O], any axis of size 1; costs are negated
    start: NDArray[np.float64]  # [S]
    discount: float | None
    costs: bool = False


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


_TABLES = ("T", "O", "R", "OO")


def read(path: Path) -> FileModel:
    with inside(path):
        return _Reader(parse(read_text(path, errors="replace"))).model


class _BadWord(InputError):
    """An error in one word, which may be on a later line than its statement's keyword."""

    def __init__(self, word: Any, error: object) -> None:
        super().__init__(str(error))
        self.line: int = word.line


@contextmanager
def _at(statement: Statement) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        line = error.line if isinstance(error, _BadWord) else statement.line
        raise InputError(f"line {line}: {error}") from None


class _Axis:
    """Turns a name, an index or * into an index of the states, the actions or the observations."""

    def __init__(self, what: str, space: Space) -> None:
        self.what, self.space, self.size = what, space, space.size
        self._places = {name: i for i, name in enumerate(space.names or ())}

    def find(self, word: str) -> int | slice:
        try:
            return slice(None) if word == "*" else self._place(word)
        except InputError as error:
            raise _BadWord(word, error) from None

    def _place(self, word: str) -> int:
        if word.isdecimal():
            return _checks.integer(f"the {self.what}", float(word), 0, self.size - 1)
        if word not in self._places:
            raise unknown(self.what, str(word), self._places or [f"0 to {self.size - 1}"])
        return self._places[word]


class _Reader:
    def __init__(self, statements: list[Statement]) -> None:
        self._declared: dict[str, Statement] = {}
        for statement in statements:
            name = statement.keyword.split()[0]
            if name not in _TABLES and self._declared.setdefault(name, statement) is not statement:
                first = self._declared[name].line
                raise InputError(f"line {statement.line}: {name} was already given on line {first}")
        self._last_line = statements[-1].line if statements else 1
        self.is_mdp = "observations" not in self._declared
        self.states, self.actions = self._axis("state"), self._axis("action")
        self.signals = _Axis("observation", Space(1)) if self.is_mdp else self._axis("observation")
        states, actions, signals = self.states.size, self.actions.size, self.signals.size
        with inside(f"line {self._declared['states'].line}"):
            what = "with these actions, states and observations, the model"
            _limits.check_entries(what, actions, states, states, signals)
            _limits.check_memory("the model", 24 * actions * states**2, "use a smaller one")
        uniform = np.full(states, 1 / states)
        self.start = self._setting("start", self._start, uniform)

        # Axes are in the file's order. Each axis of R has size 1 until a statement indexes it.
        self._tables = {
            "T": np.zeros((actions, states, states)),
            "O": np.zeros((actions, states, signals)),
            "R": np.zeros((1, 1, 1) if self.is_mdp else (1, 1, 1, 1)),
        }
        self._lines = {name: np.zeros((actions, states), int) for name in "TO"}
        for statement in statements:
            if statement.keyword in _TABLES:
                with _at(statement):
                    self._apply(statement)

    @property
    def model(self) -> FileModel:
        costs = self._setting("values", _values, False)
        rewards = self._tables["R"][..., None] if self.is_mdp else self._tables["R"]
        return FileModel(
            states=self.states.space,
            actions=self.actions.space,
            signals=(self.states if self.is_mdp else self.signals).space,
            transitions=self._rows("T").swapaxes(0, 1),
            observations=None if self.is_mdp else self._rows("O"),
            rewards=(0 - rewards if costs else rewards).swapaxes(0, 1),
            start=self.start,
            discount=self._setting("discount", _discount, None),
            costs=costs,
        )

    def _setting(self, name: str, meaning: Any, default: Any) -> Any:
        if name not in self._declared:
            return default
        statement = self._declared[name]
        with _at(statement):
            return meaning(single_words(statement))

    def _axis(self, what: str) -> _Axis:
        space = self._setting(f"{what}s", lambda words: _space(f"{what}s", words), None)
        if space is None:
            raise InputError(f"line {self._last_line}: the file ends without declaring {what}s:")
        return _Axis(what, space)

    def _start(self, words: list[str]) -> NDArray[np.float64]:
        size, keyword = self.states.size, self._declared["start"].keyword
        if keyword == "start" and words == ["uniform"]:
            return np.full(size, 1 / size)
        if keyword == "start" and not any(word[0].isalpha() for word in words):
            found = numbers(" ".join(words))
            if len(found) != 1 or not words[0].isdecimal() or size == found[0] == 1:
                if len(found) != size:
                    raise InputError(
                        f"start has {len(found)} numbers, which are probabilities, and there are "
                        f"{size} states; to list states, write start include:"
                    )
                return _checks.distributions("start", found, "S")
        listed = np.zeros(size, bool)
        for word in words:
            listed[self.states.find(word)] = True
        possible = listed != keyword.endswith("exclude")
        if not possible.any():
            raise InputError("start leaves no state to start in")
        return possible / possible.sum()

    def _apply(self, statement: Statement) -> None:
        name, (*places, data) = statement.keyword, statement.words
        if name == "OO":
            raise InputError("OO: is an extension of the format, and is not supported")
        if name == "O" and self.is_mdp:
            raise InputError("O: needs observations: to be declared")
        axes = [self.actions, self.states, self.signals if name == "O" else self.states]
        if name == "R" and not self.is_mdp:
            axes.append(self.signals)
        elif name == "R" and places[3:] == ["*"]:
            places = places[:3]
        if not len(axes) - 2 <= len(places) <= len(axes):
            fields = " : ".join(axis.what for axis in axes)
            raise InputError(f"{name}: has {len(places)} fields; it takes {fields}, less up to two")
        index = tuple(axis.find(word) for axis, word in zip(axes, places, strict=False))
        values = self._data(name, data, tuple(axis.size for axis in axes[len(places) :]))
        if name == "R":
            self._widen_rewards(axes, index)
            values = _checks.rewards("R", values, "", "O", "S O")
        else:
            _checks.require("a probability", values, values >= 0, "it must be at least 0")
            _checks.require("a probability", values, values <= 1.0001, "it must be at most 1")
            self._lines[name][index[:2]] = statement.line
        self._tables[name][index] = values

    def _data(self, name: str, data: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
        if data.type == "NUMBERS":
            found = numbers(data)
            if len(found) != math.prod(shape):
                raise InputError(
                    f"{name}: has {len(found):,} numbers, and needs {math.prod(shape):,}"
                )
            return found.reshape(shape)
        if data == "uniform" and name != "R" and shape:
            return np.full(shape[-1], 1 / shape[-1])
        if data == "identity" and name != "R" and len(shape) == 2 and shape[0] == shape[1]:
            return np.eye(shape[0])
        if data == "reset" and name == "T" and shape:
            return self.start
        raise InputError(f"found {shown(str(data))}, and expected {math.prod(shape):,} number(s)")

    def _widen_rewards(self, axes: list[_Axis], index: tuple[int | slice, ...]) -> None:
        table = self._tables["R"]
        shape = tuple(
            size if index[i : i + 1] == (slice(None),) else axis.size
            for i, (size, axis) in enumerate(zip(table.shape, axes, strict=True))
        )
        if shape != table.shape:
            self._tables["R"] = np.broadcast_to(table, shape).copy()

    def _rows(self, name: str) -> NDArray[np.float64]:
        sums = self._tables[name].sum(axis=-1)
        for action, state in np.argwhere(np.abs(sums - 1) > _checks.SUM_TOLERANCE)[:1]:
            row = f"{name}: {self.actions.space.labels[action]} : {self.states.space.labels[state]}"
            if line := self._lines[name][action, state]:
                raise InputError(f"line {line}: {row} sums to {sums[action, state]:.10g}, not to 1")
            raise InputError(f"line {self._last_line}: the file ends, and {row} was never given")
        return _checks.distributions(name, self._tables[name], "A S S")


def _space(name: str, words: list[str]) -> Space:
    if len(words) == 1 and words[0].isdecimal():
        return Space(_checks.integer(name, float(words[0]), 1, _limits.ENTRIES))
    rule, seen = "it takes a count, or names that start with a letter", set()
    if not words:
        raise InputError(f"{name} has nothing; {rule}")
    for word in words:
        if not word[0].isalpha() or word in seen:
            raise _BadWord(
                word, f"{name} has {shown(str(word))}{' twice' * (word in seen)}; {rule}"
            )
        seen.add(word)
    return Space(len(words), tuple(map(str, words)))


def _discount(words: list[str]) -> float:
    if len(words) != 1:
        raise InputError(f"discount is {shown(' '.join(words))}; it must be one number")
    return _checks.number("discount", numbers(words[0])[0], 0, 1)


def _values(words: list[str]) -> bool:
    """Whether the file's `values:` line says that they are costs."""
    return _checks.choice("values", " ".join(words).removesuffix("s"), ["reward", "cost"]) == "cost"


def read_all(files: Any, *, by_name: bool) -> dict[str, FileModel]:
    """The files' models by member name, with actions and observations in the first one's order."""
    paths = _paths(files)
    models = list(map(read, paths))
    differences = [
        f"{path} {text}"
        for path, model in zip(paths, models, strict=True)
        for what, field in (("actions", "actions"), ("observations", "signals"))
        if (text := _difference(what, getattr(models[0], field), getattr(model, field), by_name))
    ]
    if differences:
        hint = '\nTo pair equal numbers of them by their order, set match = "position"' * by_name
        raise InputError("\n  ".join([f"files differ from {paths[0]}:", *differences[:20]]) + hint)
    lined_up = [_reordered(model, models[0]) for model in models] if by_name else models
    return dict(zip(_names(paths), lined_up, strict=True))


def stacked(models: list[FileModel]) -> dict[str, Any]:
    """The arrays of `pomdps`. A smaller member is padded with states that it never reaches."""
    states, first = max(model.states.size for model in models), models[0]
    _limits.check_entries("the class", len(models), states, first.actions.size, states)

    def arrays(model: FileModel) -> list[Any]:
        own, (rows, _, columns, _) = model.states.size, model.rewards.shape
        spare, padded = (0, states - own), np.arange(states) % own
        return [
            np.pad(model.transitions[padded], ((0, 0), (0, 0), spare)),
            _signals(model)[:, padded],
            model.rewards[padded % rows if rows > 1 else [0]][:, :, padded if columns > 1 else [0]],
            np.pad(model.start, spare),
        ]

    names, found = ("transitions", "observations", "rewards", "start"), {}
    for name, tables in zip(names, zip(*map(arrays, models), strict=True), strict=True):
        _limits.check_entries(name, len(models), *np.broadcast_shapes(*(x.shape for x in tables)))
        found[name] = np.stack(np.broadcast_arrays(*tables))
    return found


def _signals(model: FileModel) -> Any:
    """A model's observation probabilities. An MDP observes its state."""
    if model.observations is not None:
        return model.observations
    return np.broadcast_to(np.eye(model.states.size), (model.actions.size, *model.start.shape * 2))


def _paths(files: Any) -> list[Path]:
    patterns = [files] if isinstance(files, str | os.PathLike) else files
    listed = isinstance(patterns, list | tuple) and patterns
    if not listed or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError(f"files is {shown(files)}; it must list paths, which may have wildcards")
    paths: list[Path] = []
    for pattern in map(str, patterns):
        found = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not found:
            raise InputError(f"files: no file matches {pattern}")
        paths += map(Path, sorted(found))
    return list(dict.fromkeys(paths))


def _names(paths: list[Path]) -> list[str]:
    """The shortest of stem, name and path that tells all the files apart."""
    for names in ([path.stem for path in paths], [path.name for path in paths]):
        usable = not any(name.isdigit() or name in RESERVED_NAMES for name in names)
        if usable and len(set(names)) == len(names):
            return names
    common = os.path.commonpath([path.absolute().parent for path in paths])
    return [f"./{os.path.relpath(path, common)}" for path in paths]


def _difference(what: str, first: Space, other: Space, by_name: bool) -> str:
    if by_name and first.names and other.names and set(first.names) != set(other.names):
        lacks = [name for name in first.names if name not in other.names]
        adds = [name for name in other.names if name not in first.names]
        return f"lacks the {what} {shown(lacks)} and adds {shown(adds)}"
    if first.size != other.size:
        return f"has {other.size} {what}, not {first.size}"
    if by_name and bool(first.names) != bool(other.names):
        return f"has the {what} {shown(other.labels)}, not {shown(first.labels)}"
    return ""


def _reordered(model: FileModel, first: FileModel) -> FileModel:
    def order(space: Space, wanted: Space) -> Any:
        place = {name: i for i, name in enumerate(space.labels)}
        return np.array([place[name] for name in wanted.labels])

    actions, signals = order(model.actions, first.actions), order(model.signals, first.signals)
    same_states = model.observations is None and model.signals == first.signals
    _, by_action, _, by_signal = model.rewards.shape
    return model._replace(
        actions=first.actions,
        signals=first.signals,
        transitions=model.transitions[:, actions],
        observations=None if same_states else _signals(model)[actions][..., signals],
        rewards=model.rewards[:, actions if by_action > 1 else [0]][
            ..., signals if by_signal > 1 else [0]
        ],
    )
