"""Write one member of a class as a .pomdp or .mdp file."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gril_jax._base import _checks
from gril_jax._base._errors import InputError, shown
from gril_jax.envs._class import EnvironmentClass, RandomFamily
from gril_jax.envs._forms._pomdp_forms import DensePomdps
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.envs._forms._tabular import Mdps


def write_pomdp(
    environments: EnvironmentClass,
    path: str | os.PathLike[str],
    *,
    member: int = 0,
    discount: float = 0.95,
) -> None:
    """Write one member of a class of POMDPs or MDPs in Cassandra's format.

    Reading the file gives the same tensors. The format has no place for `rewards_seen`.
    """
    form = None if isinstance(environments, RandomFamily) else getattr(environments, "model", None)
    episodic = isinstance(form, Mdps) and form.episode_length
    if not isinstance(form, DensePomdps | SparsePomdps | Mdps) or episodic:
        raise InputError(
            f"environments is {shown(environments)}; it must be a finite class of POMDPs, or of "
            "MDPs without episodes"
        )
    member = _checks.integer("member", member, 0, form.members - 1)
    if isinstance(form, DensePomdps):
        rewards = form.reward[member % len(form.reward)].swapaxes(0, 1)
        tables = form.initial[member], form.transitions[member], form.observations[member], rewards
        body = _lines(*tables)
    else:
        body = _lines(*_of_mdp(form, member)) if isinstance(form, Mdps) else _entries(form, member)
    lines = [f"discount: {_checks.number('discount', discount, 0, 1)!r}", "values: reward"]
    lines += [f"states: {form.states}", f"actions: {form.actions}", *body]
    if isinstance(form, Mdps) and len(form.first_states) > 1:
        warnings.warn(
            "the start is random, so it is written as probabilities; gril_jax reads that, but "
            "Cassandra's own parser takes only one state as the start of an MDP",
            stacklevel=2,
        )
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _of_mdp(form: Mdps, member: int) -> tuple[Any, ...]:
    state, action, _ = where = np.nonzero(form.probs[member, 0])
    cell = action, state, form.next_state[0, 0][where]
    transitions, rewards = np.zeros((2, form.actions, form.states, form.states))
    transitions[cell] = form.probs[member, 0][where]
    rewards[cell] = form.reward[0, 0][where]
    if np.count_nonzero(transitions) < len(state):
        raise InputError("the format cannot hold a reward that is random given the next state")
    return form.initial[0], transitions, None, rewards


def _lines(start: Any, transitions: Any, observations: Any, rewards: Any) -> Iterator[str]:
    """The tensors have the file's order of axes."""
    if observations is not None:
        yield f"observations: {observations.shape[-1]}"
    if observations is None and np.count_nonzero(start) == 1:  # an .mdp file starts in one state
        yield f"start: {np.argmax(start)}"
    else:
        yield f"start: {_row(start)}"
    for action in range(len(transitions)):
        yield from (f"\nT: {action}", *map(_row, transitions[action]))
        if observations is not None:
            yield from (f"\nO: {action}", *map(_row, observations[action]))
    yield ""
    for index in np.argwhere(rewards):
        places = ("*" if n == 1 else str(i) for i, n in zip(index, rewards.shape, strict=True))
        yield f"R: {' : '.join(places)} {_row([rewards[tuple(index)]])}"


def _entries(form: SparsePomdps, member: int) -> Iterator[str]:
    """A statement for each nonzero entry. Observations that can never be made are uniform."""
    yield from (f"observations: {form.signals}", f"start: {_row(form.initial[member])}")
    own = form.branches.take(form.branches_of(member))
    branches = list(zip(*(x.tolist() for x in own[1:]), strict=True))
    yield from dict.fromkeys(f"T: {a} : {s} : {to} {p!r}" for a, s, to, _, p, _, _ in branches)
    for a, to in sorted({*np.ndindex(form.actions, form.states)} - {x[:3:2] for x in branches}):
        yield f"O: {a} : {to} uniform"
    yield from dict.fromkeys(f"O: {a} : {to} : {o} {p!r}" for a, _, to, o, _, p, _ in branches)
    by_state = len({(*x[:2], x[-1]) for x in branches}) == form.actions * form.states
    yield from dict.fromkeys(
        f"R: {a} : {s} : {'* : *' if by_state else f'{to} : {o}'} {reward!r}"
        for a, s, to, o, _, _, reward in branches
        if reward
    )


def _row(values: Any) -> str:
    return " ".join(repr(float(value)) for value in values)
