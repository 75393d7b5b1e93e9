"""Arms that change: before each step, each arm's mean may be drawn afresh from its prior."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._records import size_along
from gril_jax._fast._gamma import dirichlet
from gril_jax._fast._random import Key, normals, split, uniform, uniforms
from gril_jax._fast._vectors import across, row_of
from gril_jax.envs._class import FiniteClass, RandomFamily
from gril_jax.envs._forms._model import Model, Percept, World


class Drifting(Model):
    """The world is the arms' means, which no agent sees."""

    means: Float[Array, "M A"]  # at step 1
    hazard: Real

    members = size_along("means", 0)
    actions = size_along("means", 1)

    @abstractmethod
    def fresh(self, key: Key) -> Float[Array, " A"]:
        """Means from the prior."""

    @abstractmethod
    def reward(self, mean: Real, action: Index, key: Key) -> Real: ...

    def reset(self, member: Index, key: Key) -> tuple[World, Percept]:
        return pick(self.means, member), Percept(jnp.int32(0), jnp.int32(0), jnp.zeros(()))

    def step(
        self, member: Index, world: World, t: Index, action: Index, key: Key
    ) -> tuple[World, Percept]:
        reward = self.reward(row_of(world, action), action, key)
        changes = uniforms(split(key, 0), self.actions) <= self.hazard
        after = jnp.where(changes, self.fresh(split(key, 1)), world)
        return after, Percept(jnp.int32(0), jnp.int32(0), reward)

    def expected_reward(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return row_of(world, action)

    def action_gap(self, member: Index, world: World, t: Index, action: Index) -> Real:
        return across(jnp.maximum, world, 0)[0] - row_of(world, action)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"form": "arms that change", "states": 1}


class DriftingCoins(Drifting):
    prior: Float[Array, "A 2"]  # β and α

    def fresh(self, key: Key) -> Float[Array, " A"]:
        return dirichlet(key, self.prior)[:, 1]

    def reward(self, mean: Real, action: Index, key: Key) -> Real:
        return jnp.asarray(uniform(key) < mean, float)

    def stated_range(self) -> tuple[float, float]:
        return 0.0, 1.0


class DriftingGaussians(Drifting):
    mean: Float[Array, " #A"]  # of the prior
    scale: Float[Array, " #A"]
    noise: Float[Array, " #A"]

    def fresh(self, key: Key) -> Float[Array, " A"]:
        return self.mean + self.scale * normals(key, self.actions)

    def reward(self, mean: Real, action: Index, key: Key) -> Real:
        return mean + pick(self.noise, action) * normals(key)

    def stated_range(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def stated_noise(self) -> float:
        return float(np.max(self.noise))

    def usual_reward(self) -> float:
        return float(np.max(self.mean))


def drifting(
    family: FiniteClass, hazard: float, kind: Callable[..., Drifting], *law: Array
) -> FiniteClass:
    """`family`, whose arms then change at the rate `hazard`, as `kind` does with this `law`."""
    if not hazard:
        return family
    model = kind(np.zeros((1, family.model.actions)), np.float64(hazard), *law)
    sampler = partial(_from_first_means, cast(RandomFamily, family), model)
    changed: Any = {"model": model, "sampler": sampler, "facts": {"hazard": hazard}}
    return dataclasses.replace(family, **changed)


def _from_first_means(family: RandomFamily, model: Drifting, streams: np.ndarray) -> Drifting:
    return model.replace(means=family.parameters(streams)["means"][1])
