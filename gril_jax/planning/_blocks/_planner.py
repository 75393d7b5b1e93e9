"""What the solver of large POMDPs gives: a plan, and bounds on totals. Members are searched alone.

For a total, the last 32 steps get full backups of both bounds, and `Recursion` takes the earlier
ones with a fixed controller and a fixed interpolation.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from gril_jax._core import _limits
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array, static
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._class import Effort
from gril_jax.envs._sparse_pomdps import SparsePomdps
from gril_jax.planning._beliefs._planner import LONGEST_SEARCH, PointPlanner, has_tie
from gril_jax.planning._beliefs._search import STANDARD_WORK, Budget
from gril_jax.planning._blocks._graph import Bounds, on_one_thread
from gril_jax.planning._blocks._member import members_of, row_max
from gril_jax.planning._blocks._plan import BlockPlan, Packing
from gril_jax.planning._blocks._search import BlockSearch
from gril_jax.planning._plan import Optimum, RewardUnits, WindowInfo
from gril_jax.planning._recursion import Backup, PartialSums, Recursion

_FULL_WORK = 8  # so many members get the standard work each, and more share theirs
_MOST_WORK = 200  # times the standard work, which sweeping the fewest possible beliefs may take
_MOST_BYTES = 2**29  # of all members' graphs


def _work_of_each(form: SparsePomdps, effort: Effort) -> float:
    return effort.work * STANDARD_WORK * min(_FULL_WORK / form.members, 1)


class BlockPlanner(PointPlanner[BlockPlan]):
    def __init__(self, form: SparsePomdps, discount: Discount, steps: int, effort: Effort) -> None:
        units = RewardUnits.of(form)
        members = members_of(form, units, range(form.members))
        super().__init__(discount, steps, units, effort, min(x.floor for x in members))
        self.form, self._work = form, _work_of_each(form, effort)
        self._searches = [BlockSearch(x, off_policy=form.members > 1) for x in members]
        graphs = [search.graph for search in self._searches]
        self._lay_out(Packing(graphs).step_bytes, Cycle(1, 1))
        self._sweeps = self._sweeps if self.cycle else 2 * self.end
        least = self._sweeps * sum(graph.cost() for graph in graphs) / STANDARD_WORK
        if least > _MOST_WORK * max(effort.work, 1):
            raise InputError(
                f"under this discount the plan needs {self._sweeps:,} backups, or {least:,.0f} "
                "times the standard work; use a geometric discount or fewer steps, or allow it "
                f"with work = {math.ceil(least / _MOST_WORK)}"
            )

    @cached_property
    def bound(self) -> float:
        """The largest gap between a member's bounds at its start."""
        now, start = self.window(1)[0].values, self.form.initial
        gaps = np.sum((now.corners - now.start_alpha)[0] * start, axis=1) - now.start_gain[0]
        return float(self.units.size * max(gaps.max(), 0))

    @cached_property
    def _packing(self) -> Packing:
        for search in self._searches:
            stages, least = self._stages(search), search.graph.cost()
            spare = max(4 * self._work / (self._sweeps + 100) - least, least / 2)
            search.most_bytes = _MOST_BYTES / self.form.members + search.graph.bytes
            for done, refine in enumerate(stages, 1):
                search.most_cost = least + spare * done / len(stages)
                refine(self.effort.precision, Budget(work=self._work / len(stages)))
        packing = Packing([x.graph for x in self._searches])
        size = self.bytes / self._step_bytes * packing.step_bytes
        _limits.check_memory("the plan", size, "use fewer steps, members or states, or less work")
        return packing

    @cached_property
    def _terminal(self) -> list[Bounds]:
        bounds = [graph.trivial_bounds() for graph in self._packing.graphs]
        if not self.cycle:
            return bounds
        weights = self._weights(self.end, self.cycle.period)
        if not weights.any():
            return [Bounds(*map(np.zeros_like, x)) for x in bounds]
        if len(weights) == 1 and weights[0] == self._searches[0].weight:
            return [x.controller(self.effort.precision)[1] for x in self._searches]
        for _ in range(math.ceil(self._sweeps_to_settle(self.end) / len(weights))):
            bounds = self._backed_up(bounds, weights)[0]
        return bounds

    @cached_property
    def _repeating(self) -> BlockPlan:
        assert self.cycle
        info = self._window_info(self.end, self.cycle.period)
        if self.cycle.period > 1:
            return self._sweep(self._terminal, info, self.cycle.period)[1]
        return self._plan([self._terminal], info)

    def _sweep(self, values: list[Bounds], info: WindowInfo, steps: int) -> tuple[Any, BlockPlan]:
        each = self._backed_up(values, info.weights[:steps])
        return each[0], self._plan(each + [values] * (len(info.weights) - steps), info)

    def _backed_up(self, last: list[Bounds], weights: Array) -> list[list[Bounds]]:
        """The members' bounds at each step with these λ_t, and then `last`."""
        each, graphs = [last], self._packing.graphs
        for weight in weights[::-1]:
            each.append([x.backup(b, weight)[0] for x, b in zip(graphs, each[-1], strict=True)])
        return each[::-1]

    @cached_property
    def _ties(self) -> np.ndarray:
        """The nodes at which several actions are best. Unless λ is constant, any may be."""
        graphs = self._packing.graphs
        if not (self.end == 1 and self.cycle and self.cycle.period == 1):
            return self._packing.by_block([np.ones(len(graph), bool) for graph in graphs])
        weight, found = float(self._weights(self.end, 1)[0]), []
        for graph, bounds in zip(graphs, self._terminal, strict=True):
            q = graph.action_values(graph.choose(bounds.alphas, weight).lower, weight)
            found.append(np.asarray(has_tie(q, weight)))
        return self._packing.by_block(found)

    def _plan(self, steps: list[list[Bounds]], info: WindowInfo) -> BlockPlan:
        packing = self._packing
        values = packing.values(steps)
        return BlockPlan(self.form, packing.layout, values, self._ties, packing.widest, scale=info)


class _OnHost(Backup):
    function: Callable[[np.ndarray], np.ndarray] = static()
    compiles = False

    def __call__(self, value: Float[Array, "N 1"]) -> Float[Array, "N 1"]:
        return self.function(np.asarray(value)[:, 0])[:, None]


def block_optimum(
    form: SparsePomdps, members: Array, checkpoints: Array, effort: Effort
) -> Optimum:
    units, work = RewardUnits.of(form), _work_of_each(form, effort)
    searches = map(BlockSearch, members_of(form, units, members.tolist()))
    found = np.stack([_totals(x, checkpoints, effort.precision, work) for x in searches], axis=-1)
    lower, upper = units.origin * checkpoints[:, None] + units.size * found
    return Optimum(lower, np.maximum(lower, upper))


@on_one_thread
def _totals(search: BlockSearch, checkpoints: Array, precision: float, work: float) -> Array:
    """One member's lower and upper totals. With j steps to go, λ = 1 / j gives the mean reward."""
    graph, steps = search.graph, int(checkpoints[-1])
    in_full, budget = min(steps, LONGEST_SEARCH), Budget(work=work)
    search.most_cost = 1.5 * graph.cost() + work / 100
    if steps == in_full:
        search.finite(1 / np.arange(steps, 0, -1), np.ones(steps), precision, budget)
    else:
        search.stationary(1 / min(steps, 100), precision, budget)

    bounds, sums = graph.trivial_bounds(), np.zeros((2, in_full))
    for to_go in range(1, in_full + 1):
        bounds, _ = graph.backup(bounds, 1 / to_go)
        sums[:, to_go - 1] = to_go * graph.values(bounds.alphas)[0], to_go * bounds.upper[0]
    found = sums[:, np.minimum(checkpoints, in_full) - 1]
    if steps == in_full:
        return found

    # Use the discounted controller: without a discount waiting is free, so one may wait for ever.
    _, reward, moves = search.controller(precision)[0]

    def mixed(upper: np.ndarray) -> np.ndarray:
        # Shares sum to 1 only to rounding, so measure from each belief's own value.
        change = graph.mix @ upper - upper[graph.row_node]
        return upper + 2 * row_max(graph.action_values(change, 0.5))

    start, later = graph.beliefs[: graph.first[1]], checkpoints[checkpoints > in_full] - in_full
    found[:, -len(later) :] = (
        _repeated(lambda x: reward + moves @ x, in_full * bounds.alphas, later, start),
        _repeated(mixed, in_full * bounds.upper, later, np.ones(1)),
    )
    return found


def _repeated(backup: Any, value: np.ndarray, steps: Array, start: Array) -> list[float]:
    """The value's first entries, weighted by `start`, after each number of `steps`."""
    recursion, sums, found = Recursion(_OnHost(backup)), PartialSums.fresh(value[:, None]), []
    for more in np.diff(steps, prepend=0):
        sums = recursion.extend(sums, np.array([more]))
        found.append(sums.offset[0] + start @ sums.value[: len(start), 0])
    return found
