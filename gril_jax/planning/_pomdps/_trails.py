"""Beliefs on the way to a distant reward, as in forward search value iteration.

Shani, Brafman and Shimony (2007) let the policy of the underlying MDP act on a simulated hidden
state. The beliefs of an observer who does not see that state make a *trail*. Backups in
reverse order then carry a reward along the whole trail at once.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gril_jax.planning._pomdps._graph import Bounds, Graph
from gril_jax.planning._pomdps._member import Member

_PATIENCE = 8  # steps among states that it has met, after which a trail ends


class Stop(NamedTuple):
    """A belief on a trail."""

    block: int
    belief: Float[np.ndarray, " W"]


def trail(
    member: Member,
    q: Float[np.ndarray, "S A"],
    steps: int,
    rng: np.random.Generator,
) -> Iterator[Stop]:
    """From a start, for up to so many `steps`, by the MDP's `q`. It waits for a rare move."""
    block = int(rng.integers(len(member.starts)))
    actions = member.reward.shape[1]
    belief = member.starts[block, member.blocks[block]]
    place = rng.choice(len(belief), p=belief / belief.sum())
    met = set()
    stale = 0
    moves = member.moves
    for _ in range(steps):
        met.add(state := member.blocks[block][place])
        action = int(q[state].argmax())
        yield Stop(block, belief)

        # The truth draws a column of `moves`, which is a link and a place in its target.
        row = (member.first_cell[block] + place) * actions + action
        own = slice(moves.indptr[row], moves.indptr[row + 1])
        columns = moves.indices[own]
        chances = moves.data[own].cumsum()
        column = columns[np.searchsorted(chances / chances[-1], rng.random(), side="right")]
        link = member.link_of[column]

        links = member.within(block)
        first = member.first_column[link]
        block = int(member.target[link])
        belief = (links.arrivals @ belief)[first - links.first_column :][: member.width[block]]
        if not belief[place := column - first] > 0:  # it has underflowed
            return
        belief = belief / belief.sum()

        after = member.blocks[block][place]
        is_waiting = (
            after == state and member.revealed.moves[state * actions + action, state] < 1 - 1e-12
        )
        stale = 0 if after not in met else stale + (not is_waiting)
        if stale >= _PATIENCE:
            return


def backed_up(
    graph: Graph, bounds: Bounds, stops: Sequence[tuple[int, Stop]], weight: float
) -> Bounds:
    """The lower bound after a backup at each of the `stops` in turn. Each has its node."""
    member = graph.member
    alphas = bounds.alphas.copy()
    actions = bounds.actions.copy()
    tables = functools.cache(lambda block: np.asfortranarray(graph.table(alphas, block)))
    for node, (block, belief) in stops:
        own = member.within(block)
        after = own.arrivals @ belief
        onward = np.empty(len(after))  # for each link, the α-vector that is best after it
        for target, columns in own.columns.items():
            points = after[columns]
            states = np.flatnonzero(points.any(axis=0))
            best = np.argmax(points[:, states] @ tables(target)[:, states].T, axis=1)
            onward[columns] = tables(target)[best]
        later = (own.moves @ onward).reshape(len(belief), -1)
        plans = weight * member.reward[member.blocks[block]] + (1 - weight) * later
        action = np.argmax(belief @ plans)
        entries = slice(*graph.first[node : node + 2])
        if graph.beliefs[entries] @ (plans[:, action] - alphas[entries]) > 0:
            alphas[entries] = plans[:, action]
            actions[node] = action
            tables(block)[np.searchsorted(graph.nodes[block], node)] = plans[:, action]
    return bounds._replace(alphas=alphas, actions=actions)
