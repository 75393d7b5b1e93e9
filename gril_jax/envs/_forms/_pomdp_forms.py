"""What every class of POMDPs is, and its form as dense tables, for few states."""

from abc import abstractmethod
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Float, Int, Shaped

from gril_jax._base import _limits
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._records import size_along, static
from gril_jax._fast._elementary import logarithm
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._random import Key, cumulative, draw_outcome, thresholds
from gril_jax._fast._vectors import across, belief_times, conditioned
from gril_jax.envs._forms._assignments import Entries
from gril_jax.envs._forms._model import Forecast, Form, Percept, Percepts


class HiddenState(NamedTuple):
    """A truth's world."""

    state: Index
    belief: Float[Array, " S"]  # the law of `state`, given the history
    reward: Real  # of the last step


class Joint(NamedTuple):
    """One member's nonzero P(percept, next state | state, action), as columns."""

    state: Int[np.ndarray, " B"]
    action: Int[np.ndarray, " B"]
    outcome: Int[np.ndarray, " B"]
    after: Int[np.ndarray, " B"]
    observation: Int[np.ndarray, " B"]
    probability: Float[np.ndarray, " B"]

    @classmethod
    def of(cls, table: Float[Array, "A E S S"], observation: Int[Array, "A E"]) -> "Joint":
        (action, outcome, state, after), probability = Entries.of(np.asarray(table))
        seen = np.asarray(observation)[action, outcome]
        return cls(state, action, outcome, after, seen, probability)

    def shifted(self, by: int) -> "Joint":
        """With its states numbered from `by` on."""
        return self._replace(state=self.state + by, after=self.after + by)

    def take(self, chosen: np.ndarray) -> "Joint":
        return Joint(*(column[chosen] for column in self))


class Pomdps(Form):
    """An outcome is one of the E percepts that some member allows after an action.

    A percept is an observation, with the reward if that is seen. The filter is M beliefs.
    """

    observation: Int[Array, "A E"]  # of each percept
    percept_reward: Float[Array, "A E"]  # NaN if rewards are hidden
    mean_reward: Float[Array, "M A S"]
    initial: Float[Array, "M S"]
    initial_cuts: Shaped[Array, "M S"]
    extremes: Float[Array, " 2"]  # the least and the largest reward
    signals: int = static()  # the number of observations
    rewards_seen: bool = static()
    name = "pomdps"

    members = size_along("initial", 0)
    states = size_along("initial", 1)
    actions = size_along("observation", 0)
    outcomes = size_along("observation", 1)

    @property
    def filter_size(self) -> int:
        return self.members * 4 * self.states

    def reset(self, member: Index, key: Key) -> tuple[HiddenState, Percept]:
        state = draw_outcome(key, self.initial_cuts, member)
        nothing = jnp.int32(0)
        world = HiddenState(state, pick(self.initial, member), jnp.zeros(()))
        return world, Percept(nothing, nothing, jnp.zeros(()))

    def paid(self, world: HiddenState, percept: Percept) -> Real:
        return world.reward

    def expected_reward(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        return across(jnp.add, world.belief * pick(self.mean_reward, member, action), 0)[0]

    def start(self, percept: Percept) -> Float[Array, "M S"]:
        return jnp.asarray(self.initial)

    def world_of(self, filter: Float[Array, "M S"], member: Index, key: Key) -> HiddenState:
        belief = pick(filter, member)
        return HiddenState(draw_outcome(key, cumulative(belief)), belief, jnp.zeros(()))

    def beliefs(self, filter: Float[Array, "M S"]) -> Float[Array, "M S"]:
        return filter

    @property
    def reads_observation(self) -> bool:
        return self.signals > 1

    def reward_range(self) -> tuple[float, float]:
        return float(self.extremes[0]), float(self.extremes[1])

    @abstractmethod
    def restacked(self, members: Array, also: Float[Array, "3 K"] | None = None) -> Self:
        """These `members` alone. `also` lists further percepts, as in `number_percepts`."""

    @abstractmethod
    def moves(self) -> Entries:
        """The nonzero P(next state | state, action), by member, action, state and next state."""

    @abstractmethod
    def joint_of(self, member: int) -> Joint: ...


def number_percepts(
    given: tuple[Array, Array, Array], also: Float[Array, "3 K"] | None, *, rewards_seen: bool
) -> tuple[Int[np.ndarray, " B"], Int[np.ndarray, "A E"], Float[np.ndarray, "A E"]]:
    """The outcome of each `given` percept, and each outcome's observation and reward.

    Percepts are three arrays: actions, observations and rewards. Those in `also` get outcomes too.
    """
    more = np.zeros((3, 0)) if also is None else also
    action, signal, paid = (np.append(x, y) for x, y in zip(given, more, strict=True))
    signals = int(signal.max()) + 1
    values, value_id = np.unique(paid * rewards_seen, return_inverse=True)
    pairs = (action * signals + signal).astype(np.int64)
    kinds, kind_id = np.unique(pairs * len(values) + value_id, return_inverse=True)
    kind_action, kind_signal = np.divmod(kinds // len(values), signals)
    outcome = np.arange(len(kinds)) - np.searchsorted(kind_action, kind_action)
    observation = np.zeros((kind_action[-1] + 1, outcome.max() + 1), np.int32)
    observation[kind_action, outcome] = kind_signal
    reward = np.full(observation.shape, np.nan)
    reward[kind_action, outcome] = values[kinds % len(values)] if rewards_seen else np.nan
    return outcome[kind_id[: len(given[0])]], observation, reward


class DensePomdps(Pomdps):
    joint: Float[Array, "M A E S S"]  # P(percept, next state | state, action)
    cuts: Shaped[Array, "M A S ES"]
    transitions: Float[Array, "M A S S"]
    observations: Float[Array, "M A S O"]
    reward: Float[Array, "#M #S #A #S #O"]

    @classmethod
    def of(
        cls,
        transitions: Float[Array, "M S A S"],
        observations: Float[Array, "M A S O"],
        reward: Float[Array, "#M #S #A #S #O"],
        initial: Float[Array, "M S"],
        *,
        rewards_seen: bool,
        also: Float[Array, "3 K"] | None = None,
    ) -> Self:
        members, states, actions, _ = transitions.shape
        signals = observations.shape[-1]
        _limits.check_entries("the class", members, states, actions, states, signals)
        _limits.check_memory("the class", 40 * transitions.size * signals, "use a smaller one")
        probs = transitions[..., None] * observations[:, None]
        m, s, a, after, o = where = np.nonzero(probs)
        paid = np.broadcast_to(reward, probs.shape)[where] + 0.0
        outcome, observation, percept_reward = number_percepts(
            (a, o, paid), also, rewards_seen=rewards_seen
        )
        shape = (members, *observation.shape, states, states)
        _limits.check_entries("with a percept for each observation and reward, the class", *shape)
        _limits.check_memory("the class", 40 * float(np.prod(shape)), "use a smaller one")

        joint = np.zeros(shape)
        mean_reward = np.zeros((members, actions, states))
        joint[m, a, outcome, s, after] = probs[where]
        np.add.at(mean_reward, (m, a, s), probs[where] * paid)
        return cls(
            joint=joint,
            cuts=thresholds(joint.swapaxes(2, 3).reshape(members, actions, states, -1)),
            transitions=np.ascontiguousarray(transitions.swapaxes(1, 2)),
            observations=np.ascontiguousarray(observations),
            observation=observation,
            percept_reward=percept_reward,
            reward=reward,
            mean_reward=mean_reward,
            initial=np.ascontiguousarray(initial),
            initial_cuts=thresholds(initial),
            extremes=np.array([paid.min(), paid.max()]),
            signals=signals,
            rewards_seen=rewards_seen,
        )

    def restacked(self, members: Array, also: Float[Array, "3 K"] | None = None) -> Self:
        tables = self.transitions.swapaxes(1, 2), self.observations, self.reward, self.initial
        own = (x if len(x) == 1 else x[members] for x in tables)
        return self.of(*own, rewards_seen=self.rewards_seen, also=also)

    def step(
        self, member: Index, world: HiddenState, t: Index, action: Index, key: Key
    ) -> tuple[HiddenState, Percept]:
        drawn = computed_once(draw_outcome(key, self.cuts, member, action, world.state))
        states = np.int32(self.states)
        outcome, state = lax.div(drawn, states), lax.rem(drawn, states)  # divmod would check signs
        observation = pick(self.observation, action, outcome)
        reward = pick(self.reward, member, world.state, action, state, observation)
        belief = belief_times(world.belief, pick(self.joint, member, action, outcome))
        seen = reward if self.rewards_seen else jnp.full((), np.nan)
        after = HiddenState(state, belief / across(jnp.add, belief, 0), reward)
        return after, Percept(outcome, observation, seen)

    def update(
        self, filter: Float[Array, "M S"], t: Index, action: Index, percept: Percept
    ) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
        """Bayes' rule for each belief. A member that rules the percept out only predicts."""
        joint = pick(jnp.moveaxis(self.joint, 0, 2), action, percept.outcome)
        moves = pick(jnp.moveaxis(self.transitions, 0, 1), action)
        moved, likelihood = conditioned(belief_times(filter, joint), belief_times(filter, moves))
        return moved, logarithm(likelihood)

    def forecast(self, filter: Float[Array, "M S"], t: Index, action: Index) -> Forecast:
        members = jnp.arange(self.members)
        after = belief_times(
            filter, pick(self.joint, members, action, jnp.arange(self.outcomes)[:, None])
        )
        after = jnp.broadcast_to(after, (self.outcomes, *filter.shape))
        probs = jnp.sum(after, axis=-1)
        reward = jnp.sum(filter * pick(self.mean_reward, members, action), axis=-1)
        predicted = belief_times(filter, pick(self.transitions, members, action))
        moved = jnp.where(probs[..., None] > 0, after / probs[..., None], predicted)
        return Forecast(probs, moved, reward, jnp.sum(entr(probs), axis=0))

    def percepts(self) -> Percepts:
        possible = np.any(self.joint > 0, axis=(0, 3, 4))
        return Percepts(
            *(np.asarray(x)[None] for x in (self.observation, self.percept_reward, possible))
        )

    @property
    def outcome_rewards(self) -> Array:
        return self.reward

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        return np.einsum("mast,mato,msato->msa", self.transitions, self.observations, rewards)

    def least_probability(self, members: Array) -> float:
        return float(np.min(self.joint[members], where=self.joint[members] > 0, initial=1))

    def definition(self) -> list[Array]:
        return [self.joint, self.observation, self.reward, self.initial]

    def moves(self) -> Entries:
        return Entries.of(self.transitions)

    def joint_of(self, member: int) -> Joint:
        return Joint.of(self.joint[member], self.observation)
