"""Discounts whose horizon grows with time. Their tails are summed by Euler–Maclaurin."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import poch

from gril_jax._support import _checks
from gril_jax.discounts._discount import Assumptions, Discount, Reals

_TERMS = 64  # terms that are summed directly where γ_t falls too fast for Euler–Maclaurin
_STEEPEST = 0.002  # if γ falls by more than this share in a stride, `_TERMS` come first


class _Smooth(Discount):
    """γ_t is a smooth function, and its own envelope. Tails are right to float64 rounding."""

    @property
    def horizon_grows(self) -> bool:
        return True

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

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(positive=True, decreasing=True, sublinear_horizon=True)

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

    exponent: float
    kind = "power"

    def __post_init__(self) -> None:
        self._store(exponent=_checks.number("exponent", self.exponent, 1, 100, ends="(]"))

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(positive=True, decreasing=True, sublinear_horizon=False)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return np.asarray(np.exp(-self.exponent * np.log1p(k / t)))

    def _integral_and_derivatives(self, t: Reals) -> tuple[Reals, Reals, Reals, Reals]:
        first, third, fifth = (poch(self.exponent, n) / t**n for n in (1, 3, 5))
        return t / (self.exponent - 1), first, third, fifth
