"""ρUCT (Veness, Ng, Hutter, Uther and Silver 2011): search the mixture ξ by sampled paths.

A path takes an untried action if its node has one, and otherwise the action of the best upper
confidence bound. It adds one node to the tree, and is finished by random actions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Complex, Float, Int

from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._checks import is_ours
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record, static
from gril_jax._fast._lanes import computed_once, runs_last
from gril_jax._fast._loops import written_out
from gril_jax._fast._random import (
    Key,
    Purpose,
    below,
    cumulative,
    draw_outcome,
    key_for,
    noise_for,
    one_of,
    uniforms,
    word_of,
)
from gril_jax._fast._vectors import across, count, larger, times_vector
from gril_jax.envs._forms._model import Filter, Form
from gril_jax.planning import _search
from gril_jax.planning._search import LARGEST_TREE, Search, Utility

Keys: TypeAlias = Callable[[Index], Key]  # a path's, by number

DEEPEST, MOST_SIMULATIONS = 256, 10**6
_USUAL_DEPTH = 6
_EXPLORATION = math.sqrt(2)  # C


class _Simulator(Record, ABC):
    """Takes one path's steps. A step's utility is moved onto [0, 1]."""

    form: Form
    low: Real
    span: Real

    @abstractmethod
    def start(self, keys: Keys) -> Any: ...

    @abstractmethod
    def step(self, state: Any, t: Index, action: Index, key: Key) -> tuple[Any, Index, Real]:
        """The next state, the outcome's index in a `Forecast`, and the step's utility."""

    def permitted(self, state: Any) -> Bool[Array, " A"] | None:
        return self.form.permitted(state[1]) if self.form.shows_state else None


class _InOneMember(_Simulator):
    """For reward it is enough to draw one member for each path, as POMCP does."""

    cdf: Float[Array, " M"]
    filter: Filter

    def start(self, keys: Keys) -> Any:
        member = computed_once(draw_outcome(keys(0), self.cdf))
        return member, self.form.world_of(self.filter, member, keys(1))

    def step(self, state: Any, t: Index, action: Index, key: Key) -> tuple[Any, Index, Real]:
        world, percept = self.form.step(state[0], state[1], t, action, key)
        return (state[0], world), self.form.branch(t, percept), self.form.paid(world, percept)


class _InTheMixture(_Simulator):
    """Information needs the posterior along the path."""

    weights: Float[Array, " M"]
    filter: Filter
    utility: Utility = static()

    def start(self, keys: Keys) -> Any:
        return self.weights, self.filter

    def step(self, state: Any, t: Index, action: Index, key: Key) -> tuple[Any, Index, Real]:
        weights, forecast = state[0], self.form.forecast(state[1], t, action)
        mixture = computed_once(forecast.probs @ weights)
        outcome = computed_once(draw_outcome(key, cumulative(mixture)))
        posterior = weights * pick(forecast.probs, outcome) / pick(mixture, outcome)
        filter = jax.tree.map(lambda x: pick(x, outcome), forecast.filter)
        return (posterior, filter), outcome, self.utility(weights, forecast)


class _Tree(NamedTuple):
    """Path i may add node i + 1. Node 0 is the root, and the last stands for all that are not."""

    # Visits + i × returns, so that one scatter adds both. They only steer, so float32 is enough.
    tried: Complex[jax.Array, " NA"]
    choices: Int[jax.Array, " N"]  # the action that the next path takes; −1 for any
    children: Int[Array, " NAE"]
    root: Complex[Array, " A"]  # as `tried`, in float64


class _Path(NamedTuple):
    nodes: Int[Array, " D"]
    actions: Int[Array, " D"]
    utilities: Float[Array, " D"]
    permitted: Bool[Array, "D A"] | None


class Uct(Search):
    simulations: int = static()
    rewards: Float[Array, " 2"]  # the least and the largest

    @classmethod
    def of(cls, form: Form, depth: int | None, simulations: int) -> Self:
        search = cls(form, depth or _USUAL_DEPTH, simulations, np.array(form.reward_range(), float))
        if search.size > LARGEST_TREE:
            raise InputError(
                f"simulations is {simulations:,}, and its tree would hold {search.size:,} numbers "
                f"for each run; the limit is {LARGEST_TREE:,}"
            )
        return search

    @property
    def size(self) -> int:
        return (self.simulations + 2) * self.form.actions * (self.form.outcomes + 3)

    @property
    def scratch(self) -> int:
        """A path touches little of the tree."""
        return self.size // 64 + self.form.filter_size * self.form.outcomes

    @property
    def step_cost(self) -> int:
        return self.simulations * self.depth

    @property
    def notes(self) -> dict[str, Any]:
        return {"planner": "ρUCT", "depth": self.depth, "simulations": self.simulations}

    def action_values(
        self,
        weights: Float[Array, " M"],
        filter: Filter,
        t: Index,
        shares: Float[Array, " D"],
        utility: Utility,
        key: Key,
    ) -> Float[Array, " A"]:
        """Each action's mean return at the root, or −∞ if no path took it."""
        simulator, word = self._simulator(weights, filter, utility), word_of(key)
        to_come = jnp.cumsum(shares[::-1])[::-1]
        # A step's share in the return from each step on, which then lies in [0, 1].
        parts = jnp.triu(shares[None] / jnp.where(to_come > 0, to_come, 1)[:, None])

        def simulate(i: Index, tree: _Tree) -> _Tree:
            def keys(number: Index) -> Key:
                number += i * (2 * len(shares) + 3)
                return (
                    noise_for(word, number)
                    if is_ours(self.form)
                    else key_for(word, Purpose.ACT, number)
                )

            tree, path = self._walk(tree, simulator, t, len(shares), i + 1, keys)
            gains = (path.utilities - simulator.low) / simulator.span
            return self._learn(tree, path, times_vector(parts, gains), keys(2))

        nodes, actions = self.simulations + 2, self.form.actions
        empty = _Tree(
            tried=jnp.zeros(nodes * actions, jnp.complex64),
            choices=jnp.full(nodes, -1, jnp.int32),
            children=jnp.full(nodes * actions * self.form.outcomes, nodes - 1, jnp.int32),
            root=jnp.zeros(actions, complex),
        )
        root = lax.fori_loop(jnp.int32(0), jnp.int32(self.simulations), simulate, empty).root
        means = to_come[0] * (simulator.low + simulator.span * root.imag / root.real)
        return jnp.where(root.real > 0, means, -jnp.inf)

    def _walk(
        self, tree: _Tree, simulator: _Simulator, t: Index, steps: int, new: Index, keys: Keys
    ) -> tuple[_Tree, _Path]:
        """One path. Where it leaves the tree, that gains the node `new`."""
        outside, actions = self.simulations + 1, self.form.actions

        def step(carry: Any, k: Index) -> Any:
            node, state, last_edge = carry
            permitted, key = simulator.permitted(state), keys(2 * k + 3)
            any_action = below(key, actions) if permitted is None else one_of(permitted, key)
            choice = pick(tree.choices, node)
            action = computed_once(jnp.where(choice < 0, any_action, choice))
            state, outcome, utility = simulator.step(state, t + k, action, keys(2 * k + 4))
            edge = (node * actions + action) * self.form.outcomes + outcome
            carry = pick(tree.children, edge), state, jnp.where(node == outside, last_edge, edge)
            return computed_once((carry, _Path(node, action, jnp.asarray(utility), permitted)))

        start = jnp.int32(0), simulator.start(keys), jnp.int32(0)
        (end, _, edge), path = written_out(step, start, steps)
        children = count(tree.children, edge, jnp.where(end == outside, new - outside, 0))
        return tree._replace(children=children), path

    def _learn(self, tree: _Tree, path: _Path, returns: Float[Array, " D"], key: Key) -> _Tree:
        """Count the path, and settle what the next one to reach each of its nodes will do."""
        actions, is_inside = self.form.actions, path.nodes <= self.simulations
        news = lax.complex(jnp.ones_like(returns), returns)
        pairs = path.nodes * actions + path.actions
        tried = tree.tried.at[pairs].add(news.astype(jnp.complex64), mode="promise_in_bounds")
        own = pick(tried.reshape(-1, actions), path.nodes)
        permitted = jnp.ones(own.shape, bool) if path.permitted is None else path.permitted
        choices = runs_last(_next_choices)(own, permitted, uniforms(key, len(own)))
        return tree._replace(
            tried=tried,
            choices=tree.choices.at[path.nodes].set(
                jnp.where(is_inside, choices, -1), mode="promise_in_bounds"
            ),
            root=tree.root + jnp.where(np.arange(actions) == path.actions[0], news[0], 0),
        )

    def _simulator(self, weights: Array, filter: Filter, utility: Utility) -> _Simulator:
        if utility is _search.reward:
            least, most = self.rewards
            spread = jnp.where(most > least, most - least, 1)
            return _InOneMember(self.form, least, spread, cumulative(weights), filter)
        entropy = math.log(max(self.form.outcomes, 2))
        low, span = (-1.0, 1.0) if utility is _search.square else (0.0, entropy)
        return _InTheMixture(self.form, low, span, weights, filter, utility)


def _next_choices(
    tried: Complex[Array, "D A N"], permitted: Bool[Array, "D A N"], unit: Float[Array, "D N"]
) -> Int[Array, "D N"]:
    """At D nodes: any untried action, or else that of the best upper confidence bound."""
    visits, returns, unit = computed_once((tried.real, tried.imag, unit))
    total = across(jnp.add, visits, 1)
    is_untried = (permitted & (visits == 0)).astype(jnp.float32)
    reach = computed_once(_EXPLORATION * jnp.sqrt(jnp.log(total)))
    bounds = jnp.where(visits > 0, (returns + reach * jnp.sqrt(visits)) / visits, -1)
    wanted = jnp.ceil(unit * across(jnp.add, is_untried, 1)[:, 0])  # counts the untried from 1

    def consider(carry: tuple[Array, Array, Array], action: Index) -> Any:
        best, choice, passed = carry
        untried = is_untried[:, action]
        bound = jnp.where((untried > 0) & (passed + 1 == wanted), jnp.inf, bounds[:, action])
        return (
            larger(bound, best),
            jnp.where(bound > best, action, choice),
            passed + untried,
        ), None

    start = -jnp.ones_like(unit), jnp.zeros(unit.shape, jnp.int32), jnp.zeros_like(unit)
    return computed_once(written_out(consider, start, visits.shape[1])[0][1])
