"""Plans for machines that switch once, under a geometric discount.

A member's plan then depends on the step only through its *lead*, the steps left until its switch.
So members that differ in nothing else share one table, whose size does not grow with the run.
"""

from functools import cached_property
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gril_jax._numerics._records import NEVER, Array, Index, Indices, pick
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._forms._machines import Machines, among
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._planner import Planner
from gril_jax.planning._tabular._planner import TablePlan, TablePlanner
from gril_jax.planning._tabular._sweeps import in_units
from gril_jax.planning._units import EPS, RewardUnits

_MOST_BYTES = 2**26


class LeadPlan(TablePlan):
    """Its last row is for the steps from the switch on, and its first for all long leads."""

    kind: Int[Array, " M"]

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        longest = len(self.policy) - 1
        lead = jnp.clip(pick(self.form.switch_at, member, 0) - t, 0, longest)
        return longest - lead, pick(self.kind, member)


class LeadPlanner(Planner[LeadPlan]):
    def __init__(self, form: Machines, discount: Discount, steps: int, kind: Array) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, form, units)
        self.end, self._kind, self._longest = 1, kind, _longest_lead(form, discount)
        kinds = among(form, np.unique(kind, return_index=True)[1])
        kinds = kinds.replace(switch_at=np.full_like(kinds.switch_at, self._longest + 1))
        self._shared = TablePlanner(kinds, discount, self._longest + 1)
        self.bytes = self._shared.bytes

    @classmethod
    def if_smaller(cls, form: Tabular, discount: Discount, steps: int) -> Self | None:
        if type(form) is not Machines or form.phases != 2 or discount.cycle != Cycle(1, 1):
            return None
        tables = [x.reshape(form.members, -1) for x in (form.probs, form.next_state, form.initial)]
        rows = np.hstack(tables)
        kind = np.unique(rows.view(f"V{rows.strides[0]}"), return_inverse=True)[1].ravel()
        size = (_longest_lead(form, discount) + 1) * (int(kind.max()) + 1)
        plain = form.members * int(
            form.switch_at[form.switch_at < NEVER].max(initial=1).clip(max=steps)
        )
        if 4 * size > plain or 9 * size * form.states > _MOST_BYTES:
            return None
        return cls(form, discount, steps, kind.astype(np.int32))

    @cached_property
    def bound(self) -> float:
        low, high = self._range
        return self._shared.bound + (high - low) * self.discount.remaining(1, self._longest)

    @cached_property
    def _repeating(self) -> LeadPlan:
        rows = self._shared.whole(self._longest + 1)
        tables = rows.onward, rows.policy, rows.ties, self.bound, None, self._kind
        return LeadPlan(self.form, *tables, scale=self._scale(1, 1))


def _longest_lead(form: Tabular, discount: Discount) -> int:
    """From which a switch moves no value by more than its rounding."""
    low, high = form.reward_range()
    size = float(RewardUnits.of(form).size)
    return max(int(discount.horizon(1, EPS / 8 * size / max(high - low, size))), 1)
