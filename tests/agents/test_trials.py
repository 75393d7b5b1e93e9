"""Priors for each arm, drift, forgetting, top-two sampling and their metrics, against NumPy."""

import numpy as np
import pytest

import gril_jax as gril
from gril_jax.agents import BetaThompson, GaussianThompson, Gittins, Greedy, Random, Thompson, Ucb1
from gril_jax.discounts import Geometric
from gril_jax.envs import bandits, random_bandits, random_gaussian_bandits
from gril_jax.metrics import Last, Sum
from tests import plain_trials as plain
from tests.support import assert_mean

ALPHA, BETA = [1, 2, 0.5], [4, 2, 1]
MEAN, SCALE, NOISE = [0, 1, -1], [1, 0.5, 2], [0.3, 1, 3]
STEPS, RUNS = 40, 6000


def coins(rng, runs):
    return rng.beta(ALPHA, BETA, (runs, 3))


def gaussians(rng, runs):
    return rng.normal(MEAN, SCALE, (runs, 3))


def assert_like(result, label, agent, draw, **settings):
    """Each metric's mean is within 4 standard errors of the plain runs'."""
    expected = plain.bandit_runs(agent, draw, steps=STEPS, runs=RUNS, seed=1, **settings)
    for metric, runs in expected.items():
        theirs = runs[:, result["t"] - 1]
        assert_mean((result[metric].sel(agent=label) - theirs[None]).rename(metric), 0)


def simulate(made, agents, **settings):
    run = {"steps": STEPS, "runs": RUNS, "checkpoints": [2, 6, 15], "metrics": ["wrong_arm"]}
    return gril.simulate(made, agents, **run, **settings)


def test_beta_arms_with_their_own_priors_late(optimised):
    late = {"delay": 4, "batch": 3}
    agents = {"two": BetaThompson(top_two=0.3), "greedy": Greedy(), "ucb": Ucb1(constant=0.5)}
    result = simulate(random_bandits(3, alpha=ALPHA, beta=BETA), agents, feedback=late)
    assert_like(result, "two", plain.beta_thompson(ALPHA, BETA, top_two=0.3), coins, **late)
    assert_like(result, "greedy", plain.beta_greedy(ALPHA, BETA), coins, **late)
    assert_like(result, "ucb", plain.ucb1(0.5), coins, **late)


def test_coins_that_change(optimised):
    made = random_bandits(3, alpha=ALPHA, beta=BETA, hazard=0.05)
    result = simulate(made, {"ts": BetaThompson(forgetting=0.2)})
    assert_like(result, "ts", plain.beta_thompson(ALPHA, BETA, 0.2), coins, hazard=0.05)


def test_gaussian_arms_that_change_each_with_its_own_noise(optimised):
    made = random_gaussian_bandits(3, mean=MEAN, scale=SCALE, noise=NOISE, hazard=0.05)
    agents = {"ts": GaussianThompson(forgetting=0.1, top_two=0.6), "ucb": Ucb1(forgetting=0.1)}
    result = simulate(made, agents)
    given = {"noise": NOISE, "hazard": 0.05}
    sampler = plain.gaussian_thompson(MEAN, SCALE, NOISE, 0.1, 0.6)
    assert_like(result, "ts", sampler, gaussians, **given)
    assert_like(result, "ucb", plain.ucb1(2, 2 * np.array(NOISE), 0.1), gaussians, **given)


def test_a_finite_class_weighs_each_arm_by_its_own_noise():
    means, noise = np.array([[0, 1], [1, 0]]), np.array([0.5, 4])
    made = gril.envs.gaussian_bandits(means, noise=noise)
    run = gril.trace(made, Thompson(epoch_length=1), discount=Geometric(0.5), steps=12, seed=3)
    arms, rewards = run["action"].values[0], run["reward"].values[0]
    weights = np.exp(np.cumsum(-(((rewards - means[:, arms]) / noise[arms]) ** 2) / 2, axis=1))
    posterior = (weights / weights.sum(axis=0)).T
    assert set(arms) == {0, 1}
    np.testing.assert_allclose(run["posterior"][0], posterior)
    # Member 0 pulls arm 1, and member 1 arm 0.
    np.testing.assert_allclose(run["probability"][0], np.vstack([[0.5, 0.5], posterior[:-1, ::-1]]))


def test_gittins_has_a_table_for_each_prior():
    """Of two arms of mean ½, the less certain has the larger index."""
    agent = Gittins(alpha=[20, 1, 20], beta=[20, 1, 20], depth=2)
    run = gril.trace(bandits([0.5] * 3), agent, discount=Geometric(0.5), steps=1)
    np.testing.assert_array_equal(run["probability"].squeeze(), [0, 1, 0])


def test_a_step_has_its_gap_and_means_and_a_result_its_truths():
    metrics = [Sum("gaps", lambda step: step.gap), Last("second", lambda step: step.means[1])]
    for made in random_bandits(3, alpha=ALPHA), gril.envs.linear_bandits([[1, 0], [1, 1], [0, 2]]):
        result = gril.simulate(made, Random(), steps=9, runs=6, seed=4, metrics=metrics)
        np.testing.assert_allclose(result["gaps"], result["regret"], atol=1e-12)
        truths = gril.drawn_truths(result.isel(run=[5, 2]))
        np.testing.assert_allclose(truths["means"][:, 1], result["second"][0, 0, [5, 2], -1])
    np.testing.assert_allclose(truths["theta"].sum("feature"), truths["means"][:, 1])


def test_drawn_mdps_are_those_that_the_runs_met():
    result = gril.simulate(gril.envs.random_mdps(2, 3), Random(), steps=2, runs=4)
    truths = gril.drawn_truths(result)
    rewards, moves = truths["rewards"].values, truths["transitions"].values
    best = np.max(rewards[:, 0] + np.einsum("nas,ns->na", moves[:, 0], rewards.max(axis=2)), axis=1)
    optimum = (result["realised_regret"] + result["total_reward"]).sel(t=2)
    np.testing.assert_allclose(optimum.squeeze(), best)


def test_the_recommendation_and_recent_regret_on_the_fast_walk():
    made, agent = bandits([[0.5, 0.4, 0.3], [0.3, 0.4, 0.5]]), Thompson(epoch_length=5)
    run = {"discount": Geometric(0.5), "steps": 30, "runs": 64, "checkpoints": [4, 10]}
    metrics = ["simple_regret", "recent_regret"]
    fast, slow = (
        gril.simulate(made, agent, **run, metrics=metrics, kernel=x) for x in ("auto", "reference")
    )
    assert "packed" in fast.attrs["details"]
    np.testing.assert_allclose(fast["simple_regret"], slow["simple_regret"])
    assert set(np.unique(fast["wrong_arm"])) == {0, 1}
    totals = (fast["recent_regret"] * [4, 6, 20]).cumsum("t")
    np.testing.assert_allclose(totals, fast["regret"], atol=1e-12)


def test_the_recommendation_draws_among_ties():
    """After one pull of each: 0.1² of the runs have the wrong arm ahead, and 0.18 a tie."""
    made, agent = bandits([0.9, 0.1]), gril.agents.EpsilonGreedy()
    result = gril.simulate(made, agent, steps=2, runs=2000, metrics=["wrong_arm"])
    assert_mean(result["wrong_arm"], [0, 0.01 + 0.18 / 2])


def run(made, agent=None, **settings):
    return gril.simulate(made, agent or Random(), steps=2, runs=2, **settings)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: random_bandits(3, alpha=[1, 2]), "alpha lists 2, and there are 3 arms"),
        (lambda: random_bandits(2, beta=[1, -2]), r"beta\[1\] is -2"),
        (lambda: random_bandits(2, hazard=1.5), r"hazard is 1.5; .* \[0, 1\]"),
        (lambda: random_gaussian_bandits(2, noise=[1]), "noise lists 1, and there are 2 arms"),
        (lambda: random_gaussian_bandits(2, mean=[[1], [2]]), r"mean\[0\] is \[1\]"),
        (
            lambda: run(bandits([0.1, 0.2]), BetaThompson(beta=[1] * 3)),
            "beta_thompson: beta lists 3",
        ),
        (lambda: BetaThompson(top_two=2), "top_two is 2"),
        (lambda: Ucb1(forgetting=-0.1), "forgetting is -0.1"),
        (lambda: run(gril.envs.chain(), metrics=["wrong_arm"]), "only a metric on a bandit"),
        (lambda: run(gril.envs.chain(), metrics=[Sum("x", lambda s: s.gap)]), "on a bandit"),
        (lambda: run(random_bandits(2, hazard=0.1), truths=bandits([0, 1])), "would do nothing"),
        (lambda: gril.drawn_truths(run(bandits([0.1, 0.2]))), "see its variable member"),
        (
            lambda: gril.drawn_truths(run(random_bandits(2, alpha=[1, 2]))[["regret"]]),
            "has lost the family's alpha",
        ),
    ],
)
def test_bad_settings_are_refused(attempt, message):
    with pytest.raises(gril.InputError, match=message):
        attempt()
