"""Gymnasium in both directions."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import gril_jax as gril
from gril_jax.discounts import Geometric
from gril_jax.gym import RecordRegret
from tests.support import assert_same_runs

CLASSES = {
    "mdps": gril.envs.standard_river_swim(episode_length=4),
    "machines": gril.envs.unlocking(),
    "pomdps": gril.envs.tiger(members=2, rewards_seen=False),
    "family": gril.envs.random_bandits(3),
}


class Alternating(gril.agents.Agent, gril.agents.Actor):
    def prepare(self, problem):
        return self

    def start(self, percept, key):
        return None

    def act(self, memory, t, key):
        return None, t % 3 // 2


@pytest.mark.parametrize("form", CLASSES)
def test_an_outside_agent_gets_the_runs_that_it_would_get_inside(form):
    env = gymnasium.make("gril_jax/Member-v0", environments=CLASSES[form], steps=6)
    check_env(env.unwrapped)
    env, totals = RecordRegret(env), []
    for run in range(5):
        env.reset(seed=None if run else 7)
        steps = [env.step(t % 3 // 2) for t in range(1, 7)]
        assert [step[3] for step in steps] == [False] * 5 + [True]
        totals.append(sum(step[1] for step in steps))
    inside = gril.simulate(CLASSES[form], Alternating(), steps=6, runs=5, seed=7)
    assert_same_runs(env.result(), inside, ["regret", "realised_regret"])
    np.testing.assert_allclose(totals, inside["total_reward"][0, 0, :, -1] * (form != "pomdps"))
    assert set(gril.summarise(env.result("mine"))["agent"]) == {"mine"}


@pytest.mark.parametrize(("id", "gamma"), [("FrozenLake-v1", 0.95), ("CliffWalking-v1", 0.9)])
def test_the_absorbing_value_is_gymnasiums_own(id, gamma, x64):
    env = gymnasium.make(id).unwrapped
    value = np.zeros(len(env.P))
    for _ in range(600):
        backups = (
            [
                sum(p * (r + gamma * value[s] * (not end)) for p, s, r, end in row)
                for row in rows.values()
            ]
            for rows in env.P.values()
        )
        value = np.max(list(backups), axis=1)
    start = env.reset(seed=0)[0]
    problem = gril.agents.Problem(
        gril.envs.gymnasium(id, on_termination="absorb"), Geometric(gamma), 1
    )
    plan, _ = problem.plan.window(1)
    assert plan.value(start, 1)[0] / (1 - gamma) == pytest.approx(value[start], rel=1e-9)

    policy, returns = [int(plan.action(0, s, 1)) for s in env.P], np.zeros(1500)
    for i in range(len(returns)):
        state, end, weight = env.reset()[0], False, 1
        while not end:
            state, reward, end, _, _ = env.step(policy[state])
            returns[i], weight = returns[i] + weight * reward, weight * gamma
    assert abs(returns.mean() - value[start]) < 4 * returns.std() / np.sqrt(len(returns)) + 1e-9


def test_restarting_pays_for_every_crossing():
    lake = gril.envs.gymnasium("FrozenLake-v1", [{"desc": ["SFG"], "is_slippery": False}])
    result = gril.simulate(lake, gril.agents.Informed(), discount=Geometric(0.9), steps=10, runs=1)
    assert result["total_reward"].sel(t=10) == 5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("CartPole-v1",), "no transition table"),
        (("FrozenLak-v1",), "cannot make"),
        (("FrozenLake-v1", [{"dsc": 1}]), r"members\[0\]: Gymnasium cannot make"),
        (("FrozenLake-v1", [{}, {"map_name": "8x8"}]), r"members\[1\]: its states"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(gril.InputError, match=words):
        gril.envs.gymnasium(*arguments)


def test_without_the_extras_the_errors_say_how_to_install_them():
    script = """
import sys
import pytest
sys.modules["gymnasium"] = sys.modules["distributed"] = None
import gril_jax as gril
for extra, use in [
    ("gymnasium", lambda: gril.gym),
    ("gymnasium", lambda: gril.envs.gymnasium("FrozenLake-v1")),
    ("dask", lambda: gril.simulate(gril.envs.trap(), gril.agents.Random(), steps=1, workers=2)),
]:
    with pytest.raises(gril.InputError, match=f"pip install .*{extra}"):
        use()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_random_map_follows_the_seed():
    def lakes(**seed):
        return gril.envs.gymnasium("FrozenLake-v1", [{"map_name": None}] * 2, **seed).form.probs

    np.testing.assert_array_equal(lakes(), lakes(seed=0))
    assert not np.array_equal(lakes(), lakes(seed=1))
    assert not np.array_equal(*lakes())


@pytest.mark.parametrize("start", [0, 1, [0.5, 0.5]])
def test_gymnasiums_check_passes_where_no_two_states_share_an_action(start):
    swap = np.repeat([[[0, 1]], [[1, 0]]], 2, axis=1)[None]
    made = gril.envs.mdps(swap, [[1, 2], [3, 4]], allowed=np.eye(2), start=start)
    env = gymnasium.make("gril_jax/Member-v0", environments=made, steps=6).unwrapped
    check_env(env)
    env.reset(seed=0)
    for _ in range(5):
        env.step(env.action_space.sample())
    early = env.action_space.sample()
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step(early)
    assert (reward, terminated, info["forbidden"]) == (0, True, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1 - early)
