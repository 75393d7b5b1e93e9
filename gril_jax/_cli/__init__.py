"""The `gril` command: parse, call, print. Each command imports what it needs in its body."""

import atexit
import gc
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import typer

from gril_jax._cli._publish import merge, plot, report, table
from gril_jax._cli._run import check, examples, paper, run, solve, trace, tune_prior
from gril_jax._cli._terminal import say
from gril_jax._core._errors import InputError

_CACHE = "JAX_COMPILATION_CACHE_DIR"

app = typer.Typer(
    help="Monte Carlo regret of Thompson sampling and its rivals, on classes of environments.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, examples, check, plot, table, report, merge, trace, solve, paper, tune_prior):
    app.command()(command)


def main() -> None:
    """Exit with 0 on success, 2 for bad input, and 1 otherwise."""
    gc.set_threshold(200_000)  # importing and tracing make many objects, and little garbage
    atexit.register(gc.freeze)
    _keep_compiled_code()
    warnings.showwarning = _show_warning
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


def _keep_compiled_code() -> None:
    """Turn on JAX's compilation cache in the user's cache folder, unless its variables are set."""
    if _CACHE not in os.environ:  # a size limit breaks a cache that was made without one
        os.environ[_CACHE] = platformdirs.user_cache_dir("gril_jax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**28))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", "-1") != "-1":
        # A kill can leave an entry without its time of last use, and JAX then fails to write any
        # other (jax issue 39880). An empty file reads as the oldest time.
        with suppress(OSError):
            files = {str(file) for file in Path(os.environ[_CACHE]).iterdir()}
            for file in {re.sub("-cache$", "-atime", file) for file in files} - files:
                Path(file).touch()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print a warning as a note, but answer one about a damaged cache entry by deleting that.

    JAX never replaces such an entry. Its warning names only the function, whose entries all go.
    """
    if damaged := re.match(r"Error reading persistent .* for '([\w.-]+)'", str(message)):
        with suppress(OSError):
            if entries := list(Path(os.environ[_CACHE]).glob(f"{damaged[1]}-*-cache")):
                for entry in entries:
                    entry.unlink(missing_ok=True)
                return
    say(f"note: {message}")
