"""Kernels for MDPs, and an actor that keeps to a table between draws and learns from counts.

Each turn of their loop has three stages: `resample` if an epoch starts; walk through the epoch and
only count each step's outcome; and `absorb` the counts.
"""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Int, UInt64

from gril_jax._core._records import NEVER, Array, Flag, Index, flat_index, pick
from gril_jax._core._streams import Purpose, key_for, noise_for
from gril_jax._core._vectors import count, move_axis
from gril_jax._engine import _packing
from gril_jax._engine._packing import Walked
from gril_jax._engine._reference import Fault, Kernel, Run, Setup, checked_action, resample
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

    @classmethod
    def of(cls, setup: Setup, run: Run) -> "Walk":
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
    walk = Walk.of(setup, run)
    last = step_to(walk.form, run.truth, end - 1, walked.last)
    steps = CountedSteps(
        walked.counts.reshape(walk.form.likelihood_row.shape),
        last._replace(resampled=drew & (first == end - 1)),
        partial(walk.find, run.world, first, walked.counts),
    )
    counts = tuple(
        tally.absorb(count, steps) if isinstance(tally, Absorbing) else count
        for tally, count in zip(setup.tallies, run.counts, strict=True)
    )
    memory = setup.actor.absorb(run.memory, steps.counts, last.after)
    fault = run.fault and walk.checked(first, run.fault)
    return run._replace(world=last.after, memory=memory, counts=counts, fault=fault)


def _same_policy_until(actor: Actor, t: Index, stop: Index, longest: int) -> Index:
    """The end of the steps from `t` that are in one epoch, and follow one policy."""
    steps = jnp.minimum(cast(Index, actor.policy_holds(t)), longest)
    return t + jnp.minimum(jnp.minimum(actor.epoch_end(t), stop) - t, steps)


class Packed(Kernel):
    """For a CPU and a small MDP. The runs are the last axis, so one vector steps several runs."""

    name = "packed"

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        actor, for_each_run = setup.actor, partial(jax.vmap, in_axes=-1, out_axes=-1)

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            t, runs = carry
            due = jax.vmap(actor.due, (-1, None), None)(runs.memory, t)
            runs = lax.cond(due, for_each_run(partial(resample, setup, t=t)), lambda x: x, runs)
            end = _same_policy_until(actor, t, stop, _packing.LONGEST)
            policy = for_each_run(partial(_listed_policy, setup, t))(runs)
            truths = cast(Mdps, setup.truths)
            walked = _packing.walk(truths, t, end, runs.stream, runs.truth, runs.world, policy)
            return end, for_each_run(partial(absorb, setup, t, end, due))(runs, walked)

        start = t, move_axis(block, 0, -1)
        return move_axis(lax.while_loop(lambda carry: carry[0] < stop, epoch, start)[1], -1, 0)


def _listed_policy(setup: Setup, t: Index, run: Run) -> _packing.Policy:
    walk = Walk.of(setup, run)
    if (choices := walk.choices(t)) is None:
        return _packing.Policy(walk.policy(t)[:, None], None)
    return _packing.Policy.uniform_over(choices)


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
        walk, end = Walk.of(setup, run), jnp.minimum(setup.actor.epoch_end(first), stop)
        # The loop carries the last outcome and not the state, so XLA computes each step once. With
        # K outcomes, the outcome K + s stands for "was in state s".
        outcomes = walk.form.likelihood_row.size
        leads_to = jnp.append(walk.form.next_state, walk.states)
        start = Walked(outcomes + run.world, jnp.zeros(outcomes, jnp.int32))

        def step(t: Index, sofar: Walked) -> Walked:
            outcome = walk.outcome(pick(leads_to, sofar.last), t)
            return Walked(outcome, count(sofar.counts, outcome, 1))

        def listed(last: Index, t: Index) -> tuple[Index, Index]:
            outcome = walk.outcome(pick(leads_to, last), jnp.minimum(t, end - 1))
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
    """For a GPU, a small MDP, and a policy that draws no actions. See `_packing.composed`."""

    name = "composed"
    turn: ClassVar[int] = _packing.TURN

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        walk, end = Walk.of(setup, run), _same_policy_until(setup.actor, first, stop, NEVER)
        policy = walk.policy(first)
        walked = _packing.composed(walk.form, first, end, run.stream, run.truth, run.world, policy)
        return end, absorb(setup, first, end, resampled, run, walked)
