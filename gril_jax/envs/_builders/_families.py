"""Random families: each run draws its own truth from a continuous prior."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt64

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._gamma import dirichlet
from gril_jax._numerics._records import Array
from gril_jax._numerics._streams import Purpose, key_for, split
from gril_jax._support import _checks, _limits
from gril_jax.envs._builders._mdps import in_episodes
from gril_jax.envs._contracts._class import EnvironmentClass, FamilyPrior, RandomFamily, kind
from gril_jax.envs._forms._mdps import Mdps, from_branches


@kind
def random_bandits(arms: int, *, alpha: float = 1.0, beta: float = 1.0) -> EnvironmentClass:
    """Bernoulli bandits. Each run draws every arm's mean from Beta(`alpha`, `beta`)."""
    arms = _checks.integer("arms", arms, 1, 2**16)
    return _family(1, arms, 1.0, _checks.shape("alpha", alpha), _checks.shape("beta", beta), None)


@kind
def random_mdps(
    states: int,
    actions: int,
    *,
    concentration: float | None = None,
    episode_length: int | None = None,
) -> EnvironmentClass:
    """Each run draws an MDP, and starts in state 0.

    Args:
        states: how many.
        actions: how many. Each pays 1 or 0, with a mean that is drawn uniformly for each state.
        concentration: each row of transitions is Dirichlet with this in every entry; by default
            1 / `states`. That is `Psrl`'s default prior.
        episode_length: as in `mdps`.
    """
    states = _checks.integer("states", states, 1, 2**10)
    actions = _checks.integer("actions", actions, 1, 2**16)
    weight = 1 / states if concentration is None else _checks.shape("concentration", concentration)
    return _family(states, actions, weight, 1.0, 1.0, episode_length)


def _family(
    states: int, actions: int, weight: float, alpha: float, beta: float, length: int | None
) -> EnvironmentClass:
    _limits.check_entries("a few hundred runs' truths", 256, states, actions, 2 * states)
    outcome = np.arange(2 * states)  # 2 × the next state + the reward
    even = np.full((1, states, actions, len(outcome)), 1 / len(outcome))
    layout = in_episodes(from_branches(even, outcome // 2, outcome % 2), length)
    moves = np.full((states, actions, states), weight)
    rewards = np.tile([beta, alpha], (states, actions, 1))
    draw = partial(_draw, layout, moves, rewards)
    return RandomFamily.of(layout, sampler=draw, stated=FamilyPrior(alpha, beta, weight))


def _draw(layout: Mdps, moves: Array, rewards: Array, streams: Array) -> Mdps:
    return layout.with_members(np.asarray(_outcome_probs(moves, rewards, streams)))


@jit
@partial(jax.vmap, in_axes=(None, None, 0))
def _outcome_probs(
    moves: Float[Array, "S A S"], rewards: Float[Array, "S A 2"], stream: UInt64[Array, ""]
) -> Float[Array, "1 S A SS"]:
    """One run's MDP, drawn from Dirichlet priors on the next state and on the reward."""
    key = key_for(stream, Purpose.TRUTH, 0)
    after, paid = dirichlet(split(key, 0), moves), dirichlet(split(key, 1), rewards)
    joint = after[..., None] * paid[:, :, None]
    return jnp.reshape(joint, (1, *moves.shape[:2], -1))
