"""`animate`: a trace as a film, with the panels of its still picture."""

import base64
import html
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from gril_jax._base import _checks
from gril_jax._base._errors import InputError, shown
from gril_jax._base._files import write_whole
from gril_jax._base._progress import is_watched, progress_bar
from gril_jax._results import _dataset
from gril_jax._results._figures import _graphs
from gril_jax._results._figures._pages import page
from gril_jax._results._figures._scenes import draw_scene, sketch_in
from gril_jax._results._figures._style import house_style, shortened
from gril_jax._results._figures._traces import Panels, label_of, title_of

ENDINGS = (".html", ".gif")
_MAKER = "gril animate"
_MILLISECONDS, _DOTS = 150, 90  # of a frame, and to an inch
_SCENE, _WIDEST_SCENE, _PANELS = 4.4, 8.0, 5.6  # inches of width


def animate(trace: xr.Dataset, *, agent: str | None = None) -> "RunAnimation":
    """Play a run: the truth with the agent in it, beside the posterior, the draws and the regret.

    A notebook shows it with a slider. Its `save` writes such a page as .html, which needs no
    network, or a .gif. A long run is thinned to 200 frames.

    Args:
        trace: what `trace` returned.
        agent: which of the trace's agents; by default the first.
    """
    if not _dataset.is_trace(trace):
        raise InputError(f"it is {shown(trace)}; animate needs what gril.trace returns")
    trace = trace if "agent" in trace.dims else trace.expand_dims("agent")
    agents = trace["agent"].to_numpy().tolist()
    run = trace.sel(agent=agents[0] if agent is None else _checks.choice("agent", agent, agents))
    title = f"{shortened(str(run['agent'].item()))}. {title_of(run)}"
    with house_style():
        show = _lay_out(figure := Figure(dpi=_DOTS), run, title)
    return RunAnimation(figure, show, run["t"].to_numpy(), title)


def _lay_out(figure: Figure, run: xr.Dataset, title: str) -> Callable[[int], None]:
    """Draw the whole run. Returns what shows only its steps up to the one in a given place."""
    sketch, panels = sketch_in(run), Panels.of(run)
    heights = [0.8 * x for x in panels.heights.values()]
    height = max(sum(heights), 3.6)
    wanted = _graphs.inches(sketch) if sketch["kind"] == "graph" else np.array([_SCENE, 1])
    scale = min(_WIDEST_SCENE / wanted[0], height / wanted[1], 1)
    width = max(scale * wanted[0], _SCENE)
    figure.set(size_inches=(width + _PANELS, height + 1.1), layout_engine="constrained")
    halves = figure.add_gridspec(1, 2, width_ratios=[width, _PANELS])
    show_scene = draw_scene(figure.add_subplot(halves[0], title="The truth"), run, scale)
    cells = halves[1].subgridspec(len(heights), 1, height_ratios=heights)
    axes: Any = cells.subplots(sharex=True, squeeze=False).ravel()
    if image := panels.draw(axes, run):
        figure.colorbar(image, ax=axes[0], label="posterior", ticks=[0, 0.1, 0.5, 1], pad=0.01)
    t = run["t"].to_numpy()
    axes[0].set_xlim(t[0] - 0.5, t[-1] + 0.5)
    figure.suptitle(f"{title}\n{panels.key(run)}".strip(), fontsize=9, parse_math=False)
    caption = figure.supxlabel(_caption(run, 0), fontsize=11, parse_math=False)
    timelines = axes[0].get_shared_x_axes().get_siblings(axes[0])
    curtains = [_curtain(ax, t) for ax in timelines]
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # so that nothing moves between frames

    def show(place: int) -> None:
        show_scene(place)
        caption.set_text(_caption(run, place))
        for curtain in curtains:
            curtain.set_x(t[place] + 0.5)

    return show


def _curtain(ax: Axes, t: np.ndarray) -> Rectangle:
    """It hides the steps to come, and lies under the legend and the axes' frame."""
    curtain = Rectangle((t[-1] + 1, 0), len(t) + 1, 1, color="white", linewidth=0, zorder=2.4)
    curtain.set_transform(ax.get_xaxis_transform())
    ax.add_artist(curtain)
    return curtain


def _caption(run: xr.Dataset, place: int) -> str:
    step, parts = run.isel(t=place), []
    if (drawn := step["drawn"].item()) >= 0:
        parts.append(f"follows {shortened(str(run['member'][drawn].item()), 24)}")
    parts.append(f"action {shortened(label_of(run, 'action', step['action'].item()), 24)}")
    if np.ptp(run["observation"].values) > 0:
        seen = label_of(run, "observation", step["observation"].item())
        parts.append(f"observation {shortened(seen, 24)}")
    return f"Step {step['t'].item():,}: {', '.join(parts)}, reward {step['reward'].item():.4g}"


def check_animation_path(path: Path, overwrite: bool) -> None:
    """For the command. Only a file that an animation made is replaced without `overwrite`."""
    if path.suffix.lower() not in ENDINGS:
        raise InputError(f"{path} must end in {' or '.join(ENDINGS)}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists() and not overwrite and _MAKER.encode() not in path.read_bytes()[:4096]:
        raise InputError(f"{path} exists, and is not an animation; replace it with --overwrite")


class RunAnimation(FuncAnimation):
    """A matplotlib animation that also saves itself as a page, and shows one in a notebook."""

    def __init__(
        self, figure: Figure, show: Callable[[int], None], t: np.ndarray, title: str
    ) -> None:
        self.figure, self._show, self._title = figure, show, title
        self._places = _dataset.frame_steps(len(t)) - 1
        self.steps: list[int] = t[self._places].tolist()  # of the frames
        super().__init__(figure, show, self._places, interval=_MILLISECONDS)

    def __del__(self) -> None:
        """Matplotlib would warn that it was never played."""

    def save(self, filename: str | os.PathLike[str], *args: Any, **settings: Any) -> None:
        """Write a .html page or a .gif. Another ending, or a setting but `dpi`, is matplotlib's."""
        path = Path(filename)
        if args or settings.keys() - {"dpi"} or path.suffix.lower() not in ENDINGS:
            super().save(path, *args, **settings)
            return
        with io.BytesIO() as drawn:  # first, since drawing is the slow part
            if path.suffix.lower() == ".html":
                drawn.write(self._page(**settings).encode())
            else:
                first, *others = self._frames(**settings)
                timing = {"duration": [*[_MILLISECONDS] * len(others), 2000], "loop": 0}
                first.save(
                    drawn, "gif", save_all=True, append_images=others, comment=_MAKER, **timing
                )
            write_whole(path, drawn.getvalue())

    def _repr_html_(self) -> str:
        """In a frame of its own, so that its style and its script reach nothing else."""
        height = int(self.figure.get_figheight() * _DOTS) + 170
        style = f"border: 0; width: 100%; height: {height}px"
        text = html.escape(self._page())
        return f'<iframe srcdoc="{text}" sandbox="allow-scripts" style="{style}"></iframe>'

    def _frames(self, dpi: float = _DOTS) -> Iterator[Image.Image]:
        """All have the last one's colours, so that a GIF stores only what changes."""

        def drawn(place: int) -> Image.Image:
            self._show(place)
            self.figure.savefig(pixels := io.BytesIO(), format="tiff", dpi=dpi)
            return Image.open(pixels).convert("RGB")

        palette = drawn(self._places[-1]).quantize(200, Image.Quantize.FASTOCTREE)
        with progress_bar(self.steps[-1], quiet=not is_watched(), stays=False) as progress:
            for place, steps in zip(self._places, np.diff(self.steps, prepend=0), strict=True):
                yield drawn(place).quantize(palette=palette, dither=Image.Dither.NONE)
                progress(int(steps))

    def _page(self, dpi: float = _DOTS) -> str:
        frames = []
        for frame in self._frames(dpi):
            frame.save(file := io.BytesIO(), "png")
            frames.append(base64.b64encode(file.getvalue()).decode())
        values = {"title": self._title, "steps": self.steps, "milliseconds": _MILLISECONDS}
        return page("animation.html", frames=frames, maker=_MAKER, **values)
