"""A parametric family of MDPs, and the prior on its parameter.

Sparse priors have much of their mass where float64 cannot tell θ from the edge of its support.
So Dirichlet, Beta and Gamma densities are written in logits and logs, and never pass through θ.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real, flat_index, pick
from gril_jax._base._records import Record, static
from gril_jax._fast._random import Key
from gril_jax.envs._forms._model import Percept
from gril_jax.functional import Mdp

Theta: TypeAlias = Any  # an array of real numbers, or a pytree of them
Position: TypeAlias = Float[Array, " D"]  # θ as the coordinates in which particles move

_TINY = np.finfo(float).tiny
_BELOW_ONE = 1 - np.finfo(float).eps


def _coordinates(prior: Any) -> "_Plain | _Unconstrained | _Dirichlet | _Gamma":
    """The coordinates in which particles move. Each kind has `sample` and `at`, as `Law` has."""
    numpyro = sys.modules.get("numpyro.distributions")
    if numpyro is None or not isinstance(prior, numpyro.Distribution):
        return _Plain(prior)
    base = prior
    while type(base) in (numpyro.Independent, numpyro.ExpandedDistribution):
        base = base.base_dist

    def whole(parameter: Any) -> Array:
        return jnp.broadcast_to(jnp.asarray(parameter, float), prior.shape())

    if type(base) is numpyro.Dirichlet:
        return _Dirichlet(whole(base.concentration))
    if type(base) in (numpyro.Beta, numpyro.BetaProportion):
        return _Beta(jnp.stack([whole(base.concentration1), whole(base.concentration0)], axis=-1))
    if type(base) in (numpyro.Gamma, numpyro.Chi2):
        return _Gamma(whole(base.concentration), whole(base.rate))
    return _Unconstrained(prior, numpyro.biject_to(prior.support))


@dataclass
class _Plain:
    """The coordinates are θ itself, flattened."""

    prior: Any

    def sample(self, key: Key) -> Position:
        return jnp.asarray(ravel_pytree(self.prior.sample(key))[0], float)

    def at(self, point: Position) -> tuple[Theta, Real]:
        shapes = jax.eval_shape(self.prior.sample, jax.random.key(0))
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)
        theta = ravel_pytree(blank)[1](jnp.asarray(point))
        return theta, jnp.sum(self.prior.log_prob(theta)).astype(float)


@dataclass
class _Unconstrained:
    """NumPyro's bijection from ℝ^D. The density is unknown where that clips or rounds θ."""

    prior: Any
    onto: Any

    def sample(self, key: Key) -> Position:
        return jnp.ravel(self.onto.inv(self.prior.sample(key))).astype(float)

    def at(self, point: Position) -> tuple[Theta, Real]:
        free = point.reshape(self.onto.inverse_shape(self.prior.shape()))
        theta = self.onto(free)
        stretch = jnp.sum(self.onto.log_abs_det_jacobian(free, theta))
        beyond = 1.01 * free  # test just outside, since the clipping point itself maps back exactly
        back = self.onto.inv(lax.optimization_barrier(self.onto(beyond)))
        known = jnp.all(jnp.abs(back - beyond) <= 1e-4 * (1 + jnp.abs(beyond)))
        return theta, jnp.where(known, jnp.sum(self.prior.log_prob(theta)) + stretch, jnp.nan)


@dataclass
class _Dirichlet:
    """Stick-breaking logits. Piece k's share of what is left is Beta(α_k, Σ_{j>k} α_j)."""

    alpha: Float[Array, "*rows K"]

    def sample(self, key: Key) -> Position:
        logs = jax.random.loggamma(key, self.alpha)
        later = lax.cumlogsumexp(logs[..., 1:], logs.ndim - 1, reverse=True)
        return jnp.ravel(logs[..., :-1] - later)

    def at(self, point: Position) -> tuple[Theta, Real]:
        own = self.alpha[..., :-1]
        later = lax.cumsum(jnp.asarray(self.alpha[..., 1:]), own.ndim - 1, reverse=True)
        taken, left = (jax.nn.log_sigmoid(x.reshape(own.shape)) for x in (point, -point))
        none = jnp.zeros((*own.shape[:-1], 1))
        logs = jnp.append(taken, none, -1) + jnp.append(none, jnp.cumsum(left, -1), -1)
        return jnp.clip(jnp.exp(logs), _TINY, _BELOW_ONE), jnp.sum(own * taken + later * left)


class _Beta(_Dirichlet):
    """The first piece of a Dirichlet with two."""

    def at(self, point: Position) -> tuple[Theta, Real]:
        pieces, density = super().at(point)
        return pieces[..., 0], density


@dataclass
class _Gamma:
    """The coordinates are log θ."""

    shape: Float[Array, "*rows"]
    rate: Float[Array, "*rows"]

    def sample(self, key: Key) -> Position:
        return jnp.ravel(jax.random.loggamma(key, self.shape) - jnp.log(self.rate))

    def at(self, point: Position) -> tuple[Theta, Real]:
        logs = point.reshape(self.shape.shape)
        theta = jnp.maximum(jnp.exp(logs), _TINY)
        return theta, jnp.sum(self.shape * logs - self.rate * theta)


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

    def sample(self, key: Key) -> Position:
        """Draw a particle from the prior."""
        return _coordinates(self.prior).sample(key)

    def at(self, point: Position) -> tuple[Theta, Real]:
        """θ at `point`, and the point's log-density up to a constant: −∞ if it is 0 or unknown."""
        theta, density = _coordinates(self.prior).at(point)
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
    dimension: int = static()  # of a `Position`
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
