"""Late feedback, drift, forgetting and top-two sampling, in plain float64 NumPy.

It shares no code with the package. The bandit agents are simulated, and Thompson sampling on a
tiny class is enumerated exactly.
"""

from collections import defaultdict, namedtuple
from functools import partial

import numpy as np

from tests import oracle

# `choose(rng, pulls, sums, taken)` gives each run's arm from three arrays [runs, A]: the heard,
# discounted pulls, the sums of their rewards, and all the pulls made so far, heard or not.
# `estimate(pulls, sums)` gives the means [runs, A] by which the agent ranks the arms to recommend.
Agent = namedtuple("Agent", "choose estimate forgetting")


def heard(t, delay, batch):
    """How many steps the agent has learnt from before it acts at step t, counting from 1."""
    batch_start = range(1, t + 1, batch)[-1]
    return sum(k < batch_start - delay for k in range(1, t))


def argmax(rng, values):
    """The index of each row's largest value. Values equal to within rounding tie, at random."""
    tied = np.isclose(values, values.max(axis=1, keepdims=True), rtol=1e-12, atol=0)
    return np.where(tied, rng.random(values.shape), -1).argmax(axis=1)


def of_arm(values, arm):
    """Each run's entry for its own arm, as a column [runs, 1]."""
    return np.take_along_axis(values, arm[:, None], axis=1)


def bernoulli_kl(p, q):
    return p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))


def bernoulli_cost(leader, means, counts):
    """For each arm j, the least of N_i KL(m_i, x) + N_j KL(m_j, x), where i is the leader."""
    m, n = of_arm(means, leader), of_arm(counts, leader)
    x = (n * m + counts * means) / (n + counts)
    return n * bernoulli_kl(m, x) + counts * bernoulli_kl(means, x)


def gaussian_cost(leader, means, variances):
    """The same least cost for Gaussian arms, where arm j's variance is noise_j² / N_j."""
    return (of_arm(means, leader) - means) ** 2 / (2 * (of_arm(variances, leader) + variances))


def leader_or_challenger(rng, top_two, leader, means, counts, cost):
    """The leader with probability `top_two`, and otherwise the TCI challenger.

    See Jourdan, Degenne, Baudry, de Heide and Kaufmann, "Top Two Algorithms Revisited" (2022).
    Here the means are the posterior's, and the counts include what the prior is worth.
    """
    index = np.where(means >= of_arm(means, leader), 0, cost) + np.log(counts)
    index[np.arange(len(leader)), leader] = np.inf
    return np.where(rng.random(len(leader)) < top_two, leader, argmax(rng, -index))


def beta_posterior(alpha, beta, pulls, sums):
    return np.asarray(alpha) + sums, np.asarray(beta) + (pulls - sums)


def beta_mean(alpha, beta, pulls, sums):
    a, b = beta_posterior(alpha, beta, pulls, sums)
    return a / (a + b)


def heard_mean(pulls, sums):
    """Each arm's mean of the heard, discounted rewards. An unheard arm has -inf, and ranks last."""
    return np.divide(sums, pulls, out=np.full(pulls.shape, -np.inf), where=pulls > 0)


def beta_thompson(alpha=1, beta=1, forgetting=0, top_two=1):
    """Thompson sampling with a Beta prior on each arm, for rewards of 0 or 1."""

    def choose(rng, pulls, sums, taken):
        a, b = beta_posterior(alpha, beta, pulls, sums)
        leader, means, counts = argmax(rng, rng.beta(a, b)), a / (a + b), a + b
        cost = bernoulli_cost(leader, means, counts)
        return leader_or_challenger(rng, top_two, leader, means, counts, cost)

    return Agent(choose, partial(beta_mean, alpha, beta), forgetting)


def gaussian_thompson(mean, scale, noise, forgetting=0, top_two=1):
    """Thompson sampling with the prior N(mean, scale²) on each arm. `scale` must be finite."""
    mean, scale, noise = (np.asarray(x, float) for x in (mean, scale, noise))
    prior_pulls = (noise / scale) ** 2

    def posterior_mean(pulls, sums):
        return (prior_pulls * mean + sums) / (prior_pulls + pulls)

    def choose(rng, pulls, sums, taken):
        counts = prior_pulls + pulls
        means, variances = posterior_mean(pulls, sums), noise**2 / counts
        leader = argmax(rng, rng.normal(means, np.sqrt(variances)))
        cost = gaussian_cost(leader, means, variances)
        return leader_or_challenger(rng, top_two, leader, means, counts, cost)

    return Agent(choose, posterior_mean, forgetting)


def ucb1(constant=2, span=1, forgetting=0):
    """The largest mean + span √(constant ln n / pulls), after a round of the unheard arms."""

    def choose(rng, pulls, sums, taken):
        unheard = pulls == 0
        with np.errstate(divide="ignore", invalid="ignore"):  # only in runs with an unheard arm
            n = pulls.sum(axis=1, keepdims=True)
            bound = sums / pulls + np.asarray(span) * np.sqrt(constant * np.log(n) / pulls)
        least_taken = np.where(unheard, -taken, -np.inf)
        return argmax(rng, np.where(unheard.any(axis=1, keepdims=True), least_taken, bound))

    return Agent(choose, heard_mean, forgetting)


def beta_greedy(alpha, beta):
    """The arm with the largest posterior mean, for rewards of 0 or 1."""

    def choose(rng, pulls, sums, taken):
        return argmax(rng, beta_mean(alpha, beta, pulls, sums))

    return Agent(choose, partial(beta_mean, alpha, beta), 0)


def bandit_runs(agent, draw_means, *, steps, runs, seed, noise=None, hazard=0, delay=0, batch=1):
    """Cumulative `regret`, `simple_regret` and `wrong_arm` after each step, each [runs, steps].

    `draw_means(rng, runs)` gives means [runs, A], at the start and wherever `hazard` redraws one.
    Rewards are Bernoulli, or Gaussian with the deviation `noise`.

    The recommendation after step t rests on what the agent has heard before step t + 1, under its
    own forgetting. It is the arm of the highest posterior mean, or for an agent with no posterior
    that of the highest mean reward heard. Ties are drawn at random, and step t's means judge it.
    """
    rng = np.random.default_rng(seed)
    means = np.asarray(draw_means(rng, runs), float)
    pulls, sums, taken = np.zeros((3, *means.shape))
    history, learnt, regrets, simple_regrets = [], 0, [], []
    for t in range(1, steps + 1):
        if hazard and t > 1:
            means = np.where(rng.random(means.shape) < hazard, draw_means(rng, runs), means)

        arm = agent.choose(rng, pulls, sums, taken)
        rewards = rng.random(means.shape) < means if noise is None else rng.normal(means, noise)
        pulled = arm[:, None] == np.arange(means.shape[1])
        history.append((pulled, pulled * rewards))
        taken = taken + pulled
        for pulled, paid in history[learnt : heard(t + 1, delay, batch)]:
            pulls = (1 - agent.forgetting) * pulls + pulled
            sums = (1 - agent.forgetting) * sums + paid
            learnt += 1

        recommended = argmax(rng, agent.estimate(pulls, sums))
        gaps = means.max(axis=1, keepdims=True) - means
        regrets.append(of_arm(gaps, arm))
        simple_regrets.append(of_arm(gaps, recommended))
    simple_regret = np.hstack(simple_regrets)
    return {
        "regret": np.hstack(regrets).cumsum(axis=1),
        "simple_regret": simple_regret,
        "wrong_arm": (simple_regret > 0).astype(float),
    }


def late_thompson_reward(members, prior, truth, policy, *, steps, epoch_length, delay, batch):
    """The exact mean total reward of Thompson sampling after steps 1 to `steps`.

    `truth` indexes `members`, whose first percepts must have one law. `policy[m](state, t)` gives
    member m's action values, as `oracle.optimal_q` does, and ties go to the lowest action.
    Each epoch draws from the posterior of the heard steps. The drawn member acts from its own
    state, which follows the whole history.
    """
    members, prior = tuple(members), tuple(np.asarray(prior, float) / np.sum(prior))
    # A key holds the members' states, the drawn member, and the posteriors after each step from
    # the last one heard to the last one taken. Histories with the same key are merged.
    law = defaultdict(float)
    for p, percept, _ in members[truth].initial:
        states = tuple(next(s for _, e, s in member.initial if e == percept) for member in members)
        law[states, None, (prior,)] += p
    rewards = np.zeros(steps)
    for t in range(1, steps + 1):
        after = defaultdict(float)
        arriving = heard(t + 1, delay, batch) - heard(t, delay, batch)
        for (states, drawn, posteriors), mass in law.items():
            draws = enumerate(posteriors[0]) if (t - 1) % epoch_length == 0 else [(drawn, 1.0)]
            for m, chance in draws:
                action = oracle.best(policy[m](states[m], t))
                for p, percept, reward, _ in members[truth].outcomes(states[truth], t, action):
                    if chance > 0 and p > 0:
                        moved, latest = oracle.observe(
                            members, states, posteriors[-1], t, action, percept
                        )
                        after[moved, m, (*posteriors, latest)[arriving:]] += mass * chance * p
                        rewards[t - 1] += mass * chance * p * reward
        law = after
    return rewards.cumsum()
