"""What the planners of small and of large POMDPs share: a search for each member.

They differ in the tables that they make of it, which a run reads.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from gril_jax._base import _progress
from gril_jax._base._arrays import Array, Real
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount, lookahead
from gril_jax.envs._class import Effort
from gril_jax.planning._plan import RewardUnits, tie_slack
from gril_jax.planning._planner import Planner, Window
from gril_jax.planning._pomdps._graph import Bounds, Controller
from gril_jax.planning._pomdps._member import Member
from gril_jax.planning._pomdps._search import STANDARD_WORK, Budget, Room, Search

_FULL_WORK = 8  # so many members get the standard work each, and more share theirs,
_LEAST_SHARE = 1 / 16  # down to this much of it
_SHORT = 128  # a discount that ends within so many steps gets a finite-horizon search
_MOST_SWEEPS = 10**5  # to converge under a periodic discount


def work_of_each(members: int, effort: Effort) -> float:
    return effort.work * STANDARD_WORK * min(max(_FULL_WORK / members, _LEAST_SHARE), 1)


class PomdpPlanner(Planner[Window]):
    """Chooses each member's beliefs once, and then sweeps both bounds back under the real discount.

    The bounds hold for any beliefs. So if λ_t varies, they are chosen under the two geometric
    discounts that match its first and its last values.
    """

    def __init__(
        self,
        members: Sequence[Member],
        units: RewardUnits,
        discount: Discount,
        steps: int,
        effort: Effort,
        *,
        off_policy: bool = False,
    ) -> None:
        """`off_policy` says that the plan must also be good at beliefs that it does not lead to."""
        super().__init__(discount, steps, units)
        self.members = members
        self.effort = effort
        self._off_policy = off_policy or len(members) > 1
        self._work = work_of_each(len(members), effort)
        self._searches: dict[int, Search] = {}
        self._controllers: dict[int, tuple[Controller, Bounds]] = {}
        # If repeating any action risks a large penalty, the first lower bound is that penalty.
        # Look far enough ahead that the discount makes it negligible.
        self._mass = PLAN_MASS / max(-1e-3 * min(member.floor for member in members), 1)
        self.end = max(self.end, steps + lookahead(discount, steps, self._mass) + 1)
        cycle = discount.cycle
        self._sweeps = min(cycle.start, self.end) if cycle else 2 * self.end
        if cycle and cycle.period > 1:
            self._sweeps += self._sweeps_to_settle(cycle.start)

    def search(self, member: int) -> Search:
        """The member's finished search, which depends on no other's."""
        if member not in self._searches:
            search = Search(self.members[member], off_policy=self._off_policy)
            stages = self._stages(search)
            rooms = [self._room(search, (k + 1) / len(stages)) for k in range(len(stages))]
            for search.room, refine in zip(rooms, stages, strict=True):
                refine(self.effort.precision, Budget(work=self._work / len(stages)))
            self._searches[member] = search
        return self._searches[member]

    def controller(self, member: int) -> tuple[Controller, Bounds] | None:
        """The one that the search ends with, unless it was for a finite horizon."""
        search = self.search(member)
        if member not in self._controllers and not math.isnan(search.weight):
            self._controllers[member] = search.controller(self.effort.precision, self._work)
        return self._controllers.get(member)

    @abstractmethod
    def _room(self, search: Search, share: float) -> Room:
        """This `share` of what a run and a sweep can afford, for a search that has not begun."""

    @abstractmethod
    def _values(self, bounds: Sequence[Bounds]) -> Any:
        """The members' bounds at one step, as `_sweep` takes them."""

    @abstractmethod
    def _backed_up(self, values: Any, weights: Float[Array, " W"]) -> Any:
        """`values` before steps with these λ_t."""

    @cached_property
    def _all_searches(self) -> list[Search]:
        members = _progress.counted(range(len(self.members)), "planning")
        return [self.search(member) for member in members]

    @cached_property
    def _steady(self) -> list[Bounds] | None:
        """The members' bounds from step `end` on, if one controller serves all those steps."""
        weight = self._all_searches[0].weight
        if not (self.cycle and self.cycle.period == 1 and self._weights(self.end, 1)[0] == weight):
            return None
        controllers = map(self.controller, _progress.counted(range(len(self.members)), "planning"))
        return [controller[1] for controller in controllers if controller]

    @cached_property
    def _terminal(self) -> Any:
        if self._steady:
            return self._values(self._steady)
        bounds = [search.graph.first_bounds() for search in self._all_searches]
        if not self.cycle:
            return self._values(bounds)
        weights = self._weights(self.end, self.cycle.period)
        if not weights.any():
            return self._values([Bounds(*map(np.zeros_like, x)) for x in bounds])
        values = self._values(bounds)
        for _ in range(math.ceil(self._sweeps_to_settle(self.end) / len(weights))):
            values = self._backed_up(values, weights)
        return values

    @cached_property
    def _steady_ties(self) -> list[Bool[np.ndarray, " N"]]:
        """For each member, the nodes at which several actions are best from step `end` on."""
        graphs = [search.graph for search in self._all_searches]
        if not self._steady:
            return [np.ones(len(graph), bool) for graph in graphs]
        weight = float(self._weights(self.end, 1)[0])
        q = [
            graph.action_values(graph.choose(bounds.alphas, weight).lower, weight)
            for graph, bounds in zip(graphs, self._steady, strict=True)
        ]
        ties = np.asarray(has_tie(np.concatenate(q), weight))
        return np.split(ties, np.cumsum(list(map(len, q)))[:-1])

    @property
    def _is_stationary(self) -> bool:
        return self.cycle == Cycle(1, 1)

    def _stages(self, search: Search) -> list[Callable[[float, Budget], None]]:
        """The calls that refine a `search` in turn, each to a precision and within a budget."""
        if self.end <= _SHORT and not self._weights(self.end, _SHORT).any():
            weights = np.trim_zeros(np.asarray(self._weights(1, self.end)), "b")
            return [partial(search.finite, weights, np.ones(len(weights)))]
        period = self.cycle.period if self.cycle else 8
        steps = (1, self.end) if self.cycle and self.end <= self.steps else (1, self.steps)
        rates = dict.fromkeys(float(self._weights(t, period).mean()) for t in steps)
        return [partial(search.stationary, x) for x in list(filter(None, rates)) or [1 / self.end]]

    def _sweeps_to_settle(self, t: int) -> int:
        return min(int(self.discount.horizon(t, self._mass)), _MOST_SWEEPS)


def has_tie(q: Float[Array, "*rows A"], weight: Real) -> Bool[Array, "*rows"]:
    """Whether several actions are best, in each row."""
    best = q.max(axis=-1, keepdims=True)
    return (q >= best - tie_slack(best, weight)).sum(axis=-1) > 1
