"""Monte Carlo means of every metric, against the oracle's enumeration of all histories."""

import math

import numpy as np
import pytest

import gril_jax as gril
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Finite, Geometric, Power, Table
from tests import oracle
from tests.discounts.test_discounts import exp_sqrt
from tests.support import METRICS, assert_mean, random_machines, random_mdps, random_pomdps

PRIOR, START, STEPS = [5, 2, 3], [0.25, 0, 0.75], 5
AGENTS = {
    "thompson": Thompson(),
    "pairs": Thompson(epoch_length=2),
    "informed": Informed(),
    "random": Random(),
}


ENDING = [1, 0.9, 0, 0.7, 0.2, 0.6]  # a discount that ends, so the value gap can be enumerated
DISCOUNTS = {
    "geometric": (Geometric(0.7), lambda t: 0.7**t),
    "exp_sqrt": (ExpSqrt(), exp_sqrt),
    "finite": (Finite(4), lambda t: t <= 4),
    "table": (Table(ENDING, 0), lambda t: ENDING[t - 1] if t <= 6 else 0),
}


def compare(environments, members, name, runs=12_000, labels=tuple(AGENTS)):
    discount, gamma = DISCOUNTS[name]
    weights, ends = oracle.Weights(gamma), name in ("finite", "table")
    run = {"steps": STEPS, "runs": runs, "truth": "each", "metrics": ["value_gap"] * ends}
    result = gril.simulate(environments, {x: AGENTS[x] for x in labels}, discount=discount, **run)
    qs = [oracle.optimal_q(member, weights, 7 if ends else 700) for member in members]
    for truth in range(3):
        policies = {
            "thompson": oracle.thompson(qs, weights.resampling_steps(7)),
            "pairs": oracle.thompson(qs, [1, 3, 5, 7]),
            "informed": oracle.following(qs[truth], truth),
            "random": oracle.uniform(2),
        }
        for label in labels:
            found, policy = result.sel(agent=label, truth=str(truth)), policies[label]
            exact = oracle.enumerate_runs(members, PRIOR, truth, policy, STEPS + ends, qs[truth])
            for metric in METRICS[: 5 if label in ("thompson", "pairs") else 3]:
                assert_mean(found[metric], exact[metric][:STEPS])
            if ends:
                assert_mean(
                    found["value_gap"],
                    oracle.value_gaps(exact["gap"], weights, STEPS),
                    slack=1e-9 + found["value_gap_bound"].max().item(),
                )


@pytest.mark.parametrize(
    ("discount", "length"),
    [("geometric", None), ("exp_sqrt", None), ("finite", None), ("geometric", 4), ("table", 3)],
)
def test_mdps(discount, length):
    transitions, rewards = random_mdps(5)
    made = gril.envs.mdps(transitions, rewards, start=START, prior=PRIOR, episode_length=length)
    compare(made, oracle.mdps(transitions, rewards, START, length), discount)


@pytest.mark.parametrize("discount", ["geometric", "table"])
def test_machines_with_phases(discount):
    arrays, members = random_machines(0)
    compare(gril.envs.machines(**arrays, prior=PRIOR), members, discount)


@pytest.mark.parametrize(
    ("seen", "labels"), [(True, ["thompson", "random"]), (False, ["pairs", "informed"])]
)
def test_pomdps(seen, labels, optimised):
    arrays, members = random_pomdps(4, members=3, states=2, seen=seen)
    compare(gril.envs.pomdps(**arrays, prior=PRIOR), members, "table", runs=2000, labels=labels)


def test_the_value_gap_of_a_random_agent_and_its_bound():
    # Half of its pulls lose 0.4, at every step and under every discount.
    bandit, run = gril.envs.bandits([[0.3, 0.7]]), {"steps": 50, "metrics": ["value_gap"]}
    result = gril.simulate(bandit, Random(), discount=Geometric(0.9), runs=4000, **run)
    assert 0 < result["value_gap_bound"].max() < 1e-5
    assert_mean(result["value_gap"], 0.2, slack=1e-5)
    with pytest.warns(UserWarning, match="the value gap stops at step"):
        result = gril.simulate(bandit, Random(), discount=Power(1.2), runs=64, **run)
    last = gril.summarise(result).query("metric == 'value_gap' and t == 50").iloc[0]
    assert last["mean"] < 0.15 < 0.2 < last["high"]


def test_bayesian_regret_on_bandits_with_any_tolerance_function():
    means, steps = [[0.8, 0.3], [0.1, 0.6], [0.5, 0.4]], 14

    def epsilon(t):
        return 1 / math.log(t + 2) ** 2

    result = gril.simulate(
        gril.envs.bandits(means, prior=PRIOR),
        Thompson(epsilon=epsilon),
        discount=Geometric(0.7),
        steps=steps,
        runs=60_000,
    )
    members, weights = list(map(oracle.Bandit, means)), oracle.Weights(lambda t: 0.7**t)
    qs = [oracle.optimal_q(member, weights, 120) for member in members]
    policy = oracle.thompson(qs, weights.resampling_steps(steps, epsilon))
    each = [oracle.enumerate_runs(members, PRIOR, truth, policy, steps) for truth in range(3)]
    for metric in METRICS:
        assert_mean(result[metric], np.average([x[metric] for x in each], axis=0, weights=PRIOR))


def test_needle_regret_has_its_closed_form(optimised):
    # The needle is the i-th member drawn with probability 1/n, and is found at resampling step t_i.
    agents = {"thompson": Thompson(), "every_step": Thompson(epoch_length=1)}
    result = gril.simulate(
        gril.envs.needle(), agents, discount=Geometric(0.9), steps=300, runs=40_000
    ).sel(t=300)
    assert_mean(result["regret"].sel(agent="thompson"), 93.8)
    assert_mean(result["regret"].sel(agent="every_step"), 4.5)
