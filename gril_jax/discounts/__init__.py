"""Discount functions, and the tolerance schedule that sets Thompson sampling's epochs."""

from gril_jax.discounts._discount import (
    Discount,
    ExpSqrt,
    Finite,
    Geometric,
    Periodic,
    Power,
    Table,
)
from gril_jax.discounts._epochs import Epsilon

__all__ = ["Discount", "Epsilon", "ExpSqrt", "Finite", "Geometric", "Periodic", "Power", "Table"]
