"""An experiment file as its points: one for each combination of the values under [sweep]."""

import copy
import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from gril_jax._base import _checks
from gril_jax._base._checks import has_user_code
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._experiments._build import build
from gril_jax._experiments._file import assign, parts_of, read_table
from gril_jax._results._dataset import Values, described
from gril_jax._results._joining import as_cell, check_size
from gril_jax._results._storage._folder import OPAQUE_CAUSE, is_opaque
from gril_jax._results._storage._sweeps import Point, StoredSweep, point_of
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study

_MOST_KEPT, _KEPT_BYTES = 2**10, 2**28  # of the studies that wait in memory between check and run
_NAMES = "names."


class ExperimentFile(NamedTuple):
    """A file without [sweep] has no `lists`, and one point."""

    path: Path
    title: str  # what messages call it
    table: dict[str, Any]  # without [sweep]
    lists: dict[str, list[Any]]  # the swept values, by dotted key
    names: dict[str, list[str]]  # for the values of some keys
    together: list[list[str]]  # keys that vary together, as one dimension that the first names

    @classmethod
    def read(cls, path: Path, title: str, changes: Sequence[str]) -> "ExperimentFile":
        with inside(title):
            table = read_table(path, changes)
            lists, names, together = _swept(table.pop("sweep", {}))
            for change, key in itertools.product(changes, lists):
                _refuse_undone(change.partition("=")[0], key)
        return cls(path, title, table, lists, names, together)

    def default_out(self, digest: str, suffix: str = "") -> Path:
        return Path("results") / f"{self.path.stem}-{digest[:8]}{suffix}"

    def experiment(self) -> Experiment:
        """The file's one experiment, for the commands that take no sweep."""
        with inside(self.title):
            if self.lists:
                raise InputError(
                    "it is a sweep; choose a point with --set sweep={} and --set KEY=…"
                )
            return self._experiment_at({})

    def studies(self, first: int = 0) -> Iterator[tuple[Values, Study]]:
        """Each point's values, or the names that they were given, and its study."""
        twins = WeakValueDictionary[str | None, Study]()  # by `Experiment.problem_digest`
        labels, followers = self.lists | self.names, _leaders(self.together)
        for places in _combinations(self.lists, self.together)[first:]:
            point = {key: self.lists[key][i] for key, i in places.items()}
            cells = {
                key: as_cell(labels[key][i]) for key, i in places.items() if key not in followers
            }
            with inside(f"{self.title}, with {described(cells)}" if cells else self.title):
                experiment = self._experiment_at(point)
                problem = experiment.problem_digest if self.lists else None
                study = twins[problem] = prepare(
                    experiment, twins.get(problem) if problem else None
                )
            yield cells, study

    def checked_studies(self, check: Callable[[Study], None]) -> Iterator[tuple[Values, Study]]:
        """`studies`, all made and checked now. Those too large to keep are made again later."""
        kept, room = deque[tuple[Values, Study]](), _KEPT_BYTES
        for cells, study in self.studies():
            check(study)
            if room > 0:
                kept.append((cells, study))
                room -= study.class_bytes + _KEPT_BYTES // _MOST_KEPT
        return itertools.chain((kept.popleft() for _ in range(len(kept))), self.studies(len(kept)))

    def points_now(self, stored: StoredSweep) -> list[Point]:
        """The points of a stored sweep, as the files that they read would make them now."""
        points, (lists, _, together) = [], _swept(stored.experiment["sweep"])
        for (_, cells), places in zip(stored.points, _combinations(lists, together), strict=True):
            try:
                experiment = self._experiment_at({key: lists[key][i] for key, i in places.items()})
                traced = has_user_code(experiment.settings)
                digest = prepare(experiment).digest if traced else experiment.digest
            except InputError:  # its file may be gone, and then it has not changed
                continue
            if is_opaque(digest):
                raise InputError(
                    f"{self.title} was run into this folder before. {OPAQUE_CAUSE}; choose another "
                    "folder, or replace what is there with --overwrite"
                )
            points.append(point_of(cells, digest))
        return points

    def _experiment_at(self, point: dict[str, Any]) -> Experiment:
        table = copy.deepcopy(self.table)
        for key in sorted(point, key=len):  # a whole table first, and then any key within it
            assign(table, key, copy.deepcopy(point[key]))
        return build(table, self.path.parent)

    @property
    def digest(self) -> str:
        """Identifies the sweep as a whole. Longer lists and more runs do not change it."""
        table = {key: x for key, x in self.table.items() if key not in ("until", "keep_runs")}
        table["runs"] = None
        text = json.dumps([table, [*self.lists, *self.together]], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def with_absolute_paths(self) -> dict[str, Any]:
        table = _absolute(self.table | {"sweep": self.lists}, "", self.path.parent.absolute())
        table["sweep"] |= {k: x for k in ("names", "together") if (x := getattr(self, k))}
        return table


def _refuse_undone(changed: str, swept: str) -> None:
    """A sweep's values replace those of the file, so they would undo a --set of the same key."""
    parts = parts_of(swept)
    if parts_of(changed)[: len(parts)] == parts:
        raise InputError(
            f"--set changes {changed.strip()}, and the sweep sets {swept} at each point. To change "
            f"the sweep, write --set 'sweep.{json.dumps(swept, ensure_ascii=False)}=[…]'"
        )


def _swept(table: Any) -> tuple[dict[str, list[Any]], dict[str, list[str]], list[list[str]]]:
    """From the table [sweep]: its values and names by dotted key, and the keys that go together."""
    with inside("sweep"):
        listed = dict(_lists(table, ""))
        given = listed.pop("together", [])
        lists = {key: x for key, x in listed.items() if not key.startswith(_NAMES)}
        names = {key.removeprefix(_NAMES): x for key, x in listed.items() if key not in lists}
        together = _groups(given, lists)
        axes = {key: x for key, x in lists.items() if key not in _leaders(together)}
        for key, given in names.items():
            _check_names(_checks.choice("key in names", key, axes), given, len(lists[key]))
        for key, values in axes.items():
            cells = (as_cell(x) if isinstance(x, float) else x for x in values)
            distinct = {json.dumps(x, sort_keys=True, default=str) for x in cells}
            if len(distinct) < len(values) and not any(key in x and key in names for x in together):
                raise InputError(f"{key} lists a value twice")
        check_size(map(len, axes.values()))
    return lists, names, together


def _groups(given: list[Any], lists: dict[str, list[Any]]) -> list[list[str]]:
    """`together` is one list of keys, or a list of such lists."""
    groups = given if all(isinstance(x, list) for x in given) else [given]
    keys = [_checks.choice("key in together", key, lists) for group in groups for key in group]
    if len(set(keys)) < len(keys):
        raise InputError("together lists a key twice")
    for key, leader in _leaders(groups).items():
        if len(lists[key]) != len(lists[leader]):
            raise InputError(
                f"{key} lists {len(lists[key]):,} values, and {leader} {len(lists[leader]):,}; "
                "keys that vary together need as many"
            )
    return groups


def _leaders(together: list[list[str]]) -> dict[str, str]:
    """For each key that follows another: the first of its group."""
    return {key: group[0] for group in together for key in group[1:]}


def _combinations(lists: dict[str, list[Any]], together: list[list[str]]) -> list[dict[str, int]]:
    """Each point, as the place of its value in each of the `lists`."""
    leaders = _leaders(together)
    axes = [key for key in lists if key not in leaders]
    grid = itertools.product(*(range(len(lists[key])) for key in axes))
    return [{key: x[axes.index(leaders.get(key, key))] for key in lists} for x in grid]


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
    """Each dotted key and its list of values. A key may be typed with or without quotes."""
    if not isinstance(table, dict):
        raise InputError(f"it is {shown(table)}; it must be a table of lists")
    for key, values in table.items():
        if isinstance(values, dict):
            yield from _lists(values, f"{prefix}{key}.")
        elif not isinstance(values, list) or not values:
            raise InputError(f"{prefix}{key} is {shown(values)}; it must be a list of values")
        else:
            assign({}, prefix + key, None)  # refuses what is no dotted key
            yield prefix + key, values


def _absolute(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _absolute(x, name, folder) for name, x in value.items()}
    if isinstance(value, list):
        return [_absolute(x, key, folder) for x in value]
    is_path = isinstance(value, str) and key.rpartition(".")[2] in ("path", "files", "factory")
    is_path |= key == "metrics" and isinstance(value, str) and ".py:" in value
    return str(folder / Path(value).expanduser()) if is_path else value
