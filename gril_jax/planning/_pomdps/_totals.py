"""Bounds on one POMDP's largest undiscounted totals, which are the regret's comparator.

The last steps before a checkpoint get full backups of both bounds. With j steps to go, λ = 1 / j
makes a normalised value the mean reward of those steps. For earlier steps each bound follows a
finite MDP, which `Recursion` extrapolates:

- Above, the nodes with their interpolation.
- Below, the nodes with only those actions that always lead to nodes, since an agent can do that.
  If the state is seen, those are all actions, and the bounds meet.
- Also below, some fixed controllers. They are discounted ones: without a discount waiting is free,
  so a greedy one may wait for ever.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import block_array, csr_array

from gril_jax._base._arrays import Array
from gril_jax._base._records import static
from gril_jax.planning._pomdps._chains import Decisions, row_max
from gril_jax.planning._pomdps._graph import Bounds, Controller, Graph, on_one_thread
from gril_jax.planning._pomdps._member import Member
from gril_jax.planning._pomdps._search import Budget, Room, Search
from gril_jax.planning._recursion import Backup, PartialSums, Recursion

_SEARCHED = 32  # steps before a checkpoint, for which beliefs are searched
_USUAL_HORIZON = 100  # 1 / λ of the first controller


class Totals(NamedTuple):
    """At each checkpoint, in the planner's units."""

    lower: Float[np.ndarray, " C"]
    upper: Float[np.ndarray, " C"]

    def within(self, other: "Totals") -> "Totals":
        return Totals(np.maximum(self.lower, other.lower), np.minimum(self.upper, other.upper))


class Comparator:
    """For one member. It takes about so much `work`, and its graph has `most` nodes."""

    def __init__(
        self,
        member: Member,
        checkpoints: Int[np.ndarray, " C"],
        precision: float,
        work: float,
        most: float,
    ) -> None:
        self._checkpoints = checkpoints
        self._precision = precision
        self._work = work
        self._search = Search(member)
        self._most = most
        self._ahead = np.zeros(0)  # flat α-vectors for the sum of the steps that were searched
        self._least_cost = self._search.graph.cost()
        self.totals = Totals(*np.outer([-np.inf, np.inf], np.ones(len(checkpoints))))

    @property
    def is_tight(self) -> bool:
        gaps = self.totals.upper - self.totals.lower
        return bool(np.all(gaps <= self._precision * self._checkpoints))

    @on_one_thread
    def search(self) -> None:
        """Until it is tight: for a usual horizon, for the last steps, and for the whole run."""
        search = self._search
        steps = int(self._checkpoints[-1])
        precision = self._precision
        last = min(steps, _SEARCHED)
        controllers = []
        stages = [partial(search.finite, 1 / np.arange(last, 0, -1), np.ones(last))]
        if steps > last:
            horizons = min(steps, _USUAL_HORIZON), steps
            usual, whole = (partial(search.stationary, 1 / horizon) for horizon in horizons)
            stages = [usual, *stages, whole]
        for done, refine in enumerate(stages, 1):
            search.room = self._room((1 + done / len(stages)) / 2)
            refine(precision, Budget(work=self._work / min(len(stages), 2)))
            if search.gap <= precision:
                self._sweep(search.graph, last, [])
            if self.is_tight:
                return
            if not math.isnan(search.weight):
                controllers.append(search.controller(precision, self._work / 16)[0])
        self._include(search.graph, controllers)

    @on_one_thread
    def improve_on(self, plan: Search, controllers: Sequence[Controller]) -> None:
        """Tighten `totals` with a plan's `controllers`, and with more of the plan's own search.

        Its discount's values settle much sooner than the whole run's, so its beliefs are better.
        """
        search = plan.continued()
        if not math.isnan(search.weight) and search.gap > self._precision:
            cost = search.graph.cost()
            nodes = len(search.graph)
            search.room = Room(cost + self._work / 100, nodes=nodes + self._most / 2)
            search.stationary(search.weight, self._precision, Budget(work=self._work))
            controllers = [*controllers, search.controller(self._precision, self._work / 16)[0]]
        self._include(search.graph, controllers)

    def _include(self, graph: Graph, controllers: Sequence[Controller]) -> None:
        """Tighten `totals` with these beliefs, and controllers that have the first of them."""
        affordable = max(int(self._work / 4 / graph.cost()), _SEARCHED)
        self._sweep(graph, min(int(self._checkpoints[-1]), affordable), controllers)

    def values_ahead(self) -> tuple[Float[np.ndarray, "N S"], Float[np.ndarray, "N S"]]:
        """Its beliefs, and α-vectors for the sum of the steps that were searched."""
        graph = self._search.graph
        steps = min(int(self._checkpoints[-1]), _SEARCHED)
        if len(self._ahead) != len(graph.cell):
            self._sweep(graph, steps, [])
        nodes = np.arange(len(graph))
        return graph.spread(graph.beliefs, 0.0, nodes), graph.spread_alphas(self._ahead, nodes)

    def _room(self, share: float) -> Room:
        spare = self._least_cost / 2 + self._work / 100
        return Room(self._least_cost + share * spare, nodes=share * self._most)

    def _sweep(self, graph: Graph, in_full: int, controllers: Sequence[Controller]) -> None:
        bounds = graph.first_bounds()
        sums = np.zeros((2, in_full))
        for to_go in range(1, in_full + 1):
            bounds, _ = graph.backup(bounds, 1 / to_go)
            sums[:, to_go - 1] = to_go * graph.values(bounds.alphas)[0], to_go * bounds.upper[0]
            if to_go <= _SEARCHED and graph is self._search.graph:
                self._ahead = to_go * bounds.alphas
        early = self._checkpoints[self._checkpoints <= in_full]
        more = self._checkpoints[len(early) :] - in_full

        def tighten(lower: Array | float, upper: Array | float) -> None:
            later = np.broadcast_arrays(lower, upper, more)[:2]
            self.totals = self.totals.within(Totals(*np.hstack([sums[:, early - 1], later])))

        if not len(more):
            return tighten(0, 0)
        last = Bounds(in_full * bounds.alphas, bounds.actions, *(in_full * x for x in bounds[2:]))
        tighten(_through_nodes(graph, last, more), _interpolated(graph, last, more))
        start = graph.beliefs[: graph.first[1]]
        for _, (reward, moves) in controllers:
            if not self.is_tight:
                chain = Decisions(reward[:, None], moves)
                tighten(_repeated(chain, last.alphas[: len(reward)], more, start), np.inf)
        return None


def _interpolated(graph: Graph, last: Bounds, steps: Array) -> Float[np.ndarray, " C"]:
    """Upper bounds. States that have no corner have the underlying MDP's totals."""
    by_choice = graph.by_choice(np.ones(len(graph.near), bool))
    revealed = graph.member.revealed
    nodes = by_choice @ graph.mix.nodes
    states = by_choice @ graph.mix.states
    if not states.nnz:
        return _repeated(Decisions(graph.reward, nodes), last.upper, steps)
    moves = csr_array(block_array([[nodes, states], [None, revealed.moves]]))
    both = Decisions(np.vstack([graph.reward, revealed.reward]), moves)
    return _repeated(both, np.append(last.upper, row_max(last.informed)), steps)


def _through_nodes(graph: Graph, last: Bounds, steps: Array) -> Array | float:
    """The best totals of the policies that never leave the nodes, or −∞ if there is none."""
    moves = graph.by_choice(graph.mix.is_node) @ graph.mix.nodes
    stays = graph.by_choice(~graph.mix.is_node).sum(axis=1) == 0
    while True:
        is_safe = stays.reshape(graph.reward.shape).any(axis=1)
        before = stays
        stays = stays & (moves @ (1.0 * ~is_safe) == 0)
        if np.array_equal(before, stays):
            break
    if not is_safe[0]:
        return -np.inf
    reward = np.where(stays.reshape(graph.reward.shape), graph.reward, -np.inf)[is_safe]
    safe = Decisions(reward, moves[np.repeat(is_safe, reward.shape[1])][:, is_safe])
    return _repeated(safe, graph.values(last.alphas)[is_safe], steps)


class _OnHost(Backup):
    function: Callable[[np.ndarray], np.ndarray] = static()
    compiles = False

    def __call__(self, value: Float[Array, "N 1"]) -> Float[Array, "N 1"]:
        return self.function(np.asarray(value)[:, 0])[:, None]


def _repeated(
    mdp: Decisions, last: np.ndarray, steps: Array, start: np.ndarray | None = None
) -> Float[np.ndarray, " C"]:
    """Its best total of so many `steps` and then `last`, from state 0 or the first by `start`."""
    mass = mdp.moves.sum(axis=1).reshape(mdp.reward.shape)

    def backup(value: np.ndarray) -> np.ndarray:
        # A row sums to 1 only to rounding, so measure from each state's own value.
        change = (mdp.moves @ value).reshape(mass.shape) - mass * value[:, None]
        return value + row_max(mdp.reward + change)

    start = np.ones(1) if start is None else start
    recursion = Recursion(_OnHost(backup))
    sums = PartialSums.fresh(last[:, None])
    totals = []
    for more in np.diff(steps, prepend=0):
        sums = recursion.extend(sums, np.array([more]))
        totals.append(sums.offset[0] + start @ sums.value[: len(start), 0])
    return np.array(totals)
