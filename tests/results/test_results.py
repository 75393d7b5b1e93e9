import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import gril_jax as gril
from gril_jax import InputError
from gril_jax._results._statistics import _sample
from gril_jax._results._storage import _netcdf, _text

AWKWARD = "_=$x^{<b>"


def bandits(agents=None, **changes):
    environments = gril.envs.bandits([[0.6, 0.4], [0.3, 0.7]], names=["=1+1", "-0.5"])
    agents = agents or {"thompson": gril.agents.Thompson(), AWKWARD: gril.agents.Random()}
    defaults = {"discount": gril.discounts.Geometric(0.9), "steps": 100, "runs": 50}
    return gril.simulate(environments, agents, **defaults | {"truth": "each"} | changes)


@pytest.fixture(scope="module")
def result():
    return bandits()


def test_summary_is_halls_interval(result, monkeypatch):
    summary = gril.summarise(result)
    assert (
        ",".join(summary) == "agent,truth,metric,t,mean,stderr,low,high,runs,doubtful,worst_truth"
    )
    rows = summary.set_index(["agent", "truth", "metric", "t"]).sort_index()
    values = result["regret"].sel(agent="thompson", t=100).to_numpy()
    means, errors = values.mean(axis=1), stats.sem(values, axis=1)

    def ends(alpha):
        """Where Hall's cubic in Student's statistic meets the quantiles."""
        a, quantile = stats.skew(values, axis=1) / np.sqrt(50) / 3, stats.t.ppf(1 - alpha / 2, 49)
        cubics = [[[x**2 / 3, x, 1, x / 2 - q] for x in a] for q in (quantile, -quantile)]
        roots = [[min(np.roots(x), key=lambda z: abs(z.imag)).real for x in row] for row in cubics]
        return means - errors * np.array(roots)

    exact, figures = (
        [means[0], errors[0], *ends(0.05)[:, 0], 50],
        rows.drop(columns=["doubtful", "worst_truth"]),
    )
    np.testing.assert_allclose(figures.loc["thompson", "=1+1", "regret", 100], exact)
    exact = [means.max(), errors[means.argmax()], *ends(0.05 / 2).max(axis=1), 50]
    np.testing.assert_allclose(figures.loc["thompson", "worst", "regret", 100], exact)
    assert "posterior_truth" not in set(summary.loc[summary["agent"] == AWKWARD, "metric"])
    monkeypatch.setattr(_sample, "_SLAB", 60)
    pd.testing.assert_frame_equal(gril.summarise(result), summary)


def test_selections_and_single_runs_are_summarised(result):
    part = gril.summarise(result.sel(agent="thompson", truth="-0.5", t=100))
    assert part["truth"].tolist() == ["-0.5"] * 5
    assert gril.summarise(result.isel(run=0))["stderr"].isna().all()
    with pytest.raises(InputError, match="not a result"):
        gril.summarise(xr.Dataset())


def test_save_and_load(result, tmp_path):
    gril.save(result, tmp_path)
    with gril.load(tmp_path) as loaded:
        xr.testing.assert_identical(loaded, result)
        assert loaded.attrs["format_version"] == 1
        assert json.loads(loaded.attrs["details"])["compile_seconds"] > 0
        gril.save(loaded, tmp_path)
    assert {"regret.png", "regret_per_step.png", "posterior_truth.png"} < {
        file.name for file in tmp_path.iterdir()
    }
    truths = set(pd.read_csv(tmp_path / "summary.csv")["truth"])
    assert truths == {"'=1+1", "-0.5", "worst"}  # a spreadsheet would run the first


def test_a_python_object_cannot_be_run_again(tmp_path):
    gril.save(bandits(gril.agents.Thompson(epsilon=lambda t: 0.1)), tmp_path)
    assert "cannot be run again" in (tmp_path / "experiment.toml").read_text()


def test_folders_lose_nothing(result, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    gril.save(result, tmp_path)
    with pytest.raises(InputError, match="another experiment"):
        gril.save(bandits(seed=1), tmp_path)
    with pytest.raises(InputError, match="holds more"):
        gril.save(result.isel(run=slice(5)), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_text, "write_csv", lambda *_: 1 / 0)
        gril.save(bandits(seed=1), tmp_path, overwrite=True)
    with gril.load(tmp_path) as kept:
        assert kept.attrs["digest"] == result.attrs["digest"]
    gril.save(bandits(gril.agents.Random()), tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "posterior_truth.png").exists()


def test_a_stranger_with_one_of_our_names_is_kept(result, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match="not written by gril"):
        gril.save(result, tmp_path, overwrite=True)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_load_refuses_what_it_cannot_read(result, tmp_path):
    with pytest.raises(InputError, match="no finished result"):
        gril.load(tmp_path)
    (tmp_path / "result.nc").write_bytes(b"half")
    with pytest.raises(InputError, match="damaged"):
        gril.load(tmp_path)
    _netcdf.write_netcdf(result.assign_attrs(format_version=99), tmp_path / "result.nc")
    with pytest.raises(InputError, match="format version 99"):
        gril.load(tmp_path)


def test_plots_show_the_summary_and_labels_as_typed(result):
    figure = gril.plot(result, "regret_per_step")
    figure.canvas.draw()
    (ax,) = figure.axes
    assert ax.get_ylabel() == "Worst-case regret / t,\nthe running average"
    legend = ["thompson", AWKWARD, "interval in doubt"]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == legend
    worst = result["regret"].sel(agent="thompson").mean("run").max("truth") / result["t"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), worst)
    ax.clear()
    assert gril.plot(bandits(truth="prior"), ax=ax) is figure
    assert ax.get_ylabel() == "Bayesian regret"
    with pytest.raises(InputError, match="did you mean 'regret'"):
        gril.plot(result, "regert")
    plt.close("all")


def test_entries_are_summarised_together_as_each_is_alone(trio, monkeypatch):
    pulls = trio[["pulls"]]
    for slab in (2**20, 3 * 128 * trio.sizes["t"], 60):  # all entries at once, one, and a few runs
        monkeypatch.setattr(_sample, "_SLAB", slab)
        for tabulate in (gril.summarise, gril.compare):
            found = tabulate(pulls)
            for action in (0, 1):
                rows = found[found["metric"] == f"pulls[{action}]"].reset_index(drop=True)
                pd.testing.assert_frame_equal(rows, tabulate(pulls.sel(action=action)))


def test_the_interval_of_an_entropy_does_not_go_below_0():
    """Of 8 runs, most have learnt the truth and one has not, so Student's interval would."""
    made, agent = gril.envs.bandits([[0.3, 0.5], [0.7, 0.5]]), gril.agents.Greedy()
    rows = gril.summarise(gril.simulate(made, agent, steps=200, runs=8))
    rows = rows[rows["metric"] == "posterior_entropy"]
    assert rows["low"].min() == 0
