"""Tighten one large POMDP's bounds at the beliefs that matter.

As for small POMDPs, the gap at the start is a sum over rows, of discounted visits × the error of
interpolation, and the points of the rows with the largest shares become nodes. Visits follow the
best action by the upper bound, and also that by the lower bound, which is the one that is taken.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gril_jax._core._sparse import ranges
from gril_jax.planning._beliefs._backups import PULLS
from gril_jax.planning._beliefs._search import Budget
from gril_jax.planning._blocks._graph import (
    CALL,
    ENTRY,
    Bounds,
    Choice,
    Controller,
    Graph,
    on_one_thread,
)
from gril_jax.planning._blocks._member import Member, row_max

_IMPROVEMENTS = 2  # of the policy, in one round under a geometric discount
_GROWTH = 1.15  # of the number of nodes, in one round
_FLOW_STEPS = 64  # of a finite horizon, for which visits are counted
_MOVES = 3  # tries at a controller with its beliefs moved
_MOST_ALPHA_ENTRIES = 2**24  # of a `solution`
_EXPLORE = 0.2  # off policy, the share of visits that take any action


class _Flow(NamedTuple):
    """What each row contributes, for one visit to its node."""

    loss: Float[np.ndarray, " R"]  # what it adds to the gap
    flow: Float[np.ndarray, " R"]  # the visits that it passes on to the nodes that interpolate it


class BlockSearch:
    def __init__(self, member: Member, *, off_policy: bool = False) -> None:
        """`off_policy` says that beliefs which the plan does not lead to matter too."""
        self.graph = Graph(member)
        self.bounds = self.graph.trivial_bounds()
        self.weight = math.nan  # the λ for which `bounds` hold
        self._explore, self._roots = _EXPLORE * off_policy, len(member.width) if off_policy else 1
        self.most_cost, self.most_bytes = math.inf, 2.0**30  # of a backup; nodes stop there
        self._estimates = self.bounds.upper  # as costs for the next interpolation
        self._depth = 0  # how many steps of a finite horizon are swept

    def stationary(self, weight: float, precision: float, budget: Budget) -> None:
        """Refine for a geometric discount with λ = `weight`."""
        graph = self.graph
        if weight != self.weight:
            self.bounds, self.weight = graph.trivial_bounds(), weight
        settled = False  # whether the fast informed bound has converged

        def sweep_cost() -> float:
            """Of one sweep of each bound that makes no new choices."""
            entries = 2 * graph.mix.nnz + 10 * len(graph.near) + 12 * len(graph.cell)
            return 20 * CALL + ENTRY * entries

        def sweeps() -> int:
            return int(min(2 / weight, max(20, 2e9 / sweep_cost())))

        def solve() -> tuple[float, np.ndarray, Choice]:
            nonlocal settled
            if not settled:
                settled = self._lower_informed(weight, precision)
            for _ in range(_IMPROVEMENTS):
                choice = self._improve(weight, sweeps())
            upper, ceiling = self.bounds.upper, graph.ceiling(self.bounds.informed)
            for _ in range(sweeps()):
                q = graph.action_values(np.minimum(graph.mix @ upper, ceiling), weight)
                upper = np.minimum(upper, row_max(q))
            self.bounds, self._estimates = self.bounds._replace(upper=upper), upper
            choice = graph.choose(self.bounds.alphas, weight)
            steps = [self._step(self.bounds, choice, weight)] * min(sweeps(), _FLOW_STEPS)
            return self._gap(self.bounds), self._gap_shares(steps, np.eye(1, len(steps))[0]), choice

        def work() -> float:
            return (_IMPROVEMENTS + 3) * graph.cost() + sweeps() * sweep_cost()

        self._refine(solve, work, precision, budget)

    def finite(
        self, weights: np.ndarray, restarts: np.ndarray, precision: float, budget: Budget
    ) -> None:
        """Refine for steps with these λ_t. The gap at step t counts in proportion to `restarts[t]`.

        The trivial bounds hold at any step, so the first rounds sweep only a few steps. No round
        sweeps those that are discounted to well below `precision`.
        """
        graph, self.weight = self.graph, math.nan
        last = np.flatnonzero(restarts)[-1]
        left = np.cumprod(1 - weights[last:]) * np.ptp(graph.member.reward)
        steps_needed = min(last + 1 + int(np.sum(left > precision / 8)), len(weights))
        self._depth = min(steps_needed, 8)

        def solve() -> tuple[float, np.ndarray, Choice]:
            bounds, gap, total = graph.trivial_bounds(), 0.0, np.zeros(len(graph))
            steps: list[_Flow] = []
            for t in reversed(range(self._depth)):
                later, (bounds, choice) = bounds, graph.backup(bounds, weights[t])
                if t < _FLOW_STEPS:
                    steps.insert(0, self._step(later, choice, weights[t]))
                    total += bounds.upper
                gap = max(gap, self._gap(bounds) * (restarts[t] > 0))
            self.bounds, self._estimates = bounds, total / len(steps)
            self._depth = min(steps_needed, 2 * self._depth)
            return gap, self._gap_shares(steps, restarts), choice

        self._refine(solve, lambda: (1.3 * self._depth + 2) * graph.cost(), precision, budget)

    def controller(self, precision: float) -> tuple[Controller, Bounds]:
        """After `stationary`: one controller, and the bounds with its α-vectors.

        The search's own vectors may rely on successors that it has dropped, so no policy is sure to
        earn them. A controller that is greedy at each node's belief can earn much less, since other
        beliefs lead there too. So after the `PULLS`, a try is greedy at the mean of those.
        """
        graph, weight, (alphas, _, upper, informed) = self.graph, self.weight, self.bounds
        starts = graph.beliefs * max(self._explore, 1e-3) / len(graph)
        starts[: graph.first[1]] = graph.beliefs[: graph.first[1]]
        enough = np.sum(starts * alphas) - precision - (upper - graph.values(alphas))[0] / 20
        tried: list[tuple[float, Controller, np.ndarray]] = []
        while len(tried) < len(PULLS) + _MOVES and not (tried and tried[-1][0] >= enough):
            if (number := len(tried)) < len(PULLS):
                at, pull = graph, PULLS[number]
            else:
                before = tried[0 if number == len(PULLS) else -1][1]
                at, pull = graph.moved_to(before.visits(starts, weight)), 0.0
            found = at.controller(at.choose(alphas, weight, pull))
            values = found.value(alphas, weight)
            tried.append((np.sum(starts * values), found, values))
        _, found, values = max(tried, key=lambda x: x[0])
        return found, Bounds(values, found.actions, upper, informed)

    def solution(self, weight: float) -> tuple[np.ndarray, np.ndarray, float, int]:
        """As `Search.solution`. It keeps the start's vector, and those that follow some node."""
        graph, (flat, actions, upper, _) = self.graph, self.bounds
        kept = np.union1d(0, graph.choose(flat, weight).follow)
        kept = kept[: max(_MOST_ALPHA_ENTRIES // len(graph.corner), 1)]
        return np.array([graph.spread(flat, x) for x in kept]), actions[kept], upper[0], len(graph)

    @on_one_thread
    def _refine(
        self,
        solve: Callable[[], tuple[float, np.ndarray, Choice]],
        work: Callable[[], float],
        precision: float,
        budget: Budget,
    ) -> None:
        """Add nodes and `solve` again, until the gap at the roots is within `precision`."""
        graph, total, changed = self.graph, math.inf, False
        while True:
            before, depth = total, self._depth
            with budget.spend(work()):
                graph.interpolate(self._estimates)
                gap, shares, choice = solve()
            if gap <= precision or not budget.allows(_GROWTH**2 * work()):
                return
            total = float(np.sum(self.bounds.upper - graph.values(self.bounds.alphas)))
            full = graph.cost() > self.most_cost or graph.bytes > self.most_bytes
            more = 0 if full else max(int((_GROWTH - 1) * len(graph)), 32)
            added, changed = changed, self._expand(shares, choice, more) or depth < self._depth
            if not (changed or added) and total >= before * (1 - 1e-3):
                return

    def _lower_informed(self, weight: float, precision: float) -> bool:
        """Back the fast informed bound up, for a bounded work. Returns whether it has converged."""
        member, informed = self.graph.member, self.bounds.informed
        for _ in range(int(max(20, 1e10 / (20 * CALL + ENTRY * member.informed_cost)))):
            before = informed
            informed = np.minimum(informed, member.fast_informed(informed, weight))
            if settled := bool(np.max(before - informed) <= precision * weight / 4):
                break
        self.bounds = self.bounds._replace(informed=informed)
        return settled

    def _improve(self, weight: float, sweeps: int) -> Choice:
        """Evaluate the greedy controller. A node keeps the α-vector that is best at its belief."""
        graph, (best, actions, *_) = self.graph, self.bounds
        choice = graph.choose(best, weight)
        controller, alphas = graph.controller(choice), best
        for done in range(1, sweeps + 1):
            alphas = controller.backup(alphas, weight)
            if done.bit_count() == 1 or done == sweeps:
                better = graph.values(alphas - best) >= 0
                best = np.where(graph.for_entries(better), alphas, best)
                actions = np.where(better, choice.actions, actions)
        self.bounds = self.bounds._replace(alphas=best, actions=actions)
        return choice

    def _gap(self, bounds: Bounds) -> float:
        return float(np.max((bounds.upper - self.graph.values(bounds.alphas))[: self._roots]))

    def _step(self, later: Bounds, choice: Choice, weight: float) -> _Flow:
        graph = self.graph
        mixed, ceiling = graph.mix @ later.upper, graph.ceiling(later.informed)
        hopeful = graph.action_values(np.minimum(mixed, ceiling), weight).argmax(axis=1)
        taken = sum(graph.row_action == x[graph.row_node] for x in (hopeful, choice.actions)) / 2
        policy = (1 - self._explore) * taken + self._explore / graph.reward.shape[1]
        reach, interpolated = (1 - weight) * policy * graph.row_mass, mixed <= ceiling + 1e-14
        above = np.where(interpolated, graph.mix @ graph.values(later.alphas), ceiling)
        return _Flow(reach * np.maximum(above - choice.lower, 0), reach * interpolated)

    def _gap_shares(self, steps: list[_Flow], restarts: np.ndarray) -> Float[np.ndarray, " R"]:
        graph, back = self.graph, self.graph.mix.T
        visits, shares = np.zeros(len(graph)), np.zeros(len(graph.near))
        for (loss, flow), restart in zip(steps, restarts, strict=False):
            visits[0] += restart
            visits[: self._roots] += restart * self._explore / self._roots
            rows = visits[graph.row_node]
            visits, shares = back @ (rows * flow), shares + rows * loss
        return shares

    def _expand(self, shares: Float[np.ndarray, " R"], choice: Choice, more: int) -> bool:
        """Make nodes of up to `more` rows with the largest shares. Returns whether any was new."""
        graph, count, (alphas, actions, upper, informed) = self.graph, len(self.graph), self.bounds
        rows = np.argsort(-shares, kind="stable")[: 3 * more]
        rows = rows[shares[rows] > 1e-9 * shares.max()]
        blocks = graph.member.target[graph.row_link[rows]]
        nodes = graph.add(blocks, list(map(graph.point, blocks, rows)), more)
        moved = np.any((graph.near[rows] != nodes) & (nodes >= 0))
        graph.near[rows[nodes >= 0]] = nodes[nodes >= 0]

        # A new node starts with the bounds that its row had.
        source = rows[nodes >= count][np.unique(nodes[nodes >= count], return_index=True)[1]]
        like, mix = choice.follow[source], graph.mix[source]
        entries = ranges(graph.first[like], np.diff(graph.first)[like])
        lower = np.append(alphas, alphas[entries]), np.append(actions, actions[like])
        self.bounds = Bounds(*lower, np.append(upper, mix @ upper), informed)
        self._estimates = np.append(self._estimates, mix @ self._estimates)
        return bool(moved)
