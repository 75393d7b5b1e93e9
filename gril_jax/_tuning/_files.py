"""What `gril tune-prior` writes."""

import dataclasses
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gril_jax._results._figures._drawing import legend
from gril_jax._results._figures._style import COLOURS, house_style
from gril_jax._results._storage._text import write_csv, write_experiment
from gril_jax._study._experiment import Experiment
from gril_jax._tuning._tune import Tuning

NAMES = ("tuned.toml", "environments.npz", "regret.csv", "learning.csv", "learning.png")


def write_tuning(experiment: Experiment, label: str, tuning: Tuning, folder: Path) -> None:
    """`experiment` is the user's, in which the agent `label` gets the new prior."""
    factories = {key: x for key, x in experiment.factories.items() if key != ("agents", label)}
    agents = experiment.agents | {label: tuning.agent}
    tuned = dataclasses.replace(experiment, agents=agents, factories=factories)
    comment = "" if tuning.improved else "# Tuning found no clear improvement with this prior.\n"
    write_experiment(folder / "tuned.toml", tuned.table, tuned.arrays, tuned.sources, comment)
    write_csv(tuning.regret.reset_index(names="regret"), folder / "regret.csv")
    write_csv(tuning.curve.reset_index(), folder / "learning.csv")
    with house_style():
        _learning_curve(tuning, experiment.steps).savefig(folder / "learning.png", dpi=200)


def _learning_curve(tuning: Tuning, steps: int) -> Figure:
    figure = Figure(layout="constrained")
    ax = figure.subplots()
    lines = {"each iteration's batch": ax.plot(tuning.curve, color=COLOURS[0], linewidth=1)[0]}
    for row, colour in (("before", COLOURS[1]), ("after", COLOURS[2])):
        mean, low, high = tuning.regret.loc[row]
        ax.axhspan(low, high, color=colour, alpha=0.2, linewidth=0)
        lines[f"{row}, on fresh runs"] = ax.axhline(mean, color=colour, linestyle="--", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="iteration", ylabel=f"Regret after {steps:,} steps")
    legend(ax, lines)
    return figure
