"""What the agents with a posterior over the class share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float

from gril_jax._core import _checks
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array, Index, static
from gril_jax._core._settings import checked
from gril_jax._core._streams import Key
from gril_jax.agents._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._members import Members
from gril_jax.agents._particles import ParticleBelief
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Choosing
from gril_jax.agents._sampler import Belief
from gril_jax.envs._model import Model, Percept, has


def _weights(name: str, given: Any) -> tuple[float, ...]:
    return tuple(_checks.array(name, given, "M", low=0).tolist())


@dataclass(frozen=True, kw_only=True)
class Bayesian(Choosing):
    """An agent with a posterior. Its `prior` is `[M]` non-negative weights, by default the class's.

    The truth is drawn from the class's own either way.
    """

    prior: Sequence[float] | None = checked(None, _weights)

    def belief_in(self, problem: Problem) -> Belief:
        """The posterior under the class's own prior: over its members, or a family's truths."""
        made = problem.environments
        if not made.is_random:
            return Members(problem.model, problem.prior_or(self.prior))
        if self.prior is not None:
            raise InputError("prior weighs the members of a finite class; a family has its own")
        if made.family:
            return ParticleBelief.of(problem, made.family)
        if made.stated.alpha:
            return (BetaArms if problem.has_arms else DirichletMdp).of(problem)
        return (LinearWeights if has(problem.model, "arm_features") else GaussianArms).of(problem)


class Learnt(NamedTuple):
    posterior: Posterior
    own: Any  # whatever else the agent keeps


class Learner(Actor):
    """Keeps the posterior over a finite class, and decides afresh at each step. Add `act`."""

    model: Model
    prior: Float[Array, " M"]
    random_ties: bool = static()

    def first(self) -> Any:
        """What else it keeps, before the first step."""
        return None

    def start(self, percept: Percept, key: Key) -> Learnt:
        return Learnt(Posterior.start(self.model, self.prior, percept), self.first())

    def observe(self, memory: Learnt, t: Index, action: Index, percept: Percept) -> Learnt:
        return Learnt(memory.posterior.observe(self.model, t, action, percept), memory.own)

    def log_posterior(self, memory: Learnt) -> Float[Array, " M"]:
        return memory.posterior.log_weights

    def rebranch(self, memory: Learnt, t: Index, key: Key) -> Learnt:
        return memory
