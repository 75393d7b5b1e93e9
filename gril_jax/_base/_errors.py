"""The one error that bad input raises, and helpers that word it."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """Input that cannot be used. The message names the field, what it held and what it allows."""


class DamagedError(InputError):
    """A stored file fails its checksum, or is cut short. No error of the system shows that."""


@contextmanager
def inside(place: object) -> Iterator[None]:
    """Put `place`, a file or a table, before the message of any `InputError` raised within."""
    try:
        yield
    except InputError as error:
        kind = DamagedError if isinstance(error, DamagedError) else InputError
        raise kind(f"{place}: {error}") from None


@contextmanager
def needs_extra(extra: str, use: str) -> Iterator[None]:
    """Turn an `ImportError` within into an error that says which `extra` to install."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"using {use} needs the {extra} extra ({error}); install it with "
            f'pip install ".[{extra}]" in a clone of gril_jax'
        ) from None


@contextmanager
def tracing(what: str, advice: str = "") -> Iterator[None]:
    """Turn an exception from tracing a user's function into an `InputError` with advice."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{what} raised {type(error).__name__}: {reason}. It gets traced arrays, so use "
            f"jax.numpy{advice}"
        ) from error


def shown(value: Any) -> str:
    """A value as a message quotes it: escaped, and cut short."""
    if isinstance(value, int) and value.bit_length() > 1000:  # Python may refuse to print it
        return "a number of over 300 digits"
    scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    text = repr(value.item() if scalar else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def unknown(what: str, given: object, allowed: Collection[str]) -> InputError:
    """The error for a name that is not among `allowed`, with the nearest one that is."""
    names = list(allowed)
    near = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = f" (did you mean {near[0]!r}?)" if near else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return InputError(f"unknown {what} {shown(given)}{hint}; allowed: {listed or 'none'}")
