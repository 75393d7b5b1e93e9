"""The members' optimal policies and values, search from a posterior, and a solver for files."""

from gril_jax.planning._optimum import Optimum, Solver
from gril_jax.planning._plan import Plan
from gril_jax.planning._search import expectimax
from gril_jax.planning._solve import Solution, solve

__all__ = ["Optimum", "Plan", "Solution", "Solver", "expectimax", "solve"]
