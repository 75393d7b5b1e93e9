"""Algorithm 1 on small MDPs, as a CPU runs it. The N runs are the last axis of every array.

Between two draws the agent keeps to one policy, so the truth is a Markov chain. The kernel walks
that chain and counts its steps, and then the agent and the metrics learn from the counts.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped, UInt32

from gril_jax._core._random import Purpose, bits, key_for, noise_for, outcome_number
from gril_jax._core._records import Array, Index, pick
from gril_jax._core._vectors import computed_once, move_axis, select
from gril_jax._engine._counting import STATE_BITS, Policy, Walked, absorb, same_policy_until
from gril_jax._engine._reference import Kernel, Run, Setup, resample
from gril_jax.envs._tabular import Mdps

_COUNT_BITS = 8
_MOST_STEPS = 2**_COUNT_BITS - 1  # of one walk, so that no count overflows


class Packed(Kernel):
    name = "packed"

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        actor, truths = setup.actor, cast(Mdps, setup.truths)
        for_each_run = partial(jax.vmap, in_axes=-1, out_axes=-1)

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            """One epoch from step `t`, or the part of one that comes before `end`."""
            t, runs = carry
            # Sample ρ from the posterior, if an epoch starts here. It does in all runs or in none.
            due = jax.vmap(actor.due, (-1, None), None)(runs.memory, t)
            runs = lax.cond(due, for_each_run(partial(resample, setup, t=t)), lambda x: x, runs)
            # Follow ρ's optimal policy.
            policy = computed_once(for_each_run(partial(Policy.of, setup, t))(runs))
            end = same_policy_until(actor, t, stop, _MOST_STEPS)
            walked = Chain.of(truths, runs, policy).walk(runs.stream, t, end)
            # Update the posterior.
            return end, for_each_run(partial(absorb, setup, t, end, due))(runs, walked)

        start = t, move_axis(block, 0, -1)
        return move_axis(lax.while_loop(lambda carry: carry[0] < stop, epoch, start)[1], -1, 0)


class Chain(NamedTuple):
    """Each run's truth under its policy. An *edge* is a flat index into [state, choice, outcome].

    A state has K choices: 1, unless actions tie. In a river B is 3, so a swimmer who gets outcome 2
    in state 2 takes the edge 2 × 3 + 2 = 8, and that leads to state 3.
    """

    form: Mdps
    policy: Policy
    cuts: Shaped[Array, "SK B-1 N"]  # the cumulative probabilities of each choice's outcomes
    leads_to: UInt32[Array, "W N"]  # the state after each edge, packed into words

    @classmethod
    def of(cls, form: Mdps, runs: Run, policy: Policy) -> "Chain":
        """Of the truth's tables, it keeps the rows of the policy's actions."""
        moves = policy.moves(form.likelihood_row.shape)
        cuts = pick(form.cuts.reshape(form.members, -1), runs.truth, moves[:, :-1])
        arrivals = pick(form.next_state.ravel(), moves).reshape(-1, len(runs.truth))
        # The walk starts from one more edge, which leads to the present state.
        leads_to = pack(jnp.vstack([arrivals, runs.world]), STATE_BITS)
        return cls(form, policy, *computed_once((cuts, leads_to)))

    def step(self, last_edge: Array, tie: Array, noise: Any) -> Array:
        """One step: the edge that follows `last_edge`, given the step's two random numbers."""
        state = packed_entry(self.leads_to, last_edge, STATE_BITS)
        # The agent acts: it takes `policy.actions[state, choice]`.
        choice = _how_many(tie > limit for limit in _row(self.policy.limits, state))
        row = state * self.policy.actions.shape[1] + choice
        # The truth responds, as in `Tabular.step`.
        outcome = _how_many(noise >= cut for cut in _row(self.cuts, row))
        return row * (self.cuts.shape[1] + 1) + outcome

    def walk(self, streams: Array, first: Index, end: Index) -> Walked:
        """Steps `first` to `end` − 1."""

        def numbers(t: Index, stream: Array) -> tuple[Array, Any]:
            tie = bits(key_for(stream, Purpose.ACT, t))
            return tie, outcome_number(noise_for(stream, t), self.cuts)

        edges = len(self.cuts) * (self.cuts.shape[1] + 1)
        last_edge, counts = count_steps(self.step, numbers, streams, edges, first, end)
        return self.policy.walked(self.form.likelihood_row.shape, last_edge, counts)


def _how_many(flags: Iterable[Array]) -> Array:
    return sum(flags, jnp.uint32(0))


def _row(table: Shaped[Array, "R C N"], row: UInt32[Array, " N"]) -> Iterable[Array]:
    """The entries of each run's `table[row]`."""
    return (select(column, row) for column in jnp.unstack(table, axis=1))


def count_steps(
    step: Callable[..., Array],
    numbers: Callable[[Index, Array], Any],
    streams: Array,
    edges: int,
    first: Index,
    end: Index,
) -> tuple[Int[Array, " N"], Int[Array, "edges N"]]:
    """For each of N `streams`, the last `edge` and the `counts` of this loop:

        edge = edges
        for t in range(first, end):
            edge = step(edge, *numbers(t, stream))
            counts[edge] += 1

    XLA gives a fused loop one output. So one loop takes as many steps as have their edges fit in a
    word, and a second counts those edges.
    """
    edge_bits = edges.bit_length()
    per_word = min(32 // edge_bits, 8)
    latest = edge_bits * (per_word - 1)  # where in a word its last edge starts

    def fill_word(turn: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (word, counts), t = carry, first + turn * per_word + np.arange(per_word, dtype=np.int32)
        # The 64-bit hashes are stored first. In one loop with them, the rest is half as fast.
        random = jax.vmap(jax.vmap(numbers, (None, 0)), (0, None))(t, streams)
        live, random = computed_once(((t < end).astype(jnp.uint32), random))
        edge, word = word >> latest, jnp.zeros_like(word)
        for k in range(per_word):
            edge = jnp.where(live[k] > 0, step(edge, *jax.tree.map(itemgetter(k), random)), edge)
            word |= edge << (edge_bits * k)
        word, starts = computed_once(word), 32 * np.arange(len(counts), dtype=np.uint32)
        for k in range(per_word):  # a shift gives 0 in each word of `counts` but the edge's own
            edge = (word[None] >> (edge_bits * k)) & (2**edge_bits - 1)
            counts += live[k] << (edge * _COUNT_BITS - starts[:, None])
        return word, counts

    none = pack(jnp.zeros((edges, len(streams)), jnp.int32), _COUNT_BITS)
    start = jnp.full(len(streams), edges << latest, jnp.uint32), none
    word, counts = lax.fori_loop(0, -((first - end) // per_word), fill_word, start)
    shifts = np.arange(0, 32, _COUNT_BITS, dtype=np.uint32)[None, :, None]
    counts = computed_once(((counts[:, None] >> shifts) & _MOST_STEPS).astype(jnp.int32))
    return (word >> latest).astype(jnp.int32), counts.reshape(-1, len(streams))[:edges]


def pack(numbers: Int[Array, "K N"], bits: int) -> UInt32[Array, "W N"]:
    """Small numbers side by side in words. A CPU shifts a vector of runs at once."""
    each = 32 // bits
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    padded = computed_once(padded).reshape(-1, each, padded.shape[1])
    return reduce(jnp.add, (padded[:, i] << i * bits for i in range(each)))


def packed_entry(words: UInt32[Array, "W N"], k: UInt32[Array, " N"], bits: int) -> Array:
    """Each run's `numbers[k]`, where `words` is `pack(numbers, bits)`."""
    each = 32 // bits
    word, place = k >> (each.bit_length() - 1), k & (each - 1)
    return (select(words, word) >> (place * bits)) & (2**bits - 1)
