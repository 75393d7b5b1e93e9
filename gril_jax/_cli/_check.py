"""`gril check`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gril_jax._cli import _options
from gril_jax._cli._terminal import listed, print_table, printable
from gril_jax._support._errors import inside

if TYPE_CHECKING:
    from gril_jax._study._study import Study

_ASSUMPTIONS = ("(a) positive", "(b) decreasing", "(c) sublinear horizon")
_WORK = 2 * 10**8  # outcomes × steps, for the recoverability gap


def check(
    file: _options.File = None, example: _options.Example = None, changes: _options.Changes = None
) -> None:
    """Validate an experiment, and print its sizes, epochs, memory and assumptions."""
    from gril_jax._results._points import described

    source, rows = _options.read(file, example, changes), []
    for point, study in source.studies():
        with inside(source.title):
            rows += [("", ""), ("point", described(point))] * bool(point) + list(_facts(study))
    print(printable(f"{source.title} is valid"))
    print_table(rows, left=2)


def _facts(study: "Study") -> Iterator[tuple[str, str]]:
    from gril_jax._study._guarantee import guarantees
    from gril_jax._support._limits import format_bytes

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
    from gril_jax.envs._forms._tabular import Tabular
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
