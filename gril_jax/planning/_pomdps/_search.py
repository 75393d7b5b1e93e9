"""Tighten one POMDP's bounds at the beliefs that matter.

The upper bound begins as the underlying MDP's. That MDP's policy also lays trails of beliefs, so
that the lower bound finds a distant reward at once.

From then on, the gap at the start is a sum over rows, of discounted visits × the error of
interpolation, and the points of the rows with the largest shares become nodes. Visits follow the
best action by the upper bound, and also that by the lower bound, which is the one that is taken.
"""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gril_jax._base import _progress
from gril_jax._base._sparse import ranges
from gril_jax.planning._pomdps._chains import FEW_STATES, Chain, Decisions, row_max
from gril_jax.planning._pomdps._graph import (
    CALL,
    ENTRY,
    NARROW,
    Bounds,
    Choice,
    Controller,
    Graph,
    on_one_thread,
)
from gril_jax.planning._pomdps._interpolation import MOST_TO_PIVOT
from gril_jax.planning._pomdps._member import Member
from gril_jax.planning._pomdps._trails import Stop, backed_up, trail

STANDARD_WORK = 6e10  # multiply-adds, which take a few seconds
_IMPROVEMENTS = 2  # of the policy, in one round under a geometric discount
_GROWTH = 1.15  # of the number of nodes, in one round
_MOST_SWEEPS = 500  # in one round
_FLOW_STEPS = 64  # for which visits are counted
_TRAIL_NODES = 2**10  # the most that one trail adds
_TRAIL_GAIN, _TRAIL_FAILURES = 0.005, 3  # trails go on until so many in a row close less of the gap
# A controller's node has a plan that is made for its own belief, and may earn nothing far from it.
# So if the greedy controller falls short, near nodes are favoured, with each of these weights.
_PULLS = (0.0, 1e-6, 1e-3)
_MOVES = 3  # tries at a controller with its beliefs moved
_TRIM = 1e-3  # of a belief's largest probability, or less once the gap is smaller
_MOST_ALPHA_ENTRIES = 2**24  # of a `solution`
_EXPLORE = 0.2  # off policy, the share of visits that take any action


class Budget:
    """Allows rounds until `work` is spent or `seconds` have passed."""

    def __init__(self, *, work: float = math.inf, seconds: float = math.inf) -> None:
        self._work = work
        self._deadline = time.monotonic() + seconds
        self._spent = self._seconds_per_work = 0.0

    @contextmanager
    def spend(self, cost: Callable[[], float]) -> Iterator[None]:
        """Count the work within, whose `cost` is asked at its end, beside what it spends itself."""
        began = time.monotonic()
        before = self._spent
        yield
        self._spent += cost()
        self._seconds_per_work = (time.monotonic() - began) / (self._spent - before)

    def allows(self, cost: float) -> bool:
        end = time.monotonic() + self._seconds_per_work * cost
        return self._spent + cost <= self._work and end <= self._deadline


class Room(NamedTuple):
    """A graph stops growing once it reaches one of these."""

    cost: float = math.inf  # of a backup
    bytes: float = 2.0**30
    nodes: float = math.inf

    def left(self, graph: Graph) -> float:
        """About how many more nodes fit."""
        share = min(self.cost / graph.cost(), self.bytes / graph.bytes)
        return max(min(share * len(graph), self.nodes) - len(graph), 0)


class _Flow(NamedTuple):
    """What each row contributes, for one visit to its node."""

    loss: Float[np.ndarray, " R"]  # what it adds to the gap
    flow: Float[np.ndarray, " R"]  # the visits that it passes on to the nodes that interpolate it


class _Round(NamedTuple):
    gap: float  # the largest at a root
    shares: Float[np.ndarray, " R"]  # of the gap
    choice: Choice


class Search:
    def __init__(self, member: Member, *, off_policy: bool = False) -> None:
        """`off_policy` says that beliefs which the plan does not lead to matter too."""
        self.graph = Graph(member)
        self.room = Room()
        self.bounds = self.graph.first_bounds()
        self.weight = math.nan  # the λ for which `bounds` hold
        self.gap = math.inf  # after the last round
        self._explore = _EXPLORE * off_policy
        self._roots = len(member.width if off_policy else member.starts)  # the nodes that count
        self._estimates = self.bounds.upper  # as costs for the next interpolation
        self._choice: Choice | None = None  # of the last round
        self._depth = 0  # how many steps of a finite horizon are swept
        self._rng = np.random.default_rng(0)

    def continued(self) -> "Search":
        """A copy, to be refined further for the beliefs that the start leads to."""
        member = self.graph.member
        search = copy.deepcopy(self, {id(member): member})
        search._explore = 0.0
        search._roots = len(member.starts)
        return search

    def stationary(self, weight: float, precision: float, budget: Budget) -> None:
        """Refine for a geometric discount with λ = `weight`."""
        graph = self.graph
        revealed = self.graph.member.revealed_q(weight)
        earlier = self._choice
        self.bounds = graph.first_bounds(revealed)
        self.weight = weight
        self._estimates = self.bounds.upper
        settled = False

        def sweep_cost() -> float:
            """Of one sweep of each bound that makes no new choices."""
            entries = 2 * graph.mix_size + 10 * len(graph.near) + 12 * len(graph.cell)
            return 20 * CALL + ENTRY * entries

        def sweeps() -> int:
            return int(min(2 / weight, _MOST_SWEEPS, max(20, 2e9 / sweep_cost())))

        def solve(rounds: int) -> _Round:
            nonlocal settled
            settled = settled or self._tighten_informed(precision)
            if rounds == 1:
                self._try(self._hopeful(revealed), sweeps())
                if earlier:  # the best controller of the last stage is a good start
                    self._try(earlier, sweeps())
                self._try(graph.choose(self.bounds.alphas, weight), sweeps())
            if rounds.bit_count() == 1:
                self._follow_trails(revealed, precision, budget, is_first=rounds == 1)
            self._interpolate()
            choice = self._improve(sweeps())
            self._tighten_upper(sweeps())
            steps = [self._step(self.bounds, choice, weight)] * min(sweeps(), _FLOW_STEPS)
            shares = self._gap_shares(steps, np.eye(1, len(steps))[0])
            return _Round(self._gap(self.bounds), shares, choice)

        def work() -> float:
            needed = sweeps() if len(graph.cell) > FEW_STATES else 20  # or they are solved for
            return (_IMPROVEMENTS + 3) * graph.cost() + needed * sweep_cost()

        self._refine(solve, work, precision, budget)

    def finite(
        self, weights: np.ndarray, restarts: np.ndarray, precision: float, budget: Budget
    ) -> None:
        """Refine for steps with these λ_t. The gap at step t counts in proportion to `restarts[t]`.

        The underlying MDP bounds the later steps, so the first rounds sweep only a few. No round
        sweeps those that are discounted to well below `precision`.
        """
        graph = self.graph
        member = self.graph.member
        self.weight = math.nan
        last = np.flatnonzero(restarts)[-1]
        left = np.cumprod(1 - weights[last:]) * np.ptp(member.reward)
        steps_needed = min(last + 1 + int(np.sum(left > precision / 8)), len(weights))
        self._depth = min(steps_needed, max(8, last + 1))
        beyond = cache(lambda depth: member.revealed_q_before(weights[depth:]))
        revealed = cache(lambda: member.revealed_q(weights[0]))

        def solve(rounds: int) -> _Round:
            if rounds.bit_count() == 1 and self._depth > 8:
                self._lay_trail(revealed(), steps_needed, is_first=rounds <= 2)
            self._interpolate()
            bounds = graph.first_bounds(beyond(self._depth))
            gap = 0.0
            steps: list[_Flow] = []
            total = np.zeros(len(graph))
            for t in reversed(range(self._depth)):
                later = bounds
                bounds, choice = graph.backup(bounds, weights[t])
                if t < _FLOW_STEPS:
                    steps.insert(0, self._step(later, choice, weights[t]))
                    total += bounds.upper
                gap = max(gap, self._gap(bounds) * (restarts[t] > 0))
            self.bounds = bounds
            self._estimates = total / len(steps)
            self._depth = min(steps_needed, 2 * self._depth)
            return _Round(gap, self._gap_shares(steps, restarts), choice)

        def work() -> float:
            return (1.3 * self._depth + 2) * graph.cost()

        self._refine(solve, work, precision, budget)

    @on_one_thread
    def controller(self, precision: float, work: float) -> tuple[Controller, Bounds]:
        """After `stationary`: one controller, and the bounds with its α-vectors.

        The search's own vectors may rely on successors that it has dropped, so no policy is sure to
        earn them. A controller that is greedy at each node's belief can earn much less, since other
        beliefs lead there too. So after the `_PULLS`, a try is greedy at the mean of those.
        Evaluating a try takes up to so much `work`.
        """
        graph = self.graph
        weight = self.weight
        alphas, _, upper, informed = self.bounds
        starts = graph.beliefs * max(self._explore, 1e-3) / len(graph)
        first = graph.first[len(graph.member.starts)]
        starts[:first] = graph.beliefs[:first]
        enough = np.sum(starts * alphas) - precision - (upper - graph.values(alphas))[0] / 20

        def sweeps(chain: Chain, wanted: float) -> int:
            cost = 10 * CALL + ENTRY * (chain.moves.nnz + 8 * len(alphas))
            return int(min(wanted, max(work / cost, 300)))

        tried: list[tuple[float, Controller, np.ndarray]] = []
        while len(tried) < len(_PULLS) + _MOVES and not (tried and tried[-1][0] >= enough):
            if (number := len(tried)) < len(_PULLS):
                at = graph
                ranked = alphas + _PULLS[number] * graph.nearness()
            else:
                before = tried[0 if number == len(_PULLS) else -1][1].chain
                at = graph.moved_to(before.visits(starts, weight, sweeps(before, 2 / weight)))
                ranked = alphas
            _, chain = controller = at.controller(at.choose(ranked, weight))
            solved = chain.solved(alphas, weight, insist=self._is_like_an_mdp)
            guess = alphas if solved is None else solved
            values, to_fall = chain.settled(guess, weight, sweeps(chain, 30 / weight))
            tried.append((np.sum(starts * values), controller, values - to_fall))
        _, controller, values = max(tried, key=lambda x: x[0])
        return controller, Bounds(values, controller.actions, upper, informed)

    def solution(self, weight: float, states: int) -> tuple[np.ndarray, np.ndarray]:
        """The start's α-vector and those that follow some node, with their actions.

        They are over all the class's `states`. In one that cannot be reached they have the least
        reward of the others.
        """
        graph = self.graph
        flat, actions, *_ = self.bounds
        kept = np.union1d(0, graph.choose(flat, weight).follow)
        kept = kept[: max(_MOST_ALPHA_ENTRIES // states, 1)]
        alphas = np.full((len(kept), states), graph.member.reward.min())
        alphas[:, graph.member.pomdp.states] = graph.spread_alphas(flat, kept)
        return alphas, actions[kept]

    @property
    def _is_like_an_mdp(self) -> bool:
        """Whether a controller is hardly larger than the underlying MDP, as if states are seen."""
        return len(self.graph.cell) <= 4 * len(self.graph.corner)

    @on_one_thread
    def _refine(
        self,
        solve: Callable[[int], _Round],
        work: Callable[[], float],
        precision: float,
        budget: Budget,
    ) -> None:
        """Add nodes and `solve` again, until the gap at the roots is within `precision`."""
        graph = self.graph
        total = math.inf
        changed = False
        for rounds in itertools.count(1):
            before = total
            depth = self._depth
            with budget.spend(lambda: work() + graph.hull_cost()):
                gap, shares, choice = solve(rounds)
            self.gap = max(gap, shares.sum() * self._explore)
            self._choice = choice
            _progress.remark(f"{len(graph):,} beliefs")
            if self.gap <= precision or not budget.allows(
                _GROWTH**2 * (work() + graph.hull_cost())
            ):
                return
            total = float(np.sum(self.bounds.upper - graph.values(self.bounds.alphas)))
            more = int(min(max((_GROWTH - 1) * len(graph), 32), self.room.left(graph)))
            added = changed
            changed = self._expand(shares, choice, more) or depth < self._depth
            if not (changed or added) and total >= before * (1 - 1e-3):
                return

    def _interpolate(self) -> None:
        """A small convex term makes it prefer near beliefs where the values are linear."""
        convex = np.clip(self.gap, 1e-9, 1e-3) * self.graph.values(self.graph.beliefs)
        self.graph.interpolate(self._estimates + convex, row_max(self.bounds.informed))

    def _follow_trails(
        self,
        revealed: Float[np.ndarray, "S A"],
        precision: float,
        budget: Budget,
        *,
        is_first: bool,
    ) -> None:
        """Lay a trail, and back up along it. In a wide block, go on while that helps the start."""
        graph = self.graph
        failures = 0

        def cost_since(count: int) -> float:
            return 2 * graph.cost() * (1 - count / len(graph)) + 1000 * CALL

        while failures < _TRAIL_FAILURES and (gap := self._gap(self.bounds)) > precision:
            count = len(graph)
            with budget.spend(partial(cost_since, count)):
                stops = self._lay_trail(revealed, int(8 / self.weight), is_first=is_first)
                self.bounds = backed_up(graph, self.bounds, stops[::-1], self.weight)
            _progress.remark(f"{len(graph):,} beliefs")
            if not graph.is_wide or len(graph) == count or not budget.allows(12 * graph.cost()):
                return
            is_first = False
            failures = 0 if self._gap(self.bounds) < (1 - _TRAIL_GAIN) * gap else failures + 1

    def _lay_trail(
        self, revealed: Float[np.ndarray, "S A"], steps: int, *, is_first: bool
    ) -> list[tuple[int, Stop]]:
        """Make nodes of a trail's beliefs, each with its block's α-vector. Returns its stops.

        A part of a trail is of little use, so the first may take all the room that memory has.
        """
        graph = self.graph
        count = len(self.graph)
        room = Room(bytes=self.room.bytes).left(graph) if is_first else self.room.left(graph) / 2
        most = int(min(room, _TRAIL_NODES))
        stops = list(trail(graph.member, revealed, min(steps, 8 * most + 1), self._rng))
        blocks = np.array([stop.block for stop in stops])
        nodes = graph.add(blocks, [self._trimmed(stop.belief) for stop in stops], most)
        unknown = np.full(len(graph) - count, np.inf)
        self._extend(graph.block[count:], unknown, unknown)
        is_new = (nodes >= 0) & (np.diff(nodes, prepend=-1) != 0)
        return list(itertools.compress(zip(nodes.tolist(), stops, strict=True), is_new))

    def _hopeful(self, revealed: Float[np.ndarray, "S A"]) -> Choice:
        """Go to the nearest node, and act by the MDP's Q. If states are seen, that is optimal."""
        actions = self.graph.at_nodes(revealed).argmax(axis=1)
        return self.graph.choose(self.graph.nearness(), self.weight)._replace(actions=actions)

    def _improve(self, sweeps: int) -> Choice:
        """Some policy iteration on the lower bound. Returns the greedy choice after it."""
        graph = self.graph
        choice = graph.choose(self.bounds.alphas, self.weight)
        for _ in range(_IMPROVEMENTS):
            before = self.bounds.alphas
            self._try(choice, sweeps)
            if np.allclose(self.bounds.alphas, before, rtol=1e-14, atol=1e-14):
                break
            choice = graph.choose(self.bounds.alphas, self.weight)
        return choice

    def _try(self, choice: Choice, sweeps: int) -> None:
        """Evaluate a controller. A node keeps the α-vector that is best at its belief."""
        graph = self.graph
        weight = self.weight
        best, actions, *_ = self.bounds
        chain = graph.controller(choice).chain

        def earned(alphas: np.ndarray) -> Iterator[np.ndarray]:
            """Following it for ever, or for a few steps before the present plans."""
            steps = sweeps
            if (solved := chain.solved(alphas, weight, insist=self._is_like_an_mdp)) is not None:
                values, to_fall = chain.settled(solved, weight, 1)
                yield values - to_fall
                steps = min(sweeps, 4) if to_fall < 1e-9 else sweeps
            for done in range(1, steps + 1):
                alphas = chain.backup(alphas, weight)
                if done.bit_count() == 1 or done == steps:
                    yield alphas

        for alphas in earned(best):
            is_better = graph.values(alphas - best) >= 0
            best = np.where(graph.for_entries(is_better), alphas, best)
            actions = np.where(is_better, choice.actions, actions)
        self.bounds = self.bounds._replace(alphas=best, actions=actions)

    def _tighten_informed(self, precision: float) -> bool:
        """Back the fast informed bound up, for a bounded work. Returns whether it has converged."""
        member = self.graph.member
        informed = self.bounds.informed
        weight = self.weight
        affordable = max(20, 1e10 / (20 * CALL + ENTRY * member.informed_cost))
        # In a narrow block, the hull of the nodes soon falls below this bound.
        wanted = _MOST_SWEEPS if member.width.max() > MOST_TO_PIVOT else 20
        for _ in range(int(min(affordable, wanted))):
            before = informed
            informed = np.minimum(informed, member.fast_informed(informed, weight))
            if settled := bool(np.max(before - informed) <= precision * weight / 4):
                break
        self.bounds = self.bounds._replace(informed=informed)
        return settled

    def _tighten_upper(self, sweeps: int) -> None:
        """The nodes make an MDP, once each row has chosen between `mix` and the informed bound."""
        graph = self.graph
        weight = self.weight
        *_, upper, informed = self.bounds
        upper = np.minimum(upper, row_max(graph.upper_values(self.bounds, weight)))
        ceiling = graph.ceiling(informed)
        is_mixed = graph.mix.is_node | (graph.mix.of(upper, informed) <= ceiling + 1e-14)
        known = np.where(is_mixed, graph.mix.of(0 * upper, informed), ceiling)
        reward = graph.action_values(known, weight) / weight
        nodes = Decisions(reward, graph.by_choice(is_mixed) @ graph.mix.nodes)
        self._estimates = nodes.tightened(upper, weight, sweeps)
        self.bounds = self.bounds._replace(upper=self._estimates)

    def _gap(self, bounds: Bounds) -> float:
        return float(np.max((bounds.upper - self.graph.values(bounds.alphas))[: self._roots]))

    def _step(self, later: Bounds, choice: Choice, weight: float) -> _Flow:
        graph = self.graph
        mixed = graph.mix.of(later.upper, later.informed)
        ceiling = graph.ceiling(later.informed)
        hopeful = graph.action_values(np.minimum(mixed, ceiling), weight).argmax(axis=1)
        taken = sum(graph.row_action == x[graph.row_node] for x in (hopeful, choice.actions)) / 2
        policy = (1 - self._explore) * taken + self._explore / graph.reward.shape[1]
        reach = (1 - weight) * policy * graph.row_mass
        is_mixed = graph.mix.is_node | (mixed <= ceiling + 1e-14)
        above = np.where(
            is_mixed, graph.mix.of(graph.values(later.alphas), later.informed), ceiling
        )
        return _Flow(reach * np.maximum(above - choice.lower, 0), reach * is_mixed)

    def _gap_shares(self, steps: list[_Flow], restarts: np.ndarray) -> Float[np.ndarray, " R"]:
        graph = self.graph
        back = self.graph.mix.nodes.T
        visits = np.zeros(len(graph))
        shares = np.zeros(len(graph.near))
        for (loss, flow), restart in zip(steps, restarts, strict=False):
            if restart:
                visits[: len(graph.member.starts)] += restart
                visits[: self._roots] += restart * self._explore / self._roots
            rows = visits[graph.row_node]
            visits = back @ (rows * flow)
            shares = shares + rows * loss
        return shares

    def _expand(self, shares: Float[np.ndarray, " R"], choice: Choice, more: int) -> bool:
        """Make nodes of up to `more` rows with the largest shares. Returns whether any was new."""
        graph = self.graph
        count = len(self.graph)
        rows = np.argsort(-shares, kind="stable")[: 3 * more]
        rows = rows[shares[rows] > 1e-9 * shares.max()]
        beliefs = [self._trimmed(graph.point(row)) for row in rows]
        nodes = graph.add(graph.row_target[rows], beliefs, more)

        # A new node starts with its row's α-vector, and with its upper bound unless it is trimmed.
        source = rows[nodes >= count][np.unique(nodes[nodes >= count], return_index=True)[1]]
        upper, estimates = (
            graph.mix.of(x, self.bounds.informed)[source]
            for x in (self.bounds.upper, self._estimates)
        )
        upper[graph.member.width[graph.block[count:]] > NARROW] = np.inf
        self._extend(choice.follow[source], upper, estimates)
        return len(graph) > count

    def _trimmed(self, belief: Float[np.ndarray, " W"]) -> Float[np.ndarray, " W"]:
        """In a wide block, without its least likely states. It then fits under far more points."""
        if len(belief) <= NARROW:
            return belief
        kept = np.where(belief >= min(self.gap, _TRIM) * belief.max(), belief, 0)
        return kept / kept.sum()

    def _extend(self, like: np.ndarray, upper: np.ndarray, estimates: np.ndarray) -> None:
        """Give the new nodes the α-vectors of the nodes that they are `like`, and upper bounds."""
        first = self.graph.first
        alphas, actions, _, informed = self.bounds
        ceiling = row_max(self.graph.at_nodes(informed))[len(actions) :]
        self.bounds = self.bounds._replace(
            alphas=np.append(alphas, alphas[ranges(first[like], np.diff(first)[like])]),
            actions=np.append(actions, actions[like]),
            upper=np.append(self.bounds.upper, np.minimum(upper, ceiling)),
        )
        self._estimates = np.append(
            self._estimates, np.where(estimates < np.inf, estimates, ceiling)
        )
