"""Classes of POMDPs: their stacked tables, and how they are built."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from gril_jax._core import _checks, _limits
from gril_jax._core._errors import InputError
from gril_jax._core._random import Key, cumulative, draw_outcome, thresholds
from gril_jax._core._records import Array, Index, Real, pick, size_along, static
from gril_jax._core._vectors import across, belief_times, computed_once, logarithm
from gril_jax.envs._arrays import mdps
from gril_jax.envs._class import Effort, FiniteClass, finite_class, with_recipe
from gril_jax.envs._model import Forecast, Form, Percept, Percepts


class HiddenState(NamedTuple):
    """A truth's world."""

    state: Index
    belief: Float[Array, " S"]  # the law of `state`, given the history
    reward: Real  # of the last step


class Pomdps(Form):
    """An outcome is one of the E percepts that some member allows after an action.

    A percept is an observation, with the reward if that is seen. The filter is M beliefs.
    """

    joint: Float[Array, "M A E S S"]  # P(percept, next state | state, action)
    cuts: Shaped[Array, "M A S ES"]
    transitions: Float[Array, "M A S S"]
    observations: Float[Array, "M A S O"]
    observation: Int[Array, "A E"]  # of each percept
    percept_reward: Float[Array, "A E"]  # NaN if rewards are hidden
    reward: Float[Array, "#M #S #A #S #O"]
    mean_reward: Float[Array, "M A S"]
    initial: Float[Array, "M S"]
    initial_cuts: Shaped[Array, "M S"]
    extremes: Float[Array, " 2"]  # the least and the largest reward
    rewards_seen: bool = static()
    name = "pomdps"

    members = size_along("joint", 0)
    states = size_along("joint", -1)
    actions = size_along("joint", 1)
    outcomes = size_along("joint", 2)

    @property
    def filter_size(self) -> int:
        return self.members * 4 * self.states

    def reset(self, member: Index, key: Key) -> tuple[HiddenState, Percept]:
        state, nothing = draw_outcome(key, self.initial_cuts, member), jnp.int32(0)
        world = HiddenState(state, pick(self.initial, member), jnp.zeros(()))
        return world, Percept(nothing, nothing, jnp.zeros(()))

    def step(
        self, member: Index, world: HiddenState, t: Index, action: Index, key: Key
    ) -> tuple[HiddenState, Percept]:
        drawn = computed_once(draw_outcome(key, self.cuts, member, action, world.state))
        states = np.int32(self.states)
        outcome, state = lax.div(drawn, states), lax.rem(drawn, states)  # divmod would check signs
        observation = pick(self.observation, action, outcome)
        reward = pick(self.reward, member, world.state, action, state, observation)
        belief = belief_times(world.belief, pick(self.joint, member, action, outcome))
        seen = reward if self.rewards_seen else jnp.full((), np.nan)
        after = HiddenState(state, belief / across(jnp.add, belief, 0), reward)
        return after, Percept(outcome, observation, seen)

    def paid(self, world: HiddenState, percept: Percept) -> Real:
        return world.reward

    def expected_reward(self, member: Index, world: HiddenState, t: Index, action: Index) -> Real:
        return across(jnp.add, world.belief * pick(self.mean_reward, member, action), 0)[0]

    def start(self, percept: Percept) -> Float[Array, "M S"]:
        return jnp.asarray(self.initial)

    def update(
        self, filter: Float[Array, "M S"], t: Index, action: Index, percept: Percept
    ) -> tuple[Float[Array, "M S"], Float[Array, " M"]]:
        """A member that cannot give the percept ignores it, and only predicts its next state."""
        joint = pick(jnp.moveaxis(self.joint, 0, 2), action, percept.outcome)
        moves = pick(jnp.moveaxis(self.transitions, 0, 1), action)
        after = computed_once(belief_times(filter, joint))
        likelihood = computed_once(jnp.sum(after, axis=-1, keepdims=True))
        moved = jnp.where(likelihood > 0, after / likelihood, belief_times(filter, moves))
        return moved, logarithm(likelihood[:, 0])

    def forecast(self, filter: Float[Array, "M S"], t: Index, action: Index) -> Forecast:
        members = jnp.arange(self.members)
        after = belief_times(
            filter, pick(self.joint, members, action, jnp.arange(self.outcomes)[:, None])
        )
        after = jnp.broadcast_to(after, (self.outcomes, *filter.shape))
        probs = jnp.sum(after, axis=-1)
        reward = jnp.sum(filter * pick(self.mean_reward, members, action), axis=-1)
        predicted = belief_times(filter, pick(self.transitions, members, action))
        moved = jnp.where(probs[..., None] > 0, after / probs[..., None], predicted)
        return Forecast(probs, moved, reward, jnp.sum(entr(probs), axis=0))

    def world_of(self, filter: Float[Array, "M S"], member: Index, key: Key) -> HiddenState:
        belief = pick(filter, member)
        return HiddenState(draw_outcome(key, cumulative(belief)), belief, jnp.zeros(()))

    def beliefs(self, filter: Float[Array, "M S"]) -> Float[Array, "M S"]:
        return filter

    def percepts(self) -> Percepts:
        possible = np.any(self.joint > 0, axis=(0, 3, 4))
        return Percepts(
            *(np.asarray(x)[None] for x in (self.observation, self.percept_reward, possible))
        )

    @property
    def reads_observation(self) -> bool:
        return self.observations.shape[-1] > 1

    def reward_range(self) -> tuple[float, float]:
        return float(self.extremes[0]), float(self.extremes[1])

    @property
    def outcome_rewards(self) -> Array:
        return self.reward

    def mean_of(self, rewards: Array) -> Float[np.ndarray, "M K A"]:
        return np.einsum("mast,mato,msato->msa", self.transitions, self.observations, rewards)

    def least_probability(self, members: Array) -> float:
        return float(np.min(self.joint[members], where=self.joint[members] > 0, initial=1))

    def definition(self) -> list[Array]:
        return [self.joint, self.observation, self.reward, self.initial]


def stack_pomdps(
    transitions: Float[Array, "M S A S"],
    observations: Float[Array, "M A S O"],
    reward: Float[Array, "#M #S #A #S #O"],
    initial: Float[Array, "M S"],
    *,
    rewards_seen: bool,
    also: Float[Array, "3 K"] | None = None,
) -> Pomdps:
    """The form of these arrays. `also` lists further percepts, as (action, observation, reward)."""
    members, states, actions, _ = transitions.shape
    signals = observations.shape[-1]
    _limits.check_entries("the class", members, states, actions, states, signals)
    _limits.check_memory("the class", 40 * transitions.size * signals, "use a smaller one")
    probs = transitions[..., None] * observations[:, None]
    m, s, a, after, o = where = np.nonzero(probs)
    paid = np.broadcast_to(reward, probs.shape)[where] + 0.0
    more = np.zeros((3, 0)) if also is None else also
    values, value_id = np.unique(np.append(paid, more[2]) * rewards_seen, return_inverse=True)
    pairs = np.append(a * signals + o, more[0] * signals + more[1]).astype(np.int64)
    kinds, kind_id = np.unique(pairs * len(values) + value_id, return_inverse=True)
    kind_action, kind_signal = np.divmod(kinds // len(values), signals)
    outcome = np.arange(len(kinds)) - np.searchsorted(kind_action, kind_action)
    shape = (members, actions, int(outcome.max()) + 1, states, states)
    _limits.check_entries("with a percept for each observation and reward, the class", *shape)
    _limits.check_memory("the class", 40 * float(np.prod(shape)), "use a smaller one")

    joint, mean_reward = np.zeros(shape), np.zeros((members, actions, states))
    joint[m, a, outcome[kind_id[: len(m)]], s, after] = probs[where]
    np.add.at(mean_reward, (m, a, s), probs[where] * paid)
    observation = np.zeros(shape[1:3], np.int32)
    observation[kind_action, outcome] = kind_signal
    percept_reward = np.full(observation.shape, np.nan)
    percept_reward[kind_action, outcome] = values[kinds % len(values)] if rewards_seen else np.nan
    return Pomdps(
        joint=joint,
        cuts=thresholds(joint.swapaxes(2, 3).reshape(members, actions, states, -1)),
        transitions=np.ascontiguousarray(transitions.swapaxes(1, 2)),
        observations=np.ascontiguousarray(observations),
        observation=observation,
        percept_reward=percept_reward,
        reward=reward,
        mean_reward=mean_reward,
        initial=np.ascontiguousarray(initial),
        initial_cuts=thresholds(initial),
        extremes=np.array([paid.min(), paid.max()]),
        rewards_seen=rewards_seen,
    )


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
    tables = (form.joint, *np.frexp(form.mean_reward), form.initial)  # so digits are relative
    for m, name in enumerate(names):
        groups[b"".join(table[m].round(12).tobytes() for table in tables)].append(name)
    return [group for group in groups.values() if len(group) > 1]
