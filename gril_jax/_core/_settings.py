"""Settings that can be written back to an experiment file, and what a subclass has overridden."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

PYTHON_OBJECT = "python_object"  # in a table, the key that names an object that TOML cannot hold


def checked(default: Any, check: Callable[..., Any], *limits: Any, **options: Any) -> Any:
    """A field of `Settings`, which is replaced by `check(name, value, *limits, **options)`.

    If its default is None, a value of None is left as it is.
    """

    def apply(name: str, value: Any) -> Any:
        return None if value is default is None else check(name, value, *limits, **options)

    return dataclasses.field(default=default, metadata={"check": apply})


class Settings:
    """The base of agents, discounts and metrics. `kind` is the name that a file uses."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        """Check the `checked` fields, also those to which a subclass has given another default."""
        bases = filter(dataclasses.is_dataclass, type(self).__mro__)
        fields = (x for base in bases for x in dataclasses.fields(base) if "check" in x.metadata)
        for name, check in {x.name: x.metadata["check"] for x in fields}.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


def is_ours(value: object) -> bool:
    """Whether the class of `value` is defined in gril_jax. A user's subclass is not."""
    return type(value).__module__.startswith("gril_jax.")


def as_table(value: Any) -> Any:
    """`value` as plain numbers, text, lists and tables."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple) and not callable(value):
        return [as_table(item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_table(item) for key, item in value.items() if item is not None}
    owner = type(value)
    if is_ours(value) and dataclasses.is_dataclass(value) and isinstance(value, Settings):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return as_table({"kind": getattr(value, "kind", None), **fields})
    return {PYTHON_OBJECT: getattr(value, "__qualname__", owner.__qualname__)}


def has_user_code(settings: Any) -> bool:
    """Whether `settings` holds a Python object that cannot be written to a file, only named."""
    return f'"{PYTHON_OBJECT}":' in json.dumps(as_table(settings))


def covers(part: object, shortcut: str, *methods: str) -> bool:
    """Whether the method `shortcut` is still equivalent to `part`'s `methods`.

    It is, unless a subclass of the class that defines `shortcut` overrides one of them.
    """
    owner = next(cls for cls in type(part).__mro__ if shortcut in vars(cls))
    return unchanged(part, owner, *methods)


def unchanged(part: object, base: type, *methods: str) -> bool:
    """Whether `part` inherits all of these `methods` from `base`, with no override."""
    return all(getattr(type(part), name) is getattr(base, name) for name in methods)
