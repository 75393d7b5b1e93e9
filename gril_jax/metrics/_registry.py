"""The built-in metrics, and what users may give as `metrics`. A new one goes in `BUILT_IN`."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from gril_jax._base import _checks
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, inside, shown
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._problem import Problem
from gril_jax.metrics import _behaviour
from gril_jax.metrics._best_arm import Recommendation
from gril_jax.metrics._protocol import BuiltIn, Metric
from gril_jax.metrics._regret import ExpectedRegret, RecentRegret, Regret, ValueGap

REFUTED = _behaviour.Refuted()  # added to any study whose runs may refute the whole class
BUILT_IN: tuple[BuiltIn, ...] = (
    Regret(),
    ExpectedRegret(),
    RecentRegret(),
    Recommendation(),
    _behaviour.PosteriorMetrics(),
    ValueGap(),
    _behaviour.StatesVisited(),
    _behaviour.OptimalActions(),
    _behaviour.Pulls(),
    _behaviour.Draws(),
    _behaviour.LearningTime(),
    _behaviour.DrawGap(),
    _behaviour.ParticleHealth(),
    _behaviour.RepresentationPosterior(),
    _behaviour.StoredContexts(),
    REFUTED,
)
STANDARD = tuple(metric for metric in BUILT_IN if metric.standard)
COLUMNS = {column.name: column for metric in BUILT_IN for column in metric.COLUMNS}
_RESERVED = {*COLUMNS, "regret_per_step", "agent", "truth", "run", "t", "member", "resampled"}


def chosen(metrics: Any) -> tuple[Metric, ...]:
    """The metrics that were asked for and are not standard: built-in first, then the user's."""
    if not isinstance(metrics, list | tuple):
        raise InputError(f"metrics is {shown(metrics)}; it must be a list of names and metrics")
    names, own = [x for x in metrics if isinstance(x, str)], []
    for name in names:
        _checks.choice("name in metrics", name, COLUMNS)
    for given in (x for x in metrics if not isinstance(x, str)):
        metric = given() if isinstance(given, type) and issubclass(given, Metric) else given
        if not isinstance(metric, Metric):
            raise InputError(f"metrics has {shown(metric)}; each must be a name or a Metric")
        _checks.label("a metric's name", getattr(metric, "name", None))
        own.append(metric)
    asked = (x for x in BUILT_IN if any(column.name in names for column in x.COLUMNS))
    return (*(x for x in asked if not x.standard), *own)


def standard_among(metrics: Sequence[Any]) -> tuple[str, ...]:
    """Those of the names that belong to standard metrics, which `chosen` leaves out."""
    return tuple(x.name for metric in STANDARD for x in metric.COLUMNS if x.name in metrics)


def columns_for(
    metrics: Sequence[Metric], problem: Problem, actors: Collection[Actor]
) -> list[Sequence[Column]]:
    """Each metric's columns. A user's names are checked, since they name variables and files."""
    found, taken = [], {*_RESERVED, "action"}
    for metric in metrics:
        with inside(f"metrics: {metric.name}"):
            found.append(metric.columns(problem, actors))
            for column in () if metric in BUILT_IN else found[-1]:
                _check_name(column.name, taken)
                taken.add(column.name.casefold())
    _check_dimensions([column for columns in found for column in columns], taken)
    return found


def _check_name(name: Any, taken: Collection[str]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w(?:[\w -]{0,58}\w)?", name):
        raise InputError(
            f"the name {shown(name)} must be up to 60 letters, digits and underscores, with spaces "
            "or hyphens only between them; a title may be any text"
        )
    if name.casefold() in taken or name.startswith("environments_"):
        raise InputError(f"the name {name!r} is taken; choose another")


def _check_dimensions(columns: list[Column], taken: set[str]) -> None:
    labels: dict[str, list[str | int]] = {}
    for column in (column for column in columns if column.dim):
        with inside(f"metrics: {column.name}"):
            _check_name(column.dim, taken - {"action"})
            own = labels.setdefault(str(column.dim), list(column.labels))
            if own != list(column.labels) or not 0 < len(own) == len(set(map(str, own))):
                raise InputError(f"{column.dim} needs one list of labels, which all differ")
