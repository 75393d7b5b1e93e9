"""One sparse POMDP, and the blocks of states that hold its beliefs.

Each belief that a history can lead to has its support within one *block*, which the last percept
tells. Beliefs and α-vectors are dense within their block, and do not exist outside it. A *cell* is
a state of a block. A *link* is an action and an outcome that are possible in a block, and all its
branches end in one block, its target. Block 0 is the support of the start, and is no link's target.
"""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from gril_jax._core import _limits
from gril_jax._core._sparse import offsets, ranges, reachable
from gril_jax.envs._sparse_pomdps import SparsePomdps
from gril_jax.planning._plan import RewardUnits

_MOST_MERGES = 64  # rounds of `_visible_classes`


def members_of(form: SparsePomdps, units: RewardUnits, members: Iterable[int]) -> list["Member"]:
    rewards = form.mean_of(units(form.outcome_rewards))
    return [Member(form, m, rewards[m]) for m in members]


class Member:
    """One POMDP's transitions between blocks. States that it cannot reach are in no block."""

    def __init__(self, form: SparsePomdps, member: int, reward: Float[np.ndarray, "S A"]) -> None:
        self.reward, self.start = reward, np.asarray(form.initial[member])
        states, actions = reward.shape
        own = form.branches_of(member)
        own = own[np.argsort(form.branches.state[own], kind="stable")]
        branches, outcome = form.branches.take(own), np.asarray(form.outcome)[own]
        self.floor = float(reward.min(axis=0).max())  # repeating one action earns at least this

        # The rows of `_joint` are the possible (state, action, outcome).
        choice = branches.state.astype(int) * actions + branches.action
        kinds, row = np.unique(choice * form.outcomes + outcome, return_inverse=True)
        self._joint = csr_array((branches.probability, (row, branches.after)), (len(kinds), states))
        self._first_kind = np.searchsorted(kinds // form.outcomes, np.arange(reward.size))
        self.informed_cost = actions * (self._joint.nnz + 8 * len(kinds))

        reached = reachable(branches.state, branches.after, self.start > 0)[branches.state]
        branches, outcome = branches.take(reached), outcome[reached]
        percept = branches.action.astype(int) * form.outcomes + outcome
        classes = _visible_classes(branches.state, percept, branches.after, self.start)
        blocks, target = _blocks(classes, branches.observation, branches.after)
        self.blocks = [np.flatnonzero(self.start), *blocks]
        self.width = np.array([len(block) for block in self.blocks])
        self.first_cell, self.state = offsets(self.width), np.concatenate(self.blocks)

        # A copy of each state's branches for each of its cells.
        count = np.bincount(branches.state, minlength=states)
        first, count = offsets(count)[self.state], count[self.state]
        check_room(100 * float(count.sum()))
        copy, cell = ranges(first, count), np.repeat(np.arange(len(count)), count)
        block = np.repeat(np.arange(len(self.width)), self.width)
        percepts = actions * form.outcomes
        links, one, link = np.unique(block[cell] * percepts + percept[copy], True, True)
        self.target = 1 + target[copy[one]]
        self.link_action = links // form.outcomes % actions
        self.first_link = np.searchsorted(
            links // form.outcomes, np.arange(len(self.width) * actions + 1)
        )

        # The columns of `moves` are, for each link in turn, the states of its target.
        self.first_column = offsets(self.width[self.target])
        check_room(40 * float(self.first_column[-1]))
        self.link_of = np.repeat(np.arange(len(links)), self.width[self.target])
        arrival = self.target[link] * states + branches.after[copy]
        place = np.searchsorted(block * states + self.state, arrival)
        column = self.first_column[link] + place - self.first_cell[self.target[link]]
        probs, columns = branches.probability[copy], len(self.link_of)
        row = cell * actions + branches.action[copy]
        self.moves = csr_array((probs, (row, column)), (len(block) * actions, columns))
        self.any_move = csr_array((probs, (cell, column)), (len(block), columns))

    def fast_informed(
        self, informed: Float[np.ndarray, "S A"], weight: float
    ) -> Float[np.ndarray, "S A"]:
        """One backup of the fast informed bound, in which each state is revealed one step late."""
        later = np.add.reduceat(row_max(self._joint @ informed), self._first_kind)
        return weight * self.reward + (1 - weight) * later.reshape(self.reward.shape)


def row_max(table: Float[np.ndarray, "N A"]) -> Float[np.ndarray, " N"]:
    """As `table.max(axis=1)`, which is slow for short rows."""
    return np.ascontiguousarray(table.T).max(axis=0)


def check_room(size: float) -> None:
    _limits.check_memory("planning", size, "use fewer states, members or observations")


def _visible_classes(
    state: np.ndarray, percept: np.ndarray, after: np.ndarray, start: np.ndarray
) -> Int[np.ndarray, " S"]:
    """The finest partition of the states such that the history always tells the state's class.

    The start is within one class, and so are the states to which one percept leads from one class.
    """
    states = len(start)
    classes = np.where(start > 0, np.argmax(start > 0), np.arange(states))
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
