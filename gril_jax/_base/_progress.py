"""The progress bars: of a study's steps, and of the planning before them."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_DELAY = 3.0  # seconds before a script's bar appears
_FORMAT = "{percentage:3.0f}% of {total_fmt} steps |{bar}| {rate_noinv_fmt}, {remaining} left"
_PLANNING_FORMAT = "{desc}: {n_fmt} of {total_fmt} members |{bar}| {elapsed}{postfix}"

_T = TypeVar("_T")


def is_watched() -> bool:
    """Whether messages go to a terminal or a notebook, and not to a file."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(
    steps: int, *, quiet: bool = False, stays: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of steps done.

    Unless it `stays`, it shows only during long work. A file gets only the first and the last bar.
    """
    if quiet:
        yield lambda _: None
        return
    from tqdm import tqdm

    style = {"unit": " steps", "unit_scale": True, "bar_format": _FORMAT, "miniters": 1}
    times = {"delay": 0 if stays else _DELAY, "mininterval": 0.25 if is_watched() else math.inf}
    with tqdm(total=steps, leave=stays, dynamic_ncols=True, **style, **times) as bar:
        yield bar.update


_SHOWS_PLANNING: ContextVar[bool] = ContextVar("shows_planning", default=False)
_planning: list[Any] = []  # the bars that are open


@contextmanager
def showing_planning(*, quiet: bool) -> Iterator[None]:
    """Within, `counted` shows a bar, if somebody is watching."""
    token = _SHOWS_PLANNING.set(is_watched() and not quiet)
    try:
        yield
    finally:
        _SHOWS_PLANNING.reset(token)


def counted(members: Sequence[_T], title: str) -> Iterator[_T]:
    """Yields the `members`, with a bar that appears if they take long."""
    if not _SHOWS_PLANNING.get():
        yield from members
        return
    from tqdm import tqdm

    style = {"bar_format": _PLANNING_FORMAT, "dynamic_ncols": True, "miniters": 0}
    with tqdm(desc=title, total=len(members), leave=False, delay=_DELAY, **style) as bar:
        _planning.append(bar)
        try:
            for member in members:
                yield member
                bar.update()
        finally:
            _planning.remove(bar)


def remark(text: str) -> None:
    """Say in the bar of `counted` how far the present member has got."""
    for bar in _planning[-1:]:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)
