"""Notices of numbers that would mislead, and numbers that must not be printed as 0."""

import json
import warnings

import numpy as np
import pytest

import gril_jax as gril
from gril_jax._results._report import write_report
from gril_jax._results._tables import interval
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Finite, Geometric, Periodic
from gril_jax.planning._tabular import _comparator
from gril_jax.planning._tabular._planner import TablePlanner
from tests import oracle
from tests.support import as_pomdps, random_machines, random_mdps


def notices(*arguments, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = gril.simulate(*arguments, **settings)
    said = [str(warning.message) for warning in caught]
    assert json.loads(result.attrs["details"])["notices"] == said
    return " ".join(said)


def cliff(chance, cost):
    """Action 0 pays 1 and may fall for good. Action 1 is safe, and pays 0.5."""
    transitions = np.array([[[[1 - chance, chance], [1, 0]], [[0, 1], [0, 1]]]])
    return transitions, np.array([[[[1, -cost], [0.5, 0.5]], [[-cost] * 2] * 2]])


@pytest.mark.parametrize(
    ("make", "chance", "cost", "expected"),
    [
        (gril.envs.mdps, 1e-9, 1e6, True),
        (as_pomdps, 1e-9, 1e6, True),
        (gril.envs.mdps, 1e-9, 1e12, False),  # the agent keeps clear of it
        (gril.envs.mdps, 1e-30, 1, False),  # it moves nothing
        (gril.envs.mdps, 0.003, 1, False),  # the runs meet it
    ],
)
def test_an_outcome_that_is_too_rare_to_meet(make, chance, cost, expected):
    run = {"discount": Geometric(0.9), "steps": 500, "runs": 256, "checkpoints": []}
    assert ("too rare" in notices(make(*cliff(chance, cost)), Informed(), **run)) == expected


def test_a_lottery_that_each_run_plays_once():
    transitions = [[[[0, 1 - 1e-5, 1e-5]], [[0, 1, 0]], [[0, 0, 1]]]]
    made = gril.envs.mdps(transitions, [[0], [0], [1e4]])
    assert "by about 999" in notices(made, Random(), steps=10_000, runs=256, checkpoints=[])


@pytest.mark.parametrize(("gamma", "expected"), [(0.95, True), (0.999, False)])
def test_the_discounts_own_regret(gamma, expected):
    run = {"discount": Geometric(gamma), "steps": 20_000, "runs": 64, "checkpoints": []}
    said = notices(gril.envs.river_swim(members=32), {"t": Thompson(), "r": Random()}, **run)
    assert ("agents.t: much of its regret is the discount's own" in said) == expected
    assert "agents.r" not in said


@pytest.mark.parametrize("dense", [0, 2**24])
@pytest.mark.parametrize(
    ("discount", "gamma"),
    [
        (Geometric(0.6), lambda t: 0.6**t),
        (ExpSqrt(), lambda t: np.exp(-(t**0.5)) / t**0.5),
        (Finite(20), lambda t: t <= 20),
        (Periodic(Geometric(0.6), [1, 0.1, 3]), lambda t: 0.6**t * [3, 1, 0.1][t % 3]),
    ],
)
def test_what_informed_would_earn(discount, gamma, dense, monkeypatch, x64):
    monkeypatch.setattr(_comparator, "_MOST_DENSE", dense)
    (arrays, machines), tables = random_machines(2), random_mdps(2)
    for made, members in [
        (gril.envs.machines(**arrays), machines),
        (gril.envs.mdps(*tables), oracle.mdps(*tables)),
        (gril.envs.mdps(*tables, start=1, episode_length=4), oracle.mdps(*tables, 1, 4)),
    ]:
        planner = TablePlanner(made.form, discount, 130)
        t, totals = _comparator.planned_totals(
            planner, np.array([0, 2]), np.array([7, 130]), 1e9, True
        )
        for member, total in zip(members[::2], totals, strict=True):
            policy = oracle.following(oracle.optimal_q(member, oracle.Weights(gamma), 900), 0)
            exact = oracle.enumerate_runs([member], [1], 0, policy, 130)["total_reward"][-1]
            assert (t, total) == (130, pytest.approx(exact, rel=1e-9))


def test_members_of_one_arm():
    assert "3 members of one arm" in notices(
        gril.envs.bandits([[0.1], [0.2], [0.3]]), Random(), steps=2
    )
    assert not notices(gril.envs.bandits([[0.1, 0.2, 0.3]]), Random(), steps=2)


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((5e-11, 5e-11, 5e-11), "5e-11"),
        ((5.04e-11, 4.5e-11, 5.58e-11), "5e-11 [4.5e-11, 5.6e-11]"),
        ((1e-13, 1e-13, 1e-13, 1e-12), "0"),
        ((1234.5, 1230.1, 1238.9), "1,234.5 [1,230.1, 1,238.9]"),
        ((-1.234e20, -1.3e20, -1.168e20), "-1.23e+20 [-1.3e+20, -1.17e+20]"),
    ],
)
def test_intervals_as_text(numbers, text):
    assert interval(*numbers) == text


@pytest.mark.parametrize(
    ("discount", "verdict"), [(Geometric(0.9), "not established"), (ExpSqrt(), "yes, since")]
)
def test_the_report_gives_recoverability_and_small_regrets(tmp_path, discount, verdict):
    made = gril.envs.mdps(np.full((1, 2, 1, 2), 0.5), [[1e-12], [1e-12]])
    gril.simulate(made, Random(), discount=discount, steps=50, runs=2, out=tmp_path).close()
    page = write_report(tmp_path).read_text(encoding="utf-8")
    assert verdict in page.split("to be recoverable")[1][:50]
    assert ">5e-11<" in page


def test_one_run_is_no_evidence_of_missed_outcomes():
    arms = gril.envs.bandits([0.0003, 0.5, 0.9])
    result = gril.simulate(arms, gril.agents.Random(), steps=60, runs=1)
    assert (result["regret"] != result["realised_regret"]).any()
    assert json.loads(result.attrs["details"])["notices"] == []
