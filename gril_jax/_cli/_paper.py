"""`gril paper`."""

from pathlib import Path
from typing import Annotated

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import printable, say


def paper(
    out: _options.Out = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and shorter runs.")] = False,
    overwrite: _options.Overwrite = False,
) -> None:
    """Run the paper's theorems, lemmas and examples, and write a page of verdicts."""
    from gril_jax._experiments._paper import NAMES, PAGE, write_paper

    out = out or Path("results") / ("paper-quick" if quick else "paper")
    say(f"Running {len(NAMES)} experiments")
    write_paper(out, quick=quick, overwrite=overwrite, done=say)
    print(printable(f"Wrote {out / PAGE}"))
