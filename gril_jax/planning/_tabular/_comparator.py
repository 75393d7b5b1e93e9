"""Undiscounted totals in MDPs and machines: the largest, a given policy's, and regret.

For a given policy, the distribution of the state is propagated on the host. Steps that share a
policy are taken together, by squaring the transition matrix.
"""

from dataclasses import field
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from gril_jax import _tallies
from gril_jax._base import _limits
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._timelines import Series
from gril_jax._compiling._jit import sized_jit
from gril_jax._fast._vectors import counted_sum
from gril_jax._tallies import AtCheckpoints, KahanSum, Memory, OutcomeCounts, Step, Tally
from gril_jax.envs._forms._model import Model, World
from gril_jax.envs._forms._tabular import Mdps, Tabular
from gril_jax.functional import one_step
from gril_jax.planning._optimum import Optimum, regret_columns
from gril_jax.planning._recursion import Backup, PartialSums, Recursion
from gril_jax.planning._tabular._planner import in_units


class BiasedOptimum(Optimum):
    # h(s): the optimal sum from state s after the first step of each phase, minus a constant.
    bias: Float[Array, "*C T P S"] = field(kw_only=True)

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        slot = _tallies.truth_slots(truths, model.members)
        return CountedRegret(cast(Tabular, model), truths, slot, AtCheckpoints(checkpoints, self))


class _OptimalBackup(Backup):
    """The undiscounted Bellman backup. Members are the last axis, so a CPU vectorises over them."""

    probs: Float[Array, "B A S T"]
    next_state: Int[Array, "B A S #T"]
    reward: Float[Array, "A S T"]  # the mean

    @classmethod
    def in_phase(cls, form: Tabular, members: Array, phase: int) -> "_OptimalBackup":
        probs, after, reward = (
            np.asarray(x)[members if len(x) > 1 else [0], phase % x.shape[1]].T
            for x in (form.probs, form.next_state, form.reward)
        )
        return cls(*map(np.ascontiguousarray, (probs, after, np.sum(probs * reward, axis=0))))

    def of(self, members: Int[np.ndarray, " N"]) -> "_OptimalBackup":
        if np.array_equal(members, np.arange(self.probs.shape[-1])):
            return self
        return jax.tree.map(lambda x: x if x.shape[-1] == 1 else x.take(members, axis=-1), self)

    def __call__(self, value: Float[Array, "S T"]) -> Float[Array, "S T"]:
        xp, after = value.__array_namespace__(), self.next_state
        if after.shape[-1] == 1:
            terms = self.probs * xp.take(value, after[..., 0], axis=0, mode="clip")
        else:
            own = xp.arange(value.shape[1], dtype=after.dtype)[None, None, None]
            terms = self.probs * xp.take(value, after * value.shape[1] + own, mode="clip")
        q = self.reward + (reduce(xp.add, terms) if len(terms) <= 16 else terms.sum(axis=0))
        return reduce(xp.maximum, q) if len(q) <= 16 else q.max(axis=0)


def optimum(form: Tabular, members: Array, checkpoints: Array) -> BiasedOptimum:
    """Solve the undiscounted dynamic programme of each of `members`, for each checkpoint."""
    truths = len(members)
    initial = np.broadcast_to(form.initial, (form.members, form.states))[members]
    phase_starts = np.pad(form.switch_at[members], ((0, 0), (1, 0)), constant_values=1)
    scaled, (origin, size) = in_units(form)
    phases = [
        Recursion(_OptimalBackup.in_phase(scaled, members, phase)) for phase in range(form.phases)
    ]
    total = np.zeros((len(checkpoints), truths))
    bias = np.zeros((len(checkpoints), truths, form.phases, form.states))
    sums = nothing = PartialSums.fresh(np.zeros((form.states, truths)))
    covered = 0
    for c, t in enumerate(checkpoints):
        if form.phases > 1:  # the last step is in another phase for each t, so start again
            sums, covered = nothing, 0
        lengths = np.diff(np.minimum(phase_starts, t + 1), append=t + 1) - covered
        for phase in reversed(range(form.phases)):
            sums = phases[phase].extend(sums, np.maximum(lengths[:, phase] - 1, 0))
            bias[c, :, phase] = sums.value.T
            sums = phases[phase].extend(sums, np.minimum(lengths[:, phase], 1))
            if phase:
                sums = PartialSums.fresh(sums.value, sums.offset)
        total[c], covered = sums.offset + np.sum(initial * sums.value.T, axis=-1), t
    return BiasedOptimum(origin * checkpoints[:, None] + size * total, bias=size * bias)


class Episode(NamedTuple):
    """The solution of one episode of L steps in T truths, indexed by the steps left."""

    value: Float[Array, "T L+1 S"]  # the optimal sum of 0 to L steps
    total: Float[Array, "T L+1"]  # its mean over the first state
    gap: Float[Array, "T L S A"]  # what an action loses with 1 to L steps left
    reward: Float[Array, "T S A"]  # the mean


class EpisodicOptimum(Optimum):
    episode: Episode = field(kw_only=True)

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        return EpisodicRegret(_tallies.truth_slots(truths, model.members), self.episode)


def episodic_optimum(form: Tabular, members: Array, checkpoints: Array) -> EpisodicOptimum:
    """Every episode has the same optimum, so one episode's solution gives all checkpoints."""
    shape = (len(members), form.episode_length, form.states, form.actions)
    _limits.check_entries("with this episode_length, the comparator", *shape)
    episode, (whole, rest) = _solve_episode(form, members), np.divmod(checkpoints, shape[1])
    sums = np.asarray(episode.total).T
    return EpisodicOptimum(whole[:, None] * sums[-1] + sums[rest], episode=episode)


@sized_jit
@partial(jax.vmap, in_axes=(None, 0))
def _solve_episode(form: Tabular, member: Index) -> Episode:
    mdp, nothing = form.mdp(member, 0), jnp.zeros(form.states)

    def back(value: jax.Array, _: None) -> tuple[jax.Array, Array]:
        q = one_step(mdp, value, 1.0, 1.0)
        return q.max(axis=-1), q

    _, q = lax.scan(back, nothing, length=form.episode_length)
    value = jnp.concatenate([nothing[None], q.max(axis=-1)])
    return Episode(value, value @ pick(form.initial, member), value[1:, :, None] - q, q[0])


class CountedRegret(OutcomeCounts):
    """Subtracts the control variate r + h(s′) − E[r + h(s′) | s, a], whose mean is 0 for any h.

    Each reward then counts as E[r + h(s′) | s, a] − h(s′), which has little noise if h is near the
    optimal bias. Only counts are carried, so each checkpoint can use its own h.
    """

    truths: Int[Array, " T"]
    slot: Int[Array, " M"]  # each member's index among those
    optimum: Series[BiasedOptimum]
    smoothed: Float[Array, "T PSAB"] | None = None  # `_smoothed` of each truth, at one checkpoint

    def for_reading(self, t: Index, runs: int) -> "CountedRegret":
        if 4 * len(self.truths) > runs:
            return self
        slots = jnp.arange(len(self.truths), dtype=jnp.int32)
        return self.replace(smoothed=jax.vmap(partial(self._smoothed, t))(slots))

    def _smoothed(self, t: Index, slot: Index) -> Float[Array, " PSAB"]:
        """What each outcome's reward counts as, in one truth."""

        def in_phase(phase: int) -> Float[Array, "S A B"]:
            mdp = self.form.mdp(pick(self.truths, slot), phase)
            bias = pick(self.optimum.at(t).bias, slot, phase)
            rise = pick(bias, mdp.next_state) - bias[:, None, None]  # keeps digits if h is large
            return jnp.sum(mdp.probs * (mdp.reward + rise), axis=-1, keepdims=True) - rise

        return jnp.stack([in_phase(phase) for phase in range(self.form.phases)]).ravel()

    def read(self, count: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        slot = pick(self.slot, truth)
        truth = pick(self.truths, slot)  # the same; but with one truth, runs share what follows
        rewards = jnp.broadcast_to(pick(self.form.reward, truth), self.form.probs.shape[1:])
        smoothed = self._smoothed(t, slot) if self.smoothed is None else pick(self.smoothed, slot)
        totals = (counted_sum(count, x.ravel()) for x in (rewards, smoothed))
        return regret_columns(pick(self.optimum.at(t).total, slot), *totals)


class _EpisodeTotals(NamedTuple):
    received: KahanSum
    closed: Real  # the action gaps of the finished episodes
    gaps: Real  # of this episode
    expected: Real  # the mean rewards of this episode
    state: Index


class EpisodicRegret(Tally):
    """On MDPs that restart every L steps: a finished episode's regret is the sum of its gaps.

    That is `CountedRegret`'s estimate with h the optimal value to the episode's end. In the first
    half of an unfinished episode this h adds more noise than it removes, so h = 0 there. The choice
    depends on t alone, so the estimate stays unbiased.
    """

    slot: Int[Array, " M"]  # each member's index among the truths
    episode: Episode

    def start(self, world: World) -> _EpisodeTotals:
        zero = jnp.float64(0)
        return _EpisodeTotals(KahanSum(zero, zero), zero, zero, zero, world)

    def update(self, count: _EpisodeTotals, step: Step) -> _EpisodeTotals:
        slot, length = pick(self.slot, step.truth), self.episode.gap.shape[1]
        left = length - (step.t - 1) % length
        gaps = count.gaps + pick(self.episode.gap, slot, left - 1, step.world, step.action)
        expected = count.expected + pick(self.episode.reward, slot, step.world, step.action)
        ends = left == 1
        return _EpisodeTotals(
            received=count.received.add(step.reward),
            closed=count.closed + jnp.where(ends, gaps, 0),
            gaps=jnp.where(ends, 0, gaps),
            expected=jnp.where(ends, 0, expected),
            state=step.after,
        )

    def read(self, count: _EpisodeTotals, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        slot, length = pick(self.slot, truth), self.episode.gap.shape[1]
        episodes, taken = jnp.divmod(t, length)
        whole, part = (pick(self.episode.total, slot, steps) for steps in (length, taken))
        to_come = pick(self.episode.value, slot, length - taken, count.state)
        smoothed = jnp.where(2 * taken > length, whole - count.gaps - to_come, count.expected)
        columns = regret_columns(episodes * whole + part, count.received.value, smoothed)
        return columns | {"regret": count.closed + part - smoothed}


class Chains(NamedTuple):
    """One step of some policies in some members, as one Markov chain over all their states."""

    moves: csr_array
    reward: Float[np.ndarray, "*chains S"]

    @classmethod
    def of(cls, policy: Float[np.ndarray, "... S A"], *tables: Array) -> "Chains":
        """The arguments are those of `under_policy`."""
        probs, after, reward = under_policy(policy, *tables)
        mean, states = np.sum(probs * reward, axis=-1), policy.shape[-2]
        targets = after + np.arange(0, mean.size, states).reshape(*mean.shape[:-1], 1, 1)
        rows = np.arange(mean.size + 1) * probs.shape[-1]
        moves = csr_array((probs.ravel(), targets.ravel(), rows), (mean.size,) * 2)
        moves.sum_duplicates()
        moves.eliminate_zeros()
        return cls(moves, mean)

    def move(self, law: Float[np.ndarray, "... S"]) -> Float[np.ndarray, "... S"]:
        """The distribution of each chain's state one step later."""
        return (law.reshape(-1, self.reward.size) @ self.moves).reshape(law.shape)

    def earned(
        self, lengths: Int[np.ndarray, " N"], last: Float[np.ndarray, "S T"]
    ) -> Float[np.ndarray, "N S K T"]:
        """For K policies in T truths: E[the first n rewards + `last` of the end state].

        It has a row for each n in `lengths`, and each first state.
        """
        value = np.broadcast_to(last.T, self.reward.shape).ravel()
        totals, done = np.empty((len(lengths), len(last), *self.reward.shape[:-1])), 0
        for i in np.argsort(lengths):
            for _ in range(lengths[i] - done):
                value = self.reward.ravel() + self.moves @ value
            totals[i], done = np.moveaxis(value.reshape(self.reward.shape), -1, 0), lengths[i]
        return totals


def under_policy(
    policy: Float[np.ndarray, "... S A"], probs: Array, next_state: Array, reward: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Markov chain of a stochastic `policy`: [S, A, B] becomes [S, actions taken × B]."""
    taken = np.argsort(-policy, axis=-1, kind="stable")[..., : np.max(np.sum(policy > 0, axis=-1))]
    chances = np.take_along_axis(policy, taken, -1)[..., None]
    rows = [np.take_along_axis(x, taken[..., None], -2) for x in (probs, next_state, reward)]
    probs, next_state, reward = (
        x.reshape(*x.shape[:-2], -1) for x in (chances * rows[0], *rows[1:])
    )
    return probs, next_state, reward


def own_totals(
    form: Mdps, truths: Int[np.ndarray, " T"], policies: Float[np.ndarray, "M S A"], steps: Array
) -> BiasedOptimum:
    """What each truth's own policy earns in it: the optimum of an MDP with no other action."""
    own = under_policy(policies, *(x[:, 0] for x in form.full_arrays()))
    probs, after, reward = (x[:, None, :, None] for x in own)
    unused: Any = {"cuts": probs, "kinds": np.zeros(probs.shape[2:], int), "allowed": None}
    chains = form.replace(probs=probs, next_state=after, reward=reward, **unused)
    return optimum(chains, truths, steps)
