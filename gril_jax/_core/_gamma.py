"""Gamma, Beta and Dirichlet draws, by Marsaglia and Tsang's rejection method (2000).

The law is exact but for float32 rounding, and for events of probability below 2⁻³¹. One of those is
that all of a draw's attempts fail, each with a chance below 0.049; it then gives its shape − 1/3.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._core._draws import Halves, box_muller, units_of
from gril_jax._core._elementary import exponential, polynomial
from gril_jax._core._records import Array
from gril_jax._core._streams import Key, halves
from gril_jax._core._vectors import across, computed_once, on_cpu, runs_last

_ATTEMPTS = 8
_MOST_TOGETHER, _GROUP = 128, 16  # draws of one run that share their rounds
_LOG_REMAINDER = [(-1) ** (k + 1) / k for k in range(4, 14)]


def gammas(key: Key, shape: Float[Array, " K"]) -> Float[Array, " K"]:
    """A Gamma draw of scale 1 for each `shape`, which must be at least 1."""
    return runs_last(accepted)(halves(key), shape.astype(jnp.float32))


def log_gammas(key: Key, shape: Float[Array, "*K"]) -> Float[Array, "*K"]:
    """Their logarithms, for any `shape` above 0. The draws of a small one would underflow."""
    flat = shape.astype(jnp.float32).ravel()
    draws, shrink = runs_last(_boosted)(halves(key), flat)
    return (jnp.log(draws) + shrink).reshape(shape.shape)


def dirichlet(key: Key, concentration: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    """A distribution for each row. With K = 2, its entries are Beta draws."""
    rows = concentration.astype(jnp.float32).reshape(-1, concentration.shape[-1])
    return runs_last(_dirichlet)(halves(key), rows).reshape(concentration.shape)


def _dirichlet(key: Halves, rows: Float[Array, "R K N"]) -> Float[Array, "R K N"]:
    draws, shrink = (x.reshape(rows.shape) for x in _boosted(key, rows.reshape(-1, rows.shape[-1])))
    top = computed_once(across(jnp.maximum, shrink, 1))
    weights = computed_once(draws * exponential(shrink - top)).astype(float)
    return weights * computed_once(1 / across(jnp.add, weights, 1))


def _boosted(key: Halves, shape: Float[Array, "K N"]) -> tuple[Array, Array]:
    """Gamma(a) = Gamma(a + 1) × U^(1/a). For a below 1: the first factor, and the second's log."""
    key, shape = computed_once((key, shape))
    unit = next(units_of(key, ~np.arange(len(shape), dtype=np.uint32)[:, None]))
    shrink = jnp.where(shape < 1, jnp.log(unit) / shape, 0)
    return accepted(key, shape + (shape < 1)), computed_once(shrink)


def by_all_attempts(key: Halves, shape: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """Each draw's first attempt that is accepted. Attempt j of draw i has the number i + j K."""
    place, draws = np.arange(len(shape), dtype=np.uint32)[:, None], shape - 1 / 3
    for j in reversed(range(_ATTEMPTS)):
        tried = _attempt(units_of(key, place + j * len(shape)), shape, _accepts)
        draws = jnp.where(tried < 0, draws, tried)
    return draws


def accepted(key: Halves, shape: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """The same draws. A CPU takes them in rounds, and cuts a long row into groups."""
    if not on_cpu():  # a GPU would wait for the host at each round
        return by_all_attempts(key, shape)
    size, runs = shape.shape
    if size <= _MOST_TOGETHER:
        return _in_rounds(key, shape, np.zeros(1, np.uint32), 1, size)
    padded = jnp.pad(shape, ((0, -size % _GROUP), (0, 0)), constant_values=1)
    groups = len(padded) // _GROUP
    first = jnp.repeat(jnp.arange(groups, dtype=jnp.uint32), runs)
    draws = _in_rounds(jnp.tile(key, (1, groups)), padded.reshape(_GROUP, -1), first, groups, size)
    return draws.reshape(-1, runs)[:size]


def _in_rounds(key: Halves, shape: Array, first: Array, apart: int, each: int) -> Array:
    """Try all once, by a quick test. Few fail, so each later round takes just one of each column.

    Row i is draw `first` + i × `apart`, of `each`. One that waits for attempt j holds −j.
    """
    size, runs = shape.shape
    key, shape, first = computed_once((key, shape, first[None]))
    place = np.arange(size, dtype=np.int32)[:, None]

    def last_failure(draws: Array) -> Array:
        failed = jnp.where(draws.reshape(size, runs) < 0, place, -1)
        return across(jnp.maximum, failed, 0)[0]

    def again(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        draws, failed = carry
        at = jnp.where(failed < 0, size, failed) * runs + np.arange(runs, dtype=np.int32)
        waiting, wanted = (x.take(at[None], mode="clip") for x in (draws, shape.ravel()))
        attempts = jnp.vstack([0 * waiting, -waiting]).astype(jnp.uint32)
        numbers = first + apart * failed[None].astype(jnp.uint32) + each * attempts
        numbers, wanted, waiting = computed_once((numbers, wanted, waiting[0]))
        original, fresh = computed_once(_attempt(units_of(key, numbers), wanted, _accepts))
        lacking = jnp.where(waiting > 1 - _ATTEMPTS, waiting - 1, wanted[0] - 1 / 3)
        found = jnp.where(original < 0, jnp.where(fresh < 0, lacking, fresh), original)
        draws = jnp.asarray(draws).at[at].set(found, mode="drop")
        return draws, last_failure(draws)

    numbers = first + apart * place.astype(np.uint32)
    draws = computed_once(_attempt(units_of(key, numbers), shape, _surely_accepts)).ravel()
    start = draws, last_failure(draws)
    return lax.while_loop(lambda carry: jnp.any(carry[1] >= 0), again, start)[0].reshape(size, runs)


def _attempt(units: Iterator[Array], shape: Array, accepts: Callable[..., Array]) -> Array:
    """d (1 + y)³ for a normal y, or −1 if that is rejected."""
    d = shape - 1 / 3
    y = box_muller(units, 9 * d)
    return jnp.where(accepts(d, y, next(units)), d * (1 + y) ** 3, -1)


def _accepts(d: Array, y: Array, unit: Array) -> Array:
    """With chance exp(3d × what is left of log(1 + y) after three terms of its series).

    Near 0 that is summed, since the usual formula cancels badly for a large shape.
    """
    far = jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3))
    left = jnp.where(jnp.abs(y) < 0.25, y**4 * polynomial(_LOG_REMAINDER, y), far)
    return (y > -1) & (unit <= jnp.exp(3 * d * left))


def _surely_accepts(d: Array, y: Array, unit: Array) -> Array:
    """What is left is at least −y⁴ / (4 min(1, 1 + y)), and exp(z) is at least 1 + z."""
    return (1 - unit) * jnp.where(y < 0, 1 + y, 1) > 0.75 * d * y**4
