"""The plan for large POMDPs, as a kernel reads it: the nodes of each block, as columns.

A belief is weighed against the blocks that hold all of its support. The block that the planner
expected is always among them, so the policy earns the lower bound.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._records import static
from gril_jax._base._sparse import offsets
from gril_jax._fast._lanes import computed_once, only_if
from gril_jax._fast._ties import least_marked, near_the_top
from gril_jax.envs._forms._pomdp_forms import HiddenState
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.planning._plan import Plan
from gril_jax.planning._pomdps._graph import Bounds, Graph
from gril_jax.planning._pomdps._interpolation import largest_share
from gril_jax.planning._pomdps._member import check_room


class Blocks(NamedTuple):
    """One member's blocks, but for the start. Padding repeats a cell, a block or a node."""

    state: Int[Array, "*members C"]  # of each cell
    first: Int[Array, "*members B"]  # each block's first cell
    width: Int[Array, "*members B"]
    around: Int[Array, "*members S H"]  # the blocks that hold each state
    beliefs: Float[Array, "*members C K"]  # of the K nodes of each cell's block
    reward: Float[Array, "*members A S"]


class PackedBounds(NamedTuple):
    """Both bounds at one step."""

    alphas: Float[Array, "*rows C K"]
    actions: Int[Array, "*rows B K"]
    gains: Float[Array, "*rows B K"]  # how far each node's upper bound is below its corners'
    corners: Float[Array, "*rows S"]  # the upper bound where the state is sure
    informed: Float[Array, "*rows S A"]
    start_alpha: Float[Array, "*rows S"]
    start_action: Int[Array, "*rows"]
    start_gain: Float[Array, "*rows"]


class Packing:
    """Lays the members' graphs and bounds out in tables of one shape."""

    def __init__(self, graphs: Sequence[Graph], states: int) -> None:
        """The class has so many `states`, of which the members may reach fewer."""
        self.graphs = graphs
        self._states = states
        members = [graph.member for graph in graphs]
        self.widest = int(max(x.width[1:].max() for x in members))
        columns = max(len(nodes) for graph in graphs for nodes in graph.nodes)
        blocks = max(len(x.width) - 1 for x in members)
        cells = self.widest + max(x.width[1:].sum() for x in members)
        holders = max(np.bincount(x.state[x.width[0] :]).max() for x in members)
        self.step_bytes = 8 * len(graphs) * int((cells + 2 * blocks) * columns)
        check_room(6.0 * self.step_bytes)
        self._nodes = []
        self._entries = []
        layouts = []
        for graph, member in zip(graphs, members, strict=True):
            width = member.width[1:]
            state = member.pomdp.states[member.state[member.width[0] :]]
            first = offsets(width)[:-1]
            block = np.repeat(np.arange(len(width)), width)
            nodes = np.array([np.resize(own, columns) for own in graph.nodes[1:]])
            entries = graph.first[nodes[block]] + (np.arange(len(state)) - first[block])[:, None]
            self._nodes.append(np.resize(nodes, (blocks, columns)))
            self._entries.append(np.resize(entries, (cells, columns)))
            count = np.bincount(state, minlength=states)
            places = offsets(count)[:-1, None] + np.arange(holders) % count.clip(1)[:, None]
            around = block[np.argsort(state, kind="stable")].take(places, mode="clip")
            indices = np.resize(state, cells), np.resize(first, blocks), np.resize(width, blocks)
            tables = graph.beliefs[self._entries[-1]], self._by_state(member.reward, graph).T
            layouts.append(
                Blocks._make([*(x.astype(np.int32) for x in (*indices, around)), *tables])
            )
        self.layout: Blocks = _stacked(layouts)

    def by_block(self, flags: Sequence[np.ndarray]) -> Bool[np.ndarray, "M B K"]:
        """A flag for each node of each member, laid out by block."""
        return np.stack([x[nodes] for x, nodes in zip(flags, self._nodes, strict=True)])

    def values(self, steps: Sequence[Sequence[Bounds]]) -> PackedBounds:
        """The members' bounds at each of some steps, laid out in tables of one shape."""
        own = self.graphs, self._nodes, self._entries
        return _stacked([_stacked(list(map(self._packed, bounds, *own))) for bounds in steps])

    def _packed(
        self, bounds: Bounds, graph: Graph, nodes: np.ndarray, entries: np.ndarray
    ) -> PackedBounds:
        alphas, actions, upper, informed = bounds._replace(actions=bounds.actions.astype(np.int32))
        corners = np.where(graph.corner >= 0, upper[graph.corner], informed.max(axis=1))
        gains = graph.at_nodes(corners) - upper
        start = graph.spread_alphas(alphas, np.arange(1))[0]
        return PackedBounds(
            alphas=alphas[entries],
            actions=actions[nodes],
            gains=gains[nodes],
            corners=self._by_state(corners, graph),
            informed=self._by_state(informed, graph),
            start_alpha=self._by_state(start, graph),
            start_action=actions[0],
            start_gain=gains[0],
        )

    def _by_state(self, table: np.ndarray, graph: Graph) -> np.ndarray:
        """A member's `table`, with a row for each of the class's states."""
        whole = np.full((self._states, *table.shape[1:]), table.min())
        whole[graph.member.pomdp.states] = table
        return whole


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *x: np.stack(x), *trees)


class BlockPlan(Plan):
    """The policy takes the first action of the best α-vector, and so earns the lower bound."""

    form: SparsePomdps
    layout: Blocks
    values: PackedBounds  # for the window's W steps, and then for the next unless it repeats
    ties: Bool[Array, "M B K"]  # whether several actions are best at each node
    widest: int = static()  # of the blocks

    def action(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Index:
        values, actions = self._alphas(member, pick(filter, member), self._slot(t))
        good = near_the_top(values, partial(self._least_tied, t=t))
        return least_marked(good, actions, self.form.actions - 1)

    def tied(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Bool[Array, " A"]:
        """The first actions of the best α-vectors. Each earns at least the lower bound.

        A node keeps only one of its tied actions. So where it had several, the best are found by
        one step of lookahead, which costs too much to take everywhere.
        """
        belief = pick(filter, member)
        values, actions = self._alphas(member, belief, self._slot(t))
        good = near_the_top(values, partial(self._least_tied, t=t))
        each = np.arange(self.form.actions)[:, None]
        tied: Array = jnp.any(good[None] & (each == actions[None]), axis=1)
        ties = jnp.append(pick(self.ties, member, self._parts(member, belief)[0]), True)
        return only_if(jnp.any(good & ties), BlockPlan._best, self, tied, member, belief, t)

    def _best(self, _: Array, member: Index, belief: Array, t: Index) -> Bool[Array, " A"]:
        q = self._q(member, HiddenState(0, belief, 0.0), t)
        return q >= self._least_tied(q, t)

    def q(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, "M A"]:
        """One step of lookahead on the lower bound."""
        return self._for_members(lambda m, b: self._q(m, HiddenState(0, b, 0.0), t), filter, t)

    def value(self, filter: Float[Array, "M S"], t: Index) -> Float[Array, " M"]:
        return self._for_members(lambda m, b: self._lower(m, b, self._slot(t)), filter, t)

    def gap(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        """The action's gap from the lower bound L. Discounted, the gaps sum to L − V^π."""
        lower = self._lower(member, world.belief, self._slot(t))
        return self.scale.units.size * (lower - self._lookahead(member, world.belief, t, action))

    def error_bound(self, member: Index, world: HiddenState, t: Index) -> Real:
        return self._width(member, world.belief, self._slot(t))

    def value_slack(self, member: Index, filter: Float[Array, "M S"], t: Index) -> Real:
        return self._width(member, pick(filter, member), self._slot(t))

    def _q(self, member: Index, world: HiddenState, t: Index) -> Float[Array, " A"]:
        actions = jnp.arange(self.form.actions)
        return lax.map(lambda action: self._lookahead(member, world.belief, t, action), actions)

    def _for_members(self, value: Callable[[Array, Array], Any], filter: Array, t: Index) -> Array:
        """`value` for each member, one at a time, to save memory in a search of many filters."""
        values = lax.map(lambda x: value(*x), (jnp.arange(len(filter)), jnp.asarray(filter)))
        return self._in_reward_units(values, t)

    def _lookahead(self, member: Index, belief: Array, t: Index, action: Index) -> Real:
        """Q by the next step's lower bound, which is found only after the possible outcomes."""
        joint = self.form.joint
        slot = (self._slot(t) + 1) % len(self.values.alphas)
        outcomes = jnp.arange(self.form.outcomes)
        possible = jax.vmap(lambda e: joint.terms(belief, member, action, e)[1].any())(outcomes)
        order = jnp.argsort(~possible)

        def add(i: Index, later: Real) -> Real:
            after = joint.times(belief, member, action, order[i])
            return later + self._lower(member, after, slot)

        later = lax.fori_loop(0, possible.sum(), add, jnp.zeros(()))
        now = pick(self.layout.reward, member, action) @ belief
        return self._weight(t) * now + (1 - self._weight(t)) * later

    def _lower(self, member: Index, belief: Array, slot: Index) -> Real:
        return jnp.max(self._alphas(member, belief, slot)[0])

    def _alphas(self, member: Index, belief: Array, slot: Index) -> tuple[Array, Array]:
        """The value at `belief` of each α-vector that serves it, or −∞, and its action.

        A refuted member's belief may be in no block. Outside one, any plan earns the least reward.
        """
        blocks, cells, parts = self._parts(member, belief)
        own = PackedBounds(*(pick(x, slot, member) for x in self.values))
        tables = pick(self.values.alphas, slot, member, cells)
        values = jnp.sum(parts[..., None] * tables, axis=1)
        holds = jnp.sum(parts > 0, axis=1) == jnp.sum(belief > 0)
        in_start = jnp.all((pick(self.form.initial, member) > 0) | (belief == 0))
        outside = (belief.sum() - parts.sum(axis=1)) * pick(self.layout.reward, member).min()
        added = jnp.where(holds, 0, jnp.where(holds.any() | in_start, -jnp.inf, outside))
        at_start = jnp.where(in_start, own.start_alpha @ belief, -jnp.inf)
        actions = jnp.append(pick(self.values.actions, slot, member, blocks), own.start_action)
        return computed_once(jnp.append(values + added[:, None], at_start)), actions

    def _width(self, member: Index, belief: Array, slot: Index) -> Real:
        """The distance between the bounds, in reward units. The upper one is the sawtooth's."""
        blocks, cells, parts = self._parts(member, belief)
        own = PackedBounds(*(pick(x, slot, member) for x in self.values))
        start = self.form.initial
        inside = np.arange(self.widest)[None] < pick(self.layout.width, member, blocks)[:, None]
        nodes = pick(self.layout.beliefs, member, cells) * inside[..., None]
        gains = largest_share(parts[..., None], nodes, 1) * pick(
            self.values.gains, slot, member, blocks
        )
        gain = jnp.maximum(
            gains.max(), largest_share(jnp.asarray(belief), pick(start, member)) * own.start_gain
        )
        upper = jnp.minimum(own.corners @ belief - gain, jnp.max(belief @ own.informed))
        return self.scale.units.size * jnp.maximum(upper - self._lower(member, belief, slot), 0)

    def _parts(self, member: Index, belief: Array) -> tuple[Array, Array, Array]:
        """The blocks that hold the likeliest state, their cells, and the belief in those."""
        blocks = pick(self.layout.around, member, jnp.argmax(belief))
        first, width = (pick(x, member, blocks)[:, None] for x in self.layout[1:3])
        cells = first + np.arange(self.widest, dtype=np.int32)[None]
        parts = pick(belief, pick(self.layout.state, member, cells))
        return blocks, cells, computed_once(jnp.where(cells < first + width, parts, 0))
