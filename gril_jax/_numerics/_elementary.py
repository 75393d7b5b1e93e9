"""Exponentials, logarithms and polynomials."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._numerics._records import Array
from gril_jax._numerics._tunable import tunable

_ATANH = [1 / k for k in range(1, 23, 2)]
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)


@tunable
def from_top(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    return logs - jnp.max(logs)


@tunable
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


def logarithm(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The log of float64 probabilities: x is 2^e × m with m near 1, and log m is a short series."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    e = (bits - _ROOT_HALF) >> 52
    m = lax.bitcast_convert_type(bits - (e << 52), jnp.float64)
    s = (m - 1) / (m + 1)
    found = e.astype(jnp.int32).astype(x.dtype) * math.log(2) + 2 * s * polynomial(_ATANH, s * s)
    return jnp.where(x >= np.finfo(np.float64).tiny, found, -jnp.inf)
