"""What MDPs and machines share: each member is in a known one of finitely many states."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from gril_jax._numerics._draws import draw_outcome
from gril_jax._numerics._records import NEVER, Array, Index, Indices, Record, pick, static
from gril_jax._numerics._streams import Key
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Filter, Percept
from gril_jax.functional._bellman import Mdp


class MdpArrays(Record):
    """Axes: M members, P phases in time, S states, A actions, B outcomes. `#` may be 1."""

    probs: Float[Array, "M P S A B"]
    cuts: Shaped[Array, "M P S A B"]  # cumulative `probs`, for sampling
    next_state: Int[Array, "#M P S A B"]
    reward: Float[Array, "#M 1 #S #A B"]
    initial: Float[Array, "#M S"]  # the law of the first state
    switch_at: Int[Array, "M P-1"]  # the first step of each later phase
    episode_length: int = static()  # the state is drawn afresh after so many steps; 0 for never

    @property
    def members(self) -> int:
        return int(self.probs.shape[0])

    @property
    def phases(self) -> int:
        return int(self.probs.shape[1])

    @property
    def states(self) -> int:
        return int(self.probs.shape[2])

    @property
    def actions(self) -> int:
        return int(self.probs.shape[3])

    @property
    def last_switch(self) -> int:
        """The step from which no member changes its phase again. For the host."""
        return int(self.switch_at[self.switch_at < NEVER].max(initial=1))

    def full_arrays(self) -> list[np.ndarray]:
        """`probs`, `next_state` and `reward`, each as an [M, P, S, A, B] view. For the host."""
        arrays = self.probs, self.next_state, self.reward
        return [np.broadcast_to(x, self.probs.shape) for x in arrays]

    def phase(self, member: Indices, t: Index) -> Indices:
        """The phase at step `t` of one member, or of each in a vector of them."""
        if self.phases == 1:
            return 0
        return jnp.sum(pick(self.switch_at, member) <= t, axis=-1, dtype=jnp.int32)

    def mdp(self, member: Index, phase: Index = 0, *row: Index) -> Mdp:
        """One member's outcomes in one phase: all of them, or those of a state (and action)."""
        tables = (self.probs, self.next_state, self.reward)
        return Mdp(*jnp.broadcast_arrays(*(pick(x, member, phase, *row) for x in tables)))

    def onward(self, value: Float[Array, "M S"], t: Index) -> Float[Array, "M S"]:
        """`value`, or the mean value of a restart if step `t` ends an episode."""
        if not self.episode_length:
            return value
        restart = jnp.sum(self.initial * value, axis=-1, keepdims=True)
        return jnp.where(t % self.episode_length == 0, restart, value)


class Tabular(MdpArrays, Form):
    @abstractmethod
    def state_of(self, filter: Filter, member: Index) -> Index:
        """The state that the history has led `member` to."""

    @abstractmethod
    def all_in(self, state: Index) -> Filter:
        """The filter that has every member in `state`."""

    def world_of(self, filter: Filter, member: Index, key: Key) -> Index:
        return self.state_of(filter, member)

    def beliefs(self, filter: Filter) -> Float[Array, "M S"]:
        states = jax.vmap(self.state_of, (None, 0))(filter, jnp.arange(self.members))
        return jax.nn.one_hot(states, self.states)

    def step(
        self, member: Index, world: Index, t: Index, action: Index, key: Key
    ) -> tuple[Index, Percept]:
        row = (member, self.phase(member, t), world, action)
        outcome = draw_outcome(key, self.cuts, *row)
        arrived = pick(self.next_state, *row, outcome)
        return arrived, Percept(outcome, outcome, pick(self.reward, *row, outcome))

    def reward_range(self) -> tuple[float, float]:
        possible = np.any(self.probs > 0, axis=(0, 1), keepdims=True)
        rewards = np.broadcast_to(self.reward, possible.shape)[possible]
        return float(rewards.min()), float(rewards.max())

    @property
    def outcome_rewards(self) -> Array:
        return self.reward

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        means = np.einsum("...b,...b->...", self.probs, rewards)
        return means.reshape(self.members, -1, self.actions)

    def least_probability(self, members: Array) -> float:
        return float(np.min(self.probs[members], where=self.probs[members] > 0, initial=1))

    def definition(self) -> list[Array]:
        return [self.probs, self.next_state, self.reward, self.initial, self.switch_at]
