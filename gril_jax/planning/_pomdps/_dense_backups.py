"""`Graph.backup` for small POMDPs, as one compiled sweep over all members.

A discount that is not geometric needs a backup for each step of the run, and on the host those
would take ten times as long. The beliefs and their interpolation are the search's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._compiling._jit import sized_jit
from gril_jax._fast._vectors import argmax
from gril_jax.planning._plan import first_best, tie_slack
from gril_jax.planning._pomdps._member import Pomdp
from gril_jax.planning._pomdps._planner import has_tie

_CHUNK = 2**16  # pairs of a belief and an α-vector compared at once, sized to fit the CPU's cache


class DenseModel(NamedTuple):
    """Members over the S states that each can reach. One with fewer has zeros for the rest."""

    joint: Float[Array, "*members A E S S"]  # P(percept, next state | state, action)
    reward: Float[Array, "*members A S"]

    @staticmethod
    def shape_for(pomdps: Sequence[Pomdp]) -> tuple[int, int, int, int, int]:
        """Of `joint`."""
        states = max(len(pomdp.states) for pomdp in pomdps)
        outcomes = max(int(pomdp.joint.outcome.max()) for pomdp in pomdps) + 1
        return len(pomdps), pomdps[0].reward.shape[1], outcomes, states, states

    @classmethod
    def of(cls, pomdps: Sequence[Pomdp]) -> "DenseModel":
        members, actions, _, states, _ = shape = cls.shape_for(pomdps)
        model = cls(np.zeros(shape), np.zeros((members, actions, states)))
        for m, (joint, reward, *_) in enumerate(pomdps):
            model.joint[m, joint.action, joint.outcome, joint.state, joint.after] = (
                joint.probability
            )
            model.reward[m, :, : len(reward)] = reward.T
        return model


def reached_states(pomdps: Sequence[Pomdp], states: int) -> Int[np.ndarray, "M S"] | None:
    """Which of the class's `states` those of a `DenseModel` are. None if they are the same."""
    if all(len(pomdp.states) == states for pomdp in pomdps):
        return None
    width = max(len(pomdp.states) for pomdp in pomdps)
    each = (np.append(x.states, np.setdiff1d(np.arange(width), x.states)) for x in pomdps)
    return np.array([own[:width] for own in each], np.int32)


def over_reached(
    belief: Float[Array, " S"], reached: Int[Array, "M W"] | None, member: Index
) -> Float[Array, " W"]:
    return belief if reached is None else pick(belief, pick(reached, member))


class DenseGraph(NamedTuple):
    """N beliefs, and where each action and percept takes them."""

    beliefs: Float[Array, "*members N S"]
    after: Float[Array, "*members N A E S"]  # unnormalised: it sums to P(percept)
    nodes: Int[Array, "*members N A E K"]  # `after` is Σ `shares` × the beliefs at these indices
    shares: Float[Array, "*members N A E K"]


class DenseBounds(NamedTuple):
    alphas: Float[Array, "*members K S"]
    actions: Int[Array, "*members K"]  # the first action of each α-vector's plan
    upper: Float[Array, "*members N"]
    informed: Float[Array, "*members A S"]  # the fast informed bound on Q


def backup(
    model: DenseModel, graph: DenseGraph, later: DenseBounds, weight: Real
) -> tuple[DenseBounds, Flag]:
    """One member's bounds at step t from those at t + 1, and whether actions tie at any belief."""

    def action_values(onward: Float[Array, "N A E"]) -> Float[Array, "N A"]:
        return weight * graph.beliefs @ model.reward.T + (1 - weight) * jnp.sum(onward, axis=-1)

    follow = _where_possible(lambda x: argmax(x @ later.alphas.T), graph.after, len(later.alphas))
    q = action_values(jnp.sum(graph.after * later.alphas[follow], axis=-1))
    actions = first_best(q, tie_slack(q.max(axis=-1, keepdims=True), weight))
    nodes = jnp.arange(len(actions))
    onward = jnp.tensordot(later.alphas[follow[nodes, actions]], model.joint, ((1, 2), (1, 3)))

    mixed = jnp.sum(graph.shares * pick(later.upper, graph.nodes), axis=-1)
    ceiling = jnp.max(graph.after @ later.informed.T, axis=-1)
    revealed = jnp.sum(jnp.max(model.joint @ later.informed.T, axis=-1), axis=1)
    earlier = DenseBounds(
        alphas=weight * model.reward[actions] + (1 - weight) * onward[nodes, actions],
        actions=actions,
        upper=jnp.max(action_values(jnp.minimum(mixed, ceiling)), axis=-1),
        informed=weight * model.reward + (1 - weight) * revealed,
    )
    return earlier, jnp.any(has_tie(q, weight))


@sized_jit
def sweep(
    model: DenseModel,
    graph: DenseGraph,
    bounds: DenseBounds,
    steps: Index,
    weights: Float[Array, " W"],
) -> tuple[DenseBounds, tuple[DenseBounds, Array, Bool[Array, " W"]]]:
    """Back all members' `bounds` up through `steps` steps with these λ_t.

    Also returns, for each step, its bounds, the next step's α-vectors, and whether actions tie.
    """

    def back(done: Index, carry: tuple[DenseBounds, Any]) -> tuple[DenseBounds, Any]:
        later = carry[0]
        slot = steps - 1 - done
        now, ties = _each_member(partial(backup, weight=weights[slot]), model, graph, later)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return now, jax.tree.map(write, carry[1], (now, later.alphas, ties.any()))

    empty = jax.tree.map(lambda x: jnp.zeros((len(weights), *x.shape), x.dtype), bounds)
    return lax.fori_loop(0, steps, back, (bounds, (empty, empty.alphas, weights < 0)))


def _each_member(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`, which is skipped for a single member so that a `lax.cond` still saves work."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))


def _where_possible(function: Callable[[Array], Any], after: Array, nodes: int) -> Any:
    """Apply `function` to the rows of `after` in chunks, skipping those of probability 0."""
    rows = after.reshape(-1, after.shape[-1])
    size = max(_CHUNK // nodes, 32)
    if len(rows) <= 2 * size:
        results = function(rows)
    else:
        possible = jnp.any(rows > 0, axis=-1)
        place = jnp.where(possible, jnp.cumsum(possible) - 1, len(rows) - jnp.cumsum(~possible))
        packed = jnp.zeros((len(rows) + -len(rows) % size, rows.shape[1])).at[place].set(rows)

        def on(chunk: Array) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, chunk))
            return lax.cond(jnp.any(chunk > 0), function, lambda _: zeros, chunk)

        chunks = lax.map(on, packed.reshape(-1, size, rows.shape[1]))
        results = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[place], chunks)
    return jax.tree.map(lambda x: x.reshape(*after.shape[:-1], *x.shape[1:]), results)
