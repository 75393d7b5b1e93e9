"""A growing set of one member's beliefs, and the backups of both bounds over it.

A *node* is a belief, with one α-vector and one upper bound. A *row* is a node and a link of
positive probability, and its *point* is the belief that follows. The nodes' vectors differ in
length, and are kept end to end in flat arrays.

Node b is the uniform belief over block b, but node 0 is the start. Each state that can be arrived
in has a node that is sure of it, its *corner*, so every point has an interpolation.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from threadpoolctl import ThreadpoolController

from gril_jax._core._sparse import offsets, ranges
from gril_jax.planning._beliefs._backups import nearness
from gril_jax.planning._beliefs._search import STANDARD_WORK, belief_key
from gril_jax.planning._blocks._member import Member, check_room, row_max
from gril_jax.planning._plan import EPS

_CHUNK = 2**17  # pairs of a point and a node compared at once, sized to fit the CPU's cache
_POWER = 16  # of the norm that stands in for a maximum in `_nearest`
# The costs of an entry of a sparse product and of a call of NumPy, as `STANDARD_WORK` counts.
ENTRY, CALL = 20, 40_000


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
    """A finite-state controller with one state for each node, as a chain over the flat entries."""

    actions: Int[np.ndarray, " N"]
    reward: Float[np.ndarray, " K"]
    moves: csr_array

    def backup(self, alphas: Float[np.ndarray, " K"], weight: float) -> Float[np.ndarray, " K"]:
        return weight * self.reward + (1 - weight) * (self.moves @ alphas)

    def value(self, alphas: Float[np.ndarray, " K"], weight: float) -> Float[np.ndarray, " K"]:
        """A lower bound on its values, by backups from `alphas`. No further backup lowers it."""
        for _ in range(self._sweeps(30 / weight)):
            before, alphas = alphas, self.backup(alphas, weight)
            change = np.where(
                np.abs(alphas - before) > 4 * EPS * np.abs(alphas), alphas - before, 0
            )
            if np.abs(change).max() <= 1e-9 * weight:
                break
        return alphas + change.min(initial=0) * (1 - weight) / weight  # as it could still fall

    def visits(self, starts: Float[np.ndarray, " K"], weight: float) -> Float[np.ndarray, " K"]:
        """About the discounted number of visits to each node and state."""
        found, back = starts, self.moves.T
        for _ in range(self._sweeps(2 / weight)):
            found = starts + (1 - weight) * (back @ found)
        return found

    def _sweeps(self, wanted: float) -> int:
        cost = 10 * CALL + ENTRY * (self.moves.nnz + 8 * len(self.reward))
        return int(min(wanted, max(STANDARD_WORK / cost, 1000)))


class Graph:
    def __init__(self, member: Member) -> None:
        self.member, widths = member, member.width
        self._clear()
        blocks = np.repeat(np.arange(len(widths)), widths)
        states, cells = np.unique(member.state[widths[0] :], return_index=True)
        cells += widths[0]
        sizes = widths[blocks[cells]]
        self._check_corners(blocks[cells], np.diff(member.any_move.indptr)[cells])
        corners = np.zeros(sizes.sum())
        corners[offsets(sizes)[:-1] + cells - member.first_cell[blocks[cells]]] = 1
        beliefs = [member.start[member.blocks[0]], *(np.full(x, 1 / x) for x in widths[1:])]
        beliefs += np.split(corners, np.cumsum(sizes)[:-1])
        nodes = self.add(np.append(np.arange(len(widths)), blocks[cells]), beliefs, len(beliefs))
        self.corner = np.zeros(len(member.start), int)
        self.corner[states] = nodes[len(widths) :]
        self.interpolate(np.zeros(len(self)))

    def _clear(self) -> None:
        widths, none = self.member.width, np.zeros(0, int)
        self.block, self.cell, self.beliefs = none, none, np.zeros(0)  # the last two are flat
        self.reward = np.zeros((0, self.member.reward.shape[1]))  # of each node and action
        self.row_node, self.row_link, self.row_mass = none, none, np.zeros(0)
        self.near = none  # the node that each row's interpolation uses
        self.rows, self.points = [none for _ in widths], [np.zeros((0, x)) for x in widths]
        self._known: dict[tuple[int, bytes], int] = {}

    def moved_to(self, weights: Float[np.ndarray, " K"]) -> "Graph":
        """The same nodes with beliefs in proportion to `weights`. It has no upper bound."""
        moved, sums = copy.copy(self), np.add.reduceat(weights, self.first[:-1])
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
        nodes, new = np.full(len(blocks), -1), list[int]()
        for i, (block, belief) in enumerate(zip(blocks.tolist(), beliefs, strict=True)):
            if (key := (block, belief_key(belief))) not in self._known and len(new) < most:
                self._known[key] = len(self._known)
                new.append(i)
            nodes[i] = self._known.get(key, -1)
        if new:
            self._append(blocks[new], np.concatenate([beliefs[i] for i in new]))
        return nodes

    def _append(self, blocks: np.ndarray, beliefs: np.ndarray) -> None:
        member, widths = self.member, self.member.width
        cells, first = ranges(member.first_cell[blocks], widths[blocks]), offsets(widths[blocks])
        new = csr_array((beliefs, cells, first), (len(blocks), len(member.state)), copy=True)
        new.eliminate_zeros()
        after = (new @ member.any_move).tocoo()
        link, links = member.link_of[after.col], len(member.target)
        keys, row = np.unique(after.row.astype(int) * links + link, return_inverse=True)
        mass, target = np.bincount(row, after.data), member.target[keys % links]

        # Lay the points out by target, so that each block's are one table.
        order = np.argsort(target, kind="stable")
        starts = offsets(widths[target[order]])
        points, place = np.zeros(starts[-1]), starts[np.argsort(order)]
        points[place[row] + after.col - member.first_column[link]] = after.data / mass[row]
        ends = np.searchsorted(target[order], np.arange(len(widths) + 1))
        for b in np.unique(target):
            table = points[starts[ends[b]] : starts[ends[b + 1]]].reshape(-1, widths[b])
            self.points[b] = np.vstack([self.points[b], table])
            self.rows[b] = np.append(self.rows[b], len(self.near) + order[ends[b] : ends[b + 1]])

        self.row_node = np.append(self.row_node, len(self) + keys // links)
        self.row_link = np.append(self.row_link, keys % links)
        self.row_mass, self.near = np.append(self.row_mass, mass), np.append(self.near, target)
        self.row_action = member.link_action[self.row_link]
        self.row_choice = self.row_node * member.reward.shape[1] + self.row_action
        self.reward = np.vstack([self.reward, new @ member.reward[member.state]])
        self.block, self.cell = np.append(self.block, blocks), np.append(self.cell, cells)
        self.beliefs, self.first = np.append(self.beliefs, beliefs), offsets(widths[self.block])
        counts = np.bincount(self.block, minlength=len(widths))
        self.nodes = np.split(np.argsort(self.block, kind="stable"), np.cumsum(counts)[:-1])

    def table(self, flat: np.ndarray, block: int) -> np.ndarray:
        """The vectors of a block's nodes, as rows."""
        return flat[self.first[self.nodes[block], None] + np.arange(self.member.width[block])]

    def spread(self, alphas: Float[np.ndarray, " K"], node: int) -> Float[np.ndarray, " S"]:
        """A node's α-vector over all states. Outside its block, any plan earns the least reward."""
        found = np.full(len(self.corner), self.member.reward.min())
        found[self.member.blocks[self.block[node]]] = alphas[
            self.first[node] : self.first[node + 1]
        ]
        return found

    def point(self, block: int, row: int) -> np.ndarray:
        return self.points[block][np.searchsorted(self.rows[block], row)]

    def values(self, alphas: Float[np.ndarray, " K"]) -> Float[np.ndarray, " N"]:
        """Each node's α-vector at its own belief."""
        return np.add.reduceat(alphas * self.beliefs, self.first[:-1])

    def for_entries(self, of_nodes: np.ndarray) -> np.ndarray:
        return np.repeat(of_nodes, np.diff(self.first))

    def cost(self) -> float:
        """The work of one `backup`."""
        member, rows = self.member, np.array([len(x) for x in self.rows])
        pairs = rows @ (np.bincount(self.block) * (member.width + 16)) / 2
        entries = 12 * self._branches(self.block) + rows @ (member.width / 2 + 30) + self.mix.nnz
        fixed = CALL * (16 * len(rows) + 150)
        return float(fixed + ENTRY * (entries + member.informed_cost) + pairs)

    @property
    def bytes(self) -> float:
        """About the most memory that a backup and an interpolation take."""
        tables = 16 * sum(x.size for x in self.points) + 60 * self._branches(self.block)
        return tables + 60 * self.mix.nnz + 80 * len(self.cell) + 200 * len(self.near)

    def _branches(self, blocks: np.ndarray) -> float:
        """About how many branches a controller has whose nodes are in these `blocks`."""
        branches = np.diff(self.member.any_move.indptr[self.member.first_cell])
        return float(branches[blocks].sum() / self.reward.shape[1])

    def trivial_bounds(self) -> Bounds:
        """Under any discount: the worst case of repeating one action, and the best reward."""
        reward = self.member.reward
        actions = np.full(len(self), reward.min(axis=0).argmax())
        upper, informed = np.full(len(self), reward.max()), np.full(reward.shape, reward.max())
        return Bounds(np.full(len(self.cell), self.member.floor), actions, upper, informed)

    def action_values(
        self, later: Float[np.ndarray, " R"], weight: float
    ) -> Float[np.ndarray, "N A"]:
        """Q at each node, from the value of each row's point one step `later`."""
        sums = np.bincount(self.row_choice, self.row_mass * later, self.reward.size)
        return weight * self.reward + (1 - weight) * sums.reshape(self.reward.shape)

    @on_one_thread
    def choose(self, alphas: Float[np.ndarray, " K"], weight: float, pull: float = 0.0) -> Choice:
        follow, lower = np.zeros(len(self.near), int), np.zeros(len(self.near))
        for block in range(1, len(self.rows)):
            table = self.table(alphas, block)
            table += pull and pull * nearness(self.table(self.beliefs, block))
            kept = distinct(table)  # most nodes share their α-vector with others
            nodes, table = self.nodes[block][kept], table[kept]
            for rows, points in self._chunks(block, len(nodes)):
                values = points @ table.T
                best = values.argmax(axis=1)
                follow[rows], lower[rows] = nodes[best], values[np.arange(len(best)), best]
        q = self.action_values(lower, weight)
        top = row_max(q)[:, None]
        return Choice(np.argmax(q >= top - 1e-14 * (1 + np.abs(top)), axis=1), follow, lower)

    def controller(self, choice: Choice) -> Controller:
        """After an outcome that its belief rules out, a node follows its block's first node."""
        member, actions = self.member, self.for_entries(choice.actions)
        usual, of_first = member.target.copy(), self.row_node < len(self.rows)
        usual[self.row_link[of_first]] = choice.follow[of_first]
        own = self.block * self.reward.shape[1] + choice.actions
        first, count = member.first_link[own], np.diff(member.first_link)[own]
        links, shift = ranges(first, count), offsets(count)[:-1] - first
        follow, taken = usual[links], self.row_action == choice.actions[self.row_node]
        follow[shift[self.row_node[taken]] + self.row_link[taken]] = choice.follow[taken]

        moves = member.moves[self.cell * self.reward.shape[1] + actions]
        slot = np.repeat(shift, np.diff(moves.indptr[self.first])) + member.link_of[moves.indices]
        columns = moves.indices + (self.first[follow] - member.first_column[links])[slot]
        chain = csr_array((moves.data, columns, moves.indptr), (len(actions),) * 2)
        return Controller(choice.actions, member.reward[member.state[self.cell], actions], chain)

    def ceiling(self, informed: Float[np.ndarray, "S A"]) -> Float[np.ndarray, " R"]:
        """The fast informed bound at each row's point."""
        found = np.zeros(len(self.near))
        for rows, points, states in zip(self.rows, self.points, self.member.blocks, strict=True):
            found[rows] = (informed[states].T @ points.T).max(axis=0)
        return found

    @on_one_thread
    def backup(self, later: Bounds, weight: float) -> tuple[Bounds, Choice]:
        """Both bounds at step t from those at t + 1, where λ_t is `weight`."""
        choice = self.choose(later.alphas, weight)
        upper = np.minimum(self.mix @ later.upper, self.ceiling(later.informed))
        earlier = Bounds(
            alphas=self.controller(choice).backup(later.alphas, weight),
            actions=choice.actions,
            upper=row_max(self.action_values(upper, weight)),
            informed=self.member.fast_informed(later.informed, weight),
        )
        return earlier, choice

    def interpolate(self, cost: Float[np.ndarray, " N"]) -> None:
        """Set `mix`, which has each row's point as a convex combination of nodes of a low `cost`.

        By the sawtooth rule, it takes as much as it can of one node, and corners for the rest.
        """
        parts = []
        for block in range(1, len(self.rows)):
            nodes, corners = self.nodes[block], self.corner[self.member.blocks[block]]
            beliefs = self.table(self.beliefs, block)
            gain = np.maximum(beliefs @ cost[corners] - cost[nodes], 0)
            useful = np.union1d(0, np.flatnonzero(gain))
            powers = _powers(beliefs[useful], gain[useful])
            for rows, points in self._chunks(block, len(useful)):
                old, new = np.searchsorted(nodes, self.near[rows]), useful[_nearest(points, powers)]
                kept, share = _share(points, beliefs[old]), _share(points, beliefs[new])
                better = (share * gain[new] >= kept * gain[old]) & (kept < 1 - 1e-9)
                near, share = np.where(better, new, old), np.where(better, share, kept)
                self.near[rows] = nodes[near]
                rest = points - share[:, None] * beliefs[near]
                i, j = np.nonzero(rest > 0)
                parts += [(share, rows, nodes[near]), (rest[i, j], rows[i], corners[j])]
        shares, rows, nodes = map(np.concatenate, zip(*parts, strict=True))
        self.mix = csr_array((shares, (rows, nodes)), (len(self.near), len(self)))

    def _chunks(self, block: int, nodes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows, points = self.rows[block], self.points[block]
        size = max(_CHUNK // max(nodes, points.shape[1]), 64)
        return ((rows[i : i + size], points[i : i + size]) for i in range(0, len(rows), size))


def distinct(table: Float[np.ndarray, "N W"]) -> Int[np.ndarray, " K"]:
    """The first of each group of rows that agree to 13 decimals."""
    rows = np.ascontiguousarray(table.round(13)).view(f"V{8 * table.shape[1]}")[:, 0]
    return np.sort(np.unique(rows, return_index=True)[1])


def _share(
    points: Float[np.ndarray, "R W"], beliefs: Float[np.ndarray, "R W"]
) -> Float[np.ndarray, " R"]:
    """The largest multiple of each belief that fits under its point."""
    with np.errstate(over="ignore"):
        return np.divide(points, beliefs, np.ones_like(points), where=beliefs > 0).min(axis=1)


def _powers(beliefs: Float[np.ndarray, "N W"], gain: Float[np.ndarray, " N"]) -> np.ndarray:
    scale = np.maximum(gain / max(gain.max(), 1e-300), 1e-4)[:, None]
    return np.where(beliefs > 0, beliefs.clip(1e-12) * (beliefs.clip(1e-12) / scale) ** _POWER, 0)


def _nearest(points: Float[np.ndarray, "R W"], powers: Float[np.ndarray, "N W"]) -> np.ndarray:
    """For each point, a node whose `_share` × gain is about the largest.

    The share is 1 / max(belief / point). With a norm in place of that maximum, all pairs are one
    product of matrices. The clipping keeps it finite, and the bounds hold whatever is chosen.
    """
    inverse = 1 / np.where(points > 0, points.clip(1e-12), 1e-15)
    for _ in range(_POWER.bit_length() - 1):
        inverse *= inverse
    return np.argmin(inverse @ powers.T, axis=1)
