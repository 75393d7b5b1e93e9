"""The posterior over machines or POMDPs, in which most members lag behind the run.

Within an epoch, Thompson sampling needs only ρ's own state or belief. The other members wait for
some steps, and then read what those did to them from a table.

A step is the *letter* 1 + action × E + outcome, and the letter 0 does nothing. A *word* is a few
steps: the number whose digits are their letters.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Integer, UInt64

from gril_jax._base._arrays import Array, Flag, Index, pick
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import Record, static
from gril_jax._base._timelines import Series
from gril_jax._fast import _vectors
from gril_jax._fast._elementary import log_prior, logarithm
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._loops import short_scan
from gril_jax._fast._random import Key
from gril_jax._fast._weighted import draw_member
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._shortcuts import Conditions, Pace
from gril_jax.agents._sampling._sampler import OverMembers, Sampler
from gril_jax.agents._sampling._schedules import InEpochs
from gril_jax.discounts._epochs import Epoch
from gril_jax.envs._forms._model import Filter, Model, Percept
from gril_jax.envs._forms._pomdp_forms import DensePomdps
from gril_jax.envs._forms._tabular import Machines

_TABLE_BYTES = 2**23  # which stay in a cache
_HOPELESS = 800  # nats behind the leader
_MOST_WORDS = 8
_MOST_STATES = 256  # of a machine, so that a logarithm keeps 44 of its bits


class Behind(NamedTuple):
    log_weights: Float[Array, " M"]  # before the `letters`
    filters: Array  # every member's then, in the table's layout
    letters: UInt64[Array, ""]
    settled: Flag  # whether all members but one were hopeless at the last draw


class Followed(NamedTuple):
    rho: Index
    filter: Filter  # ρ's own, as that of a class of one
    settled: Flag  # as in `Behind`, when ρ was drawn


class Lagging(OverMembers):
    """A posterior that catches up every few steps, and stops once one member alone is left.

    The truth is a member, so another's weight over the truth's is a supermartingale. By Ville's
    inequality, the leader is then the truth, and no other comes back to where float64 can tell it
    from 0, but for a chance below e⁻⁹⁰.
    """

    table: "MachineTable | BeliefTable"
    prior: Float[Array, " M"]
    epochs: Series[Epoch]
    word_length: int = static()
    words: int = static()  # that the members wait for
    may_settle: bool = static()

    @classmethod
    def if_faster(
        cls, form: Model, prior: Array, sampler: Sampler, conditions: Conditions
    ) -> Self | None:
        """This belief, or None where its table would be wrong or no faster than `Members`."""
        schedule = sampler.schedule
        kind = _table_for(form, conditions)
        if not (kind and is_plain(schedule, InEpochs) and sampler.use.reads_one_filter):
            return None
        # The longest words that fit, and as many as cannot overflow, or a likelihood underflow.
        listed: Any = form
        letters = listed.actions * listed.outcomes + 1
        hidden = kind is BeliefTable
        least = form.least_probability(np.arange(form.members)) if hidden else 1
        steps = min(64 / math.log2(letters), 100 / (1e-9 - math.log10(least)), schedule.mean_epoch)
        room = _TABLE_BYTES / (8 * form.members * listed.states ** (1 + hidden))
        length = int(np.clip(math.log(room, letters), 1, max(steps, 1)))
        words = min(int(steps) // length, _MOST_WORDS)
        if length * words <= 4:
            return None
        may_settle = conditions.well_specified and not conditions.metrics_need_full_state
        return cls(kind.of(listed, length), prior, schedule.epochs, length, words, may_settle)

    def start(self, key: Key) -> Behind:
        filters = self.table.transposed(self.table.form.start(Percept()))
        return Behind(log_prior(self.prior), filters, jnp.uint64(0), jnp.bool_(False))

    def locate(self, percept: Percept) -> Followed:
        return Followed(jnp.int32(0), self.table.form.start(percept)[:1], jnp.bool_(False))

    def track(self, place: Followed, t: Index, action: Index, percept: Percept) -> tuple[Any, Any]:
        own = self.table.follow(place.rho, place.filter, action, percept.outcome)
        return place._replace(filter=own), 1 + action * self.table.form.outcomes + percept.outcome

    def learn(self, knowledge: Behind, evidence: Index) -> Behind:
        letters = knowledge.letters * self._base + jnp.asarray(evidence, jnp.uint64)
        return knowledge._replace(letters=letters)

    def before_draw(self, knowledge: Behind, key: Key) -> Behind:
        """Note whether one member alone is left. All have caught up, as at every epoch's end."""
        logs = _vectors.from_top(knowledge.log_weights)
        settled = self.may_settle & (jnp.sum(logs > -_HOPELESS) == 1)
        return knowledge._replace(log_weights=logs, settled=settled)

    def draw(self, knowledge: Behind, key: Key) -> Index:
        return draw_member(key, knowledge.log_weights)

    def follow(self, knowledge: Behind, place: Followed, rho: Index) -> Followed:
        caught_up = pick(self.table.transposed(knowledge.filters), rho)[None]
        return Followed(rho, jnp.where(place.settled, place.filter, caught_up), knowledge.settled)

    def filter(self, place: Followed) -> Filter:
        return place.filter

    def posterior(self, knowledge: Behind, place: Followed) -> Posterior:
        letters = jnp.where(knowledge.settled, 0, knowledge.letters)
        now = self.catch_up(knowledge._replace(letters=letters))
        return Posterior(now.log_weights, self.table.transposed(now.filters))

    def pace(self) -> Pace:
        return Pace(period=self.word_length * self.words)

    def next_pause(self, t: Index) -> Index:
        start, end = self.epochs.at(t)
        period = self.pace().period
        return jnp.minimum(t + period - (t - start) % period, end)

    def is_behind(self, knowledge: Behind) -> Flag:
        return jnp.logical_not(knowledge.settled)

    def catch_up(self, knowledge: Behind) -> Behind:
        size = self._base**self.word_length
        powers = np.array([size**j for j in reversed(range(self.words))], np.uint64)
        words = computed_once((knowledge.letters // powers % size).astype(jnp.int32))
        filters, logs = self.table.read(knowledge.filters, words)
        return Behind(knowledge.log_weights + logs, filters, jnp.uint64(0), knowledge.settled)

    @property
    def _base(self) -> int:
        return self.table.form.actions * self.table.form.outcomes + 1


def _table_for(form: Model, conditions: Conditions) -> Any:
    if conditions.refutable or conditions.late:
        return None
    if is_plain(form, Machines):
        return MachineTable if form.phases == 1 and form.states <= _MOST_STATES else None
    if is_plain(form, DensePomdps):
        # A table leaves a refuted member's belief where it was.
        right = not conditions.metrics_need_full_state or np.any(form.joint, axis=-1).all()
        return BeliefTable if right else None
    return None


class MachineTable(Record):
    """What each word does to each machine. `BeliefTable` has the same methods, for POMDPs."""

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
        after = moves
        sums = logs
        letters = np.arange(len(moves))[:, None, None]
        for _ in range(length - 1):
            place = letters, members, after[:, None]
            after = np.concatenate(moves[place])
            sums = np.concatenate(sums[:, None] + logs[place])
        return cls(form, np.ascontiguousarray(_packed(after, sums, form.states).mT))

    def transposed(self, filter: Filter) -> Array:
        """A filter in this table's layout, or back in the form's."""
        return jnp.asarray(filter)

    def read(self, places: Array, words: Int[Array, " J"]) -> tuple[Array, Float[Array, " M"]]:
        """Where some words take each member, and their log-likelihood."""
        states = self.form.states

        def onward(sofar: Array, word: Index) -> tuple[Array, None]:
            places, logs = _unpacked(sofar, states)
            places, more = _unpacked(_vectors.in_own_rows(self.entries, word, places), states)
            return _packed(places, logs + more, states), None

        packed, _ = short_scan(onward, places.astype(jnp.uint64), words)
        places, logs = _unpacked(packed, states)
        return places.astype(jnp.int32), logs

    def follow(self, member: Index, own: Filter, action: Index, outcome: Index) -> Filter:
        """One step of the filter of one member, which is that of a class of one."""
        return pick(self.form.next_state, member, 0, own, action, outcome)


def _state_bits(states: int) -> np.uint64:
    return np.uint64(2 ** (states - 1).bit_length() - 1)


def _packed(
    places: Integer[Array, "*M"], logs: Float[Array, "*M"], states: int
) -> UInt64[Array, "*M"]:
    last = _state_bits(states)
    return (logs.view(np.uint64) + last // 2) & ~last | places.astype(np.uint64)


def _unpacked(entries: UInt64[Array, " M"], states: int) -> tuple[Array, Array]:
    return entries & _state_bits(states), (entries & ~_state_bits(states)).view(float)


class BeliefTable(Record):
    form: DensePomdps
    products: Float[Array, "W S S M"]  # P(the word's percepts, last state | first state)

    @classmethod
    def of(cls, form: DensePomdps, length: int) -> Self:
        shape = (form.members, -1, form.states, form.states)
        products = letters = np.insert(form.joint.reshape(shape), 0, np.eye(form.states), axis=1)
        for _ in range(length - 1):
            products = (products[:, :, None] @ letters[:, None]).reshape(shape)
        return cls(form, np.ascontiguousarray(np.moveaxis(products, 0, -1)))

    def transposed(self, filter: Filter) -> Array:
        return jnp.asarray(filter).T

    def read(self, places: Array, words: Int[Array, " J"]) -> tuple[Array, Float[Array, " M"]]:
        """As `MachineTable.read`. A member that is refuted keeps its belief."""
        after = places
        any_step = words[-1] > 0
        for word in words:
            terms = after[:, None] * pick(self.products, word)
            after = computed_once(_vectors.across(jnp.add, terms, 0)[0])
        likelihood = computed_once(_vectors.across(jnp.add, after, 0))
        moved = jnp.where((likelihood > 0) & any_step, after / likelihood, places)
        return moved, jnp.where(any_step, logarithm(likelihood[0]), 0)

    def follow(self, member: Index, own: Filter, action: Index, outcome: Index) -> Filter:
        after = _vectors.belief_times(own, pick(self.form.joint, member, action, outcome)[None])
        likelihood = _vectors.across(jnp.add, after, 1)
        moved = _vectors.belief_times(own, pick(self.form.transitions, member, action)[None])
        return jnp.where(likelihood > 0, after / likelihood, moved)
