"""The machine form: each member has its own state, which is a function of the history."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Float, Int, UInt

from gril_jax._arrays import Index, Tensor, pick
from gril_jax._errors import InputError
from gril_jax._random import Key, thresholds
from gril_jax.envs._form import Forecast, Percept
from gril_jax.envs._tabular import Tabular

_STATE_BITS = 4


class Machines(Tabular):
    """An outcome is one of E percepts. The filter is the state of each of the M members.

    The filter's tables have the members last, so one step reads a few short stretches of memory.
    """

    first_state: Int[Tensor, " M"]
    moves: Int[Tensor, "A E P S M"] | UInt[Tensor, "A E M"]  # see `_packed`
    log_probs: Float[Tensor, "A E P S M"]
    name = "machines"

    @property
    def outcomes(self) -> int:
        return int(self.probs.shape[-1])

    @property
    def filter_size(self) -> int:
        return 4 * self.members  # each member's look-ups are its own, which costs more

    def reset(self, member: Index, key: Key) -> tuple[Index, Percept]:
        nothing = jnp.int32(0)
        return pick(self.first_state, member), Percept(nothing, nothing, jnp.zeros(()))

    def start(self, percept: Percept) -> Int[Tensor, " M"]:
        return jnp.asarray(self.first_state)

    def update(
        self, filter: Int[Tensor, " M"], t: Index, action: Index, percept: Percept
    ) -> tuple[Int[Tensor, " M"], Float[Tensor, " M"]]:
        members = jnp.arange(self.members, dtype=jnp.int32)
        place = (action, percept.outcome, self.phase(members, t), filter, members)
        if self.moves.ndim == self.log_probs.ndim:
            return pick(self.moves, *place), pick(self.log_probs, *place)
        if not jax.enable_x64.value and self.states * _STATE_BITS > 32:
            raise InputError("these machines are filtered in 64 bits; use `with jax.enable_x64():`")
        words = pick(self.moves, action, percept.outcome)
        moved = words >> _STATE_BITS * filter.astype(words.dtype) & 2**_STATE_BITS - 1
        return moved.astype(jnp.int32), pick(self.log_probs, *place)

    def state_of(self, filter: Int[Tensor, " M"], member: Index) -> Index:
        return pick(filter, member)

    def all_in(self, state: Index) -> Int[Tensor, " M"]:
        return jnp.full(self.members, state, jnp.int32)

    def forecast(self, filter: Int[Tensor, " M"], t: Index, action: Index) -> Forecast:
        entropies = jnp.sum(entr(self.probs), axis=-1)

        def of(member: Index, state: Index) -> Forecast:
            row = (member, self.phase(member, t), state, action)
            probs, after, reward = self.dynamics(*row)
            return Forecast(probs, after, jnp.sum(probs * reward), pick(entropies, *row))

        return jax.vmap(of, out_axes=-1)(jnp.arange(self.members, dtype=jnp.int32), filter)


def stack(
    probs: Float[Tensor, "M P S A E"],
    next_state: Int[Tensor, "M P S A E"],
    rewards: Float[Tensor, " E"],
    start: Int[Tensor, " M"],
    switch_at: Int[Tensor, "M P-1"],
) -> Machines:
    def members_last(table: Tensor) -> Tensor:
        return np.ascontiguousarray(table.transpose(3, 4, 1, 2, 0))

    with np.errstate(divide="ignore"):
        log_probs = np.log(members_last(probs))
    return Machines(
        probs=probs,
        cuts=thresholds(probs),
        next_state=np.ascontiguousarray(next_state),
        reward=rewards.reshape(1, 1, 1, 1, -1),
        initial=(np.arange(probs.shape[2]) == start[:, None]).astype(np.float64),
        switch_at=switch_at,
        episode_length=0,
        first_state=np.ascontiguousarray(start),
        moves=_packed(members_last(next_state)),
        log_probs=log_probs,
    )


def _packed(moves: Int[Tensor, "A E P S M"]) -> Tensor:
    """With one phase and few states, a member's next states as one word: a shift is vectorised."""
    phases, states = moves.shape[2:4]
    if phases > 1 or states > 2**_STATE_BITS:
        return moves
    word = np.uint32 if states * _STATE_BITS <= 32 else np.uint64
    shifts = _STATE_BITS * np.arange(states, dtype=word)[:, None]
    return np.bitwise_or.reduce(moves[:, :, 0].astype(word) << shifts, axis=2)
