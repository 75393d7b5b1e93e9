"""What a user's code can get wrong within a kernel, where nothing can be raised."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Flag, Index, pick
from gril_jax._base._errors import InputError
from gril_jax.envs._aligning import Reader
from gril_jax.envs._forms._model import Model, World


class Fault(NamedTuple):
    """The first thing in a run that a user's code got wrong. The host turns it into an error."""

    kind: Int[Array, "*runs"]
    value: Float[Array, "*runs"]  # the action or the reward
    state: Int[Array, "*runs"]

    def unless(self, sound: Flag, kind: Index, value: Any, state: Index = 0) -> "Fault":
        now = Fault(
            *(jnp.asarray(x, y.dtype) for x, y in zip((kind, value, state), self, strict=True))
        )
        return jax.tree.map(partial(jnp.where, sound | (self.kind > 0)), self, now)


NO_ACTION, FORBIDDEN_ACTION, STRANGE_PERCEPT = 1, 2, 3  # the kinds of `Fault`


def checked_action(action: Any, truths: Model, world: World, fault: Fault) -> tuple[Index, Fault]:
    """A user's action, or 0 and a `Fault` if it is impossible. Look-ups check no index."""
    if np.shape(action) != ():
        raise InputError(f"its action has shape {list(np.shape(action))}; it must be one number")
    given = jnp.asarray(action).astype(float)
    valid = (given >= 0) & (given < truths.actions) & (given == jnp.floor(given))
    taken = jnp.where(valid, given, 0).astype(jnp.int32)
    fault = fault.unless(valid, NO_ACTION, given)
    if (permitted := truths.permitted(world)) is not None:
        fault = fault.unless(pick(permitted, taken), FORBIDDEN_ACTION, given, world)
    return taken, fault


def explained(fault: Fault, truths: Model, reader: Reader | None, t: int) -> str:
    """The error for one run's fault, which was found by step `t`."""
    if fault.kind == STRANGE_PERCEPT and reader:
        return f"by step {t:,} it got the reward {fault.value:.15g}; {reader.rule}"
    if fault.kind == NO_ACTION:
        rule = f"an action must be a whole number from 0 to {truths.actions - 1:,}"
    else:
        rule = f"it is not allowed in state {fault.state:,}"
    if fault.value == -1:
        rule += ". BestArm gives -1 if the belief's draw has a NaN"
    return f"it took the action {fault.value:.15g} by step {t:,}; {rule}"
