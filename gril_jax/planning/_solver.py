"""What a class supplies so that agents can follow its members, and studies can measure regret."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Record
from gril_jax._support import _checks
from gril_jax._support._errors import InputError, shown
from gril_jax.discounts._discount import Discount
from gril_jax.planning._plan import Plan


class Optimum(Record):
    """The largest expected sum of t rewards, for each of C checkpoints t and T truths."""

    total: Float[Array, "*C T"]
    upper: Float[Array, "*C T"] | None = None  # if `total` is only known to be at most the optimum


class Solver(ABC):
    """It runs on the host, once for a study, and may use NumPy or any other library."""

    exact: ClassVar[bool] = False  # if true, results leave out `optimum_gap`

    def plan(self, discount: Discount, steps: int) -> Plan:
        """The members' optimal policies. Only agents and metrics that use them ask."""
        raise InputError(f"it needs optimal policies, and {type(self).__name__} has no method plan")

    @abstractmethod
    def optimum(self, truths: Int[np.ndarray, " T"], checkpoints: Int[np.ndarray, " C"]) -> Optimum:
        """For the members `truths`. It is undiscounted, and averages over a random start."""


def checked_optimum(found: object, shape: tuple[int, int]) -> Optimum:
    if not isinstance(found, Optimum):
        raise InputError(f"the solver's optimum is {shown(found)}; it must be an Optimum")
    if type(found) is not Optimum:  # a built-in solver's, with more in it
        return found
    total, upper = (
        _checks.broadcast(name, _checks.array(name, x, "C T"), "C T", shape)
        for name, x in {
            "the optimum's total": found.total,
            "the optimum's upper": found.total if found.upper is None else found.upper,
        }.items()
    )
    _checks.require("the optimum's upper", upper, upper >= total, "it must be at least the total")
    return Optimum(total, upper)
