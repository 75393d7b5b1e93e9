"""Give a class and truths from outside it one list of outcomes, so that agents can weigh them."""

import dataclasses
from typing import Any, cast

import numpy as np

from gril_jax._numerics._records import Array
from gril_jax._support._errors import InputError, shown
from gril_jax.envs._contracts._class import FiniteClass, RandomFamily
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Model
from gril_jax.envs._contracts._reading import Matching, Reader, RewardAlone
from gril_jax.envs._forms import _machines, _pomdps
from gril_jax.envs._forms._arms import Arms, FreshArms
from gril_jax.envs._forms._machines import Machines
from gril_jax.envs._forms._mdps import Layout, Mdps
from gril_jax.envs._forms._pomdps import Pomdps


def aligned(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    """The same two classes, in which an outcome has one number. Refuses truths that do not fit."""
    if members.as_machines or truths.as_machines:
        same = members.labels.get("state") == truths.labels.get("state")
        if type(members.model) is not type(truths.model) or (
            members.as_machines and truths.as_machines and not same
        ):
            members, truths = (x.as_machines() if x.as_machines else x for x in (members, truths))
    ours, theirs = members.model, truths.model
    _require_same("actions", ours.actions, theirs.actions)
    if "action" in members.labels and "action" in truths.labels:
        _require_same("as their actions", *(list(x.labels["action"]) for x in (members, truths)))
    if _of_one_form(ours, theirs):
        align = _BY_FORM.get(type(ours))
        return align(members, truths) if align else (members, truths)
    return _able_to_read(members, theirs), truths


def _of_one_form(ours: Model, theirs: Model) -> bool:
    """A bandit reads only the reward, also of an MDP."""
    if isinstance(ours, Mdps) and isinstance(theirs, Mdps) and ours.states == 1 < theirs.states:
        return False
    return bool(ours.describe()["form"] == theirs.describe()["form"])


def reader_for(ours: Model, theirs: Model) -> Reader | None:
    """How a class reads the percepts of truths that it is `aligned` with. None: as they are."""
    if _of_one_form(ours, theirs):
        return None
    if not (isinstance(ours, Form) and (listed := ours.percepts())):
        return RewardAlone(checks=False) if isinstance(ours, Arms) else None
    return Matching(
        checks=not (isinstance(theirs, Form) and theirs.percepts()),
        observations=listed.observation.astype(np.int32),
        rewards=listed.reward,
        start=np.int32(ours.first_states[0]) if isinstance(ours, Mdps) else None,
        reads_observation=_reads_observation(ours),
        reads_reward=getattr(ours, "rewards_seen", True),
    )


def _reads_observation(form: Form) -> bool:
    """A machine's percept is told by its reward alone, if those all differ."""
    if isinstance(form, Machines):
        return len(np.unique(form.reward)) < form.outcomes
    return form.observations.shape[-1] > 1 if isinstance(form, Pomdps) else form.states > 1


def _able_to_read(members: FiniteClass, theirs: Model) -> FiniteClass:
    """The class, with an outcome for each percept of truths of another form."""
    ours, listed = members.model, theirs.percepts() if isinstance(theirs, Form) else None
    if getattr(theirs, "allowed", None) is not None:
        raise InputError("they forbid some actions in some states, which the class cannot tell")
    if getattr(ours, "rewards_seen", True) and not getattr(theirs, "rewards_seen", True):
        raise InputError("they hide their rewards, which the class reads")
    if isinstance(ours, FreshArms):
        _require_same("as their form", ours.describe()["form"], theirs.describe()["form"])
    if not (isinstance(ours, Form) and (known := ours.percepts())):
        return members
    if isinstance(theirs, Arms):
        raise InputError("their rewards are Gaussian, and the class gives each of those no chance")
    if isinstance(ours, Mdps) and ours.states > 1 and listed:
        if len(ours.first_states) > 1 or ours.episode_length:
            raise InputError("they do not show where a run or an episode starts, as the class does")
        _require_known("observation", range(ours.states), listed.observation[listed.possible])
    rewards = _with_both_sides(known.reward[known.possible])
    if listed is None:  # a user's model, whose percepts are checked as they arrive
        action, reward = (x.ravel() for x in np.meshgrid(np.arange(ours.actions), rewards))
        return _widened(members, action, 0 * action, reward) if ours.states == 1 else members
    action = np.nonzero(listed.possible)[1]
    observation, reward = (x[listed.possible] for x in listed[:2])
    if getattr(ours, "rewards_seen", True):
        _require_known("reward", rewards, reward)
    return _widened(members, action, observation * _reads_observation(ours), reward)


def _with_both_sides(rewards: Array) -> Array:
    """A coin that is sure to fall on one side could still fall on the other."""
    return np.union1d(rewards, [0, 1] if np.isin(rewards, [0, 1]).all() else [])


def _widened(members: FiniteClass, action: Array, observation: Array, reward: Array) -> FiniteClass:
    """The class, which lists these percepts too, in every state."""
    form: Any = members.model
    action, observation, reward = np.unique([action, observation, np.nan_to_num(reward)], axis=1)
    if isinstance(form, Pomdps):
        _require_known("observation", range(form.observations.shape[-1]), observation)
        return _pomdps_with(members, np.stack([action, observation, reward]))
    if isinstance(form, Machines):
        numbers = np.arange(form.outcomes) * _reads_observation(form)
        ours = zip(numbers.tolist(), form.reward.ravel().tolist(), strict=True)
        _require_known(
            "percept and reward", ours, zip(observation.tolist(), reward.tolist(), strict=True)
        )
        return members
    rows = (np.arange(form.states)[:, None] * form.actions + action).astype(int).ravel()
    more = rows, np.tile(observation.astype(int), form.states), np.tile(reward, form.states)
    return _on_one_layout([members], more)[0]


def _require_same(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise InputError(
            f"they have {shown(theirs)} {what}, and the class has {shown(ours)}; they must agree"
        )


def _require_known(what: str, known: Any, given: Any) -> None:
    known = set(known)
    for stranger in (x for x in given if x not in known):
        raise InputError(
            f"they can give the {what} {shown(stranger)}, which is not among the class's percepts"
        )


def _of_mdps(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    forms: list[Any] = [members.model, truths.model]
    _require_same("states", *(x.states for x in forms))
    _require_same("steps in an episode", *(x.episode_length for x in forms))
    if not np.array_equal(*(x.allowed for x in forms)):
        raise InputError("they allow other actions than the class; give both the same allowed")
    ours, theirs = (x.reward[x.possible] for x in (x.percepts() for x in forms))
    _require_known("reward", _with_both_sides(ours), np.unique(theirs))
    members, truths = _on_one_layout([members, truths], (np.zeros(0, int),) * 3)
    return members, truths


def _on_one_layout(classes: list[FiniteClass], more: tuple[Array, ...]) -> list[FiniteClass]:
    """MDPs that list each other's outcomes, and `more`: rows s × A + a, next states, rewards."""
    forms: list[Any] = [x.model for x in classes]
    entries = [np.flatnonzero(x.probs.any(axis=0)) for x in forms]
    own = [
        (at // x.probs.shape[-1], x.next_state.flat[at], x.reward.flat[at])
        for x, at in zip(forms, entries, strict=True)
    ]
    shape = (max(x.members for x in forms), forms[0].states, forms[0].actions)
    layout, places = Layout.of(shape, *map(np.concatenate, zip(*own, more, strict=True)))

    def laid_out(given: FiniteClass, entries: Array, places: Array) -> FiniteClass:
        old: Any = given.model
        form = layout.form(layout.placed(old.probs, entries, places), old.initial[0])
        form = form.replace(episode_length=old.episode_length, allowed=old.allowed)

        def draw(streams: np.ndarray) -> Mdps:
            probs = layout.placed(cast(Mdps, given.draw_truths(streams)).probs, entries, places)
            return form.with_members(probs.reshape(-1, *form.probs.shape[1:]))

        if isinstance(given, RandomFamily):
            return dataclasses.replace(given, model=form, sampler=draw)
        return dataclasses.replace(given, model=form)

    return list(map(laid_out, classes, entries, np.split(places, np.cumsum([*map(len, entries)]))))


def _of_machines(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    """Percepts are paired by their labels if both have them, and else by their numbers."""
    form: Any = truths.model
    named = "observation" in members.labels and "observation" in truths.labels

    def percepts(made: FiniteClass) -> list[tuple[Any, float]]:
        rewards = np.ravel(made.form.outcome_rewards).tolist()
        labels = made.labels["observation"] if named else range(len(rewards))
        return list(zip(labels, rewards, strict=True))

    ours, theirs = percepts(members), percepts(truths)
    possible = np.flatnonzero(form.probs.any(axis=(0, 1, 2, 3)))
    _require_known("percept and reward", ours, [theirs[e] for e in possible])
    if ours == theirs:
        return members, truths
    if len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs):
        raise InputError("some percepts print alike, so they cannot be paired with the class's")
    shape, places = (*form.probs.shape[:-1], len(ours)), [ours.index(theirs[e]) for e in possible]
    probs, after = np.zeros(shape), np.zeros(shape, np.int32)
    probs[..., places], after[..., places] = (
        form.probs[..., possible],
        form.next_state[..., possible],
    )
    rewards = np.ravel(members.form.outcome_rewards)
    model = _machines.stack(probs, after, rewards, form.first_state, form.switch_at)
    labels = {**truths.labels, "observation": [str(label) for label, _ in ours]}
    return members, dataclasses.replace(truths, model=model, labels=labels)


def _of_pomdps(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    forms: list[Any] = [members.model, truths.model]
    _require_same("observations", *(x.observations.shape[-1] for x in forms))
    _require_same("for rewards_seen", *(x.rewards_seen for x in forms))
    if "observation" in members.labels and "observation" in truths.labels:
        _require_same(
            "as their observations", *(x.labels["observation"] for x in (members, truths))
        )

    def listed(form: Pomdps) -> Array:
        observation, reward, possible = form.percepts()
        rewards = np.nan_to_num(reward[possible])
        return np.stack([np.nonzero(possible)[1], observation[possible], rewards])

    ours, theirs = map(listed, forms)
    _require_known("reward", ours[2], theirs[2])
    return _pomdps_with(members, theirs), _pomdps_with(truths, ours)


def _pomdps_with(given: FiniteClass, percepts: Array) -> FiniteClass:
    old: Any = given.model
    tables = old.transitions.swapaxes(1, 2), old.observations, old.reward, old.initial
    model = _pomdps.stack(*tables, rewards_seen=old.rewards_seen, also=percepts)
    return dataclasses.replace(given, model=model)


_BY_FORM = {Mdps: _of_mdps, Machines: _of_machines, Pomdps: _of_pomdps}


def can_refute_all(model: Model, prior: Array, truths: Model, possible: Array) -> bool:
    """False if some member of positive `prior` allows all that the `possible` truths can do."""
    if model is truths and np.all(prior[possible] > 0):
        return False
    if type(model) is Mdps and type(truths) is Mdps:
        occurs = np.any(truths.probs[possible] > 0, axis=0)
        return not any(np.all(model.probs[m][occurs] > 0) for m in np.flatnonzero(prior))
    if type(model) is Machines:
        return not np.all(model.probs[prior > 0] > 0, axis=(1, 2, 3, 4)).any()
    return True
