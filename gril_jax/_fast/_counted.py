"""The posterior whose log-weights are the log prior + counts @ table, without storing its weights.

It takes N runs together, as the last axis, and their members in groups. A CPU skips a group whose
members are hopeless in every run, as most are once the runs have learnt. A GPU takes all groups in
one pass, and scales each by its own largest weight.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Shaped

from gril_jax._base._arrays import Array, Index, pick
from gril_jax._base._records import Record
from gril_jax._compiling._devices import on_gpu
from gril_jax._fast._elementary import exponential
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import across, larger
from gril_jax._fast._weighted import WeightSums, draw_in_two_stages, in_groups, weight_terms

_HOPELESS = -45  # a log-weight, less the largest. Below 2⁻⁶⁴ of the sum, a weight counts as 0
_REFUTED = -1e100  # a group whose largest log-weight is below this has no member left


class GroupedLogs(Record):
    """The log prior and the table's C rows, for the K members of each of G groups."""

    rows: Float[Array, "G rows K"]

    @classmethod
    def of(cls, log_prior: Float[Array, " M"], table: Float[Array, "C M"]) -> Self:
        rows = np.stack([in_groups(log_prior, -np.inf), *(in_groups(row, 0) for row in table)])
        return cls(np.ascontiguousarray(rows.transpose(2, 0, 1)))

    @property
    def is_small(self) -> bool:
        return _is_small(self.rows)

    @property
    def is_quick(self) -> bool:
        """With a large table, a CPU is quicker to store the weights, which fit its cache."""
        return self.is_small or on_gpu()

    def draw(self, counts: Int[Array, " C"], key: Key) -> Index:
        """A member, in proportion to exp(`_log_weights`): the one that `draw_member` gives."""
        counts = computed_once(counts.astype(float))
        summed = _sums_in_one_pass if on_gpu() else _sums_skipping
        top, sums = runs_last(summed, shared=1)(self.rows, counts)

        def weights_in(group: Index) -> Float[Array, " K"]:
            if self.is_small:
                rows = [pick(row, group) for row in self.rows.swapaxes(0, 1)]
                return _weights(_log_weights(rows, counts) - top)
            own = pick(self.rows, group)
            return _weights(own[0] + jnp.sum(counts[:, None] * own[1:], axis=0) - top)

        return draw_in_two_stages(key, sums, weights_in)

    def weight_sums(self, counts: Int[Array, " C"]) -> WeightSums | None:
        # With few members, a CPU has too little to gain from one more loop to compile.
        if not (on_gpu() or (self.is_small and self.rows.shape[2] >= 8)):
            return None
        summed = _terms_in_one_pass if on_gpu() else _terms_skipping
        return WeightSums(*runs_last(summed, shared=1)(self.rows, counts.astype(float)))


def _is_small(rows: Array) -> bool:
    """Whether the sums over C and K are short enough to be written out."""
    groups, kinds, members = rows.shape
    return kinds <= 17 and groups * members <= 1024


def _log_weights(rows: Array | Sequence[Array], counts: Array) -> Array:
    """Bayes' rule: the log prior, plus each count times its log-probability."""
    return sum((n * row for n, row in zip(counts, rows[1:], strict=True)), rows[0])


def _weights(logs: Array) -> Array:
    return exponential(computed_once(logs.astype(jnp.float32)), _HOPELESS)


def _by_own_tops(
    term: Callable[[Array], Array], rows: Array, counts: Float[Array, "C N"]
) -> tuple[Float[Array, "G N"], Shaped[Array, "G N"]]:
    """Each group's largest log-weight, and the sum of `term` of its log-weights less that."""

    def of_group(own: Float[Array, "rows K"]) -> tuple[Array, Array]:
        logs = own[0][:, None] + own[1:].T @ counts
        top = jnp.max(logs, axis=0)
        return top, jnp.sum(term(logs - top[None]), axis=0)

    if not _is_small(rows):
        return lax.map(of_group, rows)
    logs = [_log_weights(x.T[..., None], counts[:, None]) for x in jnp.unstack(rows, axis=2)]
    tops = reduce(jnp.maximum, logs)
    return lax.optimization_barrier((tops, reduce(jnp.add, (term(x - tops) for x in logs))))


def _sums_in_one_pass(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    tops, sums = _by_own_tops(lambda x: exponential(x.astype(jnp.float32)), rows, counts)
    top = across(jnp.maximum, tops, 0)
    return top[0], jnp.where(tops > _REFUTED, sums * _weights(tops - top), 0)


def _terms_in_one_pass(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    tops, terms = _by_own_tops(lambda x: weight_terms(exponential(x), x), rows, counts)
    top = across(jnp.maximum, tops, 0)
    # Adding d to a group's log-weights multiplies Σ w by eᵈ, and Σ w log w becomes this.
    shift = tops - top
    shifted = exponential(shift) * lax.complex(terms.real, terms.imag + shift * terms.real)
    return top[0], across(jnp.add, jnp.where(tops > _REFUTED, shifted, 0), 0)[0]


def _sums_skipping(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    def add(sums: Float[Array, "G N"], group: Index, logs: Float[Array, "K N"]) -> Array:
        total = computed_once(sum(computed_once(_weights(logs))))
        return lax.dynamic_update_index_in_dim(sums, total, group, 0)

    tops, top = _tops(rows, counts)
    if rows.shape[2] == 1:
        return top, _weights(tops - top[None])
    return top, _over_groups(add, jnp.zeros(tops.shape, jnp.float32), rows, counts, tops, top)


def _terms_skipping(rows: Array, counts: Float[Array, "C N"]) -> tuple[Array, Array]:
    def add(sums: Array, group: Index, logs: Float[Array, "K N"]) -> Array:
        terms = (weight_terms(exponential(x, _HOPELESS), x) for x in jnp.split(logs, parts))
        return sum(terms, sums)

    tops, top = _tops(rows, counts)
    parts = math.gcd(rows.shape[2], 4)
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
