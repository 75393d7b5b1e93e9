"""The plan for MDPs and machines, and its planners."""

from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer, UInt8

from gril_jax._core._records import NEVER, Array, Index, Indices, Real, flat_index, pick
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount
from gril_jax.envs._model import Filter, Model, steps_as
from gril_jax.envs._tabular import Machines, Tabular, among, plain_mdps
from gril_jax.functional import one_step
from gril_jax.planning._plan import EPS, Plan, Planner, RewardUnits, WindowInfo
from gril_jax.planning._tabular._sweeps import fixed_point, in_units, states_met, sweep

_WORK = 10**11  # the most outcomes that value iteration visits before it accepts an error bound


class TablePlan(Plan):
    form: Tabular  # with rewards in the planner's units
    onward: Float[Array, "W K S"]  # V_{t+1} of the state that step t arrives in
    policy: Integer[Array, "W K S"]  # K is M, unless members share their rows
    ties: UInt8[Array, "W K S bytes"] | None  # a bit for each best action; None without ties
    bound: Real
    steps_to_change: Int[Array, " W"] | None  # of any member's policy; see `holds`

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        state = self.form.state_of(filter, member)
        return pick(self.policy, *self._row(member, t), state).astype(jnp.int32)

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        actions = np.arange(self.form.actions)
        if self.ties is None:
            return actions == self.action(member, filter, t)
        row = pick(self.ties, *self._row(member, t), self.form.state_of(filter, member))
        return jnp.repeat(row, 8)[: len(actions)] >> (actions % 8).astype(np.uint8) & 1 > 0

    @property
    def has_ties(self) -> bool:
        return self.ties is not None

    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        def of(member: Index) -> Float[Array, " A"]:
            return self._q(member, self.form.state_of(filter, member), t)

        return self._in_reward_units(jax.vmap(of)(jnp.arange(self.form.members)), t)

    def policies(self, t: Index) -> Float[Array, "M S A"]:
        """Each member's probability of each action in each state, with ties drawn uniformly."""

        def of(member: Index, state: Index) -> Float[Array, " A"]:
            return self.action_law(member, self.form.all_in(state), t, True)

        states = jnp.arange(self.form.states, dtype=jnp.int32)
        members = jnp.arange(self.form.members, dtype=jnp.int32)
        return jax.vmap(jax.vmap(of, (None, 0)), (0, None))(members, states)

    def shares(self, random: bool, rows: Any = ...) -> Float[np.ndarray, "... S A"]:
        """For the host: `action_law` in every state, for these `rows` of (step, member)."""
        actions = self.form.actions
        if self.ties is None or not random:
            return 1.0 * (np.asarray(self.policy)[rows][..., None] == np.arange(actions))
        tied = _unpacked(np.asarray(self.ties)[rows], actions)
        return tied / tied.sum(axis=-1, keepdims=True)

    def onward_at(self, t: Index) -> Float[Array, "M S"]:
        """Each member's row of `onward` for step `t`, in the planner's units."""
        return pick(self.onward, *self._row(np.arange(self.form.members), t))

    def error_bound(self, member: Index, world: Index, t: Index) -> Real:
        return self.bound

    def holds(self, t: Index) -> Index | None:
        return None if self.steps_to_change is None else pick(self.steps_to_change, self._slot(t))

    def _q(self, member: Index, world: Index, t: Index) -> Float[Array, " A"]:
        mdp, weight = self.form.mdp(member, self.form.phase(member, t), world), self._weight(t)
        places = flat_index(self.onward.shape, *self._row(member, t), 0) + mdp.next_state
        q = one_step(mdp._replace(next_state=places), self.onward.ravel(), weight, 1 - weight)
        return self.form.only_permitted(q, world)

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        """The first two indices into `onward` and `policy`."""
        return self._slot(t), member


class TablePlanner(Planner[TablePlan]):
    def __init__(self, form: Tabular, discount: Discount, steps: int) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, units)
        self._optimal = np.zeros((form.members, form.states, form.actions), bool)  # at some step
        self._ties = np.zeros((0, 3), int)  # rows of a state, and two actions that tie in it
        size = (9 + -(-form.actions // 8)) * form.members * form.states
        self._lay_out(size, Cycle(form.last_switch, form.episode_length or 1))

    @cached_property
    def bound(self) -> float:
        """The largest error at states that the policies reach, so penalties they avoid add none."""
        value, error = self._start_of_sweep
        _ = self._stored, self.cycle and self._repeating  # sweeping fills in `_optimal`
        met = states_met(self.form, self._optimal)
        # V* lies between the least and the largest of the states' best mean rewards.
        if error is None:
            means = self.form.mean_of(self.form.reward)
            best = means.reshape(*self.form.probs.shape[:4]).max(axis=-1)
            low = np.where(met, best.min(axis=1), np.inf).min(axis=-1, keepdims=True)
            error = np.maximum(best.max(axis=(1, 2))[:, None] - value, value - low)
        mass = self.discount.remaining(min(self.steps, self.end), max(self.end - self.steps, 0))
        return np.float64(self.units.size * mass * error[met].max())

    @cached_property
    def _overall(self) -> dict[str, Any]:
        bound = self.bound  # which sweeps every window once, and so finds the ties
        return {"bound": bound} if len(self._ties) else {"bound": bound, "ties": None}

    def ties_matter(self, truths: Model) -> bool:
        """False if all tied actions have identical outcomes in every member and truth."""
        _ = self.bound
        forms = [plain_mdps(x) for x in (self.form, truths)]
        return len(self._ties) > 0 and not all(x and x.identical(*self._ties.T) for x in forms)

    @property
    def _terminal(self) -> Array:
        return self._start_of_sweep[0]

    @cached_property
    def _start_of_sweep(self) -> tuple[Array, Array | None]:
        """V at step `end`, and a bound on its error in each state if it is a true fixed point."""
        sweeps = min(10**8, max(10**4, _WORK // self.form.probs.size))
        if self.cycle:
            weights = self._weights(self.end, self.cycle.period)
            return fixed_point(self.form, self.end, weights, sweeps // len(weights))
        if self.discount.remaining(self.steps, self.end - self.steps) <= PLAN_MASS:
            return np.zeros((self.form.members, self.form.states)), None
        # The remaining mass is too far off to sweep. Approximate it as geometric, at its mean λ.
        period = min(self.form.episode_length or 1, 1000)
        weights = np.full(period, self._weights(self.end, 1000).mean())
        value, _ = fixed_point(self.form, self.end, weights, min(sweeps // 10, 10**5) // period)
        return value, None

    def _sweep(self, values: Array, info: WindowInfo, steps: int) -> tuple[Array, TablePlan]:
        values, (onward, policy, best) = sweep(
            self.form, values, info.first, np.int32(steps), info.weights, self.units
        )
        counted = self._in_use(info, steps)
        for rows in _distinct(np.asarray(best)[counted & (info.has_mass > 0)]):
            self._optimal |= _unpacked(rows, self.form.actions)
        for rows in _distinct(np.asarray(best)[counted]):
            self._note_ties(rows)
        periodic = self.cycle and self.cycle.period > 1
        rarely_changes = self.discount.assumptions.decreasing and not periodic
        holds = _steps_to_change(np.asarray(best)) if rarely_changes else None
        return values, TablePlan(self.form, onward, policy, best, np.nan, holds, scale=info)

    def _note_ties(self, best: UInt8[np.ndarray, "M S bytes"]) -> None:
        member, state = np.nonzero(np.bitwise_count(best).sum(axis=-1) > 1)
        tied = _unpacked(best[member, state], self.form.actions)
        row, action = np.nonzero(tied)
        found = np.column_stack([state[row], tied.argmax(axis=-1)[row], action])
        self._ties = np.unique(np.vstack([self._ties, found]), axis=0)


def _unpacked(best: UInt8[np.ndarray, "*rows bytes"], actions: int) -> Bool[np.ndarray, "*rows A"]:
    return np.unpackbits(best, axis=-1, count=actions, bitorder="little") > 0


def _distinct(rows: np.ndarray) -> np.ndarray:
    """`rows` without those that equal the row before."""
    return rows[np.append(True, changes(rows))[: len(rows)]]


def changes(rows: Array) -> Bool[Array, " later"]:
    """Whether each step but the first differs from the one before."""
    return (rows[1:] != rows[:-1]).any(axis=tuple(range(1, rows.ndim)))


def _steps_to_change(best: UInt8[Array, "W M S bytes"]) -> Int[Array, " W"]:
    """The steps from each one of a window to the next change of any best actions."""
    ends = np.append(1 + np.flatnonzero(changes(best)), NEVER)
    slots = np.arange(len(best))
    return (ends[np.searchsorted(ends, slots, side="right")] - slots).astype(np.int32)


_MOST_BYTES = 2**26  # of a table by lead


class LeadPlan(TablePlan):
    """Rows run from the longest lead, which serves all longer ones too, down to a lead of 0."""

    group: Int[Array, " M"]  # members that differ only in when they switch share a group

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        longest = len(self.policy) - 1
        lead = jnp.clip(pick(self.form.switch_at, member, 0) - t, 0, longest)
        return longest - lead, pick(self.group, member)


class LeadPlanner(Planner[LeadPlan]):
    """For machines that switch once, under a geometric discount.

    A member's plan then depends on the step only through its *lead*, the steps left until its
    switch. So members that differ in nothing else share one table, whatever the run's length.
    """

    def __init__(self, form: Machines, discount: Discount, steps: int, group: Array) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, units)
        self.end, self._group, self._longest = 1, group, _longest_lead(form, discount)
        distinct = among(form, np.unique(group, return_index=True)[1])
        distinct = distinct.replace(switch_at=np.full_like(distinct.switch_at, self._longest + 1))
        self._shared = TablePlanner(distinct, discount, self._longest + 1)
        self.bytes, self._reward_range = self._shared.bytes, form.reward_range()

    @classmethod
    def if_smaller(cls, form: Tabular, discount: Discount, steps: int) -> Self | None:
        """A planner, if the class suits one and its table is at most 1/4 of the usual size."""
        if not steps_as(form, Machines) or form.phases != 2 or discount.cycle != Cycle(1, 1):
            return None
        tables = [x.reshape(form.members, -1) for x in (form.probs, form.next_state, form.initial)]
        rows = np.hstack(tables)
        group = np.unique(rows.view(f"V{rows.strides[0]}"), return_inverse=True)[1].ravel()
        size = (_longest_lead(form, discount) + 1) * (int(group.max()) + 1)
        plain = form.members * min(form.last_switch, steps)
        if 4 * size > plain or 9 * size * form.states > _MOST_BYTES:
            return None
        return cls(form, discount, steps, group.astype(np.int32))

    @cached_property
    def bound(self) -> float:
        low, high = self._reward_range
        return self._shared.bound + (high - low) * self.discount.remaining(1, self._longest)

    @cached_property
    def _repeating(self) -> LeadPlan:
        rows = self._shared.whole(self._longest + 1)
        tables = rows.onward, rows.policy, rows.ties, self.bound, None, self._group
        return LeadPlan(self.form, *tables, scale=self._window_info(1, 1))


def _longest_lead(form: Tabular, discount: Discount) -> int:
    """The lead beyond which a switch changes no value by more than its rounding."""
    low, high = form.reward_range()
    size = float(RewardUnits.of(form).size)
    return max(int(discount.horizon(1, EPS / 8 * size / max(high - low, size))), 1)
