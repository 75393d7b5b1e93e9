"""Build a class of POMDPs from arrays or files, in the form that suits its size."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array
from gril_jax._base._errors import InputError
from gril_jax.envs._builders._arrays import mdps
from gril_jax.envs._class import Effort, FiniteClass, finite_class, with_recipe
from gril_jax.envs._forms._assignments import ANY, Assignments, Entries
from gril_jax.envs._forms._model import Form
from gril_jax.envs._forms._pomdp_forms import DensePomdps, Pomdps
from gril_jax.envs._forms._sparse_pomdps import Branches, SparsePomdps

MOST_DENSE_STATES = 32  # with more, the planner for the sparse form is faster and tighter


def stack_pomdps(
    transitions: Float[Array, "M S A S"],
    observations: Float[Array, "M A S O"],
    reward: Float[Array, "#M #S #A #S #O"],
    initial: Float[Array, "M S"],
    *,
    rewards_seen: bool,
) -> Pomdps:
    if initial.shape[1] <= MOST_DENSE_STATES:
        return DensePomdps.of(transitions, observations, reward, initial, rewards_seen=rewards_seen)
    *rows, signals = observations.shape
    paid = np.broadcast_to(reward, (*transitions.shape, signals))
    tables = Entries.of(transitions), Entries.of(observations)
    branches = Branches.of(*tables, lambda *index: paid[index], tuple(rows))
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

    For large members, the first three may all be lists of entries. Each row then has the indices
    and the value, as in `[member, state, action, next state, probability]`; `rewards` has five
    indices. −1 stands for every index, the last row for an entry holds, and other entries are 0.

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
    seen = _checks.flag("rewards_seen", rewards_seen)
    effort = Effort.of(precision, work)
    settings = {"rewards_seen": seen, **effort._asdict(), "prior": prior, "names": names}
    by_name = _checks.choice("match", match, ["name", "position"]) == "name"
    if files is not None:
        if any(array is not None for array in (*arrays.values(), start)):
            raise InputError("files and arrays both define the members; give one or the other")
        return _from_files(files, by_name, settings)
    for name in (name for name, array in arrays.items() if array is None):
        raise InputError(f"{name} is missing; give transitions, observations and rewards, or files")

    if _checks.real("transitions", transitions, "M S A S", "K 5").ndim == 2:
        form, start = _of_lists(**arrays, start=start, rewards_seen=seen)
    else:
        form, start = _of_arrays(**arrays, start=start, rewards_seen=seen)
        shape = form.members, form.states, form.actions, form.states
        arrays["transitions"] = np.broadcast_to(arrays["transitions"], shape)
    made = finite_class(form, prior, names)
    facts: dict[str, Any] = {"rewards": "seen" if seen else "hidden"}
    if twins := _identical(form, made.names):
        facts["identical_members"] = twins
    made = dataclasses.replace(made, facts=facts, effort=effort)
    return with_recipe(made, "pomdps", arrays | {"start": start} | settings)


pomdps.kind = "pomdps"  # type: ignore[attr-defined]  # its recipe holds arrays, never files


def _of_arrays(
    transitions: Any, observations: Any, rewards: Any, start: Any, rewards_seen: bool
) -> tuple[Pomdps, Any]:
    """The form, and `start` or its default."""
    moves = _checks.distributions("transitions", transitions, "M S A S")
    signals = _checks.distributions("observations", observations, "M A S O")
    paid = _checks.rewards("rewards", rewards, "M S A", "M S A S O")
    _, states, actions, _ = moves.shape
    start, initial = _start(start, states)
    members = max(len(table) for table in (moves, signals, paid, initial))
    full = (members, states, actions, states, signals.shape[-1])
    _checks.broadcast("rewards", paid, "M S A S O"[: 2 * paid.ndim], full[: paid.ndim])
    form = stack_pomdps(
        _for_each("transitions", moves, "M S A S", full[:4]),
        _for_each("observations", signals, "M A S O", (members, actions, *full[3:])),
        paid if paid.ndim == 5 else paid[..., None, None],
        _for_each("start", initial, "M S", full[:2]),
        rewards_seen=rewards_seen,
    )
    return form, start


def _of_lists(
    transitions: Any, observations: Any, rewards: Any, start: Any, rewards_seen: bool
) -> tuple[Pomdps, Any]:
    """As `_of_arrays`. An axis is as long as the largest index that any list has for it."""
    lists = {
        "transitions": (transitions, "MSAS"),
        "observations": (observations, "MASO"),
        "rewards": (rewards, "MSASO"),
    }
    sizes = dict.fromkeys("MSAO", 1)
    for name, (given, axes) in lists.items():
        rows = _checks.rewards(name, given, f"K {len(axes) + 1}")
        if rows.shape[1] != len(axes) + 1:
            raise InputError(
                f"{name} has {rows.shape[1]} columns; as a list of entries it needs "
                f"{len(axes) + 1}: {', '.join(axes)} and the value"
            )
        index = _checks.integers(name, rows[:, :-1], "K I", low=ANY, high=_limits.ENTRIES)
        for axis, largest in zip(axes, index.max(axis=0).tolist(), strict=True):
            sizes[axis] = max(sizes[axis], largest + 1)
        lists[name] = rows, axes
    _limits.check_factors("the class", {_AXES[axis]: sizes[axis] for axis in "MSA"})
    start, initial = _start(start, sizes["S"])
    sizes["M"] = max(sizes["M"], len(initial))
    if math.prod(sizes.values()) * sizes["S"] >= 2**62:
        raise InputError(f"the class has {sizes['O']:,} observations, too many for its states")
    tables = {k: Assignments.of(x, *(sizes[a] for a in axes)) for k, (x, axes) in lists.items()}
    moves, signals = (tables[x].distributions(x) for x in ("transitions", "observations"))
    branches = Branches.of(moves, signals, tables["rewards"].at, tables["observations"].shape[:3])
    initial = _for_each("start", initial, "M S", (sizes["M"], sizes["S"]))
    return SparsePomdps.of(branches, initial, signals=sizes["O"], rewards_seen=rewards_seen), start


_AXES = {"M": "members", "S": "states", "A": "actions"}


def _start(start: Any, states: int) -> tuple[Any, Float[Array, "M S"]]:
    start = np.full(states, 1 / states) if start is None else start
    return start, np.atleast_2d(_checks.distributions("start", start, "M S", "S"))


def of_file(file: Any) -> Form:
    """The one member of a file that has been read. A POMDP hides its rewards."""
    arrays = _arrays_of([file], by_name=False)
    if file.observations is None:
        return _as_mdps(arrays).form
    build = _of_lists if arrays["transitions"].ndim == 2 else _of_arrays
    return build(**arrays, rewards_seen=False)[0]


def _arrays_of(files: list[Any], by_name: bool) -> dict[str, Any]:
    """The arguments of `pomdps` for these files: lists of entries if they are large POMDPs."""
    from gril_jax.envs._files._cassandra import listed, stacked  # needs lark

    states = max(file.states.size for file in files)
    are_large = states > MOST_DENSE_STATES and any(file.observations for file in files)
    return (listed if are_large else stacked)(files, by_name)


def _as_mdps(arrays: dict[str, Any], **members: Any) -> FiniteClass:
    rewards = arrays["rewards"][..., 0]
    start = arrays["start"][0]
    return mdps(arrays["transitions"], rewards, start=start, **members)


def _from_files(files: Any, by_name: bool, settings: dict[str, Any]) -> FiniteClass:
    from gril_jax.envs._files._cassandra import read_all  # needs lark

    named = read_all(files, by_name=by_name)
    models = list(named.values())
    arrays = _arrays_of(models, by_name)
    first = models[0]
    if settings["names"] is None:
        settings = settings | {"names": list(named)}
    # MDPs share one numbering of their states, which names in another order would contradict.
    alike = (x.observations is None and (x.states == first.states or not by_name) for x in models)
    if all(alike) and np.all(arrays["start"] == arrays["start"][0]) and settings["rewards_seen"]:
        made = _as_mdps(arrays, prior=settings["prior"], names=settings["names"])
    else:
        made = pomdps(**arrays, **settings)
    discounts = sorted({model.discount for model in models if model.discount is not None})
    labels = {"action": first.actions.labels, "observation": first.signals.labels}
    if first.states.names and all(model.states == first.states for model in models):
        labels["state"] = first.states.labels
    return dataclasses.replace(
        made,
        labels=labels,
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
        tables = (*form.joint_of(m), *rewards, form.initial[m])
        groups[b"".join(table.round(12).tobytes() for table in tables)].append(name)
    return [group for group in groups.values() if len(group) > 1]
