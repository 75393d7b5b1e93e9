"""Classes of MDPs from the transition tables of Gymnasium's environments."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks
from gril_jax._base._errors import InputError, inside, needs_extra, shown
from gril_jax.envs._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._tabular import stack_mdps


class _Entry(NamedTuple):
    """One entry of a member's table `P`."""

    member: int
    state: int
    action: int
    prob: float
    arrived: int
    reward: float
    ends: bool


@kind
def gymnasium(
    id: str,
    members: Sequence[Mapping[str, Any]] = ({},),
    *,
    on_termination: str = "restart",
    seed: int = 0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """One MDP for each set of keyword arguments to `gymnasium.make`. Time limits are ignored.

    Args:
        id: of an environment that has the table `P`, such as FrozenLake, CliffWalking or Taxi.
        members: their states, actions and start must agree.
        on_termination: the terminating step pays its reward, and leads to the start if "restart".
            If "absorb", it leads to its own state, which is then kept for ever at reward 0.
        seed: fixes whatever making an environment draws, such as FrozenLake's map if it has none.
            Each member draws its own.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    restart = _checks.choice("on_termination", on_termination, ["restart", "absorb"]) == "restart"
    listed = isinstance(members, list | tuple) and all(isinstance(x, Mapping) for x in members)
    if not listed or not members:
        raise InputError(f"members is {shown(members)}; it must list a table of keywords for each")
    entries = []
    seed = _checks.integer("seed", seed, 0, 2**63 - 1)
    for member, keywords in enumerate(members):
        with inside(f"members[{member}]"):
            env = _made(_checks.label("id", id), keywords, [seed, member])
            start = _checks.distributions("initial_state_distrib", env.initial_state_distrib, "S")
            if member == 0:
                initial = start
                actions = int(env.action_space.n)
            if env.action_space.n != actions or not np.array_equal(start, initial):
                raise InputError("its states, actions or start differ from those of members[0]")
            for s, a in np.ndindex(len(initial), actions):
                probs = _checks.distributions(f"P[{s}][{a}]", [x[0] for x in env.P[s][a]], "B")
                pairs = zip(probs, env.P[s][a], strict=True)
                entries += [_Entry(member, s, a, p, *x[1:]) for p, x in pairs if p > 0]
    rows = np.array(_restarting(entries, initial) if restart else _absorbing(entries, initial))
    states = int(rows[:, 1].max()) + 1
    initial = np.pad(initial, (0, states - len(initial)))
    return finite_class(stack_mdps(rows.T, (len(members), states, actions), initial), prior, names)


def _made(id: str, keywords: Mapping[str, Any], seed: list[int]) -> Any:
    """The unwrapped environment, if its table `P` says all that it does."""
    with needs_extra("gymnasium", "a gymnasium class"):
        import gymnasium as gym
    from unittest import mock  # slow to import

    # `make` takes no seed, so the function that Gymnasium's generators come from is given one.
    seeds = np.random.default_rng(seed)
    usual = gym.utils.seeding.np_random

    def seeded(seed: int | None = None) -> Any:
        return usual(int(seeds.integers(2**63)) if seed is None else seed)

    try:
        with (
            mock.patch.object(gym.utils.seeding, "np_random", seeded),
            gym.make(id, disable_env_checker=True, **keywords) as made,
        ):
            env: Any = made.unwrapped
    except (gym.error.Error, ImportError, TypeError, ValueError, LookupError) as error:
        raise InputError(f"Gymnasium cannot make {id!r}: {error}") from None
    if not hasattr(env, "P") or not hasattr(env, "initial_state_distrib"):
        raise InputError(f"{id!r} has no transition table `P` with an `initial_state_distrib`")
    if getattr(env, "fickle_passenger", False):
        raise InputError(
            "a fickle passenger acts outside the table `P`, so the table would be wrong"
        )
    return env


def _restarting(entries: list[_Entry], initial: NDArray[np.float64]) -> list[tuple[Any, ...]]:
    """Rows of member, state, action, next state, reward and probability."""
    starts = [(s, p) for s, p in enumerate(initial) if p > 0]
    return [
        (x.member, x.state, x.action, after, x.reward, x.prob * share)
        for x in entries
        for after, share in (starts if x.ends else [(x.arrived, 1)])
    ]


def _absorbing(entries: list[_Entry], initial: NDArray[np.float64]) -> list[tuple[Any, ...]]:
    """As `_restarting`. A state in which episodes both end and go on gets an absorbing copy."""
    members = range(entries[-1].member + 1)
    actions = range(entries[-1].action + 1)

    def reached(ends: bool) -> set[tuple[int, int]]:
        leaving = (x for x in entries if (x.member, x.state) in ongoing)
        return {(x.member, x.arrived) for x in leaving if bool(x.ends) == ends}

    ongoing = set(product(members, np.flatnonzero(initial).tolist()))  # (member, state)
    while new := reached(ends=False) - ongoing:
        ongoing |= new
    final = reached(ends=True)
    both = sorted({state for _, state in final & ongoing})
    copies = {state: len(initial) + i for i, state in enumerate(both)}
    absorbing = (final - ongoing) | set(product(members, copies.values()))
    moves = [
        (m, s, a, copies.get(arrived, arrived) if ends else arrived, reward, prob)
        for m, s, a, prob, arrived, reward, ends in entries
        if (m, s) not in absorbing
    ]
    return moves + [(m, s, a, s, 0, 1) for m, s in absorbing for a in actions]
