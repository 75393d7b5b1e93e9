"""Metrics of your own. The built-in ones are asked for by name."""

from gril_jax._base._columns import Column
from gril_jax._tallies import Step, Tally
from gril_jax.metrics._protocol import Last, Metric, Sum, Until

__all__ = ["Column", "Last", "Metric", "Step", "Sum", "Tally", "Until"]
