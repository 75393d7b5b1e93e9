"""Bayes' rule over the members of a class."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from gril_jax._core._checks import check_shape
from gril_jax._core._records import Array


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
