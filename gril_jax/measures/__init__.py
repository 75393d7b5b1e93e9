"""The quantities in which the paper's theorems are stated, for any class and agent."""

from gril_jax._results._statistics._summary import growth_exponent
from gril_jax.measures._distances import distances, posterior_shifts
from gril_jax.measures._values import (
    bayes_value,
    cesaro_gaps,
    exceedance,
    recoverability_gaps,
    value_gaps,
)

__all__ = [
    "bayes_value",
    "cesaro_gaps",
    "distances",
    "exceedance",
    "growth_exponent",
    "posterior_shifts",
    "recoverability_gaps",
    "value_gaps",
]
