"""What the commands share: arguments, messages and tables. Users' text stays text."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gril_jax._base._errors import InputError, inside

if TYPE_CHECKING:
    from gril_jax._experiments._sweep import ExperimentFile
    from gril_jax.envs import EnvironmentClass


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


File = Annotated[Path | None, typer.Argument(metavar="FILE", help="An experiment file.")]
Example = Annotated[str | None, option("NAME", "A built-in experiment, in place of FILE.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in discount.gamma=0.9."),
]
Out = Annotated[Path | None, option("DIR", "The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what gril wrote in DIR.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print only errors and notes.")]
NoPlot = Annotated[bool, typer.Option("--no-plot", help="Write no figures.")]
Device = Annotated[str | None, option("cpu|gpu", "By default a GPU, if JAX finds one.")]


def use_device(device: str | None) -> None:
    """Choose the platform. Call it before JAX starts."""
    import jax

    from gril_jax._compiling._devices import on_device

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")  # so that no GPU's memory is taken
    on_device(device)  # which refuses one that is not there
    if device == "gpu":
        jax.config.update("jax_default_device", "gpu")


def read(file: Path | None, example: str | None, changes: list[str] | None) -> "ExperimentFile":
    from gril_jax._experiments._file import example_path
    from gril_jax._experiments._sweep import ExperimentFile

    if file is not None and (inner := file / "experiment.toml").is_file():
        raise InputError(f"{file} is a folder; the file of its experiment is {inner}")
    if file is not None and example is None:
        return ExperimentFile.read(file, str(file), changes or ())
    if example is not None and file is None:
        return ExperimentFile.read(example_path(example), f"example {example}", changes or ())
    raise InputError("give either an experiment FILE or --example NAME; see `gril examples`")


def is_experiment(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and not path.is_dir()


def class_in(file: Path) -> tuple["EnvironmentClass", float | None]:
    """An experiment file's class, and its γ if it has one."""
    from gril_jax._experiments._build import class_of
    from gril_jax._experiments._file import read_table

    with inside(file):
        return class_of(read_table(file), file.parent)


def name_or_index(typed: str | None) -> int | str | None:
    return int(typed) if typed and typed.isdecimal() and len(typed) < 20 else typed


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    """Aligned columns that never wrap or lose digits. The first `left` are text."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        pairs = enumerate(zip(row, gaps, strict=True))
        print(
            "  ".join(cell + gap if i < left else gap + cell for i, (cell, gap) in pairs).rstrip()
        )
