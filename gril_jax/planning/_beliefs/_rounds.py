"""One round of the search: solve on the present beliefs, and find where the gap comes from.

Follow the action of the best upper bound from the roots, and pass from each outcome to the beliefs
of its mixture. The gap at the roots is then a sum over the outcomes met: each adds its weight times
what mixing loses there. Outcomes that add most become new beliefs.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._numerics._compiling import sized_jit
from gril_jax._numerics._records import Array, Index, Real
from gril_jax.planning._beliefs._backups import (
    Bounds,
    Graph,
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
from gril_jax.planning._beliefs._interpolation import Mixture

IMPROVEMENTS = 4  # of the controller, in a round on a stationary discount


class Round(NamedTuple):
    bounds: Bounds
    gap: Float[Array, "*members N"]
    guide: Float[Array, "*members N"]  # upper values, which steer the next round's mixtures
    blame: Float[Array, "*members N A E"]


class _Loss(NamedTuple):
    """Under each belief's most hopeful action."""

    action: Int[Array, " N"]
    loss: Float[Array, "N E"]
    mixed: Float[Array, "N E"]  # 1 where the mixture gives the bound, 0 where the informed one


@sized_jit
def connected(model: Pomdp, beliefs: Array, cost: Array) -> Graph:
    return over_members(connect, model, beliefs, cost)


@sized_jit
def stationary_round(
    model: Pomdp, graph: Graph, bounds: Bounds, roots: Array, weight: Real, sweeps: Index
) -> Round:
    """Tighten `bounds`, which hold for the constant `weight`. `sweeps` limits each cheap loop."""

    def member(model: Pomdp, graph: Graph, bounds: Bounds, roots: Array) -> Round:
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
            later = jnp.minimum(graph.mixture.of(upper), ceiling)
            return jnp.minimum(upper, action_values(model, graph, later, weight).max(axis=-1))

        upper = lax.fori_loop(0, 2 * sweeps, tighten, bounds.upper)
        bounds = bounds._replace(upper=upper, informed=informed)
        found = _losses(model, graph, bounds, lower, weight)
        taken = _taken(graph, found)
        visits = lax.fori_loop(
            0,
            jnp.minimum(2 * sweeps, 100),
            lambda _, x: roots + (1 - weight) * _flow(taken, x),
            roots,
        )
        return Round(bounds, _gap(graph, bounds), upper, _blame(graph, found, visits))

    return over_members(member, model, graph, bounds, roots)


@sized_jit
def finite_round(
    model: Pomdp, graph: Graph, roots: Array, weights: Array, restarts: Array
) -> Round:
    """Solve the steps that have these `weights`, the last of them 1.

    The roots matter at each step in proportion to `restarts`.
    """

    def member(model: Pomdp, graph: Graph, roots: Array) -> Round:
        def back(later: Bounds, weight: Real) -> tuple[Bounds, tuple[_Loss, Array, Array]]:
            bounds, lower = backup_bounds(model, graph, later, weight)
            found = _losses(model, graph, later, lower, weight)
            return bounds, (found, bounds.upper, _gap(graph, bounds))

        def forth(
            carry: tuple[Array, Array], step: tuple[_Loss, Array, Array]
        ) -> tuple[tuple[Array, Array], None]:
            found, weight, restart = step
            visits = (1 - weight) * (carry[0] + restart * roots)
            return (
                _flow(_taken(graph, found), visits),
                carry[1] + _blame(graph, found, visits),
            ), None

        bounds, steps = lax.scan(back, widest(model, graph.beliefs), weights, reverse=True)
        found, upper, gaps = steps
        nothing: tuple[Array, Array] = jnp.zeros_like(roots), jnp.zeros(graph.after.shape[:-1])
        (_, blame), _ = lax.scan(forth, nothing, (found, weights, restarts))
        return Round(
            bounds, jnp.max(gaps * (restarts[:, None] > 0), axis=0), upper.mean(axis=0), blame
        )

    return over_members(member, model, graph, roots)


def widest(model: Pomdp, beliefs: Array) -> Bounds:
    """Bounds that always hold: what repeating one action is sure of, and the largest reward."""
    rows, top = beliefs.shape[:-1], model.reward.max(axis=(-2, -1))[..., None]
    actions = np.arange(rows[-1], dtype=np.int32) % model.reward.shape[-2]
    lower = model.sure[..., actions, :], np.tile(actions, (*rows[:-1], 1))
    return Bounds(*lower, top + np.zeros(rows), top[..., None] + np.zeros(model.reward.shape))


def _gap(graph: Graph, bounds: Bounds) -> Float[Array, " N"]:
    return bounds.upper - lower_at(graph.beliefs, bounds.alphas)


def _losses(model: Pomdp, graph: Graph, later: Bounds, lower: Array, weight: Real) -> _Loss:
    mixed, ceiling = graph.mixture.of(later.upper), informed_after(graph, later.informed)
    action = jnp.argmax(action_values(model, graph, jnp.minimum(mixed, ceiling), weight), axis=-1)
    row = jnp.arange(len(action)), action
    by_mixture = mixed[row] <= ceiling[row] + 1e-14
    nodes = Mixture(*(x[row] for x in graph.mixture)).of(lower_at(graph.beliefs, later.alphas))
    loss = jnp.where(by_mixture, nodes, ceiling[row]) - lower[row]
    return _Loss(action, jnp.maximum(loss, 0), by_mixture.astype(jnp.float64))


def _taken(graph: Graph, found: _Loss) -> Mixture:
    nodes, shares = (x[jnp.arange(len(found.action)), found.action] for x in graph.mixture)
    return Mixture(nodes, shares * found.mixed[..., None])


def _flow(taken: Mixture, visits: Float[Array, " N"]) -> Float[Array, " N"]:
    return jnp.zeros_like(visits).at[taken.nodes].add(visits[:, None, None] * taken.shares)


def _blame(graph: Graph, found: _Loss, visits: Float[Array, " N"]) -> Float[Array, "N A E"]:
    chosen = jnp.arange(graph.after.shape[1])[None] == found.action[:, None]
    return chosen[..., None] * (visits[:, None] * found.loss)[:, None]
