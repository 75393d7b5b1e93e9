"""Take the noise of beliefs out of a small POMDP's regret."""

from dataclasses import field
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._vectors import across, belief_times, larger
from gril_jax._tallies import AtCheckpoints, Memory, Step, Tally, truth_slots
from gril_jax.envs._forms._model import Model, World
from gril_jax.planning._optimum import Optimum, SummedRegret
from gril_jax.planning._pomdps._dense_backups import over_reached

_BIAS_VECTORS = 6  # the most α-vectors of the control variate h; each adds to the cost of a step


class BeliefOptimum(Optimum):
    # h(b) = max_k bias[k] · b is near the optimal sum of 32 steps from b, minus a constant.
    bias: Float[Array, "T K S"] = field(kw_only=True)
    joint: Float[Array, "T A E S S"] = field(kw_only=True)
    reached: Int[Array, "T S"] | None = field(kw_only=True)  # the class's number of each state

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        onward = np.einsum("maest,mkt->maske", self.joint, self.bias, optimize=True).copy()
        bounds = AtCheckpoints(checkpoints, Optimum(self.total, self.upper))
        slot = truth_slots(truths, model.members)
        return BeliefRegret(model, slot, bounds, self.bias.mT.copy(), onward, self.reached)


def representatives(beliefs: Float[np.ndarray, "N S"], alphas: Float[np.ndarray, "N S"]) -> Array:
    """A few of `alphas`, chosen greedily so that their maximum is near that of all at `beliefs`."""
    values = alphas @ beliefs.T
    best = np.full(len(beliefs), -np.inf)
    taken: list[int] = []
    while len(taken) < _BIAS_VECTORS and np.max(values - best) > 1e-9:
        taken.append(np.maximum(values, best).sum(axis=1).argmax())
        best = np.maximum(best, values[taken[-1]])
    return alphas[taken] - np.median(best)


class BeliefRegret(SummedRegret):
    """Also subtracts the control variate h(b′) − E[h(b′) | b, a], for the truth's beliefs b.

    Each step's term is subtracted one step later. The last step's would only add noise, since no
    reward follows for it to cancel.
    """

    bias: Float[Array, "T S K"]
    onward: Float[Array, "T A S K E"]  # `bias` after each percept, times that percept's probability
    reached: Int[Array, "T S"] | None

    def start(self, world: World) -> Any:
        return super().start(world), jnp.zeros(())

    def update(self, count: Any, step: Step) -> Any:
        (received, smoothed), pending = count
        slot = pick(self.slot, step.truth)
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        before, after = (
            over_reached(x.belief, self.reached, slot) for x in (step.world, step.after)
        )
        expected = _largest_at(before, pick(self.onward, slot, step.action))
        innovation = _largest_at(after, pick(self.bias, slot)[..., None]) - expected
        return (received.add(step.reward), smoothed.add(mean - pending)), innovation

    def read(self, count: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return super().read(count[0], t, truth, memory)


def _largest_at(belief: Float[Array, " S"], vectors: Float[Array, "S K E"]) -> Real:
    """Σ_e max_k `belief` · `vectors[:, k, e]`."""
    values = belief_times(belief, vectors.reshape(len(belief), -1)).reshape(vectors.shape[1:])
    return across(jnp.add, computed_once(reduce(larger, values)), 0)[0]
