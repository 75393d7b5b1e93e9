"""Build an `Experiment` from a file's tables, and from any Python files that they name."""

import dataclasses
import glob
import hashlib
import inspect
import json
import re
import sys
import traceback
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from gril_jax import agents, discounts, envs
from gril_jax._base import _checks, _limits
from gril_jax._base._checks import PYTHON_OBJECT
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._study._experiment import KEYS, Experiment, Factory
from gril_jax.metrics._protocol import Metric

_WAS_AN_OBJECT = "it was an object in a Python program, and cannot be run from a file"
Kinds = Mapping[str, Callable[..., Any]]


def _from_python(
    reference: Any, folder: Path, base: type, settings: dict[str, Any]
) -> tuple[Any, Factory]:
    """The object that "mine.py:name" is, or that it makes from `settings`."""
    file, _, name = str(reference).rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f'factory is {shown(reference)}; it must be as in "mine.py:Mine"')
    path = folder / Path(file).expanduser()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"factory: cannot read {path}: {error.strerror}") from None
    hashed = hashlib.sha256(source).hexdigest()[:8]
    try:
        names = vars(_module(source, path))
        usable = [x for x in names if callable(names[x]) or isinstance(names[x], base)]
        made = names[_checks.choice(f"name in {file}", name, usable)]
        if settings or not isinstance(made, base):
            inspect.signature(made).bind(**settings)
            made = made(**settings)
    except InputError:
        raise
    except Exception as error:
        lines = [
            x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)
        ]
        place = f"{file}, line {lines[-1]}" if lines else reference
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None
    if not isinstance(made, base):
        raise InputError(
            f"{reference} returned {shown(made)}; it must make an object of {base.__name__}"
        )
    stem = re.sub(r"[^\w.-]", "_", path.stem.removesuffix(f"-{hashed}"))
    copy = f"{stem}-{hashed}.py"
    return made, Factory(f"{copy}:{name}", copy, source)


def _module(source: bytes, path: Path) -> ModuleType:
    """Run a file, once. A copy in another folder may read other data, so it runs separately."""
    place = bytes(path.parent.resolve() / path.name)
    name = f"gril_factory_{hashlib.sha256(place + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        with suppress(ImportError):  # workers have no such file, so they are sent its code
            import cloudpickle

            cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def _kinds(package: Any) -> Kinds:
    exported = (getattr(package, name) for name in package.__all__)
    return {maker.kind: maker for maker in exported if hasattr(maker, "kind")}


AGENTS, DISCOUNTS, ENVIRONMENTS = _kinds(agents), _kinds(discounts), _kinds(envs)


def build(table: dict[str, Any], folder: Path) -> Experiment:
    """The experiment of a file in `folder`."""
    _check_names([*KEYS, "sweep"], table, "key")
    _check_keys(Experiment.of, table)
    factories = {}

    def made(place: tuple[str, ...], settings: Any, base: type, usual: Callable[..., Any]) -> Any:
        if settings.get("kind") != "python":
            return usual(settings)
        arguments = {key: x for key, x in settings.items() if key not in ("kind", "factory")}
        value, factory = _from_python(settings.get("factory"), folder, base, arguments)
        factories[place] = factory._replace(table=settings | {"factory": factory.table})
        return value

    parts: dict[str, Any] = {"agents": {}}
    for label in _labels(table["agents"]):
        with inside(f"agents.{label}"):
            settings = {"kind": label.lower()} | _table(table["agents"][label])
            usual = partial(_make, AGENTS)
            parts["agents"][label] = made(("agents", label), settings, agents.Agent, usual)
    if "discount" in table:
        with inside("discount"):
            parts["discount"] = _discount(table["discount"])
    for key in (key for key in ("environments", "truths") if key in table):
        with inside(key):
            settings, usual = _table(table[key]), partial(_environments, folder=folder)
            parts[key] = made((key,), settings, envs.EnvironmentClass, usual)
    if isinstance(table.get("metrics"), list):
        parts["metrics"] = list(table["metrics"])
        for i, given in enumerate(table["metrics"]):
            with inside("metrics"):
                if isinstance(given, dict) and PYTHON_OBJECT in json.dumps(given, default=str):
                    raise InputError(_WAS_AN_OBJECT)
                if isinstance(given, str) and ".py" in given:
                    metric, factory = _from_python(given, folder, Metric, {})
                    parts["metrics"][i] = metric
                    factories["metrics", str(getattr(metric, "name", None))] = factory
    return dataclasses.replace(Experiment.of(**table | parts), factories=factories)


def class_of(table: dict[str, Any], folder: Path) -> tuple[Any, float | None]:
    """A file's class, and its discount's γ if that is geometric. It needs no other keys."""
    bare = {key: table[key] for key in ("environments", "discount") if key in table}
    experiment = build(bare | {"steps": 1, "agents": {"random": {}}}, folder)
    discount = experiment.discount
    gamma = discount.gamma if isinstance(discount, discounts.Geometric) else None
    return experiment.environments, gamma


def _labels(tables: Any) -> list[str]:
    with inside("agents"):
        if isinstance(_table(tables).get("kind"), str):
            raise InputError("each agent needs a table of its own, such as [agents.thompson]")
        return [_checks.label("a label", label) for label in tables]


def _discount(table: Any) -> Any:
    if "base" in (table := _table(table)):
        with inside("base"):
            table = table | {"base": _discount(table["base"])}
    return _make(DISCOUNTS, table)


def _environments(table: dict[str, Any], folder: Path) -> Any:
    table = dict(table)
    if isinstance(files := table.get("files"), str | list):
        patterns = [files] if isinstance(files, str) else files
        table["files"] = [_pattern(folder, x) if isinstance(x, str) else x for x in patterns]
    if "path" in table:
        if not isinstance(name := table.pop("path"), str):
            raise InputError(f"path is {shown(name)}; it must name an .npz or .csv file")
        if "column" in table or Path(name).suffix.lower() in (".csv", ".tsv"):
            return _make(ENVIRONMENTS, table | {"path": folder / Path(name).expanduser()})
        with inside(f"path {name!r}"):
            stored = _read_arrays(folder / Path(name).expanduser())
            if table.get("kind") in list(ENVIRONMENTS):
                maker = ENVIRONMENTS[table["kind"]]
                _check_names(inspect.signature(maker).parameters, stored, "array")
        table = stored | table
    return _make(ENVIRONMENTS, table)


def _pattern(folder: Path, pattern: str) -> str:
    """`pattern`, which is relative to `folder`. Brackets in `folder` are not wildcards."""
    path = Path(pattern).expanduser()
    return str(folder / path if (folder / path).exists() else glob.escape(str(folder)) / path)


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > 32 * _limits.ENTRIES:
            raise InputError(f"it unpacks to {size:,} bytes; the limit is {32 * _limits.ENTRIES:,}")
        _limits.check_memory("its arrays", 3 * size, "use a smaller class")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            "it must be an .npz of plain arrays, as numpy.savez writes; "
            f"pickled objects are never loaded ({error})"
        ) from None


def _make(kinds: Kinds, table: dict[str, Any]) -> Any:
    if PYTHON_OBJECT in table or table.get("kind") == "custom":
        raise InputError(_WAS_AN_OBJECT)
    if table.get("kind") == "parametric":
        raise InputError(
            'parametric takes Python objects; name a function that calls it, with kind = "python" '
            'and factory = "mine.py:name"'
        )
    settings = dict(table)
    if "kind" not in settings:
        raise InputError(f"kind is missing; it must be one of {', '.join(kinds)}")
    maker = kinds[_checks.choice("kind", settings.pop("kind"), kinds)]
    _check_keys(maker, settings)
    return maker(**settings)


def _check_keys(maker: Callable[..., Any], table: Mapping[str, Any]) -> None:
    _check_names(inspect.signature(maker).parameters, table, "key")
    for name, parameter in inspect.signature(maker).parameters.items():
        if parameter.default is parameter.empty and name not in table:
            raise InputError(f"{name} is missing")


def _check_names(allowed: Collection[str], table: Mapping[str, Any], what: str) -> None:
    for name in table:
        _checks.choice(what, name, allowed)


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"it is {shown(value)}; it must be a table")
    return value | {"kind": value["kind"].lower()} if isinstance(value.get("kind"), str) else value
