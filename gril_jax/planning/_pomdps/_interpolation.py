"""Write a belief as a convex combination of known beliefs whose cost is low.

The optimal value is convex at any step and under any discount. So any such combination of upper
bounds is an upper bound, and the choice among them only makes it tighter.

The sawtooth rule takes as much as it can of the single best belief, and corners for the rest. That
is the first pivot of the simplex method, which goes on down to the lower convex hull. The hull's
error falls with the square of the beliefs' spacing, and the sawtooth's only linearly.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array

MOST_TO_PIVOT = 16  # states. With more, too many pivots are needed to gain much
ROUNDING = 3e-11  # beliefs that differ by no more count as equal
LEAST_GAIN = 1e-13  # of a pivot
_POWER = 16  # of the norm that stands in for a maximum in `Known.sawtooth`


class Simplex(NamedTuple):
    """A point as Σ `shares` × the beliefs at the indices `nodes`. The first W beliefs are corners.

    Its arrays are NumPy's in the search, and JAX's in a run.
    """

    nodes: Int[Array, "*rows W"]
    shares: Float[Array, "*rows W"]
    inverse: Float[Array, "*rows W W"]  # of the matrix whose columns are those beliefs

    @classmethod
    def of_corners(cls, points: Float[Array, "*rows W"]) -> "Simplex":
        xp = points.__array_namespace__()
        width = points.shape[-1]
        nodes = xp.broadcast_to(xp.arange(width, dtype=xp.int32), points.shape)
        return cls(nodes, points, xp.broadcast_to(xp.eye(width), (*points.shape, width)))

    @property
    def most_pivots(self) -> int:
        return 3 * self.shares.shape[-1] + 12

    def plane(self, cost: Float[Array, " N"]) -> Float[Array, "*rows W"]:
        """The linear function that has the `cost` of each of the nodes."""
        return (cost[self.nodes][..., None, :] @ self.inverse)[..., 0, :]

    def entered(self, node: Int[Array, "*rows"], beliefs: Float[Array, "N W"]) -> "Simplex":
        """One pivot: add as much of `node` as keeps all shares ≥ 0."""
        xp = self.shares.__array_namespace__()
        direction = (self.inverse @ beliefs[node][..., None])[..., 0]
        room = xp.where(direction > 1e-13, self.shares / xp.maximum(direction, 1e-13), xp.inf)
        first = xp.argmin(room, axis=-1, keepdims=True)
        amount, pivot = (xp.take_along_axis(x, first, axis=-1) for x in (room, direction))
        leaving = xp.cumsum(xp.ones_like(self.nodes), axis=-1) == first + 1
        row = xp.take_along_axis(self.inverse, first[..., None], axis=-2) / pivot[..., None]
        return Simplex(
            nodes=xp.where(leaving, node[..., None], self.nodes).astype(xp.int32),
            shares=xp.where(leaving, amount, xp.maximum(self.shares - amount * direction, 0)),
            inverse=self.inverse - (direction - leaving)[..., None] * row,
        )

    def gives(
        self, points: Float[Array, "*rows W"], beliefs: Float[Array, "N W"]
    ) -> Bool[Array, "*rows"]:
        """Whether it is still the `points`, after the rounding of its pivots."""
        mixed = (self.shares[..., None, :] @ beliefs[self.nodes])[..., 0, :]
        return abs(mixed - points).sum(axis=-1) < ROUNDING


def largest_share(
    points: Float[Array, "..."], beliefs: Float[Array, "..."], axis: int = -1
) -> Array:
    """The largest multiple of each belief that fits under its point. The states are on `axis`."""
    xp = points.__array_namespace__()
    return xp.where(beliefs > points, points / xp.maximum(beliefs, 1e-300), 1).min(axis=axis)


def mark_terms(probabilities: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Summed over a belief, they give a number by which to find its twin."""
    logs = np.log(probabilities, out=np.zeros(probabilities.shape), where=probabilities > 0)
    return (logs - (probabilities > 0)) * np.sin(1 + places)


@dataclass(frozen=True)
class Known:
    """The nodes of one block, for the search. Nodes and corners are indices into `cost`."""

    nodes: Int[np.ndarray, " N"]
    beliefs: Float[np.ndarray, "N W"]
    corners: Int[np.ndarray, " W"]
    cost: Float[np.ndarray, " C"]
    gain: Float[np.ndarray, " N"]  # how far a node's cost is below that of its corners
    marks: Float[np.ndarray, " N"]
    sizes: Int[np.ndarray, " N"]  # of each belief's support

    @classmethod
    def of(
        cls, nodes: np.ndarray, beliefs: np.ndarray, corners: np.ndarray, cost: np.ndarray
    ) -> "Known":
        gain = np.maximum(beliefs @ cost[corners] - cost[nodes], 0)
        marks = mark_terms(beliefs, np.arange(len(corners))).sum(axis=1)
        return cls(nodes, beliefs, corners, cost, gain, marks, np.count_nonzero(beliefs, axis=1))

    def on(self, states: Int[np.ndarray, " V"]) -> "Known":
        """For points that have only these `states`. One more state stands for all the others."""
        if len(states) == len(self.corners):
            return self
        inside = self.beliefs[:, states]
        beliefs = np.column_stack([inside, np.count_nonzero(inside, axis=1) < self.sizes])
        return replace(self, beliefs=beliefs, corners=np.append(self.corners[states], 0))

    def twins(self, points: Float[np.ndarray, "R W"], marks: np.ndarray) -> Int[np.ndarray, " R"]:
        """The node that each point is, or −1."""
        order = self._by_mark
        twin = order.take(np.searchsorted(self.marks, marks - 1e-9, sorter=order), mode="clip")
        is_twin = np.all(np.abs(points - self.beliefs[twin]) <= ROUNDING * points, axis=1)
        return np.where(is_twin, self.nodes[twin], -1)

    def sawtooth(
        self, points: Float[np.ndarray, "R W"], before: Int[np.ndarray, " R"]
    ) -> tuple[Int[np.ndarray, " R"], Float[np.ndarray, " R"], Float[np.ndarray, "R W"]]:
        """Each point's node, that node's share, and the rest. It is no worse than that `before`.

        The share is 1 / max(belief / point). With a norm in place of that maximum, all pairs are
        one product of matrices. The clipping keeps it finite.
        """
        inverse = 1 / np.where(points > 0, points.clip(1e-12), 1e-15)
        for _ in range(_POWER.bit_length() - 1):
            inverse *= inverse
        useful, powers = self._powers
        old = np.searchsorted(self.nodes, before)
        new = useful[np.argmin(inverse @ powers.T, axis=1)]
        kept, share = (largest_share(points, self.beliefs[x]) for x in (old, new))
        is_better = share * self.gain[new] >= kept * self.gain[old]
        near = np.where(is_better, new, old)
        share = np.where(is_better, share, kept)
        return self.nodes[near], share, points - share[:, None] * self.beliefs[near]

    @np.errstate(all="ignore")  # a pivot may be too small, which `gives` then shows
    def hull(
        self, points: Float[np.ndarray, "R W"]
    ) -> tuple[Int[np.ndarray, "R W"], Float[np.ndarray, "R W"], Bool[np.ndarray, " R"]]:
        """The nodes and shares of each point's cheapest combination, and whether it is sound."""
        known = np.append(self.corners, self.nodes)
        beliefs = np.vstack([np.eye(len(self.corners)), self.beliefs])
        cost = self.cost[known]
        simplex = Simplex.of_corners(points)
        final = Simplex(simplex.nodes.copy(), points.copy(), simplex.inverse)
        # A belief with a state that the point lacks can have no share.
        lacking = None if points.all() else (points == 0) @ beliefs.T > 0
        table = np.vstack([beliefs.T, -cost])
        rows = np.arange(len(points))
        for _ in range(simplex.most_pivots):
            gains = np.column_stack([simplex.plane(cost), np.ones(len(rows))]) @ table
            if lacking is not None:
                gains[lacking[rows]] = 0
            node = gains.argmax(axis=1)
            goes_on = gains[np.arange(len(rows)), node] > LEAST_GAIN
            if not len(rows := rows[goes_on]):
                break
            simplex = Simplex(*(x[goes_on] for x in simplex)).entered(node[goes_on], beliefs)
            final.nodes[rows] = simplex.nodes
            final.shares[rows] = simplex.shares
        return (
            known[final.nodes],
            np.asarray(final.shares),
            np.asarray(final.gives(points, beliefs)),
        )

    @cached_property
    def _by_mark(self) -> Int[np.ndarray, " N"]:
        return np.argsort(self.marks)

    @cached_property
    def _powers(self) -> tuple[Int[np.ndarray, " K"], Float[np.ndarray, "K W"]]:
        """The nodes that have a gain, and their side of the product in `sawtooth`."""
        useful = np.union1d(0, np.flatnonzero(self.gain))
        beliefs = self.beliefs[useful]
        gain = self.gain[useful]
        scale = np.maximum(gain / max(gain.max(), 1e-300), 1e-4)
        clipped = beliefs.clip(1e-12)
        return useful, np.where(beliefs > 0, clipped * (clipped / scale[:, None]) ** _POWER, 0)
