"""Intervals and their doubts, stopping at a precision, tails, and the estimates with less noise."""

import functools
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._engine._driver import Engine
from gril_jax._results._statistics._intervals import Moments
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._summary import for_stopping
from gril_jax._results._statistics._sums import PowerSums
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Geometric
from tests.support import assert_mean, random_mdps

TWO = [[0.6, 0.4], [0.4, 0.6]]


def estimates(samples, slab=None):
    """Of each column."""
    size = slab or len(samples)
    each = (PowerSums.of(samples[first : first + size].T) for first in range(0, len(samples), size))
    return Moments.of(functools.reduce(PowerSums.then, each)).estimate()


def test_intervals_cover_a_skewed_mean_where_students_do_not():
    samples = np.random.default_rng(0).gamma(0.3, size=(100, 20_000))
    found = estimates(samples)
    assert np.mean(np.abs(found.mean - 0.3) < stats.t.ppf(0.975, 99) * found.stderr) < 0.935
    assert 0.94 < np.mean((found.low < 0.3) & (found.high > 0.3)) < 0.96


def test_a_late_and_huge_outlier_is_in_doubt_and_normal_runs_are_not():
    samples = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1, 0]
    samples[-1, 1] = -1e109
    found = estimates(samples, slab=64)
    assert found.doubtful.tolist() == [False, True, False]
    np.testing.assert_allclose(found.stderr, stats.sem(samples), rtol=1e-12)
    assert found.low[1] < found.mean[1] - 3 * found.stderr[1]


@pytest.fixture(scope="module")
def lopsided():
    agents = {"thompson": Thompson(), "random": Random()}
    made = gril.envs.bandits(TWO, prior=[0.999, 0.001])
    return gril.simulate(made, agents, discount=Geometric(0.9), steps=200, runs=256, seed=1)


@pytest.mark.parametrize(("outlier", "doubtful"), [(400, False), (4000, True)])
def test_an_outlier_puts_a_regret_in_doubt_only_if_it_carries_the_mean(lopsided, outlier, doubtful):
    """Among 256 runs near 50, it moves the mean by 3% or by 31%."""
    result = lopsided.drop_vars("member").isel(agent=[0], t=[-1]).copy(deep=True)
    result["regret"][0, 0, :, 0] = np.r_[np.random.default_rng(0).normal(50, 5, 255), outlier]
    assert gril.summarise(result).query("metric == 'regret'")["doubtful"].item() == doubtful


def test_prior_mass_that_no_run_drew_is_in_doubt(lopsided):
    """Every run of Thompson sampling may then have a regret of 0, which the sample cannot fault."""
    quiet = lopsided.isel(run=(lopsided["regret"][0, 0, :, -1] < 1e-9).to_numpy(), t=[-1])
    assert (quiet["member"] == 0).all()
    rows = gril.summarise(quiet).query("metric == 'regret' and agent == 'thompson'")
    assert rows[["stderr", "doubtful"]].round(9).to_numpy().tolist() == [[0, True]]
    assert gril.compare(quiet).query("metric == 'regret'")["doubtful"].all()
    assert (
        not gril.summarise(quiet.drop_vars("member")).query("metric == 'regret'")["doubtful"].any()
    )
    legend = gril.plot(quiet).axes[0].get_legend()
    assert legend.get_texts()[-1].get_text() == "interval in doubt"
    plt.close("all")


def test_tails_cover_those_of_an_exponential_law(lopsided):
    """Its quantile at 0.9 is ln 10, and the mean beyond that is 1 more."""
    blank = lopsided[["regret"]].isel(agent=[0], run=[0] * 800, t=[0] * 300)
    values = np.random.default_rng(0).exponential(size=blank["regret"].shape)
    made = blank.assign_coords(t=np.arange(1, 301)).assign(regret=(blank["regret"].dims, values))
    rows = gril.tails(made, "regret", levels=[0.9, 0.999])
    for statistic, exact in (("quantile", np.log(10)), ("cvar", np.log(10) + 1)):
        own = rows[(rows["statistic"] == statistic) & (rows["level"] == 0.9)]
        assert 0.92 < ((own["low"] < exact) & (exact < own["high"])).mean() < 0.985
    np.testing.assert_allclose(own["value"], np.sort(values[0, 0], axis=0)[-80:].mean(axis=0))
    assert rows[rows["level"] == 0.999]["doubtful"].all()
    band = gril.plot(made, quantiles=(0.1, 0.9)).axes[0].collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == rows.query("statistic == 'quantile' and level == 0.9")["value"].max()
    plt.close("all")


def with_regrets(result, values):
    blank = result[["regret"]].isel(agent=[0], run=[0] * len(values), t=[0])
    return blank.assign(regret=(blank["regret"].dims, np.reshape(values, (1, 1, -1, 1))))


def test_the_median_of_100_runs_lies_between_the_40th_and_the_61st(lopsided):
    """The sign test's interval: a Binomial(100, ½) is from 40 to 60 with probability 0.965."""
    row = gril.tails(with_regrets(lopsided, np.arange(1.0, 101)), "regret", levels=[0.5]).iloc[0]
    assert (row["low"], row["value"], row["high"]) == (40, 50, 61)


@pytest.mark.parametrize(("carrying", "doubts"), [(8, 2), (20, 1), (32, 0)])
def test_stopping_wants_three_times_the_runs_behind_a_variance(lopsided, carrying, doubts):
    made = with_regrets(lopsided, np.r_[np.resize([-1.0, 1], carrying), np.zeros(200)])
    marked = gril.summarise(made)["doubtful"].item()
    assert int(marked) + for_stopping(Sample(made), "regret", None)[0].doubtful.item() == doubts


def test_until_stops_at_one_point_however_it_gets_there(tmp_path):
    made, agents = gril.envs.bandits(TWO), {"ucb": gril.agents.Ucb1(), "random": Random()}
    given = {"steps": 20, "checkpoints": [], "runs": 1e7}
    until = {"half_width": 0.02, "baseline": "random"}
    result = gril.simulate(made, agents, until=until, **given)
    (row,) = gril.compare(result).query("metric == 'regret'").itertuples()
    assert 0.017 < (row.high - row.low) / 2 <= 0.02
    with pytest.warns(UserWarning, match="until was not met in all 300 runs.*would take about"):
        short = gril.simulate(made, agents, until=until, out=tmp_path, **given | {"runs": 300})
    with short:
        assert "until was not met" in json.loads(short.attrs["details"])["notices"][0]
    for _ in range(2):
        with gril.simulate(made, agents, until=until, out=tmp_path, **given) as stored:
            np.testing.assert_array_equal(stored["regret"], result["regret"])
    plain = gril.simulate(made, agents, **given | {"runs": result.sizes["run"]})
    np.testing.assert_array_equal(plain["regret"], result["regret"])
    loose = gril.simulate(made, agents, until={"relative": 0.5, "metric": "total_reward"}, **given)
    assert loose.sizes["run"] == 256


@pytest.mark.parametrize(
    ("until", "words"),
    [
        (0.1, "until: it is 0.1; it must be a table"),
        ({"half_width": 1, "relative": 1}, "either half_width or relative"),
        ({"half_width": 0}, "half_width is 0"),
        ({"halfwidth": 1}, "did you mean 'half_width'"),
        ({"relative": 1, "metric": "value_gap"}, "unknown metric"),
        ({"relative": 1, "baseline": "random"}, "another agent"),
    ],
)
def test_bad_targets(until, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(gril.envs.bandits(TWO), Random(), steps=1, until=until)


def enumerated(transitions, rewards, start, truths, weights, starts, steps):
    """Thompson sampling's regret at each step, over every history. `truths` is their prior."""
    means, value = np.sum(transitions * rewards, axis=-1), np.zeros(transitions.shape[:2])
    for _ in range(200):
        q = means + 0.6 * np.einsum("msat,mt->msa", transitions, value)
        value = q.max(axis=-1)
    earned, best, value = np.zeros(steps), np.zeros(steps), 0 * value

    def go(t, state, joint, posterior, rho):
        if t in starts and rho is None:
            for m in np.flatnonzero(posterior):
                go(t, state, joint * posterior[m] / posterior.sum(), posterior, m)
        elif t <= steps:
            action = q[rho, state].argmax()
            earned[t - 1] += joint @ means[:, state, action]
            for after, chances in enumerate(transitions[:, state, action].T):
                go(
                    t + 1,
                    after,
                    joint * chances,
                    posterior * chances,
                    None if t + 1 in starts else rho,
                )

    for state, chance in enumerate(start):
        go(1, state, chance * np.array(truths), np.array(weights, float), None)
    for t in range(steps):
        value = np.max(means + np.einsum("msat,mt->msa", transitions, value), axis=-1)
        best[t] = truths @ value @ start
    return best - earned.cumsum()


@pytest.mark.parametrize(
    ("truth", "weights"), [("prior", None), ("prior", [1, 6, 1]), ("prior", [0, 1, 1]), (1, None)]
)
@pytest.mark.filterwarnings("ignore:.*misspecified")
def test_expected_regret_is_unbiased_at_every_step(truth, weights):
    """The epochs start at steps 1, 3 and 6, so most checkpoints are inside one."""
    transitions, rewards = random_mdps(7, members=3, states=2, zeros=0)
    prior, start = np.array([0.5, 0.2, 0.3]), [0.3, 0.7]
    made = gril.envs.mdps(transitions, rewards, prior=prior, start=start)
    agent = Thompson(prior=weights, epsilon=lambda t: 0.6 ** (1.5 if t < 3 else 2.5))
    given = {"steps": 7, "runs": 2**14, "truth": truth, "metrics": ["expected_regret"]}
    result = gril.simulate(made, agent, discount=Geometric(0.6), **given)
    truths = prior if truth == "prior" else np.eye(3)[truth]
    exact = enumerated(transitions, rewards, start, truths, weights or prior, (1, 3, 6), 7)
    assert exact[-1] > 0.3
    assert_mean(result["expected_regret"], exact)
    assert result["expected_regret"].sel(t=7).var() < result["regret"].sel(t=7).var()
    if weights != [0, 1, 1]:
        np.testing.assert_allclose(
            result["expected_regret"][0, 0, :, 1].mean(), exact[1], rtol=0.02
        )


def test_expected_regret_of_other_agents_and_classes():
    made, agents = gril.envs.river_swim(members=4), {"informed": Informed(), "random": Random()}
    given = {"steps": 60, "runs": 4096, "checkpoints": [9], "metrics": ["expected_regret"]}
    with pytest.warns(UserWarning, match="agents.random: its expected_regret is its regret"):
        result = gril.simulate(made, agents, discount=Geometric(0.7), **given)
    np.testing.assert_array_equal(result["expected_regret"][1], result["regret"][1])
    exact = result["expected_regret"][0, 0].to_numpy()
    assert np.ptp(exact, axis=0).max() == 0
    assert_mean(result["regret"][0], exact[0])
    with pytest.raises(gril.InputError, match=r"geometric discount.*use regret"):
        gril.simulate(made, Thompson(), discount=ExpSqrt(), **given)
    with pytest.raises(gril.InputError, match="finite class of MDPs"):
        gril.simulate(gril.envs.echo(), Thompson(), discount=Geometric(0.5), **given)


def test_a_first_look_computes_no_more_than_its_own_runs(monkeypatch):
    blocks, start = [], Engine.start

    def counted(engine, streams, truths):
        turn = engine._shape[1]  # a block's unused turns are skipped
        blocks.append(-(-len(streams) // turn) * turn)
        return start(engine, streams, truths)

    monkeypatch.setattr(Engine, "start", counted)
    arms, agent = gril.envs.bandits([0.6, 0.4]), gril.agents.Random()
    result = gril.simulate(arms, agent, steps=10, runs=1e6, until={"relative": 0.5})
    assert blocks == [result.sizes["run"]] == [256]
