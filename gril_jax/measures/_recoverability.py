"""The recoverability gap: how much of the optimal value the first t − 1 actions can cost."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from gril_jax._numerics._compiling import jit, tuned_jit
from gril_jax._numerics._records import Array, Index
from gril_jax._study._experiment import Experiment
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError
from gril_jax.agents import Informed, Problem
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.planning._tabular._planner import TablePlan
from gril_jax.planning._tabular._sweeps import Backups, best_of

_STEPS_PER_CALL = 1024  # so that Python regains control, and can handle Ctrl-C


def recoverability_gaps(
    environments: EnvironmentClass, *, discount: Discount, at: ArrayLike
) -> xr.Dataset:
    """sup_π |E^{π*} V*_t − E^π V*_t| in each member, exactly, for MDPs and machines.

    A member is recoverable if this tends to 0, which no finite t decides.

    Returns:
        By (member, t): `recoverability_gap`, and by t the `bound` on its error from the plan's.
    """
    steps = np.unique(_checks.integers("at", at, "C", "", low=1, high=_limits.STEPS))
    experiment = Experiment.of(
        environments, Informed(), steps=steps[-1], discount=discount, checkpoints=steps
    )
    with jax.enable_x64(True):
        problem = Problem(experiment.environments, discount, experiment.steps)
        if not isinstance(problem.form, Tabular):
            raise InputError("the recoverability gap is known for mdps and machines, not pomdps")
        gaps = np.stack([gaps_at(problem, t) for t in steps.tolist()], axis=-1)
        planner: Any = problem.plan
        bound = np.full(len(steps), 2 * planner.bound)
    names = np.array(experiment.environments.names, dtype=object)
    return xr.Dataset(
        {"recoverability_gap": (("member", "t"), gaps), "bound": ("t", bound)},
        {"member": names, "t": steps.astype(np.int64)},
    )


def gaps_at(problem: Problem, t: int) -> Float[np.ndarray, " M"]:
    """Each member's recoverability gap at step `t`.

    It backs V*_t up to step 1 under three policies: the one that minimises E V*_t, the member's
    optimal one, and the one that maximises it.
    """
    planner: Any = problem.plan
    plan, _ = planner.window(t)
    means = jnp.stack([_optimal_values(plan, np.int32(t))] * 3)
    while t > 1:
        plan, _ = planner.window(t - 1)
        first = max(int(plan.scale.first), t - _STEPS_PER_CALL)
        means, t = jax.block_until_ready(_back(plan, means, np.int32(first), np.int32(t))), first
    worst, optimal, best = np.sum(np.asarray(plan.form.initial) * np.asarray(means), axis=-1)
    return planner.units.size * np.maximum(optimal - worst, best - optimal)


@jit
def _optimal_values(plan: TablePlan, t: Index) -> Float[Array, "M S"]:
    return jax.vmap(lambda s: plan.values_in(s, t), out_axes=1)(jnp.arange(plan.form.states))


@tuned_jit
def _back(plan: TablePlan, means: Array, first: Index, stop: Index) -> Float[Array, "3 M S"]:
    backups = Backups.of(plan.form)

    def step(done: Index, means: Array) -> Array:
        t = stop - 1 - done
        worst, optimal, best = (backups.q(plan.form.onward(mean, t), t, 0.0) for mean in means)
        followed = jnp.sum(optimal.T * plan.policies(t), axis=-1)
        return jnp.stack([-best_of(-worst), followed, best_of(best)])

    return lax.fori_loop(0, stop - first, step, means)
