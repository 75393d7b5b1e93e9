"""Read an experiment file, and apply the command line's changes to it."""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gril_jax._base._errors import InputError, shown, unknown
from gril_jax._base._files import read_text

_DEEPEST = 32
_EXAMPLES = Path(__file__).with_name("examples")


def example_names() -> list[str]:
    return sorted(file.stem for file in _EXAMPLES.glob("*.toml"))


def example_path(name: str) -> Path:
    if name not in example_names():
        raise unknown("example", name, example_names())
    return _EXAMPLES / f"{name}.toml"


def read_table(path: Path, changes: Sequence[str] = ()) -> dict[str, Any]:
    """The file's TOML after `changes`, each of the form KEY=VALUE."""
    try:
        table = _parsed(read_text(path, if_large="; put large arrays in an .npz"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"it is not valid TOML: {error}") from None
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set is {shown(change)}; it must be KEY=VALUE, as in runs=4096")
        assign(table, key, _value(value.strip()))
    return table


def assign(table: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key`, making any tables on the way."""
    *tables, last = parts_of(key)
    for part in tables:
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise InputError(f"cannot set {shown(key)}: {part} is {shown(table)}, not a table")
    table[last] = value


def parts_of(key: str) -> list[str]:
    """The names in a dotted key, as TOML reads it."""
    parts = []
    with suppress(tomllib.TOMLDecodeError):
        nested = _parsed(f"{key} = 0")
        while len(nested) == 1:
            ((part, nested),) = nested.items()
            parts.append(part)
            if not isinstance(nested, dict):
                return parts
    raise InputError(f"{shown(key)} is not a dotted key, such as discount.gamma")


def _parsed(text: str) -> dict[str, Any]:
    too_deep = f"its keys or lists nest more than {_DEEPEST} deep, which is the limit"
    too_long = "a whole number in it has over 300 digits, which is the limit"
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError:  # Python's own limit on digits
        raise InputError(too_long) from None
    level: list[Any] = [table]
    for _ in range(_DEEPEST + 1):
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = [item for items in nested for item in items if not isinstance(item, float)]
        if any(isinstance(item, int) and item.bit_length() > 1000 for item in level):
            raise InputError(too_long)
    if level:
        raise InputError(too_deep)
    return table


def _value(text: str) -> Any:
    """A TOML value, or a bare word as a string."""
    try:
        return _parsed(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{", '"', "'")):
            raise InputError(
                f"--set has the value {shown(text)}, not valid TOML: {error}"
            ) from None
        return text
