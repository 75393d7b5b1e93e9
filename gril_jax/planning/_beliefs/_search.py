"""Grow a set of beliefs for each member until the bounds at its roots meet, or a budget ends."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from gril_jax._numerics._records import Array
from gril_jax._support import _limits
from gril_jax._support._timing import timed
from gril_jax.planning._beliefs._backups import Bounds, Graph, Pomdp
from gril_jax.planning._beliefs._rounds import (
    IMPROVEMENTS,
    Round,
    connected,
    finite_round,
    stationary_round,
    widest,
)

STANDARD_WORK = 6e10  # multiply-adds, as `Search.sweep_cost` counts them
_MOST_BELIEFS = 2**13


class Budget:
    """Allows rounds until `work` is spent or `seconds` have passed, on up to so many `beliefs`."""

    def __init__(
        self, *, work: float = math.inf, seconds: float = math.inf, beliefs: int = _MOST_BELIEFS
    ) -> None:
        self.beliefs, self._work, self._deadline = beliefs, work, time.monotonic() + seconds
        self._pace = self._compiling = 0.0

    @contextmanager
    def spend(self, cost: float) -> Iterator[None]:
        with timed() as seconds:
            yield
        self._work, self._pace = self._work - cost, seconds.running / cost
        self._compiling = max(self._compiling, seconds.compiling)

    def allows(self, cost: float, *, compiles: bool = False) -> bool:
        expected = self._pace * cost + compiles * self._compiling
        return cost <= self._work and time.monotonic() + expected <= self._deadline


class Search:
    """Each member's beliefs begin with the S corners and its start. Spare rows repeat a corner."""

    def __init__(self, model: Pomdp, start: Float[Array, "M S"], most: float = math.inf) -> None:
        """`most` limits the cost of one sweep, and so the number of beliefs."""
        self.model = model
        members, states = start.shape
        self.start = states  # the place of the start belief
        self.beliefs = np.concatenate([np.tile(np.eye(states), (members, 1, 1)), start[:, None]], 1)
        self.counts = np.full(members, states + 1)
        self.roots = np.zeros((members, states + 1))
        self.roots[:, self.start] = 1
        self._bounds = widest(model, self.beliefs)
        self._guide = self._bounds.upper.copy()
        self.weight = math.nan  # the one for which `_bounds` hold
        self._spread = 1e-3
        self.most = first = max(64, 2 ** (states + 16).bit_length())
        _limits.check_memory("planning", self._bytes(first), "use fewer members or states")
        while (
            self.most < _MOST_BELIEFS
            and self.sweep_cost(2 * self.most) <= most
            and self._bytes(2 * self.most) < 2**31
        ):
            self.most *= 2
        self.graph: Graph
        self.round: Round

    def sweep_cost(self, beliefs: int) -> float:
        members, actions, percepts, states, _ = self.model.joint.shape
        return float(members * beliefs * actions * percepts * (beliefs + states) * (states + 16))

    @property
    def gap(self) -> float:
        """The largest at any root."""
        return float(np.max(self.round.gap * (self.roots[:, : self.round.gap.shape[1]] > 0)))

    def stationary(self, weight: float, precision: float, budget: Budget) -> None:
        """Refine for a geometric discount with λ = `weight`."""
        if weight != self.weight:
            self._bounds, self.weight = widest(self.model, self.beliefs), weight

        def solve() -> Round:
            # A sweep that keeps its choices is about this much cheaper than one that makes them.
            cheaper = self.beliefs.shape[1] / self.beliefs.shape[2]
            sweeps = np.int32(
                min(4 / weight, max(2 * cheaper, 10, 10**9 / self.sweep_cost(len(self.roots[0]))))
            )
            found = stationary_round(
                self.model, self.graph, self._bounds, self.roots, weight, sweeps
            )
            self._bounds = jax.tree.map(np.array, found.bounds)
            return found

        self._refine(solve, 2 * IMPROVEMENTS, precision, budget)

    def finite(self, weights: Array, restarts: Array, precision: float, budget: Budget) -> None:
        """Refine for steps with these λ_t. See `finite_round`."""

        def solve() -> Round:
            return finite_round(self.model, self.graph, self.roots, weights, restarts)

        self._refine(solve, len(weights), precision, budget)

    def add_roots(self, beliefs: Sequence[Array], weights: Sequence[Array]) -> None:
        """Make the gap at these beliefs of each member matter too, as far as there is room."""
        for member, (points, weight) in enumerate(zip(beliefs, weights, strict=True)):
            top = np.full(len(points), self.model.reward[member].max())
            end = min(self.counts[member] + self.most // 4, self.most)
            places = self._add(member, points, top, top, end)
            np.add.at(self.roots[member], places[places >= 0], weight[places >= 0])

    def _refine(self, solve: Any, sweeps: int, precision: float, budget: Budget) -> None:
        def cost(beliefs: int) -> float:
            return (sweeps + min(2 * self.start, 30)) * self.sweep_cost(beliefs)

        gap, most = math.inf, min(self.most, budget.beliefs)
        while True:
            self._resize(size := self._capacity(count := int(self.counts.max())))
            # A little strict convexity makes mixtures take near beliefs where values are linear.
            guide = self._guide + self._spread * np.sum(self.beliefs**2, axis=-1)
            with budget.spend(cost(size)):
                self.graph = connected(self.model, self.beliefs, guide)
                self.round = jax.tree.map(np.array, solve())
            self._guide, before, gap = self.round.guide.copy(), gap, self.gap
            self._spread = min(max(gap, 1e-9), 1e-2)
            if gap <= precision or not budget.allows(cost(size)):
                return
            more = max(count // 4, 16)
            larger = self._capacity(count + more)
            if larger > size and not budget.allows(2 * cost(larger), compiles=True):
                most = min(most, size)
            if not self._expand(more, most) and gap > before * (1 - 1e-3):
                return

    def _expand(self, more: int, most: int) -> bool:
        """Add up to `more` of the outcomes most to blame, in each member."""
        counts, graph = self.counts.copy(), jax.tree.map(np.asarray, self.graph)
        for member, blame in enumerate(self.round.blame):
            ranked = np.argsort(-blame, axis=None, kind="stable")[: 8 * more]
            ranked = ranked[blame.ravel()[ranked] > 1e-6 * blame.max()]
            row = (member, *np.unravel_index(ranked, blame.shape))
            total = graph.after[row].sum(axis=-1, keepdims=True)
            nodes, shares = graph.mixture.nodes[row], graph.mixture.shares[row] / total
            guide, upper = (
                np.sum(shares * x[member][nodes], -1) for x in (self._guide, self._bounds.upper)
            )
            self._add(
                member, graph.after[row] / total, guide, upper, min(counts[member] + more, most)
            )
        return bool(np.any(self.counts > counts))

    def _add(self, member: int, points: Array, guide: Array, upper: Array, end: int) -> Array:
        """Add new points until the member has `end`. Returns the place of each point, or −1."""
        count = int(self.counts[member])
        known = {belief_key(belief): i for i, belief in enumerate(self.beliefs[member, :count])}
        places = np.full(len(points), -1)
        for i, point in enumerate(points):
            if (key := belief_key(point)) not in known and count < end:
                self._resize(self._capacity(count + 1))
                self.beliefs[member, count], self._guide[member, count] = point, guide[i]
                self._bounds.upper[member, count] = upper[i]
                known[key], count = count, count + 1
            places[i] = known.get(key, -1)
        self.counts[member] = count
        return places

    def _capacity(self, count: int) -> int:
        """Few sizes are used, since each is compiled."""
        size = 64 if count <= 64 else max(256, 2 ** (count - 1).bit_length())
        return min(size, self.most)

    def _resize(self, size: int) -> None:
        spare = np.zeros(max(size - self.beliefs.shape[1], 0), int)
        if len(spare):
            alphas, actions, upper, informed = self._bounds
            tables = (self.beliefs, self._guide, alphas, actions, upper)
            self.beliefs, self._guide, *rows = (np.concatenate([x, x[:, spare]], 1) for x in tables)
            self._bounds = Bounds(rows[0], rows[1], rows[2], informed)
            self.roots = np.pad(self.roots, ((0, 0), (0, len(spare))))

    def _bytes(self, beliefs: int) -> int:
        members, actions, percepts, states, _ = self.model.joint.shape
        return int(members * beliefs * (80 * actions * percepts * states + 16 * beliefs))


def belief_key(belief: Array) -> bytes:
    """Equal for beliefs that differ by rounding, but not for a 0 and a tiny probability."""
    mantissa, exponent = np.frexp(belief * (1 + 1e-7 / 3))
    return bytes(mantissa.round(11).tobytes() + exponent.tobytes())
