"""Truths from outside the class."""

import json

import numpy as np
import pytest
from scipy.stats import entropy

import gril_jax as gril
from gril_jax import envs
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import Geometric
from tests.support import assert_mean, assert_same_runs, random_pomdps

USUAL, SURE = Geometric(0.7), np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 0.6], [0.8, 0.3, 0.5]])
PRIOR = np.array([2, 1, 1, 0])


def test_the_posterior_is_the_limit_of_forgiving_each_impossible_percept():
    made, truths = envs.bandits(SURE, prior=PRIOR), envs.bandits([0.8, 0.3, 0.5])
    steps = gril.trace(made, Thompson(epoch_length=1), discount=USUAL, steps=60, truths=truths)
    means = SURE[:, steps["action"].values[0]]
    chances = np.where(steps["reward"].values[0] == 1, means, 1 - means)
    assert (chances[:3] == 0).any(axis=1).all()
    logs = np.cumsum(np.log(np.maximum(chances, 1e-200)), axis=1)[:3]
    weights = PRIOR[:3, None] * np.exp(logs - logs.max(axis=0))
    np.testing.assert_allclose(
        steps["posterior"][0, :, :3], (weights / weights.sum(0)).T, atol=1e-9
    )


def test_runs_go_on_and_say_so_under_each_kernel():
    made = envs.bandits(np.tile(SURE[:3], (6, 1)))
    agents = {"steps": Thompson(epoch_length=1), "epochs": Thompson(epoch_length=9), "r": Random()}
    run = {"discount": USUAL, "steps": 70, "runs": 64, "truths": envs.bandits(SURE[3])}
    with pytest.warns(UserWarning, match="% of its runs refuted every member"):
        fast, plain = (gril.simulate(made, agents, kernel=x, **run) for x in ("auto", "reference"))
    assert list(json.loads(fast.attrs["details"])["kernels"].values())[:2] == [
        "lockstep",
        "packed",
    ]
    assert_same_runs(fast, plain, ["regret", "refuted", "posterior_entropy"])
    assert "posterior_truth" not in fast
    assert fast["refuted"].sel(agent="r").isnull().all()
    assert (
        0
        == fast["refuted"].sel(agent="steps", t=1).max()
        < fast["refuted"].sel(agent="steps", t=70).mean()
    )


def lock(code, progress, press):
    if press != code[progress]:
        return [(1, "silence", 0, 0)]
    return [(1, "silence", 0, 1)] if progress == 0 else [(0.8, "click", 1, 0), (0.2, "hum", 0, 0)]


def tigers(rows, prior=None):
    arrays = random_pomdps(4, members=3, states=2)[0]
    return envs.pomdps(
        **{k: x if k == "rewards_seen" else x[rows] for k, x in arrays.items()},
        prior=prior,
        work=0.01,
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["machines", "pomdps"])
def test_truths_apart_are_members_of_prior_0(form):
    def locks(rows, prior=None):
        return envs.from_function(
            lock, [["ab", "ba", "bb"][i] for i in rows], start=0, actions="ab", prior=prior
        )

    make, run = (
        locks if form == "machines" else tigers,
        {"discount": Geometric(0.5), "steps": 25, "runs": 32},
    )
    apart = gril.simulate(make([0, 1]), Thompson(), truths=make([2]), truth=0, **run)
    agent = Thompson(prior=[1, 1, 0])
    within = gril.simulate(make([0, 1, 2]), agent, truths=make([2]), truth=0, **run)
    assert_same_runs(apart, within, ["refuted", "posterior_entropy"])
    assert apart["refuted"].max() == (form == "machines")


def test_a_random_family_as_truths():
    # In the first step Thompson sampling pulls a random arm; the best of two uniform means is 2/3.
    made, agents = envs.bandits([[0.7, 0.3], [0.3, 0.7]]), {"t": Thompson(), "informed": Informed()}
    run = {"discount": USUAL, "steps": 1, "runs": 4000, "truths": envs.random_bandits(2)}
    result = gril.simulate(made, agents, **run)
    assert_mean(result["regret"], [1 / 6, 0])
    np.testing.assert_allclose(result["posterior_entropy"].sel(agent="t"), entropy([0.7, 0.3]))


@pytest.mark.parametrize(
    ("truths", "message"),
    [
        (envs.bandits([0.5] * 3), "truths: they have 3 actions, and the class has 2"),
        (envs.river_swim(members=1), "the reward 0.05"),
        (envs.mdps([[[[1.0], [1.0]]]], [[0, 0.5]]), "the reward 0.5"),
        (envs.gaussian_bandits([0, 1]), "their rewards are Gaussian"),
        ([0.5, 0.5], "it must be an object"),
    ],
)
def test_truths_that_do_not_fit(truths, message):
    with pytest.raises(gril.InputError, match=message):
        gril.simulate(envs.bandits([0.5, 0.6]), Random(), steps=1, truths=truths)


def test_a_class_of_mdps_meets_a_machine_that_leaves_nothing_to_chance():
    """The machine pays 1 for action 0 and shows percept 0, as both members' state 0 allows."""
    moves = np.array([[[[p, 1 - p]] * 2] * 2 for p in (0.5, 0.9)])
    made = gril.envs.mdps(moves, [[1, 1], [1, 1]])
    truths = gril.envs.machines(np.ones((1, 1, 2, 1)), [[[[0]]]], [1])
    settings = {"discount": Geometric(0.5), "steps": 5, "runs": 2, "truths": truths}
    result = gril.simulate(made, gril.agents.Thompson(), **settings)
    assert (result["total_reward"] == result["t"]).all()


def test_machines_that_number_their_percepts_apart_are_paired_by_label():
    """The truth lists tails first and gives it always, so 6 steps make the odds 0.8⁶ to 0.2⁶."""

    def coin(heads, state, action):
        rows = [(heads, "heads", 0, 0), (1 - heads, "tails", 0, 0)]
        return rows if heads else rows[::-1]

    made, truths = (gril.envs.from_function(coin, x, start=0, actions=2) for x in ([0.2, 0.8], [0]))
    trace = gril.trace(made, gril.agents.Greedy(), steps=6, truths=truths)
    assert trace["posterior"][0, -1, 0] == pytest.approx(0.8**6 / (0.8**6 + 0.2**6))
