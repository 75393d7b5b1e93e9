import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax.agents import Random, Thompson

AGENTS = {"thompson": Thompson(), "$x^{": Random()}
RUN = {"discount": gril.discounts.Geometric(0.9), "steps": 600, "seed": 3}


@pytest.mark.parametrize("made", [gril.envs.river_swim(members=64), gril.envs.echo(members=3)])
def test_a_trace_is_the_run_that_the_study_counted(made):
    study = gril.simulate(made, AGENTS, runs=20, **RUN).isel(truth=0, run=17)
    trace = gril.trace(made, AGENTS, run=17, **RUN)
    assert trace.attrs["truth"] == made.names[study["member"].item()]
    np.testing.assert_allclose(
        trace["reward"].cumsum("t")[:, study["t"] - 1], study["total_reward"]
    )
    posterior = trace["posterior"].sel(member=trace.attrs["truth"], t=study["t"])
    np.testing.assert_allclose(posterior, study["posterior_truth"], atol=1e-12)
    thompson = trace.sel(agent="thompson")
    assert thompson["t"][thompson["resampled"]].values[:5].tolist() == [1, 8, 25, 47, 72]
    assert not thompson["drawn"].diff("t")[~thompson["resampled"][1:]].any()


def test_a_trace_is_saved_and_drawn(tmp_path):
    trace = gril.trace(gril.envs.unlocking(), AGENTS, truth=0, until=30, **RUN)
    gril.save(trace, tmp_path)
    table = pd.read_csv(tmp_path / "trace.csv")
    assert table["reward"].tolist() == trace["reward"].values.ravel().tolist()
    assert set(table["action"]) == {"α", "β"}
    np.testing.assert_allclose(table.filter(like="posterior")[:30].sum(axis=1), 1, atol=1e-7)
    assert (tmp_path / "trace.png").stat().st_size > 10_000
    assert gril.plot(trace).axes[1].get_title() == "$x^{"
    plt.close("all")


def test_a_trace_leaves_out_the_panels_that_would_be_empty():
    figure = gril.plot(gril.trace(gril.envs.bandits([0.4, 0.6]), gril.agents.Ucb1(), steps=9))
    assert [ax.get_ylabel() for ax in figure.axes] == ["action", "reward"]
    assert figure.get_suptitle() == "Run 0, truth 0."
    plt.close("all")


def test_the_table_has_no_posterior_columns_if_no_agent_has_a_posterior(tmp_path):
    trace = gril.trace(gril.envs.bandits([[0.2, 0.8], [0.8, 0.2]]), gril.agents.Ucb1(), steps=3)
    gril.save(trace, tmp_path)
    assert "posterior" not in (tmp_path / "trace.csv").read_text()
