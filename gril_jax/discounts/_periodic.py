"""A discount times factors that repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gril_jax._support._errors import InputError, shown
from gril_jax.discounts._discount import ROUNDING, Assumptions, Cycle, Discount, Reals
from gril_jax.discounts._elementary import checked_weights

LONGEST_PERIOD = 1000


@dataclass(frozen=True)
class Periodic(Discount):
    """γ_t is `base`'s γ_t times a factor: `factors[0]` at step 1, and so on cyclically."""

    base: Discount
    factors: Sequence[float]
    kind = "periodic"

    def __post_init__(self) -> None:
        if not isinstance(self.base, Discount) or isinstance(self.base, Periodic):
            raise InputError(f"base is {shown(self.base)}; it must be a discount, not periodic")
        self._store(factors=checked_weights("factors", self.factors, LONGEST_PERIOD))
        if self._tail(np.ones(1), 1)[0] == 0:
            raise InputError("factors are 0 wherever base is not; some γ_t must be above 0")

    @property
    def horizon_grows(self) -> bool:
        return self.base.horizon_grows

    @property
    def assumptions(self) -> Assumptions:
        base, cycle = self.base.assumptions, self.cycle
        if cycle is None:  # the base's γ_{t+1} / γ_t tends to 1, so any rise in the factors wins
            decreasing = len(set(self.factors)) == 1
        else:  # check every step up to the end of the first full cycle
            span = min(cycle.start, 10**6) + cycle.period
            t = np.arange(1.0, span + 1)
            later = self._decay(t, 1) * self._head(t + 1)
            decreasing = bool(np.all(later <= self._head(t) * ROUNDING))
        return Assumptions(
            positive=base.positive and min(self.factors) > 0,
            decreasing=decreasing,
            sublinear_horizon=base.sublinear_horizon,
        )

    @property
    def cycle(self) -> Cycle | None:
        cycle = self.base.cycle
        return cycle and Cycle(cycle.start, len(self.factors))

    def _factor(self, t: Reals) -> Reals:
        return np.asarray(self.factors)[((t - 1) % len(self.factors)).astype(np.int64)]

    def _head(self, t: Reals) -> Reals:
        return self._factor(t) * self.base._head(t)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return self.base._decay(t, k)

    def _tail(self, t: Reals, stride: int) -> Reals:
        """Sum the base discount separately over each residue class of steps that share a factor."""
        period = math.lcm(len(self.factors), stride)
        tail = np.zeros_like(t)
        for k in range(0, period, stride):
            tail += self._factor(t + k) * self._decay(t, k) * self.base._tail(t + k, period)
        return tail
