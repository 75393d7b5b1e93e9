"""The plan for MDPs and machines, and its planner."""

from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._numerics._records import NEVER, Array, Index, Indices, Real, flat_index, pick
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount
from gril_jax.envs._contracts._model import Filter
from gril_jax.envs._forms._mdps import stand_ins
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
    bound: Real
    steady: Int[Array, " W"] | None  # what `holds` gives

    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        state = self.form.state_of(filter, member)
        return pick(self.policy, *self._row(member, t), state).astype(jnp.int32)

    def tied(self, member: Index, filter: Filter, t: Index) -> Bool[Array, " A"]:
        q = self._q(member, self.form.state_of(filter, member), t)
        return q >= self.scale.units.least_tied(jnp.max(q), self._weight(t))

    def q(self, filter: Filter, t: Index) -> Float[Array, "M A"]:
        def of(member: Index) -> Float[Array, " A"]:
            return self._q(member, self.form.state_of(filter, member), t)

        return self._in_units(jax.vmap(of)(jnp.arange(self.form.members)), t)

    def policies(self, t: Index) -> Int[Array, "M S"]:
        return pick(self.policy, *self._row(jnp.arange(self.form.members), t)).astype(jnp.int32)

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
        switches = self.form.switch_at
        settled = int(switches[switches < NEVER].max(initial=1))
        self._lay_out(9 * form.members * form.states, Cycle(settled, self.form.episode_length or 1))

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
        bound = self.bound
        plan, end = super().window(t)
        return plan.replace(bound=bound), end

    def whole(self, last: int) -> TablePlan:
        bound = self.bound
        return super().whole(last).replace(bound=bound)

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
        values, onward, policy = sweep(
            self.form, values, scale.first, np.int32(steps), scale.weights, self.units
        )
        if (allowed := getattr(self.form, "allowed", None)) is not None:
            policy = stand_ins(allowed).astype(policy.dtype)[np.arange(len(allowed)), policy]
        used = steps if scale.first == self.end else np.clip(self.last - scale.first + 1, 0, steps)
        within = np.asarray(policy)[:used][scale.lives[:used] > 0]
        for row in within[np.append(True, _changes(within))[: len(within)]]:
            np.put_along_axis(self._taken, row[..., None], True, axis=-1)
        steady = self.discount.assumptions.decreasing and (not self.cycle or self.cycle.period == 1)
        holds = _holding(np.asarray(policy)) if steady else None
        return values, TablePlan(self.form, onward, policy, np.nan, holds, scale=scale)


def _changes(policy: Integer[Array, "W M S"]) -> Bool[Array, " later"]:
    return (policy[1:] != policy[:-1]).any(axis=(1, 2))


def _holding(policy: Integer[Array, "W M S"]) -> Int[Array, " W"]:
    """The steps from each one of a window to the next change of any member's policy."""
    changes = np.append(1 + np.flatnonzero(_changes(policy)), NEVER)
    slots = np.arange(len(policy))
    return (changes[np.searchsorted(changes, slots, side="right")] - slots).astype(np.int32)
