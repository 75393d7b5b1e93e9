"""The agents that act to learn, and ignore rewards except as evidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax import _checks
from gril_jax._arrays import Index, Record, Series, Tensor, static
from gril_jax._random import Key
from gril_jax.agents._learner import Learner, Mind
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Agent
from gril_jax.discounts._epochs import Horizons, Tolerance, as_tolerance
from gril_jax.envs._form import Form
from gril_jax.planning import _search
from gril_jax.planning._units import first_best

_UTILITIES = {
    "information_gain": _search.information,
    "square": _search.square,
    "shannon": _search.shannon,
}
# Each later step counts this much less. Otherwise a plan with a step to spare would tie with
# waiting first, and an agent that plans afresh at every step could wait for ever.
_IMPATIENCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class KnowledgeSeeking(Agent):
    """Maximise the undiscounted expected utility of the next min(H_t(ε_t), `depth`) percepts.

    Args:
        utility: "information_gain", the fall in posterior entropy; "square", −ξ(e); or
            "shannon", −log ξ(e).
        epsilon: ε_t, as for `Thompson`.
        depth: of the search; by default the largest that keeps a step quick.
    """

    utility: str = "information_gain"
    epsilon: Tolerance | Mapping[str, float] | None = None
    depth: int | None = None
    kind = "knowledge_seeking"

    def __post_init__(self) -> None:
        _checks.choice("utility", self.utility, _UTILITIES)
        self._store(epsilon=as_tolerance(self.epsilon), depth=_search.checked_depth(self.depth))

    def prepare(self, problem: Problem) -> "SeekerActor":
        seeker = Seeker.of(problem, self.utility, as_tolerance(self.epsilon), self.depth)
        problem.note(planner="search", depth=seeker.depth, bound="none")
        return SeekerActor(problem.form, problem.prior, seeker)


class Seeker(Record):
    horizons: Series  # ε_t and max(1, H_t(ε_t))
    utility: str = static()
    depth: int = static()

    @classmethod
    def of(cls, problem: Problem, utility: str, epsilon: Tolerance, depth: int | None) -> "Seeker":
        horizons = Horizons(problem.discount, epsilon, problem.last)
        return cls(cast(Series, horizons), utility, _search.choose_depth(problem.form, depth))

    def best(
        self, form: Form, posterior: Posterior, t: Index, steps: Index
    ) -> tuple[Index, Float[Tensor, ""]]:
        """The first action of the best plan for so many `steps`, and its expected utility."""
        k = np.arange(self.depth)
        shares, utility = jnp.where(k < steps, 1 - _IMPATIENCE * k, 0), _UTILITIES[self.utility]
        values = _search.action_values(
            form, posterior.weights, posterior.filter, t, shares, utility
        )
        return first_best(values, 1e-13), jnp.max(values)


class SeekerActor(Learner):
    seeker: Seeker

    @property
    def scratch(self) -> int:
        return _search.tree_size(self.form, self.seeker.depth)

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        _, horizon = self.seeker.horizons.at(t)
        return memory, self.seeker.best(self.form, memory.posterior, t, horizon)[0]
