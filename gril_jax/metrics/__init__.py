"""Metrics of your own. The built-in ones are asked for by name."""

from gril_jax._support._columns import Column
from gril_jax._tallies import Step, Tally
from gril_jax.metrics._functions import Last, Sum, Until
from gril_jax.metrics._protocol import Metric

__all__ = ["Column", "Last", "Metric", "Step", "Sum", "Tally", "Until"]
