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

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Indices, Real, pick
from gril_jax._base._checks import PerArm
from gril_jax._base._errors import InputError
from gril_jax._base._records import size_along, static
from gril_jax._compiling._jit import jit
from gril_jax._compiling._xla import QUICK
from gril_jax._fast._random import Key, Purpose, key_for, normal, normals, split
from gril_jax._fast._vectors import largest, row_of, times_vector
from gril_jax.envs._builders._drifting import DriftingGaussians, drifting
from gril_jax.envs._class import FamilyPrior, FiniteClass, RandomFamily, finite_class, kind
from gril_jax.envs._forms._model import Filter, Model, Percept, World, has


class Arms(Model):
    """An arm pays its mean plus Gaussian noise. The world is what the agent sees before a step."""

    noise: Float[Array, " #A"]  # the standard deviation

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
        reward = mean + pick(self.noise, action) * normals(key).astype(float)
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
        return percept.state, -0.5 * ((percept.reward - means) / pick(self.noise, action)) ** 2

    def stated_range(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def stated_noise(self) -> float:
        return float(np.max(self.noise))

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
        return [self.means, self.noise]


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
        return theta @ world.T if theta.ndim > 1 else times_vector(world, theta)

    def arm_features(self, state: Float[Array, "A D"]) -> Float[Array, "A D"]:
        return state

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"form": f"fresh arms of dimension {self.weights.shape[1]}"}


@kind
def gaussian_bandits(
    means: ArrayLike,
    *,
    noise: PerArm = 1.0,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """In member m, arm a pays `means[m][a]` plus Gaussian noise.

    Args:
        means: `[M, A]`, or `[A]` for one member.
        noise: its standard deviation, or a list with one for each arm.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    table = np.atleast_2d(_checks.locations("means", means, "M A", "A"))
    model = FixedArms(_deviations(noise, table.shape[1]), table, table.max(axis=1))
    return finite_class(model, prior, names)


def _deviations(noise: Any, arms: int) -> Float[np.ndarray, " #A"]:
    return np.atleast_1d(_checks.for_arms("noise", noise, _checks.spread, arms))


@kind
def random_gaussian_bandits(
    arms: int, *, mean: PerArm = 0.0, scale: PerArm = 1.0, noise: PerArm = 1.0, hazard: float = 0.0
) -> FiniteClass:
    """Each run draws every arm's mean from N(`mean`, `scale`²). Rewards have Gaussian `noise`.

    Each of those may be a list, with a number for each arm. `hazard` is as in `random_bandits`.
    """
    arms = _checks.integer("arms", arms, 1, 2**16)
    hazard = _checks.number("hazard", hazard, 0, 1)
    mean = _checks.for_arms("mean", mean, _checks.location, arms)
    scale = _checks.for_arms("scale", scale, _checks.spread, arms)
    deviations = _deviations(noise, arms)
    family = _family(lambda x: FixedArms(deviations, x, x.max(axis=1)), arms, mean, scale)
    return drifting(family, hazard, DriftingGaussians, *np.atleast_1d(mean, scale), deviations)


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
    scale = _checks.spread("scale", scale)
    deviation = np.full(1, _checks.spread("noise", noise))
    if features is None:
        count = _checks.integer("arms", arms, 1, 2**16)
        size = _checks.integer("dimension", dimension, 1, 2**16)
        _limits.check_entries("a few hundred runs' features", 256, count, size)
        return _family(lambda theta: FreshArms(deviation, theta, count), size, 0.0, scale)
    table = _checks.locations("features", features, "A D")

    def truths(theta: Array) -> Arms:
        # BLAS's rounding would depend on the number of runs.
        means = np.einsum("md,ad->ma", theta, table)
        return LinearArms(deviation, means, means.max(axis=1), table)

    return _family(truths, table.shape[1], 0.0, scale)


def _family(
    truths: Callable[[Float[np.ndarray, "M K"]], Arms], size: int, mean: PerArm, scale: PerArm
) -> FiniteClass:
    """`truths` makes M truths, each from `size` draws of N(`mean`, `scale`²)."""

    def draws(streams: Array) -> Float[np.ndarray, "M K"]:
        return np.asarray(mean) + np.asarray(scale) * np.asarray(_normals(streams, size))

    def parameters(streams: Array) -> dict[str, Any]:
        model = truths(drawn := draws(streams))
        theta = {"theta": (("feature",), drawn)} if has(model, "arm_features") else {}
        return theta | (
            {"means": (("action",), model.means)} if isinstance(model, FixedArms) else {}
        )

    return RandomFamily.of(
        truths(np.zeros((1, size))),
        sampler=lambda streams: truths(draws(streams)),
        parameters=parameters,
        stated=FamilyPrior(mean=mean, scale=scale),
    )


@partial(jit, tuning=QUICK, constants_from=1)
@partial(jax.vmap, in_axes=(0, None))
def _normals(stream: UInt64[Array, ""], size: int) -> Float[Array, " K"]:
    return normal(key_for(stream, Purpose.TRUTH, 0), (size,))
