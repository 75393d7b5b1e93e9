"""Exponentials and logarithms, in forms that a CPU computes for a whole vector at once."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._arrays import Tensor

_ATANH = [1 / k for k in range(1, 23, 2)]
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)


def from_top(logs: Float[Tensor, " M"]) -> Float[Tensor, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    tops = logs = lax.optimization_barrier(logs)
    if len(logs) % 16 == 0 and 16 < len(logs) <= 256:  # rows are compared a vector at a time
        tops = functools.reduce(lambda a, b: jnp.where(a > b, a, b), logs.reshape(-1, 16))
    return logs - lax.optimization_barrier(jnp.max(lax.optimization_barrier(tops)))


def exponential(logs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """exp, giving 0 for what would underflow without computing it, which a CPU does slowly."""
    least = math.ceil(math.log(np.finfo(logs.dtype).tiny)) + 1
    return jnp.where(logs < least, 0, jnp.exp(jnp.where(logs < least, 0, logs)))


def logarithm(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The log of float64 probabilities: x is 2^e × m with m near 1, and log m is a short series."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    e = (bits - _ROOT_HALF) >> 52
    m = lax.bitcast_convert_type(bits - (e << 52), jnp.float64)
    s = (m - 1) / (m + 1)
    found = e.astype(jnp.int32).astype(x.dtype) * math.log(2) + 2 * s * polynomial(_ATANH, s * s)
    return jnp.where(x >= np.finfo(np.float64).tiny, found, -jnp.inf)


def log_prior(prior: Float[Tensor, " M"]) -> Float[Tensor, " M"]:
    """log, also of weights below 2⁻¹⁰²², which XLA's arithmetic takes for 0."""
    prior = jnp.asarray(prior, float)
    about = jnp.finfo(prior.dtype)
    multiple = lax.bitcast_convert_type(prior, f"int{about.bits}").astype(float)
    tiny = jnp.log(jnp.maximum(multiple, 0)) + math.log(about.smallest_subnormal)
    return jnp.where(prior >= about.tiny, jnp.log(prior), tiny)


def polynomial(coefficients: list[float], x: Tensor) -> Tensor:
    first, *rest = coefficients
    return first + x * polynomial(rest, x) if rest else first
