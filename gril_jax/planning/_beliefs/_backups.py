"""Point-based backups of both bounds for one member, in the planner's units.

The lower bound is the best of some α-vectors, each the value of a plan that can be carried out.
The upper bound is the less of the fast informed bound and a mixture of bounds at known beliefs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Real
from gril_jax.planning._beliefs._interpolation import Mixture, argmax, mixture
from gril_jax.planning._units import first_best, tie_slack

_CHUNK = 2**16  # pairs of beliefs that are compared at once, which stay in the cache


class Pomdp(NamedTuple):
    joint: Float[Array, "*members A E S S"]  # P(percept, next state | state, action)
    reward: Float[Array, "*members A S"]
    sure: Float[Array, "*members A S"]  # the least reward that repeating the action can meet

    @classmethod
    def of(cls, joint: Float[Array, "M A E S S"], reward: Float[Array, "M A S"]) -> "Pomdp":
        leads, sure, before = joint.any(axis=2), reward, reward + np.inf
        while np.any(sure < before):
            before = sure
            sure = np.minimum(sure, np.where(leads, sure[..., None, :], np.inf).min(axis=-1))
        return cls(joint, reward, sure)


class Graph(NamedTuple):
    """N beliefs, and where each action and percept takes them."""

    beliefs: Float[Array, "*members N S"]
    after: Float[Array, "*members N A E S"]  # sums to the percept's probability
    mixture: Mixture  # of `after`


class Bounds(NamedTuple):
    alphas: Float[Array, "*members K S"]
    actions: Int[Array, "*members K"]  # the first of each α-vector's plan
    upper: Float[Array, "*members N"]
    informed: Float[Array, "*members A S"]  # the fast informed bound on Q


class Controller(NamedTuple):
    """For each node an action, and for each percept the node to go on with."""

    actions: Int[Array, "*members N"]
    follow: Int[Array, "*members N E"]


def over_members(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`. One member goes without it, so that a `cond` can still skip work."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))


def connect(model: Pomdp, beliefs: Float[Array, "N S"], cost: Float[Array, " N"]) -> Graph:
    after = jnp.einsum("ns,aest->naet", beliefs, model.joint)

    def mixed(row: Array) -> Mixture:
        total = jnp.sum(row)
        nodes, shares = mixture(beliefs, cost, jnp.where(total > 0, row / total, beliefs[0]))
        return Mixture(nodes, shares * total)

    return Graph(beliefs, after, _where_possible(jax.vmap(mixed), after, len(beliefs)))


def choose(
    model: Pomdp, graph: Graph, alphas: Float[Array, "K S"], weight: Real
) -> tuple[Controller, Float[Array, "N A E"]]:
    """Each belief's best plan that goes on with one of `alphas`, and each outcome's part in it."""
    follow = _where_possible(lambda rows: argmax(rows @ alphas.T), graph.after, len(alphas))
    later = jnp.sum(graph.after * alphas[follow], axis=-1)
    q = action_values(model, graph, later, weight)
    actions = first_best(q, tie_slack(q.max(axis=-1, keepdims=True), weight))
    return Controller(actions, follow[jnp.arange(len(actions)), actions]), later


def evaluate(
    model: Pomdp, controller: Controller, alphas: Float[Array, "K S"], now: Any, later: Any
) -> Float[Array, "N S"]:
    """`now` times the first reward, plus `later` times `alphas` where the controller goes on."""
    xp = alphas.__array_namespace__()  # the comparator also calls this with NumPy's arrays
    onward = xp.tensordot(alphas[controller.follow], model.joint, ((1, 2), (1, 3)))
    own = onward[xp.arange(len(onward)), controller.actions]
    return now * model.reward[controller.actions] + later * own


def action_values(
    model: Pomdp, graph: Graph, later: Float[Array, "N A E"], weight: Real
) -> Float[Array, "N A"]:
    return weight * graph.beliefs @ model.reward.T + (1 - weight) * jnp.sum(later, axis=-1)


def fast_informed(model: Pomdp, informed: Float[Array, "A S"], weight: Real) -> Array:
    """The backup of an agent that is told each state one step late."""
    best = jnp.max(model.joint @ informed.T, axis=-1)
    return weight * model.reward + (1 - weight) * jnp.sum(best, axis=1)


def informed_after(graph: Graph, informed: Float[Array, "A S"]) -> Float[Array, "N A E"]:
    return jnp.max(graph.after @ informed.T, axis=-1)


def backup_bounds(model: Pomdp, graph: Graph, bounds: Bounds, weight: Real) -> tuple[Bounds, Array]:
    """Both bounds at step t from those at t + 1, and the lower bound after each outcome."""
    controller, lower = choose(model, graph, bounds.alphas, weight)
    upper = jnp.minimum(graph.mixture.of(bounds.upper), informed_after(graph, bounds.informed))
    earlier = Bounds(
        alphas=evaluate(model, controller, bounds.alphas, weight, 1 - weight),
        actions=controller.actions,
        upper=jnp.max(action_values(model, graph, upper, weight), axis=-1),
        informed=fast_informed(model, bounds.informed, weight),
    )
    return earlier, lower


def lower_at(beliefs: Float[Array, "*rows S"], alphas: Float[Array, "K S"]) -> Array:
    return jnp.max(beliefs @ alphas.T, axis=-1)


def _where_possible(function: Callable[[Array], Any], after: Array, nodes: int) -> Any:
    """`function` of chunks of rows of `after`. A chunk of impossible outcomes gets zeros."""
    rows, size = after.reshape(-1, after.shape[-1]), max(_CHUNK // nodes, 32)
    if len(rows) <= 2 * size:
        found = function(rows)
    else:
        possible = jnp.any(rows > 0, axis=-1)
        place = jnp.where(possible, jnp.cumsum(possible) - 1, len(rows) - jnp.cumsum(~possible))
        packed = jnp.zeros((len(rows) + -len(rows) % size, rows.shape[1])).at[place].set(rows)

        def on(chunk: Array) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, chunk))
            return lax.cond(jnp.any(chunk > 0), function, lambda _: zeros, chunk)

        chunks = lax.map(on, packed.reshape(-1, size, rows.shape[1]))
        found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[place], chunks)
    return jax.tree.map(lambda x: x.reshape(*after.shape[:-1], *x.shape[1:]), found)
