"""Walks through a small MDP under one policy, with its tables packed into a few machine words.

They take the steps of `Mdps.step`, from the same random numbers, but by comparisons and shifts,
which a processor does for many runs at once. A table of states has 4 bits for each.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int, UInt32, UInt64

from gril_jax._core._draws import outcome_number
from gril_jax._core._records import Array, Index, Indices, flat_index, pick
from gril_jax._core._streams import Hashed, Purpose, bits, key_for, noise_for
from gril_jax._core._vectors import computed_once, select
from gril_jax.envs._tabular import Mdps

_STATE_BITS, _COUNT_BITS = 4, 8
LONGEST = 2**_COUNT_BITS - 1  # the most steps of one `walk`
_PIECES, _PIECE = 32, 8  # in a turn of `composed`, and the steps of each
TURN = _PIECES * _PIECE


def fits(form: Mdps, choices: int, most: int) -> bool:
    """Whether the states fit their bits, and so many `choices` give at `most` so many outcomes."""
    states, _, branches = form.likelihood_row.shape
    return states <= 2**_STATE_BITS and states * choices * branches <= most


class Walked(NamedTuple):
    """Some steps, by their outcomes. An outcome is a flat index into [S, A, B]."""

    last: Indices
    counts: Int[Array, "SAB ..."]


class Policy(NamedTuple):
    """In state s it takes `actions[s, k]`, where k of the `limits[s]` are below 32 random bits."""

    actions: Int[Array, "S K ..."]
    limits: UInt32[Array, "S others ..."] | None  # None if K is 1

    @classmethod
    def uniform_over(cls, choices: Bool[Array, "S A"]) -> "Policy":
        """It draws as `one_of` does."""
        ranks, k = jnp.cumsum(choices, axis=1, dtype=jnp.int32), np.arange(choices.shape[1])
        actions = jnp.sum(ranks[:, None, :-1] <= k[None, :, None], axis=2, dtype=jnp.int32)
        shares = jnp.minimum(k[None, 1:] / ranks[:, -1:], 1)
        return cls(actions, (jnp.ceil(2.0**32 * shares) - 1).astype(jnp.uint32))


def walk(
    form: Mdps,
    first: Index,
    end: Index,
    stream: UInt64[Array, " N"],
    truth: Int[Array, " N"],
    state: Int[Array, " N"],
    policy: Policy,
) -> Walked:
    """Steps `first` to `end` − 1 of N runs, on a CPU.

    A step's *code* is a flat index into [S, K, B]. The code S K B stands for "was in `state`". XLA
    gives a fused loop one output, so one loop takes as many steps as have their codes fit a word,
    and a second counts those codes.
    """
    (states, choices, runs), (*_, actions, branches) = policy.actions.shape, form.probs.shape
    rows, codes = states * choices, states * choices * branches
    policy = computed_once(policy)
    pairs = np.arange(states, dtype=np.int32)[:, None, None] * actions + policy.actions
    outcomes = pairs.reshape(rows, 1, runs) * branches + np.arange(branches)[None, :, None]
    cuts = pick(form.cuts.reshape(form.members, -1), truth, outcomes[:, :-1])
    arrivals = pick(form.next_state.ravel(), outcomes).reshape(codes, runs)
    cuts, leads_to = computed_once((cuts, _pack(jnp.vstack([arrivals, state]), _STATE_BITS)))
    width = codes.bit_length()
    fused = min(32 // width, 8)

    def step(last: Array, number: Array, tie: Any) -> Array:
        """The code of the step after the one with the code `last`."""
        row = select(leads_to, last >> 3) >> (last & 7) * _STATE_BITS & 2**_STATE_BITS - 1
        if (limits := policy.limits) is not None:
            row = sum((tie > select(x, row) for x in jnp.unstack(limits, axis=1)), row * choices)
        return sum((number >= select(x, row) for x in jnp.unstack(cuts, axis=1)), row * branches)

    def numbers(t: Index, stream: Array) -> tuple[Any, Array | None]:
        tie = None if policy.limits is None else bits(key_for(stream, Purpose.ACT, t))
        return outcome_number(noise_for(stream, t), cuts), tie

    def several(turn: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (path, counts), t = carry, first + turn * fused + np.arange(fused, dtype=np.int32)
        # The 64-bit hashes are stored first. In one loop with them, the rest is half as fast.
        drawn = jax.vmap(jax.vmap(numbers, (None, 0)), (0, None))(t, stream)
        live, (number, tie) = computed_once(((t < end).astype(jnp.uint32), drawn))
        last, path = path >> width * (fused - 1), jnp.zeros_like(path)
        for k in range(fused):
            last = jnp.where(
                live[k] > 0, step(last, number[k], tie if tie is None else tie[k]), last
            )
            path |= last << width * k
        path, words = computed_once(path), 32 * np.arange(len(counts), dtype=np.uint32)[:, None]
        for k in range(fused):  # a shift out of the word gives 0
            counts += live[k] << (path[None] >> width * k & 2**width - 1) * _COUNT_BITS - words
        return path, counts

    none = _pack(jnp.zeros((codes, runs), jnp.int32), _COUNT_BITS)
    start = jnp.full(runs, codes << width * (fused - 1), jnp.uint32), none
    path, counts = lax.fori_loop(0, -((first - end) // fused), several, start)
    row, branch = jnp.divmod((path >> width * (fused - 1)).astype(jnp.int32), branches)
    counts = _unpack(counts, _COUNT_BITS)[:codes].reshape(states, choices, 1, branches, runs)
    taken = policy.actions[:, :, None, None] == np.arange(actions)[None, None, :, None, None]
    by_action = reduce(jnp.add, jnp.unstack(jnp.where(taken, counts, 0), axis=1))
    last = select(pairs.reshape(rows, runs), row) * branches + branch
    return Walked(last, computed_once(by_action.reshape(-1, runs)))


def _pack(numbers: Int[Array, "K N"], width: int) -> UInt32[Array, "W N"]:
    each = 32 // width
    padded = jnp.pad(numbers.astype(jnp.uint32), ((0, -len(numbers) % each), (0, 0)))
    padded = computed_once(padded).reshape(-1, each, padded.shape[1])
    return reduce(jnp.add, (padded[:, i] << i * width for i in range(each)))


def _unpack(words: UInt32[Array, "W N"], width: int) -> Int[Array, "K N"]:
    shifts = np.arange(0, 32, width, dtype=np.uint32)[None, :, None]
    fields = words[:, None] >> shifts & 2**width - 1
    return computed_once(fields.astype(jnp.int32)).reshape(-1, words.shape[1])


def composed(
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
        times = t + np.arange(TURN, dtype=np.int32).reshape(_PIECES, _PIECE).T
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
        piece, byte = jnp.divmod(jnp.minimum(end - t, TURN) - 1, _PIECE)
        last = (pick(listed, piece) >> 8 * byte.astype(jnp.uint64) & 255).astype(jnp.int32)
        counts += jnp.sum(seen, axis=1, dtype=jnp.int32)
        return t + TURN, pick(arrivals.ravel(), last), last, counts

    none = jnp.zeros(arrivals.size, jnp.int32)
    start: tuple[Index, Array, Array, Array] = first, jnp.asarray(state), jnp.asarray(state), none
    with jax.named_scope(f"turns_of_{TURN}"):
        *_, last, counts = lax.while_loop(lambda carry: carry[0] < end, turn, start)
    state, branch = jnp.divmod(last, branches)
    outcome = flat_index(form.likelihood_row.shape, state, pick(policy, state), branch)
    taken = policy[:, None, None] == np.arange(form.actions)[None, :, None]
    return Walked(outcome, jnp.where(taken, counts.reshape(states, 1, branches), 0).ravel())
