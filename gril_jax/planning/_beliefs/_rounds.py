"""One round of the search: solve on the present beliefs, and find where the gap comes from.

From the root beliefs, follow the action with the best upper bound, and pass from each outcome to
the beliefs that interpolate it. The gap between the bounds at the roots is then a sum over the
outcomes met, of discounted visits × interpolation error. That product is an outcome's `gap_share`,
and the outcomes with the largest become new beliefs.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._numerics._compiling import sized_jit
from gril_jax._numerics._records import Array, Index, Real
from gril_jax.planning._beliefs._backups import (
    BeliefGraph,
    Bounds,
    Pomdp,
    action_values,
    backup_bounds,
    choose,
    connect,
    evaluate,
    fast_informed,
    informed_after,
    lower_at,
    over_members,
)
from gril_jax.planning._beliefs._interpolation import Interpolation

IMPROVEMENTS = 4  # policy improvements in one round under a geometric discount


class Round(NamedTuple):
    bounds: Bounds
    gap: Float[Array, "*members N"]
    estimates: Float[Array, "*members N"]  # upper values, as costs for the next interpolation
    gap_share: Float[Array, "*members N A E"]


class _Loss(NamedTuple):
    """Each belief's action with the best upper bound, and the error that each outcome adds."""

    action: Int[Array, " N"]
    loss: Float[Array, "N E"]
    mixed: Float[Array, "N E"]  # 1 where interpolation beats the fast informed bound, else 0


@sized_jit
def connected(model: Pomdp, beliefs: Array, cost: Array) -> BeliefGraph:
    return over_members(connect, model, beliefs, cost)


@sized_jit
def stationary_round(
    model: Pomdp, graph: BeliefGraph, bounds: Bounds, roots: Array, weight: Real, sweeps: Index
) -> Round:
    """Tighten `bounds`, which hold for a constant λ = `weight`.

    The inner loops, which make no new choices, take from 1 to 4 times `sweeps` iterations.
    """

    def member(model: Pomdp, graph: BeliefGraph, bounds: Bounds, roots: Array) -> Round:
        def improve(_: Index, carry: tuple[Bounds, Array]) -> tuple[Bounds, Array]:
            best = carry[0]
            controller, lower = choose(model, graph, best.alphas, weight)

            def sweep(_: Index, carry: tuple[Array, Bounds]) -> tuple[Array, Bounds]:
                alphas, best = evaluate(model, controller, carry[0], weight, 1 - weight), carry[1]
                better = jnp.sum(graph.beliefs * (alphas - best.alphas), axis=-1) >= 0
                return alphas, best._replace(
                    alphas=jnp.where(better[:, None], alphas, best.alphas),
                    actions=jnp.where(better, controller.actions, best.actions),
                )

            return lax.fori_loop(0, sweeps, sweep, (best.alphas, best))[1], lower

        start = bounds, jnp.zeros(graph.after.shape[:-1])
        bounds, lower = lax.fori_loop(0, IMPROVEMENTS, improve, start)
        informed = lax.fori_loop(
            0, 4 * sweeps, lambda _, q: fast_informed(model, q, weight), bounds.informed
        )
        ceiling = informed_after(graph, informed)

        def tighten(_: Index, upper: Array) -> Array:
            later = jnp.minimum(graph.interpolation.of(upper), ceiling)
            return jnp.minimum(upper, action_values(model, graph, later, weight).max(axis=-1))

        upper = lax.fori_loop(0, 2 * sweeps, tighten, bounds.upper)
        bounds = bounds._replace(upper=upper, informed=informed)
        found = _losses(model, graph, bounds, lower, weight)
        taken = _taken(graph, found)

        def propagate(_: Index, visits: Array) -> Array:
            return roots + (1 - weight) * _flow(taken, visits)

        visits = lax.fori_loop(0, jnp.minimum(2 * sweeps, 100), propagate, roots)
        return Round(bounds, _gap(graph, bounds), upper, _gap_share(graph, found, visits))

    return over_members(member, model, graph, bounds, roots)


@sized_jit
def finite_round(
    model: Pomdp, graph: BeliefGraph, roots: Array, weights: Array, restarts: Array
) -> Round:
    """Solve a finite horizon whose steps have λ_t = `weights`, the last of which is 1.

    The gap at the roots at step t counts in proportion to `restarts[t]`.
    """

    def member(model: Pomdp, graph: BeliefGraph, roots: Array) -> Round:
        def back(later: Bounds, weight: Real) -> tuple[Bounds, tuple[_Loss, Array, Array]]:
            bounds, lower = backup_bounds(model, graph, later, weight)
            found = _losses(model, graph, later, lower, weight)
            return bounds, (found, bounds.upper, _gap(graph, bounds))

        def forth(carry: tuple[Array, Array], step: Any) -> tuple[tuple[Array, Array], None]:
            (arrivals, gap_share), (found, weight, restart) = carry, step
            visits = (1 - weight) * (arrivals + restart * roots)
            arrivals = _flow(_taken(graph, found), visits)
            return (arrivals, gap_share + _gap_share(graph, found, visits)), None

        bounds, steps = lax.scan(back, trivial_bounds(model, graph.beliefs), weights, reverse=True)
        found, upper, gaps = steps
        nothing: tuple[Array, Array] = jnp.zeros_like(roots), jnp.zeros(graph.after.shape[:-1])
        (_, gap_share), _ = lax.scan(forth, nothing, (found, weights, restarts))
        gap = jnp.max(gaps * (restarts[:, None] > 0), axis=0)
        return Round(bounds, gap, upper.mean(axis=0), gap_share)

    return over_members(member, model, graph, roots)


def trivial_bounds(model: Pomdp, beliefs: Array) -> Bounds:
    """Bounds under any discount: the worst case of repeating one action, and the best reward."""
    rows, top = beliefs.shape[:-1], model.reward.max(axis=(-2, -1))[..., None]
    actions = np.arange(rows[-1], dtype=np.int32) % model.reward.shape[-2]
    lower = model.worst[..., actions, :], np.tile(actions, (*rows[:-1], 1))
    return Bounds(*lower, top + np.zeros(rows), top[..., None] + np.zeros(model.reward.shape))


def _gap(graph: BeliefGraph, bounds: Bounds) -> Float[Array, " N"]:
    return bounds.upper - lower_at(graph.beliefs, bounds.alphas)


def _losses(model: Pomdp, graph: BeliefGraph, later: Bounds, lower: Array, weight: Real) -> _Loss:
    mixed, ceiling = graph.interpolation.of(later.upper), informed_after(graph, later.informed)
    action = jnp.argmax(action_values(model, graph, jnp.minimum(mixed, ceiling), weight), axis=-1)
    row = jnp.arange(len(action)), action
    interpolated = mixed[row] <= ceiling[row] + 1e-14
    taken = Interpolation(*(x[row] for x in graph.interpolation))
    nodes = taken.of(lower_at(graph.beliefs, later.alphas))
    loss = jnp.where(interpolated, nodes, ceiling[row]) - lower[row]
    return _Loss(action, jnp.maximum(loss, 0), interpolated.astype(jnp.float64))


def _taken(graph: BeliefGraph, found: _Loss) -> Interpolation:
    nodes, shares = (x[jnp.arange(len(found.action)), found.action] for x in graph.interpolation)
    return Interpolation(nodes, shares * found.mixed[..., None])


def _flow(taken: Interpolation, visits: Float[Array, " N"]) -> Float[Array, " N"]:
    """Pass each belief's `visits` on to the beliefs that interpolate its outcomes."""
    return jnp.zeros_like(visits).at[taken.nodes].add(visits[:, None, None] * taken.shares)


def _gap_share(
    graph: BeliefGraph, found: _Loss, visits: Float[Array, " N"]
) -> Float[Array, "N A E"]:
    chosen = jnp.arange(graph.after.shape[1])[None] == found.action[:, None]
    return chosen[..., None] * (visits[:, None] * found.loss)[:, None]
