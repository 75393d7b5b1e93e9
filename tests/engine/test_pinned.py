"""The examples take the very steps that version 0.1.0 took.

A change that moves one of these numbers alters trajectories, and must raise `__version__`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from gril_jax._experiments._file import example_names, example_path, read_table
from gril_jax._experiments._sweep import Sweep
from gril_jax._study._execute import complete, prepare
from gril_jax._study._pool import Pool

PINNED = Path(__file__).with_name("pinned.json")


def totals(name):
    """Each agent's total reward in six runs of 150 steps, summed over the truths."""
    path = example_path(name)
    table = read_table(path, ["steps=150", "runs=6", "checkpoints=[]", "metrics=[]"])
    result = complete(prepare(Sweep.of(table, path.parent).experiment({})), Pool())
    last = result["total_reward"].sel(t=150).sum("truth").round(8)
    return dict(zip(result["agent"].values, last.values.tolist(), strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", example_names())
def test_an_example_takes_the_same_steps(name):
    found, pinned = totals(name), json.loads(PINNED.read_text())[name]
    assert list(found) == list(pinned)
    for agent in pinned:
        np.testing.assert_allclose(found[agent], pinned[agent], atol=1e-7, err_msg=agent)
