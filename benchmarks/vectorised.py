"""Baselines: agents in NumPy, vectorised over runs. Each returns total rewards.

Where each run draws its own truth, those are less the means of its best arms.
"""

import numpy as np
from plain_contexts import context_psrl
from plain_trees import context_tree
from workloads import features_of

from gril_jax.agents import Problem
from gril_jax.agents._sampling._contexts import Alphabet


def contexts(job):
    """It draws at the same steps as the engine, and plans to the same precision."""
    form, epochs = (
        job.environments.form,
        Problem(job.environments, job.discount, job.steps).epochs(),
    )
    machine = form.probs[job.truth, 0], form.next_state[job.truth, 0], form.reward.ravel()
    draws = epochs.starts(epochs.count(job.steps))
    sizes = {"depth": 3, "steps": job.steps, "runs": job.runs}
    return context_psrl(*machine, draws_at=draws, gamma=job.discount.gamma, **sizes)[0][:, -1]


def trees(job):
    """One run at a time, since each has contexts of its own. It draws at the engine's steps."""
    form = job.environments.form
    problem = Problem(job.environments, job.discount, job.steps)
    alphabet, epochs = Alphabet.of(problem), problem.epochs()
    joint = np.zeros((form.actions, alphabet.size, form.states, form.states))
    np.add.at(joint, (np.arange(form.actions)[:, None], alphabet.numbers[0]), form.joint[job.truth])
    low, high = form.reward_range()
    member = joint, form.initial[job.truth], low + (high - low) * alphabet.rewards
    settings = {"steps": job.steps, "gamma": job.discount.gamma, "depth": job.agent.depth}
    draws, rng = epochs.starts(epochs.count(job.steps)), np.random.default_rng(0)
    return np.array(
        [context_tree(*member, draws_at=draws, rng=rng, **settings).sum() for _ in range(job.runs)]
    )


def beta_thompson(job):
    means, rng = job.environments.form.probs[0, 0, 0, :, 1], np.random.Generator(np.random.SFC64(0))
    flips, run = np.ones((2, job.runs, len(means)), np.float32), np.arange(job.runs)
    for _ in range(job.steps):
        losses, wins = rng.standard_gamma(flips, dtype=np.float32)
        arm = np.argmax(wins / losses, axis=1)
        flips[(rng.random(job.runs) < means[arm]).astype(int), run, arm] += 1
    return flips[1].sum(axis=1, dtype=float) - len(means)


def psrl(job):
    """The runs are the last axis, along which NumPy's loops are long."""
    form, rng = job.environments.form, np.random.Generator(np.random.SFC64(0))
    (states, actions), length, runs = form.probs.shape[2:4], form.episode_length, job.runs
    step, arrival, reward = stepper(form, rng), form.next_state.ravel(), form.reward.ravel()
    moves = np.full((states * actions, states, runs), 1 / states)
    flips, totals, run = np.ones((2, states * actions, runs)), np.zeros(runs), np.arange(runs)
    for _ in range(job.steps // length):
        probs = rng.standard_gamma(moves)
        probs /= probs.sum(axis=1, keepdims=True)
        means, value, policy = rng.beta(flips[1], flips[0]), np.zeros((states, runs)), []
        for _ in range(length):
            q = (means + np.einsum("ksn,sn->kn", probs, value)).reshape(states, 2, runs)
            value = np.maximum(q[:, 0], q[:, 1])
            policy.append(q[:, 1] > q[:, 0])
        state = np.zeros(runs, int)
        for row in reversed(policy):
            pair, coin = 2 * state + row[state, run], rng.random(runs)
            outcome = step(pair)
            state, paid = arrival[outcome], reward[outcome]
            moves.ravel()[(pair * states + state) * runs + run] += 1
            flips.ravel()[((coin < paid) * states * actions + pair) * runs + run] += 1
            totals += paid
    return totals


def gaussian(job):
    rng, run = np.random.Generator(np.random.SFC64(0)), np.arange(job.runs)
    means = rng.standard_normal((job.runs, job.environments.model.actions))
    sums, pulls = np.zeros_like(means), np.ones_like(means)
    centre, spread = np.zeros(means.shape, np.float32), np.ones(means.shape, np.float32)
    for _ in range(job.steps):
        draws = centre + spread * rng.standard_normal(means.shape, np.float32)
        place = run * means.shape[1] + draws.argmax(axis=1)
        total = sums.ravel()[place] + means.ravel()[place] + rng.standard_normal(job.runs)
        number = pulls.ravel()[place] + 1
        sums.ravel()[place], pulls.ravel()[place] = total, number
        centre.ravel()[place], spread.ravel()[place] = total / number, number**-0.5
    return sums.sum(axis=1) - job.steps * means.max(axis=1)


def linear(job):
    """It keeps a root of the covariance, as the engine does. The runs are the last axis."""
    rng, run = np.random.Generator(np.random.SFC64(0)), np.arange(job.runs)
    fixed, arms, size = features_of(job)
    theta, totals = rng.standard_normal((size, job.runs)), np.zeros(job.runs)
    mean, root = np.zeros_like(theta), np.repeat(np.eye(size)[..., None], job.runs, axis=-1)
    best = (fixed @ theta).max(axis=0) if len(fixed) else None
    for _ in range(job.steps):
        draw = mean + np.einsum("ijn,jn->in", root, rng.standard_normal(mean.shape, np.float32))
        if len(fixed):
            x = fixed.T[:, (draw.T @ fixed.T).argmax(axis=1)]
        else:
            features = rng.standard_normal((job.runs, arms, size), np.float32)
            both = np.stack([draw.T, theta.T], axis=-1).astype(np.float32)
            drawn, true = np.moveaxis(features @ both, -1, 0)
            x, best = features[run, drawn.argmax(axis=1)].T / size**0.5, true.max(1) / size**0.5
        x = np.ascontiguousarray(x, float)
        reward = np.einsum("in,in->n", x, theta) + rng.standard_normal(job.runs)
        seen = np.einsum("ijn,in->jn", root, x)
        along, variance = np.einsum("ijn,jn->in", root, seen), np.einsum("jn,jn->n", seen, seen) + 1
        mean += along * ((reward - np.einsum("in,in->n", x, mean)) / variance)
        root -= (along / (variance + np.sqrt(variance)))[:, None] * seen
        totals += reward - best
    return totals


def dithered(values, rate, rng):
    """By (action, run). Ties go at random."""
    runs = values.shape[1]
    marked = (values == values.max(axis=0)) | (rng.random(runs) < rate)
    return np.argmax(marked * rng.random(values.shape, np.float32), axis=0)


def epsilon_greedy(job):
    means, rng = job.environments.form.probs[0, 0, 0, :, 1], np.random.Generator(np.random.SFC64(0))
    pulls, sums, estimates = np.zeros((3, len(means), job.runs))
    run = np.arange(job.runs)
    for t in range(job.steps):
        arm = t if t < len(means) else dithered(estimates, job.agent.rate, rng)
        place = arm * job.runs + run
        pulls.ravel()[place] += 1
        sums.ravel()[place] += rng.random(job.runs) < means[arm]
        estimates.ravel()[place] = sums.ravel()[place] / pulls.ravel()[place]
    return sums.sum(axis=0)


def stepper(form, rng):
    """A function from each run's flat (state, action) to its flat outcome."""
    cuts = form.probs[0, 0].cumsum(-1).reshape(form.states * form.actions, -1).T[:-1]

    def outcome(pair):
        noise = rng.random(len(pair))
        return pair * (len(cuts) + 1) + sum(noise >= cut[pair] for cut in cuts)

    return outcome


def q_learning(job):
    form, rng, agent = job.environments.form, np.random.Generator(np.random.SFC64(0)), job.agent
    step, run, actions = stepper(form, rng), np.arange(job.runs), np.arange(form.actions)[:, None]
    q, totals = np.full(form.states * form.actions * job.runs, agent.initial), np.zeros(job.runs)
    state = np.zeros(job.runs, int)
    for _ in range(job.steps):
        first = state * form.actions
        pair = first + dithered(q[(first + actions) * job.runs + run], agent.rate, rng)
        outcome = step(pair)
        state, paid = form.next_state.ravel()[outcome], form.reward.ravel()[outcome]
        later = q[(state * form.actions + actions) * job.runs + run].max(axis=0)
        place = pair * job.runs + run
        q[place] += agent.step_size * (paid + job.discount.gamma * later - q[place])
        totals += paid
    return totals


def estimating(job):
    """`ucbvi` or `rlsvi`, with two actions and rewards in [0, 1]."""
    form, rng, agent = job.environments.form, np.random.Generator(np.random.SFC64(0)), job.agent
    step, run, length = stepper(form, rng), np.arange(job.runs), form.episode_length
    arrival, reward = (x.reshape(2 * form.states, -1) for x in (form.next_state, form.reward))
    counts, optimistic = np.zeros((*arrival.shape, job.runs)), agent.kind == "ucbvi"
    for _ in range(job.steps // length):
        n = counts.sum(axis=1) + (1e-300 if optimistic else (agent.noise / agent.scale) ** 2)
        probs, spread = counts / n[:, None], n**-0.5
        means = np.einsum("kbn,kb->kn", probs, reward)
        if not optimistic:
            means += agent.noise * spread * rng.standard_normal(n.shape, np.float32)
        value, policy = np.zeros((form.states, job.runs)), []
        for left in range(1, length + 1):
            q = means + np.einsum("kbn,kbn->kn", probs, value[arrival])
            q = np.minimum(q + agent.constant * left * spread, left) if optimistic else q
            value = np.maximum(q[::2], q[1::2])
            policy.append(q[1::2] > q[::2] + 1e-10)
        state = np.zeros(job.runs, int)
        for row in reversed(policy):
            outcome = step(2 * state + row[state, run])
            counts.ravel()[outcome * job.runs + run] += 1
            state = arrival.ravel()[outcome]
    return np.einsum("kbn,kb->n", counts, reward)
