"""`jnp.exp` and `jnp.log` for probabilities, as short series that a CPU computes in vectors."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._base._arrays import Array
from gril_jax._compiling._devices import on_gpu
from gril_jax._fast._lanes import computed_once

_EXP = [1 / math.factorial(k) for k in range(13)]
_ATANH = [1 / k for k in range(1, 23, 2)]
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)


def exponential(logs: Float[Array, "*shape"], cut: float = -math.inf) -> Float[Array, "*shape"]:
    """exp of numbers up to 0. It is 0 below `cut`, and where it would underflow, which is slow."""
    about = np.finfo(logs.dtype)
    least = math.ceil(math.log(about.tiny)) + 1
    zero = logs < max(least, cut)
    word = np.dtype(f"uint{about.bits}").type
    if on_gpu():
        return jnp.where(zero, 0, jnp.exp(jnp.where(zero, 0, logs)))
    # 2ⁿ times a short series, which needs no division. The bits of 2ⁿ are all 0 at `least` − 2.
    logs = jnp.where(zero, least - 2, logs)
    rounding = 1.5 * 2**about.nmant + about.maxexp - 1
    bits = (logs * (1 / math.log(2)) + rounding).view(word)  # it ends in the exponent of 2ⁿ
    n = (bits | word(2 ** (about.bits - 2))).view(logs.dtype) - rounding  # which XLA cannot cancel
    series = polynomial(_EXP[: 13 if about.bits == 64 else 7], logs - n * math.log(2))
    return series * (bits << about.nmant).view(logs.dtype)


def log_prior(prior: Float[Array, " M"]) -> Float[Array, " M"]:
    """The log of each weight, even of one below 2⁻¹⁰²², which XLA's arithmetic takes for 0."""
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
    logs = e.astype(jnp.int32).astype(x.dtype) * math.log(2) + 2 * s * polynomial(_ATANH, s * s)
    return jnp.where(x >= np.finfo(np.float64).tiny, logs, -jnp.inf)


def log_of_costly(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`logarithm`, whose series would otherwise compute `x` again for each of its terms."""
    return logarithm(computed_once(x))
