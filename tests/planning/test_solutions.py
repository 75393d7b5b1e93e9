"""What `solve` hands over."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from tests.support import random_mdps

ALLOWED = np.array([[False, True], [True, True], [True, False]])


@pytest.mark.parametrize(("horizon", "length"), [(None, None), (4, None), (None, 2)])
def test_an_mdps_policy_and_q(horizon, length, tmp_path):
    transitions, rewards = random_mdps(1)
    made = gril.envs.mdps(
        transitions, rewards, allowed=ALLOWED, episode_length=length, names=[*"abc"]
    )
    value, exact = np.zeros(3), []
    for t in range(horizon or 400, 0, -1):
        later = value[0] if length and t % length == 0 else value
        exact.insert(
            0, np.where(ALLOWED, np.sum(transitions[1] * (rewards[0] + 0.9 * later), -1), -np.inf)
        )
        value = exact[0].max(axis=-1)
    exact = np.array(exact[: horizon or length]) if horizon or length else exact[0]
    found = pickle.loads(
        pickle.dumps(gril.planning.solve(made, member="b", discount=0.9, horizon=horizon))
    )
    lower, upper = found.lower, found.upper
    assert lower - 1e-10 <= value[0] <= upper + 1e-10 < lower + 1e-8
    np.testing.assert_allclose(found.q, exact)
    np.testing.assert_array_equal(found.policy, exact.argmax(axis=-1))
    gril.save(found, tmp_path / "plan.csv")
    table = pd.read_csv(tmp_path / "plan.csv")
    np.testing.assert_allclose(table["q"], exact[np.isfinite(exact)])
    np.testing.assert_array_equal(table.query("chosen")["action"], found.policy.ravel())
    with pytest.raises(gril.InputError, match="exists"):
        gril.save(found, tmp_path / "plan.csv")
    with pytest.raises(gril.InputError, match="choose one with member"):
        gril.planning.solve(made, discount=0.9)


def test_a_pomdps_alpha_vectors(tmp_path):
    transitions = np.stack([np.eye(2), *[np.full((2, 2), 0.5)] * 2], axis=1)
    hearing = [[[0.85, 0.15], [0.15, 0.85]], *[np.full((2, 2), 0.5)] * 2]
    rewards = [[[-1, -100, 10], [-1, 10, -100]]]
    tiger = gril.envs.pomdps([transitions], [hearing], rewards, rewards_seen=False)
    found = gril.planning.solve(tiger, discount=0.95)
    gril.save(found, tmp_path / "tiger.alpha")
    blocks = [x.split() for x in (tmp_path / "tiger.alpha").read_text().strip().split("\n\n")]
    actions, alphas = np.array(blocks, float)[:, 0], np.array(blocks, float)[:, 1:]
    np.testing.assert_array_equal(alphas, found.alphas)
    values = alphas @ [[0.5, 1], [0.5, 0]]
    np.testing.assert_allclose(values.max(axis=0), [19.3713, 10 + 0.95 * 19.3713], atol=2e-3)
    assert actions[values.argmax(axis=0)].tolist() == [0, 2]
