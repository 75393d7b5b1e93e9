"""The agent that follows the best of the plausible members."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from gril_jax._numerics._elementary import log_prior
from gril_jax._numerics._records import Array, Index, Real, static
from gril_jax._numerics._streams import Key
from gril_jax._support import _checks
from gril_jax.agents._learner import Bayesian, Learner, follow
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import tie_key
from gril_jax.envs._contracts._model import Percept
from gril_jax.planning._plan import Plan
from gril_jax.planning._units import MEMBER_SLACK


@dataclass(frozen=True, kw_only=True)
class Optimistic(Bayesian):
    """At each step, follow the kept member whose optimal value is now the highest.

    Args:
        threshold: a member is dropped for good once its likelihood is below this share of the best
            kept member's. The likelihood leaves out the prior; members of prior 0 are never kept.
    """

    threshold: float = 0.01
    kind = "optimistic"
    maximises_reward = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(threshold=_checks.number("threshold", self.threshold, 0, 1, ends="(]"))

    def prepare(self, problem: Problem) -> "OptimisticActor":
        prior, log_threshold = self.prior_in(problem), np.log(self.threshold)
        return OptimisticActor(problem.model, prior, problem.plan, log_threshold, self.draws_ties)


class Hope(NamedTuple):
    posterior: Posterior
    member: Index
    kept: Bool[Array, " M"]


class OptimisticActor(Learner):
    plan: Plan
    log_threshold: Real
    draws_ties: bool = static()

    def start(self, percept: Percept, key: Key) -> Hope:
        return Hope(self._first(percept), jnp.int32(0), log_prior(self.prior) > -jnp.inf)

    def act(self, memory: Hope, t: Index, key: Key) -> tuple[Hope, Index]:
        posterior, kept = memory.posterior, memory.kept
        likelihood = jnp.where(kept, posterior.log_weights - log_prior(self.prior), -jnp.inf)
        kept &= likelihood >= jnp.max(likelihood) + self.log_threshold - MEMBER_SLACK
        values = jnp.where(kept, self.plan.value(posterior.filter, t), -jnp.inf)
        member = self.plan.best(values, t)
        if self.draws_ties:
            member = self.plan.scale.units.best(values, self.plan._weight(t), key=key)
        action = follow(self.plan, member, posterior.filter, t, tie_key(key, self.draws_ties))
        return Hope(posterior, member, kept), action

    def drawn(self, memory: Hope) -> Index:
        return memory.member
