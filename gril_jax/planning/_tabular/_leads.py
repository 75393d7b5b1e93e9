"""Plans for machines that switch once, under a geometric discount.

A member's plan then depends on the step only through its *lead*, the steps left until its switch.
So members that differ in nothing else share one table, whose size does not grow with the run.
"""

from functools import cached_property
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gril_jax._numerics._records import Array, Index, Indices, pick
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._contracts._model import steps_as
from gril_jax.envs._forms._machines import Machines, among
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._planner import Planner
from gril_jax.planning._tabular._planner import TablePlan, TablePlanner
from gril_jax.planning._tabular._sweeps import in_units
from gril_jax.planning._units import EPS, RewardUnits

_MOST_BYTES = 2**26


class LeadPlan(TablePlan):
    """Rows run from the longest lead, which serves all longer ones too, down to a lead of 0."""

    group: Int[Array, " M"]  # members that differ only in when they switch share a group

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        longest = len(self.policy) - 1
        lead = jnp.clip(pick(self.form.switch_at, member, 0) - t, 0, longest)
        return longest - lead, pick(self.group, member)


class LeadPlanner(Planner[LeadPlan]):
    def __init__(self, form: Machines, discount: Discount, steps: int, group: Array) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, units)
        self.end, self._kind, self._longest = 1, group, _longest_lead(form, discount)
        distinct = among(form, np.unique(group, return_index=True)[1])
        distinct = distinct.replace(switch_at=np.full_like(distinct.switch_at, self._longest + 1))
        self._shared = TablePlanner(distinct, discount, self._longest + 1)
        self.bytes, self._reward_range = self._shared.bytes, form.reward_range()

    @classmethod
    def if_smaller(cls, form: Tabular, discount: Discount, steps: int) -> Self | None:
        """A planner, if the class suits one and its table is at most 1/4 of the usual size."""
        if not steps_as(form, Machines) or form.phases != 2 or discount.cycle != Cycle(1, 1):
            return None
        tables = [x.reshape(form.members, -1) for x in (form.probs, form.next_state, form.initial)]
        rows = np.hstack(tables)
        group = np.unique(rows.view(f"V{rows.strides[0]}"), return_inverse=True)[1].ravel()
        size = (_longest_lead(form, discount) + 1) * (int(group.max()) + 1)
        plain = form.members * min(form.last_switch, steps)
        if 4 * size > plain or 9 * size * form.states > _MOST_BYTES:
            return None
        return cls(form, discount, steps, group.astype(np.int32))

    @cached_property
    def bound(self) -> float:
        low, high = self._reward_range
        return self._shared.bound + (high - low) * self.discount.remaining(1, self._longest)

    @cached_property
    def _repeating(self) -> LeadPlan:
        rows = self._shared.whole(self._longest + 1)
        tables = rows.onward, rows.policy, rows.ties, self.bound, None, self._kind
        return LeadPlan(self.form, *tables, scale=self._window_info(1, 1))


def _longest_lead(form: Tabular, discount: Discount) -> int:
    """The lead beyond which a switch changes no value by more than its rounding."""
    low, high = form.reward_range()
    size = float(RewardUnits.of(form).size)
    return max(int(discount.horizon(1, EPS / 8 * size / max(high - low, size))), 1)
