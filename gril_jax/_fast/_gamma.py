"""Gamma and Dirichlet draws, by rejection, after Marsaglia and Tsang (2000).

Their law is exact but for float32 rounding and events of probability below 2⁻³¹: if all attempts
fail, a draw is its shape − 1/3. `by_all_attempts` is the plain version of the two ways to retry.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, UInt32

from gril_jax._base._arrays import Array, pick
from gril_jax._compiling._devices import on_gpu
from gril_jax._fast._elementary import exponential, polynomial
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._random import Halves, Key, box_muller, halves, units_of
from gril_jax._fast._vectors import across

_ATTEMPTS = 8
_MOST_TOGETHER, _GROUP = 128, 16  # draws of one run that share their rounds
_LOG_REMAINDER = [(-1) ** (k + 1) / k for k in range(4, 14)]


def gammas(key: Key, shape: Float[Array, " K"]) -> Float[Array, " K"]:
    """A Gamma draw of scale 1 for each `shape`, which must be at least 1."""
    return runs_last(accepted)(halves(key), shape.astype(jnp.float32))


def log_gammas(key: Key, shape: Float[Array, "*K"]) -> Float[Array, "*K"]:
    """The logs of Gamma draws, for any `shape` above 0. Small shapes' draws would underflow."""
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
    place = np.arange(len(shape), dtype=np.uint32)[:, None]
    draws = shape - 1 / 3
    for j in reversed(range(_ATTEMPTS)):
        tried = _attempt(units_of(key, place + j * len(shape)), shape, _accepts)
        draws = jnp.where(tried < 0, draws, tried)
    return draws


def accepted(key: Halves, shape: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """The draws of `by_all_attempts`, of which only those that failed are tried again."""
    if on_gpu():
        return _by_masks(key, shape)
    size, runs = shape.shape
    if size <= _MOST_TOGETHER:
        return _in_rounds(key, shape, np.zeros(1, np.uint32), 1, size)
    padded = jnp.pad(shape, ((0, -size % _GROUP), (0, 0)), constant_values=1)
    groups = len(padded) // _GROUP
    first = jnp.repeat(jnp.arange(groups, dtype=jnp.uint32), runs)
    draws = _in_rounds(jnp.tile(key, (1, groups)), padded.reshape(_GROUP, -1), first, groups, size)
    return draws.reshape(-1, runs)[:size]


def _by_masks(key: Halves, shape: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """Attempt every draw. A word marks the failures among 32, and each round retries its first."""
    size, runs = shape.shape
    place = np.arange(size, dtype=np.uint32)[:, None]
    lane = np.arange(runs, dtype=np.int32)[None]
    draws = lax.optimization_barrier(_attempt(units_of(key, place), shape, _accepts))
    marks = (draws < 0).astype(jnp.uint32) << place % 32
    failed = jnp.stack([sum(jnp.unstack(marks[i : i + 32])) for i in range(0, size, 32)])

    def again(carry: _Retries) -> _Retries:
        draws, failed, attempt = carry
        lowest_mark = lax.population_count(~failed & failed - 1)
        row = jnp.minimum(place[::32] + lowest_mark, size - 1)
        at = row.astype(jnp.int32) * runs + lane
        wanted = pick(shape.ravel(), at)
        tried = _attempt(units_of(key, row + attempt * size), wanted, _accepts)
        tried = jnp.where((tried < 0) & (attempt == _ATTEMPTS - 1), wanted - 1 / 3, tried)
        at = jnp.where(failed > 0, at, size * runs)
        draws = jnp.asarray(draws).at[at].set(tried, mode="drop", unique_indices=True)
        failed = jnp.where(tried < 0, failed, failed & failed - (failed > 0).astype(jnp.uint32))
        return _Retries(draws, failed, jnp.where(tried < 0, attempt + 1, 1))

    start = _Retries(draws.ravel(), failed, jnp.ones_like(failed))
    return lax.while_loop(lambda x: jnp.any(x.failed > 0), again, start).draws.reshape(size, runs)


class _Retries(NamedTuple):
    draws: Float[Array, " KN"]
    failed: UInt32[Array, "words N"]
    attempt: UInt32[Array, "words N"]  # the next one, for the first failure of each word


def _in_rounds(key: Halves, shape: Array, first: Array, apart: int, each: int) -> Array:
    """Attempt every draw with a quick test. Each later round retries one failure of each run.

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
        retried = jnp.where(original < 0, jnp.where(fresh < 0, lacking, fresh), original)
        draws = jnp.asarray(draws).at[at].set(retried, mode="drop")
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
    """Accept with chance exp(3d × r), where r is log(1 + y) less three terms of its series.

    Near 0, r is summed as a series, since the usual formula cancels badly for a large shape.
    """
    far = jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3))
    left = jnp.where(jnp.abs(y) < 0.25, y**4 * polynomial(_LOG_REMAINDER, y), far)
    return (y > -1) & (unit <= jnp.exp(3 * d * left))


def _surely_accepts(d: Array, y: Array, unit: Array) -> Array:
    """A quick test that implies `_accepts`: r ≥ −y⁴ / (4 min(1, 1 + y)), and exp(z) ≥ 1 + z."""
    return (1 - unit) * jnp.where(y < 0, 1 + y, 1) > 0.75 * d * y**4
