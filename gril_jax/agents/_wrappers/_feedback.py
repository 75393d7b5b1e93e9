"""Late feedback: an agent knows at once where it is, and learns from each percept only later."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from gril_jax._base._arrays import Array, Index, flat_index, size_of
from gril_jax._base._errors import InputError
from gril_jax._base._limits import format_bytes
from gril_jax._base._overriding import overrides
from gril_jax._base._records import static
from gril_jax._base._timelines import Formula, Series
from gril_jax._compiling._jit import shapes_of
from gril_jax._fast._random import Key
from gril_jax._fast._rings import Ring, at_row, empty_ring, over_rows, with_row
from gril_jax._tallies import Memory
from gril_jax.agents._protocol._actor import Actor, counting_of, pace_of, specialised
from gril_jax.agents._protocol._problem import Feedback, Problem
from gril_jax.agents._protocol._shortcuts import Conditions, Counting, Pace
from gril_jax.agents._sampling._sampler import Sampler
from gril_jax.agents._sampling._schedules import epochs_of
from gril_jax.agents._wrappers._around import Around, Wrapped
from gril_jax.envs._aligning import Reader
from gril_jax.envs._forms._model import Model, Percept
from gril_jax.envs._forms._tabular import Mdps, plain_mdps

_MOST_BYTES = 2**26
_MOST_EPOCHS, _MOST_COUNTS = 2**22, 2**20  # for which an agent hears of its steps in bulk


def with_feedback(actor: Actor, problem: Problem, truths: Model, reader: Reader | None) -> Actor:
    """`actor` under the problem's feedback. It gets the `truths`' percepts through `reader`."""
    feedback = problem.feedback
    if not feedback.is_late or not overrides(actor, Actor, "observe"):
        return actor

    percept = shapes_of(_a_percept, truths, reader, jax.random.key(0))
    stays_put = problem.has_arms and (percept.state is None or isinstance(problem.model, Mdps))
    if not overrides(actor, Actor, "place_in") and not stays_put:
        raise InputError(
            "with late feedback it must know where it is before it learns, and its observe does "
            "both at once. Give its actor the methods place_in and with_place"
        )
    form = None if reader else plain_mdps(truths)
    blank: Any = np.int32(0), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), percept)
    if form:
        blank = np.zeros((), np.min_scalar_type(form.kinds.size))
    waiting = min(int(feedback.delay) + int(feedback.batch), problem.last)
    length = 1 << (waiting - 1).bit_length()  # so that nearby delays share a program
    if (size := length * size_of(blank)) > _MOST_BYTES:
        raise InputError(
            f"the steps that wait for feedback would take {format_bytes(size)} in each run, and "
            f"the limit is {format_bytes(_MOST_BYTES)}; use a shorter delay or batch"
        )
    as_arrays = Feedback(*np.array(feedback, np.int32))
    cuts = Cuts.of(actor, problem)
    return Late(actor, as_arrays, form, blank, cuts, length)


def _a_percept(truths: Model, reader: Reader | None, key: Key) -> Percept:
    """The percept of some step, as the agent gets it."""
    one = np.int32(1)
    world, first = truths.reset(one, key)
    percept = truths.step(one, world, one, one, key)[1]
    return reader.read(reader.first(first)[0], one, percept)[1] if reader else percept


class Log(NamedTuple):
    steps: Ring
    place: Any  # where the run was after the last step that the agent has heard
    state: Index | None  # of an MDP, now


class Late(Around):
    """Keeps each step until its time has come. The agent then observes it from where it was."""

    feedback: Feedback
    form: Mdps | None  # if given, a step is kept as one small number: its move
    blank: Any  # a row of the log
    cuts: "Cuts | None"
    length: int = static()  # of the log

    def start(self, percept: Percept, key: Key) -> Wrapped:
        own = self.actor.start(percept, key)
        steps = empty_ring(self.length, self.blank)
        state = percept.state if self.form else None
        return Wrapped(own, Log(steps, self.actor.place_in(own), state))

    def observe(self, memory: Wrapped, t: Index, action: Index, percept: Percept) -> Wrapped:
        own, (steps, then, state) = memory
        actor = self.actor
        form = self.form
        now = actor.place_in(actor.observe(own, t, action, percept))
        row: Any = action, percept
        if form:
            row = flat_index(form.kinds.shape, state, action, percept.outcome)
        steps = with_row(steps, t, row)
        news: Any = tuple(jnp.int32(self.feedback.heard(x) + 1) for x in (t, t + 1))
        own = over_rows(Late._hear, self, news, steps, actor.with_place(own, then))
        log = Log(steps, actor.place_in(own), percept.state if form else None)
        return Wrapped(actor.with_place(own, now), log)

    def _hear(self, t: Index, row: Any, own: Memory) -> Memory:
        return self.actor.observe(own, t, *(self.form.move(row)[1:] if self.form else row))

    def specialised(self, conditions: Conditions) -> Actor:
        actor = specialised(self.actor, conditions._replace(late=int(self.feedback.batch)))
        if self.cuts and self.form and conditions.counts_suffice and counting_of(actor):
            shape = (self.cuts.slots, *self.form.kinds.shape)
            if np.prod(shape) <= _MOST_COUNTS:
                return LateInBulk(actor, self.cuts, shape)
        return self.replace(actor=actor, cuts=None)

    def pace(self) -> Pace:
        idle = self.length * size_of(self.blank)
        return pace_of(self.actor)._replace(in_lockstep=True, idle=idle)


class Cut(NamedTuple):
    """The cuts that matter at step t. `Cuts` says what a cut is."""

    step: Int[Array, "..."]  # the first cut from t on
    number: Int[Array, "..."]  # of that cut
    heard: Int[Array, "..."]  # the number of the cut up to which the agent has heard, after step t


class Cuts(Formula[Cut]):
    """A sampler's knowledge is read only at its draws and at checkpoints.

    A *cut* is the last step that it has heard at such a reading. At most `slots` are in use.
    """

    def __init__(self, feedback: Feedback, readings: Int[np.ndarray, " R"], last: int) -> None:
        """`readings` are the steps before which those come, and `last` is a run's last step."""
        self.readings = np.union1d(readings, [last + 1])
        self.heard = feedback.heard(self.readings)
        self.cuts = np.union1d(self.heard, [last])
        newest, oldest = (np.searchsorted(self.cuts, x) for x in (self.readings - 1, self.heard))
        self.slots = int(np.max(newest[1:] - oldest[:-1])) + 1

    @classmethod
    def of(cls, actor: Actor, problem: Problem) -> "Cuts | None":
        """None unless `actor` is a sampler whose epochs are known, and worth taking whole."""
        epochs = epochs_of(actor.schedule) if isinstance(actor, Sampler) else None
        if not epochs or (draws := epochs.count(problem.last)) > min(
            problem.last / 4, _MOST_EPOCHS
        ):
            return None
        readings = np.append(epochs.starts(draws), problem.checkpoints + 1)
        return cls(problem.feedback, readings, problem.last)

    def evaluate(self, t: Int[np.ndarray, "..."]) -> Cut:
        following = np.searchsorted(self.cuts[:-1], t)
        heard = np.searchsorted(self.cuts, self.heard[np.searchsorted(self.readings, t + 2) - 1])
        return Cut(*(x.astype(np.int32) for x in (self.cuts[following], following, heard)))


class Totals(NamedTuple):
    """Counts of outcomes, from the first step on."""

    at_cuts: Ring
    so_far: Int[Array, " SAB"]
    heard: Int[Array, " SAB"]


class LateInBulk(Around):
    """`Late` for a sampler that learns from counts. It keeps the counts at each cut, not steps."""

    cuts: Series[Cut]
    shape: tuple[int, ...] = static()  # the slots, S, A and B

    def start(self, percept: Percept, key: Key) -> Wrapped:
        none = jnp.zeros(self.shape, jnp.int32).reshape(self.shape[0], -1)
        return Wrapped(self.actor.start(percept, key), Totals(none, none[0], none[0]))

    def observe(self, memory: Wrapped, t: Index, action: Index, percept: Percept) -> Wrapped:
        counts = jnp.zeros(self.shape[1:], jnp.int32)
        counts = counts.at[memory.own.place, action, percept.outcome].set(1)
        return self.counting().absorb(memory, counts, percept.state, t)

    def pace(self) -> Pace:
        return self.actor.pace()._replace(idle=4 * int(np.prod(self.shape)))

    def epoch_end(self, t: Index) -> Index:
        """The end of the epoch, or the next cut if that comes first. No draw is due at a cut."""
        return jnp.minimum(self.actor.epoch_end(t), self.cuts.at(t).step + 1)

    def counting(self) -> Counting:
        return _LateCounting(cast(Counting, self.actor.counting()), self.cuts)


class _LateCounting(Counting):
    inner: Counting
    cuts: Series[Cut]

    def action_in(self, memory: Wrapped, state: Index, t: Index, key: Key) -> Index:
        return self.inner.action_in(memory.own, state, t, key)

    def choices_in(self, memory: Wrapped, state: Index, t: Index) -> Bool[Array, " A"] | None:
        return self.inner.choices_in(memory.own, state, t)

    def policy_holds(self, t: Index) -> Index | None:
        return self.inner.policy_holds(t)

    def absorb(
        self, memory: Wrapped, counts: Int[Array, "S A B"], state: Index, t: Index
    ) -> Wrapped:
        own, totals = memory
        cut = self.cuts.at(t)
        so_far = totals.so_far + counts.ravel()
        at_cuts = with_row(totals.at_cuts, cut.number, so_far)
        heard = at_row(at_cuts, cut.heard)
        news = (heard - totals.heard).reshape(counts.shape)
        own = self.inner.absorb(own, news, state, t)
        return Wrapped(own, Totals(at_cuts, so_far, heard))
