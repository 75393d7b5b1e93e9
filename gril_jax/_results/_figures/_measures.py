"""The picture of what a function of `measures` returned."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from gril_jax._base import _checks
from gril_jax._results._figures._style import escaped, nth_pen, shortened
from gril_jax._results._statistics._summary import estimate

_MOST_NAMED = 8  # curves


def is_measure(result: Any) -> bool:
    """Whether it is a Dataset against the step that has none of a study's records."""
    return (
        isinstance(result, xr.Dataset)
        and "t" in result.dims
        and not result.attrs
        and "agent" not in result.coords
    )


def draw_measure(ax: Axes, measured: xr.Dataset, name: Any) -> None:
    """The variable `name`, or the first: a curve for each truth or member, with any runs' band."""
    names = [str(x) for x, values in measured.data_vars.items() if "t" in values.dims]
    values = measured[names[0] if name is None else _checks.choice("metric", name, names)]
    axis = next((x for x in ("truth", "member") if x in values.dims), None)
    curves = list(values.transpose(axis, ...)) if axis else [values]
    for k, curve in enumerate(curves):
        pen = nth_pen(k) if len(curves) <= _MOST_NAMED else nth_pen(0) | {"alpha": 0.3}
        label = escaped(f"{axis} {shortened(str(curve[axis].item()))}") if axis else None
        mean = curve.to_numpy()
        if "run" in curve.dims:
            mean, _, low, high, _ = map(np.ravel, estimate(curve))
            ax.fill_between(values["t"], low, high, color=pen["color"], alpha=0.2, linewidth=0)
        ax.plot(values["t"], mean, marker="o", label=label, **pen)
    steps = values["t"].to_numpy()
    ax.set(xlabel="step $t$", ylabel=escaped(str(values.name).replace("_", " ").capitalize()))
    ax.set_xscale("log" if steps.max() > 30 * steps.min() else "linear")
    if 1 < len(curves) <= _MOST_NAMED:
        ax.legend()
