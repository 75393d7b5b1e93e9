"""What must leave the runs, or their law, as they are."""

import os

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gril_jax as gril
from gril_jax._compiling._devices import devices
from gril_jax._engine import _blocks
from gril_jax._study import _study
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.planning import _planner
from tests.support import METRICS, assert_mean, assert_same_runs, in_subprocess, random_mdps, script


def rivers(agents=None, **changes):
    defaults = {"discount": ExpSqrt(), "steps": 700, "runs": 100, "checkpoints": [9, 300]}
    environments = gril.envs.river_swim(members=20, states=4)
    return gril.simulate(environments, agents or Thompson(), **defaults | changes)


def test_blocks_shards_and_windows(monkeypatch):
    plain = rivers()
    monkeypatch.setattr(_blocks, "block_shape", lambda *_: _blocks.Shape(3, 7))
    monkeypatch.setattr(_study.Study, "shard_runs_on", lambda *_: 33)
    monkeypatch.setattr(_study, "SHARD_BYTES", 1)
    monkeypatch.setattr(_planner, "_WINDOW_BYTES", 1)
    assert_same_runs(plain, rivers())


def test_more_runs_checkpoints_steps_metrics_and_agents():
    agents = {"random": Random(), "thompson": Thompson()}
    checkpoints = [*range(1, 60), 300, 700]
    more = rivers(agents, runs=150, steps=900, checkpoints=checkpoints, metrics=["value_gap"])
    assert_same_runs(rivers(), more.sel(agent=["thompson"], run=range(100), t=[9, 300, 700]))
    assert not np.array_equal(rivers()["total_reward"], rivers(seed=1)["total_reward"])


def test_a_fixed_truth_is_its_row_of_each():
    assert_same_runs(rivers(truth=13), rivers(truth="each").sel(truth=["13"]))


def test_several_devices(tmp_path):
    changes = ["--set", "runs=50", "--set", "steps=200", "--no-plot", "--quiet"]
    for number in "13":
        arguments = ["run", "--example", "needle", "--out", tmp_path / number, *changes]
        done = in_subprocess(*arguments, env=os.environ | {"JAX_NUM_CPU_DEVICES": number})
        assert done.returncode == 0, done.stderr
    with gril.load(tmp_path / "1") as one, gril.load(tmp_path / "3") as three:
        assert "3 \\u00d7 cpu" in three.attrs["details"]
        assert_same_runs(one, three)


def test_distinct_devices_as_several_gpus_are():
    text = """
        import jax
        from gril_jax._engine import _stacking

        def totals():
            made, agent = gril.envs.bandits([0.3, 0.6]), gril.agents.Ucb1()
            return gril.simulate(made, agent, steps=30, runs=1000)["total_reward"].values

        alike = totals()
        _stacking.devices = _stacking.devices_for = lambda *_: tuple(jax.devices())
        print(len(set(_stacking.devices())), (alike == totals()).all())
    """
    assert script(text, JAX_NUM_CPU_DEVICES="3") == "3 True\n"


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.numpy_dtype_promotion("strict"),
        jax.disable_jit,
    ],
)
def test_a_users_options_of_jax(setting):
    def study():
        made = gril.envs.random_river_swim(states=2, particles=32, moves=1)
        return gril.simulate(made, Thompson(), discount=Geometric(0.5), steps=12, runs=8)

    usual = study()
    jax.clear_caches()
    with setting():
        assert_same_runs(usual, study())


@pytest.mark.filterwarnings("ignore:.*one arm each")
def test_agents_meet_the_same_truths_and_noise():
    agents = {"informed": Informed(), "random": Random()}
    one_arm = gril.envs.bandits([[0.2], [0.7]])
    result = gril.simulate(one_arm, agents, discount=Geometric(0.9), steps=50, runs=64)
    np.testing.assert_array_equal(*result["total_reward"])
    assert result["total_reward"].sel(t=50).std() > 5


@settings(max_examples=4)
@given(st.integers(0, 1000), st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_a_positive_affine_change_of_the_rewards(seed, scale, shift):
    transitions, rewards = random_mdps(seed, zeros=0)
    run = {"discount": Geometric(0.8), "steps": 60, "runs": 64}
    plain = gril.simulate(gril.envs.mdps(transitions, rewards), Thompson(), **run)
    moved = gril.simulate(gril.envs.mdps(transitions, scale * rewards + shift), Thompson(), **run)
    np.testing.assert_allclose(moved["posterior_truth"], plain["posterior_truth"], atol=1e-12)
    np.testing.assert_allclose(moved["regret"] / scale, plain["regret"], atol=1e-6)
    unmoved = (moved["total_reward"] - shift * moved["t"]) / scale
    np.testing.assert_allclose(unmoved, plain["total_reward"], atol=1e-6)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.permutations(range(3)))
def test_another_order_of_the_members(seed, order):
    (transitions, rewards), prior = random_mdps(seed, zeros=0), np.array([6, 3, 1])
    run = {"discount": Geometric(0.8), "steps": 30, "runs": 8000, "checkpoints": [5]}
    plain = gril.simulate(gril.envs.mdps(transitions, rewards, prior=prior), Thompson(), **run)
    shuffled = gril.envs.mdps(transitions[order], rewards, prior=prior[order])
    other = gril.simulate(shuffled, Thompson(), seed=1, **run)
    for metric in METRICS:
        assert_mean(plain[metric] - other[metric], 0)


@pytest.mark.parametrize("discount", [Geometric(0.9), ExpSqrt()])
def test_compilations_do_not_grow_with_steps(discount):
    def compilations(steps):
        events = []

        def listen(event, *_, **__):
            events.append(event)

        jax.clear_caches()
        jax.monitoring.register_event_duration_secs_listener(listen)
        rivers(Thompson(epoch_length=40), discount=discount, steps=steps, runs=4, checkpoints=None)
        jax.monitoring.unregister_event_duration_listener(listen)
        return events.count("/jax/core/compile/backend_compile_duration")

    assert 0 < compilations(40_000) <= compilations(400) < 15


def test_another_number_of_runs_compiles_nothing(monkeypatch):
    def listen(event, *_, **__):
        events.append(event)

    events = []
    monkeypatch.setattr(_blocks, "_CPU_WIDTH", 4)
    fewer = rivers(runs=4 * len(devices()) + 1, truth=3)
    jax.monitoring.register_event_duration_secs_listener(listen)
    more = rivers(runs=300, truth=3)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert "/jax/core/compile/backend_compile_duration" not in events
    assert_same_runs(fewer, more.sel(run=fewer["run"]))


EDITS = {
    "a mean and the runs": lambda runs, best: gril.simulate(
        gril.envs.bandits([[best, 0.4], [0.4, best]]),
        {"thompson": Thompson(), "beta": gril.agents.BetaThompson()},
        discount=Geometric(0.9),
        steps=50,
        runs=runs,
    ),
    "gamma": lambda runs, gamma: gril.simulate(
        gril.envs.river_swim(members=1, states=3),
        {"psrl": gril.agents.Psrl(), "ucbvi": gril.agents.Ucbvi()},
        discount=Geometric(0.3 + gamma * 0.75),
        steps=50,
        runs=4,
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_compiles_nothing(edit, monkeypatch):
    EDITS[edit](128 * len(devices()), 0.6)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("it compiled"))
    EDITS[edit](3000, 0.9)
    EDITS[edit](20, 0.7)


def test_totals_do_not_drift_and_no_global_option_is_set():
    environments = gril.envs.mdps([[[[1.0], [1.0]]]], [[0, 0.1]])
    result = gril.simulate(environments, Thompson(), discount=Geometric(0.9), steps=1e6, runs=1)
    assert result["total_reward"].sel(t=10**6).item() == pytest.approx(1e5, rel=1e-15)
    assert abs(result["regret"]).max() < 1e-9
    assert not jax.config.jax_enable_x64


def test_the_regret_estimate_is_far_less_noisy():
    result = rivers(discount=Geometric(0.95), steps=10_000, truth=17, runs=400).sel(t=10_000)
    assert result["realised_regret"].var() > 5 * result["regret"].var()
    assert_mean(result["realised_regret"] - result["regret"], 0)
