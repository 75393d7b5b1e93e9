"""`gril trace`."""

from typing import Annotated

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import printable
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
    from gril_jax._results._storage._folder import commit_trace
    from gril_jax._study._tracing import trace_run

    source = _options.read(file, example, changes)
    experiment = source.experiment()
    out = out or source.default_out(experiment.digest, f"-run-{run}")
    compute = inside(source.title)(lambda: trace_run(experiment, run, until))
    commit_trace(out, experiment.digest, compute, overwrite=overwrite)
    print(printable(f"Wrote {out / 'trace.csv'} and {out / 'trace.png'}"))
