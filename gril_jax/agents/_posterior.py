"""The posterior over the members of a class."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Float

from gril_jax._arrays import Index, Record, Tensor
from gril_jax._elementary import from_top, log_prior
from gril_jax._random import Key, draw_member
from gril_jax.envs._form import Filter, Form, Percept


class Posterior(Record):
    """One run's posterior. A refuted member has log-weight −∞, and there is no floor."""

    log_weights: Float[Tensor, " M"]  # up to a constant
    filter: Filter

    @classmethod
    def start(cls, form: Form, prior: Float[Tensor, " M"], percept: Percept) -> Self:
        return cls(log_prior(prior), form.start(percept))

    def observe(self, form: Form, t: Index, action: Index, percept: Percept) -> Self:
        """Bayes' rule for the percept of step `t`."""
        filter, log_likelihood = form.update(self.filter, t, action, percept)
        return self.replace(log_weights=self.log_weights + log_likelihood, filter=filter)

    @property
    def weights(self) -> Float[Tensor, " M"]:
        """The members' probabilities."""
        weights = jnp.exp(self.log_weights - jnp.max(self.log_weights))
        return weights / jnp.sum(weights)

    def draw(self, key: Key) -> tuple[Self, Index]:
        """The same posterior with its largest log-weight at 0, and a member drawn from it."""
        log_weights = from_top(self.log_weights)
        return self.replace(log_weights=log_weights), draw_member(key, log_weights)
