"""Pure functions for one run, which work in your own `jit`, `vmap`, `scan` and `grad`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Real, pick
from gril_jax._base._checks import check_shape
from gril_jax._base._errors import InputError

if TYPE_CHECKING:
    from gril_jax._simulate import interaction


def bayes_update(
    log_weights: Float[Array, " M"], log_likelihood: Float[Array, " M"]
) -> Float[Array, " M"]:
    """log w(ν | h e), normalised, from log w(ν | h) up to a constant and log ν(e | h).

    A refuted member has −∞. If all are refuted, all are NaN.
    """
    prior, likelihood = jnp.asarray(log_weights), jnp.asarray(log_likelihood)
    check_shape("log_weights", prior, (None,))
    check_shape("log_likelihood", likelihood, prior.shape)
    return jax.nn.log_softmax(prior + likelihood)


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


__all__ = ["Mdp", "backup", "backward_induction", "bayes_update", "interaction"]


def __getattr__(name: str) -> Any:
    if name == "interaction":  # imported late, since it needs the agents, which import this package
        return import_module("gril_jax._simulate").interaction
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
