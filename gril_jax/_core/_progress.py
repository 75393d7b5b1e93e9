"""The progress bar."""

import datetime
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY = 3.0  # seconds before the progress line appears


def in_words(number: float) -> str:
    """1234567 as "1.23 M"."""
    for size, prefix in ((1e12, " T"), (1e9, " G"), (1e6, " M"), (1e3, " k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{prefix}"
    return f"{number:.3g}"


@contextmanager
def progress_bar(total: int, *, quiet: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of steps done."""
    if quiet:
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Speed(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            speed = task.finished_speed or task.speed
            return Text(f"{in_words(speed)} steps/s" if speed else "planning and compiling")

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        Speed(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda steps: bar.advance(task, steps)


def tell(line: str, *, quiet: bool) -> None:
    if _is_interactive(quiet):
        print(line, file=sys.stderr)


def _is_interactive(quiet: bool) -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return not quiet and (in_notebook or (sys.stderr is not None and sys.stderr.isatty()))


@contextmanager
def progress_line(total: int, *, quiet: bool) -> Iterator[Callable[[int], None]]:
    """As `progress_bar`, but one plain line, shown after 3 s in a terminal or a notebook."""
    interactive = _is_interactive(quiet)
    began, done, shown = time.monotonic(), 0, ""

    def advance(steps: int) -> None:
        nonlocal done, shown
        done, seconds = done + steps, time.monotonic() - began
        if interactive and seconds > _DELAY and done:
            left = datetime.timedelta(seconds=round(seconds * (total - done) / done))
            line = f"{done / total:4.0%} of {in_words(total)} steps, {left} left"
            if line != shown:
                print(f"\r{line:{len(shown) or 1}}", end="", file=sys.stderr, flush=True)
            shown = line

    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
