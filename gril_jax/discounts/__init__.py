"""Discount functions, and the tolerance schedule that sets Thompson sampling's epochs."""

from gril_jax.discounts._discount import Discount
from gril_jax.discounts._epochs import Epsilon
from gril_jax.discounts._kinds import ExpSqrt, Finite, Geometric, Periodic, Power, Table

__all__ = ["Discount", "Epsilon", "ExpSqrt", "Finite", "Geometric", "Periodic", "Power", "Table"]
