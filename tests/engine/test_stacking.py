"""Stacked agents and points take the steps that they take alone."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax import envs
from gril_jax._cli import app
from gril_jax._compiling import _devices
from gril_jax._engine import _blocks, _stacking
from gril_jax._engine._driver import Engine
from gril_jax._study import _execute
from gril_jax._study._shard_files import ShardFiles
from gril_jax.discounts import ExpSqrt, Geometric
from tests.agents.test_parts import Given
from tests.support import assert_same_runs

USUAL = Geometric(0.8)


@pytest.fixture
def stacked(monkeypatch):
    """Lists each engine's numbers of setups and of strips. No study counts as short."""
    made, plain = [], Engine.__init__

    def listing(self, choices, *more):
        plain(self, choices, *more)
        made.append((len(choices), self._shape.strips))

    monkeypatch.setattr(Engine, "__init__", listing)
    monkeypatch.setattr(_blocks, "_SHORT_STUDY", 0)
    return made


def tilted(members, k):
    return np.exp(k * np.linspace(0, 1, members))


# The class, the k-th agent, and other settings.
CASES = {
    "constants": (envs.one_best_arm, lambda k: ag.Ucb1(constant=0.1 + k), {}),
    "late priors": (
        envs.one_best_arm,
        lambda k: ag.BetaThompson(alpha=1 + k),
        {"feedback": {"delay": 3}},
    ),
    "rivers": (lambda: envs.river_swim(members=20), lambda k: ag.Thompson(prior=tilted(20, k)), {}),
    "epochs": (
        lambda: envs.river_swim(members=20),
        lambda k: ag.Thompson(epoch_length=20 + k),
        {"discount": ExpSqrt()},
    ),
    "schedules": (lambda: envs.chain(members=3), lambda k: ag.Boss(known=2 + k), {}),
    "machines": (lambda: envs.echo(members=3), lambda k: ag.Thompson(prior=tilted(3, k)), {}),
    "drawn mdps": (lambda: envs.random_mdps(3, 2), lambda k: ag.Psrl(concentration=1 + k), {}),
    "each truth": (
        lambda: envs.chain(members=3),
        lambda k: ag.QLearning(rate=0.1 * k),
        {"truth": "each", "runs": 2},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_agents(case, stacked):
    make, agent, settings = CASES[case]
    run = {"discount": USUAL, "steps": 60, "runs": 5, "checkpoints": [7]} | settings
    together = gril.simulate(make(), {str(k): agent(k) for k in range(5)}, **run)
    ((setups, strips),) = stacked
    assert (setups, strips > 1) == (5, True)
    for k in 1, 4:
        assert_same_runs(gril.simulate(make(), agent(k), **run), together.sel(agent=[str(k)]))
    assert not np.array_equal(*together["total_reward"].sel(agent=["1", "4"]))


def test_agents_whose_runs_take_several_turns(stacked):
    made, run = envs.one_best_arm(), {"steps": 30, "runs": 700}
    together = gril.simulate(made, {str(k): ag.Ucb1(constant=k) for k in range(3)}, **run)
    assert stacked == [(3, 1)]
    assert_same_runs(gril.simulate(made, ag.Ucb1(constant=2), **run), together.sel(agent=["2"]))


class Scaled(ag.Actor):
    size: float

    def start(self, percept, key):
        return jnp.float32(1)

    def act(self, memory, t, key):
        return memory * self.size, memory > 3  # which stays float32 only if `size` is weakly typed


class Fixed(ag.Actor):
    action: np.ndarray

    def start(self, percept, key):
        return None

    def act(self, memory, t, key):
        return memory, self.action


def test_a_users_agents(stacked):
    made = envs.bandits([0.0, 1.0])
    agents = {str(x): Given(lambda _, x=x: Scaled(x)) for x in (1.5, 2.0, 4.0)}
    totals = gril.simulate(made, agents, steps=5, runs=2, checkpoints=[])["total_reward"]
    assert (stacked[0][0], totals.mean("run").values.ravel().tolist()) == (3, [2, 3, 4])
    agents = {f"a{x}": Given(lambda _, x=x: Fixed(np.int32(x))) for x in (0, 1, 2)}
    with pytest.raises(gril.InputError, match=r"agents\.a2: it took the action 2"):
        gril.simulate(made, agents, steps=5, runs=2)


SWEEP = """steps = 40
runs = 6
checkpoints = [3, 20]
environments = { kind = "river_swim", members = 4, states = 3 }
discount = { kind = "geometric", gamma = 0.8 }
[agents.thompson]
[agents.q_learning]
[sweep]
"discount.gamma" = %s
"""


def run_sweep(gammas):
    Path("a.toml").write_text(SWEEP % gammas)
    app(["run", "a.toml", "--out", "out", "--no-plot", "--quiet"], standalone_mode=False)


def test_points_also_when_stopped_and_given_more_values(stacked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put, saves = ShardFiles.put, iter(range(99))

    def stopping(self, shard):
        put(self, shard)
        if next(saves) == 8:
            raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(_execute, "SAVE_SECONDS", 0)
        patch.setattr(ShardFiles, "put", stopping)
        run_sweep([0.8, 0.85, 0.9])
    assert {setups for setups, _ in stacked} == {3}
    assert len(list(Path("out").rglob("runs-*.npz"))) == 3
    run_sweep([0.8, 0.85, 0.9, 0.93, 0.95])
    agents = {"thompson": ag.Thompson(), "q_learning": ag.QLearning()}
    run = {"steps": 40, "runs": 6, "checkpoints": [3, 20]}
    for gamma in 0.8, 0.9, 0.95:
        made = envs.river_swim(members=4, states=3)
        alone = gril.simulate(made, agents, discount=Geometric(gamma), **run)
        assert_same_runs(alone, gril.load("out").sel({"discount.gamma": gamma}))


@pytest.mark.parametrize(("agents", "pairs"), [(12, 66), (13, 12)])
def test_many_agents_are_stored_with_their_differences_from_the_first(agents, pairs, tmp_path):
    many = {f"c{k}": ag.Ucb1(constant=k) for k in range(agents)}
    gril.save(gril.simulate(envs.bandits([0.3, 0.6]), many, steps=3, runs=2), tmp_path)
    assert len(pd.read_csv(tmp_path / "differences.csv").groupby(["agent", "baseline"])) == pairs


def test_a_study_too_small_for_a_gpu_runs_on_the_cpu(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind="a GPU")
    plain, asked = _devices.devices, jax.default_device

    def devices():
        return plain() if asked.value == "cpu" else (gpu,)

    monkeypatch.setattr(_devices, "devices", devices)
    monkeypatch.setattr(_stacking, "devices", devices)
    result = gril.simulate(envs.bandits([0.3, 0.6]), ag.Ucb1(), steps=3, runs=16)
    assert json.loads(result.attrs["details"])["device"].endswith("× cpu")
    assert _devices.devices_for(2**14) == (gpu,)
    with asked("gpu"):
        assert _devices.devices_for(16) == (gpu,)


@pytest.mark.parametrize(("device", "words"), [("gpu", "finds no GPU"), ("tpu", "unknown device")])
def test_a_device_that_is_not_there(device, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(envs.bandits([0.3]), ag.Random(), steps=1, device=device)
