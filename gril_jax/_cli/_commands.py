"""The commands of `gril`. Those that read results run no code of the user's."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gril_jax
from gril_jax._base._errors import InputError, inside
from gril_jax._base._progress import progress_bar, showing_planning
from gril_jax._cli import _terminal
from gril_jax._cli._publishing import plot, table
from gril_jax._cli._terminal import option, print_table, printable, say

if TYPE_CHECKING:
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
    workers: Annotated[int | None, option("N", "Start N Dask workers.")] = None,
    scheduler: Annotated[str | None, option("ADDRESS", "Use a Dask scheduler's workers.")] = None,
    part: Annotated[str | None, option("I/N", "Run part I of N, for `gril merge`.")] = None,
) -> None:
    """Run an experiment, or go on with it, and write its result folder."""
    from gril_jax._cli import _studies
    from gril_jax._simulate import open_pool
    from gril_jax._study._execute import Display
    from gril_jax._study._storing import Part, StoreOptions

    opening = open_pool(workers, scheduler)
    _terminal.use_device(device)
    piece = None if part is None else Part.parse(part)
    source = _terminal.read(file, example, changes)

    def check_part(study: "Study") -> None:
        if piece and study.experiment.until:
            raise InputError("--part needs a fixed number of runs, and [until] leaves that open")
        if piece:
            piece.runs(study.experiment.runs)

    studies = source.checked_studies(check_part)
    lone = None if source.lists else next(studies)[1]
    with inside(source.title):
        digest = (lone or source).digest
    suffix = f"-part-{piece.number}-of-{piece.of}" if piece else ""
    out = out or source.default_out(digest, suffix)
    display = Display(partial(progress_bar, quiet=quiet), (lambda _: None) if quiet else say)
    with opening as pool, _studies.without_dask(), showing_planning(quiet=quiet):
        options = StoreOptions(pool, overwrite, not no_plot, piece, display)
        try:
            if lone:
                _studies.run_one(source.title, lone, out, options, quiet)
            else:
                _studies.run_sweep(source, studies, out, options, quiet)
        except KeyboardInterrupt:
            say(f"The same command goes on from the runs that are saved in {out}")
            raise
    if not quiet:
        print(printable(f"Wrote {out}"))


def check(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    changes: _terminal.Changes = None,
) -> None:
    """Validate an experiment, and print its sizes, epochs, memory and assumptions."""
    from gril_jax._cli._studies import facts
    from gril_jax._results._dataset import described

    source, rows = _terminal.read(file, example, changes), []
    for point, study in source.studies():
        with inside(source.title):
            rows += [("", ""), ("point", described(point))] * bool(point) + list(facts(study))
    print(printable(f"{source.title} is valid"))
    print_table(rows, left=2)


def trace(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    run: Annotated[int, option("I", "The run, counted from 0.")] = 0,
    until: Annotated[int | None, option("T", "The last step to show.")] = None,
    animate: Annotated[Path | None, option("FILE", "Also play it, as .html or .gif.")] = None,
    agent: Annotated[str | None, option("LABEL", "Trace only this one.")] = None,
    repeats: Annotated[int | None, option("N", "Of each draw, for its probabilities.")] = None,
    out: _terminal.Out = None,
    overwrite: _terminal.Overwrite = False,
    changes: _terminal.Changes = None,
) -> None:
    """Write one run step by step, as a table and a picture."""
    from gril_jax._base import _checks
    from gril_jax._results._figures import _animation
    from gril_jax._results._storage._folder import commit_trace
    from gril_jax._tracing import trace_run

    if animate:
        _animation.check_animation_path(animate, overwrite)
    source = _terminal.read(file, example, changes)
    experiment = source.experiment()
    if run >= experiment.runs:
        say(f"note: the study's last run is {experiment.runs - 1:,}; a larger one would have this")
    out, digest = out or source.default_out(experiment.digest, f"-run-{run}"), experiment.digest
    if agent is not None:
        chosen = experiment.agents[_checks.choice("agent", agent, experiment.agents)]
        experiment = dataclasses.replace(experiment, agents={agent: chosen})
    compute = inside(source.title)(lambda: trace_run(experiment, run, until, repeats))
    with showing_planning(quiet=False):
        steps = commit_trace(out, digest, compute, overwrite=overwrite)
    print(printable(f"Wrote {out / 'trace.csv'} and {out / 'trace.png'}"))
    if animate:
        _animation.animate(steps).save(animate)
        first, *others = experiment.agents
        print(
            printable(f"Wrote {animate}" + f", of {first}; --agent chooses another" * bool(others))
        )


def tune_prior(
    file: _terminal.File = None,
    example: _terminal.Example = None,
    objective: Annotated[
        str, option("bayes|worst", "Drawn truths, or the worst member.")
    ] = "bayes",
    agent: Annotated[str | None, option("LABEL", "By default the first thompson.")] = None,
    iterations: Annotated[int, option("N", "Of the descent.")] = 200,
    batch: Annotated[int, option("N", "The runs of one iteration.")] = 2048,
    out: _terminal.Out = None,
    overwrite: _terminal.Overwrite = False,
    changes: _terminal.Changes = None,
    quiet: _terminal.Quiet = False,
    device: _terminal.Device = None,
) -> None:
    """Lower Thompson sampling's regret by changing its prior, and write DIR/tuned.toml."""
    _terminal.use_device(device)
    from gril_jax._base import _checks
    from gril_jax._results._storage._folder import claim
    from gril_jax._results._tables import interval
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
    horizon: Annotated[int | None, option("H", "The number of steps.")] = None,
    discount: Annotated[float | None, option("G", "In place of the file's.")] = None,
    precision: Annotated[float, option("P", "Stop at this gap.")] = 1e-3,
    timeout: Annotated[float, option("SECONDS", "Or after so long.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    member: Annotated[str | None, option("M", "Of an experiment's class.")] = None,
    out: Annotated[
        list[Path] | None, option("FILE", "Write the plan: .csv, .npz or .alpha.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Bound the optimal value of an MDP or a POMDP at its start, and write the plan."""
    from gril_jax import planning

    if out:
        from gril_jax._results._storage._text import check_plan_path

        for path in out:
            check_plan_path(path, overwrite)
    problem: Path | gril_jax.envs.EnvironmentClass = file
    if _terminal.is_experiment(file):
        problem, own = _terminal.class_in(file)
        discount = own if discount is None else discount
    with showing_planning(quiet=False):
        found = planning.solve(
            problem,
            horizon=horizon,
            discount=discount,
            precision=precision,
            timeout=timeout,
            member=_terminal.name_or_index(member),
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
        keys = (key for key in _FORMATS if fields[key] is not None)
        print_table([(key, format(fields[key], _FORMATS[key])) for key in keys], left=2)
        if not out:
            say("--out plan.csv writes the plan")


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


def merge(
    parts: Annotated[list[Path], typer.Argument(metavar="DIR...", help="What --part wrote.")],
    out: Annotated[Path, option("DIR", "The folder to write to.")],
    overwrite: _terminal.Overwrite = False,
    no_plot: _terminal.NoPlot = False,
) -> None:
    """Join the parts of one experiment."""
    from gril_jax._results._storage import _merging

    _merging.merge(parts, out, overwrite=overwrite, plots=not no_plot)
    print(printable(f"Wrote {out}"))


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]) -> None:
    """Write one self-contained HTML page about a result."""
    from gril_jax._results._report import write_report

    print(printable(f"Wrote {write_report(folder)}"))


COMMANDS = run, examples, check, plot, table, report, merge, trace, solve, paper, tune_prior
