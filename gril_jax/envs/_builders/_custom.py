"""A class from a user's own `Model`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gril_jax._numerics._compiling import afresh
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, shown
from gril_jax.envs._contracts._class import FiniteClass, finite_class, with_recipe
from gril_jax.envs._contracts._model import Model, Percept


def custom(
    model: Model,
    solver: Any = None,
    *,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The members of `model`, which need not list their outcomes.

    Args:
        model: how each member steps.
        solver: a `planning.Solver`, which gives their optimal policies and totals. Without one a
            study reports rewards, and no regret.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    if not isinstance(model, Model):
        raise InputError(f"model is {shown(model)}; it must be an object of a subclass of Model")
    if solver is not None and (isinstance(solver, type) or not hasattr(solver, "optimum")):
        raise InputError(f"solver is {shown(solver)}; it must be an object of a subclass of Solver")
    _checks.integer("the model's members", model.members, 1, _limits.ENTRIES)
    _checks.integer("the model's actions", model.actions, 1, _limits.ENTRIES)
    with jax.enable_x64(True):
        _check_steps(model)
    settings = {"prior": prior, "names": names}
    made = with_recipe(finite_class(model, prior, names), "custom", settings)
    parts = {"model": model} | ({} if solver is None else {"solver": solver})
    return dataclasses.replace(made, recipe={**made.recipe, **parts}, solver=solver)


def _check_steps(model: Model) -> None:
    """Trace one step, so that a fault shows here and not from deep within a compiled loop."""

    def shapes(method: str, *arguments: Any) -> Any:
        """Passes the model as an argument, so that its NumPy fields are traced as in a kernel."""
        return jax.eval_shape(afresh(getattr(type(model), method)), model, *arguments)

    key, one = jax.random.key(0), np.int32(1)
    first = shapes("reset", one, key)
    _check_pair("reset", first)
    later = shapes("step", one, first[0], one, one, key)
    _check_pair("step", later)
    before, after = (jax.tree.map(lambda x: list(x.shape), x[0]) for x in (first, later))
    if before != after:
        raise InputError(
            f"the world's shapes are {before} after reset, and {after} after step; they must agree"
        )
    if (shape := shapes("paid", *later).shape) != ():
        raise InputError(f"step gives a reward of shape {list(shape)}; it must be one number")


def _check_pair(method: str, found: Any) -> None:
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Percept)):
        raise InputError(f"the model's {method} must return a world and a Percept")
