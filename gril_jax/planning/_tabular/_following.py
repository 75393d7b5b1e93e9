"""What a given policy earns in an MDP or a machine.

The distribution of the state is propagated on the host. Steps that share a policy are taken
together, by squaring the transition matrix.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from gril_jax._core._records import NEVER, Array
from gril_jax.envs._tabular import Mdps
from gril_jax.planning._tabular._comparator import BiasedOptimum, optimum
from gril_jax.planning._tabular._planner import TablePlanner, changes


class Chains(NamedTuple):
    """One step of K policies in T truths, as one chain over (state, policy, truth)."""

    moves: csr_array
    reward: Float[np.ndarray, "S K T"]

    @classmethod
    def of(
        cls, form: Mdps, truths: Int[np.ndarray, " T"], policies: Float[np.ndarray, "K S A"]
    ) -> "Chains":
        """`policies` gives the probability of each action in each state."""
        each = under_policy(policies[:, None], *(x[truths, 0][None] for x in form.full_arrays()))
        probs, after, reward = (np.moveaxis(x, 2, 0) for x in each)  # [S, K, T, B]
        places = np.arange(probs[..., 0].size).reshape(*probs.shape[:-1], 1)
        targets = after.astype(np.int64) * places[0].size + places[0]
        rows = np.broadcast_to(places, probs.shape)
        moves = csr_array((probs.ravel(), (rows.ravel(), targets.ravel())), (places.size,) * 2)
        moves.eliminate_zeros()
        return cls(moves, np.sum(probs * reward, axis=-1))

    def earned(
        self, lengths: Int[np.ndarray, " N"], last: Float[np.ndarray, "S T"]
    ) -> Float[np.ndarray, "N S K T"]:
        """For each length n and first state: E[the first n rewards + `last` of the end state]."""
        value = np.broadcast_to(last[:, None], self.reward.shape).ravel()
        found, done = np.empty((len(lengths), *self.reward.shape)), 0
        for i in np.argsort(lengths):
            for _ in range(lengths[i] - done):
                value = self.reward.ravel() + self.moves @ value
            found[i], done = value.reshape(self.reward.shape), lengths[i]
        return found


def under_policy(
    policy: Float[np.ndarray, "... S A"], probs: Array, next_state: Array, reward: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Markov chain of a stochastic `policy`: [S, A, B] becomes [S, actions taken × B]."""
    taken = np.argsort(-policy, axis=-1, kind="stable")[..., : np.max(np.sum(policy > 0, axis=-1))]
    chances = np.take_along_axis(policy, taken, -1)[..., None]
    rows = [np.take_along_axis(x, taken[..., None], -2) for x in (probs, next_state, reward)]
    probs, next_state, reward = (
        x.reshape(*x.shape[:-2], -1) for x in (chances * rows[0], *rows[1:])
    )
    return probs, next_state, reward


def own_totals(
    form: Mdps, truths: Int[np.ndarray, " T"], policies: Float[np.ndarray, "M S A"], steps: Array
) -> BiasedOptimum:
    """What each truth's own policy earns in it: the optimum of an MDP with no other action."""
    own = under_policy(policies, *(x[:, 0] for x in form.full_arrays()))
    probs, after, reward = (x[:, None, :, None] for x in own)
    unused: Any = {"cuts": probs, "likelihood_row": np.zeros(probs.shape[2:], int), "allowed": None}
    chains = form.replace(probs=probs, next_state=after, reward=reward, **unused)
    return optimum(chains, truths, steps)


_MOST_DENSE = 2**24  # members × states³, up to which a chain's matrix is squared
_OVERHEAD = 4000  # Python's cost for one step, counted in outcomes


class _Chain(NamedTuple):
    """One step of N members under a policy."""

    probs: Float[np.ndarray, "N S B"]
    after: Int[np.ndarray, "N S B"]
    reward: Float[np.ndarray, "N S"]
    # The start's distribution, if the step ends an episode.
    restart: Float[np.ndarray, "N S"] | None

    def move(self, law: Float[np.ndarray, "N S"]) -> Float[np.ndarray, "N S"]:
        if self.restart is not None:
            return self.restart
        places = self.after + law.shape[1] * np.arange(len(law))[:, None, None]
        moved = np.bincount(places.ravel(), (law[..., None] * self.probs).ravel(), law.size)
        return moved.reshape(law.shape)

    def matrix(self) -> Float[np.ndarray, "N S S"]:
        members, states, _ = self.probs.shape
        if self.restart is not None:
            return np.repeat(self.restart[:, None], states, axis=1)
        places = self.after + states * np.arange(members * states).reshape(members, states, 1)
        flat = np.bincount(places.ravel(), self.probs.ravel(), members * states**2)
        return flat.reshape(members, states, states)


def planned_totals(
    planner: TablePlanner,
    members: Int[np.ndarray, " N"],
    checkpoints: np.ndarray,
    work: float,
    random_ties: bool,
) -> tuple[int, Float[Array, " N"]]:
    """The last checkpoint within reach, or 0, and each member's expected total by then.

    `work` is a budget, counted in outcomes visited.
    """
    form, last = planner.form, int(checkpoints[-1])
    steps = int(work / (_OVERHEAD + len(members) * form.states * form.probs.shape[-1]))
    starts, policies = [], []
    for t, policy in _changes(planner, members, last, random_ties):
        starts.append(t)
        policies.append(policy)
        if len(starts) > max(steps // 4, 2):
            break
    reached = int(checkpoints[checkpoints < starts[-1]].max(initial=0))
    law = np.broadcast_to(form.initial, (form.members, form.states))[members]
    totals = np.zeros(len(members))
    for t, stop, period in zip(starts, np.minimum(starts[1:], reached + 1), policies, strict=False):
        if t < stop:
            chains = [_chain(planner, members, policy, t + k) for k, policy in enumerate(period)]
            rounds, rest = divmod(int(stop) - t, len(chains))
            law, more = _repeat(chains, law, rounds, steps // len(starts) + 1)
            law, further = _once(chains[:rest], law)
            totals += more + further
    return reached, planner.units.origin * reached + planner.units.size * totals


def _changes(
    planner: TablePlanner, members: np.ndarray, last: int, random_ties: bool
) -> Iterator[tuple[int, Float[np.ndarray, "K N S A"]]]:
    """Yields (t, K policies that repeat from step t), and last the first step not covered.

    Recomputing a window costs as much as planning it, so only 2 plus 2% of them are read.
    """
    t, form = 1, planner.form
    for _ in range(2 + last // planner.width // 50):
        if t > last or t >= planner.end:
            break
        plan, stop = planner.window(t)
        table = plan.policy if plan.ties is None or not random_ties else plan.ties
        steps = np.arange(t, stop)
        changed = np.append(True, changes(np.asarray(table)[: stop - t, members]))
        changed |= np.isin(steps, form.switch_at[members])
        changed |= steps % (form.episode_length or NEVER) <= 1
        for k in np.flatnonzero(changed).tolist():
            yield t + k, plan.shares(random_ties, (k, members))[None]
        t = stop
    if t <= last and t >= planner.end:
        yield t, planner.window(t)[0].shares(random_ties, np.s_[:, members])
        t = last + 1
    yield t, np.empty((0, 0, 0, 0))


def _chain(planner: TablePlanner, members: np.ndarray, policy: np.ndarray, t: int) -> _Chain:
    form, phases = planner.form, np.sum(planner.form.switch_at[members] <= t, axis=-1)
    probs, after, reward = under_policy(policy, *(x[members, phases] for x in form.full_arrays()))
    ends = form.episode_length and t % form.episode_length == 0
    restart = np.broadcast_to(form.initial, policy.shape[:2]) if ends else None
    return _Chain(probs, after, np.sum(probs * reward, axis=-1), restart)


def _once(chains: list[_Chain], law: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = np.zeros(len(law))
    for chain in chains:
        law, total = chain.move(law), total + np.sum(law * chain.reward, axis=-1)
    return law, total


def _repeat(
    chains: list[_Chain], law: np.ndarray, rounds: int, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The distribution after so many `rounds` of the `chains`, and the rewards on the way.

    If the matrix is too large to square, it takes about `steps` steps and extrapolates the rest.
    """
    total = np.zeros(len(law))
    if rounds > 8 and law.size * law.shape[1] ** 2 * len(chains) <= _MOST_DENSE:
        matrix, reward = chains[-1].matrix(), chains[-1].reward[..., None]
        for chain in reversed(chains[:-1]):
            first = chain.matrix()
            matrix, reward = first @ matrix, chain.reward[..., None] + first @ reward
        while rounds:
            if rounds % 2:
                total += np.sum(law * reward[..., 0], axis=-1)
                law = (law[:, None] @ matrix)[:, 0]
            matrix, reward, rounds = matrix @ matrix, reward + matrix @ reward, rounds // 2
        return law, total
    gains = []
    for _ in range(min(rounds, max(math.ceil(steps / len(chains)), 8))):
        law, gain = _once(chains, law)
        gains.append(gain)
    if gains:
        total = np.sum(gains, 0) + (rounds - len(gains)) * np.mean(gains[len(gains) // 2 :], 0)
    return law, total
