"""The small files that commands write: tables, figures, plans and the resolved experiment."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from gril_jax._base._checks import PYTHON_OBJECT, has_user_code
from gril_jax._base._errors import InputError
from gril_jax._base._files import atomic
from gril_jax._results._dataset import arrays_for

_INLINE = 256  # the most entries of an array that is written into the experiment file itself
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table`. Text that a spreadsheet would take for a formula gets an apostrophe first."""
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        places, distinct = pd.factorize(table[name].astype(str), use_na_sentinel=False)
        table[name] = np.array([_as_text(x) for x in distinct], dtype=object)[places]
    table.to_csv(path, index=False, encoding="utf-8", lineterminator="\n")


def _as_text(cell: Any) -> Any:
    is_risky = re.match(r"\s*[-+=@]", str(cell)) and not re.fullmatch(_NUMBER, cell)
    return f"'{cell}" if is_risky else cell


def write_figures(figures: dict[str, Any], folder: Path) -> None:
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=200, pil_kwargs={"compress_level": 3})


def write_experiment(
    path: Path,
    experiment: dict[str, Any],
    arrays: dict[str, Any],
    sources: dict[str, bytes],
    comment: str = "",
) -> None:
    """Write a file that runs as it stands, beside its Python files and its large arrays."""
    for name, source in sources.items():
        path.with_name(name).write_bytes(source)
    for table in {"environments", "truths"} & experiment.keys():
        own = {
            k: x.astype(bool) if k == "allowed" else x for k, x in arrays_for(table, arrays).items()
        }
        inline = {key: array.tolist() for key, array in own.items() if array.size <= _INLINE}
        if large := {key: array for key, array in own.items() if key not in inline}:
            inline["path"] = f"{table}.npz"
            np.savez_compressed(path.with_name(f"{table}.npz"), **large)
        experiment = experiment | {table: experiment[table] | inline}
    if has_user_code(experiment):
        comment += (
            f"# This experiment cannot be run again from this folder: each {PYTHON_OBJECT} below\n"
            "# was an object in a Python program.\n"
        )
    path.write_text(comment + tomli_w.dumps(experiment), encoding="utf-8")


def check_plan_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path} must end in one of {', '.join(_WRITERS)}")
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; replace it with --overwrite (in Python, overwrite=True)")


def write_solution(solution: Any, path: Path, overwrite: bool) -> None:
    check_plan_path(path, overwrite)
    with atomic(path) as partial:
        _WRITERS[path.suffix.lower()](solution, partial)


def _table(solution: Any, path: Path) -> None:
    """A row for each state and action, so that the headings never depend on a user's names."""
    states, actions = (np.array(x) for x in (solution.state_names, solution.action_names))
    if solution.alphas is not None:
        k, s = np.indices(solution.alphas.shape).reshape(2, -1)
        columns = {"vector": k, "action": actions[solution.alpha_actions[k]], "state": states[s]}
        columns["value"] = solution.alphas.ravel()
    else:
        *t, s, a = places = np.nonzero(np.isfinite(solution.q))
        columns = {"t": t[0] + 1} if t else {}
        columns |= {"state": states[s], "action": actions[a], "q": solution.q[places]}
        columns["chosen"] = solution.policy[places[:-1]] == a
    write_csv(pd.DataFrame(columns), path)


def _arrays(solution: Any, path: Path) -> None:
    fields = solution._asdict()
    del fields["action"], fields["beliefs"], fields["seconds"]  # they describe the search
    with path.open("wb") as file:
        np.savez(file, **{name: x for name, x in fields.items() if x is not None})


def _alphas(solution: Any, path: Path) -> None:
    """As pomdp-solve writes them. The largest is the best, so costs are negated."""
    if solution.alphas is None:
        raise InputError("an .alpha file holds a POMDP's vectors; for an MDP, write .csv or .npz")
    rows = (0 - solution.alphas if solution.costs else solution.alphas).tolist()
    pairs = zip(solution.alpha_actions, rows, strict=True)
    path.write_text("".join(f"{a}\n{' '.join(map(repr, row))}\n\n" for a, row in pairs))


_WRITERS = {".csv": _table, ".npz": _arrays, ".alpha": _alphas}
