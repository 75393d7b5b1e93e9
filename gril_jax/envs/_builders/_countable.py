"""Countably infinite classes, cut where a certified bound allows."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gril_jax._support import _checks
from gril_jax._support._errors import InputError, shown
from gril_jax.envs._builders._exploring import MOST_MEMBERS, ExploredMembers, StepFunction
from gril_jax.envs._contracts._class import EnvironmentClass, FiniteClass, Reach, infinite_truth

_CHECKED_BEYOND = 4  # members past the cut whose weights are still compared with the tail


def countable(
    member: StepFunction,
    weight: Callable[[int], float],
    tail: Callable[[int], float],
    *,
    start: Hashable,
    actions: int | Sequence[Any],
    tolerance: float = 1e-3,
) -> EnvironmentClass:
    """An infinite class with the members k = 0, 1, 2, ..., of which a study keeps the first.

    It keeps so many that a run of Thompson sampling is within `tolerance` of one on the whole
    class, in the total variation of their laws. Its result records the cut and the bound.

    Args:
        member: `member(k, state, action)`, as `step` in `from_function`.
        weight: the prior weight of member k. The weights need not sum to 1.
        tail: the sum of the weights of all members after k.
        start: every member's first state.
        actions: how many there are, or a list of the values to pass as `action`.
        tolerance: between 0 and 1.
    """
    for name, function in {"member": member, "weight": weight, "tail": tail}.items():
        if not callable(function):
            raise InputError(f"{name} is {shown(function)}; it must be a function of k")
    tolerance = _checks.number("tolerance", tolerance, 0, 1, ends="()")
    return Countable(member, weight, tail, start, actions, tolerance)


@dataclasses.dataclass(frozen=True, eq=False)
class Countable(EnvironmentClass):
    member: StepFunction
    weight: Callable[[int], float]
    tail: Callable[[int], float]
    start: Hashable
    actions: int | Sequence[Any]
    tolerance: float

    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        """The fewest first members for which the bound on total variation is within `tolerance`.

        Leaving out prior mass δ changes the law of a run with n draws by at most n δ / w(truth), or
        by (n + 1) δ if the truth is drawn. Here n is the number of steps, which bounds the draws.
        """
        index = infinite_truth(truth, MOST_MEMBERS - 1)
        total = self._weight(0) + self._tail(0)
        if total == 0 or (index is not None and self._weight(index) == 0):
            raise InputError(f"weight({index or 0}) is 0; the bound of the cut needs it above 0")
        factor = (reach.last + 1) / total if index is None else reach.last / self._weight(index)
        weights = [self._weight(0)]
        least = (index or 0) + 1
        while len(weights) < least or factor * self._tail(len(weights) - 1) > self.tolerance:
            if len(weights) == MOST_MEMBERS:
                raise InputError(
                    f"tolerance {self.tolerance:g} over {reach.last:,} steps needs more than "
                    f"{MOST_MEMBERS:,} members, the limit; allow more, take fewer steps, "
                    "or use a prior with a lighter tail"
                )
            weights.append(self._checked_weight(len(weights), total))
        kept = len(weights)
        for k in range(kept, kept + _CHECKED_BEYOND):
            self._checked_weight(k, total)
        members = ExploredMembers(self.member, range(kept), self.start, self.actions)
        made = members.machines(weights, None)
        omitted = self._tail(kept - 1)
        cut = {"members": kept, "omitted_prior": omitted / total, "bound": factor * omitted}
        return dataclasses.replace(made, facts={"cut": cut})

    def _weight(self, k: int) -> float:
        return _checks.number(f"weight({k})", self.weight(k), 0)

    def _tail(self, k: int) -> float:
        return max(_checks.number(f"tail({k})", self.tail(k), -1e-15), 0)

    def _checked_weight(self, k: int, total: float) -> float:
        weight, before, after = self._weight(k), self._tail(k - 1), self._tail(k)
        if abs(before - after - weight) > 1e-9 * before + 1e-15 * total:
            raise InputError(
                f"tail({k - 1}) − tail({k}) is {before - after:.10g}, but weight({k}) is "
                f"{weight:.10g}; tail(k) must be the sum of the weights after k"
            )
        return weight
