"""The regret's comparator: the largest expected sum of t rewards, for each checkpoint t."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._arrays import Index, Record, Tensor, pick
from gril_jax._compiling import jit
from gril_jax.envs._tabular import Dynamics, Tabular
from gril_jax.planning._induction import in_units
from gril_jax.planning._recursion import extend, fresh


class Optimum(NamedTuple):
    """Axes: C checkpoints, T truths, P phases, S states."""

    total: Float[Tensor, "C T"]
    bias: Float[Tensor, "C T P S"]  # the optimal sum after a phase's first step, less a constant


class _Best(Record):
    dynamics: Dynamics

    def __call__(self, value: Float[Tensor, " S"]) -> Float[Tensor, " S"]:
        return undiscounted(self.dynamics, value).max(axis=-1)


def optimum(form: Tabular, members: Tensor, checkpoints: Tensor) -> Optimum:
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
    return Optimum(origin * checkpoints[:, None] + size * total, size * bias)


def undiscounted(dynamics: Dynamics, value: Float[Tensor, " S"]) -> Float[Tensor, "S A"]:
    """The expected reward of one step, plus `value` of the state that it reaches."""
    return jnp.sum(dynamics.probs * (dynamics.reward + pick(value, dynamics.next_state)), axis=-1)


@jit
def _gather(form: Tabular, members: Tensor, phase: Index) -> Dynamics:
    return jax.vmap(form.dynamics, (0, None))(members, phase)
