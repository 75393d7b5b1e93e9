"""The small domains on which Veness and others (2011) tried MC-AIXI-CTW. Their tiger is `tiger`.

Each is a POMDP whose rewards are seen. Its one key may be a list, which gives a member for each.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._base import _checks
from gril_jax._base._errors import InputError
from gril_jax.envs._builders._pomdps import pomdps
from gril_jax.envs._class import FiniteClass, kind

Law: TypeAlias = Mapping[Any, float]  # of the next state
_MOST_MEMBERS = 4096


class _Rules(NamedTuple):
    """One member. What the agent observes is a function of the state that it arrives in."""

    states: Sequence[Hashable]
    start: Law
    step: Callable[[Any, int], Iterable[tuple[float, Any, float]]]  # chance, next state and reward
    observed: Callable[[Any], str]


def _class_of(
    members: Sequence[_Rules],
    actions: Sequence[str],
    observations: Sequence[str],
    prior: ArrayLike | None,
    names: Sequence[str] | None,
) -> FiniteClass:
    shape = len(members), len(members[0].states), len(actions), len(members[0].states)
    transitions = np.zeros(shape)
    rewards = np.zeros(shape)
    start = np.zeros(shape[:2])
    seen = np.zeros((shape[0], len(actions), shape[1], len(observations)))
    for m, (states, first, step, observed) in enumerate(members):
        for s, state in enumerate(states):
            start[m, s] = first.get(state, 0)
            seen[m, :, s, observations.index(observed(state))] = 1
            for a in range(len(actions)):
                for chance, after, reward in step(state, a):
                    transitions[m, s, a, states.index(after)] += chance
                    rewards[m, s, a, states.index(after)] = reward
    made = pomdps(transitions, seen, rewards[..., None], start, prior=prior, names=names)
    return dataclasses.replace(made, labels={"action": actions, "observation": observations})


def _each(name: str, given: Any, check: Callable[..., Any], low: float, high: float) -> list[Any]:
    """The value of a key for each member."""
    values = np.atleast_1d(_checks.each(name, given, lambda key, x: check(key, x, low, high)))
    if not 0 < len(values) <= _MOST_MEMBERS:
        raise InputError(
            f"{name} lists {len(values):,} members; it may have 1 to {_MOST_MEMBERS:,}"
        )
    return list(values.tolist())


def _uniform(states: Sequence[Hashable]) -> Law:
    return dict.fromkeys(states, 1 / len(states))


def _drawn(law: Law, reward: float) -> list[tuple[float, Any, float]]:
    return [(chance, state, reward) for state, chance in law.items()]


@kind
def line_maze(
    *,
    goal: int | Sequence[int] = 2,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Four cells in a row, which all look alike. The actions go left and right.

    Reaching the cell `goal`, from 0 to 3, pays 1. The walker then starts afresh in any other.
    """

    def rules(goal: int) -> _Rules:
        cells = [cell for cell in range(4) if cell != goal]

        def step(cell: int, action: int) -> list[tuple[float, int, float]]:
            after = min(max(cell + 2 * action - 1, 0), 3)
            return _drawn(_uniform(cells), 1) if after == goal else [(1, after, 0)]

        return _Rules(cells, _uniform(cells), step, lambda _: "nothing")

    members = [rules(x) for x in _each("goal", goal, _checks.integer, 0, 3)]
    return _class_of(members, ["left", "right"], ["nothing"], prior, names)


_COMPASS = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}
_MAZE = [(row, column) for row, column in np.ndindex(3, 5) if row == 0 or column % 2 == 0]


@kind
def cheese_maze(
    *,
    cheese: int | Sequence[int] = 1,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A row of five cells, from which three corridors of two cells lead south.

    The mouse sees only the walls around it. A step costs 1, and walking into a wall costs 10. The
    end of the corridor `cheese`, from 0 to 2, pays 10, and the mouse then starts afresh anywhere.
    """

    def beside(cell: tuple[int, int], way: str) -> tuple[int, int]:
        return cell[0] + _COMPASS[way][0], cell[1] + _COMPASS[way][1]

    def walls(cell: tuple[int, int]) -> str:
        return "walls " + "".join(x[0].upper() for x in _COMPASS if beside(cell, x) not in _MAZE)

    def rules(corridor: int) -> _Rules:
        cells = [cell for cell in _MAZE if cell != (2, 2 * corridor)]

        def step(cell: tuple[int, int], action: int) -> list[tuple[float, Any, float]]:
            after = beside(cell, list(_COMPASS)[action])
            if after not in _MAZE:
                return [(1, cell, -10)]
            return [(1, after, -1)] if after in cells else _drawn(_uniform(cells), 10)

        return _Rules(cells, _uniform(cells), step, walls)

    members = [rules(x) for x in _each("cheese", cheese, _checks.integer, 0, 2)]
    return _class_of(members, list(_COMPASS), sorted(set(map(walls, _MAZE))), prior, names)


_HANDS = ["rock", "paper", "scissors"]


@kind
def rock_paper_scissors(
    *,
    bias: float | Sequence[float] = 1.0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A win pays 1 and a loss −1, and the opponent's hand is seen.

    It plays at random. But after it has won with rock, it repeats that with probability `bias`.
    """
    states = [*_HANDS, "rock, and won"]

    def rules(bias: float) -> _Rules:
        def step(last: str, ours: int) -> Iterator[tuple[float, str, float]]:
            repeats = bias * (last == states[-1])
            for theirs, hand in enumerate(_HANDS):
                reward = [0, 1, -1][(ours - theirs) % 3]
                after = states[-1] if (hand, reward) == ("rock", -1) else hand
                yield (1 - repeats) / 3 + repeats * (hand == "rock"), after, reward

        return _Rules(states, {"paper": 1}, step, lambda state: state.partition(",")[0])

    members = [rules(x) for x in _each("bias", bias, _checks.number, 0, 1)]
    return _class_of(members, _HANDS, _HANDS, prior, names)


_CARDS = ["jack", "queen", "king"]


class _Deal(NamedTuple):
    ours: int
    theirs: int
    plan: str  # the opponent "bets" at once, or else "calls" or "folds" if we bet


@kind
def kuhn_poker(
    *,
    bluff: float | Sequence[float] = 0.7 / 3,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Each step is a hand of three-card poker, against an opponent who moves first.

    The agent sees its card and whether the opponent bet, and then passes or bets. The opponent bets
    with a jack with probability `bluff`, up to 1/3, and with a king thrice as often. With a queen
    it passes, and calls with probability `bluff` + 1/3. All those are its Nash equilibria.
    """

    def observed(deal: _Deal) -> str:
        return f"{_CARDS[deal.ours]}, {'bet' if deal.plan == 'bets' else 'pass'}"

    def rules(bluff: float) -> _Rules:
        plans = [
            {"bets": bluff, "folds": 1 - bluff},
            {"calls": bluff + 1 / 3, "folds": 2 / 3 - bluff},
            {"bets": 3 * bluff, "calls": 1 - 3 * bluff},
        ]
        law = {
            _Deal(ours, theirs, plan): chance / 6
            for ours, theirs in itertools.permutations(range(3), 2)
            for plan, chance in plans[theirs].items()
        }

        def step(deal: _Deal, bets: int) -> list[tuple[float, _Deal, float]]:
            won = 1 if deal.ours > deal.theirs else -1
            if bets:
                return _drawn(law, 1 if deal.plan == "folds" else 2 * won)
            return _drawn(law, -1 if deal.plan == "bets" else won)

        return _Rules(list(law), law, step, observed)

    members = [rules(x) for x in _each("bluff", bluff, _checks.number, 0, 1 / 3)]
    observations = [f"{card}, {move}" for card in _CARDS for move in ("pass", "bet")]
    return _class_of(members, ["pass", "bet"], observations, prior, names)
