"""Compare two laws of a history's future: by enumerating its tree, or by sampling paths.

A *side* is one of the two laws, which is a mixture of members together with a policy.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index
from gril_jax._numerics._streams import Purpose, fold
from gril_jax._numerics._timelines import windows
from gril_jax.agents import Problem
from gril_jax.discounts import Discount
from gril_jax.envs._contracts._form import Form
from gril_jax.envs._contracts._model import Filter
from gril_jax.measures._histories import mean_and_noise
from gril_jax.planning import Plan
from gril_jax.planning._units import RewardUnits

_PAGE_NUMBERS = 2**19  # the most numbers that one call of `_expand` returns


class Policy(NamedTuple):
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
        policies: tuple[Policy, Policy],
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
def _expand(form: Form, policies: tuple[Policy, ...], node: Any, t: Index) -> tuple[Array, ...]:
    laws = jnp.stack([policy.law(form, node.truth, node.filter, t) for policy in policies], -1)
    actions = jnp.arange(form.actions, dtype=jnp.int32)
    forecast = jax.vmap(form.forecast, (None, None, 0))(node.filter, t, actions)
    taken = laws[..., None] * node.weights[None]  # by action, side and member
    rewards = jnp.sum(taken * forecast.reward[:, None], axis=(0, 2))
    return taken[:, None] * forecast.probs[:, :, None], forecast.filter, rewards
