"""What a plan offers inside a kernel."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float, Int

from gril_jax._arrays import Index, Record, Tensor, pick
from gril_jax.envs._form import Filter, World
from gril_jax.planning._units import Units


class Scale(NamedTuple):
    """A window of W steps, and the units of its values."""

    first: Int[Tensor, ""]
    weights: Float[Tensor, " W"]  # λ_t
    low: Float[Tensor, " W"]  # the least reward; 0 where Γ_t = 0, since all values are 0 there
    span: Float[Tensor, ""]  # of the rewards
    units: Units  # that the planner worked in
    lives: Float[Tensor, " W"]  # 0 where Γ_t = 0, and otherwise 1


class Plan(Record, ABC):
    """Every member's discounted optimal policy, over a window of W steps that may repeat.

    What the methods return is in the user's units.
    """

    scale: Scale

    @abstractmethod
    def action(self, member: Index, filter: Filter, t: Index) -> Index:
        """The action of `member`'s optimal policy at step `t`, after the history in `filter`."""

    @abstractmethod
    def q(self, filter: Filter, t: Index) -> Float[Tensor, "M A"]:
        """Each member's normalised optimal value of each action at step `t`."""

    def value(self, filter: Filter, t: Index) -> Float[Tensor, " M"]:
        """Each member's normalised optimal value at step `t`."""
        return jnp.max(self.q(filter, t), axis=-1)

    @abstractmethod
    def _gap(self, member: Index, world: World, t: Index, action: Index) -> Float[Tensor, ""]:
        """V*_t − Q*_t(`action`) in the truth."""

    @abstractmethod
    def _doubt(self, member: Index, world: World, t: Index) -> Float[Tensor, ""]:
        """How far V*_t in the truth can be above the planned value."""

    def _holds(self, t: Index) -> Index | None:
        """For how many steps from `t` on no policy changes, or None if that is never long."""
        return None

    def best(self, values: Float[Tensor, " K"], t: Index) -> Index:
        """The index of the largest of some normalised values. Ties go to the lowest."""
        return self.scale.units.best(values, self._weight(t))

    def _in_units(self, values: Tensor, t: Index) -> Tensor:
        origin, size = self.scale.units
        return origin * pick(self.scale.lives, self._slot(t)) + size * values

    def _slot(self, t: Index) -> Index:
        return jnp.remainder(t - self.scale.first, len(self.scale.weights))

    def _weight(self, t: Index) -> Float[Tensor, ""]:
        return pick(self.scale.weights, self._slot(t))
