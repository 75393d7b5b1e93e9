"""The MDP form: one state, which the agent sees and every member shares."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from gril_jax._numerics._draws import draw_outcome, thresholds
from gril_jax._numerics._records import Array, Index, pick
from gril_jax._numerics._streams import Key, split
from gril_jax._support import _limits
from gril_jax.envs._contracts._form import Forecast
from gril_jax.envs._contracts._model import Model, Percept
from gril_jax.envs._forms._tabular import Tabular


class Outcomes(NamedTuple):
    """A class as a list of what can happen. Entries that agree but for `prob` are added."""

    member: ArrayLike
    state: ArrayLike
    action: ArrayLike
    next_state: ArrayLike
    reward: ArrayLike
    prob: ArrayLike


class Mdps(Tabular):
    """An outcome is a (next state, reward) that some member allows, in that order.

    Outcomes whose probabilities agree in every member share one of the C rows of `log_probs`.
    """

    initial_cuts: Shaped[Array, " S"]
    first_states: Int[Array, " F"]  # those of positive probability
    evidence: Int[Array, "S A B"]  # the row of `log_probs`
    log_probs: Float[Array, "C weighed"]  # the members, unless a random family drew them
    name = "mdps"
    shows_state = True

    @property
    def outcomes(self) -> int:
        return int(self.probs.shape[-1]) * (len(self.first_states) if self.episode_length else 1)

    def reset(self, member: Index, key: Key) -> tuple[Index, Percept]:
        state = draw_outcome(key, self.initial_cuts)
        return state, Percept(jnp.int32(0), state, jnp.zeros(()), state)

    def step(
        self, member: Index, world: Index, t: Index, action: Index, key: Key
    ) -> tuple[Index, Percept]:
        arrived, percept = super().step(member, world, t, action, key)
        state = arrived
        if self.episode_length:
            afresh = draw_outcome(split(key, 0), self.initial_cuts)
            state = jnp.where(t % self.episode_length == 0, afresh, arrived)
        return state, percept._replace(observation=arrived, state=state)

    def start(self, percept: Percept) -> Index:
        return percept.state

    def update(
        self, filter: Index, t: Index, action: Index, percept: Percept
    ) -> tuple[Index, Float[Array, " M"]]:
        row = pick(self.evidence, filter, action, percept.outcome)
        return percept.state, pick(self.log_probs, row)

    def state_of(self, filter: Index, member: Index) -> Index:
        return filter

    def all_in(self, state: Index) -> Index:
        return state

    def forecast(self, filter: Index, t: Index, action: Index) -> Forecast:
        """With episodes, an outcome also says which state would start the next."""
        # These tables do not depend on the run, so XLA makes them once, outside the loops.
        by_member = jnp.moveaxis(self.probs[:, 0], 0, -1)
        rewards = jnp.sum(by_member * self.reward[0, 0, ..., None], axis=2)
        tables = (by_member, self.next_state[0, 0], rewards, jnp.sum(entr(by_member), axis=2))
        probs, after, reward, entropy = (pick(table, filter, action) for table in tables)
        if not self.episode_length:
            return Forecast(probs, after, reward, entropy)
        ends, first = t % self.episode_length == 0, self.first_states
        fresh = jnp.where(ends, self.initial[0, first], jnp.arange(len(first)) == 0)
        probs = (probs[:, None] * fresh[None, :, None]).reshape(self.outcomes, -1)
        after = jnp.where(ends, first, after[:, None]).ravel()
        return Forecast(probs, after, reward, entropy + jnp.sum(entr(fresh)))


def plain_mdps(model: Model) -> Mdps | None:
    """`model`, if a step's state, action and outcome say all about it but its number."""
    return model if type(model) is Mdps and not model.episode_length else None


def stack(outcomes: Outcomes, shape: tuple[int, int, int], initial: Array) -> Mdps:
    """The form of `shape` = (M, S, A) that has these outcomes."""
    members, states, actions = shape
    columns = np.broadcast_arrays(*outcomes)
    member, state, action, after, paid, prob = (column[columns[-1] > 0] for column in columns)
    rewards, reward_id = np.unique(paid + 0.0, return_inverse=True)
    row = state.astype(np.int64) * actions + action
    moves, move_id = np.unique(row * states + after, return_inverse=True)
    kinds, kind_id = np.unique(move_id * len(rewards) + reward_id, return_inverse=True)
    kind_row, kind_state = np.divmod(moves[kinds // len(rewards)], states)
    branch = np.arange(len(kinds)) - np.searchsorted(kind_row, kind_row)
    branches = int(branch.max()) + 1
    _limits.check_entries(
        "with an outcome for each next state and reward that any member gives, the class",
        *shape,
        branches,
    )
    _limits.check_memory(
        "the class", 60 * members * states * actions * branches, "use a smaller one"
    )

    probs = np.zeros((members, states * actions, branches))
    np.add.at(probs, (member, row, branch[kind_id]), prob)
    next_state = np.zeros((states * actions, branches), np.int32)
    next_state[kind_row, branch] = kind_state
    reward = np.full((states * actions, branches), rewards[0])
    reward[kind_row, branch] = rewards[kinds % len(rewards)]

    evidence, log_probs = _evidence(probs.reshape(members, -1).T)
    layout = (-1, 1, states, actions, branches)
    return Mdps(
        probs=probs.reshape(layout),
        cuts=thresholds(probs).reshape(layout),
        next_state=next_state.reshape(layout),
        reward=reward.reshape(layout),
        initial=initial[None],
        switch_at=np.zeros((members, 0), np.int32),
        episode_length=0,
        initial_cuts=thresholds(initial),
        first_states=np.flatnonzero(initial).astype(np.int32),
        evidence=evidence.reshape(layout[2:]),
        log_probs=log_probs,
    )


def _evidence(probs: Float[Array, "K M"]) -> tuple[Int[Array, " K"], Float[Array, "C M"]]:
    """Each outcome's row among the distinct rows of log-probabilities, and those rows."""
    probs = np.ascontiguousarray(probs)
    probs = np.where(probs.any(axis=1, keepdims=True), probs, 1)  # padding, which never occurs
    as_bytes = probs.view(np.dtype((np.void, probs.strides[0]))).ravel()
    _, first, row = np.unique(as_bytes, return_index=True, return_inverse=True)
    with np.errstate(divide="ignore"):
        return row.astype(np.int32), np.log(probs[first])


def from_branches(probs: Any, next_state: Any, reward: Any) -> Mdps:
    """The form of three arrays that broadcast to [M, S, A, B], started in state 0."""
    members, states, actions, _ = np.broadcast_shapes(probs.shape, next_state.shape, reward.shape)
    member, state, action, _ = np.ogrid[:members, :states, :actions, :1]
    outcomes = Outcomes(member, state, action, next_state, reward, probs)
    return stack(outcomes, (members, states, actions), np.eye(1, states)[0])
