"""What earlier versions stored reads as what this one stores."""

import json
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

import gril_jax as gril
from gril_jax._results._storage._sweeps import read_sweep

STORED = Path(__file__).with_name("stored")
FILES = sorted(STORED.rglob("result.nc"))
# As version 0.2.0 worded it.
RARE = (
    "outcomes of probability down to 1e-09 are too rare for this study to meet, yet they may move "
    "the totals. The intervals leave them out, and cannot be trusted"
)


def details_of(result):
    return json.loads(result.attrs["details"])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_an_old_result_gains_every_detail_and_changes_none(file, trio):
    with gril.load(file) as result, xr.open_dataset(file, engine="h5netcdf") as raw:
        details = details_of(result)
        assert details.keys() >= details_of(trio).keys() - {"prior"}
        assert details.items() >= details_of(raw).items()
        described = {column["name"] for column in details["metrics"]}
        assert described == {name for name in raw.data_vars if {"run", "t"} <= {*raw[name].dims}}
        assert result.equals(raw)
        assert gril.summarise(raw).equals(gril.summarise(result))


@pytest.mark.parametrize("name", ["format-1", "result-0.6", "result-0.8"])
def test_a_stored_result_gives_the_means_that_were_written_beside_it(name):
    shared = ["agent", "metric", "t", "mean", "stderr", "runs"]
    with gril.load(STORED / name) as result:
        found, written = gril.summarise(result), pd.read_csv(STORED / name / "summary.csv")
    pd.testing.assert_frame_equal(found[shared], written[shared], check_dtype=False)


def doubts(result, **changes):
    changed = result.assign_attrs(details=json.dumps(details_of(result) | changes))
    return gril.summarise(changed).query("metric == 'total_reward'")["doubtful"].tolist()


def test_an_old_sentence_gets_its_kind_and_its_agent():
    file = next(STORED.glob("sweep-0.2/means-two-arms-*/result.nc"))
    with xr.open_dataset(file, engine="h5netcdf") as raw:
        assert all(doubts(raw, notices=[f"agents.ucb1: {RARE}"]))
        assert doubts(raw, notices=[f"agents.other: {RARE}"]) == doubts(raw)


def test_a_notices_kind_decides_and_its_words_do_not(trio):
    agent = trio["agent"].to_numpy()[0]
    one = trio.sel(agent=[agent])
    words = {"kind": "metric", "text": RARE, "agent": agent}
    assert not all(doubts(one))
    assert doubts(one, notices=[f"agents.{agent}: {RARE}"], notice_records=[words]) == doubts(one)
    assert all(doubts(one, notice_records=[words | {"kind": "rare_outcomes", "text": ""}]))


def test_the_index_of_a_sweep_from_before_it_held_an_identity():
    assert read_sweep(STORED / "sweep-0.1").identity is None
    manifest = json.loads((STORED / "sweep-0.2/gril.json").read_text())
    assert read_sweep(STORED / "sweep-0.2").identity == manifest["digest"]
