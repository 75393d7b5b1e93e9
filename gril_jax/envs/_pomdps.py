"""Build a class of POMDPs from arrays or files, in the form that suits its size."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._core import _checks
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array
from gril_jax.envs._arrays import mdps
from gril_jax.envs._class import Effort, FiniteClass, finite_class, with_recipe
from gril_jax.envs._pomdp_forms import DensePomdps, Entries, Pomdps
from gril_jax.envs._sparse_pomdps import Branches, SparsePomdps, is_sparse


def stack_pomdps(
    transitions: Float[Array, "M S A S"],
    observations: Float[Array, "M A S O"],
    reward: Float[Array, "#M #S #A #S #O"],
    initial: Float[Array, "M S"],
    *,
    rewards_seen: bool,
) -> Pomdps:
    members, states, actions, _ = transitions.shape
    if not is_sparse(states, np.count_nonzero(transitions) / (members * states * actions)):
        return DensePomdps.of(transitions, observations, reward, initial, rewards_seen=rewards_seen)
    signals = observations.shape[-1]
    paid = np.broadcast_to(reward, (*transitions.shape, signals))
    branches = Branches.of(
        Entries.of(transitions.swapaxes(1, 2)),
        Entries.of(observations),
        lambda member, action, state, *rest: paid[member, state, action, *rest],
        (members, actions, states),
    )
    return SparsePomdps.of(branches, initial, signals=signals, rewards_seen=rewards_seen)


def pomdps(
    transitions: ArrayLike | None = None,
    observations: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    start: ArrayLike | None = None,
    *,
    files: Sequence[str | os.PathLike[str]] | None = None,
    match: str = "name",
    rewards_seen: bool = True,
    precision: float = 1e-6,
    work: float = 1.0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Members with a hidden state. Give the four arrays, or `files`.

    Args:
        transitions: `[M, S, A, S]` probabilities.
        observations: `[M, A, S, O]` probabilities, where S is the state arrived in.
        rewards: `[M, S, A]` or `[M, S, A, S, O]`.
        start: `[M, S]` probabilities, uniform by default. An axis of size 1 is repeated in
            `rewards`, and so is the members' axis in all four.
        files: paths of .pomdp or .mdp files, one for each member. Wildcards match in sorted order.
        match: pair the files' actions and observations by "name", or by "position".
        rewards_seen: whether the reward is part of the percept.
        precision: planning stops when its bounds are this close, as a share of an ordinary reward,
        work: or after this multiple of the standard amount of work, a few seconds on one core.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default the files' names, or the indices.
    """
    arrays: Any = {"transitions": transitions, "observations": observations, "rewards": rewards}
    seen, effort = _checks.flag("rewards_seen", rewards_seen), Effort.of(precision, work)
    settings = {"rewards_seen": seen, **effort._asdict(), "prior": prior, "names": names}
    by_name = _checks.choice("match", match, ["name", "position"]) == "name"
    if files is not None:
        if any(array is not None for array in (*arrays.values(), start)):
            raise InputError("files and arrays both define the members; give one or the other")
        return _from_files(files, by_name, settings)
    for name in (name for name, array in arrays.items() if array is None):
        raise InputError(f"{name} is missing; give transitions, observations and rewards, or files")

    moves = _checks.distributions("transitions", transitions, "M S A S")
    signals = _checks.distributions("observations", observations, "M A S O")
    paid = _checks.rewards("rewards", rewards, "M S A", "M S A S O")
    _, states, actions, _ = moves.shape
    start = np.full(states, 1 / states) if start is None else start
    initial = np.atleast_2d(_checks.distributions("start", start, "M S", "S"))
    members = max(len(table) for table in (moves, signals, paid, initial))
    full = (members, states, actions, states, signals.shape[-1])
    _checks.broadcast("rewards", paid, "M S A S O"[: 2 * paid.ndim], full[: paid.ndim])
    form = stack_pomdps(
        _for_each("transitions", moves, "M S A S", full[:4]),
        _for_each("observations", signals, "M A S O", (members, actions, *full[3:])),
        paid if paid.ndim == 5 else paid[..., None, None],
        _for_each("start", initial, "M S", full[:2]),
        rewards_seen=seen,
    )
    made = finite_class(form, prior, names)
    facts: dict[str, Any] = {"rewards": "seen" if seen else "hidden"}
    if twins := _identical(form, made.names):
        facts["identical_members"] = twins
    arrays |= {"transitions": np.broadcast_to(arrays["transitions"], full[:4]), "start": start}
    made = dataclasses.replace(made, facts=facts, effort=effort)
    return with_recipe(made, "pomdps", arrays | settings)


pomdps.kind = "pomdps"  # type: ignore[attr-defined]  # its recipe holds arrays, never files


def _from_files(files: Any, by_name: bool, settings: dict[str, Any]) -> FiniteClass:
    from gril_jax.envs._cassandra import read_all, stacked  # needs lark

    named = read_all(files, by_name=by_name)
    models = list(named.values())
    arrays, first = stacked(models), models[0]
    if settings["names"] is None:
        settings = settings | {"names": list(named)}
    same_start = np.all(arrays["start"] == arrays["start"][0])
    if all(x.observations is None for x in models) and same_start and settings["rewards_seen"]:
        members = {key: settings[key] for key in ("prior", "names")}
        rewards, start = arrays["rewards"][..., 0], arrays["start"][0]
        made = mdps(arrays["transitions"], rewards, start=start, **members)
    else:
        made = pomdps(**arrays, **settings)
    discounts = sorted({model.discount for model in models if model.discount is not None})
    return dataclasses.replace(
        made,
        labels={"action": first.actions.labels, "observation": first.signals.labels},
        facts={**made.facts, "discounts_in_files": discounts},
    )


def _for_each(name: str, table: Any, layout: str, shape: tuple[int, ...]) -> Any:
    """`table` broadcast along the members' axis. Its other axes must have their full size."""
    if table.shape[1:] != shape[1:]:
        raise _checks.wrong_shape(name, table, layout, shape)
    return _checks.broadcast(name, table, layout, shape)


def _identical(form: Pomdps, names: tuple[str, ...]) -> list[list[str]]:
    """The names in each group of members whose arrays agree to 12 digits."""
    groups = defaultdict(list)
    for m, name in enumerate(names):
        rewards = np.frexp(form.mean_reward[m])  # so digits are relative
        tables = (*form.dynamics(m), *rewards, form.initial[m])
        groups[b"".join(table.round(12).tobytes() for table in tables)].append(name)
    return [group for group in groups.values() if len(group) > 1]
