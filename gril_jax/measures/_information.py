"""F_m, the expected total variation distance: how much an agent still stands to learn on-policy."""

from collections.abc import Sequence

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import softmax

from gril_jax._numerics._records import Array
from gril_jax._support import _checks, _limits
from gril_jax.agents import Agent
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
from gril_jax.measures._histories import Brancher, Histories, Snapshot, mean_and_noise


def posterior_shifts(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    at: ArrayLike,
    lookahead: int,
    discount: Discount | None = None,
    runs: int | Sequence[int] = 256,
    branches: int = 256,
    seed: int = 0,
    truth: int | str = "prior",
) -> xr.Dataset:
    """F_m(h) = Σ_ρ w(ρ | h) D_m(ρ^π, ξ^π | h), where π is the agent and m = t + `lookahead` − 1.

    It equals the mean total variation between the posterior now and after step m, over futures
    that follow the mixture ξ, and is sampled as that. The other arguments are as in `value_gaps`.

    Returns:
        By (truth, run, t): `posterior_shift`, and `noise`, its standard error from branching.
    """
    lookahead = _checks.integer("lookahead", lookahead, 1, _limits.STEPS)
    last = _checks.integers("at", at, "C", "", low=1, high=_limits.STEPS - lookahead + 1).max()
    settings = {"steps": last + lookahead - 1, "discount": discount, "seed": seed, "truth": truth}
    with jax.enable_x64(True):
        histories = Histories(environments, agent, at=at, runs=runs, **settings)
        brancher = Brancher(histories, histories.observer, branches)

        def shifts(now: Snapshot) -> dict[str, Array]:
            before = softmax(now.runs.counts[0].log_weights, axis=-1)
            later = brancher.futures(now, now.t + lookahead)["weights"]
            shift, noise = mean_and_noise(np.abs(later - before[:, None]).sum(axis=-1) / 2)
            return {"posterior_shift": shift, "noise": noise}

        return histories.measure(shifts, brancher.branches)
