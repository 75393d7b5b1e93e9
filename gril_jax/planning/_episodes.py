"""The undiscounted dynamic programme of one episode."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gril_jax._arrays import Index, Tensor, pick
from gril_jax._compiling import jit
from gril_jax.envs._tabular import Tabular
from gril_jax.planning._comparator import undiscounted


class Episode(NamedTuple):
    """Axes: T truths, and the steps left of the episode's L."""

    value: Float[Tensor, "T L+1 S"]  # the optimal sum of 0 to L steps
    total: Float[Tensor, "T L+1"]  # the same from the start
    gap: Float[Tensor, "T L S A"]  # what an action loses with 1 to L steps left
    reward: Float[Tensor, "T S A"]  # the mean


@jit
@partial(jax.vmap, in_axes=(None, 0))
def solve_episode(form: Tabular, member: Index) -> Episode:
    dynamics, nothing = form.dynamics(member, 0), jnp.zeros(form.states)

    def back(value: Tensor, _: None) -> tuple[Tensor, Tensor]:
        q = undiscounted(dynamics, value)
        return q.max(axis=-1), q

    _, q = lax.scan(back, nothing, length=form.episode_length)
    value = jnp.concatenate([nothing[None], q.max(axis=-1)])
    return Episode(value, value @ pick(form.initial, member), value[1:, :, None] - q, q[0])
