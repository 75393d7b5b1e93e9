"""Quantiles over the runs, and the means beyond them."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gril_jax._results._dataset import series_of
from gril_jax._results._points import at_each_point
from gril_jax._results._statistics._intervals import PowerSums
from gril_jax._support import _checks
from gril_jax._support._errors import InputError

_COLUMNS = ["agent", "truth", "t", "statistic", "level", "value", "low", "high", "doubtful"]


def tails(
    result: xr.Dataset, metric: str = "realised_regret", *, levels: Sequence[float] = (0.9,)
) -> pd.DataFrame:
    """Rows of agent, truth, t, statistic, level, value, low, high and doubtful.

    `statistic` is "quantile", or "cvar": the mean of the largest 1 − `level` of the runs. `low` and
    `high` are a 95% interval. A quantile's holds for any law, and is infinite at an end that the
    runs are too few to bound.
    """
    return at_each_point(result, lambda point: _tails(point, metric, levels))


def _tails(result: xr.Dataset, metric: str, levels: Sequence[float]) -> pd.DataFrame:
    series = series_of(result)
    values = series[_checks.choice("metric", metric, series)].values
    if metric == "expected_regret":
        raise InputError("one run's expected_regret means nothing; use realised_regret")
    shares = np.atleast_1d(_checks.array("levels", levels, "K", ""))
    _checks.require("levels", shares, (shares > 0) & (shares < 1), "it must be between 0 and 1")
    rows = []
    for agent, truth, t in itertools.product(
        *(result[x].to_numpy() for x in ("agent", "truth", "t"))
    ):
        runs = np.sort(values.sel(agent=agent, truth=truth, t=t).to_numpy())
        for level in () if np.isnan(runs).all() else shares.tolist():
            quantile = _quantile(runs, level)
            rows += [(agent, truth, t, "quantile", level, *quantile)]
            rows += [(agent, truth, t, "cvar", level, *_cvar(runs, level, quantile[0]))]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _quantile(runs: NDArray[np.float64], level: float) -> tuple[float, float, float, bool]:
    """A quantile and its interval. The number of sorted `runs` below the true one is binomial."""
    from scipy.stats import binom  # slow to import

    first, last = binom.ppf([0.025, 0.975], len(runs), level).astype(int)
    low, high = np.r_[-np.inf, runs, np.inf][[first, last + 1]]
    value = np.quantile(runs, level, method="inverted_cdf")
    return float(value), low, high, bool(first == 0 or last == len(runs))


@np.errstate(invalid="ignore")
def _cvar(
    runs: NDArray[np.float64], level: float, quantile: float
) -> tuple[float, float, float, bool]:
    """The mean of q + max(x − q, 0) / (1 − `level`). An error in q hardly moves it."""
    terms, sums = quantile + np.maximum(runs - quantile, 0) / (1 - level), PowerSums(1)
    sums.add(..., terms[:, None], is_first=True)
    mean, _, low, high, doubtful = (x.item() for x in sums.moments(len(runs)).estimate())
    return mean, low, high, bool(doubtful or len(runs) * (1 - level) < 10)
