"""Classes of MDPs and of bandits, from a user's arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._support import _checks, _limits
from gril_jax.envs._contracts._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._mdps import Mdps, Outcomes, stack

_REWARD_LAYOUTS = {2: "S A", 3: "M S A", 4: "M S A S"}


@kind
def mdps(
    transitions: ArrayLike,
    rewards: ArrayLike,
    *,
    start: ArrayLike = 0,
    episode_length: int | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """MDPs on shared states and actions. The agent sees the next state and the reward.

    Args:
        transitions: `[M, S, A, S]` probabilities.
        rewards: `[S, A]`, `[M, S, A]` or `[M, S, A, S]`; an axis of size 1 is repeated. Rewards are
            evidence: one that a member cannot give refutes it.
        start: the first state, or its distribution `[S]`.
        episode_length: after every so many steps, once that step's outcome is seen, the state goes
            back to `start`. Plans and the discount run on across episodes.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    probs = _checks.distributions("transitions", transitions, "M S A S")
    members, states, actions, _ = probs.shape
    shape = (members, states, actions, states)
    if probs.shape != shape:
        raise _checks.wrong_shape("transitions", probs, "M S A S", shape)
    paid = _checks.rewards("rewards", rewards, *_REWARD_LAYOUTS.values())
    wanted = shape[1:3] if paid.ndim == 2 else shape[: paid.ndim]
    paid = _checks.broadcast("rewards", paid, _REWARD_LAYOUTS[paid.ndim], wanted)
    paid = np.broadcast_to(paid if paid.ndim == 4 else paid[..., None], shape)

    _limits.check_memory("the class", 200 * int(np.count_nonzero(probs)), "use a smaller one")
    where = np.nonzero(probs)
    outcomes = Outcomes(*where, reward=paid[where], prob=probs[where])  # type: ignore[misc]
    form = stack(outcomes, shape[:3], _initial(start, states))
    return finite_class(in_episodes(form, episode_length), prior, names)


@kind
def bandits(
    means: ArrayLike, *, prior: ArrayLike | None = None, names: Sequence[str] | None = None
) -> FiniteClass:
    """Bernoulli bandits: in member m, arm a pays 1 with probability `means[m][a]`, else 0."""
    return finite_class(
        bernoulli(_checks.array("means", means, "M A", low=0, high=1)), prior, names
    )


def bernoulli(means: NDArray[np.float64]) -> Mdps:
    members, arms = means.shape
    member, arm, reward = np.ogrid[:members, :arms, :2]
    outcomes = Outcomes(member, 0, arm, 0, reward, np.stack([1 - means, means], axis=-1))
    return stack(outcomes, (members, 1, arms), np.ones(1))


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
