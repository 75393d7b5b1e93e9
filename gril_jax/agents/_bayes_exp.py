"""BayesExp: the Bayes agent, with spells of knowledge seeking."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from gril_jax._numerics._records import Index, static
from gril_jax._numerics._streams import Key
from gril_jax.agents._bayes import bayes_policy
from gril_jax.agents._knowledge_seeking import Seeker
from gril_jax.agents._learner import Bayesian, Learner
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import tie_key
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._contracts._class import Effort
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Percept
from gril_jax.planning._search import _expectimax
from gril_jax.planning._search._bayes import BayesPolicy
from gril_jax.planning._search._mixture import within_reach


@dataclass(frozen=True, kw_only=True)
class BayesExp(Bayesian):
    """If the best expected information gain exceeds ε_t, seek it for H_t(ε_t) steps.

    Otherwise take one step as `Bayes` does. The gain is that of `KnowledgeSeeking`.

    Args:
        epsilon: ε_t, as for `Thompson`.
        depth: of the search for information, and of the Bayes step if that is searched too.
    """

    epsilon: Tolerance | Mapping[str, float] | None = None
    depth: int | None = None
    kind = "bayes_exp"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(epsilon=as_tolerance(self.epsilon), depth=_expectimax.checked_depth(self.depth))

    def prepare(self, problem: Problem) -> "BayesExpActor":
        seeker = Seeker.of(problem, "information_gain", self.epsilon, self.depth)
        depth = None if within_reach(problem.form) else self.depth
        prior = self.prior_in(problem)
        policy = bayes_policy(problem, prior, depth, Effort(), strays=True)
        problem.note(information_depth=seeker.depth)
        return BayesExpActor(problem.form, prior, seeker, policy, self.draws_ties)


class Spell(NamedTuple):
    posterior: Posterior
    left: Index  # the steps of knowledge seeking that are still to come


class BayesExpActor(Learner):
    model: Form
    seeker: Seeker
    policy: BayesPolicy
    draws_ties: bool = static()

    @property
    def scratch(self) -> int:
        return max(_expectimax.tree_size(self.model, self.seeker.depth), self.policy.scratch)

    def start(self, percept: Percept, key: Key) -> Spell:
        return Spell(self._first(percept), jnp.int32(0))

    def act(self, memory: Spell, t: Index, key: Key) -> tuple[Spell, Index]:
        (posterior, left), (epsilon, horizon) = memory, self.seeker.horizons.at(t)
        steps, key = jnp.where(left > 0, left, horizon), tie_key(key, self.draws_ties)
        explore, gain = self.seeker.best(self.model, posterior, t, steps, key)
        exploit = self.policy.action(posterior.weights, posterior.filter, t, key)
        exploring = (left > 0) | (gain > epsilon)
        left = jnp.where(exploring, steps - 1, 0)
        return Spell(posterior, left), jnp.where(exploring, explore, exploit)
