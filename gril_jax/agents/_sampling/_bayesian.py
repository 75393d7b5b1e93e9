"""The settings of any agent that keeps a posterior, and the belief that suits a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gril_jax._base import _checks
from gril_jax._base._checks import checked
from gril_jax._base._errors import InputError
from gril_jax.agents._protocol._agent import Choosing
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._sampling._members import Members
from gril_jax.agents._sampling._particles import ParticleBelief
from gril_jax.agents._sampling._sampler import Belief
from gril_jax.envs._class import RandomFamily
from gril_jax.envs._forms._model import has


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
        if not isinstance(made, RandomFamily):
            return Members(problem.model, problem.prior_or(self.prior))
        if self.prior is not None:
            raise InputError("prior weighs the members of a finite class; a family has its own")
        if made.family:
            return ParticleBelief.of(problem, made.family)
        if made.stated.alpha:
            return (BetaArms if problem.has_arms else DirichletMdp).of(problem)
        return (LinearWeights if has(problem.model, "arm_features") else GaussianArms).of(problem)
