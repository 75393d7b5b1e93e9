"""The epoch kernel's inner loop: follow a policy in an MDP, and count the outcomes.

Both walks take the steps that `Mdps.step` would.
"""

import functools
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped, UInt32, UInt64

from gril_jax._arrays import Index, Tensor, count, flat_index, pick, runs_last
from gril_jax._random import noise_for, outcome_number
from gril_jax.agents._protocol import Memory, TableActor
from gril_jax.envs._mdp_form import Mdps

Counts: TypeAlias = Int[Tensor, " S*A*B"]

_STATE_BITS, _COUNT_BITS = 4, 8
_MOST_PACKED = 64  # outcomes of one policy; past about this many, look-ups are the faster


class Walk(NamedTuple):
    """What stays the same while one run walks."""

    truths: Mdps
    truth: Index
    stream: UInt64[Tensor, ""]
    actor: TableActor
    memory: Memory

    def __call__(self, state: Index, first: Index, end: Index) -> tuple[Index, Counts]:
        """The state before step `end`, and how often each outcome occurred from step `first` on."""
        states, _, branches = self.truths.evidence.shape
        small = states <= 2**_STATE_BITS and states * branches <= _MOST_PACKED
        if not small or self.actor.holds(first) is None:
            return self._by_lookups(state, first, end)

        def stretch(carry: tuple[Index, Index, Counts]) -> tuple[Index, Index, Counts]:
            t, state, seen = carry
            holds = cast(Index, self.actor.holds(t))
            steps = jnp.minimum(jnp.minimum(end - t, holds), 2**_COUNT_BITS - 1)
            state, more = self._by_policy(state, t, t + steps)
            return t + steps, state, seen + more

        carry = (first, state, jnp.zeros(self.truths.evidence.size, jnp.int32))
        return lax.while_loop(lambda carry: carry[0] < end, stretch, carry)[1:]

    def _by_lookups(self, state: Index, first: Index, end: Index) -> tuple[Index, Counts]:
        """The loop carries the last outcome and not the state, so XLA computes each step once.

        Outcome K + s stands for "was in state s".
        """
        truths, outcomes = self.truths, self.truths.evidence.size
        leads_to = jnp.append(truths.next_state, jnp.arange(truths.states, dtype=jnp.int32))

        def step(t: Index, carry: tuple[Index, Counts]) -> tuple[Index, Counts]:
            state, seen = pick(leads_to, carry[0]), carry[1]
            action = self.actor.lookup(self.memory, state, t)
            _, percept = truths.step(self.truth, state, t, action, noise_for(self.stream, t))
            outcome = flat_index(truths.evidence.shape, state, action, percept.outcome)
            return outcome, count(seen, outcome, 1)

        carry = (outcomes + state, jnp.zeros(outcomes, jnp.int32))
        last, seen = lax.fori_loop(first, end, step, carry)
        return pick(leads_to, last), seen

    def _by_policy(self, state: Index, first: Index, end: Index) -> tuple[Index, Counts]:
        """For a policy that holds until `end`."""
        truths, every = self.truths, jnp.arange(self.truths.states, dtype=jnp.int32)
        policy = jax.vmap(self.actor.lookup, (None, 0, None))(self.memory, every, first)
        cuts = pick(truths.cuts[..., :-1], self.truth, 0, every, policy)
        arrivals = pick(truths.next_state, 0, 0, every, policy)
        state, counts = _packed((first, end), self.stream, state, cuts, arrivals)
        taken = jnp.reshape(policy, (-1, 1, 1)) == np.arange(truths.actions)[:, None]
        return state, jnp.where(taken, counts[:, None], 0).ravel()


@functools.partial(runs_last, shared=1)
def _packed(
    span: tuple[Index, Index],
    stream: UInt64[Tensor, " N"],
    state: Int[Tensor, " N"],
    cuts: Shaped[Tensor, "S B-1 N"],
    arrivals: Int[Tensor, "S B N"],
) -> tuple[Int[Tensor, " N"], Int[Tensor, "S B N"]]:
    """A step with no look-up, which a CPU takes for a whole vector of runs at once.

    A run's tables and counts are packed into a few words. Outcome s × B + b is branch b from
    state s, and outcome S × B stands for "was in `state`".
    """
    states, branches, runs = arrivals.shape
    outcomes = states * branches
    leads_to = _pack(jnp.vstack([arrivals.reshape(outcomes, runs), state]), _STATE_BITS)

    def state_after(outcome: Tensor) -> Tensor:
        place = outcome * _STATE_BITS
        return _choose(leads_to, place // 32) >> place % 32 & 2**_STATE_BITS - 1

    def step(t: Index, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        state, words = state_after(carry[0]), carry[1]
        number = jax.vmap(lambda one: outcome_number(noise_for(one, t), cuts))(stream)
        passed = [number >= _choose(cuts[:, b], state) for b in range(branches - 1)]
        outcome = sum(passed, state * branches)
        shifts = outcome * _COUNT_BITS - 32 * jnp.arange(len(words), dtype=jnp.uint32)[:, None]
        return outcome, words + (np.uint32(1) << shifts)  # a shift out of the word gives 0

    empty = _pack(jnp.zeros((outcomes, runs), jnp.int32), _COUNT_BITS)
    last, words = lax.fori_loop(*span, step, (jnp.full(runs, outcomes, jnp.uint32), empty))
    counts = _unpack(words, _COUNT_BITS)[:outcomes].reshape(arrivals.shape)
    return state_after(last).astype(jnp.int32), counts


def _choose(options: Shaped[Tensor, "K N"], index: Tensor) -> Shaped[Tensor, " N"]:
    """Each run's option `index`, by comparisons."""
    chosen = options[0]
    for i in range(1, len(options)):
        chosen = jnp.where(index == i, options[i], chosen)
    return chosen


def _pack(numbers: Int[Tensor, "K N"], width: int) -> UInt32[Tensor, "W N"]:
    each = 32 // width
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    return sum((padded[i::each] << i * width for i in range(1, each)), padded[::each])


def _unpack(words: UInt32[Tensor, "W N"], width: int) -> Int[Tensor, "K N"]:
    fields = words[:, None] >> jnp.arange(0, 32, width, dtype=jnp.uint32)[:, None] & 2**width - 1
    return fields.reshape(-1, words.shape[1]).astype(jnp.int32)
