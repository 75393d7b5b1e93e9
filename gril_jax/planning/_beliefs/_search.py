"""Tighten a POMDP's bounds at the beliefs that matter.

From the root beliefs, follow the action with the best upper bound, and pass from each outcome to
the beliefs that interpolate it. The gap between the bounds at the roots is then a sum over the
outcomes met, of discounted visits × interpolation error. That product is an outcome's `gap_share`,
and the outcomes with the largest become new beliefs.

The roots are the beliefs whose values are wanted: the start, and any that `add_roots` gives.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gril_jax._core import _limits
from gril_jax._core._compiling import sized_jit, timed
from gril_jax._core._records import Array, Index, Real
from gril_jax.planning._beliefs import _backups
from gril_jax.planning._beliefs._backups import (
    BeliefGraph,
    Bounds,
    Controller,
    Interpolation,
    Pomdp,
)
from gril_jax.planning._plan import EPS

IMPROVEMENTS = 4  # policy improvements in one round under a geometric discount


class Round(NamedTuple):
    bounds: Bounds
    gap: Float[Array, "*members N"]
    estimates: Float[Array, "*members N"]  # upper values, as costs for the next interpolation
    gap_share: Float[Array, "*members N A E"]


class _Loss(NamedTuple):
    """Each belief's action with the best upper bound, and the error that each outcome adds."""

    action: Int[Array, " N"]
    loss: Float[Array, "N E"]
    mixed: Float[Array, "N E"]  # 1 where interpolation beats the fast informed bound, else 0


@sized_jit
@_backups.each_member
def stationary_round(
    model: Pomdp, graph: BeliefGraph, bounds: Bounds, roots: Array, *, weight: Real, sweeps: Index
) -> Round:
    """Tighten `bounds`, which hold for a constant λ = `weight`.

    The inner loops, which make no new choices, take from 1 to 4 times `sweeps` iterations.
    """

    def improve(_: Index, carry: tuple[Bounds, Array]) -> tuple[Bounds, Array]:
        best = carry[0]
        controller, lower = _backups.choose(model, graph, best.alphas, weight)

        def sweep(_: Index, carry: tuple[Array, Bounds]) -> tuple[Array, Bounds]:
            alphas, best = carry
            alphas = _backups.evaluate(model, controller, alphas, weight, 1 - weight)
            better = jnp.sum(graph.beliefs * (alphas - best.alphas), axis=-1) >= 0
            return alphas, best._replace(
                alphas=jnp.where(better[:, None], alphas, best.alphas),
                actions=jnp.where(better, controller.actions, best.actions),
            )

        return lax.fori_loop(0, sweeps, sweep, (best.alphas, best))[1], lower

    start = bounds, jnp.zeros(graph.after.shape[:-1])
    bounds, lower = lax.fori_loop(0, IMPROVEMENTS, improve, start)
    informed = lax.fori_loop(
        0, 4 * sweeps, lambda _, q: _backups.fast_informed(model, q, weight), bounds.informed
    )
    ceiling = _backups.informed_after(graph, informed)

    def tighten(_: Index, upper: Array) -> Array:
        later = jnp.minimum(graph.interpolation.of(upper), ceiling)
        return jnp.minimum(upper, _backups.action_values(model, graph, later, weight).max(axis=-1))

    upper = lax.fori_loop(0, 2 * sweeps, tighten, bounds.upper)
    bounds = bounds._replace(upper=upper, informed=informed)
    found = _losses(model, graph, bounds, lower, weight)
    taken = _taken(graph, found)

    def propagate(_: Index, visits: Array) -> Array:
        return roots + (1 - weight) * _flow(taken, visits)

    visits = lax.fori_loop(0, jnp.minimum(2 * sweeps, 100), propagate, roots)
    return Round(bounds, _gap(graph, bounds), upper, _gap_share(graph, found, visits))


@sized_jit
@_backups.each_member
def finite_round(
    model: Pomdp, graph: BeliefGraph, roots: Array, *, weights: Array, restarts: Array
) -> Round:
    """Solve a finite horizon whose steps have λ_t = `weights`, the last of which is 1.

    The gap at the roots at step t counts in proportion to `restarts[t]`.
    """

    def back(later: Bounds, weight: Real) -> tuple[Bounds, tuple[_Loss, Array, Array]]:
        bounds, lower = _backups.backup_bounds(model, graph, later, weight)
        found = _losses(model, graph, later, lower, weight)
        return bounds, (found, bounds.upper, _gap(graph, bounds))

    def forth(carry: tuple[Array, Array], step: Any) -> tuple[tuple[Array, Array], None]:
        (arrivals, gap_share), (found, weight, restart) = carry, step
        visits = (1 - weight) * (arrivals + restart * roots)
        arrivals = _flow(_taken(graph, found), visits)
        return (arrivals, gap_share + _gap_share(graph, found, visits)), None

    bounds, steps = lax.scan(back, trivial_bounds(model, graph.beliefs), weights, reverse=True)
    found, upper, gaps = steps
    nothing: tuple[Array, Array] = jnp.zeros_like(roots), jnp.zeros(graph.after.shape[:-1])
    (_, gap_share), _ = lax.scan(forth, nothing, (found, weights, restarts))
    gap = jnp.max(gaps * (restarts[:, None] > 0), axis=0)
    return Round(bounds, gap, upper.mean(axis=0), gap_share)


@sized_jit
@_backups.each_member
def _greedy_controller(
    model: Pomdp, graph: BeliefGraph, alphas: Array, *, weight: Real, pull: Real, sweeps: Index
) -> tuple[Controller, Float[Array, "N S"], Real]:
    """The controller, its α-vectors after up to `sweeps` backups, and how far they may yet fall."""
    controller, _ = _backups.choose(model, graph, alphas, weight, pull)

    def again(carry: tuple[Index, Array, Array]) -> tuple[Index, Array, Array]:
        done, values, _ = carry
        return done + 1, _backups.evaluate(model, controller, values, weight, 1 - weight), values

    def fall(values: Array, before: Array) -> Array:
        """How far each entry fell, or 0 if that is rounding, which is large for a penalty."""
        change = before - values
        return jnp.where(jnp.abs(change) > 4 * EPS * jnp.abs(values), change, 0)

    def moving(carry: tuple[Index, Array, Array]) -> Array:
        return (carry[0] < sweeps) & (jnp.max(jnp.abs(fall(*carry[1:]))) > 1e-12 * weight)

    _, values, before = lax.while_loop(moving, again, again((0, alphas, alphas)))
    return controller, values, jnp.max(fall(values, before), initial=0) * (1 - weight) / weight


def trivial_bounds(model: Pomdp, beliefs: Array) -> Bounds:
    """Bounds under any discount: the worst case of repeating one action, and the best reward."""
    rows, top = beliefs.shape[:-1], model.reward.max(axis=(-2, -1))[..., None]
    actions = np.arange(rows[-1], dtype=np.int32) % model.reward.shape[-2]
    lower = model.worst[..., actions, :], np.tile(actions, (*rows[:-1], 1))
    return Bounds(*lower, top + np.zeros(rows), top[..., None] + np.zeros(model.reward.shape))


def _gap(graph: BeliefGraph, bounds: Bounds) -> Float[Array, " N"]:
    return bounds.upper - _backups.lower_at(graph.beliefs, bounds.alphas)


def _losses(model: Pomdp, graph: BeliefGraph, later: Bounds, lower: Array, weight: Real) -> _Loss:
    mixed = graph.interpolation.of(later.upper)
    ceiling = _backups.informed_after(graph, later.informed)
    upper = _backups.action_values(model, graph, jnp.minimum(mixed, ceiling), weight)
    action = jnp.argmax(upper, axis=-1)
    row = jnp.arange(len(action)), action
    interpolated = mixed[row] <= ceiling[row] + 1e-14
    taken = Interpolation(*(x[row] for x in graph.interpolation))
    nodes = taken.of(_backups.lower_at(graph.beliefs, later.alphas))
    loss = jnp.where(interpolated, nodes, ceiling[row]) - lower[row]
    return _Loss(action, jnp.maximum(loss, 0), interpolated.astype(jnp.float64))


def _taken(graph: BeliefGraph, found: _Loss) -> Interpolation:
    nodes, shares = (x[jnp.arange(len(found.action)), found.action] for x in graph.interpolation)
    return Interpolation(nodes, shares * found.mixed[..., None])


def _flow(taken: Interpolation, visits: Float[Array, " N"]) -> Float[Array, " N"]:
    """Pass each belief's `visits` on to the beliefs that interpolate its outcomes."""
    return jnp.zeros_like(visits).at[taken.nodes].add(visits[:, None, None] * taken.shares)


def _gap_share(
    graph: BeliefGraph, found: _Loss, visits: Float[Array, " N"]
) -> Float[Array, "N A E"]:
    chosen = jnp.arange(graph.after.shape[1])[None] == found.action[:, None]
    return chosen[..., None] * (visits[:, None] * found.loss)[:, None]


STANDARD_WORK = 6e10  # multiply-adds, as `Search.sweep_cost` counts them
_MOST_BELIEFS = 2**13
_ROLLOUTS, _STEPS = 64, 48  # for `off_policy_beliefs`
_REDRAW, _EXPLORE = 0.15, 0.2  # each step's probability of a new member, and of a random action


class Budget:
    """Allows rounds until `work` is spent or `seconds` have passed, on up to so many `beliefs`."""

    def __init__(
        self, *, work: float = math.inf, seconds: float = math.inf, beliefs: int = _MOST_BELIEFS
    ) -> None:
        self.beliefs, self._work, self._deadline = beliefs, work, time.monotonic() + seconds
        self._seconds_per_work = self._compile_seconds = 0.0

    @contextmanager
    def spend(self, cost: float) -> Iterator[None]:
        with timed() as seconds:
            yield
        self._work, self._seconds_per_work = self._work - cost, seconds.running / cost
        self._compile_seconds = max(self._compile_seconds, seconds.compiling)

    def allows(self, cost: float, *, compiles: bool = False) -> bool:
        expected = self._seconds_per_work * cost + compiles * self._compile_seconds
        return cost <= self._work and time.monotonic() + expected <= self._deadline


class Search:
    """Each member's beliefs begin with the S corners and its start. Padding repeats a corner."""

    def __init__(self, model: Pomdp, start: Float[Array, "M S"], most: float = math.inf) -> None:
        """`most` limits the cost of one sweep, and so the number of beliefs."""
        self.model = model
        members, states = start.shape
        self.start = states  # the place of the start belief
        self.beliefs = np.concatenate([np.tile(np.eye(states), (members, 1, 1)), start[:, None]], 1)
        self.counts = np.full(members, states + 1)
        self.roots = np.zeros((members, states + 1))
        self.roots[:, self.start] = 1
        self._bounds = trivial_bounds(model, self.beliefs)
        self._estimates = self._bounds.upper.copy()
        self.weight = math.nan  # the λ for which `_bounds` hold
        self._convexity = 1e-3
        self.most = first = max(64, 2 ** (states + 16).bit_length())
        _limits.check_memory("planning", self._bytes(first), "use fewer members or states")
        while (
            self.most < _MOST_BELIEFS
            and self.sweep_cost(2 * self.most) <= most
            and self._bytes(2 * self.most) < 2**31
        ):
            self.most *= 2
        self.graph: BeliefGraph
        self.round: Round

    def sweep_cost(self, beliefs: int) -> float:
        members, actions, percepts, states, _ = self.model.joint.shape
        return float(members * beliefs * actions * percepts * (beliefs + states) * (states + 16))

    def stationary(self, weight: float, precision: float, budget: Budget) -> None:
        """Refine for a geometric discount with λ = `weight`."""
        if weight != self.weight:
            self._bounds, self.weight = trivial_bounds(self.model, self.beliefs), weight

        def solve() -> Round:
            # A sweep with fixed choices is about this many times cheaper than a full backup.
            cheaper = self.beliefs.shape[1] / self.beliefs.shape[2]
            affordable = max(2 * cheaper, 10, 10**9 / self.sweep_cost(len(self.roots[0])))
            sweeps = np.int32(min(4 / weight, affordable))
            found = stationary_round(
                self.model, self.graph, self._bounds, self.roots, weight=weight, sweeps=sweeps
            )
            self._bounds = jax.tree.map(np.array, found.bounds)
            return found

        self._refine(solve, 2 * IMPROVEMENTS, precision, budget)

    def finite(self, weights: Array, restarts: Array, precision: float, budget: Budget) -> None:
        """Refine for steps with these λ_t. See `finite_round`."""

        def solve() -> Round:
            return finite_round(
                self.model, self.graph, self.roots, weights=weights, restarts=restarts
            )

        self._refine(solve, len(weights), precision, budget)

    def controller(self, precision: float, sweeps: int) -> tuple[Controller, Bounds]:
        """After `stationary`: a finite controller, and the bounds with the α-vectors that it earns.

        The search's own vectors may rely on successors that it has dropped, so no policy is sure to
        earn them. Each member gets the best of a few tries.
        """
        (bounds, gap, *_), weight, tried, earned = self.round, self.weight, [], []

        def at_roots(alphas: Array) -> Float[np.ndarray, " M"]:
            return np.einsum("mn,mns,mns->m", self.roots, self.beliefs, alphas)

        enough = at_roots(bounds.alphas) - np.sum(self.roots * (precision + gap / 20), axis=1)
        for pull in _backups.PULLS:
            given: Any = {"weight": weight, "pull": pull, "sweeps": np.int32(sweeps)}
            found = _greedy_controller(self.model, self.graph, bounds.alphas, **given)
            tried.append(jax.device_get(found))
            earned.append(at_roots(tried[-1][1]))
            if np.all(np.max(earned, axis=0) >= enough):
                break
        best = np.argmax(earned, axis=0), np.arange(len(enough))
        controller, values, to_fall = jax.tree.map(lambda *each: np.stack(each)[best], *tried)
        alphas = values - to_fall[:, None, None]
        return controller, bounds._replace(alphas=alphas, actions=controller.actions)

    def solution(self, weight: float) -> tuple[Array, Array, float, int]:
        """For `solve`: α-vectors, their actions, the start's upper bound, and how many beliefs."""
        alphas, actions, upper, _ = (np.asarray(x[0]) for x in self.round.bounds)
        kept = np.unique((np.asarray(self.graph.beliefs)[0] @ alphas.T).argmax(axis=-1))
        return alphas[kept], actions[kept], upper[self.start], int(self.counts[0])

    def add_roots(self, beliefs: Sequence[Array], weights: Sequence[Array]) -> None:
        """Add each member's `beliefs` as roots of these `weights`, in up to 1/4 of the room."""
        for member, (points, weight) in enumerate(zip(beliefs, weights, strict=True)):
            top = np.full(len(points), self.model.reward[member].max())
            end = min(self.counts[member] + self.most // 4, self.most)
            places = self._add(member, points, top, top, end)
            np.add.at(self.roots[member], places[places >= 0], weight[places >= 0])

    def off_policy_beliefs(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The beliefs that each member reaches when another is the truth, or acts.

        They are those of 64 rollouts of 48 steps, commonest first, and come with their frequencies.
        """
        joint, (alphas, actions, *_) = self.model.joint, self.round.bounds
        members, choices = joint.shape[:2]
        uniform = np.random.default_rng(0).random
        rollouts = np.arange(_ROLLOUTS)
        truth, followed = (members * uniform((2, _ROLLOUTS))).astype(int)
        beliefs = np.tile(self.beliefs[:, self.start], (_ROLLOUTS, 1, 1))
        possible = np.ones((_ROLLOUTS, members), bool)
        met: list[dict[bytes, list[Any]]] = [{} for _ in range(members)]
        for _ in range(_STEPS):
            redraw, member, explore, random, percept = uniform((5, _ROLLOUTS))
            followed = np.where(redraw < _REDRAW, (member * members).astype(int), followed)
            values = np.einsum("rks,rs->rk", alphas[followed], beliefs[rollouts, followed])
            any_action = (random * choices).astype(int)
            action = np.where(explore < _EXPLORE, any_action, actions[followed, values.argmax(1)])
            for r in rollouts:
                cdf = (beliefs[r, truth[r]] @ joint[truth[r], action[r]]).sum(axis=-1).cumsum()
                seen = np.searchsorted(cdf / cdf[-1], percept[r], side="right")
                after = np.einsum("ms,mst->mt", beliefs[r], joint[:, action[r], seen])
                possible[r] &= after.any(axis=-1)
                kept = after[possible[r]]
                beliefs[r, possible[r]] = kept / kept.sum(axis=-1, keepdims=True)
                recorded = (r + np.arange(members)) % (members // 16 + 1) == 0  # up to 16 members
                for m in np.flatnonzero(possible[r] & recorded):
                    met[m].setdefault(belief_key(beliefs[r, m]), [beliefs[r, m].copy(), 0])[1] += 1
        ranked = [sorted(found.values(), key=lambda entry: -entry[1]) for found in met]
        counts = [np.array([count for _, count in entries], float) for entries in ranked]
        points = [np.array([belief for belief, _ in entries]) for entries in ranked]
        return points, [count / max(count.sum(), 1) for count in counts]

    def _refine(self, solve: Any, sweeps: int, precision: float, budget: Budget) -> None:
        """Add beliefs and `solve` again, until the gap at every root is within `precision`."""

        def work(beliefs: int) -> float:
            return (sweeps + min(2 * self.start, 30)) * self.sweep_cost(beliefs)

        gap, most = math.inf, min(self.most, budget.beliefs)
        while True:
            self._resize(size := self._capacity(count := int(self.counts.max())))
            # A small convex term makes interpolation prefer nearby beliefs where values are linear.
            estimates = self._estimates + self._convexity * np.sum(self.beliefs**2, axis=-1)
            with budget.spend(work(size)):
                self.graph = _backups.connect(self.model, self.beliefs, estimates)
                self.round = jax.tree.map(np.array, solve())
            self._estimates = self.round.estimates.copy()
            before, gap = gap, float(np.max(self.round.gap * (self.roots > 0)))
            self._convexity = min(max(gap, 1e-9), 1e-2)
            if gap <= precision or not budget.allows(work(size)):
                return
            more = max(count // 4, 16)
            larger = self._capacity(count + more)
            if larger > size and not budget.allows(2 * work(larger), compiles=True):
                most = min(most, size)
            if not self._expand(more, most) and gap > before * (1 - 1e-3):
                return

    def _expand(self, more: int, most: int) -> bool:
        """Add up to `more` outcomes with the largest gap shares. Returns whether any was new."""
        counts, graph = self.counts.copy(), jax.tree.map(np.asarray, self.graph)
        for member, gap_share in enumerate(self.round.gap_share):
            ranked = np.argsort(-gap_share, axis=None, kind="stable")[: 8 * more]
            ranked = ranked[gap_share.ravel()[ranked] > 1e-6 * gap_share.max()]
            row = (member, *np.unravel_index(ranked, gap_share.shape))
            total = graph.after[row].sum(axis=-1, keepdims=True)
            nodes, shares = graph.interpolation.nodes[row], graph.interpolation.shares[row] / total
            estimates, upper = (
                np.sum(shares * x[member][nodes], -1) for x in (self._estimates, self._bounds.upper)
            )
            end = min(counts[member] + more, most)
            self._add(member, graph.after[row] / total, estimates, upper, end)
        return bool(np.any(self.counts > counts))

    def _add(self, member: int, points: Array, estimates: Array, upper: Array, end: int) -> Array:
        """Add new points until the member has `end`. Returns the place of each point, or −1."""
        count = int(self.counts[member])
        known = {belief_key(belief): i for i, belief in enumerate(self.beliefs[member, :count])}
        places = np.full(len(points), -1)
        for i, point in enumerate(points):
            if (key := belief_key(point)) not in known and count < end:
                self._resize(self._capacity(count + 1))
                self.beliefs[member, count], self._estimates[member, count] = point, estimates[i]
                self._bounds.upper[member, count] = upper[i]
                known[key], count = count, count + 1
            places[i] = known.get(key, -1)
        self.counts[member] = count
        return places

    def _capacity(self, count: int) -> int:
        """`count` rounded up to 64, 256 or a higher power of 2, since each size is compiled."""
        size = 64 if count <= 64 else max(256, 2 ** (count - 1).bit_length())
        return min(size, self.most)

    def _resize(self, size: int) -> None:
        spare = np.zeros(max(size - self.beliefs.shape[1], 0), int)
        if len(spare):
            alphas, actions, upper, informed = self._bounds
            tables = (self.beliefs, self._estimates, alphas, actions, upper)
            self.beliefs, self._estimates, *rows = (
                np.concatenate([x, x[:, spare]], 1) for x in tables
            )
            self._bounds = Bounds(rows[0], rows[1], rows[2], informed)
            self.roots = np.pad(self.roots, ((0, 0), (0, len(spare))))

    def _bytes(self, beliefs: int) -> int:
        members, actions, percepts, states, _ = self.model.joint.shape
        return int(members * beliefs * (80 * actions * percepts * states + 16 * beliefs))


def belief_key(belief: Array) -> bytes:
    """Equal for beliefs that differ by rounding, but not for a 0 and a tiny probability."""
    mantissa, exponent = np.frexp(belief * (1 + 1e-7 / 3))
    return bytes(mantissa.round(11).tobytes() + exponent.tobytes())
