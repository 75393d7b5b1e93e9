"""The commands of `gril`. Those that read results run no code of the user's."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gril_jax
from gril_jax._base._errors import InputError, inside, shown, unknown
from gril_jax._base._progress import progress_bar, showing_planning
from gril_jax._cli import _terminal
from gril_jax._cli._terminal import option, print_table, printable, say

if TYPE_CHECKING:
    import xarray as xr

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
        if lone:
            _studies.run_one(source.title, lone, out, options, quiet)
        else:
            _studies.run_sweep(source, studies, out, options, quiet)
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
    if file.suffix.lower() == ".toml":
        from gril_jax._experiments._build import class_of
        from gril_jax._experiments._file import read_table

        with inside(file):
            problem, own = class_of(read_table(file), file.parent)
        discount = own if discount is None else discount
    chosen = int(member) if member and member.isdecimal() and len(member) < 20 else member
    with showing_planning(quiet=False):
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
        keys = (key for key in _FORMATS if fields[key] is not None)
        print_table([(key, format(fields[key], _FORMATS[key])) for key in keys], left=2)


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


_INCHES = {"": 1, "in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}  # TeX's point


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder, or a sweep's.")]
Select = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Keep only these values of agent, truth, t or a swept key."),
]
Labels = Annotated[
    list[str] | None,
    option("NAME=TEXT", "For an agent or a swept key; with $maths$.", "--label"),
]
Baseline = Annotated[
    str | None, option("AGENT|KEY=VALUE", "Show paired differences from an agent or a point.")
]


def plot(
    folder: Folder,
    out: Annotated[Path, option("FILE", "A .pdf, .svg or .png file.")] = Path("figure.pdf"),
    metric: Annotated[
        list[str] | None, option("NAME", "By default the regret. Several go side by side.")
    ] = None,
    width: Annotated[str | None, option("SIZE", "In inches, or as in 8.5cm or 246pt.")] = None,
    height: Annotated[str | None, option("SIZE", "By default it follows the width.")] = None,
    select: Select = None,
    truth: Annotated[str | None, option("NAME", "By default the worst case.")] = None,
    baseline: Baseline = None,
    against: Annotated[str | None, option("KEY", "Put a swept key on the x axis.")] = None,
    quantiles: Annotated[
        tuple[float, float] | None, option("LOW HIGH", "Shade between quantiles of the runs.")
    ] = None,
    lai_robbins: Annotated[bool, typer.Option("--lai-robbins", help="Add that bound.")] = False,
    labels: Labels = None,
    colors: Annotated[list[str] | None, option("AGENT=COLOUR", "As in #0072B2.", "--color")] = None,
    xscale: Annotated[str | None, option("SCALE", "linear, log or symlog.")] = None,
    yscale: Annotated[str | None, option("SCALE", "linear, log or symlog.")] = None,
    style: Annotated[str | None, option("NAME", "A matplotlib style, or its file.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE even if gril plot did not make it.")
    ] = False,
) -> None:
    """Draw a figure for a paper, with its fonts embedded."""
    import matplotlib.pyplot as plt

    from gril_jax._results._dataset import agents_of, nameable
    from gril_jax._results._figures._style import check_figure_path, styled, write_figure

    check_figure_path(out, overwrite)
    across, down = _inches("--width", width), _inches("--height", height)
    with _selection(folder, select) as result, styled(style):
        figure = gril_jax.plot(
            result,
            metric or ("regret" if "regret" in result else "total_reward"),
            truth=truth,
            baseline=_baseline(result, baseline),
            against=against,
            quantiles=quantiles,
            lai_robbins=lai_robbins,
            labels=dict(_pairs("--label", labels, nameable(result))),
            colors=dict(_pairs("--color", colors, agents_of(result))),
            xscale=xscale,
            yscale=yscale,
            width=across,
        )
        figure.set_figheight(down or figure.get_figheight())
        write_figure(figure, out)
        plt.close(figure)
    print(printable(f"Wrote {out}"))


def table(
    folder: Folder,
    format: Annotated[str, option("markdown|latex", "LaTeX needs booktabs.")] = "markdown",
    metrics: Annotated[
        list[str] | None, option("NAME", "A column; by default those that run prints.", "--metric")
    ] = None,
    select: Select = None,
    baseline: Baseline = None,
    labels: Labels = None,
) -> None:
    """Print the means at the last step, as a table for a paper."""
    from gril_jax._results._dataset import nameable

    with _selection(folder, select) as result:
        text = gril_jax.table(
            result,
            format,
            metrics=metrics or None,
            labels=dict(_pairs("--label", labels, nameable(result))),
            baseline=_baseline(result, baseline),
        )
    print(printable(text), end="")


@contextmanager
def _selection(folder: Path, select: list[str] | None) -> Iterator["xr.Dataset"]:
    from gril_jax._results._dataset import key_of

    with gril_jax.load(folder) as result:
        chosen: dict[str, list[Any]] = {}
        names = [str(x) for x in result.indexes if x != "run"]
        axes = {key_of(x): x for x in names} | {x: x for x in names}
        for key, value in _values("--select", select, result, axes):
            chosen.setdefault(key, []).append(value)
        yield result.sel(
            {key: sorted(set(x), key=None if key == "t" else x.index) for key, x in chosen.items()}
        )


def _baseline(result: "xr.Dataset", typed: str | None) -> str | dict[str, Any] | None:
    from gril_jax._results._dataset import agents_of, key_of, keys_of

    if typed is None or "=" not in typed or typed in agents_of(result):
        return typed
    axes = {key: name for name in keys_of(result) for key in (key_of(name), name)}
    if not axes:
        raise unknown("baseline", typed, agents_of(result))
    return dict(_values("--baseline", [typed], result, axes))


def _values(
    flag: str, typed: list[str] | None, result: "xr.Dataset", axes: dict[str, str]
) -> Iterator[tuple[str, Any]]:
    """For each KEY=VALUE that was typed, the axis that `axes` gives for KEY, and VALUE's label."""
    for key, text in _pairs(flag, typed, list(axes)):
        labels, meanings = result[axes[key]].to_numpy().tolist(), [text]
        with suppress(ValueError):
            meanings.append(json.loads(text))
        if not (found := [x for x in labels if x in meanings or str(x) == text]):
            has = f"has {shown(labels)}"
            if key == "t" and text.isdecimal() and len(text) < 20:
                nearest = min((abs(t - int(text)), t) for t in labels)[1]
                has = f"has no such checkpoint, and the nearest is {nearest}"
            raise InputError(f"{flag} has {key} = {shown(text)}; the result {has}")
        yield axes[key], found[0]


def _pairs(flag: str, typed: list[str] | None, keys: list[str]) -> Iterator[tuple[str, str]]:
    """Split each KEY=VALUE after the longest of `keys` that fits, since a key may contain "="."""
    for text in typed or ():
        if "=" not in text:
            raise InputError(f"{flag} is {shown(text)}; it must have the form NAME=VALUE")
        if not (found := [key for key in keys if re.match(rf"\s*{re.escape(key)}\s*=", text)]):
            raise unknown(f"name in {flag}", text.partition("=")[0], keys)
        key = max(found, key=len)
        yield key, text.partition(key)[2].partition("=")[2].strip()


def _inches(flag: str, typed: str | None) -> float | None:
    if typed is None:
        return None
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(in|cm|mm|pt|)\s*", typed)
    if not (found and 1 <= (inches := float(found[1]) * _INCHES[found[2]]) <= 40):
        raise InputError(
            f"{flag} is {shown(typed)}; it must be from 1 to 40 inches, as in 3.25 or 8.5cm"
        )
    return inches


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
