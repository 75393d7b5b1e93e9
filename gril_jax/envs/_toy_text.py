"""Classes of MDPs from the transition tables of Gymnasium's toy-text environments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._core import _checks
from gril_jax._core._errors import InputError, inside, needs_extra, shown
from gril_jax.envs._class import FiniteClass, finite_class, kind
from gril_jax.envs._tabular import Outcomes, stack_mdps


class _Dynamics(NamedTuple):
    rows: list[tuple[int, int, float, int, float, bool]]  # state, action, and an entry of `P`
    initial: NDArray[np.float64]
    actions: int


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
    tables, seed = [], _checks.integer("seed", seed, 0, 2**63 - 1)
    for m, keywords in enumerate(members):
        with inside(f"members[{m}]"):
            tables.append(_read(_checks.label("id", id), keywords, [seed, m]))
            if tables[m].actions != tables[0].actions or not np.array_equal(
                tables[m].initial, tables[0].initial
            ):
                raise InputError("its states, actions or start differ from those of members[0]")
    each, states = _restarting(tables) if restart else _absorbing(tables)
    rows = np.array([(m, *row) for m, own in enumerate(each) for row in own])
    member, state, action, after = rows[:, :4].T.astype(np.int64)
    outcomes = Outcomes(member, state, action, after, *rows[:, 4:].T)
    initial = np.pad(tables[0].initial, (0, states - len(tables[0].initial)))
    form = stack_mdps(outcomes, (len(tables), states, tables[0].actions), initial)
    return finite_class(form, prior, names)


def _read(id: str, keywords: Mapping[str, Any], seed: list[int]) -> _Dynamics:
    with needs_extra("gymnasium", "a gymnasium class"):
        import gymnasium as gym
    from unittest import mock  # slow to import

    # `make` takes no seed, so the function that Gymnasium's generators come from is given one.
    seeds, usual = np.random.default_rng(seed), gym.utils.seeding.np_random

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
    initial = _checks.distributions("initial_state_distrib", env.initial_state_distrib, "S")
    rows = []
    for s, a in np.ndindex(len(initial), int(env.action_space.n)):
        probs = _checks.distributions(f"P[{s}][{a}]", [entry[0] for entry in env.P[s][a]], "B")
        rows += [(s, a, p, *x[1:]) for p, x in zip(probs, env.P[s][a], strict=True) if p > 0]
    return _Dynamics(rows, initial, int(env.action_space.n))


def _restarting(tables: list[_Dynamics]) -> tuple[list[list[Any]], int]:
    """Each member's (state, action, next state, reward, probability), and the number of states."""
    starts = [(s, p) for s, p in enumerate(tables[0].initial) if p > 0]
    return [
        [
            (s, a, after, reward, p * share)
            for s, a, p, arrived, reward, ends in table.rows
            for after, share in (starts if ends else [(arrived, 1)])
        ]
        for table in tables
    ], len(tables[0].initial)


def _absorbing(tables: list[_Dynamics]) -> tuple[list[list[Any]], int]:
    """As `_restarting`. A state that is both terminal and not gets an absorbing copy."""
    states, actions = len(tables[0].initial), tables[0].actions
    ongoing = list(map(_ongoing_states, tables))
    finals = [
        {arrived for s, _, _, arrived, _, ends in table.rows if ends and s in live}
        for table, live in zip(tables, ongoing, strict=True)
    ]
    both = sorted(set().union(*map(set.intersection, ongoing, finals)))
    copies, each = {state: states + i for i, state in enumerate(both)}, []
    for table, live, final in zip(tables, ongoing, finals, strict=True):
        kept = (final - live) | set(copies.values())
        moves = [
            (s, a, copies.get(arrived, arrived) if ends else arrived, reward, p)
            for s, a, p, arrived, reward, ends in table.rows
            if s not in kept
        ]
        each.append(moves + [(s, a, s, 0, 1) for s in kept for a in range(actions)])
    return each, states + len(copies)


def _ongoing_states(table: _Dynamics) -> set[int]:
    """The states in which an episode can go on."""
    live, before = set(np.flatnonzero(table.initial).tolist()), 0
    while len(live) > before:
        before = len(live)
        live |= {arrived for s, _, _, arrived, _, ends in table.rows if s in live and not ends}
    return live
