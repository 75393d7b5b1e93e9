"""The form of large POMDPs, whose tables hold only the nonzero probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Float, Int

from gril_jax._base import _limits
from gril_jax._base._arrays import Array, Index, pick
from gril_jax._base._records import Record, static
from gril_jax._base._sparse import offsets, ranges
from gril_jax._fast._elementary import logarithm
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._random import Key, thresholds, uniform
from gril_jax._fast._vectors import conditioned
from gril_jax.envs._forms._assignments import Entries
from gril_jax.envs._forms._model import Forecast, Percept, Percepts
from gril_jax.envs._forms._pomdp_forms import HiddenState, Joint, Pomdps, number_percepts


class Branches(NamedTuple):
    """Everything that can happen in a step, sorted by the first five columns."""

    member: Any
    action: Any
    state: Any
    after: Any
    observation: Any
    move: Any  # P(after | state, action)
    signal: Any  # P(observation | action, after)
    reward: Any

    @classmethod
    def of(
        cls,
        transitions: Entries,
        observations: Entries,
        reward_at: Callable[..., Any],
        rows: tuple[int, ...],
    ) -> "Branches":
        """The axes are those of `pomdps`, and `rows` is (M, A, S). `reward_at` takes all five."""
        order = np.lexsort([transitions.places[i] for i in (1, 2, 0)])
        member, state, action, after = (x[order] for x in transitions.places)
        first = offsets(np.bincount(np.ravel_multi_index(observations.places[:3], rows)))
        row = np.ravel_multi_index((member, action, after), rows)
        count = first[row + 1] - first[row]
        _limits.check_entries("with a branch for each move and observation, the class", count.sum())
        _limits.check_memory("the class", 300 * float(count.sum()), "use a smaller one")
        seen = ranges(first[row], count)
        m, a, s, to = (np.repeat(x, count) for x in (member, action, state, after))
        probs = np.repeat(transitions.values[order], count), observations.values[seen]
        signal = observations.places[3][seen]
        branches = cls._make([m, a, s, to, signal, *probs, reward_at(m, s, a, to, signal) + 0.0])
        return branches.take(branches.probability > 0)

    @property
    def probability(self) -> Any:
        return self.move * self.signal

    def take(self, chosen: Any) -> "Branches":
        return Branches(*(x[chosen] for x in self))


class Matrices(Record):
    """Sparse `[S, S]` matrices, as one list of their entries."""

    first: Int[Array, "*matrices"]
    count: Int[Array, "*matrices"]
    source: Int[Array, " K"]
    target: Int[Array, " K"]
    probability: Float[Array, " K"]
    most: int = static()  # entries in one matrix; the lists are padded by as many

    @classmethod
    def of(cls, index: tuple[Array, ...], probability: Array, shape: tuple[int, ...]) -> Self:
        """`index` is each entry's place in a stack of matrices of this `shape`, then in its own."""
        matrix = np.ravel_multi_index(index[:-2], shape)
        order = np.argsort(matrix, kind="stable")
        count = np.bincount(matrix, None, np.prod(shape))
        first, sizes = (x.reshape(shape).astype(np.int32) for x in (offsets(count)[:-1], count))
        most = int(count.max())
        source, target = (np.pad(x[order], (0, most)).astype(np.int32) for x in index[-2:])
        return cls(first, sizes, source, target, np.pad(probability[order], (0, most)), most)

    def terms(self, belief: Float[Array, " S"], *matrix: Index) -> tuple[Array, Array]:
        """Each entry's target, and what it adds there to `belief` times that matrix."""
        source, target, probability = (
            lax.dynamic_slice_in_dim(x, pick(self.first, *matrix), self.most)
            for x in (self.source, self.target, self.probability)
        )
        own = jnp.arange(self.most) < pick(self.count, *matrix)
        return target, jnp.where(own, pick(belief, source) * probability, 0)

    def times(self, belief: Float[Array, " S"], *matrix: Index) -> Float[Array, " S"]:
        target, terms = self.terms(belief, *matrix)
        return jnp.zeros_like(belief).at[target].add(terms, mode="promise_in_bounds")


class SparsePomdps(Pomdps):
    branches: Branches
    outcome: Int[Array, " B"]  # of each branch
    cdf: Float[Array, " B"]  # among the branches of one member, action and state
    first: Int[Array, "M A S"]  # of those branches
    last: Int[Array, "M A S"]
    joint: Matrices  # P(percept, next state | state), by member, action and outcome
    transitions: Matrices  # by member and action
    bisections: int = static()  # enough to find a branch in the longest row

    @classmethod
    def of(
        cls,
        branches: Branches,
        initial: Float[Array, "M S"],
        *,
        signals: int,
        rewards_seen: bool,
        also: Float[Array, "3 K"] | None = None,
    ) -> Self:
        member, action, state, after, seen, _, _, reward = branches
        outcome, observation, percept_reward = number_percepts(
            (action, seen, reward), also, rewards_seen=rewards_seen
        )
        rows = (len(initial), len(observation), initial.shape[1])
        probs = branches.probability
        kinds = (len(initial), *observation.shape)
        _limits.check_entries("with a percept for each observation and reward, the class", *kinds)
        row = np.ravel_multi_index((member, action, state), rows)
        count = np.bincount(row)
        first = offsets(count)
        cdf = probs.copy()
        for k in range(1, count.max()):  # one running sum over all rows would lose rare branches
            place = first[:-1][count > k] + k
            cdf[place] += cdf[place - 1]
        moves = _moves(branches)
        return cls(
            observation=observation,
            percept_reward=percept_reward,
            mean_reward=np.bincount(row, probs * reward).reshape(rows),
            initial=np.ascontiguousarray(initial),
            initial_cuts=thresholds(initial),
            extremes=np.array([reward.min(), reward.max()]),
            signals=signals,
            rewards_seen=rewards_seen,
            branches=Branches._make([*(x.astype(np.int32) for x in branches[:5]), *branches[5:]]),
            outcome=outcome.astype(np.int32),
            cdf=cdf / cdf[first[1:] - 1][row],
            first=first[:-1].reshape(rows).astype(np.int32),
            last=(first[1:] - 1).reshape(rows).astype(np.int32),
            joint=Matrices.of((member, action, outcome, state, after), probs, kinds),
            transitions=Matrices.of(*moves, rows[:2]),
            bisections=int(count.max() - 1).bit_length(),
        )

    def restacked(self, members: Array, also: Float[Array, "3 K"] | None = None) -> Self:
        first = self.first[members, 0, 0]
        last = self.last[members, -1, -1]
        own = self.branches.take(ranges(np.asarray(first), np.asarray(last - first + 1)))
        own = own._replace(member=np.repeat(np.arange(len(members)), last - first + 1))
        settings: Any = {"signals": self.signals, "rewards_seen": self.rewards_seen}
        return self.of(own, self.initial[members], also=also, **settings)

    def step(
        self, member: Index, world: HiddenState, t: Index, action: Index, key: Key
    ) -> tuple[HiddenState, Percept]:
        branch, last = (pick(x, member, action, world.state) for x in (self.first, self.last))
        number = uniform(key)
        for level in reversed(range(self.bisections)):
            probe = jnp.minimum(branch + (2**level - 1), last)
            branch = jnp.where(number >= pick(self.cdf, probe), probe + 1, branch)
        columns = self.outcome, self.branches.observation, self.branches.after, self.branches.reward
        outcome, observation, state, reward = (pick(x, computed_once(branch)) for x in columns)
        belief = self.joint.times(world.belief, member, action, outcome)
        seen = reward if self.rewards_seen else jnp.full((), np.nan)
        after = HiddenState(state, belief / jnp.sum(belief), reward)
        return after, Percept(outcome, observation, seen)

    def update(
        self, filter: Float[Array, "M S"], t: Index, action: Index, percept: Percept
    ) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
        """Bayes' rule for each belief. A member that rules the percept out only predicts."""
        moved, likelihood = self._conditioned(filter, action, percept.outcome)
        return moved, logarithm(likelihood)

    def forecast(self, filter: Float[Array, "M S"], t: Index, action: Index) -> Forecast:
        each = jax.vmap(self._conditioned, (None, None, 0))
        moved, probs = each(filter, action, jnp.arange(self.outcomes))
        means = pick(self.mean_reward, jnp.arange(self.members), action)
        return Forecast(probs, moved, jnp.sum(filter * means, axis=-1), entr(probs).sum(axis=0))

    def _conditioned(
        self, filter: Float[Array, "M S"], action: Index, outcome: Index
    ) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
        def of(belief: Array, member: Index) -> tuple[Array, Array]:
            after = self.joint.times(belief, member, action, outcome)
            return conditioned(after, self.transitions.times(belief, member, action))

        return jax.vmap(of)(filter, jnp.arange(self.members))

    def percepts(self) -> Percepts:
        possible = np.any(self.joint.count > 0, axis=0)
        return Percepts(
            *(np.asarray(x)[None] for x in (self.observation, self.percept_reward, possible))
        )

    @property
    def outcome_rewards(self) -> Array:
        return self.branches.reward

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        means = np.add.reduceat(self.branches.probability * rewards, np.ravel(self.first))
        return means.reshape(self.first.shape).swapaxes(1, 2)

    def least_probability(self, members: Array) -> float:
        return float(self.branches.probability[np.isin(self.branches.member, members)].min())

    def definition(self) -> list[Array]:
        return [*self.branches, self.outcome, self.initial]

    def moves(self) -> Entries:
        return _moves(self.branches)

    def joint_of(self, member: int) -> Joint:
        own = self.branches_of(member)
        _, action, state, after, observation, *_ = branches = self.branches.take(own)
        outcome = np.asarray(self.outcome)[own]
        return Joint(state, action, outcome, after, observation, branches.probability)

    def branches_of(self, member: int) -> slice:
        return slice(int(self.first[member, 0, 0]), int(self.last[member, -1, -1]) + 1)


def _moves(branches: Branches) -> Entries:
    distinct = branches.take(np.any(np.diff(branches[:4], prepend=-1), axis=0))
    return Entries(distinct[:4], distinct.move)
