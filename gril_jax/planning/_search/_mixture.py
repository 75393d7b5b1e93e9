"""The mixture ξ as one POMDP, whose hidden state is (time state, member, state)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index, Record, static
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Filter
from gril_jax.envs._forms._pomdps import Pomdps
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._beliefs._backups import Pomdp
from gril_jax.planning._beliefs._planner import UnitModel
from gril_jax.planning._units import RewardUnits

MOST_STATES = 160  # beyond this, belief planning is too slow and too loose to be worth having


class TimeState(Record):
    """The part of the step number that the dynamics depend on, as one of `length` values.

    It is the place in the episode if `cyclic`, and otherwise the step, capped at the last switch.
    """

    length: int = static()
    cyclic: bool = static()

    @classmethod
    def of(cls, form: Form) -> "TimeState":
        if not isinstance(form, Tabular):
            return cls(1, cyclic=False)
        if form.episode_length:
            return cls(form.episode_length, cyclic=True)
        return cls(form.last_switch, cyclic=False)

    def at(self, t: Index) -> Index:
        return (t - 1) % self.length if self.cyclic else jnp.minimum(t, self.length) - 1

    def belief(self, form: Form, weights: Array, filter: Filter, t: Index) -> Float[Array, " K"]:
        """ξ's belief, given the posterior `weights`."""
        joint = weights[:, None] * form.beliefs(filter)
        return (jax.nn.one_hot(self.at(t), self.length)[:, None, None] * joint[None]).ravel()


def within_reach(form: Form) -> bool:
    """Whether the mixture is small enough for belief planning."""
    states = TimeState.of(form).length * form.members * form.states
    return states <= MOST_STATES and form.actions * form.outcomes * states**2 <= 2**22


def mixture_model(form: Form, prior: Array) -> UnitModel:
    assert isinstance(form, Tabular | Pomdps)
    time, units = TimeState.of(form), RewardUnits.of(form)
    starts = [prior[:, None] * form.initial]
    if form.shows_state:  # the agent sees the first state, so each possible one is a start
        starts = [np.outer(prior, x) for x in np.eye(form.states)[form.initial[0] > 0]]
    if isinstance(form, Tabular):
        joint, reward = _from_tables(form.replace(reward=units(form.reward)), time)
    else:
        joint = _block_diagonal(form.joint)
        reward = form.mean_of(units(form.reward)).reshape(-1, form.actions).T
    first, *others = (np.pad(x.ravel(), (0, x.size * (time.length - 1))) for x in starts)
    model = Pomdp.of(joint[None], reward[None])
    return UnitModel(model, first[None], units, np.array(others))


def _block_diagonal(joint: Float[Array, "M A E S S"]) -> Array:
    return np.array(
        [[scipy.linalg.block_diag(*x) for x in row] for row in np.moveaxis(np.asarray(joint), 0, 2)]
    )


def _from_tables(form: Tabular, time: TimeState) -> tuple[Array, Array]:
    members, shape = jnp.arange(form.members), (time.length, form.members, form.states)

    def tables(form: Tabular, tick: Index, state: Index, action: Index) -> Any:
        forecast = form.forecast(form.all_in(state), tick + 1, action)
        moved = jax.vmap(lambda filter: jax.vmap(form.state_of, (None, 0))(filter, members))
        return forecast.probs, moved(forecast.filter), forecast.reward, time.at(tick + 2)

    rows = np.indices((time.length, form.states, form.actions), np.int32).reshape(3, -1)
    tick, state, action = rows
    probs, moved, paid, later = jax.device_get(jit(jax.vmap(tables, (None, 0, 0, 0)))(form, *rows))
    joint = np.zeros((form.actions, form.outcomes, *shape, *shape))
    reward = np.zeros((form.actions, *shape))
    row, e, m = np.indices(probs.shape)
    joint[action[row], e, tick[row], m, state[row], later[row], m, moved] = probs
    reward[action, tick, :, state] = paid
    size = int(np.prod(shape))
    return joint.reshape(form.actions, -1, size, size), reward.reshape(form.actions, size)
