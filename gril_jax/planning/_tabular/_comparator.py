"""The regret's comparator: the largest expected sum of t rewards, for each checkpoint t."""

from dataclasses import field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index, Record, pick
from gril_jax._support import _limits
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.functional._bellman import Mdp, one_step
from gril_jax.planning._recursion import extend, fresh
from gril_jax.planning._solver import Optimum
from gril_jax.planning._tabular._sweeps import in_units


class BiasedOptimum(Optimum):
    # The optimal sum after each of P phases' first step, less a constant.
    bias: Float[Array, "*C T P S"] = field(kw_only=True)


class _Best(Record):
    mdp: Mdp

    def __call__(self, value: Float[Array, " S"]) -> Float[Array, " S"]:
        return one_step(self.mdp, value, 1.0, 1.0).max(axis=-1)


def optimum(form: Tabular, members: Array, checkpoints: Array) -> BiasedOptimum:
    """Solve the undiscounted dynamic programme of each of `members`, for each checkpoint."""
    truths = len(members)
    initial = np.broadcast_to(form.initial, (form.members, form.states))[members]
    phase_starts = np.pad(form.switch_at[members], ((0, 0), (1, 0)), constant_values=1)
    scaled, (origin, size) = in_units(form)
    phases = [_Best(_gather(scaled, members, phase)) for phase in range(form.phases)]
    total = np.zeros((len(checkpoints), truths))
    bias = np.zeros((len(checkpoints), truths, form.phases, form.states))
    sums, covered = fresh(np.zeros((truths, form.states)), np.zeros(truths)), 0
    for c, t in enumerate(checkpoints):
        if form.phases > 1:  # the last step is in another phase for each t, so start again
            sums, covered = fresh(np.zeros((truths, form.states)), np.zeros(truths)), 0
        lengths = np.diff(np.minimum(phase_starts, t + 1), append=t + 1) - covered
        for phase in reversed(range(form.phases)):
            sums = extend(phases[phase], sums, np.maximum(lengths[:, phase] - 1, 0))
            bias[c, :, phase] = sums.value
            sums = extend(phases[phase], sums, np.minimum(lengths[:, phase], 1))
            if phase:
                sums = fresh(sums.value, sums.offset)
        total[c] = np.asarray(sums.offset) + np.sum(initial * np.asarray(sums.value), axis=-1)
        covered = t
    return BiasedOptimum(origin * checkpoints[:, None] + size * total, bias=size * bias)


@jit
def _gather(form: Tabular, members: Array, phase: Index) -> Mdp:
    return jax.vmap(form.mdp, (0, None))(members, phase)


class Episode(NamedTuple):
    """Axes: T truths, and the steps left of the episode's L."""

    value: Float[Array, "T L+1 S"]  # the optimal sum of 0 to L steps
    total: Float[Array, "T L+1"]  # the same from the start
    gap: Float[Array, "T L S A"]  # what an action loses with 1 to L steps left
    reward: Float[Array, "T S A"]  # the mean


class EpisodicOptimum(Optimum):
    episode: Episode = field(kw_only=True)


def episodic_optimum(form: Tabular, members: Array, checkpoints: Array) -> EpisodicOptimum:
    """For a class that starts afresh, one episode's programme says all."""
    shape = (len(members), form.episode_length, form.states, form.actions)
    _limits.check_entries("with this episode_length, the comparator", *shape)
    episode, (whole, rest) = _solve_episode(form, members), np.divmod(checkpoints, shape[1])
    sums = np.asarray(episode.total).T
    return EpisodicOptimum(whole[:, None] * sums[-1] + sums[rest], episode=episode)


@jit
@partial(jax.vmap, in_axes=(None, 0))
def _solve_episode(form: Tabular, member: Index) -> Episode:
    mdp, nothing = form.mdp(member, 0), jnp.zeros(form.states)

    def back(value: jax.Array, _: None) -> tuple[jax.Array, Array]:
        q = one_step(mdp, value, 1.0, 1.0)
        return q.max(axis=-1), q

    _, q = lax.scan(back, nothing, length=form.episode_length)
    value = jnp.concatenate([nothing[None], q.max(axis=-1)])
    return Episode(value, value @ pick(form.initial, member), value[1:, :, None] - q, q[0])
