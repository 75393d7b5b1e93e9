"""A growing set of one member's beliefs, and the backups of both bounds over it.

A *node* is a belief, with one α-vector and one upper bound. A *row* is a node and a link of
positive probability, and its *point* is the belief that follows. The nodes' vectors differ in
length, and are kept end to end in flat arrays.

Node b is the start that block b holds, or else the uniform belief over it. A *corner* is a node
that is sure of its state. Each state of a narrow block has one. For a state that has none, the fast
informed bound stands in, so every point has an interpolation.
"""

import copy
import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array, vstack
from threadpoolctl import ThreadpoolController

from gril_jax._base._sparse import offsets, ranges
from gril_jax.planning._pomdps._chains import Chain, row_max
from gril_jax.planning._pomdps._interpolation import (
    MOST_TO_PIVOT,
    Known,
    mark_terms,
)
from gril_jax.planning._pomdps._member import Member, check_room

NARROW = 256  # the most states of a block whose corners are all nodes
_PATCH_ROWS = 128
_MOST_BRANCHES = 2**21  # of a controller, that are put together at once
_CHUNK = 2**17  # pairs of a point and a node compared at once, sized to fit the CPU's cache
# Work is counted in multiply-adds. These are the costs of an entry of a sparse product, and of a
# call of NumPy.
ENTRY = 20
CALL = 40_000


_libraries = functools.cache(ThreadpoolController)


@contextmanager
def _one_thread() -> Iterator[None]:
    with _libraries().limit(limits=1, user_api="blas"):
        yield


# A decorator. BLAS rounds differently on more threads, and a plan must not depend on the cores.
on_one_thread = _one_thread()


class Bounds(NamedTuple):
    alphas: Float[np.ndarray, " K"]  # flat
    actions: Int[np.ndarray, " N"]  # the first action of each α-vector's plan
    upper: Float[np.ndarray, " N"]
    informed: Float[np.ndarray, "S A"]  # the fast informed bound on Q


class Choice(NamedTuple):
    """Each node's best action by the lower bound, and each row's best α-vector and its value."""

    actions: Int[np.ndarray, " N"]
    follow: Int[np.ndarray, " R"]
    lower: Float[np.ndarray, " R"]


class Controller(NamedTuple):
    """A finite-state controller with one state for each node."""

    actions: Int[np.ndarray, " N"]
    chain: Chain  # over the nodes' flat entries


class Interpolation(NamedTuple):
    """Each row's point as a convex combination of nodes, and of states that have no corner."""

    nodes: csr_array
    states: csr_array
    is_node: Bool[np.ndarray, " R"]  # whether the point is one node's belief

    def of(
        self, at_nodes: np.ndarray, informed: Float[np.ndarray, "S A"]
    ) -> Float[np.ndarray, " R"]:
        mixed: np.ndarray = self.nodes @ at_nodes
        return mixed + self.states @ row_max(informed) if self.states.nnz else mixed


class Patch(NamedTuple):
    """The points of some rows in one block. In a wide block it has only the states that occur."""

    rows: Int[np.ndarray, " R"]
    states: Int[np.ndarray, " W"]  # as places in the block
    points: Float[np.ndarray, "R W"]

    def in_chunks(self, nodes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Its rows and points, as many at a time as are compared with so many `nodes` at once."""
        size = max(_CHUNK // max(nodes, len(self.states)), 64)
        for first in range(0, len(self.rows), size):
            yield self.rows[first : first + size], self.points[first : first + size]


class Graph:
    def __init__(self, member: Member) -> None:
        self.member = member
        widths = member.width
        roots = len(member.starts)
        self._clear()
        self.corner = np.full(len(member.reward), -1)
        # The targets of several states. A point in any other is that block's one node.
        self._open = roots + np.flatnonzero(widths[roots:] > 1)
        self.is_wide = bool(widths[roots:].max() > NARROW)
        blocks = np.repeat(np.arange(len(widths)), widths)
        narrow = np.roll(np.arange(len(blocks)), -member.first_cell[roots])  # targets come first
        narrow = narrow[widths[blocks[narrow]] <= NARROW]
        cells = narrow[np.unique(member.state[narrow], return_index=True)[1]]
        sizes = widths[blocks[cells]]
        self._check_corners(blocks[cells], np.diff(member.any_move.indptr)[cells])
        corners = np.zeros(sizes.sum())
        corners[offsets(sizes)[:-1] + cells - member.first_cell[blocks[cells]]] = 1
        beliefs = [start[block] for start, block in zip(member.starts, member.blocks, strict=False)]
        beliefs += [np.full(x, 1 / x) for x in widths[roots:]]
        beliefs += np.split(corners, np.cumsum(sizes))[:-1]
        self.add(np.append(np.arange(len(widths)), blocks[cells]), beliefs, len(beliefs))
        self.interpolate(np.zeros(len(self)), np.zeros(len(self.corner)))

    def _clear(self) -> None:
        none = np.zeros(0, int)
        self.block, self.cell, self.beliefs = none, none, np.zeros(0)  # the last two are flat
        self.reward = np.zeros((0, self.member.reward.shape[1]))  # of each node and action
        self.row_node = none
        self.row_link = none
        self.row_mass = np.zeros(0)
        self.near = none  # the node that each row's sawtooth uses
        self._row_mark = np.zeros(0)
        self._patches: dict[int, list[Patch]] = defaultdict(list)  # by block
        self._known: dict[tuple[int, bytes], int] = {}

    def moved_to(self, weights: Float[np.ndarray, " K"]) -> "Graph":
        """The same nodes with beliefs in proportion to `weights`. It has no upper bound."""
        moved = copy.copy(self)
        sums = np.add.reduceat(weights, self.first[:-1])
        moved._clear()
        moved._append(self.block, weights / self.for_entries(sums))
        return moved

    def __len__(self) -> int:
        return len(self.block)

    def _check_corners(self, blocks: np.ndarray, branches: np.ndarray) -> None:
        """Refuse at once if corners in these `blocks`, with so many `branches`, do not fit."""
        member = self.member
        first = member.first_link[:: member.reward.shape[1]]
        widest = np.maximum.reduceat(member.width[member.target], first[:-1])
        points = np.minimum(branches, np.diff(first)[blocks]) @ widest[blocks]
        check_room(16.0 * points + 60 * self._branches(blocks) + 80.0 * member.width[blocks].sum())

    def add(self, blocks: np.ndarray, beliefs: list[np.ndarray], most: int) -> np.ndarray:
        """Add up to `most` of the `beliefs` that are new. Returns the node of each, or −1."""
        nodes = np.full(len(blocks), -1)
        new = list[int]()
        for i, (block, belief) in enumerate(zip(blocks.tolist(), beliefs, strict=True)):
            if (key := (block, _key(belief))) not in self._known and len(new) < most:
                self._known[key] = len(self._known)
                new.append(i)
            nodes[i] = self._known.get(key, -1)
        if new:
            self._append(blocks[new], np.concatenate([beliefs[i] for i in new]))
            owners = self.for_entries(np.arange(len(self)))
            is_sure = (self.beliefs > 0) & (np.bincount(owners, self.beliefs > 0)[owners] == 1)
            self.corner[self.member.state[self.cell[is_sure]]] = owners[is_sure]
        return nodes

    def _append(self, blocks: np.ndarray, beliefs: np.ndarray) -> None:
        member = self.member
        widths = self.member.width
        cells = ranges(member.first_cell[blocks], widths[blocks])
        first = offsets(widths[blocks])
        new = csr_array((beliefs, cells, first), (len(blocks), len(member.state)), copy=True)
        new.eliminate_zeros()
        after = (new @ member.any_move).tocoo()
        link = member.link_of[after.col]
        links = len(member.target)
        keys, row = np.unique(after.row.astype(int) * links + link, return_inverse=True)
        mass = np.bincount(row, after.data)
        target = member.target[keys % links]

        place = after.col - member.first_column[link]
        points = csr_array((after.data / mass[row], (row, place)), (len(keys), widths.max()))
        order = np.argsort(target, kind="stable")
        ends = np.searchsorted(target[order], np.arange(len(widths) + 1))
        for block in np.intersect1d(target, self._open):
            own = order[ends[block] : ends[block + 1]]
            self._add_points(block, len(self.near) + own, points[own])
        marks = np.bincount(row, mark_terms(after.data / mass[row], place))

        self.row_node = np.append(self.row_node, len(self) + keys // links)
        self.row_link = np.append(self.row_link, keys % links)
        self.row_mass = np.append(self.row_mass, mass)
        self.near = np.append(self.near, target)
        self._row_mark = np.append(self._row_mark, marks)
        self.row_target = member.target[self.row_link]
        self.row_action = member.link_action[self.row_link]
        self.row_choice = self.row_node * member.reward.shape[1] + self.row_action
        self.reward = np.vstack([self.reward, new @ member.reward[member.state]])
        self.block = np.append(self.block, blocks)
        self.cell = np.append(self.cell, cells)
        self.beliefs = np.append(self.beliefs, beliefs)
        self.first = offsets(widths[self.block])
        counts = np.bincount(self.block, minlength=len(widths))
        self.nodes = np.split(np.argsort(self.block, kind="stable"), np.cumsum(counts)[:-1])

    def _add_points(self, block: int, rows: np.ndarray, points: csr_array) -> None:
        patches = self._patches[block]
        width = self.member.width[block]
        if width > NARROW:
            for first in range(0, len(rows), _PATCH_ROWS):
                own = points[first : first + _PATCH_ROWS]
                states = np.unique(own.indices)
                patches.append(
                    Patch(rows[first : first + _PATCH_ROWS], states, own[:, states].toarray())
                )
            return
        points.resize(len(rows), width)
        table = np.vstack([*(x.points for x in patches), points.toarray()])
        patches[:] = [
            Patch(np.concatenate([*(x.rows for x in patches), rows]), np.arange(width), table)
        ]

    def table(self, flat: np.ndarray, block: int) -> np.ndarray:
        """The vectors of a block's nodes, as rows."""
        return flat[self.first[self.nodes[block], None] + np.arange(self.member.width[block])]

    def spread(
        self, flat: Float[np.ndarray, " K"], outside: float, nodes: np.ndarray
    ) -> np.ndarray:
        """The vectors of some `nodes` over all states, with this value `outside` their blocks."""
        widths = np.diff(self.first)[nodes]
        entries = ranges(self.first[nodes], widths)
        rows = np.repeat(np.arange(len(nodes)), widths)
        table = np.full((len(nodes), len(self.corner)), outside)
        table[rows, self.member.state[self.cell[entries]]] = flat[entries]
        return table

    def spread_alphas(self, alphas: Float[np.ndarray, " K"], nodes: np.ndarray) -> np.ndarray:
        """Outside its block, any plan earns the least reward."""
        return self.spread(alphas, self.member.reward.min(), nodes)

    def point(self, row: int) -> np.ndarray:
        if self.member.width[block := self.row_target[row]] == 1:
            return np.ones(1)
        patches = self._patches[block]
        point = np.zeros(self.member.width[block])
        rows, states, points = patches[bisect_right(patches, row, key=lambda x: x.rows[0]) - 1]
        point[states] = points[np.searchsorted(rows, row)]
        return point

    def at_nodes(self, table: Float[np.ndarray, "S ..."]) -> Float[np.ndarray, "N ..."]:
        """The mean of a `table` of the states under each node's belief."""
        entries = self.beliefs, self.member.state[self.cell], self.first
        return np.asarray(csr_array(entries, (len(self), len(table))) @ table)

    def values(self, alphas: Float[np.ndarray, " K"]) -> Float[np.ndarray, " N"]:
        """Each node's α-vector at its own belief."""
        return np.add.reduceat(alphas * self.beliefs, self.first[:-1])

    def for_entries(self, of_nodes: np.ndarray) -> np.ndarray:
        return np.repeat(of_nodes, np.diff(self.first))

    def cost(self) -> float:
        """The work of one `backup`."""
        pairs = entries = 0.0
        for block, (rows, states, _) in self._each_patch():
            pairs += len(rows) * len(self.nodes[block]) * (len(states) + 16) / 2
            entries += len(rows) * len(states) / 2
        entries += 12 * self._branches(self.block) + 30 * len(self.near) + self.mix_size
        fixed = CALL * (16 * sum(map(len, self._patches.values())) + 150)
        return float(fixed + ENTRY * (entries + self.member.informed_cost) + pairs)

    def hull_cost(self) -> float:
        """The work that `interpolate` has beyond that."""
        work = 0.0
        for block, (rows, _, _) in self._each_patch():
            if (width := self.member.width[block]) <= MOST_TO_PIVOT:
                pivot = len(rows) * (len(self.nodes[block]) * (width + 16) / 2 + 60 * width**2)
                work += (width + 2) * (pivot + 30 * CALL)
        return work

    def _each_patch(self) -> Iterator[tuple[int, Patch]]:
        return ((block, patch) for block, own in self._patches.items() for patch in own)

    @property
    def mix_size(self) -> int:
        return int(self.mix.nodes.nnz + self.mix.states.nnz)

    @property
    def bytes(self) -> float:
        """About the most memory that a backup and an interpolation take."""
        tables = 16 * sum(x.points.size for _, x in self._each_patch()) + 12 * self._branches(
            self.block
        )
        return tables + 60 * self.mix_size + 80 * len(self.cell) + 200 * len(self.near)

    def _branches(self, blocks: np.ndarray) -> float:
        """About how many branches a controller has whose nodes are in these `blocks`."""
        branches = np.diff(self.member.any_move.indptr[self.member.first_cell])
        return float(branches[blocks].sum() / self.reward.shape[1])

    def first_bounds(self, informed: Float[np.ndarray, "S A"] | None = None) -> Bounds:
        """The worst case of repeating one action, and an upper bound from the `informed` one.

        That is by default the best reward, which holds under any discount.
        """
        reward = self.member.reward
        informed = np.full(reward.shape, reward.max()) if informed is None else informed
        actions = np.full(len(self), reward.min(axis=0).argmax())
        alphas = np.full(len(self.cell), self.member.floor)
        return Bounds(alphas, actions, row_max(self.at_nodes(informed)), informed)

    def action_values(
        self, later: Float[np.ndarray, " R"], weight: float
    ) -> Float[np.ndarray, "N A"]:
        """Q at each node, from the value of each row's point one step `later`."""
        sums = np.bincount(self.row_choice, self.row_mass * later, self.reward.size)
        return weight * self.reward + (1 - weight) * sums.reshape(self.reward.shape)

    def by_choice(self, chosen: Bool[np.ndarray, " R"]) -> csr_array:
        """The matrix that sums the `chosen` rows of a node and an action, by their probability."""
        first = np.searchsorted(self.row_choice, np.arange(self.reward.size + 1))
        rows = np.arange(len(chosen))
        return csr_array((self.row_mass * chosen, rows, first), (self.reward.size, len(rows)))

    def nearness(self) -> Float[np.ndarray, " K"]:
        """Vectors whose products with any belief are the largest for the node nearest to it."""
        return 2 * self.beliefs - self.for_entries(self.values(self.beliefs))

    @on_one_thread
    def choose(self, alphas: Float[np.ndarray, " K"], weight: float) -> Choice:
        follow = self.row_target.copy()
        lower = alphas[self.first[self.row_target]]
        for block, patches in self._patches.items():
            table = self.table(alphas, block)
            kept = distinct(table)  # most nodes share their α-vector with others
            nodes = self.nodes[block][kept]
            by_state = np.ascontiguousarray(table[kept].T)
            for patch in patches:
                vectors = by_state[patch.states]
                for rows, points in patch.in_chunks(len(nodes)):
                    values = points @ vectors
                    best = values.argmax(axis=1)
                    follow[rows] = nodes[best]
                    lower[rows] = values[np.arange(len(best)), best]
        q = self.action_values(lower, weight)
        top = row_max(q)[:, None]
        return Choice(np.argmax(q >= top - 1e-14 * (1 + np.abs(top)), axis=1), follow, lower)

    def controller(self, choice: Choice) -> Controller:
        """After an outcome that its belief rules out, a node follows its block's first node."""
        member = self.member
        actions = self.for_entries(choice.actions)
        usual = member.target.copy()
        of_first = self.row_node < len(member.width)
        usual[self.row_link[of_first]] = choice.follow[of_first]
        own = self.block * self.reward.shape[1] + choice.actions
        first = member.first_link[own]
        count = np.diff(member.first_link)[own]
        links = ranges(first, count)
        shift = offsets(count)[:-1] - first
        follow = usual[links]
        taken = self.row_action == choice.actions[self.row_node]
        follow[shift[self.row_node[taken]] + self.row_link[taken]] = choice.follow[taken]

        rows = self.cell * self.reward.shape[1] + actions
        owners = self.for_entries(shift)
        offset = self.first[follow] - member.first_column[links]

        def moves_from(entries: slice) -> csr_array:
            moves = member.moves[rows[entries]]
            slot = np.repeat(owners[entries], np.diff(moves.indptr)) + member.link_of[moves.indices]
            columns = (moves.indices + offset[slot]).astype(moves.indices.dtype)
            onward = csr_array((moves.data, columns, moves.indptr), (moves.shape[0], len(rows)))
            if self.is_wide:  # most links then lead to the same node
                onward.sum_duplicates()
            return onward

        size = int(_MOST_BRANCHES * len(rows) / self._branches(self.block)) + 1
        parts = [moves_from(slice(first, first + size)) for first in range(0, len(rows), size)]
        reward = member.reward[member.state[self.cell], actions]
        return Controller(choice.actions, Chain(reward, vstack(parts) if parts[1:] else parts[0]))

    def ceiling(self, informed: Float[np.ndarray, "S A"]) -> Float[np.ndarray, " R"]:
        """The fast informed bound at each row's point."""
        member = self.member
        bound = row_max(informed)[member.state[member.first_cell[self.row_target]]]
        for block, (rows, states, points) in self._each_patch():
            bound[rows] = (informed[member.blocks[block][states]].T @ points.T).max(axis=0)
        return bound

    def upper_values(self, later: Bounds, weight: float) -> Float[np.ndarray, "N A"]:
        """Q at each node, by the upper bound one step `later`."""
        mixed = self.mix.of(later.upper, later.informed)
        return self.action_values(np.minimum(mixed, self.ceiling(later.informed)), weight)

    @on_one_thread
    def backup(self, later: Bounds, weight: float) -> tuple[Bounds, Choice]:
        """Both bounds at step t from those at t + 1, where λ_t is `weight`."""
        choice = self.choose(later.alphas, weight)
        earlier = Bounds(
            alphas=self.controller(choice).chain.backup(later.alphas, weight),
            actions=choice.actions,
            upper=row_max(self.upper_values(later, weight)),
            informed=self.member.fast_informed(later.informed, weight),
        )
        return earlier, choice

    def interpolate(self, cost: Float[np.ndarray, " N"], informed: Float[np.ndarray, " S"]) -> None:
        """Set `mix` to combinations of a low `cost`. A state with no corner costs `informed`."""
        count = len(self)
        cost = np.append(cost, informed)
        corners = np.where(self.corner < 0, count + np.arange(len(informed)), self.corner)
        is_node = self.member.width[self.row_target] == 1
        sure = np.flatnonzero(is_node)
        parts = [(np.ones(len(sure)), sure, self.row_target[sure])]
        for block, patches in self._patches.items():
            nodes = self.nodes[block]
            own = corners[self.member.blocks[block]]
            known = Known.of(nodes, self.table(self.beliefs, block), own, cost)
            for patch in patches:
                parts += self._combinations(patch, known, is_node)
        shares, rows, columns = map(np.concatenate, zip(*parts, strict=True))
        whole = csr_array((shares, (rows, columns)), (len(is_node), len(cost)))
        whole.eliminate_zeros()
        nodes = whole[:, :count]
        states = whole[:, count:]
        self.mix = Interpolation(nodes, states, is_node & (np.diff(states.indptr) == 0))

    def _combinations(
        self, patch: Patch, known: Known, is_node: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The shares, rows and columns of `mix` for some points. It fills in their `is_node`."""
        may_pivot = len(known.corners) <= MOST_TO_PIVOT
        known = known.on(patch.states)
        for rows, points in patch.in_chunks(len(known.nodes)):
            points = np.pad(points, [(0, 0), (0, len(known.corners) - len(patch.states))])
            twin = known.twins(points, self._row_mark[rows])
            is_node[rows] = (twin >= 0) | (np.count_nonzero(points, axis=1) == 1)
            yield np.ones(len(rows))[twin >= 0], rows[twin >= 0], twin[twin >= 0]
            rows = rows[twin < 0]
            points = points[twin < 0]
            if may_pivot:
                columns, shares, is_sound = known.hull(points)
                own = np.repeat(rows[is_sound], shares.shape[1])
                yield shares[is_sound].ravel(), own, columns[is_sound].ravel()
                rows = rows[~is_sound]
                points = points[~is_sound]
            if len(rows):
                self.near[rows], share, rest = known.sawtooth(points, self.near[rows])
                i, j = np.nonzero(rest > 0)
                yield share, rows, self.near[rows]
                yield rest[i, j], rows[i], known.corners[j]


def distinct(table: Float[np.ndarray, "N W"]) -> Int[np.ndarray, " K"]:
    """The first of each group of rows that agree to 13 decimals."""
    rows = np.ascontiguousarray(table.round(13)).view(f"V{8 * table.shape[1]}")[:, 0]
    return np.sort(np.unique(rows, return_index=True)[1])


def _key(belief: Float[np.ndarray, " W"]) -> bytes:
    """Equal for beliefs that differ by rounding, but not for a 0 and a tiny probability."""
    mantissa, exponent = np.frexp(belief * (1 + 1e-7 / 3))
    return bytes(mantissa.round(11).tobytes() + exponent.tobytes())
