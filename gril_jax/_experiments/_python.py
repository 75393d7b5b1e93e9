"""An agent, a class or a metric that a file of the user's makes."""

import hashlib
import inspect
import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gril_jax._core._errors import InputError, shown, unknown
from gril_jax._study._experiment import Factory

KIND = "python"


def make(table: dict[str, Any], folder: Path, base: type) -> tuple[Any, Factory]:
    """Run the file, and call the factory in it with the table's other keys."""
    settings = {key: value for key, value in table.items() if key not in ("kind", "factory")}
    made, factory = named(table.get("factory"), folder, base, settings)
    return made, factory._replace(table=table | {"factory": factory.table})


def named(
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
        if name not in usable:
            raise unknown(f"name in {file}", name, usable)
        made = names[name]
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
