"""`gril merge` and `gril report`, which read results and run no code of the user's."""

from pathlib import Path
from typing import Annotated

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import printable


def merge(
    parts: Annotated[list[Path], typer.Argument(metavar="DIR...", help="What --part wrote.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    overwrite: _options.Overwrite = False,
    no_plot: _options.NoPlot = False,
) -> None:
    """Join the parts of one experiment."""
    from gril_jax._results._storage import _merge

    _merge.merge(parts, out, overwrite=overwrite, plots=not no_plot)
    print(printable(f"Wrote {out}"))


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]) -> None:
    """Write one self-contained HTML page about a result."""
    from gril_jax._results._report import write_report

    print(printable(f"Wrote {write_report(folder)}"))
