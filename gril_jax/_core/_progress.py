"""The progress bar."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY = 3.0  # seconds before a script's bar appears
_FORMAT = "{percentage:3.0f}% of {total_fmt} steps |{bar}| {rate_noinv_fmt}, {remaining} left"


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
