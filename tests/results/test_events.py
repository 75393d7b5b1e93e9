"""Metrics that are 0 or 1, and runs that all agree."""

import itertools

import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax.agents import Informed, Random
from gril_jax.discounts import Geometric
from gril_jax.metrics import Last

EVENT, RUNS = Last("event", lambda step: step.reward > 0), 200


@pytest.fixture(scope="module")
def blank():
    agents = {"a": Random(), "b": Random()}
    return gril.simulate(gril.envs.bandits([0.5, 0.5]), agents, steps=1, runs=RUNS, metrics=[EVENT])


def holding(blank, first, second):
    """Two agents' values of `event`, each by (run, t)."""
    values = np.stack([first, second]).astype(float)[:, None]
    made = blank[["event"]].isel(t=[0] * values.shape[-1])
    made = made.assign_coords(t=1 + np.arange(values.shape[-1]))
    return made.assign(event=(made["event"].dims, values))


@pytest.mark.parametrize("size", [1, 250, -0.1])
def test_an_event_gets_scipys_exact_interval(blank, size):
    counts = [0, 1, 2, 77, RUNS - 1, RUNS]
    values = size * (np.arange(RUNS)[:, None] < counts)
    rows = gril.summarise(holding(blank, values, values)).query("agent == 'a'")
    exact = [stats.binomtest(k, RUNS).proportion_ci() for k in counts]
    np.testing.assert_allclose(rows[["low", "high"]], np.sort(size * np.array(exact)), rtol=1e-7)
    assert rows["doubtful"].any() == (size != 1)


def test_a_count_that_is_mostly_0_has_no_negative_end(blank):
    values = np.r_[1, 20, np.zeros(RUNS - 2)][:, None]
    assert gril.summarise(holding(blank, values, values))["low"].tolist() == [0, 0]


def test_differences_of_rare_events_cover_the_truth(blank):
    """The coverage is exact: a sum over the trinomial law of the runs in which the two differ."""
    up, down = np.array(list(itertools.product(range(30), repeat=2))).T
    run = np.arange(RUNS)[:, None]
    rows = gril.compare(holding(blank, run[::-1] < down, run < up))
    for p, q in itertools.product([1e-4, 0.002, 0.01, 0.05], repeat=2):
        law = stats.multinomial.pmf(np.c_[up, down, RUNS - up - down], RUNS, [p, q, 1 - p - q])
        assert law @ ((rows["low"] <= p - q) & (p - q <= rows["high"])) > 0.95
    none = 1 - 0.025 ** (1 / RUNS)  # the chance at which no occurrence has probability 2.5%
    np.testing.assert_allclose(rows[["low", "high"]].iloc[0], [-none, none])


def test_equal_values_that_are_no_events_differ_by_exactly_0(blank):
    values = np.arange(RUNS)[:, None]
    assert not gril.compare(holding(blank, values, values))[["low", "high"]].any(axis=None)


@pytest.mark.filterwarnings("ignore:.*too rare for this study")
def test_until_waits_for_a_rare_event():
    until, arms = {"metric": "event", "relative": 0.3}, gril.envs.bandits([3e-4, 3e-4])
    with pytest.warns(UserWarning, match="runs all agree"):
        gril.simulate(arms, Random(), steps=1, runs=256, metrics=[EVENT], until=until)
    result = gril.simulate(arms, Random(), steps=1, runs=4e6, metrics=[EVENT], until=until)
    assert result["event"].sum() >= (1.96 / 0.3) ** 2  # as a Poisson count needs


class Second(gril.agents.Agent, gril.agents.Actor):
    def prepare(self, problem):
        return self

    def start(self, percept, key):
        return None

    def act(self, memory, t, key):
        return None, 1


@pytest.mark.parametrize(
    ("means", "agent", "metric"),
    [
        ([[1, 0], [0, 1]], Informed(), "total_reward"),
        ([[0.6, 0.4], [0.4, 0.6]], Informed(), "regret"),
        ([[0.6, 0.4], [0.4, 0.6]], Informed(), "expected_regret"),
        ([1, 0], Second(), "regret"),
        ([1, 0], Second(), "event"),
    ],
)
def test_a_deterministic_study_stops_at_once(means, agent, metric):
    given = {"steps": 3, "runs": 1024, "metrics": [metric] if "expected" in metric else [EVENT]}
    until = {"metric": metric, "relative": 1e-3}
    result = gril.simulate(
        gril.envs.bandits(means), agent, discount=Geometric(0.5), until=until, **given
    )
    rows = gril.summarise(result).query("metric == @metric")
    assert result.sizes["run"] == 256
    np.testing.assert_allclose(rows["low"], rows["high"], atol=1e-12)


@pytest.mark.parametrize(
    ("means", "agent"),
    [([1, 0], Random()), ([0.5, 0.5], Second()), ([[1, 1]] * 5000 + [[1, 0]], Second())],
    ids=["the agent draws", "the truth draws", "a truth is not met"],
)
def test_runs_that_agree_by_chance_do_not_stop_a_study(means, agent):
    constant = Last("constant", lambda step: 7.0)
    with pytest.warns(UserWarning, match="runs all agree"):
        gril.simulate(
            gril.envs.bandits(means),
            agent,
            steps=1,
            runs=320,
            metrics=[constant],
            until={"metric": "constant", "relative": 0.5},
        )
