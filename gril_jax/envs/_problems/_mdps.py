"""Named classes of MDPs. In each, the members call for different policies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._numerics._records import Array, Real
from gril_jax._numerics._streams import Key
from gril_jax._support import _checks, _limits
from gril_jax.envs._builders._parametric import parametric
from gril_jax.envs._contracts._class import EnvironmentClass, FiniteClass, finite_class, kind
from gril_jax.envs._forms._mdps import Outcomes, from_branches, stack_mdps
from gril_jax.functional._bellman import Mdp

# The ranges of P(swimming loses a state) and P(swimming gains one).
_LEAST_CURRENT, _MOST_CURRENT = np.array([0.02, 0.05]), np.array([0.47, 0.5])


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
    grid = np.meshgrid(*map(evenly_spaced, _LEAST_CURRENT, _MOST_CURRENT, sizes))
    down, up = (axis.ravel() for axis in grid)
    probs = np.zeros((members, 1, 2, 3))
    probs[:, 0, 0, 0] = 1
    probs[:, 0, 1] = np.stack([down, 1 - down - up, up], axis=-1)
    return finite_class(from_branches(probs, *river_branches(states)), prior, names)


@kind
def random_river_swim(*, states: int = 6, particles: int = 64, moves: int = 5) -> EnvironmentClass:
    """`river_swim` with a continuous current, which is uniform over the range of that one's grid.

    It is a `parametric` family, whose `particles` and `moves` these are.
    """
    _, states = _sizes(1, states, outcomes=6)
    return parametric(_River(states), _Current(), particles=particles, moves=moves)


def river_branches(states: int, drifting_pays: float = 0.05) -> tuple[Array, Array]:
    """The next states of a river's three branches (down, stay, up), and its rewards."""
    reward = np.zeros((states, 2, 1))
    reward[0, 0], reward[-1, 1] = drifting_pays, 1
    return np.clip(np.arange(states)[:, None, None] + [-1, 0, 1], 0, states - 1), reward


@dataclass(frozen=True)
class _River:
    states: int

    def __call__(self, current: Float[Array, " 2"]) -> Mdp:
        down, up = current
        probs = jnp.array([[[1, 0, 0], [down, 1 - down - up, up]]])
        return Mdp(probs, *river_branches(self.states))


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
    slip = evenly_spaced(0.1, 0.9, members)[:, None, None, None]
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
    member, arm = np.ogrid[:members, : members + 1]
    outcomes = Outcomes(member, 0, arm, 0, np.where(arm == 0, safe, arm == member + 1), 1.0)
    return finite_class(stack_mdps(outcomes, (members, 1, members + 1), np.ones(1)), prior, names)


@kind
def trap(
    *, members: int = 2, prior: ArrayLike | None = None, names: Sequence[str] | None = None
) -> FiniteClass:
    """A gamble that cannot be undone. In state 0, action 0 pays 0.5 and stays.

    Action 1 pays 0, and leads to state 1 with the member's probability, from 0.1 to 0.9, or else
    to state 2. Neither can be left; state 1 pays 1 at every step, and state 2 pays 0.
    """
    members, _ = _sizes(members, 3, outcomes=4)
    lucky = evenly_spaced(0.1, 0.9, members)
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


def evenly_spaced(low: float, high: float, number: int) -> Any:
    return np.linspace(low, high, number) if number > 1 else np.array([(low + high) / 2])
