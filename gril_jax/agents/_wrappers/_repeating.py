"""Estimate an agent's action probabilities, by repeating its draws with other keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Index
from gril_jax._base._records import static
from gril_jax._fast._lanes import computed_once, run_by_run
from gril_jax._fast._random import Key, split
from gril_jax._tallies import Memory
from gril_jax.agents._protocol._actor import Actor, pace_of, specialised
from gril_jax.agents._protocol._shortcuts import Conditions, Pace
from gril_jax.agents._sampling._conjugate import shows_arms
from gril_jax.agents._wrappers._around import Around, Wrapped
from gril_jax.envs._forms._model import Percept

_FIRST_REPEAT = 2**35  # is split from a step's key, apart from what an agent splits


class Repeats(NamedTuple):
    """The last L steps. Step t is in row (t − 1) mod L."""

    counts: Int[Array, "L A"]  # how often each action came up, the one that was taken included
    drawn_means: Float[Array, "L A"]  # of the arms, at a step that drew them
    last_draw: Index


class Repeating(Around):
    """Takes the very steps of `actor`, and repeats each of them `rounds` × `width` times.

    A step that resamples is repeated from before that draw, and any other from before its `act`.
    What does not depend on the key is computed once, since `vmap` maps only what does.
    """

    rounds: Index
    width: int = static()
    shape: tuple[int, int] = static()  # L and A

    def start(self, percept: Percept, key: Key) -> Wrapped:
        none = jnp.zeros(self.shape, jnp.int32), jnp.full(self.shape, jnp.nan)
        return Wrapped(self.actor.start(percept, key), Repeats(*none, jnp.int32(0)))

    def resample(self, memory: Wrapped, t: Index, key: Key) -> Wrapped:
        own = self.actor.resample(memory.own, t, key)
        counts, means, _ = memory.kept
        counts = counts.at[self._row(t)].set(_counted(_after_a_draw, self, memory.own, t, key))
        if shows_arms(belief := getattr(shown := self.actor.shown(own), "belief", None)):
            rho = belief.draw(shown.knowledge, key)
            means = means.at[self._row(t)].set(belief.drawn_means(rho, shown.place))
        return Wrapped(own, Repeats(counts, means, jnp.int32(t)))

    def act(self, memory: Wrapped, t: Index, key: Key) -> tuple[Wrapped, Any]:
        """The action goes on as it came, since the engine checks a user's."""
        before, repeats = memory
        row = self._row(t)
        own, action = self.actor.act(before, t, key)
        drew = repeats.last_draw == t
        again = _counted(_at_once, self.replace(rounds=self.rounds * ~drew), before, t, key)
        # With the action that was taken among the repeats, its estimate is never 0.
        counts = jnp.where(drew, repeats.counts[row], again) + (action == np.arange(self.shape[1]))
        return Wrapped(own, repeats._replace(counts=repeats.counts.at[row].set(counts))), action

    def observe(self, memory: Wrapped, t: Index, action: Index, percept: Percept) -> Wrapped:
        return memory._replace(own=self.actor.observe(memory.own, t, action, percept))

    def _row(self, t: Index) -> Index:
        return (t - 1) % self.shape[0]

    def specialised(self, conditions: Conditions) -> Actor:
        return self.replace(
            actor=specialised(self.actor, conditions._replace(counts_suffice=False))
        )

    def pace(self) -> Pace:
        own = pace_of(self.actor)
        scratch = self.width * (own.scratch + 64)  # so that it is compiled as a block of runs is
        return own._replace(in_lanes=False, scratch=scratch)


def _at_once(actor: Actor, memory: Memory, t: Index, key: Key) -> Index:
    return jnp.int32(actor.act(memory, t, key)[1])  # a user's may be a number of any type


def _after_a_draw(actor: Actor, memory: Memory, t: Index, key: Key) -> Index:
    return _at_once(actor, actor.resample(memory, t, key), t, split(key, 1))


def _counted(action: Callable[[Actor, Memory, Index, Key], Index], *run: Any) -> Int[Array, " A"]:
    """How often each action comes up. The repeats are the only lanes, as a kernel's runs are."""

    def count(repeating: Repeating, memory: Memory, t: Index, key: Key) -> Array:
        actor = repeating.actor
        width = repeating.width

        def add(done: Index, counts: jax.Array) -> Array:
            numbers = _FIRST_REPEAT + jnp.int64(done) * width + np.arange(width)
            taken = jax.vmap(lambda number: action(actor, memory, t, split(key, number)))(numbers)
            return counts.at[computed_once(taken)].add(1)

        none = jnp.zeros(repeating.shape[1], jnp.int32)
        return lax.fori_loop(jnp.int32(0), jnp.int32(repeating.rounds), add, none)

    return run_by_run(count)(*run)
