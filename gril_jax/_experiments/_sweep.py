"""An experiment file as its points: one for each combination of the values under [sweep]."""

import copy
import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gril_jax._experiments._build import build
from gril_jax._experiments._file import assign
from gril_jax._results._storage._netcdf import SWEEP
from gril_jax._results._storage._sweeps import Point, as_cell, point_of, read_points, read_table
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax._support import _checks
from gril_jax._support._errors import InputError, inside, shown
from gril_jax._support._settings import has_user_code

MOST_POINTS = 10**4
_NAMES = "names."


class Sweep(NamedTuple):
    """A file without [sweep] has no keys, and one point."""

    table: dict[str, Any]  # without [sweep]
    lists: dict[str, list[Any]]  # by dotted key
    folder: Path
    names: dict[str, list[str]]  # for the values of some keys

    @classmethod
    def of(cls, table: dict[str, Any], folder: Path) -> "Sweep":
        with inside("sweep"):
            listed = dict(_lists(table.get("sweep", {}), ""))
            lists = {key: x for key, x in listed.items() if not key.startswith(_NAMES)}
            names = {key.removeprefix(_NAMES): x for key, x in listed.items() if key not in lists}
            for key, given in names.items():
                _check_names(_checks.choice("key in names", key, lists), given, len(lists[key]))
            if (points := math.prod(map(len, lists.values()))) > MOST_POINTS:
                raise InputError(f"it has {points:,} points; the limit is {MOST_POINTS:,}")
        return cls({key: x for key, x in table.items() if key != "sweep"}, lists, folder, names)

    @property
    def points(self) -> list[dict[str, Any]]:
        combinations = itertools.product(*self.lists.values())
        return [dict(zip(self.lists, values, strict=True)) for values in combinations]

    def named(self, point: dict[str, Any]) -> dict[str, Any]:
        """With names in place of the values that have them, and lists and tables as text."""
        names = {key: x[self.lists[key].index(point[key])] for key, x in self.names.items()}
        return {key: as_cell(value) for key, value in (point | names).items()}

    def experiment(self, point: dict[str, Any]) -> Experiment:
        table = copy.deepcopy(self.table)
        for key in sorted(point, key=len):  # a whole table first, and then any key within it
            assign(table, key, copy.deepcopy(point[key]))
        return build(table, self.folder)

    def as_now(self, out: Path) -> list[Point]:
        """The points of the sweep that `out` holds, as the files that they read now make them."""
        points = []
        if (out / SWEEP).exists():
            held = Sweep.of({"sweep": read_table(out)["sweep"]}, self.folder).points
            for (_, cells), values in zip(read_points(out), held, strict=True):
                with suppress(InputError):  # its file may be gone, and then it has not changed
                    experiment = self.experiment(values)
                    traced = has_user_code(experiment.settings)
                    digest = prepare(experiment).digest if traced else experiment.digest
                    points.append(point_of(cells, digest))
        return points

    @property
    def digest(self) -> str:
        """Longer lists and more runs leave it as it is. Each point has its own besides."""
        table = {key: x for key, x in self.table.items() if key != "until"} | {"runs": None}
        text = json.dumps([table, list(self.lists)], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def anchored(self) -> dict[str, Any]:
        """The file, with paths that hold from any folder."""
        table = _anchor(self.table | {"sweep": self.lists}, "", self.folder.absolute())
        table["sweep"] |= {"names": self.names} if self.names else {}
        return table


def _check_names(key: str, names: list[Any], number: int) -> None:
    if len(names) != number:
        raise InputError(f"names.{key} lists {len(names):,} names, for {number:,} values")
    if key in ("runs", "truth"):
        raise InputError(f"names.{key} is refused, since a summary has {key} as it is")
    for i, name in enumerate(names):
        _checks.label(f"names.{key}[{i}]", name)
    if len(set(names)) < number:
        raise InputError(f"names.{key} lists a name twice")


def _lists(table: Any, prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """A dotted key may be typed with or without quotes."""
    if not isinstance(table, dict):
        raise InputError(f"it is {shown(table)}; it must be a table of lists")
    for key, values in table.items():
        if isinstance(values, dict):
            yield from _lists(values, f"{prefix}{key}.")
        elif not isinstance(values, list) or not values:
            raise InputError(f"{prefix}{key} is {shown(values)}; it must be a list of values")
        elif len({json.dumps(x, sort_keys=True, default=str) for x in values}) < len(values):
            raise InputError(f"{prefix}{key} lists a value twice")
        else:
            assign({}, prefix + key, None)  # refuses what is no dotted key
            yield prefix + key, values


def _anchor(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _anchor(x, name, folder) for name, x in value.items()}
    if isinstance(value, list):
        return [_anchor(x, key, folder) for x in value]
    is_path = isinstance(value, str) and key.rpartition(".")[2] in ("path", "files", "factory")
    is_path |= key == "metrics" and isinstance(value, str) and ".py:" in value
    return str(folder / Path(value).expanduser()) if is_path else value
