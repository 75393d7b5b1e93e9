"""Algorithm 1 on small MDPs, as a GPU runs it, for a policy that draws no actions.

Under one policy a step is a random map of the states, and maps compose. So the pieces of a turn are
taken side by side: first from every state, which tells where each piece starts, and then from
there. That is S times the arithmetic, in a few launches.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int

from gril_jax._core._random import BareKey, noise_for, outcome_number
from gril_jax._core._records import NEVER, Array, Flag, Index, pick
from gril_jax._core._vectors import runs_last
from gril_jax._engine._counting import ActionTable, absorb, same_policy_until
from gril_jax._engine._reference import Kernel, Run, Setup
from gril_jax._engine._words import STATE_BITS
from gril_jax.envs._tabular import Mdps

_PIECES, _PIECE = 32, 8  # in a turn, and the steps of each
_TURN = _PIECES * _PIECE


class Composed(Kernel):
    name = "composed"

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        form, end = cast(Mdps, setup.truths), same_policy_until(setup.actor, first, stop, NEVER)
        policy = ActionTable.of(setup, first, run)
        last, counts = _walk(form, first, end, run, policy.actions[:, 0])
        walked = runs_last(lambda own, *found: own.walked(form.kinds.shape, *found))
        return end, absorb(setup, first, end, resampled, run, walked(policy, last, counts))


def _walk(
    form: Mdps, first: Index, end: Index, run: Run, policy: Int[Array, " S"]
) -> tuple[Index, Int[Array, " SB"]]:
    """Steps `first` to `end` − 1, indexed by [state, outcome]: the last, and the count of each."""
    every = jnp.arange(form.states, dtype=jnp.int32)
    cuts = pick(form.cuts[..., :-1], run.truth, 0, every, policy)
    arrivals = pick(form.next_state, 0, 0, every, policy)
    (states, outcomes), pieces = arrivals.shape, np.arange(_PIECES, dtype=np.int32)
    word: Any = np.uint32 if states <= 8 else np.uint64

    def as_map(images: Iterable[Array]) -> Array:
        return reduce(jnp.add, (x.astype(word) << STATE_BITS * s for s, x in enumerate(images)))

    def image(map: Array, state: Array) -> Array:
        return map >> STATE_BITS * state & 2**STATE_BITS - 1

    shifts = STATE_BITS * np.arange(states, dtype=word)[:, None]
    first_outcome = jnp.sum(arrivals[:, :1].astype(word) << shifts, dtype=word)
    rises = jnp.diff(arrivals.astype(word)) << shifts, word(1) << shifts

    def step(noise: BareKey) -> tuple[Array, Array]:
        """The maps to the next state, and to the outcome. Each passed cut adds to them."""
        passed = outcome_number(noise, cuts) >= cuts
        onward, taken = (jnp.sum(jnp.where(passed, rise, 0), dtype=word) for rise in rises)
        return first_outcome + onward, taken

    def turn(carry: tuple[Index, Array, Array, Array]) -> tuple[Index, Array, Array, Array]:
        t, state, _, counts = carry
        times = t + np.arange(_TURN, dtype=np.int32).reshape(_PIECES, _PIECE).T
        noise = jax.vmap(jax.vmap(partial(noise_for, run.stream)))(times)
        both = jax.vmap(jax.vmap(step))(noise)
        steps = list(zip(*both, strict=True))
        whole = as_map(
            reduce(lambda at, maps: image(maps[0], at), steps, word(s)) for s in range(states)
        )
        at: Array = jnp.full(_PIECES, state, word)
        for piece in pieces[:-1]:
            at = jnp.where(piece < pieces, image(whole[piece], at), at)
        live = jnp.clip(end - t - _PIECE * pieces, 0, _PIECE).astype(jnp.uint64)
        listed = ~np.uint64(0) << 8 * live  # a byte for each step's state and outcome, or 255
        for k, (onward, taken) in enumerate(steps):
            edge = at * outcomes + image(taken, at)
            listed, at = listed | edge.astype(jnp.uint64) << 8 * k, image(onward, at)
        place = np.arange(arrivals.size, dtype=np.uint64)[:, None]
        seen = sum((listed[None] >> 8 * k & 255 == place).astype(jnp.int32) for k in range(_PIECE))
        piece, byte = jnp.divmod(jnp.minimum(end - t, _TURN) - 1, _PIECE)
        last = (pick(listed, piece) >> 8 * byte.astype(jnp.uint64) & 255).astype(jnp.int32)
        counts += jnp.sum(seen, axis=1, dtype=jnp.int32)
        return t + _TURN, pick(arrivals.ravel(), last), last, counts

    none = jnp.zeros(arrivals.size, jnp.int32)
    start: tuple[Index, Array, Array, Array] = first, run.world, run.world, none
    *_, last, counts = lax.while_loop(lambda carry: carry[0] < end, turn, start)
    return last, counts
