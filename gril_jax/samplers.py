"""Draws for agents. Each takes any JAX key, and is made to be mapped over many runs."""

import jax.numpy as jnp
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array
from gril_jax._base._checks import check_shape
from gril_jax._fast import _gamma
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import from_top
from gril_jax._fast._weighted import draw_member

__all__ = ["categorical", "dirichlet", "gamma"]


def categorical(key: Key, log_weights: Float[Array, " K"]) -> Int[Array, ""]:
    """An index, in proportion to exp(`log_weights`). One of weight 0 is never drawn."""
    check_shape("log_weights", logs := jnp.asarray(log_weights, float), (None,))
    return draw_member(key, from_top(logs))


def gamma(key: Key, shape: Float[Array, "*K"]) -> Float[Array, "*K"]:
    """A Gamma draw of scale 1 for each entry of `shape`, to float32's precision."""
    return jnp.exp(_gamma.log_gammas(key, jnp.asarray(shape)).astype(float))


def dirichlet(key: Key, concentration: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    """A distribution for each row. With K = 2, its entries are Beta draws."""
    check_shape("concentration", rows := jnp.asarray(concentration), (..., None))
    return _gamma.dirichlet(key, rows)
