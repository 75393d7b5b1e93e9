"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

import gril_jax


def render(template: str, path: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gril_jax._results._figures"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = environment.get_template(template).render(version=gril_jax.__version__, **values)
    path.write_text(text, encoding="utf-8")


def embedded(figure: Figure) -> str:
    """The figure as the address of an image, at twice its size on the page."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=160)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
