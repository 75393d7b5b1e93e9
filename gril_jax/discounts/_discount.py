"""What every discount offers: λ_t, ratios of Γ_t, and the effective horizon."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._core import _checks
from gril_jax._core._settings import Settings

Reals: TypeAlias = NDArray[np.float64]

LONGEST_HORIZON = 2**52  # horizons are capped here, where float64 still holds every integer
ROUNDING = 1 + 1e-13  # a factor on ε, so that rounding does not add 1 to an exact horizon
GAP_MASS = 1e-5  # the discount mass that the value gap may leave out
PLAN_MASS = 1e-12  # the discount mass that a plan may leave out


class Assumptions(NamedTuple):
    """Which of the regret theorem's assumptions a discount meets."""

    positive: bool  # (a) γ_t > 0
    decreasing: bool  # (b) γ_t never rises
    sublinear_horizon: bool  # (c) H_t(ε) ∈ o(t)


class Cycle(NamedTuple):
    """From step `start` on, something that depends on the step repeats with this `period`."""

    start: int
    period: int


class Discount(Settings, ABC):
    """A sequence γ_1, γ_2, ... with finite tails Γ_t = γ_t + γ_{t+1} + ....

    Γ_t underflows, so a subclass works relative to a positive *envelope* e_t of its choice, and
    only ratios are ever formed. The public methods take steps as numbers or arrays.
    """

    def weight(self, t: ArrayLike) -> Any:
        """λ_t = γ_t / Γ_t, or 0 where Γ_t = 0."""
        steps = _steps("t", t, 1)
        return _ratio(self._head(steps), self._tail(steps, 1)).reshape(np.shape(t))[()]

    def remaining(self, t: ArrayLike, k: ArrayLike) -> Any:
        """Γ_{t+k} / Γ_t, or 0 where Γ_t = 0."""
        t, k = np.broadcast_arrays(t, k)
        steps = _steps("t", t, 1)
        return self._remaining(steps, _steps("k", k, 0), self._tail(steps, 1)).reshape(t.shape)[()]

    def horizon(self, t: ArrayLike, epsilon: ArrayLike) -> Any:
        """H_t(ε) = min{k ≥ 0 : Γ_{t+k} / Γ_t ≤ ε}, or 2⁵² if that is less."""
        t, epsilon = np.broadcast_arrays(t, epsilon)
        tolerance = _checks.array("epsilon", np.ravel(epsilon), "N")
        _checks.require("epsilon", tolerance, tolerance > 0, "it must be above 0")
        found = self._horizon(_steps("t", t, 1), tolerance * ROUNDING)
        return found.astype(np.int64).reshape(t.shape)[()]

    @property
    @abstractmethod
    def assumptions(self) -> Assumptions:
        """Whether γ_t is `positive` and `decreasing`, and has a `sublinear_horizon`."""

    @property
    def cycle(self) -> Cycle | None:
        """How λ_t repeats, if it ever does."""
        return None

    @property
    def horizon_grows(self) -> bool:
        """Whether H_t(ε) is known to tend to infinity."""
        return False

    def _head(self, t: Reals) -> Reals:
        """γ_t / e_t."""
        return np.ones_like(t)

    @abstractmethod
    def _decay(self, t: Reals, k: Any) -> Reals:
        """e_{t+k} / e_t."""

    @abstractmethod
    def _tail(self, t: Reals, stride: int) -> Reals:
        """(γ_t + γ_{t+stride} + γ_{t+2·stride} + ...) / e_t."""

    def _remaining(self, t: Reals, k: Reals, tail: Reals) -> Reals:
        return _ratio(self._decay(t, k) * self._tail(t + k, 1), tail)

    def _horizon(self, t: Reals, epsilon: Reals) -> Reals:
        """H_t(ε), by growing an upper bound 16-fold until it holds, and then bisecting."""
        tail = self._tail(t, 1)
        short, enough = np.full_like(t, -1), np.zeros_like(t)
        while (
            grow := (self._remaining(t, enough, tail) > epsilon) & (enough < LONGEST_HORIZON)
        ).any():
            short = np.where(grow, enough, short)
            enough = np.where(grow, np.minimum(16 * enough + 16, LONGEST_HORIZON), enough)
        while (enough - short > 1).any():
            middle = np.ceil(short + (enough - short) / 2)
            holds = self._remaining(t, middle, tail) <= epsilon
            short, enough = np.where(holds, short, middle), np.where(holds, middle, enough)
        return enough


def lookahead(discount: Discount | None, steps: int, mass: float) -> int:
    """How far past step `steps` to look so that at most a share `mass` of Γ_steps is left out.

    It is capped at max(`steps`, 10⁴), or at 2 × 10⁶ if the horizon is sublinear. The mass that the
    cap leaves out enters the error bounds that a result records.
    """
    if discount is None:
        return 0
    needed, cap = int(discount.horizon(steps, mass)), max(steps, 10**4)
    within_reach = needed <= 2 * 10**6 and discount.assumptions.sublinear_horizon
    return needed if needed <= cap or within_reach else cap


def plan_lookahead(discount: Discount | None, steps: int) -> int:
    """How far plans look. It covers the value gap's lookahead, so that metric changes no plan."""
    return max(lookahead(discount, steps, mass) for mass in (PLAN_MASS, GAP_MASS))


def _steps(name: str, t: ArrayLike, least: int) -> Reals:
    steps = _checks.array(name, np.ravel(t), "N", low=least)
    _checks.require(name, steps, steps == np.floor(steps), "it must be a whole number")
    return steps


def _ratio(part: Reals, whole: Reals) -> Reals:
    return np.asarray(np.divide(part, whole, out=np.zeros_like(whole), where=whole > 0))
