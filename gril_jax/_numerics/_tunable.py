"""Plain functions for which a kernel may put in a faster one that gives the same numbers."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")
Substitutes: TypeAlias = Mapping[Callable[..., Any], Callable[..., Any]]

_PRESENT: ContextVar[Substitutes] = ContextVar("substitutes")


def tunable(written: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(written)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return _PRESENT.get({}).get(call, written)(*args, **kwargs)

    return call


@contextmanager
def substituting(substitutes: Substitutes) -> Iterator[None]:
    """In what is traced within, each `tunable` function among the keys becomes its value."""
    token = _PRESENT.set(substitutes)
    try:
        yield
    finally:
        _PRESENT.reset(token)


def plain(function: Callable[P, R]) -> Callable[P, R]:
    """A `tunable` function as it is written, for a substitute that serves only some cases."""
    return cast(Callable[P, R], inspect.unwrap(function))
