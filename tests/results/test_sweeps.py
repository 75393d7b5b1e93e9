"""A sweep as one Dataset, against its points' own folders."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gril_jax as gril
from gril_jax import InputError
from gril_jax._results import _joining
from gril_jax._results._report import write_report

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.fixture
def ragged(trio):
    """Points that differ in runs, checkpoints, agents, actions and metrics."""
    shifted = trio.assign(regret=trio["regret"] + trio["run"] % 3)
    results = [
        trio,
        shifted.isel(run=slice(50), t=slice(0, 30, 2)),
        trio.isel(agent=[2, 0], action=[0]),
        trio.isel(run=slice(70), agent=[0]).drop_vars("posterior_truth"),
    ]
    points = [{"a.b": x, "runs": y} for x in ("one", "two") for y in (1, 2)]
    return _joining.join(points, results), results


def test_each_point_counts_its_own_runs(ragged):
    sweep, results = ragged
    assert sweep["regret"].dims == ("a.b", "sweep.runs", "agent", "truth", "run", "t")
    order = ["agent", "metric", "t"]
    for tabulate in (gril.summarise, lambda x: gril.compare(x, "thompson")):
        found = tabulate(sweep)
        for (_, rows), result in zip(found.groupby(["a.b", "sweep.runs"]), results, strict=False):
            own, alone = (x.sort_values(order, ignore_index=True) for x in (rows, tabulate(result)))
            pd.testing.assert_frame_equal(own.iloc[:, 2:], alone)
    assert gril.summarise(sweep)["runs"].unique().tolist() == [128, 50, 70]
    assert len(gril.tails(sweep.sel(t=[1]), levels=[0.5])) == 2 * (3 + 3 + 2 + 1)


def test_the_padding_is_xarrays_own(ragged):
    sweep, results = ragged
    for name in ("regret", "pulls", "member"):
        whole = xr.concat([x[name] for x in results], "point", join="outer")
        picks = [{}, {"run": [60, 3, 4]}, {"run": 99, "truth": 0}, {"run": slice(90, 10, -7)}]
        for pick in picks:
            found = sweep[name].isel(pick).stack(point=["a.b", "sweep.runs"])
            found = found.drop_vars(["point", "a.b", "sweep.runs", "sweep.point"])
            wanted = whole.isel(pick).reindex_like(found).transpose(*found.dims)
            np.testing.assert_array_equal(found, wanted)


def test_a_selection_is_still_a_result(ragged):
    sweep, results = ragged
    one = sweep.sel({"a.b": "one", "sweep.runs": 2, "agent": "random", "t": 1})[["regret"]]
    (row,) = gril.summarise(one).to_dict("records")
    assert (row["a.b"], row["sweep.runs"], row["runs"]) == ("one", 2, 50)
    assert row["mean"] == pytest.approx(results[1]["regret"].sel(agent="random", t=1).mean())
    renamed = gril.summarise(sweep.assign_coords(agent=["thompson", "b", "c"]))
    assert len(renamed) == len(gril.summarise(sweep))
    with pytest.raises(InputError, match="without drop=True"):
        gril.summarise(sweep.sel({"a.b": "one", "sweep.runs": 2}, drop=True))
    with pytest.raises(InputError, match="no point"):
        gril.summarise(sweep.sel({"sweep.runs": 2, "run": [100]}))
    with pytest.raises(InputError, match="no runs in this selection"):
        gril.save(sweep.sel(run=[100]), "nowhere")


def test_points_pair_run_by_run(ragged):
    sweep, _ = ragged
    found = gril.compare(sweep, {"sweep.runs": 1}).query("metric == 'regret'")
    first, second = (rows for _, rows in found.groupby("a.b"))
    shifts = np.arange(50) % 3
    np.testing.assert_allclose(first["mean"], shifts.mean())
    np.testing.assert_allclose(first["stderr"], shifts.std(ddof=1) / np.sqrt(50))
    assert (len(first), set(first["runs"]), set(first["baseline"])) == (
        45,
        {50},
        {"sweep.runs = 1"},
    )
    assert set(second["agent"]) == {"thompson"} and not second["mean"].any()
    with pytest.raises(InputError, match=r"the sweep has \[1, 2\]"):
        gril.compare(sweep, {"sweep.runs": 3})


def test_a_loose_optimum_widens_a_difference_between_points(trio):
    details = json.loads(trio.attrs["details"])
    details["metrics"][0]["slack"] = "optimum_gap"
    loose = trio.assign_attrs(details=json.dumps(details))
    points = [loose.assign(optimum_gap=xr.full_like(trio["regret"], gap)) for gap in (2, 3)]
    found = gril.compare(_joining.join([{"k": 0}, {"k": 1}], points), {"k": 0})
    np.testing.assert_allclose(found.query("metric == 'regret'")[["low", "high"]].mean(), [-2, 3])


def test_panels_and_curves(ragged):
    sweep, results = ragged
    axes = gril.plot(sweep).axes
    assert [ax.get_title() for ax in axes][1:3] == ["one, runs = 2", "two, runs = 1"]
    assert len({ax.lines[0].get_color() for ax in axes}) == 1  # thompson's
    _, mine = plt.subplots(2, 2)
    assert gril.plot(sweep, ax=mine) is mine[0, 0].figure and len(mine[1, 1].lines) == 1
    with pytest.raises(InputError, match="has 4 panels"):
        gril.plot(sweep, ax=mine[0, 0])
    line = gril.plot(sweep, against="runs").axes[0].lines[0]
    ends = [x["regret"].isel(agent=0, t=-1).mean() for x in results[:2]]
    np.testing.assert_allclose(line.get_xydata(), np.c_[[1, 2], ends])
    rows = gril.table(sweep, metrics=["regret"]).splitlines()
    assert rows[0] == "| a.b | sweep.runs | agent | steps | runs | regret |"
    assert rows[10].startswith("| two | 2 | thompson | 400 | 70 |")


def test_long_values_are_told_apart(trio):
    points = [{"means": json.dumps([0.5] * 20 + [last])} for last in (0.1, 0.2)]
    sweep = _joining.join(points, [trio, trio])
    assert len({ax.get_title() for ax in gril.plot(sweep).axes}) == 2
    ticks = gril.plot(sweep, against="means").axes[0].get_xticklabels()
    assert len({tick.get_text() for tick in ticks}) == 2


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("sweep-0.1", "discount.gamma"),
        ("sweep-0.2", "environments.means"),
        ("sweep-0.6", "feedback.delay"),
        ("sweep-0.8", "agents.ucb1.constant"),
    ],
)
def test_a_stored_sweep_opens_lazily_and_whole(name, key, monkeypatch, tmp_path):
    written = pd.read_csv(STORED / name / "summary.csv")
    with monkeypatch.context() as patch:
        patch.delattr(_joining._Padded, "_read")
        sweep = gril.load(STORED / name)
    with sweep:
        found = gril.summarise(sweep)
        assert set(gril.compare(sweep)[key]) == {written[key].iloc[-1]}  # less the first point
        sweep.to_netcdf(tmp_path / "copy.nc", engine="h5netcdf")
    shared = [key, "agent", "truth", "metric", "t", "mean", "stderr", "runs"]
    pd.testing.assert_frame_equal(found[shared], written[shared], check_dtype=False)
    with gril.load(tmp_path / "copy.nc") as copy:
        pd.testing.assert_frame_equal(gril.summarise(copy), found)


def test_a_sweep_in_python(trio):
    def study(shift, runs):
        return trio.assign(regret=trio["regret"] + shift).isel(run=slice(runs))

    sweep = gril.sweep(study, {"shift": np.arange(3), "runs": {"few": 10, "all": 128}})
    assert sweep["regret"].dims[:2] == ("shift", "sweep.runs")
    xr.testing.assert_equal(
        sweep["regret"]
        .sel({"shift": 2, "sweep.runs": "all"}, drop=True)
        .drop_vars("sweep.point", errors="ignore"),
        trio["regret"] + 2,
    )
    assert gril.summarise(sweep)["runs"].unique().tolist() == [10, 128]
    figure = gril.plot(sweep, ["regret", "total_reward"], against="shift")
    assert [ax.get_ylabel().split()[0] for ax in figure.axes] == 2 * ["Bayesian", "Total"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "a function and its values"),
        ({"x": 3}, "x is 3; it must be a list"),
        ({"x": [1, 1.0]}, "x lists two values that look alike"),
        ({"x": range(101), "y": range(100)}, "10,100 points"),
        ({"x": [1]}, "with x = 1: this is not a result"),
    ],
)
def test_a_bad_sweep_in_python(values, message):
    with pytest.raises(InputError, match=message):
        gril.sweep(lambda x: x, values)


def test_recent_regret_is_compared_only_over_the_same_steps():
    def study(steps):
        run = {"steps": steps, "runs": 16, "checkpoints": [5, steps // 2, 40]}
        return gril.simulate(
            gril.envs.bandits([0.4, 0.6]), gril.agents.Ucb1(), metrics=["recent_regret"], **run
        )

    rows = gril.compare(gril.sweep(study, {"steps": [40, 60]}), {"steps": 40})
    assert rows.query("metric == 'regret'")["t"].tolist() == [5, 40]
    assert rows.query("metric == 'recent_regret'")["t"].tolist() == [5]


def test_a_sweep_from_python_is_saved_whole(tmp_path):
    def study(gap, runs):
        made = gril.envs.bandits([0.5, 0.5 - gap])
        return gril.simulate(made, gril.agents.Ucb1(), steps=4, runs=runs)

    swept = gril.sweep(study, {"gap": {"near": 0.1, "far": 0.3}, "runs": [4, 6]})
    gril.save(swept, tmp_path / "all")
    with gril.load(tmp_path / "all") as stored:
        pd.testing.assert_frame_equal(gril.summarise(stored), gril.summarise(swept))
        gril.save(stored.sel(gap="far").isel({"sweep.runs": [0]}), tmp_path / "one")
    (point,) = (tmp_path / "one").glob("gap-far-*")
    assert gril.load(point)["environments_means"].to_numpy().tolist() == [0.5, 0.2]
    assert "far" in write_report(tmp_path / "one").read_text(encoding="utf-8")
    with pytest.raises(gril.InputError, match="another experiment"):
        gril.save(swept, tmp_path / "one")
