"""Bounds on the largest expected sum of t rewards in a POMDP, and regret against them.

The last 512 steps before a checkpoint get full backups of both bounds. For earlier steps the lower
bound follows one fixed controller, and the upper bound keeps its interpolation fixed. Both are then
finite recursions, which `Recursion` extrapolates as it does an MDP's.
"""

from dataclasses import field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gril_jax._core._compiling import sized_jit
from gril_jax._core._records import Array, Index, Real, pick
from gril_jax._core._vectors import across
from gril_jax._tallies import AtCheckpoints, Memory, Step, Tally, truth_slots
from gril_jax.envs._class import Effort
from gril_jax.envs._model import Model, World
from gril_jax.envs._pomdps import Pomdps
from gril_jax.planning._beliefs._backups import (
    BeliefGraph,
    Controller,
    Interpolation,
    Pomdp,
    choose,
    each_member,
    evaluate,
)
from gril_jax.planning._beliefs._planner import sweep, unit_model
from gril_jax.planning._beliefs._search import STANDARD_WORK, Budget, Search, trivial_bounds
from gril_jax.planning._plan import Optimum, SummedRegret
from gril_jax.planning._recursion import Backup, PartialSums, Recursion

_LONGEST_SEARCH = 32  # steps before each checkpoint
_FULL_BACKUPS = 512  # steps
_BIAS_VECTORS = 6  # α-vectors of the control variate h; each adds to the cost of a step


class _ControllerBackup(Backup):
    model: Pomdp
    controller: Controller

    def __call__(self, alphas: Float[Array, "NS 1"]) -> Float[Array, "NS 1"]:
        table = alphas.reshape(len(self.controller.actions), -1)
        return evaluate(self.model, self.controller, table, 1.0, 1.0).reshape(-1, 1)


class _InterpolationBackup(Backup):
    interpolation: Interpolation
    reward: Float[Array, "N A"]

    def __call__(self, upper: Float[Array, "N 1"]) -> Float[Array, "N 1"]:
        # Shares sum to 1 only to rounding, so measure from each belief's own value.
        nodes, shares = self.interpolation
        change = (shares * (upper[:, 0][nodes] - upper[..., None, None])).sum(axis=(2, 3))
        return upper + (self.reward + change).max(axis=-1, keepdims=True)


class BeliefOptimum(Optimum):
    # h(b) = max_k bias[k] · b is near the optimal sum of 32 steps from b, minus a constant.
    bias: Float[Array, "T K S"] = field(kw_only=True)

    def estimator(self, model: Model, truths: np.ndarray, checkpoints: np.ndarray) -> Tally:
        joint = cast(Pomdps, model).joint[truths]
        onward = np.einsum("maest,mkt->maeks", joint, self.bias, optimize=True)
        bounds = AtCheckpoints(checkpoints, Optimum(self.total, self.upper))
        return BeliefRegret(model, truth_slots(truths, model.members), bounds, self.bias, onward)


def optimum_bounds(form: Pomdps, members: Array, checkpoints: Array, effort: Effort) -> Optimum:
    """Each member is searched alone, so its bounds do not depend on which others are truths."""
    unit, work = unit_model(form), effort.work * STANDARD_WORK / min(form.members, 64)
    models = [(Pomdp(*(x[m : m + 1] for x in unit.model)), unit.start[m]) for m in members]
    found = [_bounds(model, start, checkpoints, effort.precision, work) for model, start in models]
    bounds, bias = zip(*found, strict=True)
    lower, upper = unit.units.origin * checkpoints[:, None] + unit.units.size * np.stack(bounds, -1)
    return BeliefOptimum(lower, np.maximum(lower, upper), bias=unit.units.size * np.stack(bias))


def _bounds(
    model: Pomdp, start: Array, checkpoints: Array, precision: float, work: float
) -> tuple[Array, Array]:
    """One member's lower and upper totals at the checkpoints, and its `bias`.

    With j steps to go, λ = 1 / j makes a normalised value the mean reward of those steps.
    """
    steps = int(checkpoints[-1])
    searched, in_full = min(steps, _LONGEST_SEARCH), min(steps, _FULL_BACKUPS)
    search = Search(model, start[None], 4 * work / (in_full + 50))
    room = search.most if steps == searched else search.most // 2
    weights = 1 / np.arange(searched, 0, -1)
    search.finite(weights, np.ones(searched), precision, Budget(work=work, beliefs=room))
    if steps > searched:
        search.stationary(1 / min(steps, 100), precision, Budget(work=work))

    to_go = np.arange(in_full, 0, -1)
    weights = np.resize(1 / to_go, _FULL_BACKUPS)
    graph = search.graph
    last = trivial_bounds(model, graph.beliefs)
    _, (each, _, _) = sweep(model, graph, last, np.int32(in_full), weights)
    alphas, upper = np.asarray(each.alphas)[:in_full, 0], np.asarray(each.upper)[:in_full, 0]
    sums = to_go * np.stack([(alphas @ start).max(axis=-1), upper[:, search.start]])
    found = sums[:, in_full - np.minimum(checkpoints, in_full)]
    bias = _representatives(searched * alphas[in_full - searched], np.asarray(graph.beliefs)[0])
    if steps == in_full:
        return found, bias

    # Use the discounted controller: without a discount waiting is free, so one may wait for ever.
    controller = _controller(model, graph, search.round.bounds.alphas, search.weight)
    model, graph, controller = jax.tree.map(lambda x: np.asarray(x)[0], (model, graph, controller))
    follow = Recursion(_ControllerBackup(model, controller))
    mix = Recursion(_InterpolationBackup(graph.interpolation, graph.beliefs @ model.reward.T))
    low, high = (PartialSums.fresh(in_full * x.reshape(-1, 1)) for x in (alphas[0], upper[0]))
    covered = in_full
    for c in np.flatnonzero(checkpoints > in_full):
        more, covered = np.array([checkpoints[c] - covered]), int(checkpoints[c])
        low, high = follow.extend(low, more), mix.extend(high, more)
        found[0, c] = low.offset[0] + (low.value.reshape(-1, len(start)) @ start).max()
        found[1, c] = high.offset[0] + high.value[search.start, 0]
    return found, bias


def _representatives(alphas: Float[np.ndarray, "N S"], beliefs: Float[np.ndarray, "N S"]) -> Array:
    """Six of `alphas`, chosen greedily so that their maximum is near that of all at `beliefs`."""
    values, best, taken = alphas @ beliefs.T, np.full(len(beliefs), -np.inf), []
    for _ in range(_BIAS_VECTORS):
        taken.append(np.maximum(values, best).sum(axis=1).argmax())
        best = np.maximum(best, values[taken[-1]])
    return alphas[taken] - np.median(best)


@sized_jit
def _controller(model: Pomdp, graph: BeliefGraph, alphas: Array, weight: Real) -> Controller:
    return each_member(choose)(model, graph, alphas, weight=weight)[0]


class BeliefRegret(SummedRegret):
    """Also subtracts the control variate h(b′) − E[h(b′) | b, a], for the truth's beliefs b.

    Each step's term is subtracted one step later. The last step's would only add noise, since no
    reward follows for it to cancel.
    """

    bias: Float[Array, "T K S"]
    onward: Float[Array, "T A E K S"]  # `bias` after each percept, times that percept's probability

    def start(self, world: World) -> Any:
        return super().start(world), jnp.zeros(())

    def update(self, count: Any, step: Step) -> Any:
        (total, pending), slot = count, pick(self.slot, step.truth)
        mean = self.model.expected_reward(step.truth, step.world, step.t, step.action)
        expected = _largest_at(step.world.belief, pick(self.onward, slot, step.action))
        innovation = _largest_at(step.after.belief, pick(self.bias, slot)[None]) - expected
        return total.add(jnp.array([step.reward, mean - pending], float)), innovation

    def read(self, count: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return super().read(count[0], t, truth, memory)


def _largest_at(belief: Float[Array, " S"], vectors: Float[Array, "E K S"]) -> Real:
    """Σ_e max_k `vectors[e, k]` · `belief`."""
    values = across(jnp.add, vectors * belief[None, None], 2)
    return across(jnp.add, across(jnp.maximum, values, 1), 0).squeeze()
