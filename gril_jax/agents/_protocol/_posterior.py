"""The posterior over the members of a class."""

from dataclasses import field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base._arrays import NEVER, Array, Flag, Index
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record
from gril_jax._fast._elementary import log_prior
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import from_top
from gril_jax._fast._weighted import draw_member
from gril_jax.envs._forms._model import Filter, Model, Percept


class Misses(NamedTuple):
    """Ranks refuted members, as if each impossible percept had a chance that tends to 0."""

    number: Int[Array, " M"]  # of impossible percepts; `NEVER` for a member of prior 0
    rest: Float[Array, " M"]  # the log of the prior times the likelihood of the other percepts

    @property
    def log_weights(self) -> Float[Array, " M"]:
        return jnp.where(self.number == jnp.min(self.number), self.rest, -jnp.inf)

    def agreeing_with(self, log_weights: Float[Array, " M"]) -> "Misses":
        """These misses, with the changes that a belief has made to their `log_weights`."""
        fewest = jnp.min(self.number)
        leads = (self.number == fewest) | (log_weights > -jnp.inf)
        # `log_weights` are only up to a constant, and `rest` must stay comparable among all.
        shift = jnp.max(self.log_weights) - jnp.max(log_weights)
        return Misses(
            jnp.where(leads, fewest, self.number), jnp.where(leads, log_weights + shift, self.rest)
        )

    def after(self, log_likelihood: Float[Array, " M"]) -> "Misses":
        missed = log_likelihood == -jnp.inf
        number = self.number + (missed & (self.number < NEVER))
        return Misses(number, self.rest + jnp.where(missed, 0, log_likelihood))


class Posterior(Record):
    """One run's posterior. A refuted member has log-weight −∞, and there is no floor.

    Where a truth can refute them all, those with the fewest impossible percepts keep the weight.
    """

    log_weights: Float[Array, " M"]  # up to a constant
    filter: Filter
    _misses: Misses | None = field(default=None, kw_only=True)  # kept only where that can happen

    @classmethod
    def start(cls, form: Model, prior: Float[Array, " M"], percept: Percept) -> Self:
        """The `prior`, with each member where the run's first `percept` puts it."""
        return cls(log_prior(prior), form.start(percept))

    def observe(self, form: Model, t: Index, action: Index, percept: Percept) -> Self:
        """The posterior after the percept of step `t`. Its log-weights are not normalised."""
        filter, log_likelihood = form.update(self.filter, t, action, percept)
        return self.times(log_likelihood).replace(filter=filter)

    def times(self, log_likelihood: Float[Array, "..."]) -> Self:
        """Bayes' rule without normalising: add each member's log-likelihood."""
        if np.shape(log_likelihood) != np.shape(self.log_weights):
            raise InputError(
                f"the model's update must give {len(self.log_weights):,} log-likelihoods, one for "
                f"each member; their shape is {list(np.shape(log_likelihood))}"
            )
        if self._misses is None:
            return self.replace(log_weights=self.log_weights + log_likelihood)
        misses = self._misses.agreeing_with(self.log_weights).after(log_likelihood)
        return self.replace(log_weights=misses.log_weights, _misses=misses)

    @property
    def weights(self) -> Float[Array, " M"]:
        """The members' probabilities."""
        weights = jnp.exp(self.log_weights - jnp.max(self.log_weights))
        return weights / jnp.sum(weights)

    @property
    def refuted(self) -> Flag:
        """Whether no member allows the whole history."""
        return False if self._misses is None else jnp.min(self._misses.number) > 0

    def draw(self, key: Key) -> tuple[Self, Index]:
        """The same posterior with its largest log-weight at 0, and a member drawn from it."""
        log_weights = from_top(self.log_weights)
        return self.replace(log_weights=log_weights), draw_member(key, log_weights)


def posteriors_in(memory: Any) -> list[Posterior]:
    """Those that an agent keeps, given its memory as metrics get it."""
    parts = jax.tree.leaves(
        getattr(memory, "posterior", memory), is_leaf=lambda part: isinstance(part, Posterior)
    )
    return [part for part in parts if isinstance(part, Posterior)]


def with_miss_counts(memory: Any) -> Any:
    """A first memory, in which each `Posterior` can go on after every member is refuted."""

    def counting_misses(part: Any) -> Any:
        if not isinstance(part, Posterior):
            return part
        logs = part.log_weights
        number = jnp.where(logs > -jnp.inf, 0, NEVER).astype(jnp.int32)
        return part.replace(_misses=Misses(number, logs))

    return jax.tree.map(counting_misses, memory, is_leaf=lambda x: isinstance(x, Posterior))
