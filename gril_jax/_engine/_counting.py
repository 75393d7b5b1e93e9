"""What the kernels for MDPs share, when an actor keeps to a table and learns from counts.

They take an epoch in three stages: `resample`; walk, and only count each step's move; and `absorb`
the counts. A *move* is a flat index into [state, action, outcome]. `Lookups` is the plainest.
"""

from functools import partial, reduce
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped, UInt32, UInt64

from gril_jax._base._arrays import NEVER, Array, Flag, Index, Indices, flat_index, pick
from gril_jax._engine._faults import Fault, checked_action
from gril_jax._engine._kernel import Kernel
from gril_jax._engine._run import Run, Setup
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._loops import repeat
from gril_jax._fast._random import Purpose, key_for, noise_for
from gril_jax._fast._vectors import count, select
from gril_jax._tallies import Absorbing, CountedSteps, Memory
from gril_jax.agents._protocol._shortcuts import Counting
from gril_jax.envs._forms._tabular import Mdps
from gril_jax.metrics._protocol import step_to


def counting_in(setup: Setup) -> Counting:
    """The actor's. These kernels are chosen only for an actor that has one."""
    return cast(Counting, setup.actor.counting())


class Walked(NamedTuple):
    """Some steps: the last one's move, and how often each move occurred."""

    last: Indices
    counts: Int[Array, "SAB ..."]


class ActionTable(NamedTuple):
    """The policy until the next draw: π(s) is `actions[s, 0]`, and K is 1 unless actions tie.

    If they do, a step takes `actions[s, k]`, where k of the `limits[s]` are below 32 random bits.
    """

    actions: Int[Array, "S K ..."]
    limits: UInt32[Array, "S others ..."] | None

    @classmethod
    def of(cls, setup: Setup, t: Index, run: Run) -> "ActionTable":
        """Ask the actor what it would do in each state. Ties are drawn as `one_of` draws them."""
        counting = counting_in(setup)
        key = key_for(run.stream, Purpose.ACT, t)
        states = jnp.arange(cast(Mdps, setup.truths).states, dtype=jnp.int32)
        tied = jax.vmap(lambda state: counting.choices_in(run.memory, state, t))(states)
        if tied is None:
            actions = jax.vmap(lambda state: counting.action_in(run.memory, state, t, key))(states)
            return cls(jnp.int32(actions)[:, None], None)
        ranks = jnp.cumsum(tied, axis=1, dtype=jnp.int32)
        k = np.arange(tied.shape[1])
        actions = jnp.sum(ranks[:, None, :-1] <= k[None, :, None], axis=2, dtype=jnp.int32)
        shares = jnp.minimum(k[None, 1:] / ranks[:, -1:], 1)
        return cls(actions, (jnp.ceil(2.0**32 * shares) - 1).astype(jnp.uint32))

    def rows(self, table: Shaped[Array, "S A X #N"]) -> Shaped[Array, "SK X N"]:
        """For N runs: `table[s, a]` for each state s and each of its `actions` a."""
        table = table[:, None]
        actions = self.actions[:, :, None, None]
        if table.shape[2] > 4:
            rows: Array = jnp.take_along_axis(table, actions, 2, mode="promise_in_bounds")
        else:
            actions, *options = jnp.broadcast_arrays(actions, *jnp.split(table, table.shape[2], 2))
            rows = select(options, actions)
        return rows.reshape(self.actions[..., 0].size, *rows.shape[3:])

    def walked(self, shape: tuple[int, ...], last: Array, counts: Int[Array, "SKB N"]) -> Walked:
        """For N runs: the same steps as moves, from their edges, which index [S, K, B]."""
        states, actions, outcomes = shape
        counts = counts.reshape(states, -1, 1, outcomes, len(last))
        taken = self.actions[:, :, None, None] == np.arange(actions)[None, None, :, None, None]
        by_action = reduce(jnp.add, jnp.unstack(jnp.where(taken, counts, 0), axis=1))
        row, outcome = jnp.divmod(last, outcomes)
        action = select(self.actions.reshape(-1, len(last)), row)
        last = (row // self.actions.shape[1] * actions + action) * outcomes + outcome
        return computed_once(Walked(last, by_action.reshape(-1, len(last))))


class RunInEpoch(NamedTuple):
    """What stays the same for one run within an epoch."""

    form: Mdps
    truth: Index
    stream: UInt64[Array, ""]
    counting: Counting
    memory: Memory

    @classmethod
    def of(cls, setup: Setup, run: Run) -> "RunInEpoch":
        return cls(cast(Mdps, setup.truths), run.truth, run.stream, counting_in(setup), run.memory)

    def move(self, state: Index, t: Index) -> Index:
        """Step `t`: the agent acts, and the truth responds."""
        action = self.counting.action_in(
            self.memory, state, t, key_for(self.stream, Purpose.ACT, t)
        )
        _, percept = self.form.step(self.truth, state, t, action, noise_for(self.stream, t))
        return flat_index(self.form.kinds.shape, state, action, percept.outcome)

    def checked(self, t: Index, fault: Fault) -> Fault:
        """`fault`, or else the first impossible action in the table."""
        key = key_for(self.stream, Purpose.ACT, t)

        def check(state: Index) -> Fault:
            action = self.counting.action_in(self.memory, state, t, key)
            return checked_action(action, self.form, state, fault)[1]

        faults = jax.vmap(check)(jnp.arange(self.form.states, dtype=jnp.int32))
        return Fault(*(pick(x, jnp.argmax(faults.kind > 0)) for x in faults))

    def find(self, state: Index, first: Index, seen: Array, marked: Array) -> Index:
        """The first step with a `marked` move. Only if one was `seen` are steps taken again."""

        def step(carry: tuple[Index, Index, Flag]) -> tuple[Index, Index, Flag]:
            move = self.move(carry[1], carry[0])
            after = pick(self.form.next_state.ravel(), move)
            return carry[0] + 1, after, ~pick(marked.ravel(), move)

        occurs = jnp.any(marked.ravel() & (seen > 0))
        start: tuple[Index, Index, Flag] = first, state, occurs
        t, _, _ = lax.while_loop(lambda carry: carry[2], step, start)
        return jnp.where(occurs, t - 1, NEVER)


def absorb(setup: Setup, first: Index, end: Index, drew: Flag, run: Run, walked: Walked) -> Run:
    """`run` after steps `first` to `end` − 1, as if they had been taken one by one.

    `drew` says whether the actor resampled before the first.
    """
    own = RunInEpoch.of(setup, run)
    last = step_to(own.form, run.truth, end - 1, walked.last)
    steps = CountedSteps(
        walked.counts.reshape(own.form.kinds.shape),
        last._replace(resampled=drew & (first == end - 1)),
        partial(own.find, run.world, first, walked.counts),
    )
    memory = own.counting.absorb(run.memory, steps.counts, last.after, last.t)  # the agent learns
    tallied = tuple(
        tally.absorb(count, steps) if isinstance(tally, Absorbing) else count
        for tally, count in zip(setup.tallies, run.tallied, strict=True)
    )
    fault = run.fault and own.checked(first, run.fault)
    return run._replace(world=last.after, memory=memory, tallied=tallied, fault=fault)


def same_policy_until(setup: Setup, t: Index, stop: Index, longest: int) -> Index:
    """The end of the steps from `t` that are in one epoch, and follow one policy."""
    steps = jnp.minimum(cast(Index, counting_in(setup).policy_holds(t)), longest)
    return t + jnp.minimum(jnp.minimum(setup.actor.epoch_end(t), stop) - t, steps)


class Lookups(Kernel):
    """Each step looks its action and its outcome up."""

    name = "lookups"

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        own = RunInEpoch.of(setup, run)
        end = jnp.minimum(setup.actor.epoch_end(first), stop)
        # The loop carries the last move and not the state, so XLA computes each step once. With
        # K moves, the move K + s stands for "was in state s".
        moves = own.form.kinds.size
        leads_to = jnp.append(own.form.next_state, jnp.arange(own.form.states, dtype=jnp.int32))
        start = Walked(moves + run.world, jnp.zeros(moves, jnp.int32))

        def step(t: Index, sofar: Walked) -> Walked:
            move = own.move(pick(leads_to, sofar.last), t)
            return Walked(move, count(sofar.counts, move, 1))

        return end, absorb(setup, first, end, resampled, run, repeat(first, end, step, start))
