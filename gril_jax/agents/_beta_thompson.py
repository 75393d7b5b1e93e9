"""Thompson sampling for bandits, with a Beta prior on each arm."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._gamma import gammas, log_gammas
from gril_jax._numerics._records import Array, Index, Real, count, static
from gril_jax._numerics._streams import Key, split, uniform
from gril_jax._support import _checks
from gril_jax.agents._conjugate import arms_of, require_unit_rewards
from gril_jax.agents._problem import Problem, mask_of
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.envs._contracts._model import Percept


@dataclass(frozen=True, kw_only=True)
class BetaThompson(Agent):
    """At each step, draw every arm's mean from its Beta posterior, and pull the largest.

    The prior is Beta(`alpha`, `beta`). A reward r counts as a coin flip that wins with chance r.
    """

    alpha: float = 1.0
    beta: float = 1.0
    kind = "beta_thompson"
    forms = ("mdps",)

    def __post_init__(self) -> None:
        self._store(alpha=_checks.shape("alpha", self.alpha), beta=_checks.shape("beta", self.beta))

    def prepare(self, problem: Problem) -> "BetaActor":
        _ = arms_of(problem)
        prior = np.repeat([self.beta, self.alpha], problem.form.actions).astype(np.float32)
        require_unit_rewards(problem.form, "rescale them, or use ucb1")
        flips = not np.isin(problem.form.outcome_rewards, [0, 1]).all()
        return BetaActor(prior, mask_of(problem), small=bool(prior.min() < 1), flips=flips)


class Flips(NamedTuple):
    counts: Int[Array, " AA"]  # each arm's losses, then each arm's wins
    coin: Real  # a reward above this wins


class BetaActor(Actor):
    prior: Float[Array, " AA"]
    allowed: Bool[Array, "1 A"] | None
    small: bool = static()  # whether a parameter is below 1
    flips: bool = static()  # whether a reward can be other than 0 or 1

    draws_at_each_step = True

    def start(self, percept: Percept, key: Key) -> Flips:
        return Flips(jnp.zeros(len(self.prior), jnp.int32), jnp.float64(0.5))

    def act(self, memory: Flips, t: Index, key: Key) -> tuple[Flips, Index]:
        """A Beta draw is X / (X + Y) for two Gamma draws, so it rises with X / Y."""
        draws = (log_gammas if self.small else gammas)(key, self.prior + memory.counts)
        y, x = draws.reshape(2, -1)
        if self.flips:
            memory = memory._replace(coin=uniform(split(key, 2**32)))
        odds = x - y if self.small else x / y
        odds = odds if self.allowed is None else jnp.where(self.allowed[0], odds, -jnp.inf)
        return memory, jnp.argmax(odds).astype(jnp.int32)

    def observe(self, memory: Flips, t: Index, action: Index, percept: Percept) -> Flips:
        place = jnp.where(percept.reward > memory.coin, action + len(self.prior) // 2, action)
        return memory._replace(counts=count(memory.counts, place, 1))

    def rebranch(self, memory: Flips, t: Index, key: Key) -> Flips:
        return super().rebranch(memory, t, key) if self.flips else memory

    @property
    def scratch(self) -> int:
        return 24 * len(self.prior)
