"""Lower and upper bounds on a POMDP's values, and their Bellman backups.

The lower bound is the maximum of some α-vectors, each the value of a feasible plan. The upper bound
is the minimum of the fast informed bound and an interpolation of bounds at known beliefs.

The optimal value is convex at any step and under any discount, so interpolating upper bounds gives
an upper bound. The first S known beliefs are the corners, so every belief has an interpolation.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._core._compiling import sized_jit
from gril_jax._core._records import Array, Index, Real, pick
from gril_jax.planning._plan import first_best, tie_slack

_MOST_STATES_TO_PIVOT = 40  # beyond it, too many pivots are needed to gain much
_ROUNDING = 1e-11  # the largest 1-norm error of an interpolated belief


class Interpolation(NamedTuple):
    """A belief as Σ `shares` × the known beliefs at the indices `nodes`."""

    nodes: Int[Array, "*rows S"]
    shares: Float[Array, "*rows S"]

    def of(self, values: Float[Array, " N"]) -> Float[Array, "*rows"]:
        taken = pick(values, self.nodes)
        return jnp.sum(self.shares * taken, axis=-1)


class _Simplex(NamedTuple):
    pivots: Index  # taken so far
    mix: Interpolation
    inverse: Float[Array, "S S"]  # of the matrix whose columns are the basis's beliefs
    entering: Index  # the next node
    gain: Real  # how fast that node lowers the cost


def argmax(values: Float[Array, "*rows K"]) -> Int[Array, "*rows"]:
    """As `jnp.argmax`, by two plain reductions, which XLA vectorises."""
    size = values.shape[-1]
    top = values == jnp.max(values, axis=-1, keepdims=True)
    places = jnp.where(top, jnp.arange(size, dtype=jnp.float32), size - 1)
    return jnp.min(places, axis=-1).astype(jnp.int32)


def interpolate(
    beliefs: Float[Array, "N S"],
    cost: Float[Array, " N"],
    target: Float[Array, " S"],
    *,
    pivot: bool = True,
) -> Interpolation:
    """A convex combination of `beliefs` that equals `target` and has a low `cost`.

    The sawtooth rule takes as much as it can of the single best belief, and corners for the rest.
    That is the first pivot of the simplex method, and with `pivot` more follow, down to the lower
    convex hull. The hull's error falls with the square of the beliefs' spacing, and the sawtooth's
    only linearly.
    """
    states = len(target)
    present = beliefs.T > 1e-200
    reciprocal, absent = jnp.where(present, 1 / beliefs.T, 0), jnp.where(present, 0.0, 2.0)

    def narrow(s: Index, fits: Array) -> Array:
        return jnp.minimum(fits, target[s] * reciprocal[s] + absent[s])

    fits = lax.fori_loop(0, states, narrow, jnp.ones(len(beliefs)), unroll=min(states, 12))
    same = fits > 1 - _ROUNDING / 10
    node = argmax(jnp.where(same, jnp.inf, fits * (beliefs @ cost[:states] - cost)))
    corners = Interpolation(jnp.arange(states, dtype=jnp.int32), target)
    sawtooth, _ = _enter(corners, node, beliefs[node])
    if not pivot or states > _MOST_STATES_TO_PIVOT:
        return sawtooth

    usable = jnp.where((fits > 0) & ~jnp.any(same), cost, jnp.inf)

    def exchange(simplex: _Simplex) -> _Simplex:
        pivots, mix, inverse, node, _ = simplex
        direction = jnp.sum(inverse * beliefs[None, node], axis=-1)
        mix, leaving = _enter(mix, node, direction)
        row = jnp.sum(inverse * leaving[:, None], axis=0) / jnp.sum(direction * leaving)
        inverse = inverse - jnp.outer(direction - leaving, row)
        gains = beliefs @ (cost[mix.nodes] @ inverse) - usable
        node = argmax(gains)
        return _Simplex(pivots + 1, mix, inverse, node, gains[node])

    def goes_on(simplex: _Simplex) -> Any:
        return (simplex.pivots < 3 * states + 12) & (simplex.gain > 1e-13)

    start = _Simplex(0, corners, jnp.eye(states), node, jnp.float64(1))
    found = lax.while_loop(goes_on, exchange, start).mix
    exact = jnp.sum(jnp.abs(found.shares @ beliefs[found.nodes] - target)) < _ROUNDING
    return jax.tree.map(lambda new, old: jnp.where(exact, new, old), found, sawtooth)


def _enter(
    mix: Interpolation, node: Index, direction: Float[Array, " S"]
) -> tuple[Interpolation, Array]:
    """One simplex pivot: add as much of `node` as keeps all shares ≥ 0.

    Also returns a one-hot vector of the node that left.
    """
    room = jnp.where(direction > 1e-13, mix.shares / direction, jnp.inf)
    leaving, amount = jnp.arange(len(room)) == jnp.argmin(room), jnp.min(room)
    shares = jnp.where(leaving, amount, jnp.maximum(mix.shares - amount * direction, 0))
    return Interpolation(jnp.where(leaving, node, mix.nodes), shares), leaving.astype(jnp.float64)


_CHUNK = 2**16  # pairs of beliefs compared at once, sized to fit the CPU's cache


class Pomdp(NamedTuple):
    joint: Float[Array, "*members A E S S"]  # P(percept, next state | state, action)
    reward: Float[Array, "*members A S"]
    worst: Float[Array, "*members A S"]  # the least reward met by repeating the action for ever

    @classmethod
    def of(cls, joint: Float[Array, "M A E S S"], reward: Float[Array, "M A S"]) -> "Pomdp":
        leads, worst, before = joint.any(axis=2), reward, reward + np.inf
        while np.any(worst < before):
            before = worst
            worst = np.minimum(worst, np.where(leads, worst[..., None, :], np.inf).min(axis=-1))
        return cls(joint, reward, worst)


class BeliefGraph(NamedTuple):
    """N beliefs, and where each action and percept takes them."""

    beliefs: Float[Array, "*members N S"]
    after: Float[Array, "*members N A E S"]  # unnormalised: it sums to P(percept)
    interpolation: Interpolation  # of `after` between the N beliefs


class Bounds(NamedTuple):
    alphas: Float[Array, "*members K S"]
    actions: Int[Array, "*members K"]  # the first action of each α-vector's plan
    upper: Float[Array, "*members N"]
    informed: Float[Array, "*members A S"]  # the fast informed bound on Q


class Controller(NamedTuple):
    """A finite-state controller: each node's action, and its next node after each percept."""

    actions: Int[Array, "*members N"]
    follow: Int[Array, "*members N E"]


def each_member(function: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` over the members of the positional arguments. Keyword arguments are shared.

    It is skipped for a single member, so that a `lax.cond` still saves work.
    """

    @wraps(function)
    def mapped(*batched: Any, **shared: Any) -> Any:
        one = partial(function, **shared)
        if len(jax.tree.leaves(batched)[0]) > 1:
            return jax.vmap(one)(*batched)
        return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], batched)))

    return mapped


@sized_jit
@each_member
def connect(model: Pomdp, beliefs: Float[Array, "N S"], cost: Float[Array, " N"]) -> BeliefGraph:
    """Find each belief's successors, and interpolate them between `beliefs` at a low `cost`."""
    after = jnp.einsum("ns,aest->naet", beliefs, model.joint)

    def mixed(row: Array) -> Interpolation:
        total = jnp.sum(row)
        nodes, shares = interpolate(beliefs, cost, jnp.where(total > 0, row / total, beliefs[0]))
        return Interpolation(nodes, shares * total)

    return BeliefGraph(beliefs, after, _where_possible(jax.vmap(mixed), after, len(beliefs)))


# A controller's node has a plan that is made for its own belief, and may earn nothing far from it.
# So if the greedy controller falls short, near nodes are favoured, with each of these weights.
PULLS = (0.0, 1e-6, 1e-3)


def nearness(beliefs: Float[Array, "N S"]) -> Float[Array, "N S"]:
    """Vectors whose products with any belief are the largest for the row that is nearest to it."""
    return 2 * beliefs - (beliefs**2).sum(axis=1, keepdims=True)


def choose(
    model: Pomdp, graph: BeliefGraph, alphas: Array, weight: Real, pull: Real | None = None
) -> tuple[Controller, Float[Array, "N A E"]]:
    """Each belief's best action and successor α-vectors, and the lower bound after each outcome."""
    ranked = alphas if pull is None else alphas + pull * nearness(graph.beliefs)
    follow = _where_possible(lambda rows: argmax(rows @ ranked.T), graph.after, len(alphas))
    later = jnp.sum(graph.after * alphas[follow], axis=-1)
    q = action_values(model, graph, later, weight)
    actions = first_best(q, tie_slack(q.max(axis=-1, keepdims=True), weight))
    return Controller(actions, follow[jnp.arange(len(actions)), actions]), later


def evaluate(
    model: Pomdp, controller: Controller, alphas: Float[Array, "K S"], now: Any, later: Any
) -> Float[Array, "N S"]:
    """One backup of the controller: `now` × the reward + `later` × its successors' `alphas`."""
    xp = alphas.__array_namespace__()  # the comparator also calls this with NumPy's arrays
    onward = xp.tensordot(alphas[controller.follow], model.joint, ((1, 2), (1, 3)))
    own = onward[xp.arange(len(onward)), controller.actions]
    return now * model.reward[controller.actions] + later * own


def action_values(
    model: Pomdp, graph: BeliefGraph, later: Float[Array, "N A E"], weight: Real
) -> Float[Array, "N A"]:
    return weight * graph.beliefs @ model.reward.T + (1 - weight) * jnp.sum(later, axis=-1)


def fast_informed(model: Pomdp, informed: Float[Array, "A S"], weight: Real) -> Array:
    """One backup of the fast informed bound, in which each state is revealed one step late."""
    best = jnp.max(model.joint @ informed.T, axis=-1)
    return weight * model.reward + (1 - weight) * jnp.sum(best, axis=1)


def informed_after(graph: BeliefGraph, informed: Float[Array, "A S"]) -> Float[Array, "N A E"]:
    return jnp.max(graph.after @ informed.T, axis=-1)


def backup_bounds(
    model: Pomdp, graph: BeliefGraph, bounds: Bounds, weight: Real
) -> tuple[Bounds, Array]:
    """Both bounds at step t from those at t + 1, and the lower bound after each outcome."""
    controller, lower = choose(model, graph, bounds.alphas, weight)
    ceiling = informed_after(graph, bounds.informed)
    upper = jnp.minimum(graph.interpolation.of(bounds.upper), ceiling)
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
    """Apply `function` to the rows of `after` in chunks, skipping those of probability 0."""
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
