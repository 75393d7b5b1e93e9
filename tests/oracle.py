"""Exact answers for tiny classes, by enumerating histories in plain float64.

It shares no code with the package. A member is an object with `initial`, a list of
(probability, first percept, state), and `outcomes(state, t, action)`, a list of
(probability, percept, reward, next state) that includes the percepts of probability 0.
"""

import itertools
import math
from collections import defaultdict
from functools import cache

import numpy as np


class Mdp:
    def __init__(self, transitions, rewards, start, episode_length=None):
        self.episode_length = episode_length
        self.transitions, self.actions = transitions, transitions.shape[1]
        self.rewards = np.broadcast_to(rewards, transitions.shape)
        self.initial = [(p, s, s) for s, p in enumerate(start) if p > 0]
        self.outcomes = cache(self.outcomes)

    def outcomes(self, state, t, action):
        rows = zip(self.transitions[state, action], self.rewards[state, action], strict=True)
        if self.episode_length and t % self.episode_length == 0:
            pairs = itertools.product(enumerate(rows), self.initial)
            return [(p * q, (s, r, fresh), r, fresh) for (s, (p, r)), (q, _, fresh) in pairs]
        return [(p, (s, r, s), r, s) for s, (p, r) in enumerate(rows)]

    def move(self, state, t, action, percept):
        return percept[2]


class Bandit:
    initial = ((1.0, 0, 0),)

    def __init__(self, means):
        self.means, self.actions = means, len(means)

    def outcomes(self, state, t, action):
        return [(1 - self.means[action], 0, 0.0, 0), (self.means[action], 1, 1.0, 0)]

    def move(self, state, t, action, percept):
        return 0


class Machine:
    """The tensors have the axes [P, S, A, E]."""

    def __init__(self, percepts, next_state, rewards, start, switch_at):
        self.percepts, self.next_state, self.rewards = percepts, next_state, rewards
        self.initial, self.switch_at, self.actions = [(1.0, 0, start)], switch_at, percepts.shape[2]

    def outcomes(self, state, t, action):
        row = sum(t >= step for step in self.switch_at), state, action
        symbols = range(len(self.rewards))
        return list(
            zip(self.percepts[row], symbols, self.rewards, self.next_state[row], strict=True)
        )

    def move(self, state, t, action, percept):
        return self.outcomes(state, t, action)[percept][3]


class Pomdp:
    """Its state is its belief. A hidden reward counts at its mean given the observation."""

    def __init__(self, transitions, observations, rewards, start, seen):
        self.transitions, self.actions, self.seen = transitions, transitions.shape[1], seen
        self.joint = transitions[..., None] * observations  # [S, A, S, O]
        self.rewards, self.initial = (
            np.broadcast_to(rewards, self.joint.shape),
            [(1.0, 0, tuple(start))],
        )
        self._outcomes = cache(self._outcomes)

    def outcomes(self, belief, t, action):
        return self._outcomes(belief, action)

    def _outcomes(self, belief, action):
        found = defaultdict(lambda: np.zeros((2, len(belief))))
        for s, after, o in np.ndindex(self.joint[:, action].shape):
            p, r = belief[s] * self.joint[s, action, after, o], self.rewards[s, action, after, o]
            found[o, r * self.seen][:, after] += p, p * r
        possible = [(e, p, paid.sum()) for e, (p, paid) in found.items() if p.any()]
        return [(p.sum(), e, paid / p.sum(), _rounded(p / p.sum())) for e, p, paid in possible]

    def move(self, belief, t, action, percept):
        moved = (after for _, e, _, after in self.outcomes(belief, t, action) if e == percept)
        return next(moved, _rounded(belief @ self.transitions[:, action]))


def _rounded(values):
    return tuple(float(f"{value:.13g}") for value in values)


def mdps(transitions, rewards, start=0, episode_length=None):
    """`rewards` has the axes [M, S, A, S], of which any may have size 1."""
    transitions = np.asarray(transitions, float)
    start = np.eye(transitions.shape[1])[start] if np.ndim(start) == 0 else start
    rewards = np.broadcast_to(rewards, transitions.shape)
    return [Mdp(p, r, start, episode_length) for p, r in zip(transitions, rewards, strict=True)]


class Weights:
    """A discount from its first terms, after which the rest must be negligible."""

    def __init__(self, gamma, terms=4000):
        self.gamma = np.array([0.0] + [gamma(t) for t in range(1, terms + 1)])
        self.tail = np.cumsum(self.gamma[::-1])[::-1]

    def weight(self, t):
        return self.gamma[t] / self.tail[t] if self.tail[t] > 0 else 0.0

    def horizon(self, t, epsilon):
        return int(np.argmax(self.tail[t:] <= epsilon * self.tail[t] * (1 + 1e-13)))

    def resampling_steps(self, last, epsilon=lambda t: 0.5 / math.sqrt(t)):
        steps = [1]
        while (t := steps[-1] + max(1, self.horizon(steps[-1], epsilon(steps[-1])))) <= last:
            steps.append(t)
        return steps


def optimal_q(member, weights, last):
    """Q*(state, t), normalised, with the future cut off after step `last`."""

    @cache
    def q(state, t):
        if t > last or weights.tail[t] == 0:
            return np.zeros(member.actions)
        share = weights.weight(t)
        return np.array(
            [
                sum(p * (share * r + (1 - share) * q(s, t + 1).max()) for p, _, r, s in row if p)
                for row in (member.outcomes(state, t, a) for a in range(member.actions))
            ]
        )

    for t in range(last, 0, -50):  # fill the cache from the end, which keeps the recursion shallow
        for _, _, state in member.initial:
            q(state, t)
    return q


def tied(values):
    return [i for i, value in enumerate(values) if value >= max(values) - 1e-11]


def best(values):
    return tied(values)[0]


def any_best(values, memory=None, chance=1.0):
    """As choices: each of the best actions, with an equal share of `chance`."""
    return [(chance / len(tied(values)), action, memory) for action in tied(values)]


@cache
def optimum(member, steps):
    """The largest expected sum of `steps` rewards."""

    @cache
    def value(state, t):
        if t > steps:
            return 0.0
        rows = (member.outcomes(state, t, a) for a in range(member.actions))
        return max(sum(p * (r + value(s, t + 1)) for p, _, r, s in row if p) for row in rows)

    return sum(p * value(state, 1) for p, _, state in member.initial)


def thompson(qs, resampling_steps):
    def choices(drawn, t, states, posterior):
        draws = enumerate(posterior) if t in resampling_steps else [(drawn, 1.0)]
        return [x for m, p in draws if p > 0 for x in any_best(qs[m](states[m], t), m, p)]

    return choices


def following(q, member):
    return lambda memory, t, states, posterior: any_best(q(states[member], t))


def uniform(actions):
    return lambda memory, t, states, posterior: [(1 / actions, a, None) for a in range(actions)]


@cache
def likelihood(member, state, t, action, percept):
    return sum(p for p, seen, _, _ in member.outcomes(state, t, action) if seen == percept)


@cache
def observe(members, states, posterior, t, action, percept):
    """The members' states and the posterior after a percept."""
    pairs = list(zip(members, states, strict=True))
    seen = [likelihood(m, s, t, action, percept) for m, s in pairs]
    weights = [w * p for w, p in zip(posterior, seen, strict=True)]
    moved = tuple(m.move(s, t, action, percept) for m, s in pairs)
    return moved, _rounded(w / sum(weights) for w in weights)


def enumerate_runs(members, prior, truth, choices, steps, q=None):
    """Each metric's mean after steps 1 to `steps`, and with the truth's `q` each step's mean gap.

    `choices(memory, t, states, posterior)` lists the agent's (probability, action, new memory).
    Histories that leave the same states, posterior and memory are merged.
    """
    law = defaultdict(float)
    prior = tuple(np.asarray(prior, float) / np.sum(prior))
    for p, percept, _ in members[truth].initial:
        states = tuple(next(s for _, e, s in member.initial if e == percept) for member in members)
        law[states, prior, None] += p
    means, total = defaultdict(list), 0.0
    for t in range(1, steps + 1):
        after, gap = defaultdict(float), 0.0
        for (states, posterior, memory), mass in law.items():
            for chance, action, kept in choices(memory, t, states, posterior):
                if q:
                    values = q(states[truth], t)
                    gap += mass * chance * (values.max() - values[action])
                for p, percept, reward, _ in members[truth].outcomes(states[truth], t, action):
                    if p > 0:
                        learnt = observe(tuple(members), states, posterior, t, action, percept)
                        after[*learnt, kept] += mass * chance * p
                        total += mass * chance * p * reward
        law = after
        means["gap"].append(gap)
        means["total_reward"].append(total)
        means["regret"].append(optimum(members[truth], t) - total)
        means["realised_regret"].append(means["regret"][-1])
        means["posterior_truth"].append(sum(p * w[truth] for (_, w, _), p in law.items()))
        means["posterior_entropy"].append(sum(p * entropy(w) for (_, w, _), p in law.items()))
    return {name: np.array(values) for name, values in means.items()}


def entropy(weights):
    return -sum(w * math.log(w) for w in weights if w > 0)


def value_gaps(gaps, weights, steps):
    """E[X_t] for t = 1 to `steps`, from each step's mean gap. The discount must end with those."""
    tails = weights.tail[1 : len(gaps) + 1]
    assert weights.tail[len(gaps) + 1] == 0
    return np.array([tails[t:] @ gaps[t:] / tails[t] if tails[t] else 0 for t in range(steps)])


def branches(members, weights, states, t, action):
    """For each percept: its probability under ξ, its mean reward, and the posterior and states."""
    found = defaultdict(lambda: np.zeros((2, len(members))))
    for m, (member, state) in enumerate(zip(members, states, strict=True)):
        for p, percept, reward, _ in member.outcomes(state, t, action):
            found[percept][:, m] += weights[m] * p, weights[m] * p * reward
    for percept, (joint, paid) in found.items():
        if (chance := joint.sum()) > 0:
            moved = tuple(
                m.move(s, t, action, percept) for m, s in zip(members, states, strict=True)
            )
            yield chance, paid.sum() / chance, _rounded(joint / chance), moved


def searcher(members, utility, horizon):
    """The policy that maximises the sum of `utility(t, chance, reward, before, after)`.

    It looks `horizon(t)` steps ahead, through every history.
    """

    @cache
    def q(weights, states, t, last):
        if t > last:
            return np.zeros(1)
        values = np.zeros(members[0].actions)
        for action in range(len(values)):
            for chance, reward, after, moved in branches(members, weights, states, t, action):
                now = utility(t, chance, reward, weights, after)
                values[action] += chance * (now + q(after, moved, t + 1, last).max())
        return values

    def choices(memory, t, states, posterior):
        return any_best(q(posterior, states, t, t + horizon(t) - 1))

    choices.q = q
    return choices


def histories(members, prior, truth, choices, steps):
    """The law of whole histories, which are tuples of (action, percept, reward).

    The members must have one start. The agent's memory is summed out.
    """
    starts = tuple(member.initial[0][2] for member in members)
    law = {((), starts, tuple(np.asarray(prior) / np.sum(prior)), None): 1.0}
    for t in range(1, steps + 1):
        after = defaultdict(float)
        for (history, states, posterior, memory), mass in law.items():
            for chance, action, kept in choices(memory, t, states, posterior):
                for p, percept, reward, _ in members[truth].outcomes(states[truth], t, action):
                    if p > 0:
                        learnt = observe(tuple(members), states, posterior, t, action, percept)
                        longer = (*history, (action, percept, reward))
                        after[longer, *learnt, kept] += mass * chance * p
        law = after
    summed = defaultdict(float)
    for (history, *_), mass in law.items():
        summed[history] += mass
    return summed
