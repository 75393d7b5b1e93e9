"""A sweep's folder, and opening what a study stored as one Dataset."""

import hashlib
import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w
import xarray as xr

from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError
from gril_jax._results import _dataset
from gril_jax._results._joining import join
from gril_jax._results._migration import migrated_sweep
from gril_jax._results._storage._netcdf import RESULT, SWEEP, open_result, open_verified
from gril_jax._results._storage._text import write_csv, write_figures

NAMES = (SWEEP, "summary.csv", "experiment.toml")


class Point(NamedTuple):
    folder: str
    values: dict[str, Any]  # by swept key, each `as_cell`


class StoredSweep(NamedTuple):
    """The contents of sweep.json."""

    points: list[Point]
    experiment: dict[str, Any]  # the experiment file, with its [sweep]
    identity: str | None  # the folder's, in case gril.json is damaged


def point_of(cells: dict[str, Any], digest: str) -> Point:
    """Its folder's name shows the values, in characters that every file system takes.

    It ends in a hash of the values and `digest`: long values are cut, and a digest omits `runs`.
    """
    words = " ".join(f"{key.rpartition('.')[2]} {cell}" for key, cell in cells.items())
    slug = re.sub(r"[^A-Za-z0-9_.]+", "-", words).strip("-.")[:60]
    hashed = hashlib.sha256(json.dumps([digest, cells], sort_keys=True).encode()).hexdigest()
    return Point(f"{slug}-{hashed[:8]}", cells)


def read_sweep(path: Path) -> StoredSweep:
    try:
        index = migrated_sweep(json.loads((path / SWEEP).read_bytes()))
        points = [Point(Path(folder).name, values) for folder, values in index["points"]]
        return StoredSweep(points, index["experiment"], index["mark"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path / SWEEP} is damaged ({error}); run the sweep again with --overwrite"
        ) from None


def conflict(stored: list[Point], wanted: list[Point]) -> bool:
    """Whether some swept values have another folder, and so another experiment, in each list."""
    folders = {json.dumps(values, sort_keys=True): folder for folder, values in wanted}
    return any(folders.get(json.dumps(x, sort_keys=True), own) != own for own, x in stored)


def write_sweep(
    sweep: StoredSweep, summaries: list[pd.DataFrame], home: Path, stage: Path, *, plots: bool
) -> None:
    """Write a sweep's own files into `stage`. Its points' folders are in `home`."""
    points, experiment, identity = sweep
    frames = [  # a swept `runs` or `truth` has its column already
        summary.assign(**{key: x for key, x in point.values.items() if key not in summary})
        for point, summary in zip(points, summaries, strict=True)
    ]
    write_csv(pd.concat(frames, ignore_index=True), stage / "summary.csv")
    (stage / "experiment.toml").write_text(tomli_w.dumps(experiment), encoding="utf-8")
    index = {"points": points, "experiment": experiment, "mark": identity}
    (stage / SWEEP).write_text(json.dumps(index, default=str))
    if plots:
        from gril_jax._results._figures._plots import sweep_figures  # slow to import

        columns = dict[str, Column]()
        for point in points:
            with open_verified(home / point.folder / RESULT) as result:
                columns |= _dataset.columns_in(result)
        write_figures(sweep_figures(*joint_summary(points, summaries), columns.values()), stage)


def joint_summary(
    points: list[Point], summaries: list[pd.DataFrame]
) -> tuple[pd.DataFrame, list[str]]:
    """As `summarise` gives it for the sweep, and the columns of its swept keys."""
    keys = list(map(_dataset.dimension_of, points[0].values))
    values = [dict(zip(keys, point.values.values(), strict=True)) for point in points]
    return _dataset.with_keys(zip(values, summaries, strict=True)), keys


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a result folder, or its result.nc. Values are read when used, and no code is run.

    A sweep has a dimension for each swept key, and NaN where a point lacks some of the runs,
    checkpoints, agents or truths. A key that is a name already, as `runs` is, becomes `sweep.runs`.
    """
    path = Path(path)
    if not (path / SWEEP).exists():
        return open_result(path)
    points, table, _ = read_sweep(path)
    with ExitStack() as files:
        results = [files.enter_context(open_result(path / folder)) for folder, _ in points]
        sweep = join([values for _, values in points], results)
        sweep.attrs["experiment"] = json.dumps(table)
        sweep.set_close(files.pop_all().close)
    return sweep
