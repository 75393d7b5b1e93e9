"""Bandits with Gaussian rewards, and linear ones."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt64
from numpy.typing import ArrayLike

from gril_jax._core import _checks, _limits
from gril_jax._core._compiling import QUICK, jit
from gril_jax._core._errors import InputError
from gril_jax._core._random import Key, Purpose, key_for, normal, normals, split
from gril_jax._core._records import Array, Index, Indices, Real, pick, size_along, static
from gril_jax._core._vectors import computed_once, largest, row_of, times_vector
from gril_jax.envs._class import FamilyPrior, FiniteClass, RandomFamily, finite_class, kind
from gril_jax.envs._model import Filter, Model, Percept, World


class Arms(Model):
    """An arm pays its mean plus Gaussian noise. The world is what the agent sees before a step."""

    noise: Real  # the standard deviation

    @abstractmethod
    def arm_means(self, member: Indices, world: World) -> Float[Array, "... A"]:
        """Each arm's mean reward, in one member or in each of a vector of them."""

    def draw_features(self, key: Key) -> World:
        """The next step's features, if they change from step to step."""
        return None

    def reset(self, member: Index, key: Key) -> tuple[World, Percept]:
        world = self.draw_features(key)
        return world, Percept(jnp.int32(0), jnp.int32(0), jnp.zeros(()), world)

    def step(
        self, member: Index, world: World, t: Index, action: Index, key: Key
    ) -> tuple[World, Percept]:
        mean = self.expected_reward(member, world, t, action)
        reward = mean + self.noise * normals(key).astype(float)
        after = self.draw_features(split(key, 0))
        return after, Percept(jnp.int32(0), jnp.int32(0), reward, after)

    def expected_reward(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return row_of(self.arm_means(member, world), action)

    def action_gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        means = self.arm_means(member, world)
        return row_of(means, largest(means)) - row_of(means, action)

    def update(
        self, filter: Filter, t: Index, action: Index, percept: Percept
    ) -> tuple[Filter, Float[Array, " M"]]:
        means = jnp.take(self.arm_means(np.arange(self.members), filter), action, 1, mode="clip")
        return percept.state, -0.5 * ((percept.reward - means) / self.noise) ** 2

    def stated_range(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def stated_noise(self) -> float:
        return float(self.noise)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"form": "gaussian arms", "states": 1}


class FixedArms(Arms):
    means: Float[Array, "M A"]
    best: Float[Array, " M"]  # the largest of each row

    members = size_along("means", 0)
    actions = size_along("means", 1)

    def arm_means(self, member: Indices, world: World) -> Float[Array, "... A"]:
        return pick(self.means, member)

    def expected_reward(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return pick(self.means, member, action)

    def action_gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return pick(self.best, member) - pick(self.means, member, action)

    def usual_reward(self) -> float:
        return float(self.best[0])

    def definition(self) -> list[Array]:
        return [self.means]


class LinearArms(FixedArms):
    features: Float[Array, "A D"]

    def arm_features(self, state: None) -> Float[Array, "A D"]:
        return self.features

    def definition(self) -> list[Array]:
        return [self.features]


class FreshArms(Arms):
    """Linear arms with new N(0, I/D) features at each step. Those features are the world."""

    weights: Float[Array, "M D"]  # θ
    arms: int = static()

    members = size_along("weights", 0)

    @property
    def actions(self) -> int:
        return self.arms

    def draw_features(self, key: Key) -> Float[Array, "A D"]:
        dimension = self.weights.shape[1]
        return normals(key, self.arms, dimension, deviation=dimension**-0.5)

    def arm_means(self, member: Indices, world: World) -> Float[Array, "... A"]:
        theta = pick(self.weights, member)
        return theta @ world.T if theta.ndim > 1 else times_vector(world, computed_once(theta))

    def arm_features(self, state: Float[Array, "A D"]) -> Float[Array, "A D"]:
        return state

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"form": f"fresh arms of dimension {self.weights.shape[1]}"}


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
) -> FiniteClass:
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
) -> FiniteClass:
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
) -> FiniteClass:
    """`truths` makes M truths from `size` standard normal draws for each."""
    return RandomFamily.of(
        truths(np.zeros((1, size))),
        sampler=lambda streams: truths(np.asarray(_normals(streams, size))),
        stated=FamilyPrior(mean=mean, scale=scale),
    )


@partial(jit, tuning=QUICK, constants_from=1)
@partial(jax.vmap, in_axes=(0, None))
def _normals(stream: UInt64[Array, ""], size: int) -> Float[Array, " K"]:
    return normal(key_for(stream, Purpose.TRUTH, 0), (size,))
