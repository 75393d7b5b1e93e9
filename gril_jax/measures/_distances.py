"""Distances between the laws of futures, and how far a posterior will shift.

A *side* is one of the two laws, which is a mixture of members together with a policy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import softmax

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._base._settings import own_settings
from gril_jax._base._timelines import windows
from gril_jax._compiling._jit import jit
from gril_jax._fast._random import Purpose, fold
from gril_jax.agents import Agent, Problem
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
from gril_jax.envs._forms._model import Filter, Form
from gril_jax.measures._values import Brancher, Histories, Snapshot, mean_and_noise
from gril_jax.planning import Plan
from gril_jax.planning._plan import RewardUnits

_PAGE_NUMBERS = 2**19  # the most numbers that one call of `_expand` returns


class SidePolicy(NamedTuple):
    """With a `plan`, the optimal policy of `member` (None for the truth). Else fixed `probs`."""

    plan: Plan | None
    member: Index | None
    probs: Float[Array, " A"] | None

    def law(self, form: Form, truth: Index, filter: Filter, t: Index) -> Float[Array, " A"]:
        if self.plan is None:
            return jnp.asarray(self.probs)
        return self.plan.action_law(truth if self.member is None else self.member, filter, t, True)


class Nodes(NamedTuple):
    """N nodes of the trees. `history` is the index of the root that each descends from."""

    history: Int[Array, " N"]
    truth: Int[Array, " N"]
    weights: Float[Array, "N 2 M"]  # on each side, the joint probability of member and path
    filter: Filter

    def take(self, rows: Array) -> "Nodes":
        return Nodes(*(column[rows] for column in self))


class Tree:
    """The futures of `depth` steps. A history with more than `most` of them is sampled."""

    def __init__(
        self,
        problem: Problem,
        discount: Discount | None,
        policies: tuple[SidePolicy, SidePolicy],
        depth: int,
        most: int,
    ) -> None:
        self.form, self.policies, self.depth, self.most = problem.form, policies, depth, most
        self.discount, self.origin = discount, RewardUnits.of(problem.form).origin
        self.width = self.form.actions * self.form.outcomes
        self._expand = _expand.for_study((self.form, policies))

    def compare(self, roots: Nodes, t: int, streams: Array) -> dict[str, Array]:
        """For each history, the distance between the sides and the difference of their values."""
        distance, difference, exact = self._enumerate(roots, t)
        noises = np.zeros((2, len(exact)))
        if not exact.all():
            rest = np.flatnonzero(~exact)
            sampled = self._sample(roots.take(rest), t, streams[rest])
            (distance[rest], difference[rest]), noises[:, rest] = mean_and_noise(sampled)
        found = {"distance": distance, "noise": noises[0], "exact": exact}
        if self.discount is None:
            return found
        return found | {"value_difference": difference, "value_noise": noises[1]}

    def _enumerate(self, nodes: Nodes, t: int) -> tuple[Array, Array, Array]:
        """Each history's distance and value difference, and whether it had few enough futures."""
        total = partial(np.bincount, minlength=len(nodes.history))
        difference, exact = np.zeros(len(nodes.history)), np.ones(len(nodes.history), bool)
        for k, share in enumerate(self._shares(t)):
            children, rewards = self._children(nodes, t + k)
            difference += share * total(nodes.history, rewards[:, 0] - rewards[:, 1])
            possible = children.weights.any(axis=(1, 2))
            exact &= total(children.history[possible]) <= self.most
            nodes = children.take(possible & exact[children.history])
            if not exact.any():
                break
        first, second = nodes.weights.sum(axis=-1).T
        return total(nodes.history, np.abs(first - second) / 2).astype(float), difference, exact

    def _sample(self, roots: Nodes, t: int, streams: Array) -> Float[Array, "2 N most"]:
        """One estimate of the distance and of the value difference from each sampled path.

        Paths are drawn from the even mixture of the two sides, which keeps both estimates bounded.
        """
        nodes = roots.take(np.repeat(np.arange(len(streams)), self.most))
        seeds = fold(streams, np.array([(Purpose.BRANCH << 32) + t]))
        words = fold(seeds[:, None], np.arange(self.most)).ravel()
        difference, rows = np.zeros(len(words)), np.arange(len(words))
        for k, share in enumerate(self._shares(t)):
            children, rewards = self._children(nodes, t + k)
            difference += share * (rewards[:, 0] - rewards[:, 1])
            masses = children.weights.sum(axis=(1, 2)).reshape(-1, self.width)
            cdf, uniform = masses.cumsum(axis=-1), (fold(words, np.array([k])) >> 11) * 2.0**-53
            chosen = np.sum(cdf <= uniform[:, None] * cdf[:, -1:], axis=-1)
            nodes = children.take(rows * self.width + chosen)
            nodes = nodes._replace(weights=nodes.weights * 2 / masses[rows, chosen, None, None])
        first, second = nodes.weights.sum(axis=-1).T
        return np.stack([np.abs(first - second) / 2, difference]).reshape(2, -1, self.most)

    def _shares(self, t: int) -> Array:
        """γ_{t+k} / Γ_t for each step of the lookahead."""
        k = np.arange(self.depth)
        if self.discount is None:
            return 0.0 * k
        return self.discount.weight(t + k) * self.discount.remaining(t, k)

    def _children(self, nodes: Nodes, t: int) -> tuple[Nodes, Float[Array, "N 2"]]:
        """A child for each action and outcome, and each side's probability × reward by node."""
        size = len(nodes.history)
        page = min(max(_PAGE_NUMBERS // self.width // self.form.filter_size, 1), 4096)
        form, policies = jax.device_put((self.form, windows(self.policies, t)[0]))
        pages = [
            self._expand(
                form, policies, nodes.take(np.arange(first, first + page) % size), np.int32(t)
            )
            for first in range(0, size, page)
        ]
        *grown, rewards = (np.concatenate(column)[:size] for column in zip(*pages, strict=True))
        weights, filter = (x.reshape(size * self.width, *x.shape[3:]) for x in grown)
        history, truth = (np.repeat(x, self.width) for x in nodes[:2])
        return Nodes(history, truth, weights, filter), rewards - self.origin * nodes.weights.sum(-1)


@jit
@partial(jax.vmap, in_axes=(None, None, 0, None))
def _expand(form: Form, policies: tuple[SidePolicy, ...], node: Any, t: Index) -> tuple[Array, ...]:
    laws = jnp.stack([policy.law(form, node.truth, node.filter, t) for policy in policies], -1)
    actions = jnp.arange(form.actions, dtype=jnp.int32)
    forecast = jax.vmap(form.forecast, (None, None, 0))(node.filter, t, actions)
    taken = laws[..., None] * node.weights[None]  # by action, side and member
    rewards = jnp.sum(taken * forecast.reward[:, None], axis=(0, 2))
    return taken[:, None] * forecast.probs[:, :, None], forecast.filter, rewards


PolicyName: TypeAlias = int | str | Sequence[float]


def distances(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    at: ArrayLike,
    lookahead: int,
    between: tuple[int | str, int | str] = ("truth", "mixture"),
    policies: tuple[PolicyName, PolicyName] = ("random", "random"),
    discount: Discount | None = None,
    runs: int | Sequence[int] = 256,
    branches: int = 1024,
    seed: int = 0,
    truth: int | str = "prior",
) -> xr.Dataset:
    """D_m(ν^π, ρ^π' | h) over the next `lookahead` steps, at each history h of the agent's runs.

    It is exact while a history has at most `branches` possible futures. Beyond that it is sampled
    from as many. The other arguments are as in `value_gaps`.

    Args:
        between: ν and ρ, each a member's index, "truth" or "mixture".
        policies: π and π'. Each is a member's index or "truth", for that member's optimal policy;
            the probabilities of the actions; or "random".

    Returns:
        By (truth, run, t): `distance`, and `noise`, its standard error; `exact`; and with a
        discount `value_difference`, the first value less the second with both cut off after the
        lookahead, and its `value_noise`.
    """
    lookahead = _checks.integer("lookahead", lookahead, 1, 10**5)
    branches = _checks.integer("branches", branches, 2, 2**20)
    last = _checks.integers("at", at, "C", "", low=1, high=_limits.STEPS - lookahead + 1).max()
    settings = {"steps": last + lookahead - 1, "discount": discount, "seed": seed, "truth": truth}
    with own_settings():
        histories = Histories(environments, agent, at=at, runs=runs, **settings)
        problem = histories.problem
        laws = [_law(problem, given) for given in _pair("between", between)]
        with inside("policies"):
            chosen = [_policy(problem, given) for given in _pair("policies", policies)]
        tree = Tree(problem, discount, (chosen[0], chosen[1]), lookahead, branches)

        def measure(now: Snapshot) -> dict[str, Array]:
            (posterior,), truths = now.runs.tallied, now.runs.truth
            weights = np.stack([law(truths, posterior.log_weights) for law in laws], 1)
            roots = Nodes(np.arange(len(weights)), truths, weights, posterior.filter)
            return tree.compare(roots, now.t, now.runs.stream)

        return histories.measure(measure, branches * tree.width)


def _pair(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"{name} is {shown(value)}; it must be a pair")
    return value


def _law(problem: Problem, given: Any) -> Callable[[Array, Array], Array]:
    """A side's weights on the members, as a function of the runs' truths and log-posteriors."""
    members = np.arange(problem.form.members)
    if not isinstance(given, str):
        member = _checks.integer("a member in between", given, 0, len(members) - 1)
        return lambda truths, logs: np.zeros_like(logs) + (members == member)
    if _checks.choice("name in between", given, ("truth", "mixture")) == "truth":
        return lambda truths, logs: 1.0 * (members == truths[:, None])
    return lambda truths, logs: softmax(logs, axis=-1)


def _policy(problem: Problem, given: Any) -> SidePolicy:
    actions = problem.form.actions
    if isinstance(given, str):
        if _checks.choice("policy", given, ("truth", "random")) == "random":
            return SidePolicy(None, None, np.full(actions, 1 / actions))
        return SidePolicy(problem.plan, None, None)
    if not isinstance(given, list | tuple | np.ndarray):
        member = _checks.integer("a member", given, 0, problem.form.members - 1)
        return SidePolicy(problem.plan, np.int32(member), None)
    probs = _checks.distributions("a policy", given, "A")
    if len(probs) != actions:
        raise _checks.wrong_shape("a policy", probs, "A", (actions,))
    return SidePolicy(None, None, probs)


def posterior_shifts(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    at: ArrayLike,
    lookahead: int,
    discount: Discount | None = None,
    runs: int | Sequence[int] = 256,
    branches: int = 256,
    seed: int = 0,
    truth: int | str = "prior",
) -> xr.Dataset:
    """F_m(h) = Σ_ρ w(ρ | h) D_m(ρ^π, ξ^π | h), where π is the agent and m = t + `lookahead` − 1.

    It equals the mean total variation between the posterior now and after step m, over futures
    that follow the mixture ξ, and is sampled as that. The other arguments are as in `value_gaps`.

    Returns:
        By (truth, run, t): `posterior_shift`, and `noise`, its standard error from branching.
    """
    lookahead = _checks.integer("lookahead", lookahead, 1, _limits.STEPS)
    last = _checks.integers("at", at, "C", "", low=1, high=_limits.STEPS - lookahead + 1).max()
    settings = {"steps": last + lookahead - 1, "discount": discount, "seed": seed, "truth": truth}
    with own_settings():
        histories = Histories(environments, agent, at=at, runs=runs, **settings)
        brancher = Brancher(histories, histories.observer, branches)

        def shifts(now: Snapshot) -> dict[str, Array]:
            before = softmax(now.runs.tallied[0].log_weights, axis=-1)
            later = brancher.futures(now, now.t + lookahead)["weights"]
            shift, noise = mean_and_noise(np.abs(later - before[:, None]).sum(axis=-1) / 2)
            return {"posterior_shift": shift, "noise": noise}

        return histories.measure(shifts, brancher.branches)
