"""What a subclass has changed, so that no shortcut skips an override.

A shortcut is void if a subclass overrides any method of the class that offers it, unless the
subclass offers it again.
"""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import TypeGuard, TypeVar, cast

_Base = TypeVar("_Base")


def offers(part: object, shortcut: str) -> bool:
    """Whether the method `shortcut` still stands for the other methods of `part`."""
    return is_plain(part, next(cls for cls in type(part).__mro__ if shortcut in vars(cls)))


def is_plain(part: object, base: type[_Base]) -> TypeGuard[_Base]:
    """Whether `part` is a `base` that overrides nothing. It may fill in abstract methods."""
    if type(part) is base:
        return True
    methods = _methods(cast(Hashable, base))
    return isinstance(part, base) and not any(overrides(part, base, x) for x in methods)


def overrides(part: object, base: type, method: str) -> bool:
    """Whether `part` has a `method` of its own, in place of that of `base`."""
    return inspect.getattr_static(type(part), method) is not inspect.getattr_static(base, method)


@functools.cache
def _methods(base: type) -> list[str]:
    """The names of its methods, properties and constants, but for those that are abstract."""
    fields = [x.name for x in dataclasses.fields(base)] if dataclasses.is_dataclass(base) else []
    left_out = {*fields, *getattr(base, "__abstractmethods__", ())}
    return [x for x in dir(base) if not x.startswith(("__", "_abc_")) and x not in left_out]
