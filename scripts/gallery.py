"""Write docs/gallery.md, its figures, the tutorial's, and the gridworld's animation.

`python scripts/gallery.py FOLDER` runs each example into FOLDER, unless it is there already.
"""

import io
import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

import gril_jax

DOCS = Path(__file__).parent.parent / "docs"
INTRODUCTION = """# Gallery

Each built-in example, with the command for its figure. `gril run --example NAME --out NAME` runs
one, and `gril examples NAME` prints it to edit. `scripts/gallery.py` makes this page.
"""
OPTIONS = {
    "ten_arms": "--lai-robbins --xscale log",
    "chapelle_li": "--lai-robbins --xscale log",
    "tutorial": "--metric recent_regret",
    "delays": "--against feedback.delay --label feedback.delay=Delay",
    "trial": "--metric wrong_arm --metric regret",
    "bandit": "",
    "needle": "",
    "costly": "",
    "dimension": "--against environments.dimension --xscale log --yscale log",
    "river": "--yscale symlog --xscale log",
    "current": "--against environments",
    "psrl": "--yscale log",
    "deep_sea": "--metric learning_time --against environments.size --xscale log --yscale log",
    "lakes": "",
    "rivals": "",
    "gridworld": "--metric total_reward",
    "echo": "--metric value_gap",
    "unlocking": "",
    "tiger": "--metric value_gap",
    "heaven_hell": "",
    "contexts": "--yscale log",
    "domains": "--metric total_reward",
    "aixi": "--metric total_reward --metric states_visited",
}


def gril(*arguments: object) -> str:
    command = [sys.executable, "-m", "gril_jax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def section(name: str, options: str, folder: Path) -> str:
    image = DOCS / "gallery" / f"{name}.png"
    if not (folder / name).exists():
        gril("run", "--example", name, "--out", folder / name)
    gril("plot", folder / name, "--out", image, "--overwrite", *shlex.split(options))
    with Image.open(io.BytesIO(image.read_bytes())) as large:  # to keep the repository small
        large.convert("RGB").reduce(3).quantize(128, Image.Quantize.FASTOCTREE).save(image)
    comments = itertools.takewhile(lambda x: x.startswith("#"), gril("examples", name).splitlines())
    about = "\n".join(line.removeprefix("# ") for line in comments)
    command = f"gril plot {name} {options}".strip()
    return f"## {name}\n\n{about}\n\n`{command}`\n\n![The figure of {name}](gallery/{name}.png)\n"


def draw_tutorial() -> None:
    """Its own code writes the figures, and prints the numbers that the page quotes."""
    blocks = re.findall(
        r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL
    )
    subprocess.run([sys.executable, "-c", "".join(blocks)], cwd=DOCS / "tutorial", check=True)


def film_gridworld() -> None:
    maze, agent = gril_jax.envs.gridworld(), gril_jax.agents.Thompson()
    discount = gril_jax.discounts.Geometric(0.8)
    steps = gril_jax.trace(maze, agent, discount=discount, steps=90, run=26, repeats=0)
    gril_jax.animate(steps).save(DOCS / "gridworld.gif", dpi=75)


if __name__ == "__main__":
    draw_tutorial()
    film_gridworld()
    sections = [section(name, options, Path(sys.argv[1])) for name, options in OPTIONS.items()]
    (DOCS / "gallery.md").write_text("\n".join([INTRODUCTION, *sections]), encoding="utf-8")
