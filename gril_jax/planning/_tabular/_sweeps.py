"""Backward induction for all members at once, laid out for speed.

`functional.backward_induction` is the plain version, against which this is tested.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Bool, Float, Int, Integer, UInt8

from gril_jax._numerics._compiling import tuned_jit
from gril_jax._numerics._records import Array, Index, Real, pick
from gril_jax._numerics._vectors import across
from gril_jax.envs._forms._tabular import MdpArrays, Tabular
from gril_jax.planning._tabular._policies import iterate_policies
from gril_jax.planning._units import EPS, RewardUnits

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
        values, shared = lax.optimization_barrier(onward.T), next_state.shape[-1] == 1
        later = pick(values, next_state[..., 0]) if shared else pick(values, next_state, members)
        terms = probs * (weight * reward + (1 - weight) * later)
        return lax.optimization_barrier(across(jnp.add, terms, 0)[0])


def best_of(q: Float[Array, "A S M"]) -> Float[Array, "M S"]:
    return across(jnp.maximum, q, 0)[0].T


class PolicyTables(NamedTuple):
    """A plan for W steps."""

    onward: Float[Array, "*W M S"]  # V_{t+1} of the state that step t arrives in
    policy: Integer[Array, "*W M S"]  # the first of the best actions
    best: UInt8[Array, "*W M S bytes"]  # all of them, as a bit for each action


@tuned_jit
def sweep(
    form: MdpArrays,
    value: Float[Array, "M S"],
    first: Index,
    steps: Index,
    weights: Array,
    units: RewardUnits,
) -> tuple[Float[Array, "M S"], PolicyTables]:
    """From V at step `first + steps`, V at `first` and the plan's tables for the steps between."""
    backups, allowed = Backups.of(form), getattr(form, "allowed", None)
    actions = np.arange(form.actions, dtype=np.min_scalar_type(form.actions))[:, None, None]

    def back(done: Index, carry: tuple[Array, PolicyTables]) -> tuple[Array, PolicyTables]:
        slot = steps - 1 - done
        value = form.onward(carry[0], first + slot)
        q = backups.q(value, first + slot, weights[slot])
        # The same rule as `first_best`, whose argmax over a last axis would slow this by a third.
        good = q >= units.least_tied(best_of(q).T[None], weights[slot])
        good = good if allowed is None else good & allowed.T[..., None]
        lowest = across(jnp.minimum, jnp.where(good, actions, actions[-1:]), 0)
        row = PolicyTables(value, lowest[0].T, jnp.packbits(good, axis=0, bitorder="little").T)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return best_of(q), jax.tree.map(write, carry[1], row)

    shape, words = (len(weights), *value.shape), -(-form.actions // 8)
    empty = jnp.zeros(shape), jnp.zeros(shape, actions.dtype), jnp.zeros((*shape, words), jnp.uint8)
    return lax.fori_loop(0, steps, back, (value, PolicyTables(*empty)))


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
    done, rounds = 0, max(1, _SWEEPS_PER_CALL // len(weights))
    # Switch to policy iteration once sweeps have cost about as much as a dense solve would.
    patience = form.states**2 / (form.actions * form.probs.shape[-1]) - _COMPILE_SWEEPS
    solvable = len(weights) == 1 and form.episode_length == 0 and 1 < factor < 1e12
    while True:
        if solvable and done >= min(patience, _MOST_PATIENCE):
            value, change = iterate_policies(form, first, float(weights[0]), value)
            solvable = False
            if np.all(change <= enough * (1 + np.abs(value))):
                return value, (factor + 1) * (change + 2 * EPS * np.abs(value))
        found = _rounds(form, value, np.int32(first), weights, rounds, enough)
        (value, common, own), done = jax.device_get(found), done + rounds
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
    size = form.members * form.states
    member, _, state, _, _ = edges = np.nonzero((form.probs > 0) & taken[:, None, ..., None])
    after = np.broadcast_to(form.next_state, form.probs.shape)[edges]
    starts = np.flatnonzero(np.broadcast_to(form.initial, taken.shape[:2]))
    tails = np.append(member * form.states + state, np.full_like(starts, size))
    heads = np.append(member * form.states + after, starts)
    graph = scipy.sparse.csr_array((np.ones(len(heads)), (tails, heads)), shape=(size + 1,) * 2)
    met = scipy.sparse.csgraph.breadth_first_order(graph, size, return_predecessors=False)
    return np.isin(np.arange(size), met).reshape(taken.shape[:2])
