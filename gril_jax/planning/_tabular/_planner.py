"""The plan for MDPs and machines, and its planner."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer, UInt8

from gril_jax._numerics._records import NEVER, Array, Index, Indices, Real, flat_index, pick
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount
from gril_jax.envs._contracts._model import Filter, Model
from gril_jax.envs._forms._mdps import plain_mdps
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.functional._bellman import one_step
from gril_jax.planning._plan import Plan, Scale
from gril_jax.planning._planner import Planner
from gril_jax.planning._tabular._sweeps import fixed_point, in_units, states_met, sweep

_WORK = 10**11  # outcomes visited in search of a fixed point, before a plan settles for a bound


class TablePlan(Plan):
    form: Tabular  # with rewards in the planner's units
    onward: Float[Array, "W K S"]  # V_{t+1} of the state that step t arrives in
    policy: Integer[Array, "W K S"]  # K is M, unless members share their rows
    ties: UInt8[Array, "W K S bytes"] | None  # a bit for each best action; None if there is one
    bound: Real
    steady: Int[Array, " W"] | None  # what `holds` gives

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
        """Each action's chance, under random ties."""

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

    def values_in(self, state: Index, t: Index) -> Float[Array, " M"]:
        """In the planner's units."""
        members = jnp.arange(self.form.members)
        return jax.vmap(self._q, (0, None, None))(members, state, t).max(axis=-1)

    def error_bound(self, member: Index, world: Index, t: Index) -> Real:
        return self.bound

    def holds(self, t: Index) -> Index | None:
        return None if self.steady is None else pick(self.steady, self._slot(t))

    def _q(self, member: Index, world: Index, t: Index) -> Float[Array, " A"]:
        mdp, weight = self.form.mdp(member, self.form.phase(member, t), world), self._weight(t)
        places = flat_index(self.onward.shape, *self._row(member, t), 0) + mdp.next_state
        q = one_step(mdp._replace(next_state=places), self.onward.ravel(), weight, 1 - weight)
        return self.form.only_permitted(q, world)

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        """Of `onward` and `policy`."""
        return self._slot(t), member


class TablePlanner(Planner[TablePlan]):
    def __init__(self, form: Tabular, discount: Discount, steps: int) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, form, units)
        self._taken = np.zeros((form.members, form.states, form.actions), bool)  # within the run
        self._ties = np.zeros((0, 3), int)  # rows of a state, and two actions that tie in it
        switches = self.form.switch_at
        settled = int(switches[switches < NEVER].max(initial=1))
        size = (9 + -(-form.actions // 8)) * form.members * form.states
        self._lay_out(size, Cycle(settled, self.form.episode_length or 1))

    @cached_property
    def bound(self) -> float:
        """At the states that the members' policies reach, so a pit that they avoid has no part."""
        value, error = self._start_of_sweep
        _ = self._stored, self.cycle and self._repeating  # these fill in `_taken`
        met = states_met(self.form, self._taken)
        if error is None:  # V* is between what one step can be sure of and the best of any step
            best = (
                self.form.mean_of(self.form.reward).reshape(*self.form.probs.shape[:4]).max(axis=-1)
            )
            low = np.where(met, best.min(axis=1), np.inf).min(axis=-1, keepdims=True)
            error = np.maximum(best.max(axis=(1, 2))[:, None] - value, value - low)
        mass = self.discount.remaining(min(self.steps, self.end), max(self.end - self.steps, 0))
        return np.float64(self.units.size * mass * error[met].max())

    def window(self, t: int) -> tuple[TablePlan, int]:
        _ = self.bound  # which sweeps every window once, and so finds the ties
        plan, end = super().window(t)
        return self._completed(plan), end

    def whole(self, last: int) -> TablePlan:
        _ = self.bound
        return self._completed(super().whole(last))

    def _completed(self, plan: TablePlan) -> TablePlan:
        return plan.replace(bound=self.bound, ties=plan.ties if len(self._ties) else None)

    def ties_matter(self, truths: Model) -> bool:
        """Not if they are between actions that are identical in every member and truth."""
        _ = self.bound
        forms = [plain_mdps(x) for x in (self.form, truths)]
        return len(self._ties) > 0 and not all(x and x.identical(*self._ties.T) for x in forms)

    @property
    def _terminal(self) -> Array:
        return self._start_of_sweep[0]

    @cached_property
    def _start_of_sweep(self) -> tuple[Array, Array | None]:
        """V at step `end`, and its errors if it was solved for."""
        sweeps = min(10**8, max(10**4, _WORK // self.form.probs.size))
        if self.cycle:
            weights = self._weights(self.end, self.cycle.period)
            return fixed_point(self.form, self.end, weights, sweeps // len(weights))
        if self.discount.remaining(self.steps, self.end - self.steps) <= PLAN_MASS:
            return np.zeros((self.form.members, self.form.states)), None
        # The rest is too far to sweep. Take it as geometric, at about the rate that holds there.
        period = min(self.form.episode_length or 1, 1000)
        weights = np.full(period, self._weights(self.end, 1000).mean())
        value, _ = fixed_point(self.form, self.end, weights, min(sweeps // 10, 10**5) // period)
        return value, None

    def _sweep(self, values: Array, scale: Scale, steps: int) -> tuple[Array, TablePlan]:
        values, (onward, policy, best) = sweep(
            self.form, values, scale.first, np.int32(steps), scale.weights, self.units
        )
        counted = self._in_use(scale, steps)
        for rows in _distinct(np.asarray(best)[counted & (scale.has_mass > 0)]):
            self._taken |= _unpacked(rows, self.form.actions)
        for rows in _distinct(np.asarray(best)[counted]):
            self._note_ties(rows)
        steady = self.discount.assumptions.decreasing and (not self.cycle or self.cycle.period == 1)
        holds = _holding(np.asarray(policy)) if steady else None
        return values, TablePlan(self.form, onward, policy, best, np.nan, holds, scale=scale)

    def _note_ties(self, best: UInt8[np.ndarray, "M S bytes"]) -> None:
        member, state = np.nonzero(np.bitwise_count(best).sum(axis=-1) > 1)
        tied = _unpacked(best[member, state], self.form.actions)
        row, action = np.nonzero(tied)
        found = np.column_stack([state[row], tied.argmax(axis=-1)[row], action])
        self._ties = np.unique(np.vstack([self._ties, found]), axis=0)


def _unpacked(best: UInt8[np.ndarray, "*rows bytes"], actions: int) -> Bool[np.ndarray, "*rows A"]:
    return np.unpackbits(best, axis=-1, count=actions, bitorder="little") > 0


def _distinct(rows: np.ndarray) -> np.ndarray:
    """Without the steps that repeat the one before."""
    return rows[np.append(True, changes(rows))[: len(rows)]]


def changes(rows: Array) -> Bool[Array, " later"]:
    """Whether each step but the first differs from the one before."""
    return (rows[1:] != rows[:-1]).any(axis=tuple(range(1, rows.ndim)))


def _holding(policy: Integer[Array, "W M S"]) -> Int[Array, " W"]:
    """The steps from each one of a window to the next change of any member's policy."""
    ends = np.append(1 + np.flatnonzero(changes(policy)), NEVER)
    slots = np.arange(len(policy))
    return (ends[np.searchsorted(ends, slots, side="right")] - slots).astype(np.int32)
