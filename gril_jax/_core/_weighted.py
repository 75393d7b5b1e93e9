"""Draws of one member, in proportion to its weight. Each has the two stages of `_draw`."""

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._core import _vectors
from gril_jax._core._random import Key, halves
from gril_jax._core._records import Array, Real, pick
from gril_jax._core._vectors import computed_once, exponential, larger, on_cpu, runs_last


def draw_member(key: Key, log_weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to exp(`log_weights`), whose maximum is 0."""
    return _draw(key, computed_once(log_weights.astype(jnp.float32)), exponential, -math.inf)


def draw_weighted(key: Key, weights: Float[Array, " M"]) -> Int[Array, ""]:
    """Draw in proportion to `weights`."""
    return _draw(key, weights, jnp.asarray, 0)


def _draw(key: Key, members: Array, weigh: Callable[[Array], Array], none: float) -> Array:
    """Draw in proportion to `weigh(members)`, which a CPU never stores. `weigh(none)` is 0.

    It draws a group of about √M members and then one of the group, since one cumulative sum over
    all M costs more than the rest of the work together. Member m is in group m mod `groups`.
    """
    (first, second), size, groups = _two_units(key), len(members), _groups(len(members))
    if groups == size:
        return _invert(first, weigh(members))
    grid = jnp.pad(members, (0, -size % groups), constant_values=none).reshape(-1, groups)
    if not on_cpu():  # a GPU stores the weights, which saves a launch
        group = _invert(first, (weights := weigh(grid)).sum(axis=0))
        return _invert(second, weights[:, group]) * groups + group
    sums = functools.reduce(jnp.add, map(weigh, grid)) if len(grid) <= 16 else weigh(grid).sum(0)
    group = _invert(first, computed_once(sums))
    column = computed_once(pick(grid, jnp.arange(len(grid)), group))
    return _invert(second, weigh(column)) * groups + group


def _two_units(key: Key) -> Float[Array, " 2"]:
    return (halves(key).astype(float) + 0.5) * 2.0**-32


def _groups(members: int) -> int:
    """A whole number of vectors, unless each member is a group."""
    return min(16 * math.ceil(math.sqrt(members) / 16), members)


def draw_given_counts(
    key: Key, log_prior: Float[Array, " M"], counts: Int[Array, " C"], table: Float[Array, "C M"]
) -> Int[Array, ""]:
    """The member that `draw_member` gives for the log-weights `log_prior` + `counts` @ `table`."""
    if on_cpu() and len(counts) <= 16 and len(log_prior) <= 1024:
        return runs_last(_given_counts, shared=2)(log_prior, table, counts, _two_units(key))
    return draw_member(key, _vectors.from_top(log_prior + _vectors.times_table(counts, table)))


def _given_counts(log_prior: Array, table: Array, counts: Array, units: Array) -> Int[Array, " N"]:
    """The same on a CPU, in `_draw`'s two stages, for N runs that are the last axis:

        weights = exp(log_prior + counts @ table − its maximum), as a grid of [members, groups]
        group = invert(units[0], weights.sum(axis=0))
        member = invert(units[1], weights[:, group]) × groups + group

    No loop mixes float64 with float32, which is slow.
    """
    (size,), runs, groups = log_prior.shape, counts.shape[1], _groups(len(log_prior))
    log_prior = jnp.pad(log_prior, (0, -size % groups), constant_values=-jnp.inf)
    table = jnp.pad(table, ((0, 0), (0, -size % groups)))
    log_prior, table, counts, units = computed_once((log_prior, table, counts.astype(float), units))

    def logs(log_prior: Array, table: Array) -> Float[Array, "members N"]:
        terms = (row[:, None] * n[None] for row, n in zip(table, counts, strict=True))
        return sum(terms, log_prior[:, None])

    # The log-weights are computed twice, since that is quicker than storing them as float64.
    parts = (jnp.split(x, len(log_prior) // groups, axis=-1) for x in (log_prior, table))
    tops = computed_once(functools.reduce(larger, map(logs, *parts)))
    top = computed_once(functools.reduce(larger, tops))
    grid = computed_once((logs(log_prior, table) - top[None]).astype(jnp.float32))
    grid = grid.reshape(-1, groups, runs)
    group = _invert_in_lanes(units[0], functools.reduce(jnp.add, map(exponential, grid)))
    if groups == size:
        return group
    column = computed_once(pick(grid, np.arange(len(grid))[:, None], group, np.arange(runs)))
    return _invert_in_lanes(units[1], exponential(column)) * groups + group


def _invert(unit: Real, weights: Float[Array, " K"]) -> Int[Array, ""]:
    """The last entry of positive weight whose predecessors' share is at most `unit`."""
    if on_cpu():
        return runs_last(_invert_in_lanes)(unit, weights)
    sums = jnp.cumulative_sum(weights.astype(float), include_initial=True)
    reached = (sums[:-1] <= unit * sums[-1]) & (weights > 0)
    return jnp.max(jnp.where(reached, jnp.arange(len(weights), dtype=jnp.int32), 0))


def _invert_in_lanes(unit: Float[Array, " N"], weights: Float[Array, "K N"]) -> Int[Array, " N"]:
    unit, weights = computed_once((unit, weights))
    size, weights = len(weights), weights.astype(float)
    if size > 16:
        before = np.tri(size + 1, size, -1) @ weights
        reached = (before[:-1] <= unit[None] * before[-1:]) & (weights > 0)
        return jnp.max(jnp.where(reached, jnp.arange(size, dtype=jnp.int32)[:, None], 0), axis=0)
    (*sums, total), found = itertools.accumulate(weights), jnp.zeros_like(unit)
    for i, before in enumerate(sums, 1):
        found = jnp.where((before <= unit * total) & (weights[i] > 0), i, found)
    return computed_once(found.astype(jnp.int32))
