"""Walks on MDPs, for an actor that keeps to a table between draws and learns from counts.

A step only counts its outcome, and all else waits for the epoch's end.
"""

from functools import partial
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Int, UInt64

from gril_jax._kernels._reference import Fault, Kernel, Run, Setup, checked_action
from gril_jax._numerics._records import NEVER, Array, Flag, Index, flat_index, pick
from gril_jax._numerics._streams import Purpose, key_for, noise_for
from gril_jax._numerics._vectors import count
from gril_jax._tallies import Absorbing, CountedSteps
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._forms._mdps import Mdps
from gril_jax.metrics._sums import step_to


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
        return flat_index(self.form.evidence.shape, state, action, percept.outcome)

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
            seen.reshape(form.evidence.shape),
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
        form, outcomes = walk.form, walk.form.evidence.size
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
        form, outcomes = walk.form, walk.form.evidence.size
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
