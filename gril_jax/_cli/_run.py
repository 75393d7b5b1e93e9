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
from gril_jax._cli._terminal import plain, say
from gril_jax._support._errors import InputError, inside
from gril_jax._support._progress import progress_bar

if TYPE_CHECKING:
    from gril_jax._study._storing import Storing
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
    from gril_jax._study._execute import open_pool
    from gril_jax._study._storing import Part, Storing

    opening = open_pool(workers, scheduler)
    _options.use_device(device)
    piece = None if part is None else Part.parse(part)
    source = _options.read(file, example, changes)
    for _, study in source.studies():  # every point is checked before any runs
        if piece and study.experiment.until:
            raise InputError("--part needs a fixed number of runs, and [until] leaves that open")
        if piece:
            piece.runs(study.experiment.runs)
    sweeping = bool(source.sweep.lists)
    with inside(source.title):
        digest = source.sweep.digest if sweeping else study.digest
    out = out or source.folder(digest, f"-part-{piece.number}-of-{piece.of}" if piece else "")
    with opening as pool, _without_distributed():
        how = Storing(pool, overwrite, not no_plot, piece, partial(_working, quiet, not no_plot))
        how = how if quiet else how._replace(tell=say)
        if sweeping:
            _run_sweep(source, out, how, quiet)
        else:
            _run_one(source.title, study, out, how, quiet)
    if not quiet:
        print(plain(f"Wrote {out}"))


@contextmanager
def _working(quiet: bool, plots: bool, steps: int) -> Iterator[Callable[[int], None]]:
    """Meanwhile another thread loads matplotlib. It is done before this one draws."""
    with progress_bar(steps, quiet=quiet) as progress, ThreadPoolExecutor(1) as spare:
        if plots:
            spare.submit(lambda: import_module("gril_jax._results._figures._standard").warm_up())
        yield progress


@contextmanager
def _without_distributed() -> Iterator[None]:
    """Hide it unless the pool uses it. xarray would import it, slowly, to look for a cluster."""
    sys.modules.setdefault("distributed", cast(Any, None))
    try:
        yield
    finally:
        if sys.modules["distributed"] is None:
            del sys.modules["distributed"]


def _run_sweep(source: _options.Source, out: Path, how: "Storing", quiet: bool) -> None:
    from gril_jax._results._points import described
    from gril_jax._results._storage import _sweeps
    from gril_jax._results._storage._folder import claim, part_mark

    mark = source.sweep.digest + (f" {part_mark(*how.part)}" if how.part else "")
    with claim(out, mark, overwrite=how.overwrite, names=_sweeps.NAMES) as folder:
        if not how.overwrite:
            _sweeps.refuse_changed(out, source.sweep.as_now(out))
        points, summaries = [], []
        for values, study in source.studies():
            with inside(described(values)):
                points.append(_sweeps.point_of(values, study.digest))
            summaries.append(
                _run_one(described(values), study, out / points[-1].folder, how, quiet)
            )
        _sweeps.publish_sweep(folder, source.sweep.anchored, points, summaries, plots=how.plots)


def _run_one(title: str, study: "Study", out: Path, how: "Storing", quiet: bool) -> Any:
    from gril_jax._cli._tables import print_result
    from gril_jax._study._storing import store

    runs, steps = study.experiment.runs, study.experiment.steps
    if not quiet:
        share = f"part {how.part.number} of {how.part.of} of " if how.part else ""
        share += "up to " * bool(study.experiment.until)
        say(f"{title}: {share}{runs:,} runs of {steps:,} steps on {how.pool.device}")
    with inside(title):
        summary, _ = store(study, out, how)
    if not quiet:
        print_result(summary, out)
        last = summary[(summary["metric"] == "regret") & (summary["t"] == steps)]
        if (last["stderr"] > last["mean"].abs() / 50).any() and study.could_average:
            print('For the same mean with far less noise, add metrics = ["expected_regret"]')
    return summary
