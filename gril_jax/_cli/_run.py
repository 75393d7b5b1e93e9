"""`gril run`."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import printable, say
from gril_jax._support._errors import InputError, inside
from gril_jax._support._progress import progress_bar

if TYPE_CHECKING:
    from gril_jax._experiments._sweep import ExperimentFile
    from gril_jax._study._storing import StoreOptions
    from gril_jax._study._study import Study


def run(
    file: _options.File = None,
    example: _options.Example = None,
    out: _options.Out = None,
    overwrite: _options.Overwrite = False,
    changes: _options.Changes = None,
    no_plot: _options.NoPlot = False,
    quiet: _options.Quiet = False,
    device: _options.Device = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Start N Dask workers.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use a Dask scheduler's workers.")
    ] = None,
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run part I of N, for `gril merge`.")
    ] = None,
) -> None:
    """Run an experiment, or go on with it, and write its result folder."""
    from gril_jax._study._execute import Display, open_pool
    from gril_jax._study._storing import Part, StoreOptions

    opening = open_pool(workers, scheduler)
    _options.use_device(device)
    piece = None if part is None else Part.parse(part)
    source = _options.read(file, example, changes)
    for _, study in source.studies():  # every point is checked before any runs
        if piece and study.experiment.until:
            raise InputError("--part needs a fixed number of runs, and [until] leaves that open")
        if piece:
            piece.runs(study.experiment.runs)
    sweeping = bool(source.lists)
    with inside(source.title):
        digest = source.digest if sweeping else study.digest
    suffix = f"-part-{piece.number}-of-{piece.of}" if piece else ""
    out = out or source.default_out(digest, suffix)
    display = Display(partial(_progress, quiet, not no_plot), (lambda _: None) if quiet else say)
    with opening as pool, _without_distributed():
        options = StoreOptions(pool, overwrite, not no_plot, piece, display)
        if sweeping:
            _run_sweep(source, out, options, quiet)
        else:
            _run_one(source.title, study, out, options, quiet)
    if not quiet:
        print(printable(f"Wrote {out}"))


@contextmanager
def _progress(quiet: bool, plots: bool, steps: int) -> Iterator[Callable[[int], None]]:
    """The progress bar. While it shows, another thread loads matplotlib for the figures."""
    with progress_bar(steps, quiet=quiet) as progress, ThreadPoolExecutor(1) as spare:
        if plots:
            spare.submit(lambda: import_module("gril_jax._results._figures._standard").warm_up())
        yield progress


@contextmanager
def _without_distributed() -> Iterator[None]:
    """Keep xarray from importing Dask's `distributed`, which is slow, to look for a cluster."""
    sys.modules.setdefault("distributed", cast(Any, None))
    try:
        yield
    finally:
        if sys.modules["distributed"] is None:
            del sys.modules["distributed"]


def _run_sweep(source: "ExperimentFile", out: Path, options: "StoreOptions", quiet: bool) -> None:
    from gril_jax._results._points import described
    from gril_jax._results._storage._folder import commit_sweep, identity_of
    from gril_jax._results._storage._sweeps import point_of

    def results() -> Iterator[tuple[Any, Any]]:
        for values, study in source.studies():
            with inside(described(values)):
                point = point_of(values, study.digest)
            yield point, _run_one(described(values), study, out / point.folder, options, quiet)

    identity, table = identity_of(source.digest, options.part), source.with_absolute_paths
    commit_sweep(
        out,
        identity,
        table,
        results(),
        source.points_now,
        overwrite=options.overwrite,
        plots=options.plots,
    )


def _run_one(title: str, study: "Study", out: Path, options: "StoreOptions", quiet: bool) -> Any:
    from gril_jax._cli._tables import print_result
    from gril_jax._study._storing import store

    runs, steps = study.experiment.runs, study.experiment.steps
    if not quiet:
        share = f"part {options.part.number} of {options.part.of} of " if options.part else ""
        share += "up to " * bool(study.experiment.until)
        say(f"{title}: {share}{runs:,} runs of {steps:,} steps on {options.pool.device}")
    with inside(title):
        summary, _ = store(study, out, options)
    if not quiet:
        print_result(summary, out)
        last = summary[(summary["metric"] == "regret") & (summary["t"] == steps)]
        if (last["stderr"] > last["mean"].abs() / 50).any() and study.could_average:
            print('For the same mean with far less noise, add metrics = ["expected_regret"]')
    return summary
