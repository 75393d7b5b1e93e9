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
_TERMINAL = (
    "Write a terminal state as one with an allowed action that leads back to it with probability 1 "
    "and reward 0, or that leads to the start if the task then begins again"
)


def mask(allowed: Any) -> Mask:
    if allowed is None:
        return None
    found = _checks.integers("allowed", allowed, "S A", low=0, high=1) > 0
    for state in np.flatnonzero(~found.any(axis=1))[:1]:
        raise InputError(f"allowed leaves state {state} with no action. {_TERMINAL}")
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
    rewards = _rewards_at(rewards, shape, np.arange(states)) if holds_sparse(rewards) else rewards
    paid = _with_four_axes("rewards", rewards, layouts, shape, allowed)
    return table, np.broadcast_to(paid, shape)


def branches(
    probs: Any, next_state: Any, rewards: Any, allowed: Mask
) -> tuple[Float[np.ndarray, "M S A B"], Int[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    table = _probabilities("probs", _checks.real("probs", probs, "M S A B", "S A B"), allowed)
    layouts = ("S A B", "M S A B")
    after = _with_four_axes("next_state", next_state, layouts, table.shape, allowed)
    rewards = _rewards_at(rewards, table.shape, after) if holds_sparse(rewards) else rewards
    paid = _with_four_axes("rewards", rewards, ("S A", *layouts), table.shape, allowed)
    return table, after, paid


def _probabilities(name: str, given: NDArray[Any], allowed: Mask) -> NDArray[np.float64]:
    if allowed is not None and allowed.shape != given.shape[-3:-1]:
        raise _checks.wrong_shape("allowed", allowed, "S A", given.shape[-3:-1])
    rows = _fill_forbidden(given, given.ndim - 3, allowed)
    for *_, state, action in np.argwhere(~rows.any(axis=-1))[:1]:
        raise InputError(
            f"{name} sums to 0 in state {state} under action {action}. If that action does not "
            f"exist there, mark it false in allowed. {_TERMINAL}"
        )
    return _checks.distributions(name, rows, "M S A B", "S A B").reshape(-1, *given.shape[-3:])


def _with_four_axes(
    name: str, value: Any, layouts: tuple[str, ...], shape: tuple[int, ...], allowed: Mask
) -> NDArray[Any]:
    """Checked rewards or next states as [M, S, A, B], with size 1 for each axis not given."""
    given = _checks.real(name, value, *layouts)
    layout = layouts[given.ndim - len(layouts[0].split())]
    first = 0 if layout.startswith("M") else 1
    _checks.broadcast(name, given, layout, shape[first : first + given.ndim])
    rows = _fill_forbidden(given, 1 - first, allowed)
    if name == "rewards":
        found: NDArray[Any] = _checks.rewards(name, rows, layout)
    else:
        found = _checks.integers(name, rows, layout, low=0, high=shape[1] - 1)
    return found.reshape((1,) * first + found.shape + (1,) * (4 - first - found.ndim))


def _fill_forbidden(given: NDArray[Any], state_axis: int, allowed: Mask) -> NDArray[Any]:
    """`given` with each forbidden action's entries copied from its state's first allowed one."""
    if allowed is None:
        return given
    states, actions = given.shape[state_axis : state_axis + 2]
    rows = np.arange(len(allowed))[:, None] % states, stand_ins(allowed) % actions
    return given[*[slice(None)] * state_axis, *rows]


def holds_sparse(value: Any, depth: int = 2) -> bool:
    """Whether `value` is a SciPy sparse matrix, or has one within `depth` levels of lists."""
    if depth and (isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_):
        return any(holds_sparse(item, depth - 1) for item in value) if np.iterable(value) else False
    return bool(scipy.sparse.issparse(value))


def _by_member(name: str, value: Any) -> list[list[Any]]:
    """Sparse `[S, S]` matrices by member and action."""
    members = [] if scipy.sparse.issparse(value) else list(value)
    members = [members] if any(map(scipy.sparse.issparse, members)) else members
    listed = all(np.iterable(x) and not scipy.sparse.issparse(x) for x in members)
    if not listed or len({len(member) for member in members}) != 1:
        raise InputError(f"{name} must list, for each member, one sparse matrix for each action")
    states = next(x.shape[0] for member in members for x in member if scipy.sparse.issparse(x))
    for m, member in enumerate(members):
        for a, matrix in enumerate(member):
            if np.shape(matrix) != (states, states):
                raise _checks.wrong_shape(f"{name}[{m}][{a}]", matrix, "S S", (states, states))
    return [[scipy.sparse.csr_array(x) for x in member] for member in members]


def _rewards_at(rewards: Any, shape: tuple[int, ...], next_state: Any) -> NDArray[Any]:
    """Sparse `rewards` as `[M or 1, S, A, B or 1]`, for `shape` = (M, S, A, B)."""
    members, states, actions, _ = shape
    listed = [rewards] if scipy.sparse.issparse(rewards) else rewards
    by_action = len(listed) == actions and listed is rewards and states == actions
    if not by_action and all(getattr(x, "shape", None) == (states, actions) for x in listed):
        return np.stack([_checks.real("rewards", x, "S A") for x in listed])[..., None]
    if listed is not rewards:
        raise _checks.wrong_shape("rewards", rewards, "S A", (states, actions))
    matrices = _by_member("rewards", rewards)
    found = (len(matrices), len(matrices[0]), matrices[0][0].shape[0])
    if found not in ((1, actions, states), (members, actions, states)):
        raise InputError(
            f"rewards has (members, actions, states) = {found}, and the class has "
            f"{members, actions, states}"
        )
    after = np.broadcast_to(
        next_state, np.broadcast_shapes(next_state.shape, (found[0], *shape[1:]))
    )
    paid, rows = np.zeros(after.shape), np.arange(states)[:, None]
    for m, a in np.ndindex(len(paid), actions):
        paid[m, :, a] = matrices[m % len(matrices)][a][rows, after[m, :, a]].toarray()
    return paid


def from_sparse(transitions: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """`probs` and `next_state`, with a branch for each entry of any member's row."""
    members, rows = _by_member("transitions", transitions), []
    states, actions = members[0][0].shape[0], len(members[0])
    for member in members:
        joined = scipy.sparse.vstack(member, "csr")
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
    return probs.reshape(-1, states, actions, width), next_state.reshape(states, actions, -1)
