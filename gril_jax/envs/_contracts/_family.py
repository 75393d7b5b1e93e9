"""MDPs whose probabilities are a function of continuous parameters, under a prior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Float, Int

from gril_jax._numerics._records import Array, Flag, Index, Real, Record, flat_index, pick, static
from gril_jax._numerics._streams import Key
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._contracts._priors import Point, Theta, coordinates_of
from gril_jax.functional._bellman import Mdp


class Drawn(NamedTuple):
    """One draw from the prior: θ, its log-density, and its MDP."""

    theta: Theta
    log_prob: Float[Array, "..."]
    mdp: Mdp


class Law(Record):
    """A user's function from θ to an MDP, and their prior on θ."""

    model: Callable[[Theta], Mdp] = static()
    prior: Any = static()

    def draw(self, key: Key) -> Drawn:
        """Draw a truth from the prior."""
        theta = self.prior.sample(key)
        mdp = Mdp(*jnp.broadcast_arrays(*self.model(theta)))
        return Drawn(theta, jnp.sum(self.prior.log_prob(theta)), mdp)

    def sample(self, key: Key) -> Point:
        """Draw a particle from the prior."""
        return coordinates_of(self.prior).sample(key)

    def at(self, point: Point) -> tuple[Theta, Real]:
        """θ at `point`, and its log-density: −∞ outside the support or where it is unknown."""
        theta, density = coordinates_of(self.prior).at(point)
        return theta, jnp.where(jnp.isfinite(density), density, -jnp.inf)


class Family(Record):
    """A parametric family, with the settings of its particles.

    An outcome is a (next state, reward). Its probability is the sum of up to J branches of the
    user's model.
    """

    law: Law
    branches: Int[Array, "J S A B"]  # flat indices into the model's `probs`; its size means none
    next_state: Int[Array, "S A B"]
    reward: Float[Array, "S A B"]
    dimension: int = static()  # of a `Point`
    particles: int = static()
    moves: int = static()

    def mdp(self, theta: Theta) -> Mdp:
        probs = jnp.broadcast_arrays(*self.law.model(theta))[0].astype(float)
        merged = jnp.sum(pick(jnp.append(probs, 0), self.branches), axis=0)
        return Mdp(merged, self.next_state, self.reward)

    def outcome(self, state: Index, action: Index, percept: Percept) -> tuple[Index, Flag]:
        """The percept's flat index into [S, A, B], and whether the family lists it at all."""
        after, reward = (pick(x, state, action) for x in (self.next_state, self.reward))
        fits = (after == percept.observation) & (reward == percept.reward)
        return flat_index(self.reward.shape, state, action, jnp.argmax(fits)), jnp.any(fits)
