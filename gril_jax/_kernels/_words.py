"""Tables of what a *word*, which is a few steps' actions and outcomes, does to each member.

A step is the *letter* 1 + action × E + outcome, and the letter 0 does nothing. A word is the number
whose digits are its letters.
"""

from abc import ABC, abstractmethod
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Integer, UInt64

from gril_jax._numerics._elementary import logarithm
from gril_jax._numerics._records import Array, Index, Record, pick
from gril_jax._numerics._tunable import tunable
from gril_jax._numerics._vectors import across, kept
from gril_jax.envs._contracts._model import Filter
from gril_jax.envs._forms._machines import Machines
from gril_jax.envs._forms._pomdps import Pomdps, times


class Table(Record, ABC):
    @abstractmethod
    def turned(self, filter: Filter) -> Array:
        """A filter in this table's layout, or back in the form's."""

    @abstractmethod
    def read(self, places: Array, words: Int[Array, " J"]) -> tuple[Array, Float[Array, " M"]]:
        """Where some words take each member, and their log-likelihood."""

    @abstractmethod
    def follow(self, member: Index, own: Filter, action: Index, outcome: Index) -> Filter:
        """One step of the filter of one member, which is that of a class of one."""


class MachineTable(Table):
    form: Machines
    entries: UInt64[Array, "W S M"]  # a log-likelihood, whose last bits are the next state

    @classmethod
    def of(cls, form: Machines, length: int) -> Self:
        members, states = np.ogrid[: form.members, : form.states]
        moves, logs = (
            x.reshape(-1, form.states, form.members).mT for x in (form.moves, form.log_probs)
        )
        moves = np.insert(moves, 0, states, axis=0)
        logs = np.insert(logs, 0, 0, axis=0)
        after, sums, letters = moves, logs, np.arange(len(moves))[:, None, None]
        for _ in range(length - 1):
            place = letters, members, after[:, None]
            after, sums = np.concatenate(moves[place]), np.concatenate(sums[:, None] + logs[place])
        return cls(form, np.ascontiguousarray(_joined(after, sums, form.states).mT))

    def turned(self, filter: Filter) -> Array:
        return jnp.asarray(filter)

    def read(self, places: Array, words: Int[Array, " J"]) -> tuple[Array, Float[Array, " M"]]:
        states = self.form.states

        def onward(sofar: Array, word: Index) -> tuple[Array, None]:
            places, logs = _apart(sofar, states)
            places, more = _apart(own_entries(self.entries, word, places), states)
            return _joined(places, logs + more, states), None

        places, logs = _apart(lax.scan(onward, places.astype(jnp.uint64), words)[0], states)
        return places.astype(jnp.int32), logs

    def follow(self, member: Index, own: Filter, action: Index, outcome: Index) -> Filter:
        return pick(self.form.next_state, member, 0, own, action, outcome)


@tunable
def own_entries(
    entries: UInt64[Array, "W S M"], word: Index, states: Integer[Array, " M"]
) -> UInt64[Array, " M"]:
    return pick(entries, word, states, jnp.arange(len(states), dtype=jnp.int32))


def _mask(states: int) -> np.uint64:
    return np.uint64(2 ** (states - 1).bit_length() - 1)


def _joined(
    places: Integer[Array, "*M"], logs: Float[Array, "*M"], states: int
) -> UInt64[Array, "*M"]:
    return (logs.view(np.uint64) + _mask(states) // 2) & ~_mask(states) | places.astype(np.uint64)


def _apart(entries: UInt64[Array, " M"], states: int) -> tuple[Array, Array]:
    return entries & _mask(states), (entries & ~_mask(states)).view(float)


class BeliefTable(Table):
    form: Pomdps
    products: Float[Array, "W S S M"]  # P(the word's percepts, last state | first state)

    @classmethod
    def of(cls, form: Pomdps, length: int) -> Self:
        shape = (form.members, -1, form.states, form.states)
        products = letters = np.insert(form.joint.reshape(shape), 0, np.eye(form.states), axis=1)
        for _ in range(length - 1):
            products = (products[:, :, None] @ letters[:, None]).reshape(shape)
        return cls(form, np.ascontiguousarray(np.moveaxis(products, 0, -1)))

    def turned(self, filter: Filter) -> Array:
        return jnp.asarray(filter).T

    def read(self, places: Array, words: Int[Array, " J"]) -> tuple[Array, Float[Array, " M"]]:
        """A member that is refuted keeps its belief."""
        after, any_step = places, words[-1] > 0
        for word in words:
            terms = after[:, None] * pick(self.products, word)
            after = kept(across(jnp.add, terms, 0)[0])
        likelihood = kept(across(jnp.add, after, 0))
        moved = jnp.where((likelihood > 0) & any_step, after / likelihood, places)
        return moved, jnp.where(any_step, logarithm(likelihood[0]), 0)

    def follow(self, member: Index, own: Filter, action: Index, outcome: Index) -> Filter:
        after = times(own, pick(self.form.joint, member, action, outcome)[None])
        likelihood = across(jnp.add, after, 1)
        moved = times(own, pick(self.form.transitions, member, action)[None])
        return jnp.where(likelihood > 0, after / likelihood, moved)
