"""The plan for MDPs and machines, its planners, and their value iteration.

`functional.backward_induction` is the plain version of that iteration, and tests compare the two.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Integer, UInt8
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import splu

from gril_jax._base._arrays import NEVER, Array, Index, Indices, Real, flat_index, pick
from gril_jax._base._overriding import is_plain
from gril_jax._base._sparse import reachable
from gril_jax._compiling._jit import tuned_jit
from gril_jax._fast._vectors import across
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount
from gril_jax.envs._forms._model import Filter, Model
from gril_jax.envs._forms._tabular import Machines, MdpArrays, Tabular, among, plain_mdps
from gril_jax.functional import one_step
from gril_jax.planning._plan import EPS, Plan, RewardUnits, WindowInfo
from gril_jax.planning._planner import Planner, Swept

_GROUP_OUTCOMES = 2**19  # solved at once, which bounds the memory of the LU factors


def iterate_policies(
    form: MdpArrays, t: int, weight: float, value: Float[Array, "M S"]
) -> tuple[Float[np.ndarray, "M S"], Float[np.ndarray, "M S"]]:
    """V* under step `t`'s dynamics and a constant λ = `weight`, and its Bellman residual.

    It starts from the policy that is greedy for `value`. Residuals are in extended precision, since
    otherwise a horizon of 10⁵ steps would cost five digits.
    """
    phases = np.sum(np.asarray(form.switch_at) <= t, axis=-1)
    value = np.asarray(value)
    tables = form.full_arrays()
    count = min(form.probs.size // _GROUP_OUTCOMES + 1, form.members)
    groups = np.array_split(np.arange(form.members), count)
    solved = [
        _iterate(weight, value[x], *(table[x, phases[x]] for table in tables)) for x in groups
    ]
    value, change = map(np.concatenate, zip(*solved, strict=True))
    return value, change


def _iterate(
    weight: float, value: np.ndarray, *tables: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    probs, after, reward = tables
    members, states = np.ogrid[: len(value), : value.shape[1]]
    after = after + states.size * members[..., None, None]  # among the states of all members
    now = weight * np.sum(probs * reward, axis=-1)
    later = 1 - np.longdouble(weight)

    def advantages(value: np.ndarray, rows: Any = ...) -> np.ndarray:
        """Q − V, from differences of V, since rows of probabilities sum to 1 only to rounding."""
        own = value[..., None] if rows is ... else value
        rise = np.sum(probs[rows] * (value.ravel()[after[rows]] - own[..., None]), axis=-1)
        return now[rows] - weight * own + later * rise

    estimate = np.asarray(value)
    for _ in range(4 * math.isqrt(states.size)):  # each sweep saves about one solve, and is cheaper
        estimate = np.max(
            now + (1 - weight) * np.einsum("msab,msab->msa", probs, estimate.ravel()[after]), -1
        )
    estimate = estimate.astype(np.longdouble)
    policy = advantages(estimate).argmax(axis=-1)
    for _ in range(20 + 2 * states.size):
        taken = members, states, policy
        solve = _linear_solver(float(later) * probs[taken], after[taken])
        estimate = np.zeros_like(
            estimate
        )  # drops the rounding of an earlier policy's large penalties
        for _ in range(3):
            estimate += solve(advantages(estimate, taken).astype(float).ravel()).reshape(
                estimate.shape
            )
        advantage = advantages(estimate)
        better = advantage.max(axis=-1) > advantage[taken] + EPS / 2 * (1 + np.abs(estimate))
        if not better.any():
            break
        policy = np.where(better, advantage.argmax(axis=-1), policy)
    return estimate.astype(float), np.abs(advantage.max(axis=-1)).astype(float)


def _linear_solver(
    shares: Float[np.ndarray, "M S B"], after: Int[np.ndarray, "M S B"]
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that solves x = b + Σ shares × x[after] for x, given b.

    It does not pivot, so a huge penalty adds no rounding to states that cannot reach it.
    """
    size = math.prod(shares.shape[:2])
    possible = shares.ravel() > 0
    rows = np.repeat(np.arange(size), shares.shape[-1])[possible]
    moves = csc_array((shares.ravel()[possible], (rows, after.ravel()[possible])), (size, size))
    options = {"SymmetricMode": True}
    return splu(eye_array(size, format="csc") - moves, "MMD_AT_PLUS_A", 0, options=options).solve


_COMPILE_SWEEPS = 1000  # compiling costs about as much as so many sweeps
_MOST_PATIENCE = 4096  # the most sweeps before policy iteration takes over
_SWEEPS_PER_CALL = 256  # so that Python regains control, and can handle Ctrl-C


def in_units(form: Tabular) -> tuple[Tabular, RewardUnits]:
    """`form` with its rewards in the planner's units, and those units."""
    units = RewardUnits.of(form)
    return form.replace(reward=units(form.reward)), units


class Backups(NamedTuple):
    """A class with its members last, so that a CPU backs up a whole vector of them at once."""

    form: MdpArrays
    probs: Float[Array, "P B A S M"]
    next_state: Int[Array, "P B A S #M"]
    reward: Float[Array, "1 B #A #S 1"]

    @classmethod
    def of(cls, form: MdpArrays) -> "Backups":
        tables = (x.transpose(1, 4, 3, 2, 0) for x in (form.probs, form.next_state, form.reward))
        return cls(form, *lax.optimization_barrier(tuple(tables)))

    def q(self, onward: Float[Array, "M S"], t: Index, weight: Real) -> Float[Array, "A S M"]:
        """Normalised Q_t from the values of the states arrived in, where `weight` is γ_t / Γ_t."""
        members = jnp.arange(self.form.members, dtype=jnp.int32)
        phases = jnp.reshape(self.form.phase(members, t), (1, 1, 1, 1, -1))
        probs, next_state, reward = (
            (x if len(x) == 1 else jnp.take_along_axis(x, phases, 0, mode="promise_in_bounds"))[0]
            for x in self[1:]
        )
        values = lax.optimization_barrier(onward.T)
        shared = next_state.shape[-1] == 1
        later = pick(values, next_state[..., 0]) if shared else pick(values, next_state, members)
        terms = probs * (weight * reward + (1 - weight) * later)
        return lax.optimization_barrier(across(jnp.add, terms, 0)[0])


def best_of(q: Float[Array, "A S M"]) -> Float[Array, "M S"]:
    return across(jnp.maximum, q, 0)[0].T


@tuned_jit
def sweep(
    form: MdpArrays,
    value: Float[Array, "M S"],
    first: Index,
    steps: Index,
    weights: Array,
    units: RewardUnits,
) -> tuple[Float[Array, "M S"], tuple[Array, Array, Array]]:
    """Back V up from step `first + steps` to `first`.

    Also returns a `TablePlan`'s `onward`, `policy` and `ties` for the steps between.
    """
    backups = Backups.of(form)
    allowed = getattr(form, "allowed", None)

    def back(done: Index, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        slot = steps - 1 - done
        value = form.onward(carry[0], first + slot)
        q = backups.q(value, first + slot, weights[slot])
        good = q >= units.least_tied(best_of(q).T[None], weights[slot])
        good = good if allowed is None else good & allowed.T[..., None]
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return best_of(q), jax.tree.map(write, carry[1], (value, _packed(good)))

    shape = (len(weights), *value.shape)
    small = np.min_scalar_type(form.actions + 8)
    firsts = np.arange(0, form.actions, 8, dtype=small)[None, None, None]  # of each byte's actions
    empty = jnp.zeros(shape), jnp.zeros((*shape[:2], form.states * firsts.size), jnp.uint8)
    start, (onward, best) = lax.fori_loop(0, steps, back, (value, empty))
    best = best.reshape(*shape, -1)
    lowest_bit = firsts + lax.population_count(~best & best - 1)
    policy = across(jnp.minimum, jnp.where(best > 0, lowest_bit, form.actions - 1), 3)[..., 0]
    return start, (onward, policy, best)


def _packed(good: Bool[Array, "A S M"]) -> UInt8[Array, "M bytes"]:
    """A bit for each state and action, in whole bytes for each state."""
    if len(good) > 8:
        return jnp.packbits(good, axis=0, bitorder="little").T.reshape(good.shape[2], -1)
    bits = 2 ** np.arange(len(good), dtype=np.uint8)[:, None, None]  # several times faster
    return across(jnp.add, jnp.where(good, bits, 0), 0)[0].T


def fixed_point(
    form: MdpArrays, first: int, weights: Float[Array, " W"], most: int
) -> tuple[Float[Array, "M S"], Float[Array, "M S"]]:
    """V at step `first` if `weights` repeat for ever, and a bound on its error in each state.

    Value iteration takes at most `most` rounds, each one period. If a round changes V by d and
    discounts by β, the remaining change lies between β / (1 − β) times the least and the largest d
    that a policy meets (MacQueen's bounds). So V's error in a state is at most the largest bound
    among the states that it leads to.
    """
    value: Array = np.zeros((form.members, form.states))
    if not weights.any():
        return value, value
    with np.errstate(divide="ignore", over="ignore"):
        factor = 1 / np.expm1(-np.log1p(-weights).sum())  # β / (1 − β)
    precision = min(5e-13, 5e-11 * weights[weights > 0].min())
    enough = max(precision / max(factor, 1), EPS * (1 + np.sqrt(form.probs.shape[-1]) / 2))
    most = min(most, int(600 * (factor + 1)))  # by then βⁿ < e⁻⁶⁰⁰, which erases any reward
    done = 0
    rounds = max(1, _SWEEPS_PER_CALL // len(weights))
    # Switch to policy iteration once sweeps have cost about as much as a dense solve would.
    patience = form.states**2 / (form.actions * form.probs.shape[-1]) - _COMPILE_SWEEPS
    solvable = len(weights) == 1 and form.episode_length == 0 and 1 < factor < 1e12
    while True:
        if solvable and done >= min(patience, _MOST_PATIENCE):
            value, change = iterate_policies(form, first, float(weights[0]), value)
            solvable = False
            if np.all(change <= enough * (1 + np.abs(value))):
                return value, (factor + 1) * (change + 2 * EPS * np.abs(value))
        outcome = _rounds(form, value, np.int32(first), weights, rounds, enough)
        value, common, own = jax.device_get(outcome)
        done = done + rounds
        settled = np.all(own <= enough * (1 + np.abs(value)), axis=-1, keepdims=True)
        if settled.all() or done >= most:
            own = np.where(settled, own, own.max(axis=-1, keepdims=True))
            rounding = 2 * EPS * (factor + 1) * (np.abs(value) + np.abs(common))
            return value + factor * common, factor * own + rounding


@tuned_jit
def _rounds(
    form: MdpArrays, value: Array, first: Index, weights: Array, most: Index, enough: Real
) -> tuple[Array, Array, Array]:
    """Up to `most` rounds of value iteration.

    Returns V; its last change in the state of least |V|, which has the least rounding; and each
    state's distance from that change.
    """
    backups = Backups.of(form)

    def parts(value: Array, change: Array) -> tuple[Array, Array, Array]:
        smallest = jnp.abs(value) == jnp.min(jnp.abs(value), axis=-1, keepdims=True)
        common = jnp.max(jnp.where(smallest, change, -jnp.inf), axis=-1, keepdims=True)
        return value, common, jnp.abs(change - common)

    def unsettled(carry: tuple[Index, Array, Array]) -> Array:
        done, value, change = carry
        moving = jnp.any(parts(value, change)[2] > enough * (1 + jnp.abs(value)))
        return (done == 0) | (done < most) & moving

    def one_round(carry: tuple[Index, Array, Array]) -> tuple[Index, Array, Array]:
        def back(value: Array, slot: Index) -> tuple[Array, None]:
            t = first + slot
            return best_of(backups.q(form.onward(value, t), t, weights[slot])), None

        done, before, _ = carry
        value, _ = lax.scan(back, before, jnp.arange(len(weights)), reverse=True)
        return done + 1, value, value - before

    start: tuple[Index, Array, Array] = 0, value, value
    return parts(*lax.while_loop(unsettled, one_round, start)[1:])


def states_met(form: MdpArrays, taken: Bool[np.ndarray, "M S A"]) -> Bool[np.ndarray, "M S"]:
    """The states that each member can reach from its start by the `taken` actions."""
    member, _, state, _, _ = edges = np.nonzero((form.probs > 0) & taken[:, None, ..., None])
    after = np.broadcast_to(form.next_state, form.probs.shape)[edges]
    starts = np.broadcast_to(form.initial > 0, taken.shape[:2])
    first = member * form.states
    return reachable(first + state, first + after, starts.ravel()).reshape(starts.shape)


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
        """On the host: each action's probability in each state, for `rows` of (step, member)."""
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
        mdp = self.form.mdp(member, self.form.phase(member, t), world)
        weight = self._weight(t)
        places = flat_index(self.onward.shape, *self._row(member, t), 0) + mdp.next_state
        q = one_step(mdp._replace(next_state=places), self.onward.ravel(), weight, 1 - weight)
        return self.form.only_permitted(q, world)

    def _row(self, member: Indices, t: Index) -> tuple[Indices, Indices]:
        """The first two indices into `onward` and `policy`."""
        return self._slot(t), member


@dataclass(frozen=True)
class BestActions:
    """Which actions are the best at some of the steps that were swept."""

    optimal: Bool[np.ndarray, "M S A"]
    ties: Int[np.ndarray, "N 3"]  # rows of a state, and two actions that tie in it

    def __or__(self, other: "BestActions") -> "BestActions":
        ties = np.unique(np.vstack([self.ties, other.ties]), axis=0)
        return BestActions(self.optimal | other.optimal, ties)


class TablePlanner(Planner[TablePlan]):
    def __init__(self, form: Tabular, discount: Discount, steps: int) -> None:
        self.form, units = in_units(form)
        super().__init__(discount, steps, units)
        size = (9 + -(-form.actions // 8)) * form.members * form.states
        self._lay_out(size, Cycle(form.last_switch, form.episode_length or 1))

    @cached_property
    def bound(self) -> float:
        """The largest error at states that the policies reach, so penalties they avoid add none."""
        value, error = self._start_of_sweep
        met = states_met(self.form, self._survey.findings.optimal)
        # V* lies between the least and the largest of the states' best mean rewards.
        if error is None:
            means = self.form.mean_of(self.form.reward)
            best = means.reshape(*self.form.probs.shape[:4]).max(axis=-1)
            low = np.where(met, best.min(axis=1), np.inf).min(axis=-1, keepdims=True)
            error = np.maximum(best.max(axis=(1, 2))[:, None] - value, value - low)
        mass = self.discount.remaining(min(self.steps, self.end), max(self.end - self.steps, 0))
        return np.float64(self.units.size * mass * error[met].max())

    def _completed(self, plan: TablePlan) -> TablePlan:
        has_ties = len(self._survey.findings.ties) > 0
        return plan.replace(bound=self.bound, ties=plan.ties if has_ties else None)

    def ties_matter(self, truths: Model) -> bool:
        """False if all tied actions have identical outcomes in every member and truth."""
        ties = self._survey.findings.ties
        forms = [plain_mdps(x) for x in (self.form, truths)]
        return len(ties) > 0 and not all(x and x.identical(*ties.T) for x in forms)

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

    def _sweep(self, values: Array, info: WindowInfo, steps: int) -> Swept[TablePlan]:
        values, (onward, policy, best) = sweep(
            self.form, values, info.first, np.int32(steps), info.weights, self.units
        )
        periodic = self.cycle and self.cycle.period > 1
        rarely_changes = self.discount.assumptions.decreasing and not periodic
        holds = _steps_to_change(np.asarray(best)) if rarely_changes else None
        plan = TablePlan(self.form, onward, policy, best, np.nan, holds, scale=info)
        return Swept(values, plan, self._best_actions(np.asarray(best), info, steps))

    def _best_actions(
        self, best: UInt8[np.ndarray, "W M S bytes"], info: WindowInfo, steps: int
    ) -> BestActions:
        counted = self._in_use(info, steps)
        any_step = np.bitwise_or.reduce(best[counted & (info.has_mass > 0)], axis=0)
        ties = np.zeros((0, 3), int)
        for at_a_step in _distinct(best[counted]):
            ties = np.unique(np.vstack([ties, _ties_in(at_a_step, self.form.actions)]), axis=0)
        return BestActions(_unpacked(any_step, self.form.actions), ties)


def _ties_in(best: UInt8[np.ndarray, "M S bytes"], actions: int) -> Int[np.ndarray, "N 3"]:
    """Rows of a state, its first best action, and each best action, where it has several."""
    member, state = np.nonzero(np.bitwise_count(best).sum(axis=-1) > 1)
    tied = _unpacked(best[member, state], actions)
    row, action = np.nonzero(tied)
    return np.column_stack([state[row], tied.argmax(axis=-1)[row], action])


def _unpacked(best: UInt8[np.ndarray, "*rows bytes"], actions: int) -> Bool[np.ndarray, "*rows A"]:
    return np.unpackbits(best, axis=-1, count=actions, bitorder="little") > 0


def _distinct(rows: np.ndarray) -> np.ndarray:
    """`rows` without those that equal the row before."""
    return rows[np.append(True, _changes(rows))[: len(rows)]]


def _changes(rows: Array) -> Bool[Array, " later"]:
    """Whether each step but the first differs from the one before."""
    return (rows[1:] != rows[:-1]).any(axis=tuple(range(1, rows.ndim)))


def _steps_to_change(best: UInt8[Array, "W M S bytes"]) -> Int[Array, " W"]:
    """The steps from each one of a window to the next change of any best actions."""
    ends = np.append(1 + np.flatnonzero(_changes(best)), NEVER)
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
        self.end = 1
        self._group = group
        self._longest = _longest_lead(form, discount)
        distinct = among(form, np.unique(group, return_index=True)[1])
        distinct = distinct.replace(switch_at=np.full_like(distinct.switch_at, self._longest + 1))
        self._shared = TablePlanner(distinct, discount, self._longest + 1)
        self.bytes = self._shared.bytes
        self._reward_range = form.reward_range()

    @classmethod
    def if_smaller(cls, form: Tabular, discount: Discount, steps: int) -> Self | None:
        """A planner, if the class suits one and its table is at most 1/4 of the usual size."""
        if not is_plain(form, Machines) or form.phases != 2 or discount.cycle != Cycle(1, 1):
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
    def _repeating(self) -> Swept[LeadPlan]:
        rows = self._shared.whole(self._longest + 1)
        tables = rows.onward, rows.policy, rows.ties, self.bound, None, self._group
        return Swept(None, LeadPlan(self.form, *tables, scale=self._window_info(1, 1)))


def _longest_lead(form: Tabular, discount: Discount) -> int:
    """The lead beyond which a switch changes no value by more than its rounding."""
    low, high = form.reward_range()
    size = float(RewardUnits.of(form).size)
    return max(int(discount.horizon(1, EPS / 8 * size / max(high - low, size))), 1)
