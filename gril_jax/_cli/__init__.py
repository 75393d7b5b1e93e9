"""The `gril` command: parse, call, print. Each command imports what it needs in its body."""

import atexit
import gc
import io
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import typer

from gril_jax._base._errors import InputError
from gril_jax._cli._commands import COMMANDS
from gril_jax._cli._terminal import say

app = typer.Typer(
    help="Monte Carlo regret of Thompson sampling and its rivals, on classes of environments.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    """Exit with 0 on success, 2 for bad input, and 1 otherwise."""
    _collect_garbage_rarely()
    _ready_jaxs_cache()
    _print_any_text()
    warnings.showwarning = lambda message, *_, **__: say(f"note: {message}")
    try:
        app(prog_name="gril")
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)
    except (OSError, MemoryError) as error:
        say(f"error: {str(error) or 'out of memory'}")
        sys.exit(1)
    except SystemExit as stop:
        if stop.code != 130:  # how typer reports Ctrl-C
            raise
        say("interrupted")
        sys.exit(1)


def _collect_garbage_rarely() -> None:
    """Importing and tracing make half a million objects and little garbage, so it starts late."""
    gc.set_threshold(750_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(200_000))  # old figures are large garbage
    atexit.register(gc.freeze)


def _print_any_text() -> None:
    """A file or a pipe gets UTF-8, as gril's own files do. A console escapes what it lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def _ready_jaxs_cache() -> None:
    """For a user who has turned on JAX's compilation cache, which then takes the place of ours."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", "-1") != "-1":
        # A kill can leave an entry without its time of last use, and JAX then fails to write any
        # other (jax issue 39880). An empty file reads as the oldest time.
        with suppress(KeyError, OSError):
            files = {str(file) for file in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).iterdir()}
            for file in {re.sub("-cache$", "-atime", file) for file in files} - files:
                Path(file).touch()
