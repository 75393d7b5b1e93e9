"""A sweep's folder: a result folder for each point, under a joint summary."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w

from gril_jax._results._points import columns_in, with_keys
from gril_jax._results._storage._folder import Folder, occupied
from gril_jax._results._storage._netcdf import RESULT, SWEEP, open_fresh
from gril_jax._results._storage._text import write_csv
from gril_jax._support._columns import Column
from gril_jax._support._errors import InputError

NAMES = (SWEEP, "summary.csv", "experiment.toml")


class Point(NamedTuple):
    folder: str
    values: dict[str, Any]  # by swept key, each `as_cell`


def as_cell(value: Any) -> Any:
    """A number or a word as it is, and a list or a table as text."""
    if isinstance(value, int | float | str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def point_of(cells: dict[str, Any], digest: str) -> Point:
    """Its folder's name shows the values, in characters that every file system takes.

    The name ends in a hash of them too, since it may be cut short and `digest` leaves some out.
    """
    words = " ".join(f"{key.rpartition('.')[2]} {cell}" for key, cell in cells.items())
    slug = re.sub(r"[^A-Za-z0-9_.]+", "-", words).strip("-.")[:60]
    mark = hashlib.sha256(json.dumps([digest, cells], sort_keys=True).encode()).hexdigest()
    return Point(f"{slug}-{mark[:8]}", cells)


def read_points(path: Path) -> list[Point]:
    try:
        listed = json.loads((path / SWEEP).read_bytes())["points"]
        return [Point(Path(folder).name, values) for folder, values in listed]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path / SWEEP} is damaged ({error}); run the sweep again with --overwrite"
        ) from None


def refuse_changed(path: Path, points: list[Point]) -> None:
    """Refuse if the sweep in `path` had the values of one of `points` for another experiment."""
    if (path / SWEEP).exists():
        wanted = {json.dumps(values, sort_keys=True): folder for folder, values in points}
        for folder, values in read_points(path):
            if wanted.get(json.dumps(values, sort_keys=True), folder) != folder:
                raise occupied(path, "this sweep, as it was before a file that it reads changed")


def read_table(path: Path) -> dict[str, Any]:
    read_points(path)  # refuses a damaged file
    return dict(json.loads((path / SWEEP).read_bytes())["experiment"])


def publish_sweep(
    folder: Folder,
    table: dict[str, Any],
    points: list[Point],
    summaries: list[pd.DataFrame],
    *,
    plots: bool,
) -> None:
    """A swept `runs` or `truth` has its column already."""
    frames = [
        summary.assign(**{key: x for key, x in point.values.items() if key not in summary})
        for point, summary in zip(points, summaries, strict=True)
    ]
    with folder.staged() as stage:
        write_csv(pd.concat(frames, ignore_index=True), stage / "summary.csv")
        (stage / "experiment.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
        listed = {"points": points, "experiment": table, "mark": folder.digest}
        (stage / SWEEP).write_text(json.dumps(listed, default=str))
        if plots:
            from gril_jax._results._figures._standard import sweep_figures  # slow to import

            columns = _columns_of_sweep(folder.path, points).values()
            for name, figure in sweep_figures(*joint_summary(points, summaries), columns).items():
                figure.savefig(stage / f"{name}.png", dpi=200)


def joint_summary(
    points: list[Point], summaries: list[pd.DataFrame]
) -> tuple[pd.DataFrame, list[str]]:
    """As `summarise` gives it for the sweep, and the columns of its swept keys."""
    keys = [f"sweep.{key}" if key in summaries[0] else key for key in points[0].values]
    values = [dict(zip(keys, point.values.values(), strict=True)) for point in points]
    return with_keys(zip(values, summaries, strict=True)), keys


def _columns_of_sweep(path: Path, points: list[Point]) -> dict[str, Column]:
    columns = dict[str, Column]()
    for point in points:
        with open_fresh(path / point.folder / RESULT) as result:
            columns |= columns_in(result)
    return columns
