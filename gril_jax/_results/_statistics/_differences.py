"""Differences run by run: between agents, and between the points of a sweep."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._core import _checks
from gril_jax._core._errors import InputError, shown
from gril_jax._results._dataset import AXES, series_of
from gril_jax._results._points import Values, described, keys_of, points_of, with_keys
from gril_jax._results._statistics._summary import COLUMNS, StudyFacts, joined, moments_of, tidy

Baseline = str | Mapping[str, Any]
_COLUMNS = [COLUMNS[0], "baseline", *COLUMNS[1:]]
_Points = list[tuple[Values, xr.Dataset]]


def compare(result: xr.Dataset, baseline: Baseline | None = None) -> pd.DataFrame:
    """Each agent's metrics less a baseline's, in the form of `summarise`, with a column `baseline`.

    Agents meet the same truths and noise, so these intervals are usually far narrower than the
    agents' own. Each is a 95% interval on its own, with no allowance for how many there are.

    Args:
        result: what `simulate` or `load` returned.
        baseline: an agent's label; by default each agent is compared with every earlier one. For a
            sweep it may be swept values, as in `{"discount.gamma": 0.9}`: each agent is then
            compared with itself at those values, over the runs and checkpoints that both have. A
            sweep of a lone agent is by default compared with its first point.
    """
    points = list(points_of(result))
    agents = np.atleast_1d(result["agent"]).tolist()
    if baseline is None and len(agents) == 1 < len(points):
        baseline = points[0][0]
    if isinstance(baseline, Mapping):
        _check_values(baseline, keys_of(result), points)
        return with_keys(_across_points(points, dict(baseline)))
    if baseline is not None:
        _checks.choice("baseline", baseline, agents)
    return with_keys((values, _between_agents(point, baseline)) for values, point in points)


def _between_agents(result: xr.Dataset, baseline: str | None) -> pd.DataFrame:
    agents, truths = (result[axis].to_numpy().tolist() for axis in ("agent", "truth"))
    pairs = list(itertools.combinations(range(len(agents)), 2))
    if baseline is not None:
        pairs = [
            x for x in itertools.permutations(range(len(agents)), 2) if agents[x[0]] == baseline
        ]
    labels = {
        key: [agents[pair[i]] for pair in pairs] for i, key in enumerate(["baseline", "agent"])
    }
    facts, frames = StudyFacts.of(result), []
    for metric, (values, column) in series_of(result).items():
        if column.compared and pairs:
            found = facts.estimate(moments_of(values, pairs), column, list(labels.values()))
            frames.append(tidy(result, labels, truths, metric, found))
    return joined(frames, _COLUMNS)


def _check_values(baseline: Mapping[str, Any], keys: list[str], points: _Points) -> None:
    if not (keys and baseline):
        raise InputError(
            f"baseline is {shown(baseline)}; it must be an agent's label, or values of a sweep"
        )
    for key, value in baseline.items():
        _checks.choice("swept key", key, keys)
        if value not in (known := list(dict.fromkeys(values[key] for values, _ in points))):
            raise InputError(f"baseline has {key} = {shown(value)}; the sweep has {shown(known)}")


def _across_points(points: _Points, baseline: Values) -> Iterator[tuple[Values, pd.DataFrame]]:
    results = {tuple(values.values()): point for values, point in points}
    for values, point in points:
        base = results.get(tuple((values | baseline).values()), point)
        frames = [] if base is point else list(_differences(point, base, described(baseline)))
        yield values, joined(frames, _COLUMNS)


def _differences(result: xr.Dataset, base: xr.Dataset, name: str) -> Iterator[pd.DataFrame]:
    """`result` minus `base`, run by run. The uncertainty of each optimum widens the interval."""
    both_facts = StudyFacts.of(result), StudyFacts.of(base)
    result, base = xr.align(result, base, join="inner", copy=False)
    if not all(result.sizes[axis] for axis in AXES):
        return
    agents, truths, t = (result[axis].to_numpy() for axis in ("agent", "truth", "t"))
    labels = {"agent": agents.tolist(), "baseline": [name] * len(agents)}
    series, others = series_of(result), series_of(base)
    for metric, (values, column) in series.items():
        if column.compared and metric in others:
            moments = moments_of(values, less=others[metric].values)
            found, again = (x._replace(t=t).estimate(moments, column, [agents]) for x in both_facts)
            above, below = (
                moments_of(x[column.slack].values).mean if column.slack in x else 0
                for x in (series, others)
            )
            found = found._replace(
                low=np.minimum(found.low, again.low) - below,
                high=np.maximum(found.high, again.high) + above,
                doubtful=found.doubtful | again.doubtful,
            )
            yield tidy(result, labels, truths.tolist(), metric, found)
