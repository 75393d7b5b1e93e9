"""Exponentials, logarithms and polynomials."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._core._records import Array
from gril_jax._core._vectors import computed_once, larger, on_cpu

_EXP = [1 / math.factorial(k) for k in range(13)]
_ATANH = [1 / k for k in range(1, 23, 2)]
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)


def from_top(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """`logs` less their maximum, or NaN if all are −∞."""
    tops = logs = computed_once(logs)
    if on_cpu() and len(logs) % 16 == 0 and 16 < len(logs) <= 256:  # compare a vector at a time
        tops = functools.reduce(larger, logs.reshape(-1, 16))
    return logs - computed_once(jnp.max(computed_once(tops)))


def exponential(logs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp of numbers up to 0. What would underflow is 0 at once, since a CPU computes it slowly."""
    about = np.finfo(logs.dtype)
    least = math.ceil(math.log(about.tiny)) + 1
    if not on_cpu():
        return jnp.where(logs < least, 0, jnp.exp(jnp.where(logs < least, 0, logs)))
    # 2ⁿ times a short series, which needs no division. The bits of 2ⁿ are all 0 at `least` − 2.
    logs, word = jnp.where(logs < least, least - 2, logs), np.dtype(f"uint{about.bits}").type
    rounding = 1.5 * 2**about.nmant + about.maxexp - 1
    bits = (logs * (1 / math.log(2)) + rounding).view(word)  # it ends in the exponent of 2ⁿ
    n = (bits | word(2 ** (about.bits - 2))).view(logs.dtype) - rounding  # which XLA cannot cancel
    series = polynomial(_EXP[: 13 if about.bits == 64 else 7], logs - n * math.log(2))
    return series * (bits << about.nmant).view(logs.dtype)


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
