"""Discounts whose tails have a closed form: geometric, finite, and a table of values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.discounts._discount import LONGEST_HORIZON, Assumptions, Cycle, Discount, Reals

LONGEST_TABLE = 10**6


@dataclass(frozen=True)
class Geometric(Discount):
    """γ_t = gamma^t, with 0 < gamma < 1."""

    gamma: float
    kind = "geometric"

    def __post_init__(self) -> None:
        self._store(gamma=_checks.number("gamma", self.gamma, 0, 1, ends="()"))

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(positive=True, decreasing=True, sublinear_horizon=True)

    @property
    def cycle(self) -> Cycle:
        return Cycle(start=1, period=1)

    def _decay(self, t: Reals, k: Any) -> Reals:
        return np.broadcast_to(np.power(self.gamma, k), t.shape)

    def _tail(self, t: Reals, stride: int) -> Reals:
        return np.full_like(t, _series(self.gamma, stride))

    def _horizon(self, t: Reals, epsilon: Reals) -> Reals:
        return np.clip(np.ceil(np.log(epsilon) / math.log(self.gamma)), 0, LONGEST_HORIZON)


@dataclass(frozen=True)
class Finite(Discount):
    """γ_t = 1 up to step `lifetime`, then 0."""

    lifetime: int
    kind = "finite"

    def __post_init__(self) -> None:
        self._store(lifetime=_checks.integer("lifetime", self.lifetime, 1, _limits.STEPS))

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(positive=False, decreasing=True, sublinear_horizon=True)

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

    values: Sequence[float]
    tail_gamma: float
    kind = "table"

    def __post_init__(self) -> None:
        self._store(
            values=checked_weights("values", self.values, LONGEST_TABLE),
            tail_gamma=_checks.number("tail_gamma", self.tail_gamma, 0, 1, ends="[)"),
        )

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


def checked_weights(name: str, values: Any, longest: int) -> tuple[float, ...]:
    """A user's list of discount weights."""
    found = _checks.array(name, values, "n", low=0, high=1e100)
    if len(found) > longest or not found.any():
        raise InputError(
            f"{name} has {len(found):,} entries, {np.count_nonzero(found):,} of them above 0; "
            f"it may have {longest:,}, and needs one above 0"
        )
    return tuple(found.tolist())


def _series(gamma: float, stride: int) -> float:
    """1 + gamma^stride + gamma^(2·stride) + ...."""
    if stride == 1 or gamma == 0:
        return 1 / (1 - gamma)
    return -1 / math.expm1(stride * math.log(gamma))
