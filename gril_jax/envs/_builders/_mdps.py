"""Classes of MDPs and of bandits, from a user's arrays."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, shown
from gril_jax.envs._builders import _arrays
from gril_jax.envs._contracts._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._mdps import Mdps, Outcomes, from_branches, stack_mdps
from gril_jax.envs._readers._rates import read_rates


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
    """
    if transitions is None and probs is None:
        raise InputError("transitions is missing; give that, or probs with next_state")
    if (transitions is None) == (probs is None) or (probs is None) != (next_state is None):
        raise InputError("give either transitions, or probs with next_state")
    if rewards is None:
        raise InputError("rewards is missing")
    rest: Any = {"start": start, "episode_length": episode_length, "prior": prior, "names": names}
    if _arrays.holds_sparse(transitions):
        probs, next_state = _arrays.from_sparse(transitions)
        if not _arrays.holds_sparse(rewards):
            paid = _checks.real("rewards", rewards, "S A", "M S A")
            rewards = paid[..., None] if paid.ndim == 3 else paid
        return mdps(rewards=rewards, probs=probs, next_state=next_state, allowed=allowed, **rest)

    mask = _arrays.mask(allowed)
    if probs is None:
        table, paid = _arrays.dense(transitions, rewards, mask)
        _limits.check_memory("the class", 200 * int(np.count_nonzero(table)), "use a smaller one")
        where = np.nonzero(table)
        outcomes = Outcomes(*where, reward=paid[where], prob=table[where])  # type: ignore[misc]
        form = stack_mdps(outcomes, table.shape[:3], _initial(start, table.shape[1]))
    else:
        table, after, paid = _arrays.branches(probs, next_state, rewards, mask)
        form = from_branches(table, after, paid, _initial(start, table.shape[1]))
    if _arrays.holds_sparse(rewards):  # so that the recipe holds them as an array
        return mdps(transitions, paid, probs=probs, next_state=next_state, allowed=allowed, **rest)
    form = form if mask is None or mask.all() else form.replace(allowed=mask)
    return finite_class(in_episodes(form, episode_length), prior, names)


@kind
def bandits(
    means: ArrayLike | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    column: str | None = None,
    arm_names: Sequence[str] | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Bernoulli bandits: in member m, arm a pays 1 with probability `means[m][a]`, else 0.

    Args:
        means: `[M, A]`, or `[A]` for one member.
        path: in place of that, a CSV file with a row for each arm of one member,
        column: and the heading of its rates. The rows' labels name the arms.
        arm_names: one for each arm; by default their indices.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    if path is not None or column is not None:
        if path is None or column is None or means is not None:
            raise InputError("give either means, or the path of a CSV file and its column of rates")
        rates, labels = read_rates(path, _checks.label("column", column))
        labels = labels if arm_names is None else list(arm_names)
        return bandits([rates], arm_names=labels, prior=prior, names=names)
    if means is None:
        raise InputError("means is missing")
    table = np.atleast_2d(_checks.array("means", means, "M A", "A", low=0, high=1))
    made = finite_class(bernoulli(table), prior, names)
    if arm_names is None:
        return made
    if np.shape(arm_names) != table.shape[1:] or len(set(arm_names)) != len(arm_names):
        raise InputError(
            f"arm_names is {shown(arm_names)}; it must list {table.shape[1]:,} that all differ"
        )
    labels = [_checks.label(f"arm_names[{i}]", name) for i, name in enumerate(arm_names)]
    return dataclasses.replace(made, labels={"action": labels})


def bernoulli(means: NDArray[np.float64]) -> Mdps:
    members, arms = means.shape
    member, arm, reward = np.ogrid[:members, :arms, :2]
    outcomes = Outcomes(member, 0, arm, 0, reward, np.stack([1 - means, means], axis=-1))
    return stack_mdps(outcomes, (members, 1, arms), np.ones(1))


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
