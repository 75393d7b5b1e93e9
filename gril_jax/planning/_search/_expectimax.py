"""Expectimax from one run's posterior, to a fixed depth. It is exact for that depth only."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Float

from gril_jax._numerics._records import Array, Index, Real
from gril_jax._support import _checks
from gril_jax._support._checks import check_shape
from gril_jax._support._errors import InputError
from gril_jax.envs._contracts._form import Forecast, Form
from gril_jax.envs._contracts._model import Filter
from gril_jax.planning._planner import DEEPEST

Utility: TypeAlias = Callable[[Float[Array, " M"], Forecast], Real]
Leaf: TypeAlias = Callable[[Float[Array, " M"], Filter], Real]

_USUAL_SIZE = 150_000  # numbers at the deepest level of a tree
_NODE = 32  # a node's overhead, counted as so many numbers
_LARGEST_SIZE = 2**25


def action_values(
    form: Form,
    weights: Float[Array, " M"],
    filter: Filter,
    t: Index,
    shares: Float[Array, " D"],
    utility: Utility,
    leaf: Leaf | None = None,
) -> Float[Array, " A"]:
    """`expectimax`, unchecked."""

    def of(action: Index) -> Real:
        forecast = form.forecast(filter, t, action)
        now = shares[0] * utility(weights, forecast)
        if len(shares) == 1 and leaf is None:
            return now

        def after(weights: Array, filter: Filter) -> Real:
            if len(shares) == 1 and leaf:
                return leaf(weights, filter)
            return jnp.max(action_values(form, weights, filter, t + 1, shares[1:], utility, leaf))

        return now + jnp.sum(jax.vmap(after)(weights[None] * forecast.probs, forecast.filter))

    values = jnp.asarray(jax.vmap(of)(jnp.arange(form.actions, dtype=jnp.int32)))
    return form.only_permitted(values, filter)


def reward(weights: Float[Array, " M"], forecast: Forecast) -> Real:
    return forecast.reward @ weights


def shannon(weights: Float[Array, " M"], forecast: Forecast) -> Real:
    """The mean of −log ξ(e)."""
    mixture = forecast.probs @ weights
    return xlogy(mixture.sum(), mixture.sum()) - jnp.sum(xlogy(mixture, mixture))


def square(weights: Float[Array, " M"], forecast: Forecast) -> Real:
    """The mean of −ξ(e)."""
    mixture = forecast.probs @ weights
    return -jnp.sum(mixture**2) / jnp.maximum(mixture.sum(), 1e-300)


def information(weights: Float[Array, " M"], forecast: Forecast) -> Real:
    """The expected fall in posterior entropy: H(ξ) − Σ w(ν) H(ν)."""
    return shannon(weights, forecast) - forecast.entropy @ weights


def checked_depth(depth: Any) -> int | None:
    return None if depth is None else _checks.integer("depth", depth, 1, DEEPEST)


def choose_depth(form: Form, depth: int | None, *, leaves: bool = False) -> int:
    """`depth` if its tree fits. By default the deepest whose last level has ≤ 150,000 numbers.

    With `leaves` to evaluate, the default allows a third of that.
    """
    usual = _USUAL_SIZE / (1 + 2 * leaves)
    fits = [d for d in range(1, DEEPEST + 1) if tree_size(form, d) <= usual]
    depth = depth or max(fits, default=1)
    if depth > 1 and tree_size(form, depth) > _LARGEST_SIZE:
        raise InputError(
            f"depth is {depth}, and its tree would hold {tree_size(form, depth):,} numbers for "
            f"each run; the limit is {_LARGEST_SIZE:,}"
        )
    return depth


def tree_size(form: Form, depth: int) -> int:
    return int((form.filter_size + _NODE) * max(form.actions * form.outcomes, 2) ** depth)


def expectimax(
    form: Form,
    weights: Float[Array, " M"],
    filter: Filter,
    t: Index,
    shares: Float[Array, " D"],
    *,
    utility: Utility = reward,
    leaf: Leaf | None = None,
) -> Float[Array, " A"]:
    """For each action at step `t`, the best expected Σ_k `shares[k]` × utility of step t + k.

    Weights in the tree are joint probabilities of a member and a path, never normalised. So
    `utility` and `leaf` must be homogeneous in them. An action that is not allowed has −∞.

    Args:
        weights: the posterior, and `filter` its filter.
        shares: one for each step of the search. Its work grows as (actions × outcomes)^D.
        utility: of the weights and an action's `Forecast`; by default the mean reward.
        leaf: of the weights and the filter after the last step, and added to the sum.
    """
    check_shape("weights", weights := jnp.asarray(weights), (form.members,))
    check_shape("shares", shares := jnp.asarray(shares), (None,))
    choose_depth(form, _checks.integer("the number of shares", len(shares), 1, DEEPEST))
    return action_values(form, weights, filter, t, shares, utility, leaf)
