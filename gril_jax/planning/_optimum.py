"""The regret's comparator, and the `Solver` that gives it and the plans."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base import _checks
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._errors import InputError, shown
from gril_jax._base._overriding import overrides
from gril_jax._base._records import Record
from gril_jax._base._timelines import Series
from gril_jax._tallies import AtCheckpoints, KahanSum, Memory, Step, Tally, truth_slots
from gril_jax.discounts._discount import Discount
from gril_jax.envs._forms._model import Model, World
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
    """Plans for a class. It runs on the host, once for a study, and may use any library."""

    exact: ClassVar[bool] = False  # if true, results leave out `optimum_gap`

    def plan(self, discount: Discount, steps: int) -> Plan:
        """The members' optimal policies. Only agents and metrics that use them ask."""
        raise InputError(f"it needs optimal policies, and {type(self).__name__} has no method plan")

    @abstractmethod
    def optimum(self, truths: Int[np.ndarray, " T"], checkpoints: Int[np.ndarray, " C"]) -> Optimum:
        """The best undiscounted totals of the members `truths`, averaged over a random start."""


def checked_optimum(optimum: object, shape: tuple[int, int]) -> Optimum:
    if not isinstance(optimum, Optimum):
        raise InputError(f"the solver's optimum is {shown(optimum)}; it must be an Optimum")
    if overrides(optimum, Optimum, "estimator"):  # it has fields of its own
        return optimum

    def table(name: str, given: Array) -> Array:
        return _checks.broadcast(name, _checks.array(name, given, "C T"), "C T", shape)

    total = table("the optimum's total", optimum.total)
    upper = total if optimum.upper is None else table("the optimum's upper", optimum.upper)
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

    def start(self, world: World) -> tuple[KahanSum, ...]:
        return KahanSum.zeros(2)

    def update(self, totals: tuple[KahanSum, ...], step: Step) -> tuple[KahanSum, ...]:
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        return totals[0].add(step.reward), totals[1].add(step.reward if mean is None else mean)

    def read(self, totals: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        best = jax.tree.map(lambda x: pick(x, pick(self.slot, truth)), self.optimum.at(t))
        columns = regret_columns(best.total, *(total.value for total in totals))
        return columns | {"optimum_gap": best.upper - best.total}
