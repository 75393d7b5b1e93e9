"""MDPs and machines as stacked tables."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Bool, Float, Int, Shaped, UInt

from gril_jax._base import _limits
from gril_jax._base._arrays import NEVER, Array, Index, Indices, pick
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import Record, size_along, static
from gril_jax._fast._random import Key, cumulative, draw_outcome, split, thresholds
from gril_jax.envs._forms._model import Filter, Forecast, Form, Model, Percept, Percepts
from gril_jax.functional import Mdp


class MdpArrays(Record):
    """Axes: M members, P phases in time, S states, A actions, B outcomes. `#` may be 1."""

    probs: Float[Array, "M P S A B"]
    cuts: Shaped[Array, "M P S A B"]  # cumulative `probs`, for sampling
    next_state: Int[Array, "#M P S A B"]
    reward: Float[Array, "#M 1 #S #A B"]
    initial: Float[Array, "#M S"]  # the law of the first state
    switch_at: Int[Array, "M P-1"]  # the first step of each later phase
    episode_length: int = static()  # the state is drawn afresh after so many steps; 0 for never

    members = size_along("probs", 0)
    phases = size_along("probs", 1)
    states = size_along("probs", 2)
    actions = size_along("probs", 3)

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


class Mdps(Tabular):
    """An outcome is a (next state, reward) that some member allows. They are sorted that way.

    Outcomes whose probabilities agree in every member are of one *kind*, of which there are C. A
    forbidden action is stored as a copy of its state's first allowed one, so it changes no value.
    """

    initial_cuts: Shaped[Array, " S"]
    first_states: Int[Array, " F"]  # those of positive probability
    kinds: Int[Array, "S A B"]  # of each outcome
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
            several = len(self.first_states) > 1
            restart = self.reset(member, split(key, 0))[0] if several else self.first_states[0]
            state = jnp.where(t % self.episode_length == 0, restart, arrived)
        return state, percept._replace(observation=arrived, state=state)

    def move(self, index: Index) -> tuple[Index, Index, Percept]:
        """Without episodes: the state, action and percept of a flat index into [S, A, B]."""
        pair, outcome = jnp.divmod(jnp.int32(index), self.probs.shape[-1])
        state, action = jnp.divmod(pair, self.actions)
        after, reward = (
            pick(x, 0, 0, state, action, outcome) for x in (self.next_state, self.reward)
        )
        return state, action, Percept(outcome, after, reward, after)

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

    def update(
        self, filter: Index, t: Index, action: Index, percept: Percept
    ) -> tuple[Index, Float[Array, " M"]]:
        kind = pick(self.kinds, filter, action, percept.outcome)
        return percept.state, pick(self.log_probs, kind)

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
        ends = t % self.episode_length == 0
        first = self.first_states
        fresh = jnp.where(ends, self.initial[0, first], jnp.arange(len(first)) == 0)
        probs = (probs[:, None] * fresh[None, :, None]).reshape(self.outcomes, -1)
        after = jnp.where(ends, first, after[:, None]).ravel()
        return Forecast(probs, after, reward, entropy + jnp.sum(entr(fresh)))

    def branch(self, t: Index, percept: Percept) -> Index:
        if not self.episode_length:
            return percept.outcome
        restart = jnp.sum(self.first_states < percept.state, dtype=jnp.int32)
        return percept.outcome * len(self.first_states) + restart * (t % self.episode_length == 0)


def plain_mdps(model: Model) -> Mdps | None:
    """`model` if it is MDPs with no episodes or overrides, so that counts summarise a run."""
    return model if is_plain(model, Mdps) and not model.episode_length else None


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
        places = kind_row * branches + branch
        whole = (states, actions, branches)
        next_state = np.zeros(whole, np.int32)
        reward = np.full(whole, rewards[0])
        next_state.flat[places] = kind_state
        reward.flat[places] = rewards[kinds % len(rewards)]
        return cls(next_state, reward), places[kind_id]

    def form(self, probs: Float[np.ndarray, "M K"], initial: Array) -> Mdps:
        """The MDPs with these probabilities of the K = S × A × B outcomes."""
        kinds, log_probs = _kinds_of_outcome(probs.T)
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
            kinds=kinds.reshape(self.reward.shape),
            log_probs=log_probs,
        )

    def placed(self, probs: Array, entries: Array, places: Array) -> Float[np.ndarray, "M K"]:
        """Each member's `probs` at these flat `entries`, added up at their `places`."""
        spread = np.empty((len(probs), self.reward.size))
        for member, own in enumerate(probs):
            spread[member] = np.bincount(places, own.ravel()[entries], self.reward.size)
        return spread


def stack_mdps(
    columns: Sequence[Array] | Array, shape: tuple[int, int, int], initial: Array
) -> Mdps:
    """The form of `shape` = (M, S, A) from a list of what can happen.

    Its `columns` are the member, state, action, next state, reward and probability. Rows that
    differ only in their probability are added.
    """
    *indices, paid, prob = (column[columns[-1] > 0] for column in columns)
    member, state, action, after = (column.astype(np.int64, copy=False) for column in indices)
    layout, places = Layout.of(shape, state * shape[2] + action, after, paid)
    size = layout.reward.size
    probs = np.bincount(member * size + places, prob, shape[0] * size)
    return layout.form(probs.reshape(-1, size), initial)


def _kinds_of_outcome(probs: Float[Array, "K M"]) -> tuple[Int[Array, " K"], Float[Array, "C M"]]:
    """Each outcome's row among the distinct rows of log-probabilities, and those rows.

    A tiny class keeps equal rows apart, so that other numbers in it need no other program.
    """
    probs = np.ascontiguousarray(probs)
    as_bytes = probs.view(np.dtype((np.void, probs.shape[1] * probs.itemsize))).ravel()
    keys = np.arange(len(probs)) if len(probs) <= 16 and probs.size <= 128 else as_bytes
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    with np.errstate(divide="ignore"):
        return row.astype(np.int32), np.log(probs[first])


def from_branches(probs: Any, next_state: Any, reward: Any, initial: Array | None = None) -> Mdps:
    """The form of three arrays that broadcast to [M, S, A, B]. By default it starts in state 0."""
    shape: Any = np.broadcast_shapes(probs.shape, next_state.shape, reward.shape)
    initial = np.eye(1, shape[1])[0] if initial is None else initial
    probs = np.broadcast_to(probs, shape)
    if np.broadcast_shapes(next_state.shape, reward.shape, (1, 1, 1, 1))[0] > 1:
        _limits.check_memory("the class", 200 * int(np.count_nonzero(probs)), "use a smaller one")
        where = np.nonzero(probs)
        values = (np.broadcast_to(x, shape)[where] for x in (next_state, reward, probs))
        return stack_mdps((*where[:3], *values), shape[:3], initial)
    entries = np.flatnonzero(probs.any(axis=0))  # the members share their branches, so sort once
    _limits.check_memory("the class", 200 * len(entries), "use a smaller one")
    after, paid = (np.broadcast_to(x, (1, *shape[1:])).flat[entries] for x in (next_state, reward))
    layout, places = Layout.of(shape[:3], entries // shape[3], after, paid)
    return layout.form(layout.placed(probs, entries, places), initial)


class Machines(Tabular):
    """An outcome is one of E percepts. The filter is the state of each of the M members.

    `moves` and `log_probs` have the members last, so one update reads contiguous memory.
    """

    first_state: Int[Array, " M"]
    moves: Int[Array, "A E P S M"]
    log_probs: Float[Array, "A E P S M"]
    # With one phase and up to 16 states: a member's next states as one word, four bits for each.
    packed_moves: UInt[Array, "A E M"] | None
    name = "machines"

    outcomes = size_along("probs", -1)

    @property
    def filter_size(self) -> int:
        return 4 * self.members  # weighted, since each member needs look-ups of its own

    def reset(self, member: Index, key: Key) -> tuple[Index, Percept]:
        nothing = jnp.int32(0)
        return pick(self.first_state, member), Percept(nothing, nothing, jnp.zeros(()))

    def start(self, percept: Percept) -> Int[Array, " M"]:
        return jnp.asarray(self.first_state)

    def update(
        self, filter: Int[Array, " M"], t: Index, action: Index, percept: Percept
    ) -> tuple[Int[Array, " M"], Float[Array, " M"]]:
        members = jnp.arange(self.members, dtype=jnp.int32)
        place = (action, percept.outcome, self.phase(members, t), filter, members)
        if self.packed_moves is None:
            return pick(self.moves, *place), pick(self.log_probs, *place)
        # Unlike a gather, a shift vectorises.
        words = pick(self.packed_moves, action, percept.outcome)
        moved = words >> 4 * filter.astype(words.dtype) & 15
        return moved.astype(jnp.int32), pick(self.log_probs, *place)

    def percepts(self) -> Percepts:
        possible = np.any(self.probs > 0, axis=(0, 1, 2))[None]
        return Percepts(*np.broadcast_arrays(np.arange(self.outcomes), self.reward[0, 0], possible))

    @property
    def reads_observation(self) -> bool:
        return len(np.unique(self.reward)) < self.outcomes  # else the reward identifies the percept

    def state_of(self, filter: Int[Array, " M"], member: Index) -> Index:
        return pick(filter, member)

    def all_in(self, state: Index) -> Int[Array, " M"]:
        return jnp.full(self.members, state, jnp.int32)

    def forecast(self, filter: Int[Array, " M"], t: Index, action: Index) -> Forecast:
        entropies = jnp.sum(entr(self.probs), axis=-1)

        def of(member: Index, state: Index) -> Forecast:
            row = (member, self.phase(member, t), state, action)
            probs, after, reward = self.mdp(*row)
            return Forecast(probs, after, jnp.sum(probs * reward), pick(entropies, *row))

        return jax.vmap(of, out_axes=-1)(jnp.arange(self.members, dtype=jnp.int32), filter)


def stack_machines(
    probs: Float[Array, "M P S A E"],
    next_state: Int[Array, "M P S A E"],
    rewards: Float[Array, " E"],
    start: Int[Array, " M"],
    switch_at: Int[Array, "M P-1"],
) -> Machines:
    def members_last(table: Array) -> Array:
        return np.ascontiguousarray(table.transpose(3, 4, 1, 2, 0))

    with np.errstate(divide="ignore"):
        log_probs = np.log(members_last(probs))
    moves = members_last(next_state)
    packed = None
    if probs.shape[1] == 1 and (states := probs.shape[2]) <= 16:
        word: type = np.uint32 if states <= 8 else np.uint64
        shifts: np.ndarray = 4 * np.arange(states, dtype=word)[:, None]
        packed = np.bitwise_or.reduce(moves[:, :, 0].astype(word) << shifts, axis=2)
    return Machines(
        probs=probs,
        cuts=thresholds(probs),
        next_state=np.ascontiguousarray(next_state),
        reward=rewards.reshape(1, 1, 1, 1, -1),
        initial=(np.arange(probs.shape[2]) == start[:, None]).astype(np.float64),
        switch_at=switch_at,
        episode_length=0,
        first_state=np.ascontiguousarray(start),
        moves=moves,
        log_probs=log_probs,
        packed_moves=packed,
    )


def among(form: Machines, members: Int[np.ndarray, " N"]) -> Machines:
    """The class of these members alone."""
    probs, after, start, switch_at = (
        x[members] for x in (form.probs, form.next_state, form.first_state, form.switch_at)
    )
    return stack_machines(probs, after, form.reward.ravel(), start, switch_at)
