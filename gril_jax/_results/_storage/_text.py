"""The small files of a result folder: tables as CSV, figures, and the resolved experiment."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from gril_jax._results._dataset import TRUTHS
from gril_jax._support._settings import PYTHON_OBJECT, has_user_code

_INLINE = 256  # the most entries of an array that is written into the experiment file itself
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        places, distinct = pd.factorize(table[name].astype(str), use_na_sentinel=False)
        text = pd.Series(distinct)
        risky = text.str.match(r"\s*[-+=@]") & ~text.str.fullmatch(_NUMBER)
        table[name] = text.mask(risky, "'" + text).to_numpy()[places]
    table.to_csv(path, index=False, encoding="utf-8", lineterminator="\n")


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
            key.removeprefix(TRUTHS): array.astype(bool) if key.endswith("allowed") else array
            for key, array in arrays.items()
            if key.startswith(TRUTHS) == (table == "truths")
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
