"""Let a class read the percepts of truths from outside it, so that agents can weigh them.

`ours` is always the agents' class, and `theirs` the truths. In messages, "they" are the truths.
"""

import dataclasses
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real, pick
from gril_jax._base._errors import InputError, shown
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import Record, static
from gril_jax.envs._builders._gaussian import Arms, FreshArms
from gril_jax.envs._class import FiniteClass, RandomFamily
from gril_jax.envs._forms._model import Form, Model, Percept, Percepts
from gril_jax.envs._forms._pomdp_forms import DensePomdps, Pomdps
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.envs._forms._tabular import Layout, Machines, Mdps, stack_machines


class Reader(Record, ABC):
    """Translates a truth's percepts into the class's. It may carry a context between steps."""

    checks: bool = static()  # whether an unknown percept can arrive, and so must be checked for

    def first(self, percept: Percept) -> tuple[Any, Percept]:
        """The context at the start, and the translation of the percept before the first action."""
        return None, percept

    @abstractmethod
    def read(self, context: Any, action: Index, percept: Percept) -> tuple[Any, Percept, Flag]:
        """The next context, the translated percept, and whether the class knows that percept."""

    @property
    def rule(self) -> str:
        """For the error message: why a percept is unknown."""
        return "no outcome of the class has that reward and observation"


class InRange(Reader):
    """Passes a percept on, if its reward is one that the agent can take."""

    low: Real
    high: Real

    def read(self, context: None, action: Index, percept: Percept) -> tuple[None, Percept, Flag]:
        return None, percept, (percept.reward >= self.low) & (percept.reward <= self.high)

    @property
    def rule(self) -> str:
        return (
            f"it needs rewards from {self.low:g} to {self.high:g}. Give the model a stated_range, "
            "or use ucb1 or gaussian_thompson"
        )


class RewardAlone(Reader):
    """Passes on only the reward, for a class of Gaussian arms."""

    def first(self, percept: Percept) -> tuple[None, Percept]:
        return None, Percept(jnp.int32(0), jnp.int32(0), jnp.zeros(()))

    def read(self, context: None, action: Index, percept: Percept) -> tuple[None, Percept, Flag]:
        return None, self.first(percept)[1]._replace(reward=percept.reward), True


class Matching(Reader):
    """Finds the class's outcome with a percept's observation and reward.

    Its context is the state.
    """

    observations: Int[Array, "#S #A E"]
    rewards: Float[Array, "#S #A E"]
    start: Index | None  # the default first state; None if the class's state is not seen
    reads_observation: bool = static()
    reads_reward: bool = static()

    def first(self, percept: Percept) -> tuple[Index, Percept]:
        state = self._state(percept, 0 if self.start is None else self.start)
        return state, self._percept(jnp.int32(0), state, jnp.zeros(()), state)

    def read(self, context: Index, action: Index, percept: Percept) -> tuple[Index, Percept, Flag]:
        observations, rewards = (
            pick(x, context, action) for x in (self.observations, self.rewards)
        )
        fits = jnp.ones(len(rewards), bool)
        fits &= observations == percept.observation if self.reads_observation else True
        fits &= rewards == percept.reward if self.reads_reward else True
        outcome = jnp.argmax(fits).astype(jnp.int32)
        seen = pick(observations, outcome)
        state = self._state(percept, pick(observations, outcome))
        reward = jnp.asarray(percept.reward if self.reads_reward else jnp.nan, float)
        return state, self._percept(outcome, seen, reward, state), jnp.any(fits)

    def _state(self, percept: Percept, otherwise: Index) -> Index:
        if self.start is None or not self.reads_observation:
            return jnp.int32(0)
        return jnp.int32(otherwise if percept.state is None else percept.state)

    def _percept(self, outcome: Index, observation: Index, reward: Real, state: Index) -> Percept:
        return Percept(outcome, observation, reward, None if self.start is None else state)


def aligned(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    """Both classes, rebuilt to number their outcomes alike. Refuses truths that do not fit."""
    if "hazard" in members.facts:
        raise InputError(
            "they replace the class's own, so its hazard would do nothing; give it here"
        )
    if members.as_machines or truths.as_machines:
        same = members.labels.get("state") == truths.labels.get("state")
        both = members.as_machines and truths.as_machines
        if members.model.name != truths.model.name or (both and not same):
            members, truths = (x.as_machines() if x.as_machines else x for x in (members, truths))
    ours = members.model
    theirs = truths.model
    _require_same("actions", ours.actions, theirs.actions)
    if "action" in members.labels and "action" in truths.labels:
        _require_same("as their actions", *(list(x.labels["action"]) for x in (members, truths)))
    if not _same_form(ours, theirs):
        return _able_to_read(members, theirs), truths
    if is_plain(ours, DensePomdps) or is_plain(ours, SparsePomdps):
        return _align_pomdps(members, truths)
    for form, align in ((Mdps, _align_mdps), (Machines, _align_machines)):
        if is_plain(ours, form):
            return align(members, truths)
    return members, truths


def _same_form(ours: Model, theirs: Model) -> bool:
    """A bandit class and MDP truths count as different forms, since it reads only the reward."""
    if isinstance(ours, Mdps) and isinstance(theirs, Mdps) and ours.states == 1 < theirs.states:
        return False
    return bool(ours.describe()["form"] == theirs.describe()["form"])


def reader_for(ours: Model, theirs: Model) -> Reader | None:
    """What translates the percepts of `aligned` truths for the class, or None if nothing must."""
    if _same_form(ours, theirs):
        return None
    if not (isinstance(ours, Form) and (listed := ours.percepts())):
        return RewardAlone(checks=False) if isinstance(ours, Arms) else None
    return Matching(
        checks=not (isinstance(theirs, Form) and theirs.percepts()),
        observations=listed.observation.astype(np.int32),
        rewards=listed.reward,
        start=np.int32(ours.first_states[0]) if isinstance(ours, Mdps) else None,
        reads_observation=ours.reads_observation,
        reads_reward=getattr(ours, "rewards_seen", True),
    )


def _able_to_read(members: FiniteClass, theirs: Model) -> FiniteClass:
    """The class, with an outcome for each percept of truths of another form."""
    ours = members.model
    listed = theirs.percepts() if isinstance(theirs, Form) else None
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
    rewards = _with_0_and_1(_possible(known)[2])
    if listed is None:  # a user's model, whose percepts are checked as they arrive
        action, reward = (x.ravel() for x in np.meshgrid(np.arange(ours.actions), rewards))
        return _with_percepts(members, action, 0 * action, reward) if ours.states == 1 else members
    action, observation, reward = _possible(listed)
    if getattr(ours, "rewards_seen", True):
        _require_known("reward", rewards, reward)
    return _with_percepts(members, action, observation * ours.reads_observation, reward)


def _possible(percepts: Percepts) -> tuple[np.ndarray, ...]:
    """The action, observation and reward of each outcome that can occur. A hidden reward is 0."""
    observation, reward, possible = percepts
    return np.nonzero(possible)[1], observation[possible], np.nan_to_num(reward[possible])


def _with_0_and_1(rewards: Array) -> Array:
    """The distinct `rewards`, with both 0 and 1 if they are Bernoulli, even if one never occurs."""
    return np.union1d(rewards, [0, 1] if np.isin(rewards, [0, 1]).all() else [])


def _with_percepts(
    members: FiniteClass, action: Array, observation: Array, reward: Array
) -> FiniteClass:
    """The class, with these percepts added as outcomes of probability 0 in every state."""
    form: Any = members.model
    action, observation, reward = np.unique([action, observation, reward], axis=1)
    if isinstance(form, Pomdps):
        _require_known("observation", range(form.signals), observation)
        return _pomdps_with(members, np.stack([action, observation, reward]))
    if isinstance(form, Machines):
        numbers = np.arange(form.outcomes) * form.reads_observation
        ours = zip(numbers.tolist(), form.reward.ravel().tolist(), strict=True)
        theirs = zip(observation.tolist(), reward.tolist(), strict=True)
        _require_known("percept and reward", ours, theirs)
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
    for unknown in (x for x in given if x not in known):
        raise InputError(
            f"they can give the {what} {shown(unknown)}, which is not among the class's percepts"
        )


def _align_mdps(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    forms: list[Any] = [members.model, truths.model]
    _require_same("states", *(x.states for x in forms))
    _require_same("steps in an episode", *(x.episode_length for x in forms))
    if not np.array_equal(*(x.allowed for x in forms)):
        raise InputError("they allow other actions than the class; give both the same allowed")
    ours, theirs = (_possible(x.percepts())[2] for x in forms)
    _require_known("reward", _with_0_and_1(ours), np.unique(theirs))
    members, truths = _on_one_layout([members, truths], (np.zeros(0, int),) * 3)
    return members, truths


def _on_one_layout(classes: list[FiniteClass], more: tuple[Array, ...]) -> list[FiniteClass]:
    """The classes of MDPs, each listing the outcomes of all, and `more`.

    `more` holds three arrays: rows s × A + a, next states, and rewards.
    """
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
        if isinstance(given, RandomFamily):
            draw = partial(_draw, given.sampler, form, layout, entries, places)
            return dataclasses.replace(given, model=form, sampler=draw)
        return dataclasses.replace(given, model=form)

    return list(map(laid_out, classes, entries, np.split(places, np.cumsum([*map(len, entries)]))))


def _draw(
    sampler: Any, form: Mdps, layout: Layout, entries: Array, places: Array, streams: Array
) -> Mdps:
    """The truths that `sampler` draws, moved onto the shared `layout`."""
    probs = layout.placed(sampler(streams).probs, entries, places)
    return form.with_members(probs.reshape(-1, *form.probs.shape[1:]))


def _align_machines(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    """Percepts are paired by their labels if both have them, and else by their numbers."""
    form: Any = truths.model
    named = "observation" in members.labels and "observation" in truths.labels

    def percepts(made: FiniteClass) -> list[tuple[Any, float]]:
        rewards = np.ravel(made.form.outcome_rewards).tolist()
        labels = made.labels["observation"] if named else range(len(rewards))
        return list(zip(labels, rewards, strict=True))

    ours = percepts(members)
    theirs = percepts(truths)
    possible = np.flatnonzero(form.probs.any(axis=(0, 1, 2, 3)))
    _require_known("percept and reward", ours, [theirs[e] for e in possible])
    if ours == theirs:
        return members, truths
    if len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs):
        raise InputError("some percepts print alike, so they cannot be paired with the class's")
    shape = (*form.probs.shape[:-1], len(ours))
    places = [ours.index(theirs[e]) for e in possible]
    probs = np.zeros(shape)
    after = np.zeros(shape, np.int32)
    probs[..., places] = form.probs[..., possible]
    after[..., places] = form.next_state[..., possible]
    rewards = np.ravel(members.form.outcome_rewards)
    model = stack_machines(probs, after, rewards, form.first_state, form.switch_at)
    labels = {**truths.labels, "observation": [str(label) for label, _ in ours]}
    return members, dataclasses.replace(truths, model=model, labels=labels)


def _align_pomdps(members: FiniteClass, truths: FiniteClass) -> tuple[FiniteClass, FiniteClass]:
    forms: list[Any] = [members.model, truths.model]
    _require_same("observations", *(x.signals for x in forms))
    _require_same("for rewards_seen", *(x.rewards_seen for x in forms))
    if "observation" in members.labels and "observation" in truths.labels:
        labels = (x.labels["observation"] for x in (members, truths))
        _require_same("as their observations", *labels)
    ours, theirs = (np.stack(_possible(x.percepts())) for x in forms)
    _require_known("reward", ours[2], theirs[2])
    return _pomdps_with(members, theirs), _pomdps_with(truths, ours)


def _pomdps_with(given: FiniteClass, percepts: Array) -> FiniteClass:
    old: Any = given.model
    return dataclasses.replace(given, model=old.restacked(np.arange(old.members), percepts))


def can_refute_all(model: Model, prior: Array, truths: Model, possible: Array) -> bool:
    """Whether a run in one of the `possible` truths might refute every member.

    It cannot if some member of positive `prior` allows every outcome that those truths have.
    """
    if model is truths and np.all(prior[possible] > 0):
        return False
    if is_plain(model, Mdps) and is_plain(truths, Mdps) and model.states == truths.states:
        occurs = np.any(truths.probs[possible] > 0, axis=0)
        return not any(np.all(model.probs[m][occurs] > 0) for m in np.flatnonzero(prior))
    if is_plain(model, Machines):
        return not np.all(model.probs[prior > 0] > 0, axis=(1, 2, 3, 4)).any()
    return True
