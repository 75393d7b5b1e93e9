"""A kernel for epochs so short that the draw, with its exponentials, is nearly all of the work."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float32

from gril_jax._kernels._counts import CountingThompson, Counts, Seen
from gril_jax._kernels._reference import Run, Setup, StandIn, StandingIn, resample_if_due, step
from gril_jax._numerics._draws import draw_weighted
from gril_jax._numerics._elementary import exponential, from_top
from gril_jax._numerics._records import Array, Flag, Index, pick, static
from gril_jax._numerics._streams import Key
from gril_jax.agents._thompson import Sample, ThompsonActor
from gril_jax.envs._contracts._model import Percept

_STRETCH = 32  # steps after which the weights are worked out afresh
_FADED = 2.0**-80  # while some weight is above this, those that underflowed do not count
_MOST_ROWS, _LONGEST_EPOCH = 256, 4


class Weighed(NamedTuple):
    seen: Seen
    weights: Float32[Array, " M"]  # at most 1


class WeighingThompson(StandIn):
    """Multiplies the members' weights at each step, and corrects them from the exact counts."""

    exact: CountingThompson
    likelihoods: Float32[Array, "C M"]  # each row over its largest
    always: bool = static()  # whether it is due at every step

    @classmethod
    def of(cls, actor: ThompsonActor, forgiving: bool) -> Self:
        exact = CountingThompson.of(actor, forgiving)
        relative = np.exp(exact.log_probs - exact.log_probs.max(axis=1, keepdims=True))
        return cls(exact, relative.astype(np.float32), bool(actor.mean_epoch == 1))

    def start(self, percept: Percept, key: Key) -> Weighed:
        seen = self.exact.start(percept, key)
        return Weighed(seen, jnp.zeros(self.likelihoods.shape[1], jnp.float32))

    def corrected(self, memory: Weighed, stale: Flag) -> Weighed:
        logs = from_top(self.exact.log_posterior(memory.seen))
        return memory._replace(
            weights=jnp.where(stale, exponential(logs.astype(jnp.float32)), memory.weights)
        )

    def due(self, memory: Weighed, t: Index) -> Flag:
        return self.always or self.exact.due(memory.seen, t)

    def resample(self, memory: Weighed, t: Index, key: Key) -> Weighed:
        member = draw_weighted(key, memory.weights)
        return memory._replace(seen=memory.seen._replace(member=member))

    def act(self, memory: Weighed, t: Index, key: Key) -> tuple[Weighed, Index]:
        return memory, self.exact.act(memory.seen, t, key)[1]

    def observe(self, memory: Weighed, t: Index, action: Index, percept: Percept) -> Weighed:
        row = pick(self.exact.rows, memory.seen.state, action, percept.outcome)
        weights = memory.weights * pick(self.likelihoods, row)
        return Weighed(self.exact.observe(memory.seen, t, action, percept), weights)

    def plain(self, memory: Weighed) -> Sample:
        return self.exact.plain(memory.seen)


class Weights(Counts):
    def serves(self, setup: Setup) -> bool:
        return super().serves(setup) and type(setup.actor) is ThompsonActor

    def pays(self, setup: Setup) -> bool:
        actor: Any = setup.actor
        rows, members = actor.model.log_probs.shape
        return bool(members > 16 and rows <= _MOST_ROWS and actor.mean_epoch <= _LONGEST_EPOCH)

    def adapt(self, setup: Setup) -> Setup:
        actor: Any = setup.actor
        return StandingIn(setup.truths, WeighingThompson.of(actor, setup.forgiving), setup.tallies)

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        """Runs stop together as soon as one has faded, and only that one is corrected."""
        actor: Any = setup.actor

        def faded(block: Run) -> Array:
            return jax.vmap(pick)(block.memory.weights, block.memory.seen.member) < _FADED

        def one_step(t: Index, run: Run) -> Run:
            run, resampled = resample_if_due(setup, run, t)
            return step(setup, run, t, resampled)[0]

        def take(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            return carry[0] + 1, jax.vmap(one_step, (None, 0))(*carry)

        def stretch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            first, block = carry
            end = jnp.minimum(first + _STRETCH - (first - 1) % _STRETCH, stop)

            def goes_on(carry: tuple[Index, Run]) -> Flag:
                return (carry[0] == first) | (carry[0] < end) & ~faded(carry[1]).any()

            stale = faded(block) | (first % _STRETCH == 1)
            memory = jax.vmap(actor.corrected)(block.memory, stale)
            return lax.while_loop(goes_on, take, (first, block._replace(memory=memory)))

        return lax.while_loop(lambda carry: carry[0] < stop, stretch, (t, block))[1]
