"""Plan once for a class, and hand the plan out a window of steps at a time."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from gril_jax._numerics._records import NEVER, Array, Index
from gril_jax._numerics._streams import Key
from gril_jax._numerics._timelines import Timeline
from gril_jax._support import _limits
from gril_jax.discounts._discount import GAP_MASS, Cycle, Discount, lookahead, plan_lookahead
from gril_jax.envs._contracts._model import Filter, Model
from gril_jax.planning._plan import Plan, WindowInfo
from gril_jax.planning._units import RewardUnits

DEEPEST = 16  # the most steps that a search looks past the present one
_WINDOW_BYTES = 2**24
_LONGEST_CYCLE = 2**16

Window = TypeVar("Window", bound=Plan)


class Planner(Plan, Timeline, Generic[Window]):
    """The optimal policies of a class over a run of `steps` steps, and the value gap's lookahead.

    If the discount and the class become periodic, one period of the plan is stored. For earlier
    steps only the values at the ends of windows are stored, and a window is swept again when it is
    needed. A subclass supplies `_terminal` and `_sweep`, or else one `_repeating` window.

    It is also a `Plan` for use on the host, which looks up the window of each step that it is
    asked.
    """

    def __init__(self, discount: Discount, steps: int, units: RewardUnits) -> None:
        self.discount, self.steps, self.units = discount, steps, units
        self.last = steps + lookahead(discount, steps, GAP_MASS) + DEEPEST  # the last step served
        # The backward sweep starts here. With a `cycle`, the plan repeats from here on.
        self.end = max(steps + plan_lookahead(discount, steps), self.last) + 1
        self.cycle: Cycle | None = None
        self._step_bytes = 0
        self._recent: dict[int, Window] = {}  # the last two windows, by their first steps

    def _lay_out(self, step_bytes: int, dynamics: Cycle) -> None:
        """Choose the window width and the cycle, from one step's bytes and the class's cycle."""
        self._step_bytes = step_bytes
        if cycle := self.discount.cycle:
            start = max(cycle.start, dynamics.start)
            period = math.lcm(cycle.period, dynamics.period)
            fits = period == 1 or period <= min(16 * _WINDOW_BYTES / step_bytes, _LONGEST_CYCLE)
            if start <= self.end and fits:
                self.cycle, self.end = Cycle(start, period), start
        width = max(min(_WINDOW_BYTES // step_bytes, 2**14), math.isqrt(self.steps))
        self.width = min(width, 2 ** (self.end - 1).bit_length())
        stored = min(self.last, self.end) // self.width + 3 * self.width
        self.bytes = step_bytes * (stored + (self.cycle.period if self.cycle else 0))
        _limits.check_memory("the plan", self.bytes, "use fewer steps, members or states")

    @property
    @abstractmethod
    def bound(self) -> float:
        """How far a planned value can be from the optimal one, in reward units."""

    def window(self, t: int) -> tuple[Window, int]:
        if t >= self.end:
            return self._repeating, NEVER
        first = t - (t - 1) % self.width
        stop = min(first + self.width, self.end)
        stored = self._stored[first]
        if first not in self._recent:
            self._keep(self._sweep(stored, self._window_info(first, self.width), stop - first)[1])
        return self._recent[first], stop

    def whole(self, last: int) -> Window:
        if self.end == 1:
            return self._repeating
        if self.cycle and last >= self.end:
            values, stop = self._terminal, last + 1 + (self.end - last - 1) % self.cycle.period
        else:
            first = last - (last - 1) % self.width
            values, stop = self._stored[first], min(first + self.width, self.end)
        _limits.check_memory("the whole plan", 4 * self._step_bytes * stop, "use fewer steps")
        _limits.check_entries("the whole plan", stop, self._step_bytes // 8)
        return self._sweep(values, self._window_info(1, stop - 1), stop - 1)[1]

    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        return self._ask("q", t, filter, t)

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        return self._ask("action", t, member, filter, t)

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        return self._ask("tied", t, member, filter, t)

    def choose(self, member: Index, filter: Filter, t: Index, key: Key) -> Index:
        return self._ask("choose", t, member, filter, t, key)

    def ties_matter(self, truths: Model) -> bool:
        """Whether a choice among tied actions can change the course of a run in `truths`."""
        return True

    def value(self, filter: Filter, t: Index) -> Float[Array, " M"]:
        return self._ask("value", t, filter, t)

    def _ask(self, method: str, t: Index, *arguments: Any) -> Any:
        with jax.enable_x64(True):
            return getattr(self._serving(t), method)(*arguments)

    def _keep(self, plan: Window) -> None:
        self._recent = dict([*self._recent.items(), (int(plan.scale.first), plan)][-2:])

    @property
    def _terminal(self) -> Any:
        """The values at step `end`."""
        raise NotImplementedError

    def _sweep(self, values: Any, info: WindowInfo, steps: int) -> tuple[Any, Window]:
        """Back `values` up through the window's first `steps` steps. Also gives its plan."""
        raise NotImplementedError

    @cached_property
    def _stored(self) -> dict[int, Any]:
        """The values just after each window of the run, by the window's first step."""
        values, stored = self._terminal, {}
        for first in reversed(range(1, self.end, self.width)):
            if first <= self.last:
                stored[first] = values
            steps = min(self.width, self.end - first)
            values, plan = self._sweep(values, self._window_info(first, self.width), steps)
            self._keep(plan)
            values = jax.device_get(values)
        return stored

    @cached_property
    def _repeating(self) -> Window:
        """The plan for one period from step `end`, which serves all later steps."""
        assert self.cycle
        period = self.cycle.period
        return self._sweep(self._terminal, self._window_info(self.end, period), period)[1]

    def _in_use(self, info: WindowInfo, steps: int) -> Bool[Array, " W"]:
        """Which steps of a window are acted on: the run's, and later ones that have Γ_t > 0."""
        t = info.first + np.arange(len(info.weights))
        counted = (t <= self.steps) | (info.has_mass > 0)
        if info.first == self.end:  # the repeating window stands for all later steps
            return counted
        return counted & (t < info.first + steps) & (t <= self.last)

    def _weights(self, first: int, number: int) -> Array:
        return self.discount.weight(np.arange(first, first + number))

    def _window_info(self, first: int, width: int) -> WindowInfo:
        has_mass = self.discount.remaining(np.arange(first, first + width), 0)
        return WindowInfo(np.int32(first), self._weights(first, width), self.units, has_mass)
