import numpy as np
import pytest

from gril_jax import envs
from gril_jax.planning._recursion import Recursion
from gril_jax.planning._tabular._comparator import optimum
from tests import oracle
from tests.support import random_machines, random_mdps

pytestmark = pytest.mark.usefixtures("x64")


def totals(environments, checkpoints):
    return optimum(environments.form, np.arange(len(environments)), np.array(checkpoints)).total


@pytest.mark.parametrize("zeros", [0, 0.5, 1])  # with 1, members are periodic or have traps
def test_matches_the_plain_recursion(zeros):
    transitions, rewards = random_mdps(3, members=24, states=5, zeros=zeros)
    start, checkpoints = np.array([0.5, 0, 0.2, 0, 0.3]), [1, 2, 3, 50, 777, 5001]
    value, exact = np.zeros((24, 5)), []
    for t in range(1, checkpoints[-1] + 1):
        value = (transitions * (rewards + value[:, None, None])).sum(axis=-1).max(axis=-1)
        exact += [value @ start] * (t in checkpoints)
    found = totals(envs.mdps(transitions, rewards, start=start), checkpoints)
    np.testing.assert_allclose(found, exact, rtol=1e-11, atol=1e-11)


def test_an_action_that_wins_only_after_a_long_time():
    # Take 1,000 now and then 0.5 a step, or nothing now and then 0.501 a step.
    transitions = np.eye(3)[[[1, 2], [1, 1], [2, 2]]][None]
    made = envs.mdps(transitions, [[1000, 0], [0.5, 0.5], [0.501, 0.501]])
    t = np.array([100, 999_000, 1_001_000, 10**9])
    exact = np.maximum(1000 + 0.5 * (t - 1), 0.501 * (t - 1))
    np.testing.assert_allclose(totals(made, t)[:, 0], exact, rtol=1e-12)


@pytest.mark.parametrize("period", [2, 7, 11])
def test_a_cycle_over_a_billion_steps(period):
    transitions = np.roll(np.eye(period), 1, axis=1)[None, :, None]
    made = envs.mdps(transitions, 0.1 * np.eye(period, 1))
    t = np.array([10**9 - 1, 10**9])
    np.testing.assert_allclose(totals(made, t)[:, 0], 0.1 * np.ceil(t / period), rtol=1e-11)


def test_phases_need_a_sweep_for_each_checkpoint():
    arrays, members = random_machines(1, switch_at=((2, 90), (40, 41), (1, 10**12)))
    checkpoints = [1, 2, 39, 40, 41, 89, 90, 150]
    exact = [[oracle.optimum(member, t) for member in members] for t in checkpoints]
    np.testing.assert_allclose(totals(envs.machines(**arrays), checkpoints), exact, atol=1e-10)


def test_slow_members_do_not_hold_the_others_back(monkeypatch):
    made, checkpoints = envs.river_swim(members=16, states=30), [10, 2000, 20_000]
    form, value, exact = made.form, np.zeros((16, 30)), []
    for t in range(1, checkpoints[-1] + 1):
        value = np.sum(
            form.probs[:, 0] * (form.reward[0] + value[:, form.next_state[0, 0]]), -1
        ).max(-1)
        exact += [value[:, 0]] * (t in checkpoints)
    work, together = [], Recursion._repeat_all

    def counted(self, members, value, steps):
        work.append(len(members) * steps)
        return together(self, members, value, steps)

    monkeypatch.setattr(Recursion, "_repeat_all", counted)
    np.testing.assert_allclose(totals(made, checkpoints), exact, rtol=1e-10)
    assert sum(work) < 0.6 * 16 * checkpoints[-1]
