"""What a solver gives: a `Plan` for each member, in its own units, and regret's `Optimum`.

Users often forbid an action by a huge penalty, so no tolerance here depends on the range of the
rewards. Each is relative to the value that it applies to, with a typical reward as its floor.
"""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import field
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._core import _checks, _limits
from gril_jax._core._errors import InputError, shown
from gril_jax._core._overriding import overrides
from gril_jax._core._records import NEVER, Array, Flag, Index, Real, Record, Series, Timeline, pick
from gril_jax._core._settings import own_settings
from gril_jax._fast._random import Key, one_of
from gril_jax._tallies import AtCheckpoints, KahanSum, Memory, Step, Tally, truth_slots
from gril_jax.discounts._discount import GAP_MASS, Cycle, Discount, lookahead, plan_lookahead
from gril_jax.envs._model import Filter, Form, Model, World

EPS = float(np.finfo(float).eps)
MEMBER_SLACK = 1e-9  # two members' log-weights tie if they are within so many nats
_ORDINARY = 1000  # a reward is extreme if it is this much farther from the origin than the nearest


class RewardUnits(NamedTuple):
    """A reward r counts as (r − `origin`) / `size`, which is about 1 unless r is extreme."""

    origin: Real  # a reward close to a best action's mean, so that an offset costs no digits
    size: Real  # a power of 2, so that scaling is exact

    @classmethod
    def of(cls, form: Form) -> "RewardUnits":
        rewards, means = np.asarray(form.outcome_rewards), form.mean_of(form.outcome_rewards)
        best = means.max(axis=-1)
        origin = rewards.flat[np.abs(rewards - best.flat[np.abs(best).argmin()]).argmin()]
        pairs = (rewards, np.abs(rewards)), (means, form.mean_of(np.abs(rewards)))
        apart = np.hstack([np.abs(x - origin)[np.abs(x - origin) > 8 * EPS * y] for x, y in pairs])
        if not len(apart):
            return cls(origin, np.float64(2.0 ** np.frexp(origin)[1]))
        size = max(apart[apart <= _ORDINARY * apart.min()].max(), 1e-200 * apart.max())
        return cls(origin, np.float64(2.0 ** (np.frexp(size)[1] - 1)))

    def __call__(self, reward: Array) -> Array:
        return (reward - self.origin) / self.size

    @property
    def rounding(self) -> Real:
        """The rounding error that the user's rewards already have, in these units."""
        return 4 * EPS * jnp.abs(self.origin) / self.size

    def least_tied(self, best: Array, weight: Real) -> Array:
        """The least value that ties with `best`, both in these units, where λ_t is `weight`."""
        return best - tie_slack(best, weight) - weight * self.rounding

    def best(
        self,
        values: Float[Array, " K"],
        weight: Real,
        posterior: Array | None = None,
        key: Key = None,
    ) -> Int[Array, ""]:
        """The index of the first largest of normalised `values`, which are in the user's units.

        `weight` is λ_t. With a `key`, ties are drawn uniformly. If the values are means under a
        `posterior`, its rounding error also counts towards a tie.
        """
        top = self(jnp.max(values))
        doubt = 0 if posterior is None else MEMBER_SLACK * (1 - jnp.max(posterior))
        posterior_error = weight * doubt * (1 + jnp.abs(top))
        slack = tie_slack(top, weight) + posterior_error + 2 * self.rounding
        return first_best(values, self.size * slack, key)


def first_best(
    values: Float[Array, "*rows K"], slack: Array | float, key: Key = None
) -> Int[Array, "*rows"]:
    """The lowest index whose value is within `slack` of the largest; with a `key`, any of them."""
    return one_of(values >= jnp.max(values, axis=-1, keepdims=True) - slack, key)


def tie_slack(best: Array, weight: Real) -> Array:
    """How far below `best` a normalised value still ties with it, where λ_t is `weight`."""
    return jnp.clip(1e-9 * weight, 1e-14, 2e-12) * (1 + jnp.abs(best))


def most_lost(form: Form, discount: Discount, t: int, *, maximises: bool) -> float:
    """A bound on V* − V^π from step `t` on: the range of the mean rewards that π can get.

    An agent that `maximises` reward, in a member or in the mixture, never takes an action that
    costs more at once than all later steps can make up for.
    """
    means = form.mean_of(form.outcome_rewards)
    shared = 0 if form.shows_state else (0, 1)  # the member, and the state if it is hidden
    least, most = np.atleast_2d(means.min(axis=shared), means.max(axis=shared))
    span, sure = float(most.max() - least.min()), least.max(axis=-1, keepdims=True)
    if not maximises or span == 0:
        return span
    beyond = max(min(1e-9 * float(RewardUnits.of(form).size) / span, 1e-9), 1e-300)
    weight = _least_weight(discount, t, beyond)
    taken = weight * (sure - most) <= 2 * (most.max() - sure.min())
    return min(float(most.max() - least[taken].min() + beyond * span), span)


def _least_weight(discount: Discount, t: int, mass: float) -> float:
    """The least λ above 0, from step `t` until only `mass` of Γ_t is left."""
    cycle, period = discount.cycle, 1000
    steps = t + np.arange(min(max(cycle.start - t, 0), 10**6) + period if cycle else period)
    weights = discount.weight(np.append(steps, steps[:period] + discount.horizon(t, mass)))
    return float(weights[weights > 0].min(initial=1))


class WindowInfo(NamedTuple):
    """The W consecutive steps from `first` that a plan covers, and the units of its tables."""

    first: Index
    weights: Float[Array, " W"]  # λ_t
    units: RewardUnits
    has_mass: Float[Array, " W"]  # 1 where Γ_t > 0, and 0 elsewhere


_ONE_STEP = WindowInfo(np.int32(1), np.ones(1), RewardUnits(*np.arange(2.0)), np.ones(1))


class Plan(Record, ABC):
    """Every member's discounted optimal policy. Values are normalised, in the user's units.

    A subclass needs only `q`. A built-in one covers a window of W steps, which may repeat.
    """

    scale: WindowInfo = field(default=_ONE_STEP, kw_only=True)  # the window's steps and units

    @abstractmethod
    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        """Each member's optimal value of each action at step `t`, after the history in `filter`."""

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        """The action of `member`'s optimal policy."""
        return self.best(pick(self.q(filter, t), member), t)

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        """All the actions that are best for `member`."""
        q = self.scale.units(pick(self.q(filter, t), member))
        return q >= self._least_tied(q, t)

    def choose(self, member: Index, filter: Filter, t: Index, key: Key) -> Index:
        """One of the `tied` actions, uniformly. Without a `key` it is `action`."""
        if key is None or not self.has_ties:
            return self.action(member, filter, t)
        return one_of(self.tied(member, filter, t), key)

    def action_law(
        self, member: Index, filter: Filter, t: Index, random: bool
    ) -> Float[Array, " A"]:
        """The probability that `choose` gives each action, with a key if `random`."""
        tied = self.tied(member, filter, t)
        if not (random and self.has_ties):
            tied = jnp.arange(len(tied)) == self.action(member, filter, t)
        return tied / jnp.sum(tied, dtype=float)

    @property
    def has_ties(self) -> bool:
        """Whether ties can be drawn. Not if a subclass overrides `action` and leaves `tied`."""
        return overrides(self, Plan, "tied") or not overrides(self, Plan, "action")

    def value(self, filter: Filter, t: Index) -> Float[Array, " M"]:
        """Each member's optimal value."""
        return jnp.max(self.q(filter, t), axis=-1)

    def best(self, values: Float[Array, " K"], t: Index, key: Key = None) -> Index:
        """The index of the largest of some values. Ties go to the lowest, unless there is a key."""
        return self.scale.units.best(values, self._weight(t), key=key)

    def gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        """`V*_t − Q*_t(action)`, where the truth `member` is in `world`."""
        q = self._q(member, world, t)
        return self.scale.units.size * (jnp.max(q) - pick(q, action))

    def is_best(self, member: Index, world: World, t: Index, action: Index) -> Flag:
        """Whether `action` ties with the best there."""
        q = self._q(member, world, t)
        return pick(q, action) >= self._least_tied(q, t)

    def error_bound(self, member: Index, world: World, t: Index) -> Real:
        """How far V*_t can be above the planned value there."""
        return 0.0

    def most_lost(self, member: Index) -> Real | None:
        """A bound on any policy's mean value gap, for a model that lists no outcomes."""
        return None

    def value_slack(self, member: Index, filter: Filter, t: Index) -> Real:
        """A quick bound on the error of a member's `value`, if it varies with the history."""
        return 0.0

    def holds(self, t: Index) -> Index | None:
        """For how many steps from `t` on no policy changes, or None if that is never long."""
        return None

    def _q(self, member: Index, world: World, t: Index) -> Float[Array, " A"]:
        """The truth's Q in the planner's units. By default its `world` is passed as the filter."""
        return pick(self.q(world, t), member)

    def _in_reward_units(self, values: Array, t: Index) -> Array:
        origin, size = self.scale.units
        return origin * pick(self.scale.has_mass, self._slot(t)) + size * values

    def _least_tied(self, values: Array, t: Index) -> Real:
        return self.scale.units.least_tied(jnp.max(values), self._weight(t))

    def _slot(self, t: Index) -> Index:
        """The row of step `t` in the window's tables."""
        return jnp.remainder(t - self.scale.first, len(self.scale.weights))

    def _weight(self, t: Index) -> Real:
        return pick(self.scale.weights, self._slot(t))


DEEPEST = 16  # the most steps that a search looks past the present one
_WINDOW_BYTES = 2**24
_LONGEST_CYCLE = 2**16

Window = TypeVar("Window", bound=Plan)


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
        self.discount, self.steps, self.units = discount, steps, units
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
        overall = self._overall
        if t >= self.end:
            return self._repeating.replace(**overall), NEVER
        first = t - (t - 1) % self.width
        stop = min(first + self.width, self.end)
        stored = self._stored[first]
        if first not in self._recent:
            self._keep(self._sweep(stored, self._window_info(first, self.width), stop - first)[1])
        return self._recent[first].replace(**overall), stop

    def whole(self, last: int) -> Window:
        overall = self._overall
        if self.end == 1:
            return self._repeating.replace(**overall)
        if self.cycle and last >= self.end:
            values, stop = self._terminal, last + 1 + (self.end - last - 1) % self.cycle.period
        else:
            first = last - (last - 1) % self.width
            values, stop = self._stored[first], min(first + self.width, self.end)
        _limits.check_memory("the whole plan", 4 * self._step_bytes * stop, "use fewer steps")
        _limits.check_entries("the whole plan", stop, self._step_bytes // 8)
        return self._sweep(values, self._window_info(1, stop - 1), stop - 1)[1].replace(**overall)

    def ties_matter(self, truths: Model) -> bool:
        """Whether a choice among tied actions can change the course of a run in `truths`."""
        return True

    def _keep(self, plan: Window) -> None:
        self._recent = dict([*self._recent.items(), (int(plan.scale.first), plan)][-2:])

    @property
    def _overall(self) -> dict[str, Any]:
        """The fields that all windows share, and that are known only once each has been swept."""
        return {}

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


class Optimum(Record):
    """The largest expected sum of t rewards, for each of C checkpoints t and T truths."""

    total: Float[Array, "*C T"]
    upper: Float[Array, "*C T"] | None = None  # if `total` is only known to be at most the optimum

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        """The tally that measures regret against this optimum. A subclass may have less noise."""
        slot = truth_slots(truths, model.members)
        return SummedRegret(model, slot, AtCheckpoints(checkpoints, self))


class Solver(ABC):
    """Plans for a class. It runs on the host, once for a study, and may use any library."""

    exact: ClassVar[bool] = False  # if true, results leave out `optimum_gap`

    def plan(self, discount: Discount, steps: int) -> Plan:
        """The members' optimal policies. Only agents and metrics that use them ask."""
        raise InputError(f"it needs optimal policies, and {type(self).__name__} has no method plan")

    @abstractmethod
    def optimum(self, truths: Int[np.ndarray, " T"], checkpoints: Int[np.ndarray, " C"]) -> Optimum:
        """The best undiscounted totals of the members `truths`, averaged over a random start."""


def checked_optimum(found: object, shape: tuple[int, int]) -> Optimum:
    if not isinstance(found, Optimum):
        raise InputError(f"the solver's optimum is {shown(found)}; it must be an Optimum")
    if overrides(found, Optimum, "estimator"):  # it has fields of its own
        return found

    def table(name: str, given: Array) -> Array:
        return _checks.broadcast(name, _checks.array(name, given, "C T"), "C T", shape)

    total = table("the optimum's total", found.total)
    upper = total if found.upper is None else table("the optimum's upper", found.upper)
    _checks.require("the optimum's upper", upper, upper >= total, "it must be at least the total")
    return Optimum(total, upper)


def regret_columns(best: Real, received: Real, smoothed: Real) -> dict[str, Any]:
    """`best` is the optimal total, and `smoothed` an unbiased, less noisy form of `received`."""
    return {"regret": best - smoothed, "realised_regret": best - received, "total_reward": received}


class SummedRegret(Tally):
    """Counts each reward at its mean given the history, if the model has `expected_reward`."""

    model: Model
    slot: Int[Array, " M"]  # each member's index among the truths
    optimum: Series[Optimum]

    def start(self, world: World) -> tuple[KahanSum, ...]:
        return KahanSum.zeros(2)

    def update(self, totals: tuple[KahanSum, ...], step: Step) -> tuple[KahanSum, ...]:
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        return totals[0].add(step.reward), totals[1].add(step.reward if mean is None else mean)

    def read(self, totals: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        best = jax.tree.map(lambda x: pick(x, pick(self.slot, truth)), self.optimum.at(t))
        found = regret_columns(best.total, *(total.value for total in totals))
        return found | {"optimum_gap": best.upper - best.total}
