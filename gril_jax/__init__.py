"""A JAX simulator for Bayesian general reinforcement learning.

To follow the paper's Algorithm 1 through the source, start at `_engine/__init__.py`.

Names are imported on first use, so that the command line starts without JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gril_jax._base._errors import InputError

if TYPE_CHECKING:
    from gril_jax import agents, discounts, envs, functional, measures, metrics, planning, samplers
    from gril_jax._experiments._truths import drawn_truths
    from gril_jax._results._figures._animation import animate
    from gril_jax._results._figures._plots import plot
    from gril_jax._results._joining import sweep
    from gril_jax._results._statistics._summary import compare, summarise, tails
    from gril_jax._results._storage._folder import save
    from gril_jax._results._storage._sweeps import load
    from gril_jax._results._tables import table
    from gril_jax._simulate import simulate
    from gril_jax._tracing import trace
    from gril_jax._tuning._tune import tune_prior

__version__ = "0.8.1"

__all__ = [
    "InputError",
    "agents",
    "animate",
    "compare",
    "discounts",
    "drawn_truths",
    "envs",
    "functional",
    "load",
    "measures",
    "metrics",
    "planning",
    "plot",
    "samplers",
    "save",
    "simulate",
    "summarise",
    "sweep",
    "table",
    "tails",
    "trace",
    "tune_prior",
]

_HOMES = {
    "animate": "_results._figures._animation",
    "compare": "_results._statistics._summary",
    "drawn_truths": "_experiments._truths",
    "load": "_results._storage._sweeps",
    "plot": "_results._figures._plots",
    "save": "_results._storage._folder",
    "simulate": "_simulate",
    "summarise": "_results._statistics._summary",
    "sweep": "_results._joining",
    "table": "_results._tables",
    "tails": "_results._statistics._summary",
    "trace": "_tracing",
    "tune_prior": "_tuning._tune",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gril_jax.{_HOMES[name]}"), name)
    if name in __all__ or name == "gym":  # which needs an extra, so `import *` leaves it out
        return import_module(f"gril_jax.{name}")
    raise AttributeError(f"module 'gril_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
