"""Write the plan of a `Solution`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gril_jax._results._storage._text import write_csv
from gril_jax._support._errors import InputError
from gril_jax._support._files import atomic


def check_place(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path} must end in one of {', '.join(_WRITERS)}")
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; replace it with --overwrite (in Python, overwrite=True)")


def write_solution(solution: Any, path: Path, overwrite: bool) -> None:
    check_place(path, overwrite)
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
