"""How fast a regret curve grows."""

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._core import _checks
from gril_jax._core._errors import InputError
from gril_jax._results._dataset import series_of
from gril_jax._results._points import at_each_point
from gril_jax._results._statistics._rounding import marked_interval
from gril_jax._results._statistics._summary import estimate


def growth_exponent(
    result: xr.Dataset, *, since: float | None = None, metric: str = "regret"
) -> pd.DataFrame:
    """The least-squares slope of log mean `metric` against log t: 1 for linear growth.

    It describes the checkpoints from `since` on, by default those of the last tenfold of steps, and
    no limit. The 95% interval is by the delta method over runs, so it allows for checkpoints of one
    run being correlated. Where a mean is not above 0 there is no slope, and the row holds NaN.

    Returns:
        The columns agent, truth, mean, stderr, low, high, runs and doubtful.
    """
    return at_each_point(result, lambda point: _exponents(point, since, metric))


def _exponents(result: xr.Dataset, since: float | None, metric: str) -> pd.DataFrame:
    series = series_of(result)
    values = series[_checks.choice("metric", metric, series)].values
    since = float(result["t"].max()) / 10 if since is None else _checks.number("since", since, 0)
    values = values.sel(t=result["t"] >= since)
    if values.sizes["t"] < 2:
        raise InputError(f"a slope needs two checkpoints from step {since:g} on; there are fewer")
    logs = np.log(values["t"].astype(float))
    weights = (logs - logs.mean()) / ((logs - logs.mean()) ** 2).sum()
    frames = []
    for agent in result["agent"].to_numpy().tolist():
        curves = values.sel(agent=agent)
        means = xr.DataArray(estimate(curves).mean, [values["truth"], values["t"]])
        means = means.where(means > 0)
        slope = (weights * np.log(means)).sum("t", skipna=False)
        # To first order, each run moves the slope by its relative distance from the mean curve.
        moves = (weights.sel(t=t) * (curves.sel(t=t) / means.sel(t=t) - 1) for t in values["t"])
        each = sum((move.drop_vars("t") for move in moves), slope)
        found = estimate(each.expand_dims("t"))
        columns = {name: column[:, 0] for name, column in found._asdict().items()}
        frames.append(pd.DataFrame({"agent": agent, "truth": result["truth"], **columns}))
    table = pd.concat(frames, ignore_index=True)
    table.insert(len(table.columns) - 1, "runs", result.sizes["run"])
    return table


def regret_exponents(result: xr.Dataset) -> list[list[str]]:
    """Rows of an agent, a truth and the exponent as text, where the regret is clearly above 0."""
    late = result.sel(t=result["t"] >= result["t"].max() / 10)
    if "regret" not in result or late.sizes["t"] < 2:
        return []
    metric = "expected_regret" if "expected_regret" in result else "regret"
    rounding = 1e-9 * np.abs(late["total_reward"].isel(run=0, t=-1).to_numpy())
    first = np.stack(
        [estimate(x).low[:, 0] for x in late[metric].isel(t=[0]).transpose("agent", ...)]
    )
    rows = growth_exponent(late, metric=metric)[(first > rounding).ravel()].dropna(subset="mean")
    return [[x["agent"], x["truth"], marked_interval(x)] for x in rows.to_dict("records")]
