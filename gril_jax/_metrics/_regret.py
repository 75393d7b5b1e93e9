"""Total reward, realised regret, and the low-variance estimate of regret."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gril_jax import _limits
from gril_jax._arrays import NEVER, Index, Tensor, Timeline, count, flat_index, pick
from gril_jax._metrics._episodes import EpisodicRegret
from gril_jax._metrics._hidden import BeliefRegret
from gril_jax._metrics._tally import Step, TableTally, Tally, regrets
from gril_jax.agents._protocol import Memory
from gril_jax.envs._class import FiniteClass
from gril_jax.envs._form import World
from gril_jax.envs._pomdp_form import Pomdps
from gril_jax.envs._tabular import Tabular
from gril_jax.planning._beliefs._comparator import optimum_bounds
from gril_jax.planning._comparator import Optimum, optimum
from gril_jax.planning._episodes import solve_episode


class AtCheckpoints(Timeline):
    """Arrays whose first axis is the checkpoints. A window is the row of the next checkpoint."""

    def __init__(self, checkpoints: Tensor, rows: Any) -> None:
        self.checkpoints, self.rows = checkpoints, rows

    def window(self, t: int) -> tuple[Any, int]:
        last = len(self.checkpoints) - 1
        c = min(int(np.searchsorted(self.checkpoints, t)), last)
        row = type(self.rows)(*(table[c] for table in self.rows))
        return row, NEVER if c == last else int(self.checkpoints[c]) + 1


class CountedRegret(TableTally):
    """Counts each outcome, so that totals do not drift and each checkpoint can have its own h.

    For any h, r + h(s') − E[r + h(s') | s, a] has mean 0. Taking it from each reward leaves
    E[r + h(s') | s, a] − h(s'), which has little noise if h is near the optimal bias.
    """

    form: Tabular
    slot: Int[Tensor, " M"]  # of each member among the truths
    optimum: Optimum  # at the next checkpoint

    def start(self, world: World) -> Int[Tensor, " P*S*A*B"]:
        return jnp.zeros(self.form.probs[0].size, jnp.int32)

    def update(self, counts: Tensor, step: Step) -> Int[Tensor, " P*S*A*B"]:
        phase = self.form.phase(step.truth, step.t)
        outcome = (phase, step.world, step.action, step.percept.outcome)
        return count(counts, flat_index(self.form.probs.shape[1:], *outcome), 1)

    def absorb(self, count: Tensor, counts: Int[Tensor, " S*A*B"]) -> Int[Tensor, " P*S*A*B"]:
        return count + counts

    def read(self, count: Tensor, t: Index, truth: Index, memory: Memory) -> dict[str, Tensor]:
        slot = pick(self.slot, truth)
        received = smoothed = jnp.float64(0)
        for phase, counts in enumerate(count.reshape(self.form.probs.shape[1:])):
            dynamics, bias = self.form.dynamics(truth, phase), pick(self.optimum.bias, slot, phase)
            rise = pick(bias, dynamics.next_state) - bias[:, None, None]  # small, where h is not
            mean = jnp.sum(dynamics.probs * (dynamics.reward + rise), axis=-1, keepdims=True)
            worth = mean - rise
            received += jnp.sum(counts * dynamics.reward)
            smoothed += jnp.sum(counts * worth)
        return regrets(pick(self.optimum.total, slot), received, smoothed)


def regret_tally(environments: FiniteClass, truths: Tensor, checkpoints: Tensor) -> Tally:
    """The tally for runs whose truths are among the members `truths`, in ascending order."""
    form = environments.form
    slot = np.searchsorted(truths, np.arange(form.members)).astype(np.int32)
    if isinstance(form, Pomdps):
        bounds = optimum_bounds(form, truths, checkpoints, environments.effort)
        return BeliefRegret(form.mean_reward, slot, cast(Any, AtCheckpoints(checkpoints, bounds)))
    assert isinstance(form, Tabular)
    if 0 < form.episode_length < checkpoints[-1]:
        shape = (len(truths), form.episode_length, form.states, form.actions)
        _limits.check_entries("with this episode_length, the comparator", *shape)
        return EpisodicRegret(slot, solve_episode(form, truths))
    best = AtCheckpoints(checkpoints, optimum(form, truths, checkpoints))
    return CountedRegret(form, slot, cast(Optimum, best))
