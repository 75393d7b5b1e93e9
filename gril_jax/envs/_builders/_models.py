"""Classes of MDPs from a JAX function of a parameter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gril_jax._numerics._compiling import QUICK, Retraced, afresh, jit
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, inside, shown
from gril_jax.envs._builders._mdps import mdps
from gril_jax.envs._contracts._class import FiniteClass
from gril_jax.functional._bellman import Mdp


def from_model(
    model: Callable[[Any], Mdp],
    parameters: ArrayLike,
    *,
    start: ArrayLike = 0,
    allowed: ArrayLike | None = None,
    episode_length: int | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """An MDP for each row of `parameters`.

    `model(θ)` is a JAX function of float64 numbers, and gives a `functional.Mdp` whose arrays
    broadcast to `[S, A, B]`. The rest is as in `mdps`.
    """
    if not callable(model):
        raise InputError(f"model is {shown(model)}; it must be a function")
    rows = _checks.array("parameters", parameters, "M", "M D", "M D E")
    with jax.enable_x64(True):
        states, actions, branches = shape = shape_of(model, rows[0])
        factors = {"members": len(rows), "states": states, "actions": actions, "branches": branches}
        _limits.check_factors("the class", factors)
        member = Retraced(jit(lambda row: [jnp.broadcast_to(x, shape) for x in model(row)], QUICK))
        first = jax.device_get(member(rows[0]))
        tables: list[list[Any]] = [[], [], []]
        for row in rows:
            for table, x, usual in zip(tables, jax.device_get(member(row)), first, strict=True):
                table.append(usual if np.array_equal(x, usual, equal_nan=True) else x)
    next_state, reward = (
        usual if all(x is usual for x in table) else np.stack(table)
        for table, usual in zip(tables[1:], first[1:], strict=True)
    )
    probs, tables = np.stack(tables[0]), []
    rest: Any = {"start": start, "episode_length": episode_length, "prior": prior, "names": names}
    with inside("the model"):
        return mdps(rewards=reward, probs=probs, next_state=next_state, allowed=allowed, **rest)


@contextmanager
def traced(what: str, advice: str = "") -> Iterator[None]:
    """Turn an exception from tracing a user's function into an `InputError` with advice."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{what} raised {type(error).__name__}: {reason}. It gets a traced array, so use "
            f"jax.numpy{advice}"
        ) from error


def shape_of(model: Callable[[Any], Mdp], row: Any) -> tuple[int, ...]:
    """The [S, A, B] to which the arrays of `model(row)` broadcast."""
    with traced("the model", "; for plain Python, use from_function"):
        found = jax.eval_shape(afresh(model), row)
    if not isinstance(found, Mdp):
        raise InputError(f"the model gave {shown(found)}; it must give a gril.functional.Mdp")
    shapes = [x.shape for x in found]
    fit = all(len(x) == 3 for x in shapes) and all(
        len({*x} - {1}) < 2 for x in zip(*shapes, strict=True)
    )
    if not fit:
        raise InputError(f"the model's arrays have the shapes {shapes}; each must be [S, A, B]")
    return tuple(np.broadcast_shapes(*shapes))
