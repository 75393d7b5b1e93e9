"""What `gril run` and `gril check` do with a study, and print about it. It is slow to import."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._base._columns import Column
from gril_jax._base._errors import inside
from gril_jax._base._limits import format_bytes
from gril_jax._cli._terminal import print_table, printable, say
from gril_jax._experiments._sweep import ExperimentFile
from gril_jax._results import _tables
from gril_jax._results._dataset import Values, columns_in, described, details_of
from gril_jax._results._statistics._summary import compare, only_metric
from gril_jax._results._storage._folder import commit_sweep, identity_of
from gril_jax._results._storage._netcdf import RESULT, open_verified
from gril_jax._results._storage._sweeps import Point, point_of
from gril_jax._study._provenance import guarantees
from gril_jax._study._storing import Stored, StoreOptions, store, store_each
from gril_jax._study._study import Study
from gril_jax.discounts._discount import plan_lookahead
from gril_jax.envs._class import RandomFamily
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._plan import RewardUnits
from gril_jax.planning._planner import Planner

_ASSUMPTIONS = ("(a) positive", "(b) decreasing", "(c) sublinear horizon")
_WORK = 2 * 10**8  # outcomes × steps, for the recoverability gap


def run_sweep(
    source: ExperimentFile,
    studies: Iterable[tuple[Values, Study]],
    out: Path,
    options: StoreOptions,
    quiet: bool,
) -> None:
    waiting = deque[Point]()  # that have been handed over, and are not yet stored

    def titled() -> Iterator[tuple[str, Study, Path]]:
        for values, study in studies:
            with inside(described(values)):
                point = point_of(values, study.digest)
            waiting.append(point)
            if not quiet:
                _announce(described(values), study, options)
            yield described(values), study, out / point.folder

    def results() -> Iterator[tuple[Point, pd.DataFrame]]:
        for stored in store_each(titled(), options):
            point = waiting.popleft()
            if not quiet:
                print(printable(f"\n{described(point.values)}"))
                _print_result(stored, out / point.folder)
            yield point, stored.summary

    identity, table = identity_of(source.digest, options.part), source.with_absolute_paths
    commit_sweep(
        out, identity, table, results(), source.points_now, options.overwrite, options.plots
    )


def run_one(title: str, study: Study, out: Path, options: StoreOptions, quiet: bool) -> None:
    if not quiet:
        _announce(title, study, options)
    with inside(title):
        stored = store(study, out, options)
    if not quiet:
        summary = _print_result(stored, out)
        last = summary[(summary["metric"] == "regret") & (summary["t"] == study.experiment.steps)]
        if (last["stderr"] > last["mean"].abs() / 50).any() and study.could_average:
            print('For the same mean with far less noise, add metrics = ["expected_regret"]')


def _announce(title: str, study: Study, options: StoreOptions) -> None:
    share = f"part {options.part.number} of {options.part.of} of " if options.part else ""
    share += "up to " * bool(study.experiment.until)
    say(f"{title}: {share}{study.experiment.runs:,} runs of {study.experiment.steps:,} steps")


@contextmanager
def without_dask() -> Iterator[None]:
    """Keep xarray from importing Dask, which takes most of a second, to look for its objects."""
    with _hidden("dask.array"):  # xarray looks for it once, at its first array
        xr.Dataset({"x": np.arange(1)})
    with _hidden("distributed"):
        yield


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Within, importing `module` fails, unless it was imported before."""
    sys.modules.setdefault(module, cast(Any, None))
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]


def _print_result(stored: Stored, out: Path) -> pd.DataFrame:
    """Print the study that was asked for, and return its summary."""
    smaller = stored.smaller
    with open_verified(out / RESULT) if smaller is None else smaller as result:
        summary = stored.summary if smaller is None else gril_jax.summarise(smaller)
        explained = _print_means(_tables.last_rows(summary), columns_in(result))
        _print_differences(result, explained)
        print(printable(f"It ran on {details_of(result)['device']}"))
    return summary


def _print_means(last: pd.DataFrame, columns: dict[str, Column]) -> bool:
    """Print the last means. Returns whether it also explained the mark of a doubtful interval."""
    last = _tables.worst_case_if_many(last, _tables.printed(last, columns))
    metrics = _tables.printed(last, columns)
    table = _tables.wide(last, ["agent", "truth"], metrics)
    print(_tables.caption(last, metrics))
    print_table([["agent", "truth", *metrics], *table.rows], left=table.labels)
    if table.has_doubts:
        print(_tables.DOUBT)
    return table.has_doubts


def _print_differences(result: xr.Dataset, explained: bool) -> None:
    """Each agent's last regret less the first agent's, and how each planned."""
    if result.sizes["agent"] > 1 and result.sizes["truth"] == 1:
        first = result["agent"].to_numpy()[0]
        metric = "regret" if "regret" in result else "total_reward"
        rows = compare(only_metric(result, Column(metric)).isel(t=[-1]), first).to_dict("records")
        print(
            printable(f"\n{metric.replace('_', ' ').capitalize()} less that of {first}, run by run")
        )
        print_table([x["agent"], _tables.marked_interval(x)] for x in rows)
        if any(x["doubtful"] for x in rows) and not explained:
            print(_tables.DOUBT)
    for agent, notes in details_of(result)["agents"].items():
        if "planner" in notes:
            print(printable(f"{agent}: {listed(notes)}"))


def facts(study: Study) -> Iterator[tuple[str, str]]:
    """The rows that `gril check` prints."""
    experiment, about = study.experiment, study.agents_problem.model.describe()
    rewards = ", rewards from {:g} to {:g}".format(*x) if (x := about.get("reward_range")) else ""
    form = "bandits" if (about["form"], about.get("states")) == ("mdps", 1) else about["form"]
    yield "class", f"{form}: {experiment.environments.sizes}{rewards}"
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
    if experiment.feedback.is_late:
        yield "feedback", listed(dict(experiment.feedback._asdict()))
    result = format_bytes(min(experiment.runs, study.kept) * study.run_bytes)
    yield "memory", f"about {format_bytes(study.working_bytes)} to work in; the result is {result}"
    for label, use in study.preparations.items():
        yield f"agents.{label}", listed(use.notes) or "ready"
    if experiment.discount:
        verdicts = zip(_ASSUMPTIONS, experiment.discount.assumptions, strict=True)
        yield "discount", "; ".join(f"{name}: {'yes' if met else 'no'}" for name, met in verdicts)
        yield from _recoverability(study)
    verdict_of = guarantees(experiment)
    for verdict in dict.fromkeys(verdict_of.values()):
        labels = ", ".join(label for label, own in verdict_of.items() if own == verdict)
        yield "sublinear regret", f"{labels}: {verdict}"
    for notice in study.notices:
        yield "note", str(notice)


def _recoverability(study: Study) -> Iterator[tuple[str, str]]:
    """The largest gap among the truths, at the powers of ten that are quick to reach."""
    experiment, form = study.experiment, study.problem.model
    if (
        not isinstance(form, Tabular)
        or experiment.discount is None
        or isinstance(experiment.truths, RandomFamily)
    ):
        return
    planned = plan_lookahead(experiment.discount, 10**4)
    reach = min(max(experiment.steps, 100), 10**4, _WORK // form.probs.size - planned // 3)
    steps = [t for t in (10, 100, 1000, 10**4) if t <= reach]
    if len(steps) < 2:
        yield "recoverability gap", "too slow to print; see gril_jax.measures.recoverability_gaps"
        return
    gaps = gril_jax.measures.recoverability_gaps(
        experiment.truths, discount=experiment.discount, at=steps
    )
    worst = gaps["recoverability_gap"][study.problem.truths].max("member").to_numpy()
    worst = np.where(worst > 1e-12 * RewardUnits.of(form).size, worst, 0)
    shown = ", ".join(f"{gap:.3g} at t = {t:,}" for t, gap in zip(steps, worst, strict=True))
    yield "recoverability gap", f"{shown} (the largest among the truths)"


def listed(facts: dict[str, object]) -> str:
    def text(fact: object) -> object:
        if isinstance(fact, Planner):
            return "certified when it runs"
        return f"{fact:.3g}" if isinstance(fact, float) else fact

    return "; ".join(f"{key.replace('_', ' ')}: {text(fact)}" for key, fact in facts.items())
