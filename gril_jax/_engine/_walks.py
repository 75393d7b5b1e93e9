"""Kernels for MDPs, and an actor that keeps to a table between draws and learns from counts.

Each turn of their loop has three stages: `resample` if an epoch starts; walk through the epoch and
only count each step's outcome; and `absorb` the counts.
"""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int, Shaped, UInt32, UInt64

from gril_jax._core import _vectors
from gril_jax._core._random import Hashed, Purpose, bits, key_for, noise_for, outcome_number
from gril_jax._core._records import NEVER, Array, Flag, Index, Indices, flat_index, pick
from gril_jax._core._vectors import computed_once, count, move_axis, pack, packed_entry, select
from gril_jax._engine import _reference
from gril_jax._engine._reference import Fault, Kernel, Run, Setup, checked_action
from gril_jax._tallies import Absorbing, CountedSteps
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._tabular import Mdps
from gril_jax.metrics._protocol import step_to

_STATE_BITS = 4  # in a table of states that is packed into machine words
_PIECES, _PIECE = 32, 8  # in a turn of `_composed_walk`, and the steps of each
_TURN = _PIECES * _PIECE


def fits(form: Mdps, listed: int, most: int) -> bool:
    """Whether the states fit their bits, and `listed` actions give at `most` so many outcomes."""
    states, _, branches = form.likelihood_row.shape
    return states <= 2**_STATE_BITS and states * listed * branches <= most


class Walked(NamedTuple):
    """Some steps, by their outcomes. An outcome is a flat index into [state, action, branch]."""

    last: Indices
    counts: Int[Array, "SAB ..."]


class ActionTable(NamedTuple):
    """In state s it takes `actions[s, k]`, where k of the `limits[s]` are below 32 random bits."""

    actions: Int[Array, "S K ..."]
    limits: UInt32[Array, "S others ..."] | None  # None if K is 1

    @classmethod
    def uniform_over(cls, choices: Bool[Array, "S A"]) -> "ActionTable":
        """It draws as `one_of` does."""
        ranks, k = jnp.cumsum(choices, axis=1, dtype=jnp.int32), np.arange(choices.shape[1])
        actions = jnp.sum(ranks[:, None, :-1] <= k[None, :, None], axis=2, dtype=jnp.int32)
        shares = jnp.minimum(k[None, 1:] / ranks[:, -1:], 1)
        return cls(actions, (jnp.ceil(2.0**32 * shares) - 1).astype(jnp.uint32))

    def outcomes(self, form: Mdps) -> Int[Array, "SK B N"]:
        """For N runs: the outcome that each of `Chain`'s codes stands for."""
        states, actions, branches = form.likelihood_row.shape
        pairs = np.arange(states, dtype=np.int32)[:, None, None] * actions + self.actions
        pairs = pairs.reshape(-1, 1, pairs.shape[-1])
        return pairs * branches + np.arange(branches, dtype=np.int32)[None, :, None]

    def by_outcome(self, form: Mdps, last: Array, counts: Int[Array, "SKB N"]) -> Walked:
        """What `Chain.walk` gave, with outcomes in place of codes."""
        states, actions, branches = form.likelihood_row.shape
        counts = counts.reshape(states, -1, 1, branches, len(last))
        taken = self.actions[:, :, None, None] == np.arange(actions)[None, None, :, None, None]
        by_action = reduce(jnp.add, jnp.unstack(jnp.where(taken, counts, 0), axis=1))
        last = select(self.outcomes(form)[:, 0], last // branches) + last % branches
        return Walked(last, computed_once(by_action.reshape(-1, len(last))))


class Packed(Kernel):
    """For a CPU and a small MDP. The runs are the last axis, so one vector steps several runs."""

    name = "packed"

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        actor, truths = setup.actor, cast(Mdps, setup.truths)
        for_each_run = partial(jax.vmap, in_axes=-1, out_axes=-1)

        def draw(t: Index, runs: Run) -> Run:
            return for_each_run(partial(_reference.resample, setup, t=t))(runs)

        def stretch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            """Draw ρ if an epoch starts, list its actions, follow them for a while, and learn."""
            t, runs = carry
            due = jax.vmap(actor.due, (-1, None), None)(runs.memory, t)  # the same for all runs
            runs = lax.cond(due, partial(draw, t), lambda same: same, runs)
            table = computed_once(for_each_run(partial(_action_table, setup, t))(runs))
            end = _same_policy_until(actor, t, stop, _vectors.MOST_STEPS)  # the epoch may go on
            last_code, code_counts = Chain.of(truths, runs, table).walk(runs.stream, t, end)
            walked = table.by_outcome(truths, last_code, code_counts)  # which has the actions again
            return end, for_each_run(partial(absorb, setup, t, end, due))(runs, walked)

        start = t, move_axis(block, 0, -1)
        return move_axis(lax.while_loop(lambda carry: carry[0] < stop, stretch, start)[1], -1, 0)


def _action_table(setup: Setup, t: Index, run: Run) -> ActionTable:
    """The actor's action in every state, or its tied ones. For `Thompson`, `TablePlan.action`."""
    own = RunInEpoch.of(setup, run)
    if (choices := own.choices(t)) is None:
        return ActionTable(own.policy(t)[:, None], None)
    return ActionTable.uniform_over(choices)


class Chain(NamedTuple):
    """Under a table of actions, the truth is a Markov chain. This holds one for each of N runs.

    It has a row for each state and listed action: K for each state, and 1 if there are no ties. A
    row has B branches, and a step's *code* is row × B + branch. In a river, a swimmer in state 2
    may draw its branch 2, upstream: the code is 2 × 3 + 2 = 8, and entry 8 of `leads_to` is 3.
    """

    limits: UInt32[Array, "S others N"] | None  # as in `ActionTable`
    cuts: Shaped[Array, "SK cuts N"]  # each row's cumulative probabilities of branches, but the 1
    leads_to: UInt32[Array, "W N"]  # the state after each code, packed

    @classmethod
    def of(cls, form: Mdps, runs: Run, table: ActionTable) -> "Chain":
        """The policy is applied here: of the truth's rows, only those of its actions are kept."""
        outcomes = table.outcomes(form)
        cuts = pick(form.cuts.reshape(form.members, -1), runs.truth, outcomes[:, :-1])
        arrivals = pick(form.next_state.ravel(), outcomes).reshape(-1, len(runs.truth))
        # One more code stands for "no step yet", and leads to the present state.
        leads_to = pack(jnp.vstack([arrivals, runs.world]), _STATE_BITS)
        return cls(table.limits, *computed_once((cuts, leads_to)))

    def step(self, last: Array, tie: Any, noise: Array) -> Array:
        """The code of the step after the `last`. It draws as `Tabular.step` does."""
        state = packed_entry(self.leads_to, last, _STATE_BITS)
        # A state's one row is that of its action. If actions tie, `tie` draws one of their rows.
        row = state if self.limits is None else _option(self.limits, state, lambda x: tie > x)
        return _option(self.cuts, row, lambda cut: noise >= cut)  # the truth draws a branch

    def walk(self, streams: Array, first: Index, end: Index) -> tuple[Array, Int[Array, "SKB N"]]:
        """`step` from `first` to `end` − 1. Returns the last code, and how often each occurred."""

        def numbers(t: Index, stream: Array) -> tuple[Array | None, Any]:
            tie = None if self.limits is None else bits(key_for(stream, Purpose.ACT, t))
            return tie, outcome_number(noise_for(stream, t), self.cuts)

        codes = len(self.cuts) * (self.cuts.shape[1] + 1)
        return _vectors.count_steps(self.step, numbers, streams, codes, first, end)


def _option(thresholds: Array, row: Array, passes: Callable[[Array], Array]) -> Array:
    """`row` × its number of options + the one drawn, which is how many thresholds are passed."""
    passed = (passes(select(column, row)) for column in jnp.unstack(thresholds, axis=1))
    return sum(passed, row * (thresholds.shape[1] + 1))


class RunInEpoch(NamedTuple):
    """What stays the same for one run within an epoch."""

    form: Mdps
    truth: Index
    stream: UInt64[Array, ""]
    actor: Actor
    memory: Memory

    @classmethod
    def of(cls, setup: Setup, run: Run) -> "RunInEpoch":
        return cls(cast(Mdps, setup.truths), run.truth, run.stream, setup.actor, run.memory)

    def action(self, state: Index, t: Index) -> Index:
        key = key_for(self.stream, Purpose.ACT, t)
        return jnp.asarray(self.actor.action_in(self.memory, state, t, key), jnp.int32)

    def policy(self, t: Index) -> Int[Array, " S"]:
        """The action of step `t` in each state."""
        return jnp.asarray(jax.vmap(self.action, (0, None))(self.states, t))

    def choices(self, t: Index) -> Bool[Array, "S A"] | None:
        """In each state, the actions among which step `t` draws. None if it draws none."""
        return jax.vmap(lambda state: self.actor.choices_in(self.memory, state, t))(self.states)

    def outcome(self, state: Index, t: Index) -> Index:
        """Of step `t`, as a flat index into [S, A, B]."""
        action = self.action(state, t)
        _, percept = self.form.step(self.truth, state, t, action, noise_for(self.stream, t))
        return flat_index(self.form.likelihood_row.shape, state, action, percept.outcome)

    def checked(self, t: Index, fault: Fault) -> Fault:
        """`fault`, or else the first impossible action in the table."""
        key = key_for(self.stream, Purpose.ACT, t)

        def check(state: Index) -> Fault:
            action = self.actor.action_in(self.memory, state, t, key)
            return checked_action(action, self.form, state, fault)[1]

        faults = jax.vmap(check)(self.states)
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

    @property
    def states(self) -> Int[Array, " S"]:
        return jnp.arange(self.form.states, dtype=jnp.int32)


def absorb(setup: Setup, first: Index, end: Index, drew: Flag, run: Run, walked: Walked) -> Run:
    """`run` after steps `first` to `end` − 1, as if `_reference.step` had taken each of them.

    `drew` says whether the actor resampled before the first.
    """
    own = RunInEpoch.of(setup, run)
    last = step_to(own.form, run.truth, end - 1, walked.last)
    steps = CountedSteps(
        walked.counts.reshape(own.form.likelihood_row.shape),
        last._replace(resampled=drew & (first == end - 1)),
        partial(own.find, run.world, first, walked.counts),
    )
    memory = setup.actor.absorb(run.memory, steps.counts, last.after)  # the agent learns
    tallied = tuple(
        tally.absorb(count, steps) if isinstance(tally, Absorbing) else count
        for tally, count in zip(setup.tallies, run.tallied, strict=True)
    )
    fault = run.fault and own.checked(first, run.fault)
    return run._replace(world=last.after, memory=memory, tallied=tallied, fault=fault)


def _same_policy_until(actor: Actor, t: Index, stop: Index, longest: int) -> Index:
    """The end of the steps from `t` that are in one epoch, and follow one policy."""
    steps = jnp.minimum(cast(Index, actor.policy_holds(t)), longest)
    return t + jnp.minimum(jnp.minimum(actor.epoch_end(t), stop) - t, steps)


@dataclasses.dataclass(frozen=True)
class Lookups(Kernel):
    """Each step looks its action and its outcome up.

    A GPU takes a `turn` of so many steps at once, of which those past the end do nothing.
    """

    turn: int = 0

    name = "lookups"

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        own, end = RunInEpoch.of(setup, run), jnp.minimum(setup.actor.epoch_end(first), stop)
        # The loop carries the last outcome and not the state, so XLA computes each step once. With
        # K outcomes, the outcome K + s stands for "was in state s".
        outcomes = own.form.likelihood_row.size
        leads_to = jnp.append(own.form.next_state, own.states)
        start = Walked(outcomes + run.world, jnp.zeros(outcomes, jnp.int32))

        def step(t: Index, sofar: Walked) -> Walked:
            outcome = own.outcome(pick(leads_to, sofar.last), t)
            return Walked(outcome, count(sofar.counts, outcome, 1))

        def listed(last: Index, t: Index) -> tuple[Index, Index]:
            outcome = own.outcome(pick(leads_to, last), jnp.minimum(t, end - 1))
            return (jnp.where(t < end, outcome, last),) * 2

        def turn(number: Index, sofar: Walked) -> Walked:
            t = first + number * self.turn + jnp.arange(self.turn, dtype=jnp.int32)
            last, seen = lax.scan(listed, sofar.last, t, unroll=12)
            counts = jnp.asarray(sofar.counts).at[seen].add(t < end, mode="promise_in_bounds")
            return Walked(last, counts)

        with jax.named_scope(f"turns_of_{self.turn}"):
            if self.turn:
                walked = lax.fori_loop(0, -((first - end) // self.turn), turn, start)
            else:
                walked = lax.fori_loop(first, end, step, start)
        return end, absorb(setup, first, end, resampled, run, walked)


class Composed(Kernel):
    """For a GPU, a small MDP, and a policy that draws no actions. See `_composed_walk`."""

    name = "composed"
    turn: ClassVar[int] = _TURN

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        own, end = RunInEpoch.of(setup, run), _same_policy_until(setup.actor, first, stop, NEVER)
        policy = own.policy(first)
        walked = _composed_walk(own.form, first, end, run.stream, run.truth, run.world, policy)
        return end, absorb(setup, first, end, resampled, run, walked)


def _composed_walk(
    form: Mdps,
    first: Index,
    end: Index,
    stream: UInt64[Array, ""],
    truth: Index,
    state: Index,
    policy: Int[Array, " S"],
) -> Walked:
    """Steps `first` to `end` − 1 of one run, on a GPU.

    Under one policy a step is a random map of the states, and maps compose. So the pieces of a turn
    are taken side by side: first from every state, which tells where each piece starts, and then
    from there. That is S times the arithmetic, in a few launches.
    """
    every = jnp.arange(form.states, dtype=jnp.int32)
    cuts = pick(form.cuts[..., :-1], truth, 0, every, policy)
    arrivals = pick(form.next_state, 0, 0, every, policy)
    (states, branches), pieces = arrivals.shape, np.arange(_PIECES, dtype=np.int32)
    word: Any = np.uint32 if states <= 8 else np.uint64

    def as_map(images: Iterable[Array]) -> Array:
        return reduce(jnp.add, (x.astype(word) << _STATE_BITS * s for s, x in enumerate(images)))

    def image(map: Array, state: Array) -> Array:
        return map >> _STATE_BITS * state & 2**_STATE_BITS - 1

    shifts = _STATE_BITS * np.arange(states, dtype=word)[:, None]
    first_branch = jnp.sum(arrivals[:, :1].astype(word) << shifts, dtype=word)
    rises = jnp.diff(arrivals.astype(word)) << shifts, word(1) << shifts

    def step(noise: Hashed) -> tuple[Array, Array]:
        """The maps to the next state, and to the branch. Each passed cut adds to them."""
        passed = outcome_number(noise, cuts) >= cuts
        moves, taken = (jnp.sum(jnp.where(passed, rise, 0), dtype=word) for rise in rises)
        return first_branch + moves, taken

    def turn(carry: tuple[Index, Array, Array, Array]) -> tuple[Index, Array, Array, Array]:
        t, state, _, counts = carry
        times = t + np.arange(_TURN, dtype=np.int32).reshape(_PIECES, _PIECE).T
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
        seen = sum((listed[None] >> 8 * k & 255 == place).astype(jnp.int32) for k in range(_PIECE))
        piece, byte = jnp.divmod(jnp.minimum(end - t, _TURN) - 1, _PIECE)
        last = (pick(listed, piece) >> 8 * byte.astype(jnp.uint64) & 255).astype(jnp.int32)
        counts += jnp.sum(seen, axis=1, dtype=jnp.int32)
        return t + _TURN, pick(arrivals.ravel(), last), last, counts

    none = jnp.zeros(arrivals.size, jnp.int32)
    start: tuple[Index, Array, Array, Array] = first, jnp.asarray(state), jnp.asarray(state), none
    with jax.named_scope(f"turns_of_{_TURN}"):
        *_, last, counts = lax.while_loop(lambda carry: carry[0] < end, turn, start)
    state, branch = jnp.divmod(last, branches)
    outcome = flat_index(form.likelihood_row.shape, state, pick(policy, state), branch)
    taken = policy[:, None, None] == np.arange(form.actions)[None, :, None]
    return Walked(outcome, jnp.where(taken, counts.reshape(states, 1, branches), 0).ravel())
