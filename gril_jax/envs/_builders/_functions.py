"""Classes of machines from plain Python functions."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, inside, shown
from gril_jax.envs._builders._machines import machines
from gril_jax.envs._contracts._class import FiniteClass

Outcomes: TypeAlias = Iterable[Sequence[Any]]
StepFunction: TypeAlias = Callable[[Any, Any, Any], Outcomes]

MOST_STATES = 2**16  # of one member
MOST_MEMBERS = 2**17
_FIELDS = ("probability", "percept", "reward", "next state")


def from_function(
    step: StepFunction,
    parameters: Iterable[Any],
    *,
    start: Hashable,
    actions: int | Sequence[Any],
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """One machine for each parameter, with the states that it can reach from `start`.

    Args:
        step: `step(parameter, state, action)` lists (probability, percept, reward, next state).
            States and percepts are any hashable values. The agent sees the percept and the reward,
            which together must fix the next state. After a percept that a member does not list,
            it is refuted and stays where it is; list one with probability 0 to move it.
        parameters: one value for each member.
        start: every member's first state.
        actions: how many there are, or a list of the values to pass as `action`.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    values, choices = _parameters(parameters), _actions(actions)
    if not callable(step):
        raise InputError(f"step is {shown(step)}; it must be a function")
    symbols: dict[tuple[Hashable, float], int] = {}
    tables, states = [], 0
    for member, parameter in enumerate(values):
        with inside(f"member {member} ({shown(parameter)})"):
            tables.append(_explore(step, parameter, start, choices, symbols))
        states = max(states, int(tables[-1][-1, 0]) + 1)
        _limits.check_entries("the class", len(values), states, len(choices), len(symbols))

    shape = (len(values), states, len(choices), len(symbols))
    _limits.check_memory("the class", 80 * float(np.prod(shape)), "use a smaller one")
    probs = np.zeros(shape)
    next_state = np.broadcast_to(np.arange(states)[:, None, None], shape).copy()
    for member, table in enumerate(tables):
        state, action, symbol, after = table[:, :4].T.astype(np.int64)
        np.add.at(probs[member], (state, action, symbol), table[:, 4])
        next_state[member, state, action, symbol] = after
        probs[member, state[-1] + 1 :] = probs[member, 0]  # padding, which is never reached
    made = machines(probs, next_state, [r for _, r in symbols], prior=prior, names=names)
    labels = {"action": list(map(str, choices)), "observation": [str(e) for e, _ in symbols]}
    return dataclasses.replace(made, labels=labels)


def from_history(
    respond: StepFunction,
    parameters: Iterable[Any],
    *,
    length: int,
    actions: int | Sequence[Hashable],
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Members whose percept depends on the last `length` steps.

    `respond(parameter, history, action)` lists (probability, percept, reward). `history` is a tuple
    of (action, percept) pairs, oldest first, and is shorter than `length` at the start. It is asked
    about every history that some member allows. The rest is as in `from_function`.
    """
    values, length = _parameters(parameters), _checks.integer("length", length, 1, MOST_STATES)

    @cache
    def responses(history: tuple[Any, ...], action: Hashable) -> list[list[Sequence[Any]]]:
        return [_listed(respond(value, history, action), _FIELDS[:3]) for value in values]

    @cache
    def allowed(history: tuple[Any, ...], action: Hashable) -> list[Sequence[Any]]:
        """With probability 0, so that a refuted member's history moves on too."""
        rows = (row for listed in responses(history, action) for row in listed if row[0] != 0)
        return list(dict.fromkeys((0, percept, reward) for _, percept, reward in rows))

    def step(member: int, history: tuple[Any, ...], action: Hashable) -> Outcomes:
        own = [row for row in responses(history, action)[member] if row[0] != 0]
        rows = (*own, *allowed(history, action))
        return [(*row, (*history, (action, row[1]))[-length:]) for row in rows]

    members = range(len(values))
    return from_function(step, members, start=(), actions=actions, prior=prior, names=names)


def _explore(
    step: StepFunction, parameter: Any, start: Hashable, actions: list[Any], symbols: dict[Any, int]
) -> Any:
    """Rows of (state, action, symbol, next state, probability). New symbols enter `symbols`."""
    _require_hashable("start", start)
    states, index, rows = [start], {start: 0}, []
    for s, state in enumerate(states):  # grows as states are found
        for a, action in enumerate(actions):
            with inside(f"state {shown(state)}, action {shown(action)}"):
                outcomes = _outcomes(step(parameter, state, action))
            for prob, percept, reward, after in outcomes:
                if index.setdefault(after, len(states)) == len(states):
                    states.append(after)
                symbol = symbols.setdefault((percept, reward), len(symbols))
                rows.append((s, a, symbol, index[after], prob))
        if len(states) > MOST_STATES:
            raise InputError(
                f"it reaches more than {MOST_STATES:,} states, the limit; "
                f"the last one found is {shown(states[-1])}"
            )
    return np.array(rows)


def _outcomes(given: Any) -> list[tuple[float, Hashable, float, Hashable]]:
    outcomes, leads_to = [], {}  # type: ignore[var-annotated]
    for prob, percept, reward, after in _listed(given, _FIELDS):
        prob = _checks.number("a probability", prob, 0)
        reward = _checks.number("a reward", _unflag(reward), -_limits.REWARD, _limits.REWARD)
        if leads_to.setdefault((percept, reward), after) != after:
            raise InputError(
                f"the percept {shown(percept)} with reward {reward:g} leads to both "
                f"{shown(leads_to[percept, reward])} and {shown(after)}; it must fix the next state"
            )
        outcomes.append((prob, percept, reward, after))
    total = sum(outcome[0] for outcome in outcomes)
    if abs(total - 1) > _checks.SUM_TOLERANCE:
        raise InputError(f"the probabilities sum to {total:.10g}; they must sum to 1")
    return outcomes


def _unflag(reward: Any) -> Any:
    """`action == best` is a natural way to write a reward."""
    return float(reward) if isinstance(reward, bool | np.bool_) else reward


def _listed(given: Any, fields: Sequence[str]) -> list[Sequence[Any]]:
    rows = list(given) if isinstance(given, Iterable) else [given]
    for row in rows:
        if not isinstance(row, tuple | list) or len(row) != len(fields):
            raise InputError(f"the function gave {shown(row)}; it must list ({', '.join(fields)})")
        for name, value in zip(fields, row, strict=True):
            _require_hashable(f"a {name}", value)
    return rows


def _require_hashable(name: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise InputError(f"{name} is {shown(value)}; it must be hashable, as a tuple is") from None


def _parameters(parameters: Any) -> list[Any]:
    limited = (
        zip(range(MOST_MEMBERS + 1), parameters, strict=False) if np.iterable(parameters) else ()
    )
    values = [value for _, value in limited]
    if not 0 < len(values) <= MOST_MEMBERS:
        raise InputError(f"parameters is {shown(parameters)}; it must list 1 to {MOST_MEMBERS:,}")
    return values


def _actions(actions: Any) -> list[Any]:
    if np.iterable(actions) and (listed := list(actions)):
        return listed
    return list(range(_checks.integer("actions", actions, 1, 2**16)))
