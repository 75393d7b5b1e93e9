"""The posterior over the members of a class."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._numerics._draws import draw_member
from gril_jax._numerics._elementary import from_top, log_prior
from gril_jax._numerics._records import Array, Index, Record
from gril_jax._numerics._streams import Key
from gril_jax._support._errors import InputError
from gril_jax.envs._contracts._model import Filter, Model, Percept


class Posterior(Record):
    """One run's posterior. A refuted member has log-weight −∞, and there is no floor."""

    log_weights: Float[Array, " M"]  # up to a constant
    filter: Filter

    @classmethod
    def start(cls, form: Model, prior: Float[Array, " M"], percept: Percept) -> Self:
        return cls(log_prior(prior), form.start(percept))

    def observe(self, form: Model, t: Index, action: Index, percept: Percept) -> Self:
        """`functional.bayes_update` for the percept of step `t`, but for the constant."""
        filter, log_likelihood = form.update(self.filter, t, action, percept)
        if np.shape(log_likelihood) != np.shape(self.log_weights):
            raise InputError(
                f"the model's update must give {len(self.log_weights):,} log-likelihoods, one for "
                f"each member; their shape is {list(np.shape(log_likelihood))}"
            )
        return self.replace(log_weights=self.log_weights + log_likelihood, filter=filter)

    @property
    def weights(self) -> Float[Array, " M"]:
        """The members' probabilities."""
        weights = jnp.exp(self.log_weights - jnp.max(self.log_weights))
        return weights / jnp.sum(weights)

    def draw(self, key: Key) -> tuple[Self, Index]:
        """The same posterior with its largest log-weight at 0, and a member drawn from it."""
        log_weights = from_top(self.log_weights)
        return self.replace(log_weights=log_weights), draw_member(key, log_weights)
