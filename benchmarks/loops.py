"""Baselines: each workload as a scalar numba loop over one run, with the runs on every core.

They plan for themselves, and keep log-weights so that no member is lost to underflow. Each returns
the runs' total rewards; where each draws its own truth, less the means of its best arms.
"""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from common import CORES
from numba import njit, uint64
from workloads import features_of

fast = njit(fastmath=True, forceinline=True)
_NEVER = -1e30  # for log 0


def over_runs(loop):
    """Compile `loop(runs, ...)`, to take a number of runs and share them among threads."""
    compiled = njit(loop, fastmath=True, nogil=True)

    def spread(runs, *tables):
        shares = np.array_split(np.arange(runs), CORES)
        with ThreadPoolExecutor(CORES) as pool:
            return np.concatenate([*pool.map(lambda share: compiled(share, *tables), shares)])

    return spread


@fast
def stream_of(run):
    return np.full(1, uint64(run) * uint64(0x1234567), np.uint64)


@fast
def uniform(stream):
    """SplitMix64, whose state is `stream[0]`."""
    stream[0] += uint64(0x9E3779B97F4A7C15)
    z = (stream[0] ^ stream[0] >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> uint64(27)) * uint64(0x94D049BB133111EB)
    return numba.int64((z ^ z >> uint64(31)) >> uint64(11)) * 2.0**-53


@fast
def outcome(cdf, u):
    found = 0
    for b in range(len(cdf) - 1):
        found += u >= cdf[b]
    return found


@fast
def draw(log_weights, weights, u):
    """Members more than 30 nats behind cost no exponential."""
    top, total, member = _NEVER, 0.0, 0
    for x in log_weights:
        top = x if x > top else top
    for m, x in enumerate(log_weights):
        weights[m] = np.exp(np.float32(x - top)) if x > top - 30 else 0
        total += weights[m]
    left = u * total - weights[0]
    while left > 0 and member < len(weights) - 1:
        member += 1
        left -= weights[member]
    return member


@over_runs
def _mdps(runs, truth, ends, policy, cdf, arrival, reward, rows, log_probs):
    totals, (kinds, members) = np.zeros(len(runs)), log_probs.shape
    for i, run in enumerate(runs):
        stream = stream_of(run)
        log_weights, weights = np.zeros(members), np.zeros(members)
        counts, state, t, total = np.zeros(kinds, np.int32), 0, 0, 0.0
        for end in ends:
            member = draw(log_weights, weights, uniform(stream))
            while t < end:
                action = policy[member, min(t, policy.shape[1] - 1), state]
                b = outcome(cdf[truth, state, action], uniform(stream))
                counts[rows[state, action, b]] += 1
                total += reward[state, action, b]
                state, t = arrival[state, action, b], t + 1
            for k in range(kinds):
                if counts[k]:
                    seen, counts[k] = counts[k], 0
                    for m in range(members):
                        log_weights[m] += seen * log_probs[k, m]
        totals[i] = total
    return totals


@fast
def _uct_action(visits, returns, stream):
    """An untried action, or else the one of the best upper confidence bound."""
    untried, total = 0, 0.0
    for n in visits:
        untried += n == 0
        total += n
    if untried:
        skipped = int(uniform(stream) * untried)
        for a, n in enumerate(visits):
            skipped -= n == 0
            if skipped < 0:
                return a
    log, best, action = 2 * np.log(total), -1.0, 0
    for a, n in enumerate(visits):
        bound = returns[a] / n + np.sqrt(log / n)
        if bound > best:
            best, action = bound, a
    return action


@over_runs
def _uct(runs, truth, steps, simulations, shares, cdf, arrival, reward, log_probs):
    """ρUCT in MDPs, with one member drawn for each path."""
    (members, _, actions, outcomes), depth, totals = cdf.shape, len(shares), np.zeros(len(runs))
    unit = (reward - reward.min()) / (reward.max() - reward.min())
    scale = 1 / np.cumsum(shares[::-1])[::-1]
    visits, returns = np.zeros((simulations + 1, actions)), np.zeros((simulations + 1, actions))
    children = np.zeros((simulations + 1, actions, outcomes), np.int32)
    nodes, taken, gains = np.zeros(depth, np.int64), np.zeros(depth, np.int64), np.zeros(depth)
    for i, run in enumerate(runs):
        stream, log_weights, state = stream_of(run), np.zeros(members), np.int32(0)
        for _ in range(steps):
            posterior = np.cumsum(np.exp(log_weights - np.max(log_weights)))
            visits.fill(0), returns.fill(0), children.fill(0)
            for path in range(simulations):
                member = np.searchsorted(posterior, uniform(stream) * posterior[-1], side="right")
                s, node, inside = state, 0, 0
                for k in range(depth):
                    if node < 0:
                        a = int(uniform(stream) * actions)
                    else:
                        a = _uct_action(visits[node], returns[node], stream)
                    b = outcome(cdf[member, s, a], uniform(stream))
                    gains[k], s = shares[k] * unit[s, a, b], arrival[s, a, b]
                    if node >= 0:
                        nodes[k], taken[k], inside = node, a, k + 1
                        node = children[node, a, b]
                        if node == 0:
                            children[nodes[k], a, b] = path + 1
                            node = -1
                gain = 0.0
                for k in range(depth - 1, -1, -1):
                    gain += gains[k]
                    if k < inside:
                        visits[nodes[k], taken[k]] += 1
                        returns[nodes[k], taken[k]] += gain * scale[k]
            a = np.argmax(returns[0] / visits[0])
            b = outcome(cdf[truth, state, a], uniform(stream))
            log_weights += log_probs[state, a, b]
            totals[i] += reward[state, a, b]
            state = arrival[state, a, b]
    return totals


@over_runs
def _machines(runs, truth, ends, policy, cdf, reward, moves, log_probs):
    totals, members = np.zeros(len(runs)), len(cdf)
    for i, run in enumerate(runs):
        stream = stream_of(run)
        log_weights, weights = np.zeros(members), np.zeros(members)
        states, t, total = np.zeros(members, np.uint8), 0, 0.0
        for end in ends:
            member = draw(log_weights, weights, uniform(stream))
            while t < end:
                action = policy[member, states[member]]
                percept = outcome(cdf[truth, states[truth], action], uniform(stream))
                logs, after = log_probs[action, percept], moves[action, percept]
                for m in range(members):
                    log_weights[m] += logs[m, states[m]]
                    states[m] = after[m, states[m]]
                t, total = t + 1, total + reward[percept]
        totals[i] = total
    return totals


@over_runs
def _tigers(runs, truth, ends, policy, hearing):
    """A belief is the chance of the left door. Opening tells nothing about the hearing."""
    totals, members, cells = np.zeros(len(runs)), len(hearing), policy.shape[1] - 1
    for i, run in enumerate(runs):
        stream = stream_of(run)
        log_weights, weights = np.zeros(members), np.zeros(members)
        beliefs, chances = np.full(members, 0.5), np.ones(members)
        left, t, total = uniform(stream) < 0.5, 0, 0.0
        for end in ends:
            member = draw(log_weights, weights, uniform(stream))
            while t < end:
                action, u = policy[member, int(beliefs[member] * cells + 0.5)], uniform(stream)
                if action == 0:
                    heard_left, total = (u < hearing[truth]) == left, total - 1
                    for m in range(members):
                        right = hearing[m] if heard_left else 1 - hearing[m]
                        chance = beliefs[m] * right + (1 - beliefs[m]) * (1 - right)
                        beliefs[m] *= right / chance
                        chances[m] *= chance
                else:
                    total += -100 if (action == 1) == left else 10
                    for m in range(members):
                        chances[m] *= beliefs[m] if left else 1 - beliefs[m]
                        beliefs[m] = 0.5
                    left = u < 0.5
                t += 1
            for m in range(members):
                log_weights[m], chances[m] = log_weights[m] + np.log(chances[m]), 1
        totals[i] = total
    return totals


@over_runs
def _beta_thompson(runs, steps, means):
    totals = np.zeros(len(runs))
    for i, run in enumerate(runs):
        np.random.seed(run)  # noqa: NPY002
        wins, losses = np.ones(len(means)), np.ones(len(means))
        for _ in range(steps):
            arm, best = 0, -1.0
            for a in range(len(means)):
                mean = np.random.beta(wins[a], losses[a])  # noqa: NPY002
                if mean > best:
                    arm, best = a, mean
            won = np.random.random() < means[arm]  # noqa: NPY002
            wins[arm] += won
            losses[arm] += not won
        totals[i] = wins.sum() - len(means)
    return totals


@over_runs
def _psrl(runs, episodes, length, cdf, arrival, reward):
    totals, (states, actions, _) = np.zeros(len(runs)), cdf.shape
    for i, run in enumerate(runs):
        np.random.seed(run)  # noqa: NPY002
        stream = stream_of(run)
        moves, flips = np.full((states, actions, states), 1 / states), np.ones((states, actions, 2))
        probs, means = np.empty_like(moves), np.empty((states, actions))
        value, policy = np.zeros((length + 1, states)), np.zeros((length, states), np.int64)
        for _ in range(episodes):
            for s, a in np.ndindex(states, actions):
                for to in range(states):
                    probs[s, a, to] = np.random.standard_gamma(moves[s, a, to])  # noqa: NPY002
                probs[s, a] /= probs[s, a].sum()
                means[s, a] = np.random.beta(flips[s, a, 1], flips[s, a, 0])  # noqa: NPY002
            for h in range(length - 1, -1, -1):
                for s in range(states):
                    value[h, s] = -1
                    for a in range(actions):
                        q = means[s, a]
                        for to in range(states):
                            q += probs[s, a, to] * value[h + 1, to]
                        if q > value[h, s]:
                            value[h, s], policy[h, s] = q, a
            s = 0
            for h in range(length):
                a = policy[h, s]
                b = outcome(cdf[s, a], uniform(stream))
                totals[i] += reward[s, a, b]
                flips[s, a, int(uniform(stream) < reward[s, a, b])] += 1
                moves[s, a, arrival[s, a, b]] += 1
                s = arrival[s, a, b]
    return totals


@njit(fastmath=True, nogil=True)
def _gaussian(rng, runs, steps, arms):
    totals = np.zeros(runs)
    for i in range(runs):
        means, sums, pulls = rng.standard_normal(arms), np.zeros(arms), np.ones(arms)
        centre, spread = np.zeros(arms), np.ones(arms)
        for _ in range(steps):
            arm, best = 0, _NEVER
            for a in range(arms):
                draw = centre[a] + spread[a] * rng.standard_normal()
                if draw > best:
                    arm, best = a, draw
            sums[arm] += means[arm] + rng.standard_normal()
            pulls[arm] += 1
            centre[arm], spread[arm] = sums[arm] / pulls[arm], 1 / np.sqrt(pulls[arm])
        totals[i] = sums.sum() - steps * means.max()
    return totals


@fast
def dot(first, second):
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@njit(fastmath=True, nogil=True)
def _linear(rng, runs, steps, fixed, arms, size):
    totals, features, most = np.zeros(runs), np.zeros((arms, size)), 0.0
    features[: len(fixed)] = fixed
    z, draw, seen = np.zeros(size), np.zeros(size), np.zeros(size)
    for n in range(runs):
        theta, mean, root = rng.standard_normal(size), np.zeros(size), np.eye(size)
        for t in range(steps):
            if t == 0 or len(fixed) == 0:
                most = _NEVER
                for a in range(arms):
                    for j in range(size * (len(fixed) == 0)):
                        features[a, j] = rng.standard_normal() / np.sqrt(size)
                    most = max(most, dot(features[a], theta))
            for j in range(size):
                z[j], seen[j] = rng.standard_normal(), 0
            for i in range(size):
                draw[i] = mean[i] + dot(root[i], z)
            arm, best = 0, _NEVER
            for a in range(arms):
                value = dot(features[a], draw)
                if value > best:
                    arm, best = a, value
            x = features[arm]
            reward = dot(x, theta) + rng.standard_normal()
            for i in range(size):
                for j in range(size):
                    seen[j] += x[i] * root[i, j]
            variance = dot(seen, seen) + 1
            gain, shrink = (reward - dot(x, mean)) / variance, 1 / (variance + np.sqrt(variance))
            for i in range(size):
                along = dot(root[i], seen)
                mean[i] += gain * along
                for j in range(size):
                    root[i, j] -= shrink * along * seen[j]
            totals[n] += reward - most
    return totals


def with_generators(loop, job, *tables):
    """A `Generator` for each thread, whose normal draws are the fastest that numba has."""

    def share(core):
        rng = np.random.Generator(np.random.SFC64(core))
        return loop(rng, len(range(core, job.runs, CORES)), job.steps, *tables)

    with ThreadPoolExecutor(CORES) as pool:
        return np.concatenate([*pool.map(share, range(CORES))])


def gaussian(job):
    return with_generators(_gaussian, job, job.environments.model.actions)


def linear(job):
    return with_generators(_linear, job, *features_of(job))


def epoch_ends(job):
    if length := job.agent.epoch_length:
        return np.arange(length, job.steps + 1, length)
    t = np.arange(1, job.steps + 1)
    lengths, ends = np.maximum(job.discount.horizon(t, 0.5 / np.sqrt(t)), 1), [0]
    while ends[-1] < job.steps:
        ends.append(min(ends[-1] + int(lengths[ends[-1]]), job.steps))
    return np.array(ends[1:])


@over_runs
def _induct(members, probs, arrival, reward, weights, kept):
    _, states, actions, branches = probs.shape
    policy = np.zeros((len(members), kept, states), np.uint8)
    for i, m in enumerate(members):
        value, later = np.zeros(states), np.zeros(states)
        for t in range(len(weights) - 1, -1, -1):
            value, later = later, value
            for s in range(states):
                value[s], best = -1e300, 0
                for a in range(actions):
                    q = 0.0
                    for b in range(branches):
                        then = (1 - weights[t]) * later[arrival[m, s, a, b]]
                        q += probs[m, s, a, b] * (weights[t] * reward[m, s, a, b] + then)
                    if q > value[s] + 1e-10:
                        value[s], best = q, a
                if t < kept:
                    policy[i, t, s] = best
    return policy


def policies(job):
    """`[M, T, S]` by backward induction, where T is 1 for a geometric discount."""
    form = job.environments.form
    tables = np.broadcast_arrays(form.probs[:, 0], form.next_state[:, 0], form.reward[:, 0])
    kept = 1 if job.discount.kind == "geometric" else job.steps
    weights = job.discount.weight(np.arange(1, kept + job.discount.horizon(kept, 1e-12)))
    return _induct(form.members, *map(np.array, tables), weights, kept)


def logs(probs):
    return np.ascontiguousarray(np.log(probs, out=np.full(probs.shape, _NEVER), where=probs > 0))


def mdps(job):
    """The posterior is updated from each epoch's counts, and like outcomes are counted together."""
    form = job.environments.form
    probs = form.probs[:, 0]
    distinct, rows = np.unique(probs.reshape(len(probs), -1).T, axis=0, return_inverse=True)
    tables = (
        form.next_state[0, 0],
        form.reward[0, 0],
        rows.reshape(probs.shape[1:]),
        logs(distinct),
    )
    return _mdps(job.runs, job.truth, epoch_ends(job), policies(job), probs.cumsum(-1), *tables)


def uct(job):
    form, agent = job.environments.form, job.agent
    probs, shares = form.probs[:, 0], job.discount.gamma ** np.arange(agent.depth)
    tables = form.next_state[0, 0], form.reward[0, 0], logs(np.moveaxis(probs, 0, -1))
    return _uct(
        job.runs, job.truth, job.steps, agent.simulations, shares, probs.cumsum(-1), *tables
    )


def machines(job):
    form = job.environments.form
    probs, moves = (np.transpose(x[:, 0], (2, 3, 0, 1)) for x in (form.probs, form.next_state))
    tables = (form.reward.ravel(), np.ascontiguousarray(moves, np.uint8), logs(probs))
    cdf = form.probs[:, 0].cumsum(-1)
    return _machines(job.runs, job.truth, epoch_ends(job), policies(job)[:, 0].copy(), cdf, *tables)


def tigers(job):
    """Value iteration on a grid of beliefs. It knows the tiger problem, and serves no other."""
    hearing, grid = job.environments.form.observations[:, 0, 0, 0], np.linspace(0, 1, 1001)
    gamma, policy = job.discount.gamma, []
    for right in hearing:
        chances = [grid * p + (1 - grid) * (1 - p) for p in (right, 1 - right)]
        after = [grid * right / chances[0], grid * (1 - right) / chances[1]]
        value = np.zeros_like(grid)
        for _ in range(job.discount.horizon(1, 1e-6)):
            heard = sum(p * np.interp(b, grid, value) for p, b in zip(chances, after, strict=True))
            afresh = gamma * value[len(grid) // 2]
            q = np.stack([gamma * heard - 1, 10 - 110 * grid + afresh, 110 * grid - 100 + afresh])
            value = q.max(axis=0)
        policy.append(q.argmax(axis=0))
    return _tigers(job.runs, job.truth, epoch_ends(job), np.array(policy, np.uint8), hearing)


def beta_thompson(job):
    return _beta_thompson(job.runs, job.steps, job.environments.form.probs[0, 0, 0, :, 1].copy())


def psrl(job):
    form = job.environments.form
    tables = (form.probs[0, 0].cumsum(-1), form.next_state[0, 0], form.reward[0, 0])
    return _psrl(job.runs, job.steps // form.episode_length, form.episode_length, *tables)
