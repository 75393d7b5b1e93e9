"""The Python in the README and the docs runs as it stands."""

import re
from dataclasses import fields
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gril_jax as gril
from gril_jax._cli import app
from gril_jax._experiments._build import AGENTS
from gril_jax._experiments._file import example_names

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.name == "sweeps.md":
        Path("study.toml").write_text(blocks(page, "toml")[0], encoding="utf-8")
        app(["run", "study.toml", "--out", "study", "--no-plot"], standalone_mode=False)
    names = {"__name__": "docs"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    assert "gril" in names
    if page.name == "tutorial.md":  # it quotes what it prints
        text = page.read_text(encoding="utf-8")
        assert [line for line in capsys.readouterr().out.splitlines() if line not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_agents_has_every_kind_and_key():
    page = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8")
    words = {*AGENTS, *(field.name for kind in AGENTS.values() for field in fields(kind))}
    assert sorted(word for word in words if f"`{word}" not in page) == []


def test_the_gallery_has_every_example():
    page = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^## (\w+)$", page, re.MULTILINE)) == sorted(example_names())


def test_the_version_is_the_same_everywhere():
    assert f"\nversion: {gril.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {gril.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
