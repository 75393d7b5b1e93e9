"""`gril tune-prior`."""

import dataclasses
from typing import Annotated

import typer

from gril_jax._cli import _options
from gril_jax._cli._terminal import print_table, printable
from gril_jax._support._errors import InputError, inside
from gril_jax._support._progress import progress_bar


def tune_prior(
    file: _options.File = None,
    example: _options.Example = None,
    objective: Annotated[
        str, typer.Option(metavar="bayes|worst", help="Drawn truths, or the worst member.")
    ] = "bayes",
    agent: Annotated[
        str | None, typer.Option(metavar="LABEL", help="By default the first thompson.")
    ] = None,
    iterations: Annotated[int, typer.Option(metavar="N", help="Of the descent.")] = 200,
    batch: Annotated[int, typer.Option(metavar="N", help="The runs of one iteration.")] = 2048,
    out: _options.Out = None,
    overwrite: _options.Overwrite = False,
    changes: _options.Changes = None,
    quiet: _options.Quiet = False,
    device: _options.Device = None,
) -> None:
    """Lower Thompson sampling's regret by changing its prior, and write DIR/tuned.toml."""
    _options.use_device(device)
    from gril_jax._results._statistics._rounding import interval
    from gril_jax._results._storage._folder import claim
    from gril_jax._support import _checks
    from gril_jax._tuning._files import NAMES, write_tuning
    from gril_jax._tuning._tune import OBJECTIVES, tune
    from gril_jax.agents import Thompson

    truth = OBJECTIVES[_checks.choice("objective", objective, OBJECTIVES)]
    source = _options.read(file, example, [*(changes or ()), f"truth={truth}"])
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
