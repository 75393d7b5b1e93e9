"""The base of the built-in planners, which sweep back over the steps a window at a time."""

import inspect
import math
from abc import abstractmethod
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool

from gril_jax._base import _limits
from gril_jax._base._arrays import NEVER, Array
from gril_jax._base._settings import own_settings
from gril_jax._base._timelines import Timeline
from gril_jax.discounts._discount import GAP_MASS, Cycle, Discount, lookahead, plan_lookahead
from gril_jax.envs._forms._model import Model
from gril_jax.planning._plan import Plan, RewardUnits, WindowInfo

DEEPEST = 16  # the most steps that a search looks past the present one
_WINDOW_BYTES = 2**24
_LONGEST_CYCLE = 2**16
Window = TypeVar("Window", bound=Plan)


class Swept(NamedTuple, Generic[Window]):
    """What a sweep back through one window gives."""

    values: Any  # before its first step
    plan: Window
    findings: Any = False  # what the planner must know of all windows together; `|` joins two


class Survey(NamedTuple):
    """What one sweep through all the windows gives."""

    values_after: dict[int, Any]  # each window of the run, by its first step
    findings: Any


def _of_window(name: str) -> Any:
    """A method that calls `Plan`'s method `name` on the window that serves its argument `t`."""
    signature = inspect.signature(getattr(Plan, name))

    def method(self: "Planner[Any]", *args: Any, **kwargs: Any) -> Any:
        window = self._serving(signature.bind(self, *args, **kwargs).arguments["t"])
        with own_settings():
            return getattr(window, name)(*args, **kwargs)

    return method


class Planner(Plan, Timeline, Generic[Window]):
    """The optimal policies of a class over a run of `steps` steps, and the value gap's lookahead.

    If the discount and the class become periodic, one period of the plan is stored. For earlier
    steps only the values at the ends of windows are stored, and a window is swept again when it is
    needed. A subclass supplies `_terminal` and `_sweep`, or else one `_repeating` window.

    On the host it is itself a `Plan`, whose methods pass each call on to that step's window.
    """

    q, value, best, gap, is_best = map(_of_window, ("q", "value", "best", "gap", "is_best"))
    action, tied, choose, action_law = map(_of_window, ("action", "tied", "choose", "action_law"))
    error_bound, value_slack = map(_of_window, ("error_bound", "value_slack"))

    def __init__(self, discount: Discount, steps: int, units: RewardUnits) -> None:
        self.discount = discount
        self.steps = steps
        self.units = units
        self.last = steps + lookahead(discount, steps, GAP_MASS) + DEEPEST  # the last step served
        # The backward sweep starts here. With a `cycle`, the plan repeats from here on.
        self.end = max(steps + plan_lookahead(discount, steps), self.last) + 1
        self.cycle: Cycle | None = None
        self.step_cost = 1  # of following it, as `Pace` counts that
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
                self.cycle = Cycle(start, period)
                self.end = start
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
            return self._completed(self._repeating.plan), NEVER
        first = t - (t - 1) % self.width
        stop = min(first + self.width, self.end)
        values = self._survey.values_after[first]
        if first not in self._recent:
            self._keep(self._sweep(values, self._window_info(first, self.width), stop - first).plan)
        return self._completed(self._recent[first]), stop

    def whole(self, last: int) -> Window:
        if self.end == 1:
            return self._completed(self._repeating.plan)
        if self.cycle and last >= self.end:
            values = self._terminal
            stop = last + 1 + (self.end - last - 1) % self.cycle.period
        else:
            first = last - (last - 1) % self.width
            values = self._survey.values_after[first]
            stop = min(first + self.width, self.end)
        _limits.check_memory("the whole plan", 4 * self._step_bytes * stop, "use fewer steps")
        _limits.check_entries("the whole plan", stop, self._step_bytes // 8)
        return self._completed(self._sweep(values, self._window_info(1, stop - 1), stop - 1).plan)

    def ties_matter(self, truths: Model) -> bool:
        """Whether a choice among tied actions can change the course of a run in `truths`."""
        return True

    def _keep(self, plan: Window) -> None:
        self._recent = dict([*self._recent.items(), (int(plan.scale.first), plan)][-2:])

    def _completed(self, plan: Window) -> Window:
        """A window's `plan`, with the fields that follow from the whole `_survey`."""
        return plan

    @property
    def _terminal(self) -> Any:
        """The values at step `end`."""
        raise NotImplementedError

    def _sweep(self, values: Any, info: WindowInfo, steps: int) -> Swept[Window]:
        """Back `values` up through the window's first `steps` steps."""
        raise NotImplementedError

    @cached_property
    def _survey(self) -> Survey:
        """The planning itself, which is done when a window or a bound is first wanted."""
        values = self._terminal
        findings = self._repeating.findings if self.cycle else None
        values_after = {}
        for first in reversed(range(1, self.end, self.width)):
            if first <= self.last:
                values_after[first] = values
            steps = min(self.width, self.end - first)
            swept = self._sweep(values, self._window_info(first, self.width), steps)
            self._keep(swept.plan)
            values = jax.device_get(swept.values)
            findings = swept.findings if findings is None else findings | swept.findings
        return Survey(values_after, findings)

    @cached_property
    def _repeating(self) -> Swept[Window]:
        """One period from step `end`, whose plan serves all later steps."""
        assert self.cycle
        period = self.cycle.period
        return self._sweep(self._terminal, self._window_info(self.end, period), period)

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
