"""With no keys given, an agent is the published one, has the class's prior, and favours no arm."""

import json

import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax import envs
from gril_jax.discounts import ExpSqrt, Geometric
from tests.support import assert_mean, random_mdps

USUAL = Geometric(0.9)


def last(made, agents, metric="regret", **options):
    return gril.simulate(made, agents, checkpoints=[], **options)[metric].isel(t=-1)


@pytest.mark.parametrize(
    ("made", "kind", "keys"),
    [
        (
            envs.random_gaussian_bandits(4, mean=100, scale=10, noise=5),
            ag.GaussianThompson,
            {"mean": 100, "scale": 10, "noise": 5},
        ),
        (envs.random_bandits(4, alpha=1, beta=40), ag.BetaThompson, {"alpha": 1, "beta": 40}),
        (
            envs.linear_bandits(arms=3, dimension=2, scale=4, noise=0.1),
            ag.LinUcb,
            {"scale": 4, "noise": 0.1, "width": 2.358101515740619},
        ),
        (envs.random_mdps(3, 2, concentration=5, episode_length=4), ag.Psrl, {"concentration": 5}),
        (envs.random_bandits(3, alpha=9, beta=2), ag.Psrl, {"reward_parameters": [9, 2]}),
    ],
)
def test_an_agent_takes_what_its_class_states_unless_it_is_told_otherwise(made, kind, keys):
    other = {key: np.multiply(value, 0.2).tolist() for key, value in keys.items()}
    agents = {"default": kind(), "told": kind(**keys), "wrong": kind(**other)}
    default, told, wrong = last(made, agents, discount=Geometric(0.5), steps=60, runs=32)
    np.testing.assert_array_equal(default, told)
    assert (default != wrong).any()


def test_a_prior_comes_from_the_agents_class_and_not_from_the_truths():
    made, truths = envs.random_gaussian_bandits(2, mean=5), envs.gaussian_bandits([9, 8], noise=3)
    result = gril.simulate(made, ag.GaussianThompson(), truths=truths, steps=1, runs=2)
    notes = json.loads(result.attrs["details"])["agents"]["gaussian_thompson"]
    assert notes == {"mean": 5, "scale": 1, "noise": 1}


def test_on_a_finite_class_a_gaussian_prior_is_flat():
    """An arm that was not pulled draws ±∞, so step 2 takes it half of the time."""
    made, wrong = envs.gaussian_bandits([1e6, -1e6]), gril.metrics.Last("wrong", lambda x: x.action)
    found = gril.simulate(made, ag.GaussianThompson(), steps=2, runs=4096, metrics=[wrong])
    assert_mean(found["wrong"], 0.5)


def test_the_units_of_rewards_change_no_decision():
    """Scaling by a power of 2 is exact, and the shift costs only a few digits."""
    transitions, rewards = random_mdps(1, members=1, zeros=0)
    planners = [ag.Ucbvi(), ag.Rlsvi(), ag.Ucrl2(), ag.Psrl(reward_prior="normal_gamma")]
    cases = {
        lambda shift, k: envs.gaussian_bandits(shift + k * np.array([0.3, 0, 0.5]), noise=k): [
            ag.GaussianThompson(),
            ag.Ucb1(),
            ag.KlUcb(),
        ],
        lambda shift, k: envs.mdps(transitions, shift + k * rewards, episode_length=3): planners,
    }
    for make, agents in cases.items():
        run = {"steps": 60, "runs": 16, "metric": "pulls", "metrics": ["pulls"]}
        agents = {agent.kind: agent for agent in agents}
        plain, *moved = (last(make(*x), agents, **run) for x in [(0, 1), (512, 32), (0, 2**-30)])
        for found in moved:
            np.testing.assert_array_equal(found, plain)


def test_ucbvi_has_the_bonus_of_tabula_rl():
    """With episodes of one step, Q is min(1, mean + √(2 ln(2 + episode) / n))."""
    made = envs.mdps([[[[1.0], [1.0], [1.0]]]], [[0, 0.6, 1]], episode_length=1)
    actions = gril.trace(made, ag.Ucbvi(ties="first"), steps=300)["action"].values[0]
    pulls = np.zeros(3)
    for episode, action in enumerate(actions, 1):
        q = np.array([0, 0.6, 1]) + np.sqrt(2 * np.log(2 + episode) / np.maximum(pulls, 1e-9))
        assert action == np.minimum(q, 1).argmax()
        pulls[action] += 1
    assert pulls.min() > 10


def test_rlsvi_has_the_deviation_of_rlberry():
    """It is 1/√n + h/n, where n counts the prior's visit too, and h is 1."""
    made = envs.mdps([[[[1.0], [1.0]]]], [[0, 1]], episode_length=1)
    best = gril.metrics.Last("best", lambda step: step.action)
    found = gril.simulate(made, ag.Rlsvi(), steps=2, runs=2**15, metrics=[best])["best"]
    spread = np.hypot(1 / np.sqrt(2) + 1 / 2, 1 + 1)  # of a pulled arm, and of the other
    assert_mean(found, [0.5, (0.5 + stats.norm.cdf(0.5 / spread)) / 2])


@pytest.mark.usefixtures("optimised")
def test_no_agent_sticks_to_the_worse_of_two_arms():
    agents = {x.kind: x for x in (ag.Ucbvi(), ag.Rlsvi(), ag.BayesianQ())}
    run = {"discount": USUAL, "steps": 8000, "runs": 128, "checkpoints": [4000]}
    late = gril.simulate(envs.bandits([0.4, 0.6]), agents, **run)["regret"].diff("t")
    assert late.max() < 0.9 * 0.2 * 4000


@pytest.mark.usefixtures("optimised")
def test_bayesian_q_learns_deardens_chain():
    """In 1,000 steps a random agent earns about 1,310, and always returning about 1,600."""
    slips, onward = np.array([[0.8, 0.2], [0.2, 0.8]]), np.minimum(np.arange(5) + 1, 4)
    rewards = np.tile([0.0, 2.0], (5, 2, 1))
    rewards[4, :, 0] = 10
    chain = envs.mdps(
        probs=np.tile(slips, (5, 1, 1)), next_state=onward[:, None, None] * [1, 0], rewards=rewards
    )
    run = {"discount": Geometric(0.99), "steps": 1000, "runs": 128}
    assert last(chain, ag.BayesianQ(), "total_reward", **run).mean() > 2000


def test_no_agent_favours_the_first_of_equal_looking_arms():
    kinds = ag.Greedy, ag.Optimistic, ag.Mdl, ag.Ucb1, ag.KlUcb, ag.Ucbvi, ag.Ucrl2, ag.Boss
    agents = {x.kind: x() for x in kinds} | {"gittins": ag.Gittins(depth=4)}
    run = {"discount": Geometric(0.3), "steps": 2, "runs": 2048, "truth": "each"}
    regret = last(envs.bandits(0.3 + 0.4 * np.eye(3)), agents, **run)
    assert_mean(regret.sel(truth="2") - regret.sel(truth="0"), 0)


MEANS = np.array([[0.5, 0.5], [0.5, 0.9]])  # member 0 cannot choose, and only arm 1 tells it apart


@pytest.mark.parametrize(
    ("made", "discount"),
    [
        (envs.bandits(MEANS), USUAL),
        (envs.bandits(MEANS), ExpSqrt()),
        (envs.machines(np.stack([1 - MEANS, MEANS], -1)[:, None], [[[[0]]]], [0, 1]), USUAL),
        (envs.pomdps(np.ones((1, 1, 2, 1)), np.ones((1, 2, 1, 1)), MEANS[:, None]), USUAL),
    ],
)
def test_a_member_takes_its_tied_actions_equally_often(made, discount):
    """In the first two steps of the first epoch, member 0 loses 0.4 with chance ½ at each."""
    run = {"discount": discount, "steps": 2, "runs": 4096, "truth": 1}
    assert_mean(last(made, ag.Thompson(), **run), 0.5 * 2 * 0.5 * 0.4)


def test_expected_regret_averages_over_ties():
    agents = {"thompson": ag.Thompson(), "informed": ag.Informed()}
    run = {"discount": USUAL, "steps": 40, "runs": 8192, "metrics": ["expected_regret"]}
    result = gril.simulate(envs.bandits(MEANS), agents, **run)
    assert_mean(result["expected_regret"] - result["regret"], 0)
    # Before its second draw, at step 8, the mean is exact: member 0 is drawn in member 1 at ¼.
    np.testing.assert_allclose(result["expected_regret"].sel(agent="thompson", t=7), 7 * 0.2 / 4)


def test_a_feature_that_all_arms_share_changes_no_gap():
    made = [envs.linear_bandits([[x, 1, 0], [x, 0, 1], [x, 0, 0]]) for x in (1e6, 1.7e12)]
    agents = {"ucb": ag.LinUcb(), "thompson": ag.LinearThompson()}
    small, large = (last(x, agents, steps=200, runs=512) for x in made)
    assert_mean(large - small, 0)


def test_very_wide_priors_are_right_or_refused():
    made, run = envs.linear_bandits(np.sin(np.arange(15) ** 2).reshape(5, 3)), {"steps": 100}
    agents = {str(x): ag.LinearThompson(scale=x) for x in (1e4, 1e12)}
    wide, widest = last(made, agents, runs=512, **run)
    assert_mean(widest - wide, 0)
    with pytest.raises(gril.InputError, match="float64 keeps the posterior right only up to"):
        last(made, ag.LinearThompson(scale=1e20), **run)
    agents = {"flat": ag.GaussianThompson(), "far": ag.GaussianThompson(mean=1e20, scale=1e30)}
    flat, far = last(envs.gaussian_bandits([0, 0.5]), agents, runs=512, **run)
    assert_mean(far - flat, 0)
