"""Turn the statements of a .pomdp or .mdp file into arrays. A later one overwrites an earlier."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, inside, shown, unknown
from gril_jax._support._files import read_text
from gril_jax.envs._readers._model import FileModel, Space
from gril_jax.envs._readers._syntax import Statement, numbers, parse, single_words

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
