"""Classes of bandits, MDPs and machines from arrays, and their random families."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float, UInt64
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import NEVER, Array
from gril_jax._base._checks import PerArm
from gril_jax._base._errors import InputError
from gril_jax._compiling._jit import jit
from gril_jax._fast._gamma import dirichlet
from gril_jax._fast._random import Purpose, key_for, split
from gril_jax.envs import _class
from gril_jax.envs._builders._drifting import DriftingCoins, drifting
from gril_jax.envs._class import FamilyPrior, FiniteClass, RandomFamily, finite_class, kind
from gril_jax.envs._files._rates import read_arms
from gril_jax.envs._forms._tabular import Mdps, from_branches, stack_machines, stand_ins

Mask: TypeAlias = Bool[np.ndarray, "S A"] | None
_TERMINAL = (
    "Write a terminal state as one with an allowed action that leads back to it with probability 1 "
    "and reward 0, or that leads to the start if the task then begins again"
)


def _checked_mask(allowed: Any) -> Mask:
    if allowed is None:
        return None
    mask = _checks.integers("allowed", allowed, "S A", low=0, high=1) > 0
    for state in np.flatnonzero(~mask.any(axis=1))[:1]:
        raise InputError(f"allowed leaves state {state} with no action. {_TERMINAL}")
    return mask


def _checked_dense(transitions: Any) -> NDArray[Any]:
    given = _checks.real("transitions", transitions, "M S A S", "S A S")
    if given.ndim == 3 and len(given) > 1 and given.shape[1] == given.shape[2]:
        raise InputError(
            f"transitions has shape {list(given.shape)}, which may be a matrix for each action. "
            "For one MDP by (state, action, next state), write transitions[None]; for one by "
            "(action, state, next state), write transitions.swapaxes(0, 1)[None]"
        )
    if given.shape[-1] != (states := given.shape[-3]):
        layout = "M S A S" if given.ndim == 4 else "S A S"
        raise _checks.wrong_shape("transitions", given, layout, (*given.shape[:-1], states))
    return given


def _probabilities(name: str, given: NDArray[Any], allowed: Mask) -> NDArray[np.float64]:
    """Checked probabilities as [M, S, A, B]."""
    if allowed is not None and allowed.shape != given.shape[-3:-1]:
        raise _checks.wrong_shape("allowed", allowed, "S A", given.shape[-3:-1])
    rows = fill_forbidden(given, given.ndim - 3, allowed)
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
    rows = fill_forbidden(given, 1 - first, allowed)
    if name == "rewards":
        checked: NDArray[Any] = _checks.rewards(name, rows, layout)
    else:
        checked = _checks.integers(name, rows, layout, low=0, high=shape[1] - 1)
    return checked.reshape((1,) * first + checked.shape + (1,) * (4 - first - checked.ndim))


def fill_forbidden(given: NDArray[Any], state_axis: int, allowed: Array | None) -> NDArray[Any]:
    """`given` with each forbidden action's entries copied from its state's first allowed one."""
    if allowed is None:
        return given
    states, actions = given.shape[state_axis : state_axis + 2]
    rows = np.arange(len(allowed))[:, None] % states, stand_ins(np.asarray(allowed)) % actions
    return given[*[slice(None)] * state_axis, *rows]


def _holds_sparse(value: Any, depth: int = 2) -> bool:
    """Whether `value` is a SciPy sparse matrix, or has one within `depth` levels of lists."""
    if depth and (isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_):
        return np.iterable(value) and any(_holds_sparse(item, depth - 1) for item in value)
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
    # With as many states as actions, a list of A square matrices means one [S, S] for each action.
    by_action = len(listed) == actions and listed is rewards and states == actions
    if not by_action and all(getattr(x, "shape", None) == (states, actions) for x in listed):
        return np.stack([_checks.real("rewards", x, "S A") for x in listed])[..., None]
    if listed is not rewards:
        raise _checks.wrong_shape("rewards", rewards, "S A", (states, actions))
    matrices = _by_member("rewards", rewards)
    sizes = (len(matrices), len(matrices[0]), matrices[0][0].shape[0])
    if sizes not in ((1, actions, states), (members, actions, states)):
        raise InputError(
            f"rewards has (members, actions, states) = {sizes}, and the class has "
            f"{members, actions, states}"
        )
    after = np.broadcast_to(
        next_state, np.broadcast_shapes(next_state.shape, (sizes[0], *shape[1:]))
    )
    paid = np.zeros(after.shape)
    rows = np.arange(states)[:, None]
    for m, a in np.ndindex(len(paid), actions):
        paid[m, :, a] = matrices[m % len(matrices)][a][rows, after[m, :, a]].toarray()
    return paid


def _from_sparse(transitions: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """`probs` and `next_state`, with a branch for each entry of any member's row."""
    members = _by_member("transitions", transitions)
    rows = []
    states = members[0][0].shape[0]
    actions = len(members[0])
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


@kind
def mdps(
    transitions: Any = None,
    rewards: Any = None,
    *,
    probs: ArrayLike | None = None,
    next_state: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
    start: ArrayLike = 0,
    episode_length: int | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    state_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
) -> FiniteClass:
    """MDPs on shared states and actions. The agent sees the next state and the reward.

    Without the axis M, `transitions` or `probs` is one MDP, and a class of one.

    Args:
        transitions: `[M, S, A, S]` probabilities; or for each member, a list of one SciPy sparse
            `[S, S]` for each action.
        rewards: `[S, A]`, `[M, S, A]` or `[M, S, A, S]`; with `probs`, `[S, A]`, `[S, A, B]` or
            `[M, S, A, B]`. An axis of size 1 is repeated. They may be a sparse `[S, A]`, or listed
            as sparse `transitions` are. Rewards are evidence: one that a member cannot give
            refutes it.
        probs: `[M, S, A, B]` probabilities of B branches, in place of `transitions`,
        next_state: and `[S, A, B]` or `[M, S, A, B]`, where each leads.
        allowed: `[S, A]`, true for the actions that exist. The others' entries are ignored.
        start: the first state, or its distribution `[S]`.
        episode_length: after every so many steps, once that step's outcome is seen, the state goes
            back to `start`. Plans and the discount run on across episodes.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
        state_names: the same for the states,
        action_names: and for the actions. Pictures, traces and plans use them.
    """
    if transitions is None and probs is None:
        raise InputError("transitions is missing; give that, or probs with next_state")
    if (transitions is None) == (probs is None) or (probs is None) != (next_state is None):
        raise InputError("give either transitions, or probs with next_state")
    if rewards is None:
        raise InputError("rewards is missing")
    rest: Any = {"start": start, "episode_length": episode_length, "prior": prior, "names": names}
    rest |= {"allowed": allowed, "state_names": state_names, "action_names": action_names}
    if _holds_sparse(transitions):
        probs, next_state = _from_sparse(transitions)
        if not _holds_sparse(rewards):
            paid = _checks.real("rewards", rewards, "S A", "M S A")
            rewards = paid[..., None] if paid.ndim == 3 else paid
        return mdps(rewards=rewards, probs=probs, next_state=next_state, **rest)

    mask = _checked_mask(allowed)
    if probs is None:  # a branch for each next state
        given = _checked_dense(transitions)
        table = _probabilities("transitions", given, mask)
        after = np.arange(given.shape[-1])
        layouts = ("S A", "M S A" if given.ndim == 4 else "S A S", "M S A S")
    else:
        table = _probabilities("probs", _checks.real("probs", probs, "M S A B", "S A B"), mask)
        layouts = ("S A", "S A B", "M S A B")
        after = _with_four_axes("next_state", next_state, layouts[1:], table.shape, mask)
    if _holds_sparse(rewards):  # start again, so that the recipe holds them as an array
        paid = _rewards_at(rewards, table.shape, after)
        return mdps(transitions, paid, probs=probs, next_state=next_state, **rest)
    paid = _with_four_axes("rewards", rewards, layouts, table.shape, mask)
    form = from_branches(table, after, paid, _initial(start, table.shape[1]))
    form = form if mask is None or mask.all() else form.replace(allowed=mask)
    made = finite_class(in_episodes(form, episode_length), prior, names)
    labels: dict[str, list[str]] = {}
    if state_names is not None:
        states = _class.distinct_names("state_names", state_names, form.states, "state")
        labels |= {"state": states, "observation": states}
    if action_names is not None:
        labels["action"] = _class.distinct_names(
            "action_names", action_names, form.actions, "action"
        )
    return dataclasses.replace(made, labels=labels)


@kind
def bandits(
    means: ArrayLike | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    column: str | None = None,
    arm: str | None = None,
    arm_names: Sequence[str] | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Bernoulli bandits: in member m, arm a pays 1 with probability `means[m][a]`, else 0.

    Args:
        means: `[M, A]`, or `[A]` for one member.
        path: in place of that, a CSV file of one member. It has a row for each arm, or is a log
            with a row for each visitor, whose reward is 0 or 1, or true or false.
        column: the heading of its rates or rewards.
        arm: the heading of the arms' labels, if several columns could be that.
        arm_names: one for each arm; by default their indices.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    if path is not None or column is not None or arm is not None:
        if path is None or column is None or means is not None:
            raise InputError("give either means, or the path of a CSV file and its column of rates")
        heading = None if arm is None else _checks.label("arm", arm)
        arms = read_arms(path, _checks.label("column", column), heading)
        arm_names = arms.names if arm_names is None else arm_names
        made = bandits([arms.rates], arm_names=arm_names, prior=prior, names=names)
        warnings.warn(f"{Path(path).name} has {arms}", stacklevel=3)
        return made
    if means is None:
        raise InputError("means is missing")
    table = np.atleast_2d(_checks.array("means", means, "M A", "A", low=0, high=1))
    form = from_branches(np.stack([1 - table, table], -1)[:, None], np.array(0), np.arange(2))
    made = finite_class(form, prior, names)
    if arm_names is None:
        return made
    labels = _class.distinct_names("arm_names", arm_names, form.actions, "arm")
    return dataclasses.replace(made, labels={"action": labels})


def in_episodes(form: Mdps, length: int | None) -> Mdps:
    if length is None:
        return form
    return form.replace(episode_length=_checks.integer("episode_length", length, 1, _limits.STEPS))


def _initial(start: ArrayLike, states: int) -> NDArray[np.float64]:
    if not isinstance(start, list | tuple) and np.ndim(start) == 0:
        return np.eye(1, states, _checks.integer("start", start, 0, states - 1))[0]
    initial = _checks.distributions("start", start, "S")
    if len(initial) != states:
        raise _checks.wrong_shape("start", initial, "S", (states,))
    return initial


MOST_PHASES = 64


@kind
def machines(
    percepts: ArrayLike,
    next_state: ArrayLike,
    rewards: ArrayLike,
    *,
    start: ArrayLike = 0,
    switch_at: ArrayLike | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Members that each keep their own state. The agent sees only the percept, one of E.

    Args:
        percepts: `[M, S, A, E]`, the probability of each percept.
        next_state: `[M, S, A, E]`, the state that each percept leads to; an axis of size 1 is
            repeated. A refuted member still moves by this table.
        rewards: `[E]`, the reward that each percept carries.
        start: `[M]` first states, or one for all.
        switch_at: `[M, P − 1]` steps. With it both tensors are `[M, P, S, A, E]`, and phase p + 1
            of member m holds from step `switch_at[m][p]` on.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    layout = "M S A E" if switch_at is None else "M P S A E"
    probs = _checks.distributions("percepts", percepts, "M S A E", "M P S A E")
    if probs.ndim != len(layout.split()):
        raise InputError(
            f"percepts has shape {list(probs.shape)}; it must be [M, P, S, A, E] with switch_at, "
            "and [M, S, A, E] without"
        )
    members = probs.shape[0]
    states = probs.shape[-3]
    _limits.check_memory("the class", 60 * probs.size, "use a smaller one")
    moves = _checks.integers("next_state", next_state, layout, low=0, high=states - 1)
    moves = _checks.broadcast("next_state", moves, layout, probs.shape)
    paid = _checks.rewards("rewards", rewards, "E")
    if paid.shape != probs.shape[-1:]:
        raise _checks.wrong_shape("rewards", paid, "E", probs.shape[-1:])
    first = _checks.integers("start", start, "M", "", low=0, high=states - 1)
    first = _checks.broadcast("start", np.atleast_1d(first), "M", (members,))
    if switch_at is None:
        probs = probs[:, None]
        moves = moves[:, None]
        switches = np.zeros((members, 0), np.int32)
    else:
        switches = _switches(switch_at, members, probs.shape[1])
    return finite_class(stack_machines(probs, moves, paid, first, switches), prior, names)


def _switches(switch_at: ArrayLike, members: int, phases: int) -> NDArray[np.int32]:
    if phases > MOST_PHASES:
        raise InputError(f"percepts has {phases:,} phases; the limit is {MOST_PHASES}")
    steps = _checks.array("switch_at", switch_at, "M P-1", low=1)
    if steps.shape != (members, phases - 1):
        raise _checks.wrong_shape("switch_at", steps, "M P-1", (members, phases - 1))
    _checks.require("switch_at", steps, steps == np.floor(steps), "it must be a whole number")
    ordered = np.diff(steps, prepend=1) >= 0
    _checks.require("switch_at", steps, ordered, "a member's steps must be in ascending order")
    return np.minimum(steps, NEVER).astype(np.int32)


@kind
def random_bandits(
    arms: int, *, alpha: PerArm = 1.0, beta: PerArm = 1.0, hazard: float = 0.0
) -> FiniteClass:
    """Bernoulli bandits. Each run draws every arm's mean from Beta(`alpha`, `beta`).

    Args:
        alpha: one number, or a list with one for each arm.
        beta: the same.
        hazard: before each step but the first, each arm's mean is drawn afresh with this chance.
    """
    arms = _checks.integer("arms", arms, 1, 2**16)
    hazard = _checks.number("hazard", hazard, 0, 1)
    alpha = _checks.for_arms("alpha", alpha, _checks.shape, arms)
    beta = _checks.for_arms("beta", beta, _checks.shape, arms)
    family = _family(1, arms, FamilyPrior(alpha, beta, 1.0), None)
    return drifting(family, hazard, DriftingCoins, _shapes(family.stated, (arms,)))


@kind
def random_mdps(
    states: int,
    actions: int,
    *,
    concentration: float | None = None,
    episode_length: int | None = None,
) -> FiniteClass:
    """Each run draws an MDP, and starts in state 0.

    Args:
        states: how many.
        actions: how many. Each pays 1 or 0, with a mean that is drawn uniformly for each state.
        concentration: each row of transitions is Dirichlet with this in every entry; by default
            1 / `states`. That is `Psrl`'s default prior.
        episode_length: as in `mdps`.
    """
    states = _checks.integer("states", states, 1, 2**10)
    actions = _checks.integer("actions", actions, 1, 2**16)
    weight = 1 / states if concentration is None else _checks.shape("concentration", concentration)
    return _family(states, actions, FamilyPrior(1.0, 1.0, weight), episode_length)


def _family(states: int, actions: int, prior: FamilyPrior, length: int | None) -> FiniteClass:
    _limits.check_entries("a few hundred runs' truths", 256, states, actions, 2 * states)
    outcome = np.arange(2 * states)  # 2 × the next state + the reward
    even = np.full((1, states, actions, len(outcome)), 1 / len(outcome))
    layout = in_episodes(from_branches(even, outcome // 2, outcome % 2), length)
    law = np.full((states, actions, states), prior.concentration), _shapes(prior, (states, actions))
    draw = partial(_draw, layout, *law)
    parameters = partial(_parameters, *law)
    return RandomFamily.of(layout, sampler=draw, parameters=parameters, stated=prior)


def _shapes(prior: Any, rows: tuple[int, ...]) -> Float[np.ndarray, "*rows 2"]:
    """β and α, for each of the `rows`."""
    return np.stack([np.broadcast_to(x, rows) for x in (prior.beta, prior.alpha)], axis=-1)


def _parameters(moves: Array, rewards: Array, streams: Array) -> dict[str, Any]:
    joint = np.asarray(_outcome_probs(moves, rewards, streams)).reshape(-1, *moves.shape, 2)
    means = joint[..., 1].sum(axis=-1)
    axes = ("state", "action", "next_state")
    if len(moves) == 1:
        return {"means": (("action",), means[:, 0])}
    return {"transitions": (axes, joint.sum(axis=-1)), "rewards": (axes[:2], means)}


def _draw(layout: Mdps, moves: Array, rewards: Array, streams: Array) -> Mdps:
    return layout.with_members(np.asarray(_outcome_probs(moves, rewards, streams)))


@jit
@partial(jax.vmap, in_axes=(None, None, 0))
def _outcome_probs(
    moves: Float[Array, "S A S"], rewards: Float[Array, "S A 2"], stream: UInt64[Array, ""]
) -> Float[Array, "1 S A SS"]:
    """One run's MDP, drawn from Dirichlet priors on the next state and on the reward."""
    key = key_for(stream, Purpose.TRUTH, 0)
    after = dirichlet(split(key, 0), moves)
    paid = dirichlet(split(key, 1), rewards)
    joint = after[..., None] * paid[:, :, None]
    return jnp.reshape(joint, (1, *moves.shape[:2], -1))
