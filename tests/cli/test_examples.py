"""The examples take the very steps that this version took when it was released.

A change that moves one of these numbers alters trajectories, and must raise `__version__`.
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w

import gril_jax as gril
from gril_jax._experiments._file import example_names

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())
SINGLE = {"dimension"}  # whose rewards have noise in float32, which processors round apart


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("name", example_names())
def test_an_example_runs_and_takes_the_same_steps(name, cli, request):
    """Pinned is each agent's total reward in six runs of 150 steps, summed over the truths."""
    if name in ("rivals", "gridworld", "heaven_hell", "aixi"):  # whose time goes on searching
        request.getfixturevalue("optimised")
    assert name in cli("examples").out
    Path("mine.toml").write_text(cli("examples", name).out, encoding="utf-8")
    assert cli("check", "mine.toml").status == 0
    sizes = ["--set", "runs=6", "--set", "steps=150", "--set", "checkpoints=[]"]
    table, source = tomllib.loads(Path("mine.toml").read_text("utf-8")), ["--example", name]
    if "sweep" in table:  # one point is run, since each compiles afresh
        swept = pd.json_normalize(table["sweep"]).iloc[0].items()
        table["sweep"], source = {key: values[-1:] for key, values in swept}, [f"{name}.toml"]
        Path(*source).write_text(tomli_w.dumps(table), encoding="utf-8")
    done = cli("run", *source, *sizes, "--no-plot")
    assert done.status == 0, done.err
    assert "steps/s" in done.err
    assert "regret" in done.out
    file = max(Path("results").glob(f"{name}-*/**/result.nc"))  # of a sweep, one point's
    with gril.load(file) as result:
        assert result["agent"].values.tolist() == list(PINNED[name])
        totals = result["total_reward"].sel(t=150).sum("truth")
        np.testing.assert_allclose(
            totals, list(PINNED[name].values()), rtol=1e-5 if name in SINGLE else 1e-7, atol=1e-7
        )
