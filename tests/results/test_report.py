import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax._results._dataset import FORMAT_VERSION, metrics_of
from gril_jax._results._report import write_report

STORED = Path(__file__).parent / "stored"
LABEL, NAME = "<script>document.write(6 * 7)</script>", "=1+$x$</td>"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    made = gril.envs.bandits([[0.2, 0.8], [0.8, 0.2]], names=[NAME, "other"])
    agents = {LABEL: gril.agents.Random(), "twin": gril.agents.Random()}
    folder = tmp_path_factory.mktemp("report")
    gril.save(gril.simulate(made, agents, steps=30, runs=20, truth="each"), folder)
    return write_report(folder)


def test_the_page_is_whole_and_keeps_text_as_text(page):
    text = page.read_text(encoding="utf-8")
    assert "<script" not in text
    assert "&lt;script&gt;" in text
    assert text.count("src=") == text.count('src="data:image/png') == 2
    assert f"'{NAME}" in pd.read_csv(page.with_name("summary.csv"))["truth"].tolist()


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_in_a_browser(page, tmp_path):
    flags = (
        "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<td>&lt;script&gt;document.write(6 * 7)&lt;/script&gt;</td>" in shown
    assert "<td>=1+$x$&lt;/td&gt;</td>" in shown
    for title in ("Paired differences", "Quantiles over the runs", "Provenance"):
        assert f"<h3>{title}</h3>" in shown


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_result_of_each_format_opens_whole(version, tmp_path):
    folder = Path(shutil.copytree(STORED / f"format-{version}", tmp_path / "copy"))
    with gril.load(folder) as result:
        written = pd.read_csv(folder / "summary.csv", dtype={"truth": str})
        written = written.fillna({"worst_truth": ""})
        same = written.columns.drop(["low", "high"])  # which were Student's
        pd.testing.assert_frame_equal(
            gril.summarise(result)[same], written[same], check_dtype=False
        )
        assert {"regret", "value_gap", "posterior_truth"} <= set(metrics_of(result))
        np.testing.assert_array_equal(result["environments_means"], [[0.2, 0.8], [0.7, 0.4]])
        np.testing.assert_array_equal(result["member"], [[0] * 4, [1] * 4])
        assert json.loads(result.attrs["details"])["bounds"]["planning"] < 1e-9
        gril.save(result, tmp_path / "again")
    assert "left" in write_report(folder).read_text(encoding="utf-8")
