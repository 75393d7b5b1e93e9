"""The planner of large POMDPs. It sweeps on the host, and packs each window for `BlockPlan`."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float

from gril_jax._base import _limits
from gril_jax._base._arrays import Array
from gril_jax._base._errors import InputError
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._class import Effort
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.planning._plan import RewardUnits, WindowInfo
from gril_jax.planning._planner import Swept
from gril_jax.planning._pomdps._block_plan import BlockPlan, Packing
from gril_jax.planning._pomdps._graph import Bounds, Graph
from gril_jax.planning._pomdps._member import Member
from gril_jax.planning._pomdps._planner import PomdpPlanner
from gril_jax.planning._pomdps._search import STANDARD_WORK, Room, Search

_MOST_WORK = 200  # times the standard work, which sweeping the fewest possible beliefs may take
_STEP_COST = 10**4  # a step scans thousands of α-vectors
_MOST_BYTES = 2**29  # of all members' graphs


class BlockPlanner(PomdpPlanner[BlockPlan]):
    def __init__(
        self,
        form: SparsePomdps,
        members: Sequence[Member],
        units: RewardUnits,
        discount: Discount,
        steps: int,
        effort: Effort,
    ) -> None:
        super().__init__(members, units, discount, steps, effort)
        self.form = form
        fewest = list(map(Graph, members))
        self._lay_out(Packing(fewest, form.states).step_bytes, Cycle(1, 1))
        self.step_cost = _STEP_COST
        self._sweeps = self._sweeps if self.cycle else 2 * self.end
        least = self._sweeps * sum(graph.cost() for graph in fewest) / STANDARD_WORK
        if least > _MOST_WORK * max(effort.work, 1):
            raise InputError(
                f"under this discount the plan needs {self._sweeps:,} backups, or {least:,.0f} "
                "times the standard work; use a geometric discount or fewer steps, or allow it "
                f"with work = {math.ceil(least / _MOST_WORK)}"
            )

    @cached_property
    def bound(self) -> float:
        """The largest gap between a member's bounds at its start."""
        now = self.window(1)[0].values
        start = self.form.initial
        gaps = np.sum((now.corners - now.start_alpha)[0] * start, axis=1) - now.start_gain[0]
        return float(self.units.size * max(gaps.max(), 0))

    def _room(self, search: Search, share: float) -> Room:
        least = search.graph.cost()
        spare = max(4 * self._work / (self._sweeps + 100) - least, least / 2)
        return Room(least + share * spare, search.graph.bytes + _MOST_BYTES / len(self.members))

    def _values(self, bounds: Sequence[Bounds]) -> list[Bounds]:
        return list(bounds)

    def _backed_up(self, values: list[Bounds], weights: Float[Array, " W"]) -> list[Bounds]:
        for weight in weights[::-1]:
            pairs = zip(self._packing.graphs, values, strict=True)
            values = [graph.backup(bounds, weight)[0] for graph, bounds in pairs]
        return values

    @cached_property
    def _packing(self) -> Packing:
        packing = Packing([search.graph for search in self._all_searches], self.form.states)
        size = self.bytes / self._step_bytes * packing.step_bytes
        _limits.check_memory("the plan", size, "use fewer steps, members or states, or less work")
        return packing

    @cached_property
    def _repeating(self) -> Swept[BlockPlan]:
        assert self.cycle
        info = self._window_info(self.end, self.cycle.period)
        if self.cycle.period > 1:
            return self._sweep(self._terminal, info, self.cycle.period)
        return Swept(self._terminal, self._plan([self._terminal], info))

    def _sweep(self, values: list[Bounds], info: WindowInfo, steps: int) -> Swept[BlockPlan]:
        each = [values] * (1 + len(info.weights) - steps)
        for weight in info.weights[:steps, None][::-1]:
            each.append(self._backed_up(each[-1], weight))
        return Swept(each[-1], self._plan(each[::-1], info))

    def _plan(self, steps: list[list[Bounds]], info: WindowInfo) -> BlockPlan:
        packing = self._packing
        # Unless λ is constant, actions may tie at any node.
        ties = packing.by_block(self._steady_ties) | (not self._is_stationary)
        values = packing.values(steps)
        return BlockPlan(self.form, packing.layout, values, ties, packing.widest, scale=info)
