"""Figures as files that a publisher takes, and in self-contained HTML pages."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.figure import Figure

import gril_jax
from gril_jax._core._errors import InputError, shown
from gril_jax._core._files import atomic
from gril_jax._results._figures._style import is_default

_MAKER = "gril plot"
_METADATA: dict[str, dict[str, str | None]] = {  # with no date, so one figure gives one file
    ".pdf": {"Creator": _MAKER, "CreationDate": None},
    ".png": {"Software": _MAKER},
    ".svg": {"Creator": _MAKER, "Date": None},
}
# TrueType, since many publishers refuse Type 3 fonts. A tight box would change the width.
_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42, "savefig.bbox": "standard", "svg.hashsalt": _MAKER}


def check_place(path: Path, overwrite: bool) -> None:
    """Only a figure that `write_figure` made is replaced without `overwrite`."""
    if path.suffix.lower() not in _METADATA:
        raise InputError(f"{path} must end in one of {', '.join(_METADATA)}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists() and not overwrite:
        content = path.read_bytes()  # the metadata come first, or in a PDF's last object
        if _MAKER.encode() not in content[:1024] + content.rpartition(b" 0 obj")[2][:256]:
            raise InputError(
                f"{path} exists, and is not from {_MAKER}; replace it with --overwrite"
            )


@contextmanager
def styled(style: str | None) -> Iterator[None]:
    """Draw with no window, in a matplotlib style."""
    mpl.use("agg")
    if (
        style is not None
        and style not in [*plt.style.available, "default"]
        and not Path(style).is_file()
    ):
        raise InputError(f"the style {shown(style)} is neither one of matplotlib's nor a file")
    with plt.style.context(style or {}):
        yield


def write_figure(figure: Figure, path: Path) -> None:
    suffix, dpi = path.suffix.lower(), 300 if is_default("savefig.dpi") else None
    path.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context(_SETTINGS), io.BytesIO() as drawn:  # first, since drawing is the slow part
        figure.savefig(drawn, format=suffix[1:], dpi=dpi, metadata=_METADATA[suffix])
        with atomic(path) as partial:
            partial.write_bytes(drawn.getvalue())
    plt.close(figure)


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
