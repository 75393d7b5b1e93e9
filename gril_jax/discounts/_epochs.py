"""The tolerance ε_t, and the epochs that Algorithm 1 derives from it and from a discount."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int
from numpy.typing import NDArray

from gril_jax._base import _checks
from gril_jax._base._arrays import NEVER, Array
from gril_jax._base._checks import Settings, checked
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._base._timelines import Formula
from gril_jax.discounts._discount import Discount, Reals

StepNumbers: TypeAlias = NDArray[np.int64]
Tolerance: TypeAlias = Callable[[int], float]


@dataclass(frozen=True)
class Epsilon(Settings):
    """ε_t = scale / t^exponent. While that is 1 or more, the horizon is 0."""

    scale: float = checked(0.5, _checks.number, 1e-100, 1e100)
    exponent: float = checked(0.5, _checks.number, 0, 20)

    def __call__(self, t: Any) -> Any:
        return self.scale / np.power(t, self.exponent)


def as_tolerance(name: str, epsilon: Any) -> Tolerance:
    """An agent's `epsilon` setting: None for the default, a table, or a function of t."""
    if epsilon is None:
        return Epsilon()
    if isinstance(epsilon, Mapping):
        with inside(name):
            for key in epsilon:
                _checks.choice("key", key, ["scale", "exponent"])
            return Epsilon(**epsilon)
    if not callable(epsilon):
        raise InputError(
            f"{name} is {shown(epsilon)}; it must be a table such as "
            "{ scale = 0.5, exponent = 0.5 }, or in Python a function of t"
        )
    return epsilon


def tolerances(epsilon: Tolerance, t: StepNumbers) -> Reals:
    """ε_t at these steps. A user's function is called with one Python integer at a time."""
    if isinstance(epsilon, Epsilon):
        return np.asarray(epsilon(t))
    checked = [_checks.number(f"epsilon({k})", epsilon(k), 0, 1, ends="(]") for k in t.tolist()]
    return np.array(checked)


class Epoch(NamedTuple):
    start: Int[Array, "..."]
    end: Int[Array, "..."]  # the next epoch's start


class Epochs(Formula[Epoch]):
    """The resampling steps, run-length encoded. A kernel reads the `Epoch` that contains step t.

    From step `firsts[i]` until `firsts[i + 1]`, every epoch has `lengths[i]` steps.
    """

    def __init__(self, firsts: list[int], lengths: list[int]) -> None:
        self.firsts, self.lengths = np.array(firsts), np.array(lengths)

    @classmethod
    def fixed(cls, length: int) -> "Epochs":
        return cls([1], [length])

    @classmethod
    def of(cls, discount: Discount, epsilon: Tolerance, last: int) -> "Epochs":
        """Algorithm 1's epochs up to step `last`: the one from t lasts max(1, H_t(ε_t)) steps."""
        firsts: list[int] = []
        lengths: list[int] = []
        t, stride, guesses = 1, 1, 64
        while t <= last:
            # Horizons are far cheaper to compute in bulk, so compute them on a grid of likely epoch
            # starts: one epoch length apart while that length holds, and otherwise at every step.
            grid = np.arange(t, min(t + stride * guesses, last + 1), stride)
            horizons = np.clip(discount.horizon(grid, tolerances(epsilon, grid)), 1, NEVER)
            found = dict(zip(grid.tolist(), horizons.tolist(), strict=True))
            changes = 0
            while t in found:
                if not lengths or found[t] != lengths[-1]:
                    firsts.append(t)
                    lengths.append(found[t])
                    changes += 1
                t += found[t]
            if changes == 0:
                stride, guesses = lengths[-1], min(4 * guesses, 2**16)
            else:
                stride, guesses = (1, 256) if lengths[-1] < 64 else (lengths[-1], 4)
        return cls(firsts, lengths)

    def evaluate(self, t: StepNumbers) -> Epoch:
        stretch = np.searchsorted(self.firsts, t, side="right") - 1
        start = t - (t - self.firsts[stretch]) % self.lengths[stretch]
        end = np.minimum(start + self.lengths[stretch], NEVER)
        return Epoch(start.astype(np.int32), end.astype(np.int32))

    def count(self, last: int) -> int:
        """The number of epochs that start by step `last`."""
        ends = np.minimum(np.append(self.firsts[1:], last + 1), last + 1)
        return int(np.sum(-(-np.maximum(ends - self.firsts, 0) // self.lengths)))

    def starts(self, number: int) -> list[int]:
        """The first `number` resampling steps."""
        before = np.cumsum([0, *np.diff(self.firsts) // self.lengths[:-1]])  # each stretch
        stretch = np.searchsorted(before, k := np.arange(number), side="right") - 1
        return (self.firsts[stretch] + (k - before[stretch]) * self.lengths[stretch]).tolist()


class Horizons(Formula[tuple[Array, Array]]):
    """ε_t and max(1, H_t(ε_t)), for every step up to `last`."""

    def __init__(self, discount: Discount, epsilon: Tolerance, last: int) -> None:
        self.discount, self.epsilon, self.last = discount, epsilon, last
        tolerances(epsilon, np.array([1]))  # so that a faulty function raises here, before any run

    def evaluate(self, t: StepNumbers) -> tuple[Reals, NDArray[np.int32]]:
        needed = t[: max(self.last - t[0] + 1, 1)]
        epsilon = tolerances(self.epsilon, needed)
        horizon = np.clip(self.discount.horizon(needed, epsilon), 1, NEVER).astype(np.int32)
        return np.resize(epsilon, len(t)), np.resize(horizon, len(t))


class StepWeights(Formula[Array]):
    """λ_t = γ_t / Γ_t, for a kernel to read at each step."""

    def __init__(self, discount: Discount) -> None:
        self.discount = discount

    def evaluate(self, t: Array) -> Array:
        return self.discount.weight(t)
