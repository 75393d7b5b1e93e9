"""What a class supplies so that agents can follow its members, and studies can measure regret."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Index, Real, Record, pick
from gril_jax._numerics._timelines import Series
from gril_jax._support import _checks
from gril_jax._support._errors import InputError, shown
from gril_jax._support._overrides import unchanged
from gril_jax._tallies import AtCheckpoints, KahanSum, Memory, Step, Tally, truth_slots
from gril_jax.discounts._discount import Discount
from gril_jax.envs._contracts._model import Model, World
from gril_jax.planning._plan import Plan


class Optimum(Record):
    """The largest expected sum of t rewards, for each of C checkpoints t and T truths."""

    total: Float[Array, "*C T"]
    upper: Float[Array, "*C T"] | None = None  # if `total` is only known to be at most the optimum

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        """The tally that measures regret against this optimum. A subclass may have less noise."""
        slot = truth_slots(truths, model.members)
        return SummedRegret(model, slot, AtCheckpoints(checkpoints, self))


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
    if not unchanged(found, Optimum, "estimator"):  # it has fields of its own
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


def regret_columns(best: Real, received: Real, smoothed: Real) -> dict[str, Any]:
    """`best` is the optimal total, and `smoothed` an unbiased, less noisy form of `received`."""
    return {"regret": best - smoothed, "realised_regret": best - received, "total_reward": received}


class SummedRegret(Tally):
    """Counts each reward at its mean given the history, if the model has `expected_reward`."""

    model: Model
    slot: Int[Array, " M"]  # each member's index among the truths
    optimum: Series[Optimum]

    def start(self, world: World) -> KahanSum:
        return KahanSum(jnp.zeros(2), jnp.zeros(2))

    def update(self, total: KahanSum, step: Step) -> KahanSum:
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        return total.add(jnp.array([step.reward, step.reward if mean is None else mean], float))

    def read(self, total: KahanSum, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        best = jax.tree.map(lambda x: pick(x, pick(self.slot, truth)), self.optimum.at(t))
        return regret_columns(best.total, *total.value) | {"optimum_gap": best.upper - best.total}
