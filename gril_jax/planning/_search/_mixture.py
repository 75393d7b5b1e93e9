"""The mixture ξ as one POMDP, whose hidden state is (clock, member, state)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import NEVER, Array, Index, Record, static
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Filter
from gril_jax.envs._forms._pomdps import Pomdps
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._beliefs._backups import Pomdp
from gril_jax.planning._beliefs._planner import UnitModel
from gril_jax.planning._units import RewardUnits

MOST_STATES = 160  # beyond this, belief planning is too slow and too loose to be worth having


class TimeState(Record):
    """What the dynamics need of the step: its place in an episode, or up to the last switch."""

    length: int = static()
    cyclic: bool = static()

    @classmethod
    def of(cls, form: Form) -> "TimeState":
        if not isinstance(form, Tabular):
            return cls(1, cyclic=False)
        if form.episode_length:
            return cls(form.episode_length, cyclic=True)
        return cls(int(form.switch_at[form.switch_at < NEVER].max(initial=1)), cyclic=False)

    def at(self, t: Index) -> Index:
        return (t - 1) % self.length if self.cyclic else jnp.minimum(t, self.length) - 1

    def belief(self, form: Form, weights: Array, filter: Filter, t: Index) -> Float[Array, " K"]:
        """ξ's belief, given the posterior `weights`."""
        joint = weights[:, None] * form.beliefs(filter)
        return (jax.nn.one_hot(self.at(t), self.length)[:, None, None] * joint[None]).ravel()


def within_reach(form: Form) -> bool:
    states = TimeState.of(form).length * form.members * form.states
    return states <= MOST_STATES and form.actions * form.outcomes * states**2 <= 2**22


def mixture_model(form: Form, prior: Array) -> UnitModel:
    clock, units = TimeState.of(form), RewardUnits.of(form)
    reward: Array
    if isinstance(form, Pomdps):
        joint, reward = (
            _side_by_side(form.joint),
            form.mean_of(units(form.reward)).reshape(-1, form.actions).T,
        )
        starts = [prior[:, None] * form.initial]
    else:
        assert isinstance(form, Tabular)
        joint, reward = _from_tables(form.replace(reward=units(form.reward)), clock)
        if not form.shows_state:
            starts = [prior[:, None] * form.initial]
        else:  # the agent sees the first state, so each possible one is a start of its own
            starts = [np.outer(prior, x) for x in np.eye(form.states)[form.initial[0] > 0]]
    first, *others = (np.pad(x.ravel(), (0, x.size * (clock.length - 1))) for x in starts)
    model = Pomdp.of(joint[None], reward[None])
    return UnitModel(model, first[None], units, np.array(others))


def _side_by_side(joint: Float[Array, "M A E S S"]) -> Array:
    return np.array(
        [[scipy.linalg.block_diag(*x) for x in row] for row in np.moveaxis(np.asarray(joint), 0, 2)]
    )


def _from_tables(form: Tabular, clock: TimeState) -> tuple[Array, Array]:
    members, shape = jnp.arange(form.members), (clock.length, form.members, form.states)

    def tables(form: Tabular, tick: Index, state: Index, action: Index) -> Any:
        forecast = form.forecast(form.all_in(state), tick + 1, action)
        moved = jax.vmap(lambda filter: jax.vmap(form.state_of, (None, 0))(filter, members))
        return forecast.probs, moved(forecast.filter), forecast.reward, clock.at(tick + 2)

    tick, state, action = np.indices((clock.length, form.states, form.actions), np.int32).reshape(
        3, -1
    )
    probs, moved, paid, later = jax.device_get(
        jit(jax.vmap(tables, (None, 0, 0, 0)))(form, tick, state, action)
    )
    joint, reward = (
        np.zeros((form.actions, form.outcomes, *shape, *shape)),
        np.zeros((form.actions, *shape)),
    )
    row, e, m = np.indices(probs.shape)
    joint[action[row], e, tick[row], m, state[row], later[row], m, moved] = probs
    reward[action, tick, :, state] = paid
    size = int(np.prod(shape))
    return joint.reshape(form.actions, -1, size, size), reward.reshape(form.actions, size)
