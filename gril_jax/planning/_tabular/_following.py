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
    """One step of some policies in some members, as one Markov chain over all their states."""

    moves: csr_array
    reward: Float[np.ndarray, "*chains S"]
    restart: Array | None = None  # the start's distribution, if the step ends an episode

    @classmethod
    def of(cls, policy: Float[np.ndarray, "... S A"], *tables: Array) -> "Chains":
        """The arguments are those of `under_policy`."""
        probs, after, reward = under_policy(policy, *tables)
        mean, states = np.sum(probs * reward, axis=-1), policy.shape[-2]
        targets = after + np.arange(0, mean.size, states).reshape(*mean.shape[:-1], 1, 1)
        rows = np.arange(mean.size + 1) * probs.shape[-1]
        moves = csr_array((probs.ravel(), targets.ravel(), rows), (mean.size,) * 2)
        moves.sum_duplicates()
        moves.eliminate_zeros()
        return cls(moves, mean)

    def move(self, law: Float[np.ndarray, "... S"]) -> Float[np.ndarray, "... S"]:
        """The distribution of each chain's state one step later."""
        if self.restart is not None:
            return np.broadcast_to(self.restart, law.shape)
        return (law.reshape(-1, self.reward.size) @ self.moves).reshape(law.shape)

    def earned(
        self, lengths: Int[np.ndarray, " N"], last: Float[np.ndarray, "S T"]
    ) -> Float[np.ndarray, "N S K T"]:
        """For K policies in T truths: E[the first n rewards + `last` of the end state].

        It has a row for each n in `lengths`, and each first state.
        """
        value = np.broadcast_to(last.T, self.reward.shape).ravel()
        found, done = np.empty((len(lengths), len(last), *self.reward.shape[:-1])), 0
        for i in np.argsort(lengths):
            for _ in range(lengths[i] - done):
                value = self.reward.ravel() + self.moves @ value
            found[i], done = np.moveaxis(value.reshape(self.reward.shape), -1, 0), lengths[i]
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
    for t, stop, cycle in zip(starts, np.minimum(starts[1:], reached + 1), policies, strict=False):
        if t < stop:
            period = [_chains(planner, members, policy, t + k) for k, policy in enumerate(cycle)]
            rounds, rest = divmod(int(stop) - t, len(period))
            law, more = _repeat(period, law, rounds, steps // len(starts) + 1)
            law, further = _once(period[:rest], law)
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


def _chains(planner: TablePlanner, members: np.ndarray, policy: np.ndarray, t: int) -> Chains:
    form, phases = planner.form, np.sum(planner.form.switch_at[members] <= t, axis=-1)
    chains = Chains.of(policy, *(x[members, phases] for x in form.full_arrays()))
    ends = form.episode_length and t % form.episode_length == 0
    return chains._replace(restart=form.initial) if ends else chains


def _once(period: list[Chains], law: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distribution after one step of each, and the rewards on the way."""
    total = np.zeros(law.shape[:-1])
    for chains in period:
        law, total = chains.move(law), total + np.einsum("...s,...s->...", law, chains.reward)
    return law, total


def _repeat(
    period: list[Chains], law: np.ndarray, rounds: int, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The distribution after so many `rounds` of the `period`, and the rewards on the way.

    If the matrix is too large to square, it takes about `steps` steps and extrapolates the rest.
    """
    total, states = np.zeros(len(law)), law.shape[1]
    if rounds > 8 and law.size * states**2 * len(period) <= _MOST_DENSE:
        after, earned = _once(period, np.repeat(np.eye(states)[:, None], len(law), axis=1))
        matrix, reward = after.swapaxes(0, 1), earned.T[..., None]  # from each state
        while rounds:
            if rounds % 2:
                total += np.sum(law * reward[..., 0], axis=-1)
                law = (law[:, None] @ matrix)[:, 0]
            matrix, reward, rounds = matrix @ matrix, reward + matrix @ reward, rounds // 2
        return law, total
    gains = []
    for _ in range(min(rounds, max(math.ceil(steps / len(period)), 8))):
        law, gain = _once(period, law)
        gains.append(gain)
    if gains:
        total = np.sum(gains, 0) + (rounds - len(gains)) * np.mean(gains[len(gains) // 2 :], 0)
    return law, total
