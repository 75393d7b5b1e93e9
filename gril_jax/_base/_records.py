"""Records: the frozen dataclasses of arrays that kernels take."""

import dataclasses
import functools
import sys
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from gril_jax._base._checks import is_ours

_PLAIN = (int, float, str, np.generic, np.dtype, type(None))


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `Record` as a constant that kernels are compiled for."""
    return dataclasses.field(default=default, metadata={"static": True})


def size_along(field: str, axis: int) -> Any:
    """A property of a `Record`: the length of an axis of one of its arrays."""
    return property(lambda record: int(getattr(record, field).shape[axis]))


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Record:
    """A subclass is a frozen dataclass and a JAX pytree."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "_stays_on_host"):  # a timeline that offers a record's methods
            return
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@functools.cache
def _fields(cls: Any) -> tuple[list[str], list[str]]:
    """The names of a record's arrays and constants. Found on first use, as unpickling needs."""
    constant = {field.name: "static" in field.metadata for field in dataclasses.fields(cls)}
    return [x for x in constant if not constant[x]], [x for x in constant if constant[x]]


def _flatten(record: Any) -> Any:
    return tuple(tuple(getattr(record, x) for x in names) for names in _fields(record.__class__))


def _unflatten(cls: Any, constants: Any, arrays: Any) -> Any:
    """Rebuild a record without `__init__`, whose annotations do not hold for batches or shapes."""
    record = object.__new__(cls)
    first, second = _fields(cls)
    vars(record).update(zip(first + second, (*arrays, *constants), strict=True))
    if hasattr(cls, "__post_init__"):
        record.__post_init__()
    return record


def is_built_in(tree: Any) -> bool:
    """Whether only gril_jax's own code can be reached through a pytree's nodes and constants.

    That code reads nothing but its arguments, so what was traced for one study serves the next.
    """
    nodes: list[Any] = [jax.tree.structure(tree)]
    for node in nodes:
        nodes += node.children()
        for part in jax.tree.leaves(node.node_data(), lambda x: type(x) not in (tuple, list)):
            if isinstance(part, jax.tree_util.PyTreeDef):
                nodes.append(part)
            elif not (isinstance(part, _PLAIN) or is_ours(part) or _is_our_definition(part)):
                return False
    return True


def _is_our_definition(part: Any) -> bool:
    """A standard container, or one of gril_jax's top-level classes and functions."""
    module, name = (str(getattr(part, x, "")) for x in ("__module__", "__qualname__"))
    if module.startswith("gril_jax."):
        return getattr(sys.modules.get(module), name, None) is part
    return any(part is x for x in (tuple, list, dict, type(None), jax.tree_util.Partial))
