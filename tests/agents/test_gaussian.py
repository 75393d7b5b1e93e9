"""Gaussian and linear bandits, against closed forms and plain NumPy."""

import json

import jax
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._fast._linear import regressed
from gril_jax._fast._random import normals
from gril_jax.agents import GaussianThompson, LinearThompson, LinUcb, Thompson
from gril_jax.envs import gaussian_bandits, linear_bandits, random_gaussian_bandits
from gril_jax.metrics import Last
from gril_jax.planning._solvers import expected_maximum
from tests.support import assert_mean

USUAL = gril.discounts.Geometric(0.5)
FIXED = gaussian_bandits([0, 1])
FEATURES = np.array([[1, 0.2], [0.3, -2], [-1, 1], [0.1, 0.1]])


def assert_agree(ours, theirs):
    assert_mean(ours, theirs.mean(), slack=4 * stats.sem(theirs))


def test_normal_draws_are_normal_and_independent():
    keys = jax.random.split(jax.random.key(0), 100_000)
    draws = np.asarray(jax.jit(jax.vmap(lambda key: normals(key, 5, deviation=3)))(keys)) / 3
    assert min(stats.kstest(x, "norm").pvalue for x in (*draws.T, draws.sum(1) / 5**0.5)) > 1e-3
    assert np.abs(np.corrcoef(np.hstack([draws, draws**2]).T) - np.eye(10)).max() < 0.015


def test_the_second_draw_of_algorithm_1():
    """The first draw is wrong half of the time. Then the posterior is a logistic of one reward."""
    made, noise = gaussian_bandits([[7, 5], [5, 7]], noise=3), 3
    agents = {"ts": Thompson(epoch_length=1), "greedy": gril.agents.Greedy()}
    given = {"steps": 2, "runs": 2**15, "truth": 1, "metrics": ["optimal_actions", "value_gap"]}
    result = gril.simulate(made, agents, discount=USUAL, **given)
    wrong = stats.norm(2, 2 * noise).expect(lambda x: 1 / (1 + np.exp(x / noise**2)))
    ts = result.sel(agent="ts", t=2)
    assert_mean(ts["regret"], 1 + 2 * wrong)
    assert_mean(ts["realised_regret"], 1 + 2 * wrong)
    assert_mean(result["posterior_truth"].sel(agent="ts", t=1), 1 - wrong)
    np.testing.assert_allclose(ts["optimal_actions"], 1 - ts["regret"] / 4)
    np.testing.assert_allclose(ts["realised_regret"] + ts["total_reward"], 14)
    assert_mean(result["regret"].sel(agent="greedy", t=2), 1 + 2 * stats.norm.cdf(-1 / noise))
    assert 0 < ts["value_gap_bound"].max() < 1e-4
    assert 0.5 < ts["value_gap"].mean() < 2 * wrong
    assert json.loads(result.attrs["details"])["lai_robbins"] == {"1": pytest.approx(noise**2)}


def test_gaussian_thompson_and_ucb1_against_numpy():
    """The agent's prior and noise are not the class's, and rewards are far outside [0, 1]."""
    rng, runs, steps = np.random.default_rng(0), 20_000, 25
    made = random_gaussian_bandits(3, mean=-40, scale=2, noise=0.5)
    agents = {"ts": GaussianThompson(mean=-38, scale=3, noise=1.5), "ucb": gril.agents.Ucb1()}
    result = gril.simulate(made, agents, steps=steps, runs=runs, checkpoints=[])
    means, run = rng.normal(-40, 2, (runs, 3)), np.arange(runs)
    for label in agents:
        pulls, sums = np.zeros((2, runs, 3))
        for t in range(steps):
            precision = 1 / 9 + pulls / 2.25
            arm = rng.normal((-38 / 9 + sums / 2.25) / precision, precision**-0.5).argmax(axis=1)
            if label == "ucb":
                arm = t if t < 3 else np.argmax(sums / pulls + np.sqrt(2 * np.log(t) / pulls), 1)
            pulls[run, arm] += 1
            sums[run, arm] += rng.normal(means[run, arm], 0.5)
        regret = np.sum(pulls * (means.max(axis=1, keepdims=True) - means), axis=1)
        assert_agree(result["regret"].sel(agent=label), regret)


@pytest.mark.parametrize("fresh", [False, True])
def test_linear_agents_against_direct_solves(fresh):
    rng, runs, steps = np.random.default_rng(0), 20_000, 12
    shape = {"arms": 4, "dimension": 2} if fresh else {"features": FEATURES}
    agents = {"ts": LinearThompson(scale=3, noise=0.7), "ucb": LinUcb(scale=3, noise=0.7, width=2)}
    made = linear_bandits(**shape, scale=2, noise=0.4)
    result = gril.simulate(made, agents, steps=steps, runs=runs, checkpoints=[])
    theta, run = rng.normal(0, 2, (runs, 2, 1)), np.arange(runs)
    for label in agents:
        precision, sums, regret = np.tile(np.eye(2) / 9, (runs, 1, 1)), np.zeros((runs, 2, 1)), 0
        for _ in range(steps):
            x = rng.normal(0, 0.5**0.5, (runs, 4, 2)) if fresh else np.tile(FEATURES, (runs, 1, 1))
            root, means = np.linalg.cholesky(np.linalg.inv(precision)), (x @ theta)[..., 0]
            more = (x @ root @ rng.normal(size=theta.shape))[..., 0]
            more = more if label == "ts" else 2 * np.linalg.norm(x @ root, axis=-1)
            arm = np.argmax((x @ np.linalg.solve(precision, sums))[..., 0] + more, axis=1)
            precision += x[run, arm, :, None] * x[run, arm, None] / 0.49
            sums += (x[run, arm] * rng.normal(means[run, arm], 0.4)[:, None] / 0.49)[..., None]
            regret += means.max(axis=1) - means[run, arm]
        assert_agree(result["regret"].sel(agent=label), regret)
    assert result["regret"].min() >= 0


@pytest.mark.usefixtures("x64", "optimised")
def test_a_million_updates_agree_with_a_direct_solve():
    """The features are nearly collinear, and of sizes 10⁴ apart."""
    rng, noise, scale = np.random.default_rng(0), 0.01, 100.0
    x = (rng.normal(size=(10**6, 1)) + 0.01 * rng.normal(size=(10**6, 5))) * np.logspace(-2, 2, 5)
    rewards = x @ rng.normal(size=5) + noise * rng.normal(size=len(x))
    start = np.zeros(5), scale * np.eye(5)
    (mean, root), _ = jax.lax.scan(
        lambda s, y: (regressed(*s, *y, noise), None), start, (x, rewards)
    )
    q, r = np.linalg.qr(np.vstack([x / noise, np.eye(5) / scale]))
    whitened = r @ root  # so errors are in posterior standard deviations
    np.testing.assert_allclose(whitened @ whitened.T, np.eye(5), atol=1e-7)
    np.testing.assert_allclose(r @ mean, q[:-5].T @ rewards / noise, rtol=0, atol=1e-4)


def test_informed_takes_each_steps_best_arm():
    """The mean of the larger of two standard normal draws is 1/√π, and E|θ| is √(π/2) here."""
    assert expected_maximum(2) == pytest.approx(np.pi**-0.5, abs=1e-14)
    seen = Last("seen", lambda step: step.state[step.action, 0])
    made, agent = linear_bandits(arms=2, dimension=2), gril.agents.Informed()
    result = gril.simulate(made, agent, discount=USUAL, steps=8, runs=2**14, metrics=[seen])
    assert (result["regret"] == 0).all()
    assert_mean(result["total_reward"].sel(t=8), 8 / 2)
    assert_mean(result["seen"].sel(t=8) ** 2, 1 / 2)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: gaussian_bandits([0, 1], noise=0), "noise is 0"),
        (lambda: linear_bandits([[1, np.nan]]), r"features\[0, 1\] is nan"),
        (lambda: linear_bandits(FEATURES, arms=3), "either features, or arms and dimension"),
        (lambda: linear_bandits(arms=3), "either features, or arms and dimension"),
        (lambda: LinUcb(width=-1), "width is -1"),
        (lambda: LinUcb(scale=0), "scale is 0"),
        (lambda: run(gril.agents.Bayes()), "lists outcomes, and gaussian_bandits does not"),
        (
            lambda: run(gril.agents.BetaThompson()),
            "are Gaussian. These agents .* gaussian_thompson",
        ),
        (lambda: run(LinearThompson()), "arms with features"),
        (lambda: run(gril.agents.Mdl(), random_gaussian_bandits(2)), "needs a finite class"),
        (lambda: run(GaussianThompson(), gril.envs.river_swim(members=1)), "it needs a bandit"),
        (lambda: run(LinUcb(), linear_bandits(arms=2, dimension=3), truths=FIXED), "must agree"),
    ],
)
def test_bad_settings(job, words):
    with pytest.raises(gril.InputError, match=words):
        job()


def run(agent, made=None, **more):
    gril.simulate(made or gaussian_bandits([0, 1]), agent, discount=USUAL, steps=1, **more)
