"""Line several files up as the members of one class."""

import glob
import os
from pathlib import Path
from typing import Any

import numpy as np

from gril_jax._support import _limits
from gril_jax._support._errors import InputError, shown
from gril_jax.envs._contracts._class import RESERVED_NAMES
from gril_jax.envs._readers._cassandra import read
from gril_jax.envs._readers._model import FileModel, Space


def read_all(files: Any, *, by_name: bool) -> dict[str, FileModel]:
    """The files' models by member name, with actions and observations in the first one's order."""
    paths = _paths(files)
    models = list(map(read, paths))
    differences = [
        f"{path} {text}"
        for path, model in zip(paths, models, strict=True)
        for what, field in (("actions", "actions"), ("observations", "signals"))
        if (text := _difference(what, getattr(models[0], field), getattr(model, field), by_name))
    ]
    if differences:
        hint = '\nTo pair equal numbers of them by their order, set match = "position"' * by_name
        raise InputError("\n  ".join([f"files differ from {paths[0]}:", *differences[:20]]) + hint)
    lined_up = [_reordered(model, models[0]) for model in models] if by_name else models
    return dict(zip(_names(paths), lined_up, strict=True))


def stacked(models: list[FileModel]) -> dict[str, Any]:
    """The arrays of `pomdps`. A smaller member is padded with states that it never reaches."""
    states, first = max(model.states.size for model in models), models[0]
    _limits.check_entries("the class", len(models), states, first.actions.size, states)

    def arrays(model: FileModel) -> list[Any]:
        own, (rows, _, columns, _) = model.states.size, model.rewards.shape
        spare, padded = (0, states - own), np.arange(states) % own
        return [
            np.pad(model.transitions[padded], ((0, 0), (0, 0), spare)),
            _signals(model)[:, padded],
            model.rewards[padded % rows if rows > 1 else [0]][:, :, padded if columns > 1 else [0]],
            np.pad(model.start, spare),
        ]

    names, found = ("transitions", "observations", "rewards", "start"), {}
    for name, tables in zip(names, zip(*map(arrays, models), strict=True), strict=True):
        _limits.check_entries(name, len(models), *np.broadcast_shapes(*(x.shape for x in tables)))
        found[name] = np.stack(np.broadcast_arrays(*tables))
    return found


def _signals(model: FileModel) -> Any:
    """A model's observation probabilities. An MDP observes its state."""
    if model.observations is not None:
        return model.observations
    return np.broadcast_to(np.eye(model.states.size), (model.actions.size, *model.start.shape * 2))


def _paths(files: Any) -> list[Path]:
    patterns = [files] if isinstance(files, str | os.PathLike) else files
    listed = isinstance(patterns, list | tuple) and patterns
    if not listed or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError(f"files is {shown(files)}; it must list paths, which may have wildcards")
    paths: list[Path] = []
    for pattern in map(str, patterns):
        found = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not found:
            raise InputError(f"files: no file matches {pattern}")
        paths += map(Path, sorted(found))
    return list(dict.fromkeys(paths))


def _names(paths: list[Path]) -> list[str]:
    """The shortest of stem, name and path that tells all the files apart."""
    for names in ([path.stem for path in paths], [path.name for path in paths]):
        usable = not any(name.isdigit() or name in RESERVED_NAMES for name in names)
        if usable and len(set(names)) == len(names):
            return names
    common = os.path.commonpath([path.absolute().parent for path in paths])
    return [f"./{os.path.relpath(path, common)}" for path in paths]


def _difference(what: str, first: Space, other: Space, by_name: bool) -> str:
    if by_name and first.names and other.names and set(first.names) != set(other.names):
        lacks = [name for name in first.names if name not in other.names]
        adds = [name for name in other.names if name not in first.names]
        return f"lacks the {what} {shown(lacks)} and adds {shown(adds)}"
    if first.size != other.size:
        return f"has {other.size} {what}, not {first.size}"
    if by_name and bool(first.names) != bool(other.names):
        return f"has the {what} {shown(other.labels)}, not {shown(first.labels)}"
    return ""


def _reordered(model: FileModel, first: FileModel) -> FileModel:
    def order(space: Space, wanted: Space) -> Any:
        place = {name: i for i, name in enumerate(space.labels)}
        return np.array([place[name] for name in wanted.labels])

    actions, signals = order(model.actions, first.actions), order(model.signals, first.signals)
    same_states = model.observations is None and model.signals == first.signals
    _, by_action, _, by_signal = model.rewards.shape
    return model._replace(
        actions=first.actions,
        signals=first.signals,
        transitions=model.transitions[:, actions],
        observations=None if same_states else _signals(model)[actions][..., signals],
        rewards=model.rewards[:, actions if by_action > 1 else [0]][
            ..., signals if by_signal > 1 else [0]
        ],
    )
