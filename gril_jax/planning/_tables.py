"""The planner for MDPs and machines."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from gril_jax._arrays import NEVER, Tensor
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.discounts._lookahead import PLAN_MASS
from gril_jax.envs._form import Form
from gril_jax.planning._induction import TablePlan, fixed_point, in_units, states_met, sweep
from gril_jax.planning._plan import Scale
from gril_jax.planning._planner import Planner

_WORK = 10**11  # outcomes visited in search of a fixed point, before a plan settles for a bound


class TablePlanner(Planner):
    def __init__(self, form: Form, discount: Discount, steps: int) -> None:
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
                self.form._mean(self.form.reward).reshape(*self.form.probs.shape[:4]).max(axis=-1)
            )
            low = np.where(met, best.min(axis=1), np.inf).min(axis=-1, keepdims=True)
            error = np.maximum(best.max(axis=(1, 2))[:, None] - value, value - low)
        mass = self.discount.remaining(min(self.steps, self.end), max(self.end - self.steps, 0))
        return np.float64(self.units.size * mass * error[met].max())

    def window(self, t: int) -> tuple[TablePlan, int]:
        bound = self.bound
        plan, end = super().window(t)
        assert isinstance(plan, TablePlan)
        return plan.replace(bound=bound), end

    @property
    def _terminal(self) -> Tensor:
        return self._start_of_sweep[0]

    @cached_property
    def _start_of_sweep(self) -> tuple[Tensor, Tensor | None]:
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

    def _sweep(self, values: Tensor, scale: Scale, steps: int) -> tuple[Tensor, TablePlan]:
        values, onward, policy = sweep(
            self.form, values, scale.first, np.int32(steps), scale.weights, self.units.grain
        )
        used = steps if scale.first == self.end else np.clip(self.last - scale.first + 1, 0, steps)
        within = np.asarray(policy)[:used][scale.lives[:used] > 0]
        for row in within[np.append(True, _changes(within))[: len(within)]]:
            np.put_along_axis(self._taken, row[..., None], True, axis=-1)
        steady = self.discount.assumptions.decreasing and (not self.cycle or self.cycle.period == 1)
        holds = _holding(np.asarray(policy)) if steady else None
        return values, TablePlan(scale, self.form, onward, policy, np.float64(np.nan), holds)


def _changes(policy: Int[Tensor, "W M S"]) -> Bool[Tensor, " W-1"]:
    return (policy[1:] != policy[:-1]).any(axis=(1, 2))


def _holding(policy: Int[Tensor, "W M S"]) -> Int[Tensor, " W"]:
    """The steps from each one of a window to the next change of any member's policy."""
    changes = np.append(1 + np.flatnonzero(_changes(policy)), NEVER)
    slots = np.arange(len(policy))
    return (changes[np.searchsorted(changes, slots, side="right")] - slots).astype(np.int32)
