"""The commands that compute: `run`, `check`, `trace`, `tune-prior`, `paper` and `solve`."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import gril_jax
from gril_jax._cli import _terminal
from gril_jax._cli._terminal import listed, print_table, printable, say
from gril_jax._core._errors import InputError, inside
from gril_jax._core._progress import progress_bar

if TYPE_CHECKING:
    from gril_jax._experiments._sweep import ExperimentFile
    from gril_jax._study._storing import StoreOptions
    from gril_jax._study._study import Study


def run(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    out: _terminal.Out = None,
    overwrite: _terminal.Overwrite = False,
    changes: _terminal.Changes = None,
    no_plot: _terminal.NoPlot = False,
    quiet: _terminal.Quiet = False,
    device: _terminal.Device = None,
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
    _terminal.use_device(device)
    piece = None if part is None else Part.parse(part)
    source = _terminal.read(file, example, changes)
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
            spare.submit(lambda: import_module("gril_jax._results._figures._plots").warm_up())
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


_ASSUMPTIONS = ("(a) positive", "(b) decreasing", "(c) sublinear horizon")
_WORK = 2 * 10**8  # outcomes × steps, for the recoverability gap


def check(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    changes: _terminal.Changes = None,
) -> None:
    """Validate an experiment, and print its sizes, epochs, memory and assumptions."""
    from gril_jax._results._points import described

    source, rows = _terminal.read(file, example, changes), []
    for point, study in source.studies():
        with inside(source.title):
            rows += [("", ""), ("point", described(point))] * bool(point) + list(_facts(study))
    print(printable(f"{source.title} is valid"))
    print_table(rows, left=2)


def _facts(study: "Study") -> Iterator[tuple[str, str]]:
    from gril_jax._core._limits import format_bytes
    from gril_jax._study._caveats import guarantees

    experiment, about = study.experiment, study.agents_problem.model.describe()
    rewards = ", rewards from {:g} to {:g}".format(*x) if (x := about.get("reward_range")) else ""
    yield "class", f"{about['form']}: {experiment.environments.sizes}{rewards}"
    if "truths" in experiment.classes:
        yield "truths", experiment.truths.sizes
    for name, fact in experiment.environments.facts.items():
        yield name.replace("_", " "), listed(fact) if isinstance(fact, dict) else str(fact)
    truths = len(experiment.truth_names)
    yield "truth", f"each of {truths:,}" if truths > 1 else experiment.truth_names[0]
    runs = (
        "up to " * bool(experiment.until)
        + f"{experiment.runs:,} runs of {experiment.steps:,} steps"
    )
    checkpoints = f"{len(experiment.checkpoints):,} checkpoints"
    yield "work", f"{runs}, {checkpoints}; {experiment.runs * study.run_steps:,} steps in all"
    result = format_bytes(experiment.runs * study.run_bytes)
    yield "memory", f"about {format_bytes(study.working_bytes)} to work in; the result is {result}"
    for label, use in study.preparations.items():
        yield f"agents.{label}", listed(use.notes) or "ready"
    if experiment.discount:
        verdicts = zip(_ASSUMPTIONS, experiment.discount.assumptions, strict=True)
        yield "discount", "; ".join(f"{name}: {'yes' if met else 'no'}" for name, met in verdicts)
        yield from _recoverability(study)
    for label, verdict in guarantees(experiment).items():
        yield "sublinear regret", f"{label}: {verdict}"
    for notice in study.notices:
        yield "note", str(notice)


def _recoverability(study: "Study") -> Iterator[tuple[str, str]]:
    """The largest gap among the truths, at the powers of ten that are quick to reach."""
    import numpy as np

    from gril_jax.discounts._discount import plan_lookahead
    from gril_jax.envs._tabular import Tabular
    from gril_jax.measures import recoverability_gaps
    from gril_jax.planning._units import RewardUnits

    experiment, form = study.experiment, study.problem.model
    if not isinstance(form, Tabular) or experiment.discount is None or experiment.truths.is_random:
        return
    planned = plan_lookahead(experiment.discount, 10**4)
    reach = min(max(experiment.steps, 100), 10**4, _WORK // form.probs.size - planned // 3)
    steps = [t for t in (10, 100, 1000, 10**4) if t <= reach]
    if len(steps) < 2:
        yield "recoverability gap", "too slow to print; see gril_jax.measures.recoverability_gaps"
        return
    gaps = recoverability_gaps(experiment.truths, discount=experiment.discount, at=steps)
    worst = gaps["recoverability_gap"][study.problem.truths].max("member").to_numpy()
    worst = np.where(worst > 1e-12 * RewardUnits.of(form).size, worst, 0)
    shown = ", ".join(f"{gap:.3g} at t = {t:,}" for t, gap in zip(steps, worst, strict=True))
    yield "recoverability gap", f"{shown} (the largest among the truths)"


def trace(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    run: Annotated[int, typer.Option(metavar="I", help="The run, counted from 0.")] = 0,
    until: Annotated[int | None, typer.Option(metavar="T", help="The last step to show.")] = None,
    out: _terminal.Out = None,
    overwrite: _terminal.Overwrite = False,
    changes: _terminal.Changes = None,
) -> None:
    """Write one run step by step, as a table and a picture."""
    from gril_jax._results._storage._folder import commit_trace
    from gril_jax._study._tracing import trace_run

    source = _terminal.read(file, example, changes)
    experiment = source.experiment()
    out = out or source.default_out(experiment.digest, f"-run-{run}")
    compute = inside(source.title)(lambda: trace_run(experiment, run, until))
    commit_trace(out, experiment.digest, compute, overwrite=overwrite)
    print(printable(f"Wrote {out / 'trace.csv'} and {out / 'trace.png'}"))


def tune_prior(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    objective: Annotated[
        str, typer.Option(metavar="bayes|worst", help="Drawn truths, or the worst member.")
    ] = "bayes",
    agent: Annotated[
        str | None, typer.Option(metavar="LABEL", help="By default the first thompson.")
    ] = None,
    iterations: Annotated[int, typer.Option(metavar="N", help="Of the descent.")] = 200,
    batch: Annotated[int, typer.Option(metavar="N", help="The runs of one iteration.")] = 2048,
    out: _terminal.Out = None,
    overwrite: _terminal.Overwrite = False,
    changes: _terminal.Changes = None,
    quiet: _terminal.Quiet = False,
    device: _terminal.Device = None,
) -> None:
    """Lower Thompson sampling's regret by changing its prior, and write DIR/tuned.toml."""
    _terminal.use_device(device)
    from gril_jax._core import _checks
    from gril_jax._results._statistics._rounding import interval
    from gril_jax._results._storage._folder import claim
    from gril_jax._tuning._files import NAMES, write_tuning
    from gril_jax._tuning._tune import OBJECTIVES, tune
    from gril_jax.agents import Thompson

    truth = OBJECTIVES[_checks.choice("objective", objective, OBJECTIVES)]
    source = _terminal.read(file, example, [*(changes or ()), f"truth={truth}"])
    experiment = source.experiment()
    labels = [label for label, x in experiment.agents.items() if isinstance(x, Thompson)]
    if not labels:
        raise InputError(f"{source.title}: it has no agent of kind thompson, so no prior to tune")
    label = _checks.choice("thompson agent", agent or labels[0], labels)
    alone = dataclasses.replace(
        experiment,
        agents={label: experiment.agents[label]},
        checkpoints=experiment.checkpoints[-1:],
        metrics=(),
    )
    out = out or source.default_out(experiment.digest, f"-tuned-{labels.index(label) + 1}")
    identity = f"tuning of {label} in {experiment.digest}"
    with claim(out, identity, overwrite=overwrite, names=NAMES) as folder:
        steps = iterations * batch * experiment.steps
        with inside(source.title), progress_bar(steps, quiet=quiet) as progress:
            tuning = tune(alone, iterations, batch, None, progress)
        with folder.staged() as stage:
            write_tuning(experiment, label, tuning, stage)
    if not quiet:
        what = "Bayesian" if objective == "bayes" else "Worst-case"
        print(f"{what} regret after {experiment.steps:,} steps, on fresh runs [95% interval]")
        print_table([name, interval(*row)] for name, row in tuning.regret.iterrows())
    if not tuning.improved:
        print("Nothing improved: the interval of the change is not below 0.")
    if not quiet:
        print(printable(f"Wrote {out / 'tuned.toml'}"))


def paper(
    out: _terminal.Out = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and shorter runs.")] = False,
    overwrite: _terminal.Overwrite = False,
) -> None:
    """Run the paper's theorems, lemmas and examples, and write a page of verdicts."""
    from gril_jax._experiments._paper import NAMES, PAGE, write_paper

    out = out or Path("results") / ("paper-quick" if quick else "paper")
    say(f"Running {len(NAMES)} experiments")
    write_paper(out, quick=quick, overwrite=overwrite, done=say)
    print(printable(f"Wrote {out / PAGE}"))


_FORMATS = {
    "lower": ".10g",
    "upper": ".10g",
    "gap": ".3g",
    "action": "",
    "beliefs": ",",
    "seconds": ".1f",
}


def solve(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .pomdp, .mdp or experiment file.")
    ],
    horizon: Annotated[int | None, typer.Option(metavar="H", help="The number of steps.")] = None,
    discount: Annotated[
        float | None, typer.Option(metavar="G", help="In place of the file's.")
    ] = None,
    precision: Annotated[float, typer.Option(metavar="P", help="Stop at this gap.")] = 1e-3,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Or after so long.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    member: Annotated[
        str | None, typer.Option(metavar="M", help="Of an experiment's class.")
    ] = None,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Write the plan: .csv, .npz or .alpha."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Bound the optimal value of an MDP or a POMDP at its start, and write the plan."""
    from gril_jax import planning

    if out:
        from gril_jax._results._storage._text import check_place

        for path in out:
            check_place(path, overwrite)
    problem: Path | gril_jax.envs.EnvironmentClass = file
    if file.suffix.lower() == ".toml":
        from gril_jax._experiments._build import class_of
        from gril_jax._experiments._file import read_table

        with inside(file):
            problem, own = class_of(read_table(file), file.parent)
        discount = own if discount is None else discount
    chosen = int(member) if member and member.isdecimal() and len(member) < 20 else member
    found = planning.solve(
        problem,
        horizon=horizon,
        discount=discount,
        precision=precision,
        timeout=timeout,
        member=chosen,
    )
    for path in out or ():
        gril_jax.save(found, path, overwrite=overwrite)
    gap = found.upper - found.lower
    if gap > precision:
        say(f"note: the search stopped with the bounds {gap:.3g} apart, not {precision:g}")
    fields = {key: x for key, x in (found._asdict() | {"gap": gap}).items() if key in _FORMATS}
    if as_json:
        print(json.dumps(fields))
    else:
        shown = (key for key in _FORMATS if fields[key] is not None)
        print_table([(key, format(fields[key], _FORMATS[key])) for key in shown], left=2)


def examples(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the built-in experiments, or print one to edit."""
    from gril_jax._experiments._file import example_names, example_path

    def text(example: str) -> str:
        return example_path(example).read_text(encoding="utf-8")

    if name is None:
        rows = [(each, text(each).splitlines()[0].removeprefix("# ")) for each in example_names()]
        print_table(rows, left=2)
    else:
        print(text(name), end="")
