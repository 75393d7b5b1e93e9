"""How many runs it takes to reach a `Target`.

A target's intervals are checked at a few numbers of runs, each chosen from the earlier runs alone.
So the final number depends on the seed, and on no worker, clock or restart.
"""

import datetime
import math
from collections.abc import Callable

import numpy as np

from gril_jax._base._errors import InputError
from gril_jax._results._dataset import Notice, columns_of
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._summary import for_stopping
from gril_jax._results._statistics._sums import RunSums
from gril_jax._study._experiment import Target
from gril_jax._study._provenance import outline_of
from gril_jax._study._study import Study

_PILOT = 256  # the runs at the first check
_GRAIN = 64  # later numbers of runs are multiples of this
_MARGIN = 1.1  # times the forecast of runs, so that the next check is most often the last
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8


def stopping_point(
    study: Study, sums_to: Callable[[int], tuple[RunSums, float]], tell: Callable[[str], None]
) -> tuple[int, list[Notice]]:
    """The number of runs to take.

    `sums_to(n)` computes the first n. It gives their sums at the last checkpoint, and seconds.
    """
    target, most = study.experiment.until, study.experiment.runs
    assert target
    runs, spent, before = min(_PILOT, most), 0.0, 0
    while True:
        sums, seconds = sums_to(runs)
        outline = outline_of(study, range(1)).isel(t=[-1])
        ratio, doubtful = _shortfall(Sample(outline, sums), target)
        if ratio <= 1 and not doubtful:
            return runs, []
        state = f"an interval is {ratio:.3g} times too wide"
        if ratio <= 1:
            state = "the intervals are narrow enough, but too few runs carry some variance"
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


@np.errstate(divide="ignore", invalid="ignore")
def _shortfall(sample: Sample, target: Target) -> tuple[float, bool]:
    """How many times too wide the widest interval is, and whether any is in doubt."""
    (mean, stderr, low, high, doubtful), exact = for_stopping(
        sample, target.metric, target.baseline
    )
    if not (present := ~np.isnan(mean)).any():
        raise InputError(f"until: no agent has an interval of {target.metric} to narrow")
    rounding = 1e-11 * float(sample.facts.t[0]) * sample.facts.ordinary
    wanted = target.half_width or (target.relative or 0) * np.abs(mean)
    ratios = np.where(high - low <= rounding, 0, (high - low) / 2 / wanted)
    if target.relative and not columns_of(sample.result)[target.metric].is_share:
        # A value too rare to have been met could be of any size.
        ratios[(4 * stderr <= rounding) & ~exact] = np.inf
    ratios = np.nan_to_num(ratios[present], nan=np.inf, posinf=np.inf)
    return float(ratios.max()), bool(doubtful[present].any())
