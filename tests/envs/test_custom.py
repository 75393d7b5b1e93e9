"""A class that lists no outcomes: Gaussian arms, written as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._results._report import write_report
from gril_jax.agents import Greedy, Informed, Random, Thompson
from gril_jax.discounts import Geometric
from gril_jax.envs import Model, Percept, custom
from gril_jax.planning import Optimum, Plan, Solver
from tests.support import assert_mean

MEANS, USUAL = np.array([[1.0, 0.0], [0.0, 1.0]]), Geometric(0.9)


class Blind(Model):
    means: jax.Array
    members = actions = 2

    def reset(self, member, key):
        return jnp.zeros(3), Percept()

    def step(self, member, world, t, action, key):
        reward = self.means[member, action] + jax.random.normal(key)
        return world, Percept(observation=reward / 2, reward=reward)


class Arms(Blind):
    def update(self, filter, t, action, percept):
        return filter, -((percept.reward - self.means[:, action]) ** 2) / 2

    def expected_reward(self, member, world, t, action):
        return self.means[member, action]


class ByMean(Plan):
    means: jax.Array

    def q(self, filter, t):
        return self.means


class Best(Solver):
    def plan(self, discount, steps):
        return ByMean(MEANS)

    def optimum(self, truths, checkpoints):
        return Optimum(np.outer(checkpoints, MEANS[truths].max(axis=1)))


def test_thompson_sampling_has_its_closed_form():
    """After one pull the log-odds of the truth are N(1/2, 1), whichever arm it was."""
    agents = {"thompson": Thompson(epoch_length=1), "informed": Informed()}
    run = {"discount": USUAL, "steps": 2, "runs": 20_000, "metrics": ["optimal_actions"]}
    result = gril.simulate(custom(Arms(MEANS), Best()), agents, **run)
    wrong = stats.norm(0.5).expect(lambda odds: 1 / (1 + np.exp(odds)), lb=-20, ub=20)
    for metric in ("regret", "realised_regret"):
        assert_mean(result[metric].sel(agent="thompson"), [0.5, 0.5 + wrong])
    np.testing.assert_allclose(
        result["regret"], (1 - result["optimal_actions"]) * result["t"], atol=1e-12
    )
    assert (result["regret"].sel(agent="informed") == 0).all()


def test_without_a_solver_there_are_rewards_and_a_reason(tmp_path):
    agents = {"random": Random(), "twin": Random()}
    with pytest.warns(UserWarning, match="no regret, since the class has no solver"):
        result = gril.simulate(custom(Blind(MEANS)), agents, steps=8, truth="each", out=tmp_path)
    with result:
        assert "regret" not in result
        assert_mean(result["total_reward"].sel(t=8), 4)
    assert "no solver" in write_report(tmp_path).read_text()
    assert (tmp_path / "total_reward.png").exists()
    run = gril.trace(custom(Blind(MEANS)), Random(), steps=5)
    np.testing.assert_array_equal(run["observation"], run["reward"] / 2)
    gril.save(run, tmp_path / "trace")


class Growing(Blind):
    def step(self, member, world, t, action, key):
        return jnp.zeros(4), Percept()


class Short(Best):
    def optimum(self, truths, checkpoints):
        return Optimum(np.zeros((3, 5)))


@pytest.mark.parametrize(
    ("make", "agent", "words"),
    [
        (lambda: custom(Arms(MEANS)), Thompson(), "agents.thompson: .* has no solver"),
        (lambda: custom(Blind(MEANS), Best()), Thompson(), "Blind has no method update"),
        (lambda: custom(Arms(MEANS), Best()), Greedy(), "needs a model that lists outcomes"),
        (lambda: custom(Arms(MEANS), Best), Random(), "an object of a subclass of Solver"),
        (lambda: custom(Arms(MEANS), Short()), Random(), r"total has shape \[3, 5\]"),
        (lambda: custom(Growing(MEANS)), Random(), r"\[3\] after reset, and \[4\] after step"),
    ],
)
def test_what_is_lacking_is_named(make, agent, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(make(), agent, discount=USUAL, steps=2, runs=64)


def test_other_arrays_are_another_experiment():
    first, second, again = (
        gril.simulate(custom(Arms(x), Best()), Random(), steps=1, runs=1).attrs["digest"]
        for x in (MEANS, MEANS / 2, MEANS.copy())
    )
    assert first == again != second
