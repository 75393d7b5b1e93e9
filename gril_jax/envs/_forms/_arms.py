"""Bandits whose rewards are Gaussian. They list no outcomes, so they are plain `Model`s."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._numerics._records import Array, Index, Indices, Real, pick, static
from gril_jax._numerics._singles import normals
from gril_jax._numerics._streams import Key, split
from gril_jax._numerics._vectors import computed_once, largest, row_of, times_vector
from gril_jax.envs._contracts._model import Filter, Model, Percept, World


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

    @property
    def members(self) -> int:
        return len(self.means)

    @property
    def actions(self) -> int:
        return int(self.means.shape[1])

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

    @property
    def members(self) -> int:
        return len(self.weights)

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
