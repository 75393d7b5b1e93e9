"""Plan for the mixture ξ: by search to a fixed depth, or as a POMDP with a bound."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Float, Int

from gril_jax._base import _checks
from gril_jax._base._arrays import NEVER, Array, Index, Real, pick
from gril_jax._base._checks import check_shape
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record, static
from gril_jax._base._timelines import Fixed, Formula, Piecewise, Series
from gril_jax._compiling._jit import jit
from gril_jax._fast._random import Key, one_of
from gril_jax._fast._vectors import argmax
from gril_jax.discounts._discount import Cycle, Discount
from gril_jax.envs._class import Effort
from gril_jax.envs._forms._model import Filter, Forecast, Form
from gril_jax.envs._forms._pomdp_forms import Joint, Pomdps
from gril_jax.envs._forms._tabular import MdpArrays, Tabular, plain_mdps
from gril_jax.planning._plan import Plan, RewardUnits
from gril_jax.planning._planner import DEEPEST, Planner
from gril_jax.planning._pomdps._dense_planner import DensePlanner
from gril_jax.planning._pomdps._member import Member, Pomdp
from gril_jax.planning._tabular._comparator import under_policy
from gril_jax.planning._tabular._planner import TablePlan, fixed_point

Utility: TypeAlias = Callable[[Float[Array, " M"], Forecast], Real]
Leaf: TypeAlias = Callable[[Float[Array, " M"], Filter], Real]

_USUAL_SIZE = 150_000  # numbers at the deepest level of a tree
_NODE = 32  # a node's overhead, counted as so many numbers
LARGEST_TREE = 2**25  # of one run's tree, in numbers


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


def choose_depth(form: Form, depth: int | None, *, leaves: bool = False) -> int:
    """`depth` if its tree fits. By default the deepest whose last level has ≤ 150,000 numbers.

    With `leaves` to evaluate, the default allows a third of that.
    """
    usual = _USUAL_SIZE / (1 + 2 * leaves)
    fits = [d for d in range(1, DEEPEST + 1) if tree_size(form, d) <= usual]
    depth = depth or max(fits, default=1)
    if depth > 1 and tree_size(form, depth) > LARGEST_TREE:
        raise InputError(
            f"depth is {depth}, and its tree would hold {tree_size(form, depth):,} numbers for "
            f"each run; the limit is {LARGEST_TREE:,}. With simulations, an agent samples the tree"
        )
    return depth


def tree_size(form: Form, depth: int) -> int:
    return int((form.filter_size + _NODE) * max(form.actions * form.outcomes, 2) ** depth)


class Search(Record, ABC):
    """A way to find the actions' values in the mixture, up to `depth` steps ahead."""

    form: Form
    depth: int = static()

    @abstractmethod
    def action_values(
        self,
        weights: Float[Array, " M"],
        filter: Filter,
        t: Index,
        shares: Float[Array, " D"],
        utility: Utility,
        key: Key,
    ) -> Float[Array, " A"]:
        """Those of `expectimax` with no leaf values, or estimates of them."""

    @property
    @abstractmethod
    def scratch(self) -> int:
        """About how many numbers one run works on at a time."""

    @property
    def step_cost(self) -> int:
        """As `Pace` has it. A large `scratch` keeps blocks narrow without it."""
        return 1

    @property
    @abstractmethod
    def notes(self) -> dict[str, Any]:
        """For the result's details."""


class Exhaustive(Search):
    def action_values(
        self,
        weights: Float[Array, " M"],
        filter: Filter,
        t: Index,
        shares: Float[Array, " D"],
        utility: Utility,
        key: Key,
    ) -> Float[Array, " A"]:
        return action_values(self.form, weights, filter, t, shares, utility)

    @property
    def scratch(self) -> int:
        return tree_size(self.form, self.depth)

    @property
    def notes(self) -> dict[str, Any]:
        return {"planner": "search", "depth": self.depth}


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


def mixture_planner(
    form: Form, prior: Array, discount: Discount, steps: int, effort: Effort, *, off_policy: bool
) -> DensePlanner:
    """It also covers the states that no member reaches, since the truth may be none of them."""
    pomdp, given = mixture_model(form, prior), (RewardUnits.of(form), discount, steps, effort)
    return DensePlanner([Member(pomdp)], len(pomdp.states), *given, off_policy=off_policy)


def mixture_model(form: Form, prior: Array) -> Pomdp:
    """ξ as one POMDP, whose hidden state is (`TimeState`, member, that member's state)."""
    assert isinstance(form, Tabular | Pomdps)
    time, units = TimeState.of(form), RewardUnits.of(form)
    starts = [prior[:, None] * form.initial]
    if form.shows_state:  # the agent sees the first state, so each possible one is a start
        starts = [np.outer(prior, x) for x in np.eye(form.states)[form.initial[0] > 0]]
    if isinstance(form, Tabular):
        table, reward = _from_tables(form.replace(reward=units(form.reward)), time)
        joint = Joint.of(table, np.indices(table.shape[:2])[1])
    else:
        each = [form.joint_of(m).shifted(m * form.states) for m in range(form.members)]
        joint = Joint(*map(np.concatenate, zip(*each, strict=True)))
        reward = form.mean_of(units(form.outcome_rewards)).reshape(-1, form.actions).T
    first = np.array([np.pad(x.ravel(), (0, x.size * (time.length - 1))) for x in starts])
    return Pomdp(joint, np.ascontiguousarray(reward.T), first, np.arange(first.shape[1]))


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


_LARGEST_CROSS = 2**22  # of members² × states × outcomes, for `CommittedValue`


class BayesPolicy(Record, ABC):
    form: Form

    @abstractmethod
    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        """`key` is for its search. Ties go to the lowest action, unless there is a key `ties`."""

    @property
    def scratch(self) -> int:
        """About how many numbers one run needs while it chooses an action."""
        return 2**10

    @property
    def step_cost(self) -> int:
        return 1


class Certified(BayesPolicy):
    """Follows a plan for the mixture ξ as one POMDP, whose error has a bound."""

    time: TimeState
    plan: Plan  # of the mixture

    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        belief = self.time.belief(self.form, weights, filter, t)[None]
        action, permitted = self.plan.choose(0, belief, t, ties), self.form.permitted(filter)
        if permitted is None:
            return action
        if ties is not None:
            return one_of(self.plan.tied(0, belief, t) & permitted, ties)
        # An action that is not allowed is a copy of the first that is.
        return jnp.where(pick(permitted, action), action, one_of(permitted))


class InformedValue(Record):
    """The value if the truth were revealed at the leaf: an upper bound that ignores exploring."""

    plan: Plan

    def value(self, weights: Float[Array, " M"], filter: Filter, t: Index) -> Real:
        return jnp.sum(weights * self.plan.value(filter, t))


class CommittedValue(Record):
    """The value of following one member's policy for ever: a lower bound.

    The member is the one with the largest posterior weight × `advantage`.
    """

    advantage: Float[Array, "S M"]  # each member's optimal value minus the least of `values`
    policy: Int[Array, " M"]  # the index of each member's policy among the K distinct ones
    values: Float[Array, "K S M"]  # of each distinct policy in each member

    def value(self, weights: Float[Array, " M"], filter: Index, t: Index) -> Real:
        member = argmax(weights * pick(self.advantage, filter))
        return jnp.sum(weights * pick(self.values, pick(self.policy, member), filter))


LeafValue: TypeAlias = InformedValue | CommittedValue  # estimates ξ's normalised value at a leaf


class Searched(BayesPolicy):
    """Expectimax to a fixed `depth`, with an estimate of the value at the leaves."""

    leaves: Series[LeafValue]
    shares: Series[Array]  # γ_{t+k} / Γ_t for each step k of the search, then the remaining mass
    units: RewardUnits
    depth: int = static()

    @property
    def scratch(self) -> int:
        return tree_size(self.form, self.depth)

    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        shares = self.shares.at(t)

        def leaf(weights: Array, filter: Filter) -> Real:
            return shares[-1] * self.leaves.at(t).value(weights, filter, t + self.depth)

        q = action_values(self.form, weights, filter, t, shares[:-1], reward, leaf)
        return self.units.best(q, shares[0], weights, ties)


class WithoutLeaves(BayesPolicy):
    """The best action of a `search` for reward that counts nothing beyond its depth."""

    search: Search
    shares: Series[Array]  # as in `Searched`
    units: RewardUnits

    @classmethod
    def of(cls, search: Search, discount: Discount) -> Self:
        shares = _SearchShares(discount, search.depth)
        return cls(search.form, search, shares, RewardUnits.of(search.form))

    @property
    def scratch(self) -> int:
        return self.search.scratch

    @property
    def step_cost(self) -> int:
        return self.search.step_cost

    def action(
        self, weights: Float[Array, " M"], filter: Filter, t: Index, key: Key, ties: Key
    ) -> Index:
        shares = self.shares.at(t)[:-1]
        q = self.search.action_values(weights, filter, t, shares, reward, key)
        return self.units.best(q, shares[0], key=ties)


def searched(form: Form, planner: Planner[Any], depth: int) -> tuple[Searched, str]:
    """The policy, and the name of its estimate at the leaves."""
    leaves: Series[LeafValue] = _InformedValues(planner, depth)
    name = "the members' optimal values"
    crossed = form.members**2 * form.states * form.outcomes
    if plain_mdps(form) and planner.cycle == Cycle(1, 1) and crossed <= _LARGEST_CROSS:
        leaves, name = _CommittedValues(planner), "the most promising member's policy"
    shares = _SearchShares(planner.discount, depth)
    return Searched(form, leaves, shares, planner.units, depth), name


class _InformedValues(Piecewise[LeafValue]):
    """`InformedValue` with the plan of the leaves' step, which is so many `steps` later."""

    def __init__(self, planner: Planner[Any], steps: int) -> None:
        self.planner, self.steps = planner, steps

    def piece(self, t: int) -> tuple[LeafValue, int]:
        plan, end = self.planner.window(t + self.steps)
        return InformedValue(plan), end - self.steps

    def whole(self, last: int) -> Series[LeafValue]:
        return Fixed(InformedValue(self.planner.whole(last + self.steps)))


class _SearchShares(Formula[Array]):
    def __init__(self, discount: Discount, depth: int) -> None:
        self.discount, self.depth = discount, depth

    def evaluate(self, t: Array) -> Array:
        k = np.arange(self.depth + 1)
        weights = np.where(k < self.depth, self.discount.weight(t[:, None] + k), 1)
        return weights * self.discount.remaining(t[:, None], k)


class _CommittedValues(Piecewise[LeafValue]):
    """`CommittedValue`, computed when it is first needed."""

    def __init__(self, planner: Planner[TablePlan]) -> None:
        self.planner = planner

    def piece(self, t: int) -> tuple[CommittedValue, int]:
        return self._value, NEVER

    @cached_property
    def _value(self) -> CommittedValue:
        """Evaluate every distinct policy in every member, as one class of MDPs with one action."""
        plan = jax.device_get(self.planner.window(1)[0])
        form, weights, (origin, size) = plan.form, plan.scale.weights, plan.scale.units
        policies, place = np.unique(plan.policy[0], axis=0, return_inverse=True)
        tables = (x[None, :, 0] for x in form.full_arrays())
        crossed = under_policy(np.eye(form.actions)[policies[:, None]], *tables)
        probs, after, reward = (x.reshape(-1, 1, form.states, 1, x.shape[-1]) for x in crossed)
        never = np.zeros((len(probs), 0), np.int32)
        chains = MdpArrays(probs, probs, after, reward, form.initial, never, 0)
        values, _ = fixed_point(chains, 1, weights, 2000)
        values = values.reshape(len(policies), form.members, -1).swapaxes(1, 2)
        advantage = plan.onward[0].T - values.min(axis=(0, 2))[:, None]
        scaled = origin + size * values
        return CommittedValue(advantage.copy(), place.astype(np.int32), scaled.copy())
