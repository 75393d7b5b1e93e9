"""The posterior whose log-weights are the log prior + counts @ table, without storing its weights.

It takes N runs together, as the last axis, and their members in groups. A CPU takes one group at a
time, and skips a group whose members are hopeless in every run, as most are once the runs have
learnt. A GPU takes all groups in one pass, and scales each by its own largest weight.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._core._devices import on_gpu
from gril_jax._core._records import Array, Index, Record, pick
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import computed_once, exponential, larger, runs_last
from gril_jax._fast._weighted import WeightSums, draw_in_two_stages, in_groups, weight_terms

_HOPELESS = -45  # a log-weight, less the largest. Below 2⁻⁶⁴ of the sum, a weight counts as 0
_REFUTED = -1e100  # a group whose largest log-weight is below this has no member left


class GroupedLogs(Record):
    """The log prior and the table's C rows, for the K members of each of G groups."""

    rows: Float[Array, "G rows K"]

    @classmethod
    def if_small(cls, log_prior: Float[Array, " M"], table: Float[Array, "C M"]) -> Self | None:
        """The grouped tables, or None if the sums over C and K are too long to be unrolled."""
        if len(table) > 16 or len(log_prior) > 1024:
            return None
        rows = np.stack([in_groups(log_prior, -np.inf), *(in_groups(row, 0) for row in table)])
        return cls(np.ascontiguousarray(rows.transpose(2, 0, 1)))

    def draw(self, counts: Int[Array, " C"], key: Key) -> Index:
        """A member, in proportion to exp(`_log_weights`): the one that `draw_member` gives."""
        counts = computed_once(counts.astype(float))
        summed = _sums_in_one_pass if on_gpu() else _sum_in_each_group
        top, sums = runs_last(summed, shared=1)(self.rows, counts)

        def weights_in(group: Index) -> Float[Array, " K"]:
            rows = [pick(row, group) for row in self.rows.swapaxes(0, 1)]
            return _weights(_log_weights(rows, counts) - top)

        return draw_in_two_stages(key, sums, weights_in)

    def weight_sums(self, counts: Int[Array, " C"]) -> WeightSums | None:
        if self.rows.shape[2] < 8 and not on_gpu():  # too little to gain from one more loop
            return None
        summed = _terms_in_one_pass if on_gpu() else _sum_of_terms
        return WeightSums(*runs_last(summed, shared=1)(self.rows, counts.astype(float)))


def _log_weights(rows: Array | Sequence[Array], counts: Array) -> Array:
    """Bayes' rule: the log prior, plus each count times its log-probability."""
    return sum((n * row for n, row in zip(counts, rows[1:], strict=True)), rows[0])


def _weights(logs: Array) -> Array:
    return exponential(computed_once(logs.astype(jnp.float32)), _HOPELESS)


def _by_own_tops(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, list[Array]]:
    """By (group, run): the largest log-weight, and for each k that of member k less the largest."""
    logs = [_log_weights(x.T[..., None], counts[:, None]) for x in jnp.unstack(rows, axis=2)]
    tops = reduce(jnp.maximum, logs)
    return tops, [x - tops for x in logs]


def _sums_in_one_pass(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    tops, logs = _by_own_tops(rows, counts)
    sums = sum(jnp.exp(x.astype(jnp.float32)) for x in logs)
    tops, sums = lax.optimization_barrier((tops, sums))
    top = reduce(jnp.maximum, jnp.unstack(tops))
    return top, jnp.where(tops > _REFUTED, sums * _weights(tops - top[None]), 0)


def _terms_in_one_pass(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    tops, logs = _by_own_tops(rows, counts)
    terms = sum(weight_terms(jnp.exp(x), x) for x in logs)
    tops, terms = lax.optimization_barrier((tops, jnp.asarray(terms)))
    top = reduce(jnp.maximum, jnp.unstack(tops))
    # Lowering a group's log-weights by d multiplies Σ w by e⁻ᵈ, and Σ w log w becomes this.
    shift = tops - top[None]
    shifted = exponential(shift) * lax.complex(terms.real, terms.imag + shift * terms.real)
    return top, reduce(jnp.add, jnp.unstack(jnp.where(tops > _REFUTED, shifted, 0)))


def _sum_in_each_group(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    def add(sums: Float[Array, "G N"], group: Index, logs: Float[Array, "K N"]) -> Array:
        total = computed_once(sum(computed_once(_weights(logs))))
        return lax.dynamic_update_index_in_dim(sums, total, group, 0)

    tops, top = _tops(rows, counts)
    if rows.shape[2] == 1:
        return top, _weights(tops - top[None])
    return top, _over_groups(add, jnp.zeros(tops.shape, jnp.float32), rows, counts, tops, top)


def _sum_of_terms(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    def add(sums: Array, group: Index, logs: Float[Array, "K N"]) -> Array:
        terms = (weight_terms(exponential(x, _HOPELESS), x) for x in jnp.split(logs, parts))
        return sum(terms, sums)

    (tops, top), parts = _tops(rows, counts), math.gcd(rows.shape[2], 4)
    none = jnp.zeros((rows.shape[2] // parts, len(top)), complex)
    return top, reduce(jnp.add, _over_groups(add, none, rows, counts, tops, top))


def _tops(rows: Array, counts: Float[Array, "C N"]) -> tuple[Float[Array, "G N"], Array]:
    """Each group's largest log-weight, and the largest of all. Storing them all is slower."""
    logs = jax.jit(lambda x, counts: _log_weights(x.T[..., None], counts[:, None]))  # noqa: TID251
    counts = computed_once(counts)
    tops = computed_once(reduce(larger, (logs(x, counts) for x in jnp.unstack(rows, axis=2))))
    return tops, computed_once(reduce(larger, tops))


def _over_groups(
    add: Callable[..., Array], sums: Array, rows: Array, counts: Array, tops: Array, top: Array
) -> Array:
    """`sums` after `add(sums, group, its log-weights − top)`, for each group that matters."""
    matters = jnp.any(tops - top[None] > _HOPELESS - 1, axis=1)
    ranks = computed_once(jnp.cumsum(matters, dtype=jnp.int32))

    def add_next(i: Index, sums: Array) -> Array:
        group = jnp.sum(ranks <= i, dtype=jnp.int32)
        own = computed_once(pick(rows, group))[..., None]
        return add(sums, group, _log_weights(own, counts[:, None]) - top[None])

    return lax.fori_loop(0, ranks[-1], add_next, sums)
