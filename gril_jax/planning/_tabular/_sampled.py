"""Planning in an MDP that one run has drawn or estimated for itself."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._base._arrays import NEVER, Array, Index, Real, pick
from gril_jax._base._timelines import Piecewise
from gril_jax._fast._chunks import over_chunks, rows_of, with_rows
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._linear import solve_dominant
from gril_jax._fast._loops import repeat, scan
from gril_jax._fast._random import Key, uniforms
from gril_jax._fast._vectors import across
from gril_jax.discounts._discount import PLAN_MASS, Cycle, Discount, lookahead
from gril_jax.discounts._epochs import Epochs
from gril_jax.planning._plan import tie_slack

_FEW_STATES = 16


class Sweep(NamedTuple):
    """λ for each step from an epoch's start, or one for all. A plan looks `depth` steps ahead."""

    weights: Float[Array, " D"]
    depth: Index


class DiscountedSweeps(Piecewise[Sweep]):
    """The `Sweep` of each epoch, which goes on past its end until little of the mass is left."""

    def __init__(self, discount: Discount, epochs: Epochs, last: int) -> None:
        self.discount, self.epochs, self.last = discount, epochs, last
        self.stationary = discount.cycle == Cycle(1, 1)
        self.rows = 1 if self.stationary else int(min(epochs.lengths.max(), last))  # of a policy
        # A horizon may also shrink, as a lifetime's does.
        t = np.union1d(np.arange(1, min(last, 2**10)), np.geomspace(1, last, 2**8).round())
        widest = int(t[discount.horizon(t, PLAN_MASS).argmax()])
        self.beyond = max(lookahead(discount, x, PLAN_MASS) for x in (widest, last))
        self.bound = float(discount.remaining(t, self.beyond).max())

    def piece(self, t: int) -> tuple[Sweep, int]:
        start, end = map(int, self.epochs.evaluate(np.array(t)))
        weights = self.discount.weight(start + np.arange(self.rows + self.beyond))
        steps = min(end - start, self.rows)
        depth = steps + min(lookahead(self.discount, start + steps, PLAN_MASS), self.beyond)
        return Sweep(weights, np.int32(depth)), NEVER if self.stationary else end


class DrawnMdp(NamedTuple):
    """An MDP as one run plans in it. Its rewards have a size of about 1."""

    probs: Float[Array, "S A B ..."]
    reward: Float[Array, "S A ..."]  # the mean
    bonus: Float[Array, "S A ..."] | None = None  # added to the normalised Q; −∞ forbids an action
    next_state: Int[Array, "S A B ..."] | None = None  # if its branches are this run's own
    used: Index | None = None  # then: no branch leads beyond so many first states


def tie_ranks(key: Key, states: int, actions: int) -> Int[Array, "S A"]:
    """Of tied actions, the one of the highest rank is taken: the first, or with a `key` any.

    A rank's last bits count down from the first action, and the others are random.
    """
    ranks, bits = np.arange(actions, dtype=np.int32)[None, ::-1], actions.bit_length()
    if key is None:
        return jnp.broadcast_to(ranks, (states, actions))
    return (uniforms(key, states, actions) * 2.0 ** (30 - bits)).astype(jnp.int32) << bits | ranks


def _highest_rank(tied: Bool[Array, "S A ..."], ranks: Array) -> Array:
    return across(jnp.maximum, jnp.where(tied, ranks, 0), 1)[:, 0]


def _action_of(rank: Array, actions: int) -> Int[Array, "..."]:
    return actions - 1 - (rank.astype(jnp.int32) & 2 ** actions.bit_length() - 1)


def optimal_policy(
    next_state: Int[Array, "S A B"] | None,
    sweep: Sweep,
    mdp: DrawnMdp,
    ranks: Int[Array, "S A"],
    rows: int,
    ceiling: float = math.inf,
    *,
    may_lose: float | None = None,
) -> Integer[Array, "W S"]:
    """Backward induction, with no Q above `ceiling`. Row k is the policy k steps into the sweep.

    Without `next_state`, branch s leads to state s. For a constant λ and rows that sum to 1, it
    can stop once a sweep adds so nearly the same to every state that the policy `may_lose` only so
    much. Where the states mix, that is long before the sweep's `depth`.
    """
    induct = partial(_induct, rows, ceiling, may_lose)
    if mdp.used is not None:  # each chunk gets its own last axis, or XLA would copy them all
        return induct(next_state, sweep, mdp, ranks)[..., 0]
    if next_state is None and len(ranks) > _FEW_STATES:  # one run's rows fill the vectors
        return induct(next_state, sweep, *_as_one_run((mdp, ranks)))[..., 0]
    return runs_last(induct, shared=2)(next_state, sweep, mdp, ranks)


def _as_one_run(tables: Any) -> Any:
    return jax.tree.map(lambda x: x[..., None], tables)


def _induct(
    rows: int,
    ceiling: float,
    may_lose: float | None,
    next_state: Array | None,
    sweep: Sweep,
    mdp: DrawnMdp,
    ranks: Array,
) -> Integer[Array, "W S N"]:
    """`optimal_policy` for N runs, the last axis. All is float64: mixed widths are slow."""
    (states, actions, *runs), used = mdp.reward.shape, mdp.used
    if used is None:
        mdp, ranks = computed_once((mdp, ranks.astype(float)))
    is_used = used is None or np.arange(states)[:, None] < used

    def expected(value: Float[Array, "S N"], part: DrawnMdp) -> Float[Array, "R A N"]:
        probs = part.probs
        if part.next_state is not None:
            return jnp.sum(probs * pick(value[:, 0], part.next_state), axis=2)
        if next_state is not None:
            return across(jnp.add, probs * pick(value, next_state), 2)[:, :, 0]
        if states <= _FEW_STATES:  # written out, the sum is vectorised over the runs
            return reduce(jnp.add, (probs[:, :, s] * value[None, None, s] for s in range(states)))
        return (probs.reshape(-1, states) @ value[:, 0]).reshape(part.reward.shape)

    def of_states(
        value: jax.Array, k: Index, part: DrawnMdp, ranks: Array
    ) -> tuple[jax.Array, Array]:
        weight = pick(sweep.weights, k)
        q = weight * part.reward + (1 - weight) * expected(value, part)
        q = q if part.bonus is None else q + part.bonus
        q = computed_once(q if ceiling == math.inf else jnp.minimum(q, ceiling))
        top = computed_once(jnp.where(k < sweep.depth, across(jnp.maximum, q, 1), 0))
        return top[:, 0], _highest_rank(q >= top - tie_slack(top, weight), ranks)

    def back(value: jax.Array, k: Index) -> tuple[jax.Array, Array]:
        if used is None:
            return of_states(value, k, mdp, ranks)

        def fill(first: Index, size: int, done: Any) -> Any:
            own = rows_of((mdp._replace(used=None), ranks), first, size)
            return with_rows(done, first, of_states(value, k, *_as_one_run(own)))

        return over_chunks(fill, states, used, (value, jnp.zeros(value.shape, ranks.dtype)))

    def again(carry: tuple[Index, jax.Array, Array]) -> tuple[Index, jax.Array, Array]:
        """Four sweeps. A run that has settled stays as it is, so that it depends on no other."""
        left, value, moves = carry
        before = lax.fori_loop(0, 3, lambda _, x: back(x, 0)[0], value)
        after = back(before, 0)[0]
        value = jnp.where(moves[None], after, value)
        change = jnp.where(is_used, after - before, after[:1] - before[:1])
        moves &= jnp.ptp(change, axis=0) > cast(float, may_lose) * sweep.weights[0]
        return (left - 4) * jnp.any(moves), value, moves

    steps, value = (
        np.arange(len(sweep.weights), dtype=np.int32),
        jnp.zeros((states, *(runs or [1]))),
    )
    if may_lose is not None:
        start: Any = sweep.depth, value, jnp.ones(value.shape[1], bool)
        value = lax.while_loop(lambda carry: carry[0] > 0, again, start)[1]
    elif len(steps) > rows or rows == 1:
        value = repeat(1 - sweep.depth, jnp.int32(1 - rows), lambda k, x: back(x, -k)[0], value)
    best = computed_once(_action_of(scan(back, value, steps[:rows], reverse=True)[1], actions))
    return computed_once(best.astype(np.min_scalar_type(actions)))


def stationary_policy(sweep: Sweep, mdp: DrawnMdp) -> Int[Array, "1 S"]:
    """Policy iteration, where λ is constant and branch s leads to state s.

    Its time hardly depends on λ. After `depth` rounds it is at least as near as backward induction.
    """
    weight, probs, states = sweep.weights[0], mdp.probs, np.arange(len(mdp.probs))
    reward = weight * mdp.reward + (0 if mdp.bonus is None else mdp.bonus)

    def improve(carry: tuple[Index, Array]) -> tuple[Index, Array]:
        left, policy = carry
        system = jnp.eye(len(states)) - (1 - weight) * pick(probs, states, policy)
        q = reward + (1 - weight) * probs @ solve_dominant(system, pick(reward, states, policy))
        top = jnp.max(q, axis=1)
        better = pick(q, states, policy) < top - tie_slack(top, weight)
        return (left - 1) * jnp.any(better), jnp.where(better, jnp.argmax(q, axis=1), policy)

    start: tuple[Index, Array] = sweep.depth, jnp.argmax(reward, axis=1)
    return lax.while_loop(lambda carry: carry[0] > 0, improve, start)[1][None]


class Plausible(NamedTuple):
    """The MDPs whose rows are within `radius` of `probs` in the 1-norm, at their best rewards."""

    probs: Float[Array, "S A S"]
    radius: Float[Array, "S A"]
    reward: Float[Array, "S A"]

    def q(self, value: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The largest Q of any: move up to half the radius from the worst states to the best."""
        order = jnp.argsort(value)
        levels, at_most = value[order], jnp.cumsum(self.probs[..., order[:-1]], axis=-1)
        left = jnp.maximum(at_most - self.radius[..., None] / 2, 0)
        return self.reward + levels[-1] - jnp.sum(left * jnp.diff(levels)[None, None], axis=-1)

    def gain_policy(self, tolerance: Real, ranks: Int[Array, "S A"]) -> Int[Array, "1 S"]:
        """Extended value iteration, until a round's changes span less than `tolerance`."""

        def once(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            value = carry[1].max(axis=-1)
            return value - value.min(), self.q(value - value.min())

        def unsettled(carry: tuple[Array, Array]) -> Array:
            return jnp.ptp(carry[1].max(axis=-1) - carry[0]) >= tolerance

        start: tuple[Array, Array] = jnp.zeros(len(self.reward)), self.reward
        return _best(lax.while_loop(unsettled, once, start)[1], ranks)[None]

    def episode_policy(self, length: int, ranks: Int[Array, "S A"]) -> Int[Array, "length S"]:
        def back(value: jax.Array, _: None) -> tuple[jax.Array, Array]:
            q = self.q(value)
            return jnp.max(q, axis=-1), _best(q, ranks)

        return lax.scan(back, jnp.zeros(len(self.reward)), length=length, reverse=True)[1]


def _best(q: Float[Array, "S A"], ranks: Int[Array, "S A"]) -> Int[Array, " S"]:
    tied = q >= jnp.max(q, axis=-1, keepdims=True) - 1e-9
    return _action_of(_highest_rank(tied, ranks), q.shape[1])
