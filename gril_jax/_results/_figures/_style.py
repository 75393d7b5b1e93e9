"""The look that all figures share where the user's style leaves it open, and files for print."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.rcsetup import cycler

from gril_jax._base import _checks
from gril_jax._base._errors import InputError, shown
from gril_jax._base._files import write_whole
from gril_jax._results._tables import latex

# Okabe and Ito's, and five more that stay at least as far apart (16 in CIELAB) under simulated
# protanopia, deuteranopia and tritanopia. Dashes serve in greyscale.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
COLOURS += ["#9988FF", "#663311", "#AACC77", "#444455", "#DDBBBB"]
DASHES: list[Any] = ["-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 3))]
MORE_DASHES = [(0, (10, 2)), (0, (1, 3)), (0, (5, 1.5, 1, 1.5, 1, 1.5))]  # for an agent's variants
_HOUSE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.figsize": (5.5, 3.6),  # inches: the text width of a one-column paper
    "legend.fontsize": "small",
    "legend.frameon": False,
    "lines.markersize": 3,
}


def is_default(setting: Any) -> bool:
    return bool(mpl.rcParams[setting] == mpl.rcParamsDefault[setting])


@contextmanager
def house_style() -> Iterator[None]:
    """Not `rc_context`, which would also undo what a notebook's back end sets as it is loaded."""
    ours = {key: x for key, x in _HOUSE.items() if is_default(key)}
    mpl.rcParams.update(ours)
    try:
        yield
    finally:
        untouched = (key for key, x in mpl.RcParams(ours).items() if mpl.rcParams[key] == x)
        mpl.rcParams.update({key: mpl.rcParamsDefault[key] for key in untouched})


class ShownOnce(Figure):
    """A notebook shows a cell's value, and then each figure that pyplot still holds."""

    def _repr_html_(self) -> Any:
        if "inline" in mpl.get_backend():
            import_module("matplotlib.pyplot").close(self)
        return super()._repr_html_()


class AgentStyles(NamedTuple):
    """Each agent's colour, dashes and name. They follow the study's order, in any selection."""

    agents: list[str]
    labels: Mapping[str, str] = {}
    colours: Mapping[str, Any] = {}

    @classmethod
    def of(
        cls, agents: list[str], labels: Mapping[str, str], colours: Mapping[str, Any] | None
    ) -> "AgentStyles":
        if not isinstance(colours, Mapping | None):
            raise InputError(f"colors is {shown(colours)}; it must be a dict of colours by agent")
        for agent, colour in (colours or {}).items():
            _checks.choice("agent in colors", agent, agents)
            if not is_color_like(colour):
                raise InputError(f"colors[{agent!r}] is {shown(colour)}, which is not a colour")
        for agent, label in () if mpl.rcParams["text.usetex"] else labels.items():
            try:
                if (label.count("$") - label.count(r"\$")) % 2 == 0:  # else it is shown as typed
                    MathTextParser("path").parse(label)
            except ValueError as error:
                cause = str(error).splitlines()[-1]
                raise InputError(f"the maths in labels[{agent!r}] is wrong: {cause}") from None
        return cls(agents, labels, colours or {})

    def pen(self, agent: str) -> dict[str, Any]:
        own = {"color": self.colours[agent]} if agent in self.colours else {}
        return nth_pen(self.agents.index(agent)) | own

    def name(self, agent: str) -> str:
        """The agent's name in a legend, escaped for matplotlib."""
        return self.labels.get(agent) or escaped(short_labels(self.agents)[agent])


def nth_pen(number: int) -> dict[str, Any]:
    cycle = list(mpl.rcParams["axes.prop_cycle"])
    return {"color": "k", "linestyle": DASHES[number % len(DASHES)]} | cycle[number % len(cycle)]


def escaped(text: str) -> str:
    """What matplotlib shows as `text`, with no maths."""
    return latex(text) if mpl.rcParams["text.usetex"] else text.replace("$", r"\$")


def shortened(label: str, most: int = 40) -> str:
    return label if len(label) <= most else f"{label[: most - 1]}…"


def name_ticks(axis: Axis, names: Sequence[Any] | np.ndarray, most: int = 16) -> None:
    """Name the places 0, 1, and so on, or an even selection of `most` of them."""
    places = range(0, len(names), math.ceil(len(names) / most))
    texts = [shortened(str(names[place]), 16) for place in places]
    is_crowded = axis.axis_name == "x" and sum(map(len, texts)) > 48  # type: ignore[attr-defined]
    size = 6 if len(texts) >= 16 else 7 if len(texts) > 5 else 9
    axis.set_ticks(places, texts, parse_math=False, fontsize=size, rotation=90 * is_crowded)


def short_labels(values: Iterable[Any], most: int = 40) -> dict[Any, str]:
    """A short text for each value. They are numbered if cutting them makes two alike."""
    texts = {value: shortened(str(value), most) for value in values}
    if len(set(texts.values())) == len(texts):
        return texts
    return {x: shortened(f"({i}) {x}", most) for i, x in enumerate(texts, 1)}


_MAKER = "gril plot"
_METADATA: dict[str, dict[str, str | None]] = {  # with no date, so one figure gives one file
    ".pdf": {"Creator": _MAKER, "CreationDate": None},
    ".png": {"Software": _MAKER},
    ".svg": {"Creator": _MAKER, "Date": None},
}
# TrueType, since many publishers refuse Type 3 fonts. A tight box would change the width.
_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42, "savefig.bbox": "standard", "svg.hashsalt": _MAKER}


def check_figure_path(path: Path, overwrite: bool) -> None:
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
    if style not in [*mpl.style.available, "default", None] and not Path(str(style)).is_file():
        raise InputError(f"the style {shown(style)} is neither one of matplotlib's nor a file")
    with mpl.style.context(style or {}):
        yield


def write_figure(figure: Figure, path: Path) -> None:
    suffix, dpi = path.suffix.lower(), 300 if is_default("savefig.dpi") else None
    with mpl.rc_context(_SETTINGS), io.BytesIO() as drawn:  # first, since drawing is the slow part
        figure.savefig(drawn, format=suffix[1:], dpi=dpi, metadata=_METADATA[suffix])
        write_whole(path, drawn.getvalue())
