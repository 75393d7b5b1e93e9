"""Notices of numbers that would mislead, and numbers that must not be printed as 0."""

import json
import re
import warnings

import numpy as np
import pytest

import gril_jax as gril
from gril_jax._results._report import write_report
from gril_jax._results._tables import interval
from gril_jax.agents import BetaThompson, Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.planning._tabular import _informed
from gril_jax.planning._tabular._planner import TablePlanner
from tests import oracle
from tests.support import as_pomdps, random_mdps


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
def test_what_informed_would_earn(dense, monkeypatch, x64):
    monkeypatch.setattr(_informed, "_MOST_DENSE", dense)
    tables = random_mdps(2)
    planner = TablePlanner(gril.envs.mdps(*tables).form, Geometric(0.6), 130)
    totals = _informed.planned_totals(planner, np.array([0, 2]), 130, 1e9, True)
    for member, total in zip(oracle.mdps(*tables)[::2], totals, strict=True):
        policy = oracle.following(
            oracle.optimal_q(member, oracle.Weights(lambda t: 0.6**t), 900), 0
        )
        exact = oracle.enumerate_runs([member], [1], 0, policy, 130)["total_reward"][-1]
        assert total == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize(("steps", "expected"), [(6, False), (400, True)])
def test_a_discounts_loss_counts_from_one_steps_range(steps, expected):
    """Staying pays 0.4, and a round trip pays 1 every other step. At γ = 0.5 an agent stays."""
    made = gril.envs.mdps([[[[1, 0], [0, 1]], [[1, 0], [1, 0]]]] * 2, [[0.4, 0], [1, 1]])
    said = notices(made, Thompson(), discount=Geometric(0.5), steps=steps, runs=2)
    assert ("the discount's own" in said) == expected


@pytest.mark.parametrize(
    ("made", "learner"),
    [
        (gril.envs.bandits([0.04, 0.07]), "beta_thompson"),
        (gril.envs.gaussian_bandits([0.0, 1.0]), "gaussian_thompson"),
        (gril.envs.river_swim(members=1), "psrl"),
    ],
)
def test_a_class_of_one_tells_the_truth(made, learner):
    agents = {"t": Thompson(), "i": Informed(), "r": Random()}
    said = notices(made, agents, discount=Geometric(0.99), steps=3, runs=2)
    assert re.search(f"one member, so t is told the truth.* use {learner}", said)


def test_the_error_of_a_missing_discount_names_an_agent_that_needs_none():
    with pytest.raises(gril.InputError, match="beta_thompson needs none"):
        gril.simulate(gril.envs.bandits([0.04, 0.07]), Thompson(), steps=3)


def test_a_hazard_is_noticed_only_for_agents_that_do_not_forget():
    made, agents = gril.envs.random_bandits(2, hazard=0.1), {"f": BetaThompson(forgetting=0.1)}
    assert not notices(made, agents, steps=3, runs=2)
    said = notices(made, agents | {"b": BetaThompson(), "r": Random()}, steps=3, runs=2)
    assert said == "the arms change, and b is learning as if they were fixed"


def test_bounds_and_certainties_of_exactly_0_have_no_width():
    made = as_pomdps(np.ones((1, 1, 2, 1)), np.array([[[[0.0], [1.0]]]]))
    result = gril.simulate(made, Thompson(), discount=Geometric(0.5), steps=4, runs=64)
    rows = gril.summarise(result.assign(optimum_gap=0 * result["optimum_gap"]))
    rows = rows[rows["metric"].isin(["optimum_gap", "posterior_entropy"])]
    assert len(rows) == 8
    assert (rows[["low", "high"]] == 0).all(axis=None)


def test_the_worst_case_is_named():
    made = gril.envs.bandits([[0.5, 0.5], [0.1, 0.9], [0.4, 0.5]], names=["even", "wide", "near"])
    result = gril.simulate(made, Random(), steps=50, runs=16, truth="each", checkpoints=[])
    rows = gril.summarise(result).query("metric == 'regret'")
    assert rows["worst_truth"].tolist() == ["", "", "", "wide"]
    assert "| worst: wide |" in gril.table(result)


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
