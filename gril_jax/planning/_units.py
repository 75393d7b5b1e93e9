"""The units that planners work in, and the rule for ties.

Users often forbid an action by a huge penalty, so no tolerance here depends on the range of the
rewards. Each is relative to the value that it applies to, with a typical reward as its floor.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._core._draws import one_of
from gril_jax._core._records import Array, Real
from gril_jax._core._streams import Key
from gril_jax.discounts._discount import Discount
from gril_jax.envs._model import Form

EPS = float(np.finfo(float).eps)
MEMBER_SLACK = 1e-9  # two members' log-weights tie if they are within so many nats
_ORDINARY = 1000  # a reward is extreme if it is this much farther from the origin than the nearest


class RewardUnits(NamedTuple):
    """A reward r counts as (r − `origin`) / `size`, which is about 1 unless r is extreme."""

    origin: Real  # a reward close to a best action's mean, so that an offset costs no digits
    size: Real  # a power of 2, so that scaling is exact

    @classmethod
    def of(cls, form: Form) -> "RewardUnits":
        rewards, means = np.asarray(form.outcome_rewards), form.mean_of(form.outcome_rewards)
        best = means.max(axis=-1)
        origin = rewards.flat[np.abs(rewards - best.flat[np.abs(best).argmin()]).argmin()]
        pairs = (rewards, np.abs(rewards)), (means, form.mean_of(np.abs(rewards)))
        apart = np.hstack([np.abs(x - origin)[np.abs(x - origin) > 8 * EPS * y] for x, y in pairs])
        if not len(apart):
            return cls(origin, np.float64(2.0 ** np.frexp(origin)[1]))
        size = max(apart[apart <= _ORDINARY * apart.min()].max(), 1e-200 * apart.max())
        return cls(origin, np.float64(2.0 ** (np.frexp(size)[1] - 1)))

    def __call__(self, reward: Array) -> Array:
        return (reward - self.origin) / self.size

    @property
    def rounding(self) -> Real:
        """The rounding error that the user's rewards already have, in these units."""
        return 4 * EPS * jnp.abs(self.origin) / self.size

    def least_tied(self, best: Array, weight: Real) -> Array:
        """The least value that ties with `best`, both in these units, where λ_t is `weight`."""
        return best - tie_slack(best, weight) - weight * self.rounding

    def best(
        self,
        values: Float[Array, " K"],
        weight: Real,
        posterior: Array | None = None,
        key: Key = None,
    ) -> Int[Array, ""]:
        """The index of the first largest of normalised `values`, which are in the user's units.

        `weight` is λ_t. With a `key`, ties are drawn uniformly. If the values are means under a
        `posterior`, its rounding error also counts towards a tie.
        """
        top = self(jnp.max(values))
        doubt = 0 if posterior is None else MEMBER_SLACK * (1 - jnp.max(posterior))
        posterior_error = weight * doubt * (1 + jnp.abs(top))
        slack = tie_slack(top, weight) + posterior_error + 2 * self.rounding
        return first_best(values, self.size * slack, key)


def first_best(
    values: Float[Array, "*rows K"], slack: Array | float, key: Key = None
) -> Int[Array, "*rows"]:
    """The lowest index whose value is within `slack` of the largest; with a `key`, any of them."""
    return one_of(values >= jnp.max(values, axis=-1, keepdims=True) - slack, key)


def tie_slack(best: Array, weight: Real) -> Array:
    """How far below `best` a normalised value still ties with it, where λ_t is `weight`."""
    return jnp.clip(1e-9 * weight, 1e-14, 2e-12) * (1 + jnp.abs(best))


def most_lost(form: Form, discount: Discount, t: int, *, maximises: bool) -> float:
    """A bound on V* − V^π from step `t` on: the range of the mean rewards that π can get.

    An agent that `maximises` reward, in a member or in the mixture, never takes an action that
    costs more at once than all later steps can make up for.
    """
    means = form.mean_of(form.outcome_rewards)
    shared = 0 if form.shows_state else (0, 1)  # the member, and the state if it is hidden
    least, most = np.atleast_2d(means.min(axis=shared), means.max(axis=shared))
    span, sure = float(most.max() - least.min()), least.max(axis=-1, keepdims=True)
    if not maximises or span == 0:
        return span
    beyond = max(min(1e-9 * float(RewardUnits.of(form).size) / span, 1e-9), 1e-300)
    weight = _least_weight(discount, t, beyond)
    taken = weight * (sure - most) <= 2 * (most.max() - sure.min())
    return min(float(most.max() - least[taken].min() + beyond * span), span)


def _least_weight(discount: Discount, t: int, mass: float) -> float:
    """The least λ above 0, from step `t` until only `mass` of Γ_t is left."""
    cycle, period = discount.cycle, 1000
    steps = t + np.arange(min(max(cycle.start - t, 0), 10**6) + period if cycle else period)
    weights = discount.weight(np.append(steps, steps[:period] + discount.horizon(t, mass)))
    return float(weights[weights > 0].min(initial=1))
