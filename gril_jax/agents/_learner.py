"""What the agents that keep a posterior share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gril_jax._numerics._draws import one_of
from gril_jax._numerics._records import Array, Index
from gril_jax._numerics._streams import Key
from gril_jax._support import _checks
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Choosing, Memory
from gril_jax.envs._contracts._class import as_prior
from gril_jax.envs._contracts._model import Filter, Model, Percept
from gril_jax.planning._plan import Plan


@dataclass(frozen=True, kw_only=True)
class Bayesian(Choosing):
    """An agent with a posterior. Its `prior` is `[M]` non-negative weights, by default the class's.

    The truth is drawn from the class's own either way.
    """

    prior: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior is not None:
            self._store(prior=tuple(_checks.array("prior", self.prior, "M", low=0).tolist()))

    def prior_in(self, problem: Problem) -> Float[np.ndarray, " M"]:
        prior = problem.prior
        if self.prior is not None:
            prior = problem._use.prior = as_prior(self.prior, len(prior))
        return prior


def follow(plan: Plan, member: Index, filter: Filter, t: Index, key: Key) -> Index:
    """An action of `member`'s optimal policy. `key` is as `tie_key` gives it."""
    return (
        plan.action(member, filter, t) if key is None else one_of(plan.tied(member, filter, t), key)
    )


class Belief(NamedTuple):
    posterior: Posterior


class Learner(Actor):
    """Its memory is a named tuple with the field `posterior`, which it keeps up to date.

    A subclass adds `act`, and `start` if it keeps more. One that keeps a private draw also adds
    `for_branching`.
    """

    model: Model
    prior: Float[Array, " M"]

    def start(self, percept: Percept, key: Key) -> Memory:
        return Belief(self._first(percept))

    def observe(self, memory: Memory, t: Index, action: Index, percept: Percept) -> Memory:
        return memory._replace(posterior=memory.posterior.observe(self.model, t, action, percept))

    def log_posterior(self, memory: Memory) -> Float[Array, " M"]:
        return memory.posterior.log_weights

    def rebranch(self, memory: Memory, t: Index, key: Key) -> Memory:
        return memory

    def _first(self, percept: Percept) -> Posterior:
        return Posterior.start(self.model, self.prior, percept)
