"""The arguments that several commands share."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gril_jax._support._errors import InputError, inside, unknown

if TYPE_CHECKING:
    from gril_jax._experiments._sweep import Sweep
    from gril_jax._study._experiment import Experiment
    from gril_jax._study._study import Study

File = Annotated[Path | None, typer.Argument(metavar="FILE", help="An experiment file.")]
Example = Annotated[
    str | None, typer.Option(metavar="NAME", help="A built-in experiment, in place of FILE.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in discount.gamma=0.9."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what gril wrote in DIR.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print only errors and notes.")]
NoPlot = Annotated[bool, typer.Option("--no-plot", help="Write no figures.")]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|gpu", help="By default a GPU, if JAX finds one.")
]


def use_device(device: str | None) -> None:
    """Choose before JAX starts."""
    if device not in (None, "cpu", "gpu"):
        raise unknown("device", device, ["cpu", "gpu"])
    import jax

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if device == "gpu" and jax.default_backend() != "gpu":
        raise InputError('JAX finds no GPU; for an NVIDIA one, pip install "jax[cuda13]"')


class Source(NamedTuple):
    path: Path
    title: str  # what messages call it
    sweep: "Sweep"

    def folder(self, digest: str, suffix: str = "") -> Path:
        """The default place for what a command writes."""
        return Path("results") / f"{self.path.stem}-{digest[:8]}{suffix}"

    def studies(self) -> Iterator[tuple[dict[str, Any], "Study"]]:
        """Each point's values or their names, and its study."""
        from gril_jax._results._points import described
        from gril_jax._study._execute import prepare

        for values in self.sweep.points:
            point = self.sweep.named(values)
            with inside(f"{self.title}, with {described(point)}" if point else self.title):
                study = prepare(self.sweep.experiment(values))
            yield point, study

    def experiment(self) -> "Experiment":
        """For the commands that take no sweep."""
        with inside(self.title):
            if self.sweep.lists:
                raise InputError(
                    "it is a sweep; choose a point with --set sweep={} and --set KEY=…"
                )
            return self.sweep.experiment({})


def read(file: Path | None, example: str | None, changes: list[str] | None) -> Source:
    from gril_jax._experiments._file import example_path, read_table
    from gril_jax._experiments._sweep import Sweep

    if file is not None and example is None:
        path, title = file, str(file)
    elif example is not None and file is None:
        path, title = example_path(example), f"example {example}"
    else:
        raise InputError("give either an experiment FILE or --example NAME; see `gril examples`")
    with inside(title):
        return Source(path, title, Sweep.of(read_table(path, changes or ()), path.parent))
