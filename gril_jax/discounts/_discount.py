"""Discounts, and their effective horizons."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import poch

from gril_jax._base import _checks, _limits
from gril_jax._base._checks import Settings, checked
from gril_jax._base._errors import InputError, shown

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


LONGEST_TABLE = 10**6


def _checked_weights(name: str, values: Any, longest: int) -> tuple[float, ...]:
    """A user's list of discount weights."""
    found = _checks.array(name, values, "n", low=0, high=1e100)
    if len(found) > longest or not found.any():
        raise InputError(
            f"{name} has {len(found):,} entries, {np.count_nonzero(found):,} of them above 0; "
            f"it may have {longest:,}, and needs one above 0"
        )
    return tuple(found.tolist())


@dataclass(frozen=True)
class Geometric(Discount):
    """γ_t = gamma^t, with 0 < gamma < 1."""

    gamma: float = checked(MISSING, _checks.number, 0, 1, ends="()")
    kind = "geometric"
    assumptions = Assumptions(positive=True, decreasing=True, sublinear_horizon=True)
    cycle = Cycle(start=1, period=1)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return np.broadcast_to(np.power(self.gamma, k), t.shape)

    def _tail(self, t: Reals, stride: int) -> Reals:
        return np.full_like(t, _series(self.gamma, stride))

    def _horizon(self, t: Reals, epsilon: Reals) -> Reals:
        return np.clip(np.ceil(np.log(epsilon) / math.log(self.gamma)), 0, LONGEST_HORIZON)


@dataclass(frozen=True)
class Finite(Discount):
    """γ_t = 1 up to step `lifetime`, then 0."""

    lifetime: int = checked(MISSING, _checks.integer, 1, _limits.STEPS)
    kind = "finite"
    assumptions = Assumptions(positive=False, decreasing=True, sublinear_horizon=True)

    @property
    def cycle(self) -> Cycle:
        return Cycle(start=self.lifetime + 1, period=1)

    def _head(self, t: Reals) -> Reals:
        return (t <= self.lifetime).astype(np.float64)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return np.ones_like(t)

    def _tail(self, t: Reals, stride: int) -> Reals:
        return np.maximum(np.floor((self.lifetime - t) / stride) + 1, 0)


@dataclass(frozen=True)
class Table(Discount):
    """γ_1, ..., γ_n are `values`; each later γ_t is `tail_gamma` times the one before."""

    values: Sequence[float] = checked(MISSING, _checked_weights, LONGEST_TABLE)
    tail_gamma: float = checked(MISSING, _checks.number, 0, 1, ends="[)")
    kind = "table"

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(
            positive=min(self.values) > 0 and self.tail_gamma > 0,
            decreasing=bool(np.all(np.diff(self.values) <= 0)),
            sublinear_horizon=True,
        )

    @property
    def cycle(self) -> Cycle:
        return Cycle(start=len(self.values) + 1, period=1)

    # The envelope e_t is 1 within the table, and falls by `tail_gamma` at each later step.

    def _head(self, t: Reals) -> Reals:
        last = len(self.values)
        head = self._array[np.minimum(t, last).astype(np.int64) - 1]
        return np.where((t > last) & (self.tail_gamma == 0), 0.0, head)

    def _decay(self, t: Reals, k: Any) -> Reals:
        beyond = np.clip(t + k - len(self.values), 0, k)
        return np.asarray(np.power(self.tail_gamma or 1.0, beyond))

    def _tail(self, t: Reals, stride: int) -> Reals:
        last = len(self.values)
        if stride not in self._sums:
            past = np.arange(1, stride + -last % stride + 1)
            terms = np.concatenate([self._array, self.values[-1] * self.tail_gamma**past])
            terms[-stride:] *= _series(self.tail_gamma, stride)
            self._sums[stride] = terms.reshape(-1, stride)[::-1].cumsum(axis=0)[::-1].ravel()
        within = self._sums[stride][np.minimum(t, last).astype(np.int64) - 1]
        return np.where(t <= last, within, self._head(t) * _series(self.tail_gamma, stride))

    @cached_property
    def _array(self) -> Reals:
        return np.array(self.values)

    @cached_property
    def _sums(self) -> dict[int, Reals]:
        """A cache of the tail sums at the table's steps, by stride."""
        return {}


def _series(gamma: float, stride: int) -> float:
    """1 + gamma^stride + gamma^(2·stride) + ...."""
    if stride == 1 or gamma == 0:
        return 1 / (1 - gamma)
    return -1 / math.expm1(stride * math.log(gamma))


_TERMS = 64  # terms that are summed directly where γ_t falls too fast for Euler–Maclaurin
_STEEPEST = 0.002  # if γ falls by more than this share in a stride, `_TERMS` come first


class _Smooth(Discount):
    """γ_t is a smooth function, and its own envelope. Tails are right to float64 rounding."""

    horizon_grows = True

    @abstractmethod
    def _integral_and_derivatives(self, t: Reals) -> tuple[Reals, Reals, Reals, Reals]:
        """∫_t^∞ γ, −γ′(t), −γ‴(t) and −γ⁽⁵⁾(t), each divided by γ_t."""

    def _tail(self, t: Reals, stride: int) -> Reals:
        tail = self._series(t, stride)
        steep = 1 - self._decay(t, stride) > _STEEPEST
        if steep.any():
            early = t[steep]
            terms = self._decay(early[:, None], stride * np.arange(_TERMS + 1))
            rest = self._series(early + stride * _TERMS, stride)
            tail[steep] = terms[:, :-1].sum(axis=1) + terms[:, -1] * rest
        return tail

    def _series(self, t: Reals, stride: int) -> Reals:
        integral, first, third, fifth = self._integral_and_derivatives(t)
        corrections = stride * first / 12 - stride**3 * third / 720 + stride**5 * fifth / 30240
        return integral / stride + 0.5 + corrections


@dataclass(frozen=True)
class ExpSqrt(_Smooth):
    """γ_t = exp(−√t) / √t. The horizon grows like √t."""

    kind = "exp_sqrt"
    assumptions = Assumptions(positive=True, decreasing=True, sublinear_horizon=True)

    def _decay(self, t: Reals, k: Any) -> Reals:
        now, later = np.sqrt(t), np.sqrt(t + k)
        return np.asarray(np.exp(-k / (now + later)) * now / later)

    def _integral_and_derivatives(self, t: Reals) -> tuple[Reals, Reals, Reals, Reals]:
        # The n-th derivative is γ_t (−1 / 2√t)^n times the n-th Bessel polynomial of 1 / √t.
        x = 1 / np.sqrt(t)
        third = np.polyval([15, 15, 6, 1], x)
        fifth = np.polyval([945, 945, 420, 105, 15, 1], x)
        return 2 / x, x / 2 * (1 + x), (x / 2) ** 3 * third, (x / 2) ** 5 * fifth


@dataclass(frozen=True)
class Power(_Smooth):
    """γ_t = t^(−exponent), with 1 < exponent ≤ 100. The horizon grows like t."""

    exponent: float = checked(MISSING, _checks.number, 1, 100, ends="(]")
    kind = "power"
    assumptions = Assumptions(positive=True, decreasing=True, sublinear_horizon=False)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return np.asarray(np.exp(-self.exponent * np.log1p(k / t)))

    def _integral_and_derivatives(self, t: Reals) -> tuple[Reals, Reals, Reals, Reals]:
        first, third, fifth = (poch(self.exponent, n) / t**n for n in (1, 3, 5))
        return t / (self.exponent - 1), first, third, fifth


LONGEST_PERIOD = 1000


@dataclass(frozen=True)
class Periodic(Discount):
    """γ_t is `base`'s γ_t times a factor: `factors[0]` at step 1, and so on cyclically."""

    base: Discount
    factors: Sequence[float] = checked(MISSING, _checked_weights, LONGEST_PERIOD)
    kind = "periodic"

    def __post_init__(self) -> None:
        if not isinstance(self.base, Discount) or isinstance(self.base, Periodic):
            raise InputError(f"base is {shown(self.base)}; it must be a discount, not periodic")
        super().__post_init__()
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
