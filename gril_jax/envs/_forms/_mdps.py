"""The MDP form: one state, which the agent sees and every member shares."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from gril_jax._numerics._draws import cumulative, draw_outcome, thresholds
from gril_jax._numerics._records import Array, Index, pick
from gril_jax._numerics._streams import Key, split
from gril_jax._support import _limits
from gril_jax.envs._contracts._form import Forecast, Percepts
from gril_jax.envs._contracts._model import Model, Percept, steps_as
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
    """An outcome is a (next state, reward) that some member allows. They are sorted that way.

    Outcomes whose probabilities agree in every member share one of the C rows of `log_probs`. A
    forbidden action is stored as a copy of its state's first allowed one, so it changes no value.
    """

    initial_cuts: Shaped[Array, " S"]
    first_states: Int[Array, " F"]  # those of positive probability
    evidence: Int[Array, "S A B"]  # the row of `log_probs`
    log_probs: Float[Array, "C weighed"]  # by member; not updated by `with_members`
    allowed: Bool[Array, "S A"] | None = None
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
            restart = draw_outcome(split(key, 0), self.initial_cuts)
            state = jnp.where(t % self.episode_length == 0, restart, arrived)
        return state, percept._replace(observation=arrived, state=state)

    def permitted(self, state: Index) -> Bool[Array, " A"] | None:
        return None if self.allowed is None else pick(self.allowed, state)

    def percepts(self) -> Percepts:
        tables = self.next_state[0, 0], self.reward[0, 0], np.any(self.probs[:, 0] > 0, axis=0)
        return Percepts(*np.broadcast_arrays(*tables))

    def identical(self, states: Array, first: Array, second: Array) -> bool:
        """Whether each of these states' two actions have the same outcomes in every member."""
        tables = map(np.asarray, (self.probs, self.next_state, self.reward))
        return all(np.array_equal(x[:, 0, states, first], x[:, 0, states, second]) for x in tables)

    def with_members(self, probs: Float[np.ndarray, "N 1 S A B"]) -> "Mdps":
        """Truths that a random family drew. They can step, but have no likelihoods for `update`."""
        # Not `thresholds`, whose precision depends on all rows: a run would depend on its shard.
        no_switch = np.zeros((len(probs), 0), np.int32)
        return self.replace(probs=probs, cuts=cumulative(probs), switch_at=no_switch)

    def definition(self) -> list[Array]:
        return super().definition() + ([] if self.allowed is None else [self.allowed])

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
    """`model` if it is MDPs with no episodes or overrides, so that counts summarise a run."""
    return model if steps_as(model, Mdps) and not model.episode_length else None


def stand_ins(allowed: Bool[np.ndarray, "S A"]) -> Int[np.ndarray, "S A"]:
    """Each action if it is allowed, and otherwise the first allowed action of its state."""
    first = allowed.argmax(axis=1, keepdims=True)
    return np.where(allowed, np.arange(allowed.shape[1]), first).astype(np.int32)


class Layout(NamedTuple):
    """The outcomes of each state and action, in order. The rest of a row is padding."""

    next_state: Int[np.ndarray, "S A B"]
    reward: Float[np.ndarray, "S A B"]

    @classmethod
    def of(
        cls, shape: tuple[int, int, int], row: Array, after: Array, paid: Array
    ) -> tuple["Layout", Int[np.ndarray, " N"]]:
        """The layout of N outcomes, and the flat index of each in it. `row` is s × A + a."""
        members, states, actions = shape
        rewards, reward_id = np.unique(paid + 0.0, return_inverse=True)
        moves, move_id = np.unique(row.astype(np.int64) * states + after, return_inverse=True)
        kinds, kind_id = np.unique(move_id * len(rewards) + reward_id, return_inverse=True)
        kind_row, kind_state = np.divmod(moves[kinds // len(rewards)], states)
        branch = np.arange(len(kinds)) - np.searchsorted(kind_row, kind_row)
        branches = int(branch.max()) + 1
        factors = {"members": members, "states": states, "actions": actions}
        outcomes = "pairs of next state and reward that the members give one state and action"
        _limits.check_factors("the class", factors | {outcomes: branches})
        places, whole = kind_row * branches + branch, (states, actions, branches)
        next_state, reward = np.zeros(whole, np.int32), np.full(whole, rewards[0])
        next_state.flat[places], reward.flat[places] = kind_state, rewards[kinds % len(rewards)]
        return cls(next_state, reward), places[kind_id]

    def form(self, probs: Float[np.ndarray, "M K"], initial: Array) -> Mdps:
        evidence, log_probs = _evidence(probs.T)
        shape = (-1, 1, *self.reward.shape)
        return Mdps(
            probs=probs.reshape(shape),
            cuts=thresholds(probs.reshape(shape)),
            next_state=self.next_state.reshape(shape),
            reward=self.reward.reshape(shape),
            initial=initial[None],
            switch_at=np.zeros((len(probs), 0), np.int32),
            episode_length=0,
            initial_cuts=thresholds(initial),
            first_states=np.flatnonzero(initial).astype(np.int32),
            evidence=evidence.reshape(self.reward.shape),
            log_probs=log_probs,
        )

    def placed(self, probs: Array, entries: Array, places: Array) -> Float[np.ndarray, "M K"]:
        """Each member's `probs` at these flat `entries`, added up at their `places`."""
        found = np.empty((len(probs), self.reward.size))
        for member, own in enumerate(probs):
            found[member] = np.bincount(places, own.ravel()[entries], self.reward.size)
        return found


def stack_mdps(outcomes: Outcomes, shape: tuple[int, int, int], initial: Array) -> Mdps:
    """The form of `shape` = (M, S, A) that has these outcomes."""
    columns = np.broadcast_arrays(*outcomes)
    member, state, action, after, paid, prob = (column[columns[-1] > 0] for column in columns)
    layout, places = Layout.of(shape, state.astype(np.int64) * shape[2] + action, after, paid)
    size = layout.reward.size
    probs = np.bincount(member.astype(np.int64) * size + places, prob, shape[0] * size)
    return layout.form(probs.reshape(-1, size), initial)


def _evidence(probs: Float[Array, "K M"]) -> tuple[Int[Array, " K"], Float[Array, "C M"]]:
    """Each outcome's row among the distinct rows of log-probabilities, and those rows."""
    probs = np.ascontiguousarray(probs)
    as_bytes = probs.view(np.dtype((np.void, probs.shape[1] * probs.itemsize))).ravel()
    _, first, row = np.unique(as_bytes, return_index=True, return_inverse=True)
    with np.errstate(divide="ignore"):
        return row.astype(np.int32), np.log(probs[first])


def from_branches(probs: Any, next_state: Any, reward: Any, initial: Array | None = None) -> Mdps:
    """The form of three arrays that broadcast to [M, S, A, B]. By default it starts in state 0."""
    shape: Any = np.broadcast_shapes(probs.shape, next_state.shape, reward.shape)
    initial = np.eye(1, shape[1])[0] if initial is None else initial
    if np.broadcast_shapes(next_state.shape, reward.shape, (1, 1, 1, 1))[0] > 1:
        _limits.check_memory("the class", 200 * int(np.count_nonzero(probs)), "use a smaller one")
        member, state, action, _ = np.ogrid[: shape[0], : shape[1], : shape[2], :1]
        return stack_mdps(
            Outcomes(member, state, action, next_state, reward, probs), shape[:3], initial
        )
    probs = np.broadcast_to(probs, shape)  # the members share their branches, so sort those once
    entries = np.flatnonzero(probs.any(axis=0))
    after, paid = (np.broadcast_to(x, (1, *shape[1:])).flat[entries] for x in (next_state, reward))
    layout, places = Layout.of(shape[:3], entries // shape[3], after, paid)
    return layout.form(layout.placed(probs, entries, places), initial)
