"""The planner of small POMDPs. It lays the members' searches out as tables for `DensePlan`."""

from collections.abc import Sequence
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base import _limits
from gril_jax._base._arrays import Array
from gril_jax._base._limits import power_of_two
from gril_jax._base._sparse import ranges
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._class import Effort
from gril_jax.planning._plan import RewardUnits, WindowInfo
from gril_jax.planning._planner import Swept
from gril_jax.planning._pomdps._dense_backups import (
    DenseBounds,
    DenseGraph,
    DenseModel,
    reached_states,
    sweep,
)
from gril_jax.planning._pomdps._dense_plan import DensePlan
from gril_jax.planning._pomdps._graph import Bounds, distinct
from gril_jax.planning._pomdps._member import Member
from gril_jax.planning._pomdps._planner import PomdpPlanner
from gril_jax.planning._pomdps._search import STANDARD_WORK, Room, Search

_MOST_BELIEFS = 2**13


def most_beliefs(shape: tuple[int, ...], work: float) -> int:
    """So many that a backup of all members takes about this `work`. `shape` is the joint's."""
    members, actions, outcomes, states, _ = shape
    each = work / (members * actions * outcomes * (states + 16))
    beliefs = power_of_two(int(min(np.sqrt(each), _MOST_BELIEFS)))
    while beliefs > 64 and _bytes(shape, beliefs) > 2**31:
        beliefs //= 2
    return max(beliefs, 64, 2 ** (states + 16).bit_length())


def _bytes(shape: tuple[int, ...], beliefs: int) -> float:
    members, actions, outcomes, states, _ = shape
    return float(members * beliefs * (80 * actions * outcomes * states + 16 * beliefs))


class DensePlanner(PomdpPlanner[DensePlan]):
    def __init__(
        self,
        members: Sequence[Member],
        states: int,
        units: RewardUnits,
        discount: Discount,
        steps: int,
        effort: Effort,
        *,
        off_policy: bool = False,
    ) -> None:
        """The class has so many `states`, of which the `members` may reach fewer."""
        super().__init__(members, units, discount, steps, effort, off_policy=off_policy)
        pomdps = [member.pomdp for member in members]
        shape = DenseModel.shape_for(pomdps)
        sweeps = self._sweeps + 1000  # allow for the runs, which scan the α-vectors at every step
        self._most = most_beliefs(shape, 2 * effort.work * STANDARD_WORK / sweeps)
        _limits.check_memory("planning", _bytes(shape, self._most), "use fewer members or states")
        self._model = DenseModel.of(pomdps)
        self._reached = reached_states(pomdps, states)
        self._lay_out(8 * len(members) * self._most * (2 * shape[-1] + 2), Cycle(1, 1))

    @cached_property
    def bound(self) -> float:
        """The largest gap between a member's bounds at a start."""
        alphas, _, upper, _ = (np.asarray(table[0]) for table in self.window(1)[0].now)
        starts = np.s_[:, self._width : self._width + len(self.members[0].starts)]
        lower = (self._beliefs[starts] @ alphas.mT).max(axis=-1)
        return float(self.units.size * max(np.max(upper[starts] - lower), 0))

    def _room(self, search: Search, share: float) -> Room:
        return Room(nodes=(1 + share) / 2 * self._most - self._width)

    @property
    def _width(self) -> int:
        return int(self._model.reward.shape[-1])

    @cached_property
    def _nodes(self) -> Int[np.ndarray, "M N"]:
        """The node in each row of the tables: the corners, the starts, and then the others."""
        each = []
        for graph in (search.graph for search in self._all_searches):
            starts = np.arange(len(graph.member.starts))
            others = np.setdiff1d(np.arange(len(starts), len(graph)), graph.corner)
            each.append(np.concatenate([np.resize(graph.corner, self._width), starts, others]))
        size = _rounded(max(map(len, each)))
        return np.array([np.resize(nodes, size) for nodes in each])

    @cached_property
    def _beliefs(self) -> Float[np.ndarray, "M N S"]:
        graphs = (search.graph for search in self._all_searches)
        pairs = zip(graphs, self._nodes, strict=True)
        beliefs = self._stacked([graph.spread(graph.beliefs, 0.0, nodes) for graph, nodes in pairs])
        beliefs[:, : self._width] = np.eye(self._width)
        return beliefs

    def _stacked(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """The members' tables, whose last axis is their states."""
        return np.stack([np.pad(x, [(0, 0), (0, self._width - x.shape[1])]) for x in tables])

    @cached_property
    def _graph(self) -> DenseGraph:
        after = np.einsum("mns,maest->mnaet", self._beliefs, self._model.joint)
        graphs = [search.graph for search in self._all_searches]
        most = max(np.diff(graph.mix.nodes.indptr).max() for graph in graphs)
        shares = np.zeros((*after.shape[:-1], _rounded(int(most))))
        places = np.zeros(shares.shape, np.int32)
        for m, (graph, nodes) in enumerate(zip(graphs, self._nodes, strict=True)):
            mix = graph.mix.nodes
            place = np.unique(nodes, return_index=True)[1]
            counts = np.diff(mix.indptr)
            row = np.repeat(np.arange(len(counts)), counts)
            outcome = graph.member.link_outcome[graph.row_link[row]]
            entry = graph.row_node[row], graph.row_action[row], outcome, ranges(0 * counts, counts)
            for table, values in (
                (places, place[mix.indices]),
                (shares, mix.data * graph.row_mass[row]),
            ):
                by_node = np.zeros((len(graph), *table.shape[2:]), table.dtype)
                by_node[entry] = values
                table[m] = by_node[nodes]
        return DenseGraph(self._beliefs, after, places, shares)

    def _values(self, bounds: Sequence[Bounds]) -> DenseBounds:
        own = list(zip(self._all_searches, self._nodes, bounds, strict=True))
        return DenseBounds(
            self._stacked([x.graph.spread_alphas(b.alphas, nodes) for x, nodes, b in own]),
            np.array([b.actions[nodes] for _, nodes, b in own], np.int32),
            np.array([b.upper[nodes] for _, nodes, b in own]),
            self._stacked([b.informed.T for b in bounds]),
        )

    def _backed_up(self, values: DenseBounds, weights: Float[Array, " W"]) -> DenseBounds:
        return sweep(self._model, self._graph, values, np.int32(len(weights)), weights)[0]

    def _completed(self, plan: DensePlan) -> DensePlan:
        return plan.replace(has_ties=self._survey.findings)

    @cached_property
    def _repeating(self) -> Swept[DensePlan]:
        assert self.cycle
        info = self._window_info(self.end, self.cycle.period)
        bounds = self._terminal
        if self.cycle.period > 1:
            return self._sweep(bounds, info, self.cycle.period)
        has_ties = bool(self._in_use(info, 1)[0] and any(map(np.any, self._steady_ties)))
        now = jax.tree.map(lambda x: np.asarray(x)[None], _without_repeats(bounds))
        plan = DensePlan(self._model, self._reached, self._beliefs, now, now.alphas, scale=info)
        return Swept(bounds, plan, has_ties)

    def _sweep(self, values: DenseBounds, info: WindowInfo, steps: int) -> Swept[DensePlan]:
        """Its findings are whether any actions tie."""
        swept = sweep(self._model, self._graph, values, np.int32(steps), info.weights)
        values, (now, onward, ties) = swept
        has_ties = bool(np.any(np.asarray(ties)[self._in_use(info, steps)]))
        plan = DensePlan(self._model, self._reached, self._beliefs, now, onward, scale=info)
        return Swept(values, plan, has_ties)


def _rounded(size: int) -> int:
    """Up to 2ᵏ or 3 × 2ᵏ, so that similar classes share their programs."""
    whole = 1 << (size - 1).bit_length()
    return whole * 3 // 4 if 4 * size <= 3 * whole else whole


def _without_repeats(bounds: DenseBounds) -> DenseBounds:
    """Drop repeated α-vectors, since a kernel scans them all at every step."""
    alphas = np.asarray(bounds.alphas)
    actions = np.asarray(bounds.actions)
    kept = list(map(distinct, np.concatenate([alphas, actions[..., None]], axis=-1)))
    size = _rounded(max(map(len, kept)))
    places = np.arange(len(kept))[:, None], np.array([np.resize(own, size) for own in kept])
    return bounds._replace(alphas=alphas[places], actions=actions[places])
