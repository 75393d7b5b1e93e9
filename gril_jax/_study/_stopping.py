"""How many runs a study takes to reach its `Target`.

The intervals are checked at a few numbers of runs, each chosen from the earlier runs alone. So the
final number depends on the seed, and on no worker, clock or restart.
"""

import datetime
import math
from collections.abc import Callable, Iterable

import numpy as np
import xarray as xr

from gril_jax._core._errors import InputError
from gril_jax._results._dataset import Notice, Shard, assemble, columns_of
from gril_jax._results._statistics._summary import StudyFacts, for_stopping
from gril_jax._study._experiment import Target
from gril_jax._study._provenance import outline_of
from gril_jax._study._study import Study

_PILOT, _GRAIN = 256, 64  # the runs at the first check; later numbers are multiples of the second
_MARGIN = 1.1  # times the forecast of runs, so that the next check is most often the last
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8


def stopping_point(
    study: Study, shards_to: Callable[[int], Iterable[Shard]], tell: Callable[[str], None]
) -> tuple[int, list[Notice]]:
    """The number of runs to keep. `shards_to(n)` computes the first n, and gives their shards."""
    target, most = study.experiment.until, study.experiment.runs
    assert target
    runs, spent, before = min(_PILOT, most), 0.0, 0
    while True:
        result, seconds = _final_values(study, target, shards_to(runs), runs)
        ratio, doubtful = _shortfall(result, target)
        if ratio <= 1 and not doubtful:
            return runs, []
        state = f"an interval is {ratio:.3g} times too wide"
        if ratio <= 1:
            state = "an interval is not yet sure"
        elif ratio == math.inf:
            state = "a mean is 0 or its runs all agree, which shows no relative precision"
        needed = runs * max(_MARGIN * ratio**2, 2 if doubtful else _LEAST_GROWTH)
        if runs == most:
            more = f"; it would take about {needed:,.0f}" * (1 < ratio < math.inf)
            text = f"until was not met in all {most:,} runs: {state}{more}"
            return runs, [Notice("until_not_met", text)]
        pace, spent = (seconds - spent) / (runs - before), seconds
        left = datetime.timedelta(seconds=round(min(pace * (min(needed, most) - runs), 1e9)))
        wait = f", and {left} more at the pace so far" if pace > 0 else ""
        tell(f"After {runs:,} runs {state}. The forecast is {min(needed, most):,.0f} runs{wait}")
        before = runs
        runs = min(math.ceil(min(needed, _MOST_GROWTH * runs) / _GRAIN) * _GRAIN, most)


def _final_values(
    study: Study, target: Target, shards: Iterable[Shard], runs: int
) -> tuple[xr.Dataset, float]:
    """The target's metric at the last checkpoint, and the seconds that those runs took."""
    ends, seconds = [], 0.0
    for shard in shards:
        last = shard.metrics[target.metric][..., -1:].copy()
        ends.append(Shard(shard.runs, shard.member, {target.metric: last}))
        seconds += shard.seconds[1]
    outline = outline_of(study, range(ends[-1].runs.stop)).isel(t=[-1])
    return assemble(outline, ends).isel(run=slice(runs)), seconds


@np.errstate(divide="ignore", invalid="ignore")
def _shortfall(result: xr.Dataset, target: Target) -> tuple[float, bool]:
    """How many times too wide the widest interval is, and whether any is in doubt."""
    (mean, stderr, low, high, doubtful), exact = for_stopping(
        result, target.metric, target.baseline
    )
    if not (present := ~np.isnan(mean)).any():
        raise InputError(f"until: no agent has an interval of {target.metric} to narrow")
    rounding = 1e-11 * float(result["t"][0]) * StudyFacts.of(result).ordinary
    wanted = target.half_width or (target.relative or 0) * np.abs(mean)
    ratios = np.where(high - low <= rounding, 0, (high - low) / 2 / wanted)
    if target.relative and not columns_of(result)[target.metric].is_share:
        # A value too rare to have been met could be of any size.
        ratios[(4 * stderr <= rounding) & ~exact] = np.inf
    ratios = np.nan_to_num(ratios[present], nan=np.inf, posinf=np.inf)
    return float(ratios.max()), bool(doubtful[present].any())
