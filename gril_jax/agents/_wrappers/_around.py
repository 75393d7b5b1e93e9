"""The base of an actor that stands around another."""

from typing import Any, NamedTuple

from gril_jax._base._arrays import Array, Flag, Index
from gril_jax._fast._random import Key
from gril_jax._tallies import Memory
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._shortcuts import Pausing


class Wrapped(NamedTuple):
    """The memory of an `Around`."""

    own: Memory  # the agent's: where the run is now, and what the steps that it has heard taught
    kept: Any  # the wrapper's, such as the steps that the agent has not heard


class Around(Actor):
    """A wrapper that passes on to `actor` all that a subclass does not change."""

    actor: Actor

    def given_truth(self, memory: Wrapped, truth: Index) -> Wrapped:
        return memory._replace(own=self.actor.given_truth(memory.own, truth))

    def due(self, memory: Wrapped, t: Index) -> Flag:
        return self.actor.due(memory.own, t)

    def resample(self, memory: Wrapped, t: Index, key: Key) -> Wrapped:
        return memory._replace(own=self.actor.resample(memory.own, t, key))

    def act(self, memory: Wrapped, t: Index, key: Key) -> tuple[Wrapped, Index]:
        own, action = self.actor.act(memory.own, t, key)
        return memory._replace(own=own), action

    def shown(self, memory: Wrapped) -> Memory:
        return self.actor.shown(memory.own)

    def arm_estimates(self, memory: Memory, t: Index, key: Key) -> Array | None:
        return self.actor.arm_estimates(memory, t, key)

    def epoch_end(self, t: Index) -> Index:
        return self.actor.epoch_end(t)

    def pausing(self) -> Pausing | None:
        inner = self.actor.pausing()
        return inner and _InnerPauses(inner)


class _InnerPauses(Pausing):
    inner: Pausing

    def next_pause(self, t: Index) -> Index:
        return self.inner.next_pause(t)

    def catch_up(self, memory: Wrapped, wanted: Flag) -> Wrapped:
        return memory._replace(own=self.inner.catch_up(memory.own, wanted))
