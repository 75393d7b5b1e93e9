"""Users' metrics and the optional built-in ones, against traces and closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax._results._report import write_report
from gril_jax.agents import BetaThompson, Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.metrics import Column, Last, Metric, Sum, Tally, Until
from tests.support import assert_mean, in_subprocess, random_machines

USUAL, ARMS = Geometric(0.9), gril.envs.bandits([[0.6, 0.4], [0.4, 0.6]])
MINE = [
    Sum("sum", lambda step: step.state * step.action + step.observation * step.reward),
    Last("last", lambda step: step.state + step.t * step.action),
    Until("until", lambda step: step.state + step.action == 2),
    "pulls",
    "draws",
]


@pytest.mark.parametrize(
    "made",
    [
        gril.envs.chain(members=3),
        gril.envs.deep_sea(size=3),
        gril.envs.machines(**random_machines(0)[0]),
        gril.envs.tiger(members=1),
    ],
    ids=repr,
)
def test_they_are_what_a_trace_shows(made):
    settings, t = {"discount": Geometric(0.6), "steps": 80}, np.array([1, 2, 13, 80])
    found = gril.simulate(made, Thompson(), runs=3, checkpoints=t, metrics=MINE, **settings)
    found, run = (
        found.isel(agent=0, truth=0, run=2),
        gril.trace(made, Thompson(), run=2, **settings),
    )
    s, a, o, r, drew = (
        run[x].values[0] for x in ("state", "action", "observation", "reward", "resampled")
    )
    np.testing.assert_allclose(found["sum"], np.cumsum(s * a + o * r)[t - 1])
    np.testing.assert_array_equal(found["last"], s[t - 1] + t * a[t - 1])
    np.testing.assert_array_equal(found["until"], np.minimum([*(s + a), 2].index(2), t))
    np.testing.assert_array_equal(found["pulls"], np.eye(made.form.actions)[a].cumsum(0)[t - 1])
    np.testing.assert_array_equal(found["draws"], drew.cumsum()[t - 1])


def test_optimal_actions_on_bandits_go_by_the_mean():
    made, metrics = (
        gril.envs.bandits([[0.3, 0.1 + 0.2, 0.1]]),
        ["optimal_actions", "pulls", "draws"],
    )
    result = gril.simulate(made, BetaThompson(), steps=50, runs=8, metrics=metrics)
    np.testing.assert_allclose(
        result["optimal_actions"], 1 - result["pulls"].sel(action=2) / result["t"]
    )
    assert (result["draws"] == result["t"]).all()
    family = gril.simulate(gril.envs.random_bandits(4), Random(), steps=20, metrics=metrics)
    assert_mean(family["optimal_actions"], 0.25)


@pytest.mark.parametrize("discount", [USUAL, ExpSqrt()])
def test_optimal_actions_go_by_the_discounted_values(discount):
    agents, rivers = {"informed": Informed(), "random": Random()}, gril.envs.river_swim(members=4)
    result = gril.simulate(rivers, agents, discount=discount, steps=40, metrics=["optimal_actions"])
    assert (result["optimal_actions"].sel(agent="informed") == 1).all()
    assert_mean(result["optimal_actions"].sel(agent="random", t=[1, 40]), 0.5)


class Streaks(Metric):
    name = "streak"

    def columns(self, problem, actors):
        return [Column(self.name, "longest $ streak $", dim="kind", labels=["losses", "wins"])]

    def prepare(self, problem, actor):
        return StreakTally()


class StreakTally(Tally):
    def start(self, world):
        return jnp.zeros((2, 2))

    def update(self, count, step):
        now = (count[0] + 1) * (jnp.arange(2) == step.reward)
        return jnp.stack([now, jnp.maximum(now, count[1])])

    def read(self, count, t, truth, memory):
        return {"streak": count[1]}


def test_a_vector_through_storing_summaries_plots_and_the_report(tmp_path):
    agents = {"thompson": Thompson(), "random": Random()}
    metrics = [Streaks, "pulls", Sum("cost_per_step", lambda step: jnp.log(step.reward))]
    run = {"discount": USUAL, "steps": 2, "truth": 0, "metrics": metrics}
    gril.simulate(ARMS, agents, runs=500, out=tmp_path, **run).close()
    with gril.simulate(ARMS, agents, runs=2000, out=tmp_path, **run) as result:
        assert_mean(result["streak"].sel(agent="random", t=2, kind="wins"), 1)
        assert (result["pulls"].sum("action") == result["t"]).all()
        assert len(gril.plot(result, "pulls").axes[0].lines) == 4
        assert len(gril.plot(result.sel(action=1), "pulls[1]").axes[0].lines) == 2
    for table in ("summary.csv", "differences.csv"):
        assert {"streak[wins]", "pulls[0]"} <= set(pd.read_csv(tmp_path / table)["metric"])
    assert {"streak.png", "pulls.png", "cost_per_step.png"} <= {x.name for x in tmp_path.iterdir()}
    assert "streak[losses]" in write_report(tmp_path).read_text()


def test_a_metric_in_a_file_through_workers_and_a_sweep(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gril_jax as gril\nwrong = gril.metrics.Sum('wrong', lambda step: step.action)\n"
    )
    (tmp_path / "a.toml").write_text(
        'steps = 9\nruns = 8\nmetrics = ["mine.py:wrong"]\n[agents.random]\n'
        "[sweep]\nseed = [1, 2]\n"
        '[environments]\nkind = "bandits"\nmeans = [[0.6, 0.4]]\n'
    )
    done = in_subprocess("run", tmp_path / "a.toml", "--out", tmp_path / "a", "--workers", 1)
    assert done.returncode == 0, done.stderr
    assert "wrong" in done.stdout
    assert (tmp_path / "a/wrong_by_1_seed.png").exists()
    point = next(tmp_path.glob("a/seed-1*"))
    for file in (tmp_path / "a/experiment.toml", point / "experiment.toml"):
        assert in_subprocess("check", file).returncode == 0
    with gril.load(point) as result:
        np.testing.assert_allclose(0.2 * result["wrong"], result["regret"], atol=1e-12)


def test_a_changed_global_is_not_met_by_old_code():
    names = {"wanted": 0}
    metric = Sum("pulled", eval("lambda step: step.action == wanted", names))
    results = []
    for names["wanted"] in (0, 1):
        results.append(gril.simulate(ARMS, Random(), steps=9, runs=4, metrics=[metric]))
    assert (results[0]["pulled"] + results[1]["pulled"] == results[0]["t"]).all()
    assert results[0].attrs["digest"] != results[1].attrs["digest"]


class Silent(Streaks):
    name = "silent"


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ([Sum("regret", abs)], "metrics: regret: its function raised TypeError"),
        ([Sum("Regret", lambda step: 1)], "the name 'Regret' is taken"),
        ([Sum("a", lambda step: 1)] * 2, "the name 'a' is taken"),
        ([Sum("../a", lambda step: 1)], "must be up to 60 letters"),
        ([Sum("a", lambda step: 1 if step.reward else 0)], "use jax.numpy"),
        ([Last("a", lambda step: jnp.zeros(2))], "must give one number"),
        ([Until("a", lambda step: None)], "must give one number"),
        ([lambda step: 1], "each must be a name or a Metric"),
        ([Silent()], "a tally must read silent"),
        (["optimal_action"], "did you mean 'optimal_actions'"),
    ],
)
def test_bad_metrics(metrics, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(ARMS, Random(), steps=3, runs=2, metrics=metrics)
