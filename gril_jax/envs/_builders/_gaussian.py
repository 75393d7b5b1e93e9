"""Bandits with Gaussian rewards: a finite class, independent arms, and linear ones."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, UInt64
from numpy.typing import ArrayLike

from gril_jax._numerics._compiling import QUICK, jit
from gril_jax._numerics._draws import normal
from gril_jax._numerics._records import Array
from gril_jax._numerics._streams import Purpose, key_for
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.envs._contracts._class import (
    EnvironmentClass,
    FamilyPrior,
    FiniteClass,
    RandomFamily,
    finite_class,
    kind,
)
from gril_jax.envs._forms._arms import Arms, FixedArms, FreshArms, LinearArms


@kind
def gaussian_bandits(
    means: ArrayLike,
    *,
    noise: float = 1.0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """In member m, arm a pays `means[m][a]` plus Gaussian noise.

    Args:
        means: `[M, A]`, or `[A]` for one member.
        noise: its standard deviation.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    table = np.atleast_2d(_checks.locations("means", means, "M A", "A"))
    model = FixedArms(np.float64(_checks.spread("noise", noise)), table, table.max(axis=1))
    return finite_class(model, prior, names)


@kind
def random_gaussian_bandits(
    arms: int, *, mean: float = 0.0, scale: float = 1.0, noise: float = 1.0
) -> EnvironmentClass:
    """Each run draws every arm's mean from N(`mean`, `scale`²). Rewards have Gaussian `noise`."""
    arms = _checks.integer("arms", arms, 1, 2**16)
    mean, scale = _checks.location("mean", mean), _checks.spread("scale", scale)
    deviation = np.float64(_checks.spread("noise", noise))

    def truths(draws: Array) -> Arms:
        means = mean + scale * draws
        return FixedArms(deviation, means, means.max(axis=1))

    return _family(truths, arms, mean, scale)


@kind
def linear_bandits(
    features: ArrayLike | None = None,
    *,
    arms: int | None = None,
    dimension: int | None = None,
    scale: float = 1.0,
    noise: float = 1.0,
) -> EnvironmentClass:
    """Each run draws θ from N(0, `scale`² I), and an arm with features x pays x·θ plus noise.

    Args:
        features: `[A, D]`, the same at every step.
        arms: in place of that, so many arms,
        dimension: whose D features are drawn from N(0, I/D) afresh at each step.
        scale: of θ.
        noise: the standard deviation of the Gaussian noise.
    """
    if not (arms is None) == (dimension is None) == (features is not None):
        raise InputError("give either features, or arms and dimension")
    scale, deviation = _checks.spread("scale", scale), np.float64(_checks.spread("noise", noise))
    if features is None:
        count = _checks.integer("arms", arms, 1, 2**16)
        size = _checks.integer("dimension", dimension, 1, 2**16)
        _limits.check_entries("a few hundred runs' features", 256, count, size)
        return _family(lambda draws: FreshArms(deviation, scale * draws, count), size, 0.0, scale)
    table = _checks.locations("features", features, "A D")

    def truths(draws: Array) -> Arms:
        # BLAS's rounding would depend on the number of runs.
        means = np.einsum("md,ad->ma", scale * draws, table)
        return LinearArms(deviation, means, means.max(axis=1), table)

    return _family(truths, table.shape[1], 0.0, scale)


def _family(
    truths: Callable[[Float[np.ndarray, "M K"]], Arms], size: int, mean: float, scale: float
) -> EnvironmentClass:
    """`truths` makes M truths from `size` standard normal draws for each."""
    return RandomFamily.of(
        truths(np.zeros((1, size))),
        sampler=lambda streams: truths(np.asarray(_normals(streams, size))),
        stated=FamilyPrior(mean=mean, scale=scale),
    )


@partial(jit, tuning=QUICK, static_argnums=1)
@partial(jax.vmap, in_axes=(0, None))
def _normals(stream: UInt64[Array, ""], size: int) -> Float[Array, " K"]:
    return normal(key_for(stream, Purpose.TRUTH, 0), (size,))
