"""The machine form: each member has its own state, which is a function of the history."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Float, Int, UInt

from gril_jax._numerics._draws import thresholds
from gril_jax._numerics._records import Array, Index, pick
from gril_jax._numerics._streams import Key
from gril_jax.envs._contracts._form import Forecast, Percepts
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._forms._tabular import Tabular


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

    @property
    def outcomes(self) -> int:
        return int(self.probs.shape[-1])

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
    moves, packed = members_last(next_state), None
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
