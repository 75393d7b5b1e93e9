"""Planning in an MDP that one run has drawn or estimated for itself."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._arrays import NEVER, Index, Tensor, Timeline, runs_last
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.discounts._epochs import Epochs
from gril_jax.discounts._lookahead import PLAN_MASS, lookahead
from gril_jax.planning._units import first_best


class Sweep(NamedTuple):
    """λ for each step from an epoch's start, of which a plan uses the first `depth`."""

    weights: Float[Tensor, " D"]
    depth: Index


class DiscountedSweeps(Timeline):
    """The `Sweep` of each epoch, which goes on past its end until little of the mass is left."""

    def __init__(self, discount: Discount, epochs: Epochs, last: int) -> None:
        self.discount, self.epochs, self.last = discount, epochs, last
        self.stationary = discount._cycle == Cycle(1, 1)
        self.rows = 1 if self.stationary else int(min(epochs.lengths.max(), last))  # of a policy
        self.beyond = lookahead(discount, last, PLAN_MASS)
        self.bound = float(discount.remaining(last, self.beyond))

    def window(self, t: int) -> tuple[Sweep, int]:
        start, end = map(int, self.epochs.evaluate(np.array(t)))
        weights = self.discount.weight(start + np.arange(self.rows + self.beyond))
        steps = min(end - start, self.rows)
        depth = steps + min(lookahead(self.discount, start + steps, PLAN_MASS), self.beyond)
        return Sweep(weights, np.int32(depth)), NEVER if self.stationary else end


def optimal_policy(
    probs: Float[Tensor, "S A S"], reward: Float[Tensor, "S A"], sweep: Sweep, rows: int
) -> Int[Tensor, "rows S"]:
    """Backward induction. Row k is the policy k steps into the sweep."""
    return runs_last(partial(_induct, rows))(probs, reward, *sweep)


def _induct(rows: int, probs: Tensor, reward: Tensor, weights: Tensor, depth: Tensor) -> Tensor:
    states, actions, runs = reward.shape

    def back(done: Index, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (value, policy), k = carry, depth[0] - 1 - done
        if states <= 16:  # written out, the sum is vectorised over the runs
            later = sum(probs[:, :, s] * value[s] for s in range(states))
        else:
            later = jnp.sum(probs * value, axis=2)
        q = lax.optimization_barrier(weights[k, 0] * reward + (1 - weights[k, 0]) * later)
        value, best = q[:, 0], jnp.zeros((states, runs), jnp.int32)
        for a in range(1, actions):
            value, best = jnp.maximum(value, q[:, a]), jnp.where(q[:, a] > value, a, best)
        best = lax.optimization_barrier(best).astype(policy.dtype)
        return value, lax.dynamic_update_index_in_dim(policy, best, jnp.minimum(k, rows - 1), 0)

    empty = jnp.zeros((states, runs)), jnp.zeros((rows, states, runs), np.min_scalar_type(actions))
    return lax.fori_loop(0, depth[0], back, empty)[1]


class Plausible(NamedTuple):
    """The MDPs whose rows are within `radius` of `probs` in the 1-norm, at their best rewards."""

    probs: Float[Tensor, "S A S"]
    radius: Float[Tensor, "S A"]
    reward: Float[Tensor, "S A"]

    def q(self, value: Float[Tensor, " S"]) -> Float[Tensor, "S A"]:
        """The best of them moves up to half the radius from the worst states to the best one."""
        levels = jnp.sort(value)
        at_most = jnp.sum(self.probs[..., None, :] * (value <= levels[:-1, None]), axis=-1)
        kept = jnp.maximum(at_most - self.radius[..., None] / 2, 0)
        return self.reward + levels[-1] - jnp.sum(kept * jnp.diff(levels), axis=-1)

    def gain_policy(self, tolerance: Float[Tensor, ""]) -> Int[Tensor, "1 S"]:
        """Extended value iteration, until a round's changes span less than `tolerance`."""

        def once(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            value = carry[1].max(axis=-1)
            return value - value.min(), self.q(value - value.min())

        def unsettled(carry: tuple[Tensor, Tensor]) -> Tensor:
            return jnp.ptp(carry[1].max(axis=-1) - carry[0]) >= tolerance

        _, q = lax.while_loop(unsettled, once, (jnp.zeros(len(self.reward)), self.reward))
        return first_best(q, 1e-9)[None]

    def episode_policy(self, length: int) -> Int[Tensor, "length S"]:
        def back(value: Tensor, _: None) -> tuple[Tensor, Tensor]:
            q = self.q(value)
            return q.max(axis=-1), first_best(q, 1e-9)

        return lax.scan(back, jnp.zeros(len(self.reward)), length=length, reverse=True)[1]
