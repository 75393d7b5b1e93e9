"""The paper's claims as experiments, and the page that shows them.

Each `eNN_*.py` uses the public API and `claims` alone, so `_script` can make a script of it.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from gril_jax._results._report import embedded, render
from gril_jax._results._storage._folder import claim

PAGE = "paper.html"
NAMES = [found.name for found in pkgutil.iter_modules(__path__) if found.name != "claims"]


def write_paper(out: Path, *, quick: bool, overwrite: bool, done: Callable[[str], None]) -> None:
    """Run every experiment, and write the page, the figures and the scripts into `out`."""
    scripts = {f"{name}.py": _script(name) for name in [*NAMES, "claims"]}
    figures = [f"{name}.{kind}" for name in NAMES for kind in ("png", "pdf")]
    with claim(out, "paper", overwrite=overwrite, names=[PAGE, *figures]) as folder:
        # Users edit the scripts, so they are never replaced, and count as theirs.
        (out / "scripts").mkdir(exist_ok=True)
        for name, text in scripts.items():
            if not (out / "scripts" / name).exists():
                (out / "scripts" / name).write_text(text, encoding="utf-8")
        with folder.staged() as stage:
            sections = []
            for name in NAMES:
                sections.append(section := _section(name, stage, quick))
                done(f"{len(sections):2}. {section['title']}: {section['finding'].verdict}")
            render("paper.html", stage / PAGE, sections=sections, quick=quick)


def _section(name: str, stage: Path, quick: bool) -> dict[str, Any]:
    module = import_module(f"{__name__}.{name}")
    finding = module.run(quick=quick)
    title, _, text = str(module.__doc__).partition("\n\n")
    finding.figure.savefig(stage / f"{name}.png", dpi=200)
    finding.figure.savefig(stage / f"{name}.pdf")
    shown = {"image": embedded(finding.figure), "script": _script(name)}
    return {"name": name, "title": title, "text": text, "finding": finding, **shown}


def _script(name: str) -> str:
    text = (resources.files(__name__) / f"{name}.py").read_text(encoding="utf-8")
    if name != "claims":
        text += '\n\nif __name__ == "__main__":\n    claims.main(run)\n'
    return text.replace(f"from {__name__} import claims", "import claims")
