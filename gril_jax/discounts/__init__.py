"""Discount functions, and the tolerance schedule that sets Thompson sampling's epochs."""

from gril_jax.discounts._discount import (
    Discount,
    Epsilon,
    ExpSqrt,
    Finite,
    Geometric,
    Periodic,
    Power,
    Table,
)

__all__ = ["Discount", "Epsilon", "ExpSqrt", "Finite", "Geometric", "Periodic", "Power", "Table"]
