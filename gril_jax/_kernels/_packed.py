"""A walk with no look-up, which a CPU takes for a whole vector of runs at once."""

import functools
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Shaped, UInt32, UInt64

from gril_jax._kernels._counts import Lookups, Walk
from gril_jax._kernels._reference import Setup
from gril_jax._numerics._draws import outcome_number
from gril_jax._numerics._records import Array, Index, flat_index, pick
from gril_jax._numerics._streams import noise_for
from gril_jax._numerics._timelines import windows
from gril_jax._numerics._vectors import runs_last

_STATE_BITS, _COUNT_BITS = 4, 8
_MOST_PACKED = 64  # outcomes of one policy; past about this many, look-ups are the faster


class Packed(Lookups):
    """For small MDPs, under policies that hold for many steps."""

    longest: ClassVar[int] = 2**_COUNT_BITS - 1  # the most steps that `packed` takes

    def serves(self, setup: Setup) -> bool:
        if not super().serves(setup):
            return False
        actor: Any = setup.actor
        states, _, branches = actor.model.evidence.shape
        holds = jax.eval_shape(lambda plan: plan.holds(1), windows(actor.plan, 1)[0])
        return holds is not None and states <= 2**_STATE_BITS and states * branches <= _MOST_PACKED

    def count(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        def stretch(carry: tuple[Index, Index, Index, Array]) -> tuple[Index, Index, Index, Array]:
            t, state, _, seen = carry
            holds = cast(Index, walk.plan.holds(t))
            steps = jnp.minimum(jnp.minimum(end - t, holds), self.longest)
            outcome, more = self.under_one_policy(walk, state, t, t + steps)
            return t + steps, pick(walk.form.next_state.ravel(), outcome), outcome, seen + more

        nothing = jnp.zeros(walk.form.evidence.size, jnp.int32)
        carry: tuple[Index, Index, Index, Array] = first, state, state, nothing
        with jax.named_scope("policies"):
            return lax.while_loop(lambda carry: carry[0] < end, stretch, carry)[2:]

    def under_one_policy(
        self, walk: Walk, state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        form, every = walk.form, jnp.arange(walk.form.states, dtype=jnp.int32)
        policy = jnp.asarray(jax.vmap(walk.plan.action, (None, 0, None))(walk.member, every, first))
        cuts = pick(form.cuts[..., :-1], walk.truth, 0, every, policy)
        arrivals = pick(form.next_state, 0, 0, every, policy)
        last, counts = self.packed((first, end), walk.stream, state, cuts, arrivals)
        state, branch = jnp.divmod(last, arrivals.shape[-1])
        outcome = flat_index(form.evidence.shape, state, pick(policy, state), branch)
        taken = policy[:, None, None] == np.arange(form.actions)[None, :, None]
        return outcome, jnp.where(taken, counts[:, None], 0).ravel()

    def packed(self, span: tuple[Index, Index], *run: Any) -> tuple[Index, Int[Array, "S B"]]:
        return _packed(span, *run)


@functools.partial(runs_last, shared=1)
def _packed(
    span: tuple[Index, Index],
    stream: UInt64[Array, " N"],
    state: Int[Array, " N"],
    cuts: Shaped[Array, "S cuts N"],
    arrivals: Int[Array, "S B N"],
) -> tuple[Int[Array, " N"], Int[Array, "S B N"]]:
    """The last outcome, and the counts.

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
