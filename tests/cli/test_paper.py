import ast
import importlib
from collections import Counter
from itertools import pairwise

import pytest

from gril_jax._experiments import _paper
from gril_jax._experiments._paper import claims, e01_mean, e03_unlocking, e05_sublinear
from gril_jax.agents import Random, Thompson
from tests import oracle


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", _paper.NAMES)
def test_no_claim_fails_in_a_short_run(name, optimised):
    checks = importlib.import_module(f"{_paper.__name__}.{name}").run(True).checks
    assert checks
    assert [check for check in checks if check.verdict == "fails"] == []


def test_a_random_agent_fails_the_main_theorem():
    assert [check.verdict for check in e01_mean.run(True, Random()).checks] == ["fails"] * 3


def test_a_random_agent_fails_sublinear_regret():
    assert e05_sublinear.run(True, {"random": Random()}).verdict == "fails"


def test_an_exploration_that_outlasts_its_epoch_counts_once(optimised):
    # With members 1 to k refuted, those that unlock before step n have posterior
    # (1/(k + 1) − 1/n) / (1 + 1/(k + 1)). Drawing one refutes about all up to the epoch's end.
    law, expected = Counter({0: 1.0}), 0
    for _, end in pairwise(oracle.Weights(lambda t: 0.9**t).resampling_steps(1034)):
        for k, p in list(law.items()):
            drawn = p * (1 - (k + 1) / (end - 1)) / (k + 2)
            law.update({k: -drawn, end - 3: drawn})
            expected += drawn
    _, counts = e03_unlocking.count_explorations({"thompson": Thompson()}, 1000)
    assert counts[0, :, -1].mean() == pytest.approx(expected, abs=0.1)  # 4 standard errors


@pytest.mark.parametrize(
    ("mean", "verdicts"),
    [
        (0, "holds fails fails"),
        (5, "inconclusive inconclusive holds"),
        (7, "fails holds inconclusive"),
    ],
)
def test_verdicts(mean, verdicts):
    found = claims.Estimate(mean, mean - 1, mean + 1)
    checks = (
        claims.below("", found, 5, ""),
        claims.above("", found, 5, ""),
        claims.equal("", found, 5),
    )
    assert [check.verdict for check in checks] == verdicts.split()


def test_the_experiments_use_the_public_api_alone():
    assert len(_paper.NAMES) == 13
    for name in _paper.NAMES:
        nodes = list(ast.walk(ast.parse(_paper._script(name))))
        assert not [x for x in nodes if isinstance(x, ast.Attribute) and x.attr.startswith("_")]
        assert not [x for x in nodes if isinstance(x, ast.ImportFrom) and "gril" in x.module]


def test_the_page_and_an_edited_script(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(_paper, "NAMES", ["e09_doubling"])
    assert "without optimality: holds" in cli("paper", "--quick", "--out", "out").err
    assert "data:image/png" in (tmp_path / "out/paper.html").read_text(encoding="utf-8")
    assert (tmp_path / "out/e09_doubling.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "out/scripts/e09_doubling.py").read_text("utf-8").endswith("main(run)\n")
    (tmp_path / "out/scripts/e09_doubling.py").write_text("mine")
    assert cli("paper", "--quick", "--out", "out").status == 0
    assert (tmp_path / "out/scripts/e09_doubling.py").read_text() == "mine"
