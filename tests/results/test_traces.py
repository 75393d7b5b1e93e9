import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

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
    np.testing.assert_allclose(
        trace["realised_regret"].sel(t=study["t"]), study["realised_regret"], atol=1e-8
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
    axes = gril.plot(trace).axes
    assert "$x^{" in [ax.get_title() for ax in axes]
    (first,) = (k for k, ax in enumerate(axes) if ax.get_ylabel() == "realised\nregret")
    assert axes[first].get_ylim() == axes[first + 1].get_ylim()
    plt.close("all")


def test_a_trace_leaves_out_the_panels_that_would_be_empty():
    figure = gril.plot(gril.trace(gril.envs.bandits([0.4, 0.6]), gril.agents.Ucb1(), steps=9))
    assert [ax.get_ylabel() for ax in figure.axes] == ["action", "reward", "regret"]
    assert figure.get_suptitle() == "Run 0, truth 0."
    plt.close("all")


def test_the_table_has_no_posterior_columns_if_no_agent_has_a_posterior(tmp_path):
    trace = gril.trace(gril.envs.bandits([[0.2, 0.8], [0.8, 0.2]]), gril.agents.Ucb1(), steps=3)
    gril.save(trace, tmp_path)
    assert "posterior" not in (tmp_path / "trace.csv").read_text()


def test_estimated_probabilities_are_each_arms_chance_of_being_the_best():
    made = gril.envs.bandits([0.3, 0.6, 0.5])
    run = gril.trace(made, gril.agents.BetaThompson(), steps=300).squeeze("agent")
    pulled = np.eye(3)[run["action"]]
    wins = 1 + (pulled * run["reward"].values[:, None]).cumsum(axis=0)
    losses = 2 + pulled.cumsum(axis=0) - wins
    assert 0 < run["probability_error"] <= 0.005
    x = np.linspace(0, 1, 4001)[:, None]
    for t in (2, 30, 257, 300):  # the third is on the second page
        law = stats.beta(wins[t - 2], losses[t - 2])
        others = np.column_stack([np.delete(law.cdf(x), a, axis=1).prod(axis=1) for a in range(3)])
        best = integrate.trapezoid(law.pdf(x) * others, x, axis=0)
        np.testing.assert_allclose(run["probability"].sel(t=t), best, atol=0.02)
    laws = stats.beta(wins, losses)
    np.testing.assert_allclose(run["arm_mean"], laws.mean())
    np.testing.assert_allclose(run["arm_low"], laws.ppf(0.025), rtol=1e-6)
    np.testing.assert_array_equal(run["drawn_mean"].argmax("choice"), run["action"])
    np.testing.assert_allclose(run["regret"], (pulled @ [0.3, 0, 0.1]).cumsum(), atol=1e-9)


def test_repeats_change_no_step_and_draw_again_only_where_the_agent_does():
    made, agent = gril.envs.river_swim(members=2), gril.agents.Psrl()
    plain, repeated = (gril.trace(made, agent, until=80, repeats=x, **RUN) for x in (0, 200))
    np.testing.assert_array_equal(plain["action"], repeated["action"])
    assert plain["probability"].isnull().all()
    run = repeated.squeeze("agent")
    taken = run["probability"].isel(choice=run["action"])
    assert (taken[~run["resampled"]] == 1).all()
    assert 0.3 < taken[0] < 0.7


def test_a_percept_is_drawn_at_the_users_own_number():
    made = gril.envs.from_history(
        lambda p, history, action: [(p, -6, 0), (1 - p, 5, 1)], [0.4, 0.6], length=1, actions=2
    )
    figure = gril.plot(gril.trace(made, Random(), steps=40))
    (panel,) = (ax for ax in figure.axes if ax.get_ylabel() == "observation")
    assert set(panel.lines[0].get_ydata()) == {-6, 5}
    plt.close("all")


def test_a_pomdps_trace_has_the_followed_members_belief_and_says_who_is_left_out():
    trace = gril.trace(gril.envs.tiger(members=40), Thompson(), until=2, **RUN)
    run = trace.squeeze("agent")
    accuracy = np.linspace(0.75, 0.95, 40)[run["drawn"][0]]
    assert run["action"][0] == 0  # it listens
    np.testing.assert_allclose(run["belief"][0], 0.5)
    np.testing.assert_allclose(run["belief"][1, run["observation"][0]], accuracy, rtol=1e-6)
    assert "32 of the 40 members" in " ".join(gril.plot(trace).get_suptitle().split())
    plt.close("all")
