"""Read .pomdp and .mdp files into tables."""

import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import lark
import numpy as np
import scipy
from numpy.typing import NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._errors import InputError, inside, shown, unknown
from gril_jax._base._files import read_text
from gril_jax._base._sparse import ranges
from gril_jax.envs._class import RESERVED_NAMES
from gril_jax.envs._files._cassandra_syntax import TABLES, EntryLines, Statement, parse
from gril_jax.envs._forms._assignments import ANY, Assignments, Entries


@dataclass(frozen=True)
class Space:
    """The states, the actions or the observations."""

    what: str = field(compare=False)  # what a message calls one of them
    size: int
    names: tuple[str, ...] = ()  # none if the file gave a count

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.size)))

    @cached_property
    def places(self) -> dict[str, int]:
        return {label: i for i, label in enumerate(self.labels)}

    def index(self, word: str) -> int:
        """What a name, an index or * selects."""
        if word == "*":
            return ANY
        if word.isdecimal() and len(word) < 10 and int(word) < self.size:
            return int(word)  # as below, but quick enough for a file of many lines
        if word.isdecimal():
            return _checks.integer(f"the {self.what}", float(word), 0, self.size - 1)
        if not self.names or word not in self.places:
            raise unknown(self.what, str(word), self.names or [f"0 to {self.size - 1}"])
        return self.places[word]


class FileTables(NamedTuple):
    """A file's model with no dense tensor. Axes are in the file's order, with the action first."""

    states: Space
    actions: Space
    signals: Space
    transitions: Entries  # the rows' sums are near 1, and not yet made exact
    observations: Entries | None
    rewards: Assignments  # or costs
    start: NDArray[np.float64]
    discount: float | None
    costs: bool

    def listed(self, first: "FileTables", states: int, by_name: bool) -> list[NDArray[np.float64]]:
        """The three lists of entries that `pomdps` takes, with no member.

        Actions and observations are in the order of `first`. Further `states` copy its own.
        """
        own = self.states.size
        rewards = self.rewards.rows
        rewards[:, -1] = 0 - rewards[:, -1] if self.costs else rewards[:, -1]
        moves = np.column_stack([*self.transitions.places, self.transitions.values])
        if self.observations:
            signals = np.column_stack([*self.observations.places, self.observations.values])
        else:  # an MDP shows its state
            signals = np.array([[ANY, s, s, 1.0] for s in range(own)])
            rewards = np.insert(rewards, 3, ANY, axis=1)
        signals = np.vstack([[ANY, ANY, self.signals.size - 1, 0], signals])  # so that all count
        actions, observations = (
            np.array([*(to.places[x] for x in space.labels), ANY]) if by_name else None
            for space, to in ((self.actions, first.actions), (self.signals, first.signals))
        )
        for table, column, places in (
            *((x, 0, actions) for x in (moves, signals, rewards)),
            (signals, 2, observations),
            (rewards, 3, observations),
        ):
            if places is not None:
                table[:, column] = places[table[:, column].astype(int)]

        def padded(table: NDArray[np.float64]) -> NDArray[np.float64]:
            copies = np.where(table[:, 1] == ANY, 1, (states - 1 - table[:, 1]) // own + 1)
            table = table.repeat(copies := copies.astype(int), axis=0)
            table[:, 1] += own * ranges(0 * copies, copies)
            return table

        return [
            padded(moves)[:, [1, 0, 2, 3]],
            padded(signals),
            padded(rewards)[:, [1, 0, 2, 3, 4]],
        ]


def _check_dense(actions: int, states: int, signals: int) -> None:
    widest = max(states, signals)
    what = "with these actions, states and observations, the model"
    _limits.check_entries(what, actions, states, widest)
    _limits.check_memory("the model", 24 * actions * states * widest, "use a smaller one")


def _numbers(text: str) -> NDArray[np.float64]:
    try:
        numbers = np.array(text.split(), dtype=np.float64)
    except ValueError as error:
        raise InputError(f"expected a number: {str(error)[:100]}") from None
    if not np.isfinite(numbers).all():
        raise InputError("a number is too large")
    return numbers


def _checked(table: str, values: NDArray[np.float64]) -> Any:
    if table == "R":
        return _checks.rewards("R", values, "", "O", "S O")
    if not 0 <= values.min() <= values.max() <= 1:
        _checks.require("a probability", values, values >= 0, "it must be at least 0")
        _checks.require("a probability", values, values <= 1.0001, "it must be at most 1")
    return values


def read(path: Path) -> FileTables:
    with inside(path):
        reader = _FileReader(parse(read_text(path, errors="replace")))
        try:
            return reader.tables()
        except InputError as error:
            raise InputError(f"line {reader.line}: {error}") from None


class _FileReader:
    """Builds a model from a file's statements. After an error, `line` says where it was."""

    def __init__(self, statements: list[Statement | EntryLines]) -> None:
        self._statements = statements
        last = statements[-1] if statements else Statement("", 1, [])
        self.line = self._last_line = last.line if isinstance(last, Statement) else last.lines[-1]
        self._declared: dict[str, Statement] = {}

    def tables(self) -> FileTables:
        whole = (x for x in self._statements if isinstance(x, Statement))
        for statement in (x for x in whole if x.keyword not in TABLES):
            name = statement.keyword.split()[0]
            self.line = statement.line
            if (first := self._declared.setdefault(name, statement)) is not statement:
                raise InputError(f"{name} was already given on line {first.line}")
        self.is_mdp = "observations" not in self._declared
        self.states = self._space("state")
        self.actions = self._space("action")
        self.signals = Space("observation", 1) if self.is_mdp else self._space("observation")
        states = self.states.size
        actions = self.actions.size
        signals = self.signals.size
        self.line = self._declared["states"].line
        if self.is_mdp or actions * states**2 * signals >= 2**62:  # or an index would overflow
            _check_dense(actions, states, signals)
        _limits.check_entries("with these actions and states, the model", actions, states)
        _limits.check_memory("the model", 400 * actions * states, "use fewer states")
        self.start = self._start()

        self._tables = {
            "T": Assignments(actions, states, states),
            "O": Assignments(actions, states, signals),
            "R": Assignments(actions, states, states, *[signals] * (not self.is_mdp)),
        }
        self._lines = {name: Assignments(actions, states) for name in self._tables}  # of each row
        for given in self._statements:
            if isinstance(given, EntryLines):
                self._apply_entries(given)
            elif given.keyword in TABLES:
                self._apply(given)

        costs = self._costs()
        return FileTables(
            states=self.states,
            actions=self.actions,
            signals=self.states if self.is_mdp else self.signals,
            transitions=self._rows("T"),
            observations=None if self.is_mdp else self._rows("O"),
            rewards=self._tables["R"],
            start=self.start,
            discount=self._discount(),
            costs=costs,
        )

    def _words(self, name: str) -> list[lark.Token] | None:
        """The words of the declaration `name`, with each number apart, or None. Sets `line`."""
        if not (statement := self._declared.get(name)):
            self.line = self._last_line
            return None
        self.line = statement.line
        return [
            lark.Token(token.type, word, line=(token.line or 1) + below)
            for token in statement.words
            for below, line in enumerate(token.split("\n"))
            for word in line.split()
        ]

    def _each(self, words: list[Any]) -> Iterator[str]:
        """The words in turn. Each may be on a later line than its statement's keyword."""
        first = self.line
        for word in words:
            self.line = word.line
            yield word
        self.line = first

    def _space(self, what: str) -> Space:
        name = f"{what}s"
        rule = "it takes a count, or names that start with a letter"
        if (words := self._words(name)) is None:
            raise InputError(f"the file ends without declaring {name}:")
        if not words:
            raise InputError(f"{name} has nothing; {rule}")
        if len(words) == 1 and words[0].isdecimal():
            return Space(what, _checks.integer(name, float(words[0]), 1, _limits.ENTRIES))
        seen = set()
        for word in self._each(words):
            if not word[0].isalpha() or word in seen:
                twice = " twice" if word in seen else ""
                raise InputError(f"{name} has {shown(str(word))}{twice}; {rule}")
            seen.add(word)
        return Space(what, len(words), tuple(map(str, words)))

    def _discount(self) -> float | None:
        if (words := self._words("discount")) is None:
            return None
        if len(words) != 1:
            raise InputError(f"discount is {shown(' '.join(words))}; it must be one number")
        return _checks.number("discount", _numbers(words[0])[0], 0, 1)

    def _costs(self) -> bool:
        words = self._words("values")
        values = "reward" if words is None else " ".join(words).removesuffix("s")
        return _checks.choice("values", values, ["reward", "cost"]) == "cost"

    def _start(self) -> NDArray[np.float64]:
        size = self.states.size
        words = self._words("start")
        keyword = "" if words is None else self._declared["start"].keyword
        if words is None or (keyword == "start" and words == ["uniform"]):
            return np.full(size, 1 / size)
        if keyword == "start" and not any(word[0].isalpha() for word in words):
            numbers = _numbers(" ".join(words))
            is_index = len(numbers) == 1 and words[0].isdecimal() and not size == numbers[0] == 1
            if len(numbers) != size and not is_index:
                raise InputError(
                    f"start has {len(numbers)} numbers, which are probabilities, and there are "
                    f"{size} states; to list states, write start include:"
                )
            if not is_index:
                return _checks.distributions("start", numbers, "S")
        listed = np.zeros(size, bool)
        for word in self._each(words):
            listed[self.states.index(word)] = True
        possible = listed != keyword.endswith("exclude")
        if not possible.any():
            raise InputError("start leaves no state to start in")
        return possible / possible.sum()

    def _axes(self, name: str) -> list[Space]:
        axes = [self.actions, self.states, self.signals if name == "O" else self.states]
        return [*axes, self.signals] if name == "R" and not self.is_mdp else axes

    def _apply_entries(self, entries: EntryLines) -> None:
        """As `_apply` of each, which is left to find the line and the cause of any error."""
        try:
            tables = {x: self._at_once(x, entries.of_table(x)) for x in set(entries.keywords)}
        except InputError:
            for statement in entries.statements():
                self._apply(statement)
            return
        for name, (places, values, lines) in tables.items():
            self._tables[name].assign_each(places, values)
            self._lines[name].assign_each(places[:, :2], lines)

    def _at_once(self, name: str, entries: EntryLines) -> tuple[Any, Any, Any]:
        """The places, the values and the lines of one table's `entries`."""
        axes = self._axes(name)
        columns = entries.places.T
        unused = {"", "*"} if name == "R" else {""}
        if (name == "O" and self.is_mdp) or not set(columns[len(axes) :].flat) <= unused:
            raise InputError("they are not entries of this table")
        places = []
        for axis, words in zip(axes, columns, strict=False):
            indices = {word: axis.index(word) for word in set(words)}
            places.append(np.array([indices[word] for word in words]))
        values = _checked(name, _numbers(" ".join(entries.numbers)))
        return np.transpose(places), values, entries.lines

    def _apply(self, statement: Statement) -> None:
        self.line = statement.line
        name = statement.keyword
        *places, data = statement.words
        if name == "OO":
            raise InputError("OO: is an extension of the format, and is not supported")
        if name == "O" and self.is_mdp:
            raise InputError("O: needs observations: to be declared")
        axes = self._axes(name)
        if name == "R" and self.is_mdp and places[3:] == ["*"]:
            places = places[:3]
        if not len(axes) - 2 <= len(places) <= len(axes):
            fields = " : ".join(axis.what for axis in axes)
            raise InputError(f"{name}: has {len(places)} fields; it takes {fields}, less up to two")
        index = [axes[i].index(word) for i, word in enumerate(self._each(places))]
        values = self._data(name, data, tuple(axis.size for axis in axes[len(places) :]))
        self._tables[name].assign(index, values)
        self._lines[name].assign(index[:2], np.float64(statement.line))

    def _data(self, name: str, data: Any, shape: tuple[int, ...]) -> Any:
        if data.type == "NUMBERS":
            numbers = _numbers(data)
            if len(numbers) != math.prod(shape):
                raise InputError(
                    f"{name}: has {len(numbers):,} numbers, and needs {math.prod(shape):,}"
                )
            return _checked(name, numbers.reshape(shape))
        if data == "uniform" and name != "R" and shape:
            return np.float64(1 / shape[-1])
        if data == "identity" and name != "R" and len(shape) == 2 and shape[0] == shape[1]:
            return scipy.sparse.eye_array(shape[0], format="csr")
        if data == "reset" and name == "T" and shape:
            return self.start
        raise InputError(f"found {shown(str(data))}, and expected {math.prod(shape):,} number(s)")

    def _rows(self, name: str) -> Entries:
        entries = self._tables[name].nonzero()
        sums = np.zeros(self._lines[name].shape)
        np.add.at(sums, entries.places[:2], entries.values)
        for action, state in np.argwhere(np.abs(sums - 1).round(12) > _checks.SUM_TOLERANCE)[:1]:
            row = f"{name}: {self.actions.labels[action]} : {self.states.labels[state]}"
            line = int(self._lines[name].at(np.array([action]), np.array([state]))[0])
            self.line = line or self._last_line
            if line:
                raise InputError(f"{row} sums to {sums[action, state]:.10g}, not to 1")
            raise InputError(f"the file ends, and {row} was never given")
        return entries


def read_all(files: Any, *, by_name: bool) -> dict[str, FileTables]:
    """The files by member name. Their actions and observations can be paired."""
    paths = _paths(files)
    models = list(map(read, paths))
    differences = [
        f"{path} {text}"
        for path, model in zip(paths, models, strict=True)
        for what, axis in (("actions", "actions"), ("observations", "signals"))
        if (text := _difference(what, getattr(models[0], axis), getattr(model, axis), by_name))
    ]
    if differences:
        hint = '\nTo pair equal numbers of them by their order, set match = "position"' * by_name
        raise InputError("\n  ".join([f"files differ from {paths[0]}:", *differences[:20]]) + hint)
    return dict(zip(_names(paths), models, strict=True))


def listed(files: list[FileTables], by_name: bool) -> dict[str, Any]:
    """The lists of entries that `pomdps` takes. A smaller member is padded with more states."""
    states = max(file.states.size for file in files)
    each = (file.listed(files[0], states, by_name) for file in files)
    entries = {"start": np.array([np.pad(x.start, (0, states - x.states.size)) for x in files])}
    for name, tables in zip(
        ("transitions", "observations", "rewards"), zip(*each, strict=True), strict=True
    ):
        entries[name] = np.vstack([np.insert(x, 0, m, axis=1) for m, x in enumerate(tables)])
    return entries


def stacked(files: list[FileTables], by_name: bool) -> dict[str, Any]:
    """As `listed`, but as dense arrays. The rewards have size 1 along an axis with no index."""
    tensors = listed(files, by_name)
    first = files[0]
    members, states = tensors["start"].shape
    actions = first.actions.size
    signals = first.signals.size
    for name, shape in (
        ("transitions", (members, states, actions, states)),
        ("observations", (members, actions, states, signals)),
    ):
        _limits.check_entries(name, *shape)
        _limits.check_memory(name, 24 * math.prod(shape), "use a smaller model")
        places, values = Assignments.of(tensors[name], *shape).distributions(name)
        tensors[name] = np.zeros(shape)
        tensors[name][places] = values
    rewards = Assignments.of(tensors["rewards"], members, states, actions, states, signals)
    kept = np.where(np.any(tensors["rewards"][:, :-1] != ANY, axis=0), rewards.shape, 1).tolist()
    _limits.check_entries("the rewards", *kept)
    _limits.check_memory("the rewards", 60 * math.prod(kept), "use a smaller model")
    return tensors | {"rewards": rewards.at(*np.indices(kept, sparse=True))}


def _paths(files: Any) -> list[Path]:
    patterns = [files] if isinstance(files, str | os.PathLike) else files
    listed = isinstance(patterns, list | tuple) and patterns
    if not listed or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError(f"files is {shown(files)}; it must list paths, which may have wildcards")
    paths: list[Path] = []
    for pattern in map(str, patterns):
        matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not matches:
            raise InputError(f"files: no file matches {pattern}")
        paths += map(Path, sorted(matches))
    return list(dict.fromkeys(paths))


def _names(paths: list[Path]) -> list[str]:
    """The shortest of stem, name and path that tells all the files apart."""
    stems = [Path(re.sub(r"(?i)(?<=.)\.gz$", "", path.name)).stem for path in paths]
    for names in (stems, [path.name for path in paths]):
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
