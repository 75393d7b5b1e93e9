import io
import itertools

import pytest

import gril_jax as gril
from gril_jax._base import _progress


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("long", [0, 1e6])
def test_progress_shows_on_long_work_in_a_terminal(watched, wanted, long, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: watched
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(_progress, "_DELAY", long)
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)  # so that each update shows
    arms = gril.envs.bandits([[0.2, 0.5]])
    gril.simulate(arms, gril.agents.Random(), steps=10, runs=100, progress=wanted)
    if watched and wanted and not long:
        assert "100% of 1.00k steps" in stream.getvalue()
    else:
        assert not stream.getvalue()
