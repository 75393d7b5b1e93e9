"""The recommended arm, where the rule gives it in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax._experiments._build import AGENTS
from tests.agents.test_parts import Given
from tests.support import assert_mean, assert_same_runs

USUAL = gril.discounts.Geometric(0.7)
WEIGHING = "thompson boss greedy optimistic mdl bayes knowledge_seeking bayes_exp inq"


def wrong(made, agents, **changes):
    run = {"discount": USUAL, "steps": 6, "runs": 512, "checkpoints": [], "metrics": ["wrong_arm"]}
    return gril.simulate(made, agents, **run | changes)["wrong_arm"]


@pytest.mark.parametrize("kind", [x for x in AGENTS if "lin" not in x])
def test_before_it_hears_anything_an_agent_has_only_its_prior(kind):
    """The class's prior favours arm 0, which is wrong. Agents that have no such prior guess."""
    made = gril.envs.bandits([[0.9, 0.1], [0.0, 1.0]], prior=[0.8, 0.2])
    agent = AGENTS[kind](**{"depth": 1} if kind == "gittins" else {})
    found = wrong(made, agent, truth=1, feedback={"delay": 6})
    assert_mean(found, 0 if kind == "informed" else 1 if kind in WEIGHING.split() else 0.5)


@pytest.mark.parametrize(("steps", "expected"), [(3, 1), (4, 0)])
def test_a_prior_for_each_arm_counts_until_it_is_outweighed(steps, expected):
    """Arm 0 never pays, and its mean of 4 / (4 + pulls) falls below arm 1's 0.55 at four pulls."""
    agent = Given(
        lambda x: ag.Sampler(ag.BetaArms.of(x, [4, 55], [1e-9, 45]), ag.EveryStep(), First())
    )
    assert (wrong(gril.envs.bandits([0.0, 1.0]), agent, steps=steps, runs=2) == expected).all()


class First(ag.Use):
    def adopt(self, memory, rho, t, key):
        return memory.policy

    def action(self, memory, t, key):
        return 0


def test_an_unheard_arm_under_a_flat_prior_ranks_last():
    """Only arm 0 is pulled. It pays about −5, which is below a proper prior's mean."""
    made = gril.envs.gaussian_bandits([-5.0, 0.0], noise=0.1)
    agents = {
        name: Given(
            lambda x, s=scale: ag.Sampler(ag.GaussianArms.of(x, scale=s), ag.EveryStep(), First())
        )
        for name, scale in {"flat": None, "proper": 1.0}.items()
    }
    assert wrong(made, agents, runs=4).mean(["truth", "run", "t"]).values.tolist() == [1, 0]


def test_psrl_with_a_normal_gamma_prior_learns_the_best_arm():
    found = wrong(gril.envs.bandits([0.0, 1.0]), ag.Psrl(reward_prior="normal_gamma"), steps=60)
    assert found.mean() < 0.05


def test_new_features_are_judged_with_the_arms_that_they_describe():
    made = gril.envs.linear_bandits(arms=4, dimension=2, noise=0.001)
    assert (
        wrong(made, {"t": ag.LinearThompson(), "u": ag.LinUcb()}, steps=20, runs=64).mean() < 0.05
    )


class Stubborn(ag.Actor):
    values: np.ndarray

    def start(self, percept, key):
        return None

    def act(self, memory, t, key):
        return memory, 1

    def arm_estimates(self, memory, t, key):
        return jnp.asarray(self.values)


def test_a_users_agent_may_recommend_for_itself():
    made = gril.envs.bandits([0.2, 1.0, 0.5])
    agent = Given(lambda _: Stubborn(np.array([-3, np.nan, -7])))
    result = gril.simulate(made, agent, steps=3, runs=2, metrics=["simple_regret"])
    np.testing.assert_allclose(result["simple_regret"], 0.8)
    with pytest.raises(gril.InputError, match="a number for each of the 3 arms"):
        wrong(made, Given(lambda _: Stubborn(np.zeros(2))))


@pytest.mark.parametrize("feedback", [None, {"delay": 7, "batch": 3}])
def test_every_kernel_recommends_the_same(feedback):
    made = gril.envs.bandits(np.random.default_rng(0).choice([0.3, 0.5, 0.6], (20, 3)))
    agents = {"t": ag.Thompson(epoch_length=9), "r": ag.Random(), "u": ag.Ucbvi()}
    run = {"discount": USUAL, "steps": 80, "runs": 32, "metrics": ["wrong_arm"]}
    fast, plain = (
        gril.simulate(made, agents, kernel=x, feedback=feedback, **run)
        for x in ("auto", "reference")
    )
    assert_same_runs(fast, plain, ["simple_regret"])


def test_drawn_truths_refuses_another_family():
    result = gril.simulate(gril.envs.random_bandits(3, beta=2), ag.Random(), steps=1, runs=2)
    own = gril.drawn_truths(result, gril.envs.random_bandits(3, beta=2))
    np.testing.assert_array_equal(own["means"], gril.drawn_truths(result)["means"])
    with pytest.raises(gril.InputError, match="not the one that the result's truths"):
        gril.drawn_truths(result, gril.envs.random_bandits(3, beta=3))
