"""The Bellman backup, and backward induction. Values are normalised: λ_t = γ_t / Γ_t."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from gril_jax._core._checks import check_shape
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array, Real, pick


class Mdp(NamedTuple):
    """An MDP as sparse rows: each of S states and A actions leads to one of B branches."""

    probs: Float[Array, "*rows B"]
    next_state: Int[Array, "*rows B"]
    reward: Float[Array, "*rows B"]


def backup(mdp: Mdp, value: Float[Array, " S"], weight: Real) -> Float[Array, "S A"]:
    """Normalised Q_t from V_{t+1}, where `weight` is λ_t. A `next_state` out of range gives NaN."""
    mdp, value = _checked(mdp), jnp.asarray(value)
    check_shape("value", value, mdp.probs.shape[:1])
    check_shape("weight", jnp.asarray(weight), ())
    within = jnp.all((mdp.next_state >= 0) & (mdp.next_state < len(value)), axis=-1)
    return jnp.where(within, one_step(mdp, value, weight, 1 - weight), jnp.nan)


def backward_induction(mdp: Mdp, weights: Float[Array, " T"]) -> Float[Array, "T S A"]:
    """Normalised Q_1, ..., Q_T from λ_1, ..., λ_T, with V = 0 after them."""
    mdp, weights = _checked(mdp), jnp.asarray(weights)
    check_shape("weights", weights, (None,))

    def back(value: jax.Array, weight: Real) -> tuple[jax.Array, Array]:
        q = backup(mdp, value, weight)
        return jnp.max(q, axis=-1), q

    last = jnp.zeros(len(mdp.probs), jnp.result_type(mdp.probs, mdp.reward, weights, float))
    return lax.scan(back, last, weights, reverse=True)[1]


def one_step(mdp: Mdp, value: Float[Array, " S"], now: Real, later: Real) -> jax.Array:
    """E[`now` × reward + `later` × `value` of the next state], for any rows of an MDP."""
    return jnp.sum(mdp.probs * (now * mdp.reward + later * pick(value, mdp.next_state)), axis=-1)


def _checked(mdp: Mdp) -> Mdp:
    probs, next_state, reward = map(jnp.asarray, mdp)
    check_shape("probs", probs, (None, None, None))
    check_shape("next_state", next_state, probs.shape)
    check_shape("reward", reward, probs.shape)
    if not jnp.issubdtype(next_state.dtype, jnp.integer):
        raise InputError(f"next_state has the type {next_state.dtype}; it must hold integers")
    return Mdp(probs, next_state, reward)
