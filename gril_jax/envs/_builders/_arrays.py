"""Check the arrays of a class of MDPs, in each of the layouts that users bring."""

from typing import Any, TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.envs._forms._mdps import stand_ins

Mask: TypeAlias = Bool[np.ndarray, "S A"] | None


def mask(allowed: Any) -> Mask:
    if allowed is None:
        return None
    found = _checks.integers("allowed", allowed, "S A", low=0, high=1) > 0
    for state in np.flatnonzero(~found.any(axis=1))[:1]:
        raise InputError(f"allowed leaves state {state} with no action; each needs one")
    return found


def dense(
    transitions: Any, rewards: Any, allowed: Mask
) -> tuple[Float[np.ndarray, "M S A S"], Float[np.ndarray, "M S A S"]]:
    given = _checks.real("transitions", transitions, "M S A S", "S A S")
    if given.ndim == 3 and len(given) > 1 and given.shape[1] == given.shape[2]:
        raise InputError(
            f"transitions has shape {list(given.shape)}, which may be a matrix for each action. "
            "For one MDP by (state, action, next state), write transitions[None]; for one by "
            "(action, state, next state), write transitions.swapaxes(0, 1)[None]"
        )
    members, states, actions, _ = given.reshape(-1, *given.shape[-3:]).shape
    shape = (members, states, actions, states)
    if given.shape[-1] != states:
        layout = "M S A S" if given.ndim == 4 else "S A S"
        raise _checks.wrong_shape("transitions", given, layout, shape[-given.ndim :])
    layouts = ("S A", "M S A" if given.ndim == 4 else "S A S", "M S A S")
    table = _probabilities("transitions", given, allowed)
    return table, np.broadcast_to(_checked("rewards", rewards, layouts, shape, allowed), shape)


def branches(
    probs: Any, next_state: Any, rewards: Any, allowed: Mask
) -> tuple[Float[np.ndarray, "M S A B"], Int[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    table = _probabilities("probs", _checks.real("probs", probs, "M S A B", "S A B"), allowed)
    layouts = ("S A B", "M S A B")
    after = _checked("next_state", next_state, layouts, table.shape, allowed)
    return table, after, _checked("rewards", rewards, ("S A", *layouts), table.shape, allowed)


def _probabilities(name: str, given: NDArray[Any], allowed: Mask) -> NDArray[np.float64]:
    if allowed is not None and allowed.shape != given.shape[-3:-1]:
        raise _checks.wrong_shape("allowed", allowed, "S A", given.shape[-3:-1])
    rows = _copied(given, given.ndim - 3, allowed)
    return _checks.distributions(name, rows, "M S A B", "S A B").reshape(-1, *given.shape[-3:])


def _checked(
    name: str, value: Any, layouts: tuple[str, ...], shape: tuple[int, ...], allowed: Mask
) -> NDArray[Any]:
    """With four axes, of which those that it lacks have size 1."""
    given = _checks.real(name, value, *layouts)
    layout = layouts[given.ndim - len(layouts[0].split())]
    first = 0 if layout.startswith("M") else 1
    _checks.broadcast(name, given, layout, shape[first : first + given.ndim])
    rows = _copied(given, 1 - first, allowed)
    if name == "rewards":
        found: NDArray[Any] = _checks.rewards(name, rows, layout)
    else:
        found = _checks.integers(name, rows, layout, low=0, high=shape[1] - 1)
    return found.reshape((1,) * first + found.shape + (1,) * (4 - first - found.ndim))


def _copied(given: NDArray[Any], state_axis: int, allowed: Mask) -> NDArray[Any]:
    """With each action that is not allowed as a copy of one that is."""
    if allowed is None:
        return given
    states, actions = given.shape[state_axis : state_axis + 2]
    rows = np.arange(len(allowed))[:, None] % states, stand_ins(allowed) % actions
    return given[*[slice(None)] * state_axis, *rows]


def holds_sparse(value: Any, depth: int = 2) -> bool:
    if depth and isinstance(value, list | tuple):
        return any(holds_sparse(item, depth - 1) for item in value)
    return bool(scipy.sparse.issparse(value))


def from_sparse(transitions: Any, rewards: Any) -> tuple[NDArray[Any], NDArray[Any], Any]:
    """`probs`, `next_state` and `rewards`, with a branch for each entry of any member's row."""
    members = transitions if isinstance(transitions, list | tuple) else [transitions]
    members = [members] if any(map(scipy.sparse.issparse, members)) else members
    if scipy.sparse.issparse(transitions) or len({len(member) for member in members}) > 1:
        raise InputError(
            "transitions must list, for each member, one sparse matrix for each action"
        )
    states, actions, rows = np.shape(members[0][0])[0], len(members[0]), []
    for m, member in enumerate(members):
        for a, matrix in enumerate(member):
            if np.shape(matrix) != (states, states):
                raise _checks.wrong_shape(f"transitions[{m}][{a}]", matrix, "S S", (states, states))
        joined = scipy.sparse.vstack([scipy.sparse.csr_array(x) for x in member], "csr")
        rows.append(joined[np.arange(actions * states).reshape(actions, states).T.ravel()])
    pattern = sum((row != 0 for row in rows[1:]), rows[0] != 0).tocoo()
    branch = np.arange(pattern.nnz) - np.searchsorted(pattern.row, pattern.row)
    width = int(branch.max(initial=0)) + 1
    factors = {"members": len(members), "states": states, "actions": actions}
    _limits.check_factors("the class", factors | {"entries in the fullest row": width})
    probs = np.zeros((len(members), states * actions, width))
    next_state = np.zeros(probs.shape[1:], np.int32)
    next_state[pattern.row, branch] = pattern.col
    for own, row in zip(probs, rows, strict=True):
        own[pattern.row, branch] = row[pattern.row, pattern.col] if pattern.nnz else 0
    paid = _checks.real("rewards", rewards, "S A", "M S A")
    paid = paid[..., None] if paid.ndim == 3 else paid
    return probs.reshape(-1, states, actions, width), next_state.reshape(states, actions, -1), paid
