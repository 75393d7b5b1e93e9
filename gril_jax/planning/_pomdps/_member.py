"""One POMDP, and the blocks of states that hold its beliefs.

Each belief that a history can lead to has its support within one *block*, which the last percept
tells. Beliefs and α-vectors are dense within their block, and do not exist outside it. A *cell* is
a state of a block. A *link* is an action and an outcome that are possible in a block, and all its
branches end in one block, its target. The first blocks hold the starts, and are no link's target.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from gril_jax._base import _limits
from gril_jax._base._arrays import Array
from gril_jax._base._sparse import offsets, ranges, reachable
from gril_jax.envs._forms._pomdp_forms import Joint, Pomdps
from gril_jax.planning._plan import RewardUnits
from gril_jax.planning._pomdps._chains import Decisions, row_max

_MOST_MERGES = 64  # rounds of `_visible_classes`


class Pomdp(NamedTuple):
    """One member, with its rewards in the planner's units."""

    joint: Joint
    reward: Float[np.ndarray, "S A"]
    starts: Float[np.ndarray, "K S"]  # several if the agent sees which one it is in
    states: Int[np.ndarray, " S"]  # the number that the class gives to each

    def reachable(self) -> "Pomdp":
        """Without the states that no history leads to."""
        kept = reachable(self.joint.state, self.joint.after, self.starts.sum(axis=0) > 0)
        joint = self.joint.take(kept[self.joint.state])
        number = np.cumsum(kept) - 1
        joint = joint._replace(state=number[joint.state], after=number[joint.after])
        return Pomdp(joint, self.reward[kept], self.starts[:, kept], self.states[kept])


def pomdps_of(form: Pomdps, units: RewardUnits, members: Iterable[int]) -> list[Pomdp]:
    rewards = form.mean_of(units(form.outcome_rewards))
    starts = np.asarray(form.initial)
    states = np.arange(form.states)
    return [
        Pomdp(form.joint_of(m), rewards[m], starts[m][None], states).reachable() for m in members
    ]


class Links(NamedTuple):
    """The part of a member's `moves` that starts in one block."""

    moves: csr_array  # by cell and action, and by column
    arrivals: csr_array  # by column and cell, for whichever action the column has
    first_column: int  # in the member's numbering
    columns: dict[int, Int[np.ndarray, "L W"]]  # of the links to each target


class Member:
    """One POMDP's transitions between blocks."""

    def __init__(self, pomdp: Pomdp, *, whole: bool = False) -> None:
        """If `whole`, each block has all states, so that an α-vector serves every belief."""
        self.pomdp = pomdp
        self.reward = pomdp.reward
        self.starts = pomdp.starts
        states, actions = self.reward.shape
        joint = pomdp.joint.take(np.argsort(pomdp.joint.state, kind="stable"))
        outcomes = int(joint.outcome.max()) + 1
        roots = len(self.starts)
        self.floor = float(self.reward.min(axis=0).max())  # repeating one action earns so much

        # The underlying MDP. The rows of `_joint` are the possible (state, action, outcome).
        choice = joint.state.astype(int) * actions + joint.action
        moves = csr_array((joint.probability, (choice, joint.after)), (self.reward.size, states))
        self.revealed = Decisions(self.reward, moves)
        kinds, row = np.unique(choice * outcomes + joint.outcome, return_inverse=True)
        self._joint = csr_array((joint.probability, (row, joint.after)), (len(kinds), states))
        self._first_kind = np.searchsorted(kinds // outcomes, np.arange(self.reward.size))
        self.informed_cost = actions * (self._joint.nnz + 8 * len(kinds))

        percept = joint.action.astype(int) * outcomes + joint.outcome
        if whole:
            self.blocks = [np.arange(states)] * (roots + 1)
            target = np.zeros_like(percept)
        else:
            classes = _visible_classes(joint.state, percept, joint.after, self.starts)
            blocks, target = _blocks(classes, joint.observation, joint.after)
            # A state that nothing leads to is a block by itself, so that every state has a corner.
            strays = np.setdiff1d(np.flatnonzero(~self.starts.any(axis=0)), joint.after)
            self.blocks = [*map(np.flatnonzero, self.starts), *blocks, *strays[:, None]]
        self.width = np.array([len(block) for block in self.blocks])
        self.first_cell = offsets(self.width)
        self.state = np.concatenate(self.blocks)

        # A copy of each state's branches for each of its cells.
        count = np.bincount(joint.state, minlength=states)
        first = offsets(count)[self.state]
        count = count[self.state]
        check_room(100 * float(count.sum()))
        copy = ranges(first, count)
        cell = np.repeat(np.arange(len(count)), count)
        block = np.repeat(np.arange(len(self.width)), self.width)
        links, one, link = np.unique(block[cell] * actions * outcomes + percept[copy], True, True)
        self.target = roots + target[copy[one]]
        self.link_action = links // outcomes % actions
        self.link_outcome = links % outcomes
        choices = np.arange(len(self.width) * actions + 1)
        self.first_link = np.searchsorted(links // outcomes, choices)

        # The columns of `moves` are, for each link in turn, the states of its target.
        self.first_column = offsets(self.width[self.target])
        check_room(40 * float(self.first_column[-1]))
        self.link_of = np.repeat(np.arange(len(links)), self.width[self.target])
        arrival = self.target[link] * states + joint.after[copy]
        place = np.searchsorted(block * states + self.state, arrival)
        column = self.first_column[link] + place - self.first_cell[self.target[link]]
        probs = joint.probability[copy]
        columns = len(self.link_of)
        row = cell * actions + joint.action[copy]
        self.moves = csr_array((probs, (row, column)), (len(block) * actions, columns))
        self.any_move = csr_array((probs, (cell, column)), (len(block), columns))
        self._links: dict[int, Links] = {}

    def within(self, block: int) -> Links:
        if block not in self._links:
            actions = self.reward.shape[1]
            start, stop = self.first_cell[block : block + 2]
            links = np.arange(*self.first_link[[block * actions, (block + 1) * actions]])
            first, end = self.first_column[[links[0], links[-1] + 1]]
            columns = {
                target: np.add.outer(
                    self.first_column[links[self.target[links] == target]] - first,
                    np.arange(self.width[target]),
                )
                for target in np.unique(self.target[links]).tolist()
            }
            moves = self.moves[start * actions : stop * actions, first:end]
            self._links[block] = Links(
                moves, self.any_move[start:stop, first:end].T, first, columns
            )
        return self._links[block]

    def fast_informed(
        self, informed: Float[np.ndarray, "S A"], weight: float
    ) -> Float[np.ndarray, "S A"]:
        """One backup of the fast informed bound, in which each state is revealed one step late."""
        later = np.add.reduceat(row_max(self._joint @ informed), self._first_kind)
        return weight * self.reward + (1 - weight) * later.reshape(self.reward.shape)

    def revealed_q(self, weight: float) -> Float[np.ndarray, "S A"]:
        """QMDP: the optimal Q of the underlying MDP, or a little more, where λ is `weight`."""
        top = np.full(len(self.reward), self.reward.max())
        return self.revealed.q(self.revealed.tightened(top, weight, 0, insist=True), weight)

    def revealed_q_before(self, weights: Float[Array, " T"]) -> Float[np.ndarray, "S A"]:
        """The same before steps with these λ_t, after which each step pays the most."""
        q = np.full(self.reward.shape, self.reward.max())
        for weight in weights[::-1]:
            q = self.revealed.q(row_max(q), weight)
        return q


def check_room(size: float) -> None:
    _limits.check_memory("planning", size, "use fewer states, members or observations")


def _visible_classes(
    state: np.ndarray, percept: np.ndarray, after: np.ndarray, starts: np.ndarray
) -> Int[np.ndarray, " S"]:
    """The finest partition of the states such that the history always tells the state's class.

    A start is within one class, and so are the states to which one percept leads from one class.
    """
    states = starts.shape[1]
    classes = np.where(
        starts.any(axis=0), np.argmax(starts > 0, axis=1)[starts.argmax(axis=0)], np.arange(states)
    )
    for _ in range(_MOST_MERGES):
        _, one, group = np.unique(classes[state] * (percept.max() + 1) + percept, True, True)
        pairs = classes[after], classes[after[one[group]]]
        if np.array_equal(*pairs):
            return classes
        graph = coo_array((np.ones(len(after)), pairs), (states, states))
        classes = connected_components(graph, directed=False)[1].astype(int)[classes]
    return np.zeros(states, int)


def _blocks(
    classes: np.ndarray, observation: np.ndarray, after: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The blocks, and the one that each branch ends in.

    A block is the states of one class that can give one observation. If they are over half of the
    class it is the whole class, so that observations which tell little share their α-vectors.
    """

    def grouped(key: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        group = np.unique(key, return_inverse=True)[1]
        owner, states = np.divmod(np.unique(group * len(classes) + after), len(classes))
        return np.split(states, np.flatnonzero(np.diff(owner)) + 1), group

    wholes, whole = grouped(classes[after])
    parts, part = grouped(classes[after] * (int(observation.max()) + 1) + observation)
    around = whole[np.unique(part, return_index=True)[1]]
    parts = [
        x if 2 * len(x) <= len(wholes[c]) else wholes[c] for x, c in zip(parts, around, strict=True)
    ]
    distinct = {x.tobytes(): x for x in parts}
    number = {key: i for i, key in enumerate(distinct)}
    return list(distinct.values()), np.array([number[x.tobytes()] for x in parts])[part]
