"""The POMDP form: the state is hidden, and each member has a belief about its own."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Float, Int, Shaped

from gril_jax._numerics._draws import cumulative, draw_outcome, thresholds
from gril_jax._numerics._elementary import logarithm
from gril_jax._numerics._records import Array, Index, Real, pick, static
from gril_jax._numerics._streams import Key
from gril_jax._numerics._vectors import belief_times, computed_once
from gril_jax._support import _limits
from gril_jax.envs._contracts._form import Forecast, Form, Percepts
from gril_jax.envs._contracts._model import Percept


class HiddenState(NamedTuple):
    """A truth's world."""

    state: Index
    belief: Float[Array, " S"]  # the law of `state`, given the history
    reward: Real  # of the last step


class Pomdps(Form):
    """An outcome is one of the E percepts that some member allows after an action.

    A percept is an observation, with the reward if that is seen. The filter is M beliefs.
    """

    joint: Float[Array, "M A E S S"]  # P(percept, next state | state, action)
    cuts: Shaped[Array, "M A S ES"]
    transitions: Float[Array, "M A S S"]
    observations: Float[Array, "M A S O"]
    observation: Int[Array, "A E"]  # of each percept
    percept_reward: Float[Array, "A E"]  # NaN if rewards are hidden
    reward: Float[Array, "#M #S #A #S #O"]
    mean_reward: Float[Array, "M A S"]
    initial: Float[Array, "M S"]
    initial_cuts: Shaped[Array, "M S"]
    extremes: Float[Array, " 2"]  # the least and the largest reward
    rewards_seen: bool = static()
    name = "pomdps"

    @property
    def members(self) -> int:
        return int(self.joint.shape[0])

    @property
    def states(self) -> int:
        return int(self.joint.shape[-1])

    @property
    def actions(self) -> int:
        return int(self.joint.shape[1])

    @property
    def outcomes(self) -> int:
        return int(self.joint.shape[2])

    @property
    def filter_size(self) -> int:
        return self.members * 4 * self.states

    def reset(self, member: Index, key: Key) -> tuple[HiddenState, Percept]:
        state, nothing = draw_outcome(key, self.initial_cuts, member), jnp.int32(0)
        world = HiddenState(state, pick(self.initial, member), jnp.zeros(()))
        return world, Percept(nothing, nothing, jnp.zeros(()))

    def step(
        self, member: Index, world: HiddenState, t: Index, action: Index, key: Key
    ) -> tuple[HiddenState, Percept]:
        drawn = draw_outcome(key, self.cuts, member, action, world.state)
        outcome, state = jnp.divmod(drawn, self.states)
        observation = pick(self.observation, action, outcome)
        reward = pick(self.reward, member, world.state, action, state, observation)
        belief = belief_times(world.belief, pick(self.joint, member, action, outcome))
        seen = reward if self.rewards_seen else jnp.full((), np.nan)
        after = HiddenState(state, belief / jnp.sum(belief), reward)
        return after, Percept(outcome, observation, seen)

    def paid(self, world: HiddenState, percept: Percept) -> Real:
        return world.reward

    def expected_reward(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        return jnp.sum(world.belief * pick(self.mean_reward, member, action))

    def start(self, percept: Percept) -> Float[Array, "M S"]:
        return jnp.asarray(self.initial)

    def update(
        self, filter: Float[Array, "M S"], t: Index, action: Index, percept: Percept
    ) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
        joint = pick(jnp.moveaxis(self.joint, 0, 2), action, percept.outcome)
        return filtered(filter, joint, pick(jnp.moveaxis(self.transitions, 0, 1), action))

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

    def world_of(self, filter: Float[Array, "M S"], member: Index, key: Key) -> HiddenState:
        belief = pick(filter, member)
        return HiddenState(draw_outcome(key, cumulative(belief)), belief, jnp.zeros(()))

    def beliefs(self, filter: Float[Array, "M S"]) -> Float[Array, "M S"]:
        return filter

    def percepts(self) -> Percepts:
        possible = np.any(self.joint > 0, axis=(0, 3, 4))
        return Percepts(
            *(np.asarray(x)[None] for x in (self.observation, self.percept_reward, possible))
        )

    @property
    def reads_observation(self) -> bool:
        return self.observations.shape[-1] > 1

    def reward_range(self) -> tuple[float, float]:
        return float(self.extremes[0]), float(self.extremes[1])

    @property
    def outcome_rewards(self) -> Array:
        return self.reward

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        return np.einsum("mast,mato,msato->msa", self.transitions, self.observations, rewards)

    def least_probability(self, members: Array) -> float:
        return float(np.min(self.joint[members], where=self.joint[members] > 0, initial=1))

    def definition(self) -> list[Array]:
        return [self.joint, self.observation, self.reward, self.initial]


def filtered(
    beliefs: Float[Array, "M S"], joint: Float[Array, "M S S"], moves: Float[Array, "M S S"]
) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
    """Each member's belief after a percept, and the percept's log-probability.

    A member that cannot give the percept ignores it, and only predicts its next state.
    """
    after = computed_once(belief_times(beliefs, joint))
    likelihood = computed_once(jnp.sum(after, axis=-1, keepdims=True))
    moved = jnp.where(likelihood > 0, after / likelihood, belief_times(beliefs, moves))
    return moved, logarithm(likelihood[:, 0])


def stack_pomdps(
    transitions: Float[Array, "M S A S"],
    observations: Float[Array, "M A S O"],
    reward: Float[Array, "#M #S #A #S #O"],
    initial: Float[Array, "M S"],
    *,
    rewards_seen: bool,
    also: Float[Array, "3 K"] | None = None,
) -> Pomdps:
    """The form of these arrays. `also` lists further percepts, as (action, observation, reward)."""
    members, states, actions, _ = transitions.shape
    signals = observations.shape[-1]
    _limits.check_entries("the class", members, states, actions, states, signals)
    _limits.check_memory("the class", 40 * transitions.size * signals, "use a smaller one")
    probs = transitions[..., None] * observations[:, None]
    m, s, a, after, o = where = np.nonzero(probs)
    paid = np.broadcast_to(reward, probs.shape)[where] + 0.0
    more = np.zeros((3, 0)) if also is None else also
    values, value_id = np.unique(np.append(paid, more[2]) * rewards_seen, return_inverse=True)
    pairs = np.append(a * signals + o, more[0] * signals + more[1]).astype(np.int64)
    kinds, kind_id = np.unique(pairs * len(values) + value_id, return_inverse=True)
    kind_action, kind_signal = np.divmod(kinds // len(values), signals)
    outcome = np.arange(len(kinds)) - np.searchsorted(kind_action, kind_action)
    shape = (members, actions, int(outcome.max()) + 1, states, states)
    _limits.check_entries("with a percept for each observation and reward, the class", *shape)
    _limits.check_memory("the class", 40 * float(np.prod(shape)), "use a smaller one")

    joint, mean_reward = np.zeros(shape), np.zeros((members, actions, states))
    joint[m, a, outcome[kind_id[: len(m)]], s, after] = probs[where]
    np.add.at(mean_reward, (m, a, s), probs[where] * paid)
    observation = np.zeros(shape[1:3], np.int32)
    observation[kind_action, outcome] = kind_signal
    percept_reward = np.full(observation.shape, np.nan)
    percept_reward[kind_action, outcome] = values[kinds % len(values)] if rewards_seen else np.nan
    return Pomdps(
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
        rewards_seen=rewards_seen,
    )
