"""`gril trace`."""

from typing import Annotated

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import plain
from gril_jax._support._errors import inside


def trace(
    file: _options.File = None,
    example: _options.Example = None,
    run: Annotated[int, typer.Option(metavar="I", help="The run, counted from 0.")] = 0,
    until: Annotated[int | None, typer.Option(metavar="T", help="The last step to show.")] = None,
    out: _options.Out = None,
    overwrite: _options.Overwrite = False,
    changes: _options.Changes = None,
) -> None:
    """Write one run step by step, as a table and a picture."""
    from gril_jax._results._storage._folder import claim, trace_digest, write_trace
    from gril_jax._study._tracing import trace_run

    source = _options.read(file, example, changes)
    experiment = source.experiment()
    out = out or source.folder(experiment.digest, f"-run-{run}")
    with claim(out, trace_digest(experiment.digest), overwrite=overwrite) as folder:
        with inside(source.title):
            found = trace_run(experiment, run, until)
        with folder.staged() as stage:
            write_trace(found, stage)
    print(plain(f"Wrote {out / 'trace.csv'} and {out / 'trace.png'}"))
