"""`gril solve`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import gril_jax
from gril_jax._cli._terminal import print_table, say
from gril_jax._core._errors import inside

_FORMATS = {
    "lower": ".10g",
    "upper": ".10g",
    "gap": ".3g",
    "action": "",
    "beliefs": ",",
    "seconds": ".1f",
}


def solve(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .pomdp, .mdp or experiment file.")
    ],
    horizon: Annotated[int | None, typer.Option(metavar="H", help="The number of steps.")] = None,
    discount: Annotated[
        float | None, typer.Option(metavar="G", help="In place of the file's.")
    ] = None,
    precision: Annotated[float, typer.Option(metavar="P", help="Stop at this gap.")] = 1e-3,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Or after so long.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    member: Annotated[
        str | None, typer.Option(metavar="M", help="Of an experiment's class.")
    ] = None,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Write the plan: .csv, .npz or .alpha."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Bound the optimal value of an MDP or a POMDP at its start, and write the plan."""
    from gril_jax import planning

    if out:
        from gril_jax._results._storage._text import check_place

        for path in out:
            check_place(path, overwrite)
    problem: Path | gril_jax.envs.EnvironmentClass = file
    if file.suffix.lower() == ".toml":
        from gril_jax._experiments._build import class_of
        from gril_jax._experiments._file import read_table

        with inside(file):
            problem, own = class_of(read_table(file), file.parent)
        discount = own if discount is None else discount
    chosen = int(member) if member and member.isdecimal() and len(member) < 20 else member
    found = planning.solve(
        problem,
        horizon=horizon,
        discount=discount,
        precision=precision,
        timeout=timeout,
        member=chosen,
    )
    for path in out or ():
        gril_jax.save(found, path, overwrite=overwrite)
    gap = found.upper - found.lower
    if gap > precision:
        say(f"note: the search stopped with the bounds {gap:.3g} apart, not {precision:g}")
    fields = {key: x for key, x in (found._asdict() | {"gap": gap}).items() if key in _FORMATS}
    if as_json:
        print(json.dumps(fields))
    else:
        shown = (key for key in _FORMATS if fields[key] is not None)
        print_table([(key, format(fields[key], _FORMATS[key])) for key in shown], left=2)
