"""Exponentials, logarithms and polynomials."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._numerics._records import Array
from gril_jax._numerics._tunable import tunable


@tunable
def from_top(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    return logs - jnp.max(logs)


def exponential(logs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp, giving 0 for what would underflow without computing it, which a CPU does slowly."""
    least = math.ceil(math.log(np.finfo(logs.dtype).tiny)) + 1
    return jnp.where(logs < least, 0, jnp.exp(jnp.where(logs < least, 0, logs)))


def log_prior(prior: Float[Array, " M"]) -> Float[Array, " M"]:
    """log, also of weights below 2⁻¹⁰²², which XLA's arithmetic takes for 0."""
    prior = jnp.asarray(prior, float)
    about = jnp.finfo(prior.dtype)
    multiple = lax.bitcast_convert_type(prior, f"int{about.bits}").astype(float)
    tiny = jnp.log(jnp.maximum(multiple, 0)) + math.log(about.smallest_subnormal)
    return jnp.where(prior >= about.tiny, jnp.log(prior), tiny)


def polynomial(coefficients: list[float], x: Array) -> Array | float:
    first, *rest = coefficients
    return first + x * polynomial(rest, x) if rest else first
