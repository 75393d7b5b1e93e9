"""The manual's plain Algorithm 1 shares no code with the engine, and has the same regret."""

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from tests.test_docs import ROOT, blocks

SOURCE = blocks(ROOT / "docs" / "algorithm.md", "python")[0]
SIZES = {"truth": 0, "steps": 12, "runs": 40_000}


def errors_apart(source):
    """Only trying the second arm tells the members apart, so each epoch's length shows."""
    pays = np.array([[0.5, 0.05], [0.5, 0.95]])  # by member and arm: the chance of state 1
    moves = np.stack([1 - pays, pays], axis=-1)[:, None].repeat(2, axis=1)
    rewards = np.array([[0.0, 0.0], [1.0, 1.0]])
    names = {}
    exec(source, names)
    plain = np.asarray(names["regrets"](jnp.array(moves), jnp.array(rewards), 0.6, **SIZES))
    made, discount = gril.envs.mdps(moves, rewards), gril.discounts.Geometric(0.6)
    result = gril.simulate(made, gril.agents.Thompson(), discount=discount, **SIZES)
    ours = result["realised_regret"].sel(t=12).to_numpy()
    return abs(plain.mean() - ours.mean()) / np.sqrt((plain.var() + ours.var()) / SIZES["runs"])


def test_its_regret_is_that_of_simulate():
    assert errors_apart(SOURCE) < 4


@pytest.mark.parametrize("length", ["horizon - 1", "horizon + 1"])
def test_the_comparison_sees_an_epoch_that_is_one_step_off(length):
    assert errors_apart(SOURCE.replace("min(horizon,", f"min({length},")) > 8
