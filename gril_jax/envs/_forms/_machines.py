"""The machine form: each member has its own state, which is a function of the history."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Float, Int

from gril_jax._numerics._draws import thresholds
from gril_jax._numerics._records import Array, Index, Indices, pick
from gril_jax._numerics._streams import Key
from gril_jax.envs._contracts._form import Forecast
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._forms._tabular import Tabular


class Machines(Tabular):
    """An outcome is one of E percepts. The filter is the state of each of the M members.

    The filter's tables have the members last, so one step reads a few short stretches of memory.
    """

    first_state: Int[Array, " M"]
    moves: Int[Array, "A E P S M"]
    log_probs: Float[Array, "A E P S M"]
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

    def start(self, percept: Percept) -> Int[Array, " M"]:
        return jnp.asarray(self.first_state)

    def update(
        self, filter: Int[Array, " M"], t: Index, action: Index, percept: Percept
    ) -> tuple[Int[Array, " M"], Float[Array, " M"]]:
        members = jnp.arange(self.members, dtype=jnp.int32)
        place = (action, percept.outcome, self.phase(members, t), filter, members)
        return self.moved(filter, place), pick(self.log_probs, *place)

    def moved(self, filter: Int[Array, " M"], place: tuple[Indices, ...]) -> Int[Array, " M"]:
        return pick(self.moves, *place)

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


def stack(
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
    return Machines(
        probs=probs,
        cuts=thresholds(probs),
        next_state=np.ascontiguousarray(next_state),
        reward=rewards.reshape(1, 1, 1, 1, -1),
        initial=(np.arange(probs.shape[2]) == start[:, None]).astype(np.float64),
        switch_at=switch_at,
        episode_length=0,
        first_state=np.ascontiguousarray(start),
        moves=members_last(next_state),
        log_probs=log_probs,
    )


def among(form: Machines, members: Int[np.ndarray, " N"]) -> Machines:
    """The class of these members alone."""
    probs, after, start, switch_at = (
        x[members] for x in (form.probs, form.next_state, form.first_state, form.switch_at)
    )
    return stack(probs, after, form.reward.ravel(), start, switch_at)
