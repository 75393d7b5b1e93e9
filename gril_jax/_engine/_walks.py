"""Walks on MDPs, for an actor that keeps to a table between draws and learns from counts.

A step only counts its outcome, and all else waits for the epoch's end.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped, UInt32, UInt64

from gril_jax._core._draws import outcome_number
from gril_jax._core._records import NEVER, Array, Flag, Index, flat_index, pick
from gril_jax._core._streams import Hashed, Purpose, key_for, noise_for
from gril_jax._core._vectors import count, runs_last
from gril_jax._engine._reference import Fault, Kernel, Run, Setup, checked_action
from gril_jax._tallies import Absorbing, CountedSteps
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._tabular import Mdps
from gril_jax.metrics._protocol import step_to


class Walk(NamedTuple):
    """What stays the same for one run within an epoch."""

    form: Mdps
    truth: Index
    stream: UInt64[Array, ""]
    actor: Actor
    memory: Memory

    def action(self, state: Index, t: Index) -> Index:
        return self.actor.action_in(self.memory, state, t, key_for(self.stream, Purpose.ACT, t))

    def policy(self, t: Index) -> Array:
        """The action of step `t` in each state."""
        states = jnp.arange(self.form.states, dtype=jnp.int32)
        return jnp.asarray(jax.vmap(self.action, (0, None))(states, t))

    def outcome(self, state: Index, t: Index) -> Index:
        """Of step `t`, as a flat index."""
        action = jnp.asarray(self.action(state, t), jnp.int32)
        _, percept = self.form.step(self.truth, state, t, action, noise_for(self.stream, t))
        return flat_index(self.form.likelihood_row.shape, state, action, percept.outcome)

    def checked(self, t: Index, fault: Fault) -> Fault:
        """`fault`, or else the first impossible action in the table."""
        each = jax.vmap(lambda a, s: checked_action(a, self.form, s, fault)[1])
        faults = each(self.policy(t), jnp.arange(self.form.states))
        return Fault(*(pick(x, jnp.argmax(faults.kind > 0)) for x in faults))

    def find(self, state: Index, first: Index, seen: Array, marked: Array) -> Index:
        """The first step with a `marked` outcome. Only if one was `seen` are steps taken again."""

        def step(carry: tuple[Index, Index, Flag]) -> tuple[Index, Index, Flag]:
            outcome = self.outcome(carry[1], carry[0])
            after = pick(self.form.next_state.ravel(), outcome)
            return carry[0] + 1, after, ~pick(marked.ravel(), outcome)

        occurs = jnp.any(marked.ravel() & (seen > 0))
        start: tuple[Index, Index, Flag] = first, state, occurs
        t, _, _ = lax.while_loop(lambda carry: carry[2], step, start)
        return jnp.where(occurs, t - 1, NEVER)


class Lookups(Kernel):
    """Each step looks its action and its outcome up."""

    name = "lookups"

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        actor, form = setup.actor, cast(Mdps, setup.truths)
        walk = Walk(form, run.truth, run.stream, actor, run.memory)
        end = jnp.minimum(actor.epoch_end(first), stop)
        outcome, seen = self.count(walk, run.world, first, end)
        last = step_to(form, run.truth, end - 1, outcome)
        stretch = CountedSteps(
            seen.reshape(form.likelihood_row.shape),
            last._replace(resampled=resampled & (first == end - 1)),
            partial(walk.find, run.world, first, seen),
        )
        counts = tuple(
            tally.absorb(count, stretch) if isinstance(tally, Absorbing) else count
            for tally, count in zip(setup.tallies, run.counts, strict=True)
        )
        memory = actor.absorb(run.memory, stretch.counts, last.after)
        fault = run.fault and walk.checked(first, run.fault)
        return end, run._replace(world=last.after, memory=memory, counts=counts, fault=fault)

    def count(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        """The last outcome before step `end`, and how often each occurred from step `first` on.

        The loop carries the last outcome and not the state, so XLA computes each step once.
        Outcome K + s stands for "was in state s".
        """
        form, outcomes = walk.form, walk.form.likelihood_row.size
        leads_to = jnp.append(form.next_state, jnp.arange(form.states, dtype=jnp.int32))

        def step(t: Index, carry: tuple[Index, Array]) -> tuple[Index, Array]:
            outcome = walk.outcome(pick(leads_to, carry[0]), t)
            return outcome, count(carry[1], outcome, 1)

        return lax.fori_loop(first, end, step, (outcomes + state, jnp.zeros(outcomes, jnp.int32)))


class UnrolledLookups(Lookups):
    """For a GPU. A *turn* is a fixed number of steps, of which those past the end do nothing.

    It lists its outcomes, and counts them at its end.
    """

    turn: ClassVar[int] = 96
    unrolled: ClassVar[int] = 12

    def count(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        form, outcomes = walk.form, walk.form.likelihood_row.size
        leads_to = jnp.append(form.next_state, jnp.arange(form.states, dtype=jnp.int32))

        def step(last: Index, t: Index) -> tuple[Index, Index]:
            outcome = walk.outcome(pick(leads_to, last), jnp.minimum(t, end - 1))
            return (jnp.where(t < end, outcome, last),) * 2

        def turn(carry: tuple[Index, Index, jax.Array]) -> tuple[Index, Index, jax.Array]:
            t, last, seen = carry
            steps = t + jnp.arange(self.turn, dtype=jnp.int32)
            last, listed = lax.scan(step, last, steps, unroll=self.unrolled)
            return t + self.turn, last, seen.at[listed].add(steps < end, mode="promise_in_bounds")

        start = first, outcomes + state, jnp.zeros(outcomes, jnp.int32)
        with jax.named_scope(f"turns_of_{self.turn}"):
            return lax.while_loop(lambda carry: carry[0] < end, turn, start)[1:]


_STATE_BITS, _COUNT_BITS = 4, 8
_MOST_PACKED = 64  # outcomes of one policy; past about this many, look-ups are the faster
_PIECES, _PIECE = 32, 8  # in a turn of `Composed`, and the steps of each


class Packed(Lookups):
    """A CPU takes a step for a whole vector of runs at once, by comparisons and shifts."""

    name = "packed"
    longest: ClassVar[int] = 2**_COUNT_BITS - 1  # the most steps that `packed` takes

    @staticmethod
    def fits(form: Mdps) -> bool:
        states, _, branches = form.likelihood_row.shape
        return states <= 2**_STATE_BITS and states * branches <= _MOST_PACKED

    def count(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        def stretch(carry: tuple[Index, Index, Index, Array]) -> tuple[Index, Index, Index, Array]:
            t, state, _, seen = carry
            holds = cast(Index, walk.actor.policy_holds(t))
            steps = jnp.minimum(jnp.minimum(end - t, holds), self.longest)
            outcome, more = self.under_one_policy(walk, state, t, t + steps)
            return t + steps, pick(walk.form.next_state.ravel(), outcome), outcome, seen + more

        nothing = jnp.zeros(walk.form.likelihood_row.size, jnp.int32)
        carry: tuple[Index, Index, Index, Array] = first, state, state, nothing
        with jax.named_scope("policies"):
            return lax.while_loop(lambda carry: carry[0] < end, stretch, carry)[2:]

    def under_one_policy(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        form, every = walk.form, jnp.arange(walk.form.states, dtype=jnp.int32)
        policy = jnp.asarray(walk.policy(first), jnp.int32)
        cuts = pick(form.cuts[..., :-1], walk.truth, 0, every, policy)
        arrivals = pick(form.next_state, 0, 0, every, policy)
        last, counts = self.packed((first, end), walk.stream, state, cuts, arrivals)
        state, branch = jnp.divmod(last, arrivals.shape[-1])
        outcome = flat_index(form.likelihood_row.shape, state, pick(policy, state), branch)
        taken = policy[:, None, None] == np.arange(form.actions)[None, :, None]
        return outcome, jnp.where(taken, counts[:, None], 0).ravel()

    def packed(self, span: tuple[Index, Index], *run: Any) -> tuple[Index, Int[Array, "S B"]]:
        return _packed(span, *run)


@partial(runs_last, shared=1)
def _packed(
    span: tuple[Index, Index],
    stream: UInt64[Array, " N"],
    state: Int[Array, " N"],
    cuts: Shaped[Array, "S cuts N"],
    arrivals: Int[Array, "S B N"],
) -> tuple[Int[Array, " N"], Int[Array, "S B N"]]:
    """Step the truth as `Mdps.step` does, under one policy. Gives the last outcome and the counts.

    A run's tables and counts are packed into a few words. Outcome s × B + b is branch b from
    state s, and outcome S × B stands for "was in `state`".
    """
    states, branches, runs = arrivals.shape
    outcomes = states * branches
    leads_to = _pack(jnp.vstack([arrivals.reshape(outcomes, runs), state]), _STATE_BITS)

    def state_after(outcome: Array) -> Array:
        place = outcome * _STATE_BITS
        return _choose(leads_to, place // 32) >> place % 32 & 2**_STATE_BITS - 1

    def step(t: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, words = state_after(carry[0]), carry[1]
        number = jax.vmap(lambda one: outcome_number(noise_for(one, t), cuts))(stream)
        passed = [number >= _choose(cuts[:, b], state) for b in range(branches - 1)]
        outcome = sum(passed, state * branches)
        shifts = (
            outcome[None] * _COUNT_BITS - 32 * jnp.arange(len(words), dtype=jnp.uint32)[:, None]
        )
        return outcome, words + (np.uint32(1) << shifts)  # a shift out of the word gives 0

    empty = _pack(jnp.zeros((outcomes, runs), jnp.int32), _COUNT_BITS)
    last, words = lax.fori_loop(*span, step, (jnp.full(runs, outcomes, jnp.uint32), empty))
    counts = _unpack(words, _COUNT_BITS)[:outcomes].reshape(arrivals.shape)
    return last.astype(jnp.int32), counts


def _choose(options: Shaped[Array, "K N"], index: Array) -> Shaped[Array, " N"]:
    """Each run's option `index`, by comparisons."""
    chosen = options[0]
    for i in range(1, len(options)):
        chosen = jnp.where(index == i, options[i], chosen)
    return chosen


def _pack(numbers: Int[Array, "K N"], width: int) -> UInt32[Array, "W N"]:
    each = 32 // width
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    return sum((padded[i::each] << i * width for i in range(1, each)), padded[::each])


def _unpack(words: UInt32[Array, "W N"], width: int) -> Int[Array, "K N"]:
    fields = (
        words[:, None] >> jnp.arange(0, 32, width, dtype=jnp.uint32)[None, :, None] & 2**width - 1
    )
    return fields.reshape(-1, words.shape[1]).astype(jnp.int32)


class Composed(Packed):
    """For a GPU. Under one policy a step is a random map of the states, and maps compose.

    So the pieces of a turn are taken side by side: first from every state, which tells where each
    piece starts, and then from there. That is S times the arithmetic, in a few launches.
    """

    name = "composed"
    longest = NEVER
    turn: ClassVar[int] = _PIECES * _PIECE

    def packed(self, span: tuple[Index, Index], *run: Any) -> tuple[Index, Int[Array, "S B"]]:
        (first, end), (stream, state, cuts, arrivals) = span, run
        (states, branches), pieces = arrivals.shape, np.arange(_PIECES, dtype=np.int32)
        word: Any = np.uint32 if states <= 8 else np.uint64

        def as_map(images: Iterable[Array]) -> Array:
            return reduce(jnp.add, (x.astype(word) << 4 * s for s, x in enumerate(images)))

        def image(map: Array, state: Array) -> Array:
            return map >> 4 * state & 15

        shifts = 4 * np.arange(states, dtype=word)[:, None]
        first_branch = jnp.sum(arrivals[:, :1].astype(word) << shifts, dtype=word)
        rises = jnp.diff(arrivals.astype(word)) << shifts, word(1) << shifts

        def step(noise: Hashed) -> tuple[Array, Array]:
            """The maps to the next state, and to the branch. Each passed cut adds to them."""
            passed = outcome_number(noise, cuts) >= cuts
            moves, taken = (jnp.sum(jnp.where(passed, rise, 0), dtype=word) for rise in rises)
            return first_branch + moves, taken

        def turn(carry: tuple[Index, Array, Array, Array]) -> tuple[Index, Array, Array, Array]:
            t, state, _, counts = carry
            times = t + np.arange(self.turn, dtype=np.int32).reshape(_PIECES, _PIECE).T
            noise = jax.vmap(jax.vmap(partial(noise_for, stream)))(times)
            both = jax.vmap(jax.vmap(step))(noise)
            steps = list(zip(*both, strict=True))
            whole = as_map(
                reduce(lambda at, maps: image(maps[0], at), steps, word(s)) for s in range(states)
            )
            at: Array = jnp.full(_PIECES, state, word)
            for piece in pieces[:-1]:
                at = jnp.where(piece < pieces, image(whole[piece], at), at)
            live = jnp.clip(end - t - _PIECE * pieces, 0, _PIECE).astype(jnp.uint64)
            listed = ~np.uint64(0) << 8 * live  # a byte for each step's outcome, or 255
            for k, (moves, taken) in enumerate(steps):
                outcome = at * branches + image(taken, at)
                listed, at = listed | outcome.astype(jnp.uint64) << 8 * k, image(moves, at)
            place = np.arange(arrivals.size, dtype=np.uint64)[:, None]
            seen = sum(
                (listed[None] >> 8 * k & 255 == place).astype(jnp.int32) for k in range(_PIECE)
            )
            piece, byte = jnp.divmod(jnp.minimum(end - t, self.turn) - 1, _PIECE)
            last = (pick(listed, piece) >> 8 * byte.astype(jnp.uint64) & 255).astype(jnp.int32)
            counts += jnp.sum(seen, axis=1, dtype=jnp.int32)
            return t + self.turn, pick(arrivals.ravel(), last), last, counts

        start: tuple[Index, Array, Array, Array] = (
            first,
            state,
            state,
            jnp.zeros(arrivals.size, jnp.int32),
        )
        with jax.named_scope(f"turns_of_{self.turn}"):
            *_, last, counts = lax.while_loop(lambda carry: carry[0] < end, turn, start)
        return last, counts.reshape(arrivals.shape)
