"""Pure functions for one run, which work in your own `jit`, `vmap`, `scan` and `grad`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gril_jax.functional._bayes import bayes_update
from gril_jax.functional._bellman import Mdp, backup, backward_induction

if TYPE_CHECKING:
    from gril_jax._interaction import interaction

__all__ = ["Mdp", "backup", "backward_induction", "bayes_update", "interaction"]


def __getattr__(name: str) -> Any:
    if name == "interaction":  # imported late, since it needs the agents, which import this package
        return import_module("gril_jax._interaction").interaction
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
