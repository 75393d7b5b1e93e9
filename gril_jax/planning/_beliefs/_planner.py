"""What the solver of POMDPs gives: a set of α-vectors for each step, and bounds on totals.

For a total, the last 512 steps get full backups of both bounds. For earlier steps the lower bound
follows one fixed controller, and the upper bound keeps its interpolation fixed. Both are then
finite recursions, which `Recursion` extrapolates as it does an MDP's.
"""

import math
from collections.abc import Callable
from dataclasses import field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from gril_jax._core._compiling import sized_jit
from gril_jax._core._records import Array, Index, Real, pick, static
from gril_jax._fast._vectors import across, belief_times, computed_once, larger
from gril_jax._tallies import AtCheckpoints, Memory, Step, Tally, truth_slots
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount, lookahead
from gril_jax.envs._class import Effort
from gril_jax.envs._model import Model, World
from gril_jax.envs._pomdp_forms import DensePomdps, HiddenState
from gril_jax.planning._beliefs._backups import (
    BeliefGraph,
    Bounds,
    Controller,
    Interpolation,
    Pomdp,
    action_values,
    backup_bounds,
    each_member,
    evaluate,
    interpolate,
    lower_at,
)
from gril_jax.planning._beliefs._search import STANDARD_WORK, Budget, Search, trivial_bounds
from gril_jax.planning._plan import (
    Optimum,
    Plan,
    Planner,
    RewardUnits,
    SummedRegret,
    Window,
    WindowInfo,
    tie_slack,
)
from gril_jax.planning._recursion import Backup, PartialSums, Recursion


class BeliefPlan(Plan):
    """The policy takes the first action of the best α-vector, and so earns the lower bound."""

    model: Pomdp
    beliefs: Float[Array, "M N S"]
    now: Bounds  # with the leading axes W and M
    onward: Float[Array, "W M K S"]  # the α-vectors of the next step
    has_ties: bool = static(default=True)  # whether actions tie at any of the `beliefs`

    def action(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Index:
        alphas, actions = (pick(x, self._slot(t), member) for x in self.now[:2])
        values = across(jnp.add, alphas * pick(filter, member)[None], 1)[:, 0]
        good = values >= computed_once(self._least_tied(values, t))
        return jnp.min(jnp.where(good, actions, self.model.reward.shape[1] - 1))

    def tied(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Bool[Array, " A"]:
        """The best actions by one step of lookahead. Each earns at least the lower bound."""
        if not self.has_ties:
            return np.arange(self.model.reward.shape[1]) == self.action(member, filter, t)
        q = self._q(member, HiddenState(0, pick(filter, member), 0.0), t)
        return q >= self._least_tied(q, t)

    def q(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, "M A"]:
        """One step of lookahead on the lower bound."""
        alphas = pick(self.onward, self._slot(t))
        q = jax.vmap(partial(self._lookahead, t=t))(self.model, alphas, filter)
        return self._in_reward_units(q, t)

    def value(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, " M"]:
        alphas = pick(self.now.alphas, self._slot(t))
        return self._in_reward_units(jax.vmap(lower_at)(filter, alphas), t)

    def gap(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        """The action's gap from the lower bound L. Discounted, the gaps sum to L − V^π."""
        taken = Pomdp(*(pick(table, member, action) for table in self.model))
        q = self._lookahead(taken, pick(self.onward, self._slot(t), member), world.belief, t)
        return self.scale.units.size * (self._lower(member, world.belief, t) - q)

    def _q(self, member: Index, world: HiddenState, t: Index) -> Float[Array, " A"]:
        model = Pomdp(*(pick(table, member) for table in self.model))
        return self._lookahead(model, pick(self.onward, self._slot(t), member), world.belief, t)

    def error_bound(self, member: Index, world: HiddenState, t: Index) -> Real:
        return self._width(member, world.belief, t, pivot=True)

    def value_slack(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Real:
        return self._width(member, pick(filter, member), t, pivot=False)

    def _width(self, member: Index, belief: Array, t: Index, *, pivot: bool) -> Real:
        """The distance between the bounds on a member's value at `belief`, in reward units."""
        upper, informed = (pick(x, self._slot(t), member) for x in self.now[2:])
        mixed = interpolate(pick(self.beliefs, member), upper, belief, pivot=pivot).of(upper)
        width = jnp.minimum(mixed, jnp.max(informed @ belief)) - self._lower(member, belief, t)
        return self.scale.units.size * jnp.maximum(width, 0)

    def _lower(self, member: Index, belief: Array, t: Index) -> Real:
        return lower_at(belief, pick(self.now.alphas, self._slot(t), member))

    def _lookahead(self, model: Pomdp, alphas: Array, belief: Array, t: Index) -> Array:
        later = jnp.sum(lower_at(jnp.einsum("s,...st->...t", belief, model.joint), alphas), axis=-1)
        return self._weight(t) * (model.reward @ belief) + (1 - self._weight(t)) * later


@sized_jit
def sweep(
    model: Pomdp, graph: BeliefGraph, bounds: Bounds, steps: Index, weights: Float[Array, " W"]
) -> tuple[Bounds, tuple[Bounds, Array, Bool[Array, " W"]]]:
    """Back `bounds` up through `steps` steps with these λ_t.

    Also returns, for each step, its bounds, the next step's α-vectors, and whether actions tie.
    """

    def back(done: Index, carry: tuple[Bounds, Any]) -> tuple[Bounds, Any]:
        later, slot = carry[0], steps - 1 - done
        now, lower = each_member(backup_bounds)(model, graph, later, weight=weights[slot])
        q = jax.vmap(partial(action_values, weight=weights[slot]))(model, graph, lower)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return now, jax.tree.map(
            write, carry[1], (now, later.alphas, has_tie(q, weights[slot]).any())
        )

    empty = jax.tree.map(lambda x: jnp.zeros((len(weights), *x.shape), x.dtype), bounds)
    return lax.fori_loop(0, steps, back, (bounds, (empty, empty.alphas, weights < 0)))


def has_tie(q: Float[Array, "*rows A"], weight: Real) -> Bool[Array, "*rows"]:
    """Whether several actions are best, in each row."""
    best = q.max(axis=-1, keepdims=True)
    return (q >= best - tie_slack(best, weight)).sum(axis=-1) > 1


_SHORT = 128  # a discount that ends within so many steps gets a finite-horizon search
_MOST_SWEEPS = 10**5  # to converge under a periodic discount


class UnitModel(NamedTuple):
    """Members with their rewards in the planner's units."""

    model: Pomdp
    start: Array
    units: RewardUnits
    other_starts: Array = np.empty(0)  # further start beliefs, if the model has one member


def unit_model(form: DensePomdps) -> UnitModel:
    units = RewardUnits.of(form)
    reward = np.ascontiguousarray(form.mean_of(units(form.reward)).swapaxes(1, 2))
    return UnitModel(Pomdp.of(form.joint, reward), form.initial, units)


class PointPlanner(Planner[Window]):
    """Chooses a set of beliefs once, and then sweeps both bounds back under the real discount.

    The bounds hold for any set. So if λ_t varies, the set is chosen under the two geometric
    discounts that match its first and its last values.
    """

    def __init__(
        self, discount: Discount, steps: int, units: RewardUnits, effort: Effort, floor: float
    ) -> None:
        """`floor` is the least of the initial lower bounds."""
        super().__init__(discount, steps, units)
        self.effort = effort
        # If repeating any action risks a large penalty, the initial lower bound is that penalty.
        # Look far enough ahead that the discount makes it negligible.
        self._mass = PLAN_MASS / max(-1e-3 * floor, 1)
        self.end = max(self.end, steps + lookahead(discount, steps, self._mass) + 1)
        cycle = discount.cycle
        self._sweeps = min(cycle.start, self.end) if cycle else 2 * self.end
        if cycle and cycle.period > 1:
            self._sweeps += self._sweeps_to_settle(cycle.start)

    def _stages(self, search: Any) -> list[Callable[[float, Budget], None]]:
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


class BeliefPlanner(PointPlanner[BeliefPlan]):
    """For small POMDPs, with all members in a batch."""

    def __init__(
        self,
        unit: UnitModel,
        discount: Discount,
        steps: int,
        effort: Effort,
        *,
        off_policy: bool = False,
    ) -> None:
        """`off_policy` says that the plan must also be good at beliefs that it does not lead to."""
        floor = float(unit.model.worst.max(axis=1).min())
        super().__init__(discount, steps, unit.units, effort, floor)
        self.model = unit.model
        self._has_ties = False  # in the windows that have been planned
        sweeps = self._sweeps + 1000  # allow for the runs, which scan the α-vectors at every step
        self._search = Search(unit.model, unit.start, 2 * effort.work * STANDARD_WORK / sweeps)
        members, states = unit.start.shape
        self._off_policy = off_policy or members > 1
        if len(unit.other_starts):
            self._search.add_roots([unit.other_starts], [np.ones(len(unit.other_starts))])
        self._starts = np.flatnonzero(self._search.roots[0])
        self._lay_out(8 * members * self._search.most * (2 * states + 2), Cycle(1, 1))

    @cached_property
    def bound(self) -> float:
        """The largest gap between a member's bounds at its start."""
        plan, _ = self.window(1)
        alphas, _, upper, _ = (np.asarray(table[0]) for table in plan.now)
        lower = (self._search.beliefs[:, self._starts] @ alphas.swapaxes(1, 2)).max(axis=-1)
        return float(self.units.size * max(np.max(upper[:, self._starts] - lower), 0))

    @cached_property
    def _overall(self) -> dict[str, Any]:
        _ = self._stored, self.cycle and self._repeating  # sweeping sets `_has_ties`
        return {"has_ties": self._has_ties}

    @cached_property
    def _graph(self) -> BeliefGraph:
        search, (precision, work) = self._search, self.effort
        stages = self._stages(search)
        share = work * STANDARD_WORK / (len(stages) + self._off_policy)
        if self._off_policy:
            stages[0](precision, Budget(work=share, beliefs=search.most // 2))
            search.add_roots(*search.off_policy_beliefs())
        for later, refine in zip(reversed(range(len(stages))), stages, strict=True):
            refine(precision, Budget(work=share, beliefs=search.most - later * search.most // 4))
        return search.graph

    @cached_property
    def _terminal(self) -> Bounds:
        graph = self._graph
        bounds = trivial_bounds(self.model, graph.beliefs)
        if not self.cycle:
            return bounds
        weights = self._weights(self.end, self.cycle.period)
        if not weights.any():
            return Bounds(*map(np.zeros_like, bounds))
        if len(weights) == 1 and weights[0] == self._search.weight:
            sweeps = 2 * self._sweeps_to_settle(self.end)
            return self._search.controller(self.effort.precision, sweeps)[1]
        for _ in range(math.ceil(self._sweeps_to_settle(self.end) / len(weights))):
            bounds = sweep(self.model, graph, bounds, np.int32(len(weights)), weights)[0]
        return bounds

    @cached_property
    def _repeating(self) -> BeliefPlan:
        assert self.cycle
        info, bounds = self._window_info(self.end, self.cycle.period), self._terminal
        if self.cycle.period > 1:
            return self._sweep(bounds, info, self.cycle.period)[1]
        now = jax.tree.map(lambda x: np.asarray(x)[None], _distinct(bounds))
        tables = self._graph.beliefs, self._graph.after, self.model.reward, now.alphas[0]
        for beliefs, after, reward, alphas in zip(*map(np.asarray, tables), strict=True):
            later = np.array([(rows @ alphas.T).max(axis=-1).sum(axis=-1) for rows in after])
            q = info.weights * (beliefs @ reward.T) + (1 - info.weights) * later
            self._has_ties |= bool(self._in_use(info, 1)[0] and has_tie(q, info.weights[0]).any())
        return BeliefPlan(self.model, self._graph.beliefs, now, now.alphas, scale=info)

    def _sweep(self, values: Bounds, info: WindowInfo, steps: int) -> tuple[Bounds, BeliefPlan]:
        found = sweep(self.model, self._graph, values, np.int32(steps), info.weights)
        values, (now, onward, ties) = found
        self._has_ties |= bool(np.any(np.asarray(ties)[self._in_use(info, steps)]))
        return values, BeliefPlan(self.model, self._graph.beliefs, now, onward, scale=info)


def _distinct(bounds: Bounds) -> Bounds:
    """Drop repeated α-vectors, since a kernel scans them all at every step."""
    alphas, actions = np.asarray(bounds.alphas), np.asarray(bounds.actions)
    rows = np.concatenate([alphas.round(13), actions[..., None]], axis=-1)
    kept = [np.unique(member, axis=0, return_index=True)[1] for member in rows]
    size = 2 ** (max(map(len, kept)) - 1).bit_length()
    places = np.arange(len(kept))[:, None], np.array([np.resize(own, size) for own in kept])
    return bounds._replace(alphas=alphas[places], actions=actions[places])


LONGEST_SEARCH = 32  # steps before each checkpoint
_FULL_BACKUPS = 512  # steps
_TRIAL_SWEEPS = 300  # enough to tell whether a controller loses value, at λ = 1/100
_BIAS_VECTORS = 6  # α-vectors of the control variate h; each adds to the cost of a step


class _ControllerBackup(Backup):
    model: Pomdp
    controller: Controller

    def __call__(self, alphas: Float[Array, "NS 1"]) -> Float[Array, "NS 1"]:
        table = alphas.reshape(len(self.controller.actions), -1)
        return evaluate(self.model, self.controller, table, 1.0, 1.0).reshape(-1, 1)


class _InterpolationBackup(Backup):
    interpolation: Interpolation
    reward: Float[Array, "N A"]

    def __call__(self, upper: Float[Array, "N 1"]) -> Float[Array, "N 1"]:
        # Shares sum to 1 only to rounding, so measure from each belief's own value.
        nodes, shares = self.interpolation
        change = (shares * (upper[:, 0][nodes] - upper[..., None, None])).sum(axis=(2, 3))
        return upper + (self.reward + change).max(axis=-1, keepdims=True)


class BeliefOptimum(Optimum):
    # h(b) = max_k bias[k] · b is near the optimal sum of 32 steps from b, minus a constant.
    bias: Float[Array, "T K S"] = field(kw_only=True)

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        joint = cast(DensePomdps, model).joint[truths]
        onward = np.einsum("maest,mkt->maske", joint, self.bias, optimize=True).copy()
        bounds = AtCheckpoints(checkpoints, Optimum(self.total, self.upper))
        return BeliefRegret(
            model, truth_slots(truths, model.members), bounds, self.bias.mT.copy(), onward
        )


def optimum_bounds(
    form: DensePomdps, members: Array, checkpoints: Array, effort: Effort
) -> Optimum:
    """Each member is searched alone, so its bounds do not depend on which others are truths."""
    unit, work = unit_model(form), effort.work * STANDARD_WORK / min(form.members, 64)
    models = [(Pomdp(*(x[m : m + 1] for x in unit.model)), unit.start[m]) for m in members]
    found = [_bounds(model, start, checkpoints, effort.precision, work) for model, start in models]
    bounds, bias = zip(*found, strict=True)
    lower, upper = unit.units.origin * checkpoints[:, None] + unit.units.size * np.stack(bounds, -1)
    return BeliefOptimum(lower, np.maximum(lower, upper), bias=unit.units.size * np.stack(bias))


def _bounds(
    model: Pomdp, start: Array, checkpoints: Array, precision: float, work: float
) -> tuple[Array, Array]:
    """One member's lower and upper totals at the checkpoints, and its `bias`.

    With j steps to go, λ = 1 / j makes a normalised value the mean reward of those steps.
    """
    steps = int(checkpoints[-1])
    searched, in_full = min(steps, LONGEST_SEARCH), min(steps, _FULL_BACKUPS)
    search = Search(model, start[None], 4 * work / (in_full + 50))
    room = search.most if steps == searched else search.most // 2
    weights = 1 / np.arange(searched, 0, -1)
    search.finite(weights, np.ones(searched), precision, Budget(work=work, beliefs=room))
    if steps > searched:
        search.stationary(1 / min(steps, 100), precision, Budget(work=work))

    to_go = np.arange(in_full, 0, -1)
    weights = np.resize(1 / to_go, _FULL_BACKUPS)
    graph = search.graph
    last = trivial_bounds(model, graph.beliefs)
    _, (each, _, _) = sweep(model, graph, last, np.int32(in_full), weights)
    alphas, upper = np.asarray(each.alphas)[:in_full, 0], np.asarray(each.upper)[:in_full, 0]
    sums = to_go * np.stack([(alphas @ start).max(axis=-1), upper[:, search.start]])
    found = sums[:, in_full - np.minimum(checkpoints, in_full)]
    bias = _representatives(searched * alphas[in_full - searched], np.asarray(graph.beliefs)[0])
    if steps == in_full:
        return found, bias

    # Use the discounted controller: without a discount waiting is free, so one may wait for ever.
    controller = search.controller(precision, _TRIAL_SWEEPS)[0]
    model, graph, controller = jax.tree.map(lambda x: np.asarray(x)[0], (model, graph, controller))
    follow = Recursion(_ControllerBackup(model, controller))
    mix = Recursion(_InterpolationBackup(graph.interpolation, graph.beliefs @ model.reward.T))
    low, high = (PartialSums.fresh(in_full * x.reshape(-1, 1)) for x in (alphas[0], upper[0]))
    covered = in_full
    for c in np.flatnonzero(checkpoints > in_full):
        more, covered = np.array([checkpoints[c] - covered]), int(checkpoints[c])
        low, high = follow.extend(low, more), mix.extend(high, more)
        found[0, c] = low.offset[0] + (low.value.reshape(-1, len(start)) @ start).max()
        found[1, c] = high.offset[0] + high.value[search.start, 0]
    return found, bias


def _representatives(alphas: Float[np.ndarray, "N S"], beliefs: Float[np.ndarray, "N S"]) -> Array:
    """Six of `alphas`, chosen greedily so that their maximum is near that of all at `beliefs`."""
    values, best, taken = alphas @ beliefs.T, np.full(len(beliefs), -np.inf), []
    for _ in range(_BIAS_VECTORS):
        taken.append(np.maximum(values, best).sum(axis=1).argmax())
        best = np.maximum(best, values[taken[-1]])
    return alphas[taken] - np.median(best)


class BeliefRegret(SummedRegret):
    """Also subtracts the control variate h(b′) − E[h(b′) | b, a], for the truth's beliefs b.

    Each step's term is subtracted one step later. The last step's would only add noise, since no
    reward follows for it to cancel.
    """

    bias: Float[Array, "T S K"]
    onward: Float[Array, "T A S K E"]  # `bias` after each percept, times that percept's probability

    def start(self, world: World) -> Any:
        return super().start(world), jnp.zeros(())

    def update(self, count: Any, step: Step) -> Any:
        ((received, smoothed), pending), slot = count, pick(self.slot, step.truth)
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        expected = _largest_at(step.world.belief, pick(self.onward, slot, step.action))
        innovation = _largest_at(step.after.belief, pick(self.bias, slot)[..., None]) - expected
        return (received.add(step.reward), smoothed.add(mean - pending)), innovation

    def read(self, count: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return super().read(count[0], t, truth, memory)


def _largest_at(belief: Float[Array, " S"], vectors: Float[Array, "S K E"]) -> Real:
    """Σ_e max_k `belief` · `vectors[:, k, e]`."""
    values = belief_times(belief, vectors.reshape(len(belief), -1)).reshape(vectors.shape[1:])
    return across(jnp.add, computed_once(reduce(larger, values)), 0)[0]
