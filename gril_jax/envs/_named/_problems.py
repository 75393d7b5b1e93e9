"""The named bandits, MDPs, machines and POMDPs."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import NEVER, Array, Real
from gril_jax._base._errors import InputError
from gril_jax._fast import _random
from gril_jax._fast._random import Key
from gril_jax.envs import _class
from gril_jax.envs._builders._arrays import bandits, in_episodes, machines
from gril_jax.envs._builders._functions import MOST_MEMBERS, ExploredMembers, StepOutcomes
from gril_jax.envs._builders._parametric import parametric
from gril_jax.envs._builders._pomdps import pomdps
from gril_jax.envs._class import EnvironmentClass, FiniteClass, Reach, finite_class, kind
from gril_jax.envs._forms._tabular import from_branches
from gril_jax.functional import Mdp

# The ranges of P(swimming loses a state) and P(swimming gains one).
_LEAST_CURRENT = np.array([0.02, 0.05])
_MOST_CURRENT = np.array([0.47, 0.5])


@kind
def river_swim(
    *,
    members: int = 256,
    states: int = 6,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A river of unknown current. The run starts at its mouth, state 0.

    Action 0 drifts one state down, and pays 0.05 at the mouth. Action 1 swims, and pays 1 at the
    source. The members form a grid: swimming gains a state with probability 0.05 to 0.5 (slow
    index), and loses one with probability 0.02 to 0.47 (fast index).
    """
    members, states = _sizes(members, states, outcomes=6)
    losses = max(n for n in range(1, math.isqrt(members) + 1) if members % n == 0)
    sizes = losses, members // losses
    grid = np.meshgrid(*map(_evenly_spaced, _LEAST_CURRENT, _MOST_CURRENT, sizes))
    down, up = (axis.ravel() for axis in grid)
    probs = np.zeros((members, 1, 2, 3))
    probs[:, 0, 0, 0] = 1
    probs[:, 0, 1] = np.stack([down, 1 - down - up, up], axis=-1)
    return finite_class(from_branches(probs, *_river_branches(states)), prior, names)


@kind
def random_river_swim(*, states: int = 6, particles: int = 64, moves: int = 5) -> FiniteClass:
    """`river_swim` with a continuous current, which is uniform over the range of that one's grid.

    It is a `parametric` family, whose `particles` and `moves` these are.
    """
    _, states = _sizes(1, states, outcomes=6)
    return parametric(_River(states), _Current(), particles=particles, moves=moves)


def _river_branches(states: int, drifting_pays: float = 0.05) -> tuple[Array, Array]:
    """The next states of a river's three branches (down, stay, up), and its rewards."""
    reward = np.zeros((states, 2, 1))
    reward[0, 0] = drifting_pays
    reward[-1, 1] = 1
    return np.clip(np.arange(states)[:, None, None] + [-1, 0, 1], 0, states - 1), reward


@dataclass(frozen=True)
class _River:
    states: int

    def __call__(self, current: Float[Array, " 2"]) -> Mdp:
        down, up = current
        probs = jnp.array([[[1, 0, 0], [down, 1 - down - up, up]]])
        return Mdp(probs, *_river_branches(self.states))


@dataclass(frozen=True)
class _Current:
    def sample(self, key: Key) -> Float[Array, " 2"]:
        return jax.random.uniform(key, (2,), minval=_LEAST_CURRENT, maxval=_MOST_CURRENT)

    def log_prob(self, current: Float[Array, " 2"]) -> Real:
        within = jnp.all((current >= _LEAST_CURRENT) & (current <= _MOST_CURRENT))
        return jnp.where(within, 0, -jnp.inf)


@kind
def chain(
    *,
    members: int = 16,
    states: int = 5,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A chain whose actions slip. The run starts in state 0.

    Action 0 advances, and pays 1 for staying in the last state. Action 1 returns to state 0 and
    pays 0.2. Each has the other's effect with the member's probability, from 0.1 to 0.9.
    """
    members, states = _sizes(members, states, outcomes=4)
    slip = _evenly_spaced(0.1, 0.9, members)[:, None, None, None]
    probs = np.where(np.eye(2), 1 - slip, slip)
    onward = np.minimum(np.arange(states) + 1, states - 1)
    next_state = onward[:, None, None] * [1, 0]
    reward = np.tile([0.0, 0.2], (states, 1, 1))
    reward[-1, 0, 0] = 1
    return finite_class(from_branches(probs, next_state, reward), prior, names)


@kind
def needle(
    *,
    members: int = 10,
    epsilon: float = 0.05,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The paper's needle bandits. Arm 0 pays 1 − `epsilon`; in member i, arm i + 1 pays 1.

    The other arms pay 0, and nothing is random.
    """
    members = _checks.integer("members", members, 1, 4096)
    safe = 1 - _checks.number("epsilon", epsilon, 0, 1, ends="()")
    reward = np.eye(members, members + 1, 1)
    reward[:, 0] = safe
    form = from_branches(np.ones(1), np.array(0), reward[:, None, :, None])
    return finite_class(form, prior, names)


@kind
def trap(
    *, members: int = 2, prior: ArrayLike | None = None, names: Sequence[str] | None = None
) -> FiniteClass:
    """A gamble that cannot be undone. In state 0, action 0 pays 0.5 and stays.

    Action 1 pays 0, and leads to state 1 with the member's probability, from 0.1 to 0.9, or else
    to state 2. Neither can be left; state 1 pays 1 at every step, and state 2 pays 0.
    """
    members, _ = _sizes(members, 3, outcomes=4)
    lucky = _evenly_spaced(0.1, 0.9, members)
    probs = np.tile([1.0, 0.0], (members, 3, 2, 1))
    probs[:, 0, 1] = np.stack([lucky, 1 - lucky], axis=-1)
    next_state = np.array([[[0, 0], [1, 2]], [[1, 1], [1, 1]], [[2, 2], [2, 2]]])
    reward = np.array([[0.5, 0], [1, 1], [0, 0]])[..., None]
    return finite_class(from_branches(probs, next_state, reward), prior, names)


def _sizes(members: Any, states: Any, *, outcomes: int) -> tuple[int, int]:
    members = _checks.integer("members", members, 1, _limits.ENTRIES)
    states = _checks.integer("states", states, 2, _limits.ENTRIES)
    _limits.check_entries("with these members and states, the class", members, states, outcomes)
    _limits.check_memory("the class", 200 * members * states * outcomes, "use a smaller one")
    return members, states


def _evenly_spaced(low: float, high: float, number: int) -> Any:
    return np.linspace(low, high, number) if number > 1 else np.array([(low + high) / 2])


@kind
def standard_river_swim(*, episode_length: int | None = None) -> FiniteClass:
    """The six-state RiverSwim, as a class of one member. The run starts in state 0.

    Action 0 drifts one state down, and pays 0.005 in state 0. Action 1 swims, and pays 1 in state
    5. It goes down, stays or goes up with probabilities 0.05, 0.6 and 0.35; in state 0 with 0, 0.4
    and 0.6; and in state 5 with 0.4, 0.6 and 0.
    """
    swim = np.array([[0, 0.4, 0.6], *[[0.05, 0.6, 0.35]] * 4, [0.4, 0.6, 0]])
    probs = np.stack([np.tile([1, 0, 0], (6, 1)), swim], axis=1)[None]
    form = from_branches(probs, *_river_branches(6, drifting_pays=0.005))
    return finite_class(in_episodes(form, episode_length), None, None)


@kind
def one_best_arm(*, arms: int = 10, gap: float = 0.1, best: float = 0.5) -> FiniteClass:
    """Chapelle and Li's Bernoulli bandit: the last arm's mean is `best`, the others' `gap` less."""
    arms = _checks.integer("arms", arms, 2, 2**16)
    best = _checks.number("best", best, 0, 1)
    return bandits([best - _checks.number("gap", gap, 0, best)] * (arms - 1) + [best])


@kind
def deep_sea(
    *,
    size: int = 6,
    members: int | None = None,
    seed: int = 0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """A dive of `size` steps an episode, one row down and one column left or right at each.

    Going right costs 0.01 / `size`, and doing so at every step finds a treasure of 1. Which action
    goes right is drawn for each cell from `seed`. Member m swaps the actions of row i if bit i of m
    is set, so there can be 2^`size` members; by default there are that many, up to 64.
    """
    size = _checks.integer("size", size, 2, 30)
    members = min(2**size, 64) if members is None else members
    members = _checks.integer("members", members, 1, 2**size)
    row, column = np.tril_indices(size)
    _limits.check_entries("with this size and these members, the class", members, len(row), 16)
    drawn = _random.streams(_checks.integer("seed", seed, 0, 2**63 - 1), row, column)
    right = ((drawn % 2).astype(int) ^ np.arange(members)[:, None] >> row & 1)[..., None] == [0, 1]

    sideways = np.stack([np.maximum(column - 1, 0), column + 1], axis=-1)
    below = ((row + 1) * (row + 2) // 2)[:, None] + sideways
    next_state = np.where(row[:, None] < size - 1, below, 0)[:, None]
    reward = np.outer((column == size - 1) - 0.01 / size, [0, 1])[:, None]
    form = from_branches(np.stack([~right, right], axis=-1).astype(float), next_state, reward)
    return finite_class(in_episodes(form, size), prior, names)


@kind
def echo(
    *,
    members: int = 6,
    noise: float = 0.3,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Repeat a coin, without knowing which. No fixed function of the last percept does well.

    Each step shows a fair coin. In member m, the action that equals the coin of m + 1 steps ago
    pays 1 with probability 1 − `noise`, and the other with probability `noise`. Coins before the
    first step count as 0.
    """
    lags = range(1, _checks.integer("members", members, 1, 12) + 1)
    noise = _checks.number("noise", noise, 0, 1)

    def step(lag: int, coins: int, action: int) -> StepOutcomes:
        pays = 1 - noise if action == coins >> (lag - 1) else noise
        for coin in (0, 1):
            for reward, prob in enumerate((1 - pays, pays)):
                yield prob / 2, coin, reward, (2 * coins + coin) % 2**lag

    return ExploredMembers(step, lags, start=0, actions=2).machines(prior, names)


@kind
def unlocking() -> EnvironmentClass:
    """The paper's infinite class, in which Thompson sampling explores for ever.

    Member 0 is ν_∞, with prior 1/2. Member k is ν_k, with prior 1 / (2k(k + 1)): from step k on,
    action 0 (α) opens a path to reward 1. Action 1 (β) pays 1/2. The percepts are the rewards.
    """
    return Unlocking()


class Unlocking(EnvironmentClass):
    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        """The members up to 20 past the plans' end. The rest act as ν_∞, and become one member."""
        last = max(reach.planned + 20, (_class.infinite_truth(truth, MOST_MEMBERS - 2) or 0) + 1)
        if last >= MOST_MEMBERS:
            raise InputError(
                f"unlocking keeps a member for each step of the run and its lookahead, here "
                f"{last + 1:,}, and the limit is {MOST_MEMBERS:,}; take fewer steps"
            )
        k = np.arange(1.0, last)
        prior = np.concatenate([[0.5], 1 / (2 * k * (k + 1)), [1 / (2 * last)]])
        switch_at = np.concatenate([[NEVER], k, [NEVER]])[:, None]
        locked = np.array([[1, 0], [2, 0], [0, 0], [4, 0], [4, 2]])
        unlocked = np.where(locked == 1, 3, locked)
        percept = np.array([[0, 1], [0, 0], [0, 0], [0, 0], [2, 0]])
        made = machines(
            np.broadcast_to(np.eye(3)[percept], (last + 1, 2, 5, 2, 3)),
            np.stack([locked, unlocked])[None, ..., None],
            [0, 0.5, 1],
            switch_at=switch_at,
            prior=prior,
        )
        lumped = {"members": last + 1, "prior_of_last": prior[-1]}
        return dataclasses.replace(
            made, recipe={"kind": "unlocking"}, labels={"action": "αβ"}, facts={"lumped": lumped}
        )


@kind
def tiger(
    *,
    members: int = 4,
    rewards_seen: bool = True,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The tiger problem with unknown hearing, from 0.75 to 0.95; 0.85 if there is one member.

    Action 0 listens, costs 1, and names the tiger's door with the member's probability. Actions 1
    and 2 open a door, which pays 10, or −100 if the tiger is there. Then it hides afresh.
    """
    members = _checks.integer("members", members, 1, 4096)
    hearing = _evenly_spaced(0.75, 0.95, members)[:, None, None]
    transitions = np.full((1, 2, 3, 2), 0.5)
    transitions[0, :, 0] = np.eye(2)
    observations = np.full((len(hearing), 3, 2, 2), 0.5)
    observations[:, 0] = np.where(np.eye(2), hearing, 1 - hearing)
    rewards = [[[-1, -100, 10], [-1, 10, -100]]]
    made = pomdps(
        transitions, observations, rewards, rewards_seen=rewards_seen, prior=prior, names=names
    )
    labels = {"action": ["listen", "open left", "open right"], "observation": ["left", "right"]}
    labels["state"] = ["tiger left", "tiger right"]
    return dataclasses.replace(made, labels=labels)


@kind
def heaven_hell(
    *,
    members: int = 4,
    length: int = 2,
    rewards_seen: bool = True,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Two gates, and a priest who may lie about which is heaven's.

    The run starts at the gates, at one end of a corridor; the priest is `length` steps away at the
    other. Actions 0 and 1 walk to and from him. He names heaven's gate with the member's
    probability, from 0 to 1, each time the walker arrives or stays. Actions 2 and 3, at the gates,
    enter the left or the right one: heaven pays 1, hell −1, and heaven is then placed afresh.
    """
    honesty = _evenly_spaced(0, 1, _checks.integer("members", members, 1, 4096))[:, None, None]
    cells = _checks.integer("length", length, 1, 30) + 1
    cell = np.arange(cells)
    side = np.eye(2)
    walks = [np.minimum(cell + 1, cells - 1), np.maximum(cell - 1, 0), cell, cell]
    transitions = np.stack([np.kron(np.eye(cells)[to], side) for to in walks], axis=1)
    transitions[:2, 2:, :2] = 0.5  # a state is 2 × cell + heaven's side
    rewards = np.zeros((2 * cells, 4))
    rewards[:2, 2:] = 2 * side - 1
    observations = np.zeros((len(honesty), 4, 2 * cells, 3))
    observations[..., :-2, 0] = 1
    observations[..., -2:, 1:] = np.where(side, honesty, 1 - honesty)[:, None]
    made = pomdps(
        transitions[None],
        observations,
        rewards[None],
        np.repeat(np.eye(1, cells), 2) / 2,
        rewards_seen=rewards_seen,
        prior=prior,
        names=names,
    )
    actions = ["to priest", "to gates", "left gate", "right gate"]
    labels = {"action": actions, "observation": ["nothing", "left", "right"]}
    labels["state"] = [
        f"{place}, heaven {gate}" for place in range(cells) for gate in ("left", "right")
    ]
    return dataclasses.replace(made, labels=labels)
