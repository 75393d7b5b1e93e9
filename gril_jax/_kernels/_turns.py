"""Walks on MDPs of which a GPU takes many steps in one launch.

A *turn* is a fixed number of steps, of which those past the end do nothing.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int

from gril_jax._kernels._counts import Lookups, Walk
from gril_jax._kernels._packed import Packed
from gril_jax._kernels._reference import Setup
from gril_jax._numerics._draws import outcome_number
from gril_jax._numerics._records import NEVER, Array, Index, pick
from gril_jax._numerics._streams import Hashed, noise_for

_PIECES, _PIECE = 32, 8  # in a turn, and the steps of each


class UnrolledLookups(Lookups):
    """A turn lists its outcomes, and counts them at its end."""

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


class Composed(Packed):
    """Under one policy a step is a random map of the states, and maps compose.

    So the pieces of a turn are taken side by side: first from every state, which tells where each
    piece starts, and then from there. That is S times the arithmetic, in a few launches.
    """

    longest = NEVER
    turn: ClassVar[int] = _PIECES * _PIECE

    def serves(self, setup: Setup) -> bool:
        form: Any = setup.truths
        return super().serves(setup) and form.probs.shape[-1] <= 16

    def most_runs(self, setup: Setup) -> float:
        """More fill a GPU without that, and look-ups do less work."""
        form: Any = setup.truths
        return float(2**21 // form.states)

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
