"""Classes from plain Python functions."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from numpy.typing import ArrayLike

from gril_jax._support import _checks
from gril_jax.envs._builders._exploring import (
    FIELDS,
    MOST_STATES,
    ExploredMembers,
    StepFunction,
    StepOutcomes,
    checked_parameters,
    checked_rows,
)
from gril_jax.envs._contracts._class import FiniteClass


def from_function(
    step: StepFunction,
    parameters: Iterable[Any],
    *,
    start: Hashable,
    actions: int | Sequence[Any],
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """One member for each parameter, with the states that it can reach from `start`.

    If the percept and the reward tell the next state, whatever the member, state and action,
    they are MDPs. Otherwise they are machines.

    Args:
        step: `step(parameter, state, action)` lists (probability, percept, reward, next state).
            States and percepts are any hashable values. The agent sees the percept and the reward,
            which together must fix the next state. After a percept that a member does not list,
            a machine is refuted and stays where it is; list one with probability 0 to move it.
        parameters: one value for each member.
        start: every member's first state.
        actions: how many there are, or a list of the values to pass as `action`.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    found = ExploredMembers(step, parameters, start, actions)
    as_machines = partial(found.machines, prior, names)
    if made := found.mdps(prior, names):
        return dataclasses.replace(made, as_machines=as_machines)
    return as_machines()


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
    values = checked_parameters(parameters)
    length = _checks.integer("length", length, 1, MOST_STATES)

    @cache
    def responses(history: tuple[Any, ...], action: Hashable) -> list[list[Sequence[Any]]]:
        return [checked_rows(respond(value, history, action), FIELDS[:3]) for value in values]

    @cache
    def allowed(history: tuple[Any, ...], action: Hashable) -> list[Sequence[Any]]:
        """Every member's percepts with probability 0, so a refuted member's history still moves."""
        rows = (row for own in responses(history, action) for row in own if row[0] != 0)
        return list(dict.fromkeys((0, percept, reward) for _, percept, reward in rows))

    def step(member: int, history: tuple[Any, ...], action: Hashable) -> StepOutcomes:
        own = [row for row in responses(history, action)[member] if row[0] != 0]
        rows = (*own, *allowed(history, action))
        return [(*row, (*history, (action, row[1]))[-length:]) for row in rows]

    return ExploredMembers(step, range(len(values)), (), actions).machines(prior, names)
