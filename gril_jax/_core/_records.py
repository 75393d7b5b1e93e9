"""Arrays, look-ups in tables, and what kernels take: records, and timelines of them."""

import dataclasses
import functools
import math
import sys
from abc import ABC, abstractmethod
from typing import Any, Generic, Self, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._core import _limits
from gril_jax._core._checks import is_ours
from gril_jax._core._errors import InputError
from gril_jax._core._settings import own_settings

Array: TypeAlias = jax.Array | np.ndarray  # NumPy's on the host, and JAX's in a kernel
Index: TypeAlias = Integer[Array, ""] | np.integer | int  # a step, member, state or action
Indices: TypeAlias = Integer[Array, "..."] | Index  # any number of them
Real: TypeAlias = Float[Array, ""] | float
Flag: TypeAlias = Bool[Array, ""] | bool
NEVER = 2**31 - 1  # a step that no run reaches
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
    record, (first, second) = object.__new__(cls), _fields(cls)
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


def pick(table: Array, *index: Indices) -> jax.Array:
    """`table[*index]` by one flat, unchecked look-up. An axis of size 1 takes any index."""
    axes, rest = table.shape[: len(index)], table.shape[len(index) :]
    rows = jnp.asarray(table).reshape(math.prod(axes), *rest)
    if len(rows) == 1:
        found = rows[0]
    else:  # `rows[flat]` would also compute an index for each of the other axes
        flat = flat_index(axes, *index)[..., None]
        kept = tuple(range(flat.ndim - 1, flat.ndim - 1 + len(rest)))
        layout = lax.GatherDimensionNumbers(kept, (0,), (0,))
        found = lax.gather(rows, flat, layout, (1, *rest), mode="promise_in_bounds")
    return jnp.broadcast_to(found, np.broadcast_shapes(*map(np.shape, index)) + rest)


def flat_index(shape: tuple[int, ...], *index: Indices) -> Int[jax.Array, "..."]:
    flat = jnp.int32(0)
    for size, i in zip(shape, index, strict=True):
        if size > 1:
            before, i = jnp.broadcast_arrays(flat, jnp.asarray(i, jnp.int32))
            flat = before * size + i
    return flat


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of their shapes."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def key_as_data(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


T = TypeVar("T", covariant=True)
Tree = TypeVar("Tree")


class Timeline(ABC):
    """Data that changes over the steps, and is held on the host a *window* of steps at a time.

    It is a leaf of an actor or a tally, and offers its windows' methods. Before each call of a
    kernel, the driver puts the present window in its place.
    """

    _stays_on_host = True

    @abstractmethod
    def window(self, t: int) -> tuple[Any, int]:
        """A pytree that serves step `t`, and the first later step that it does not serve."""

    @abstractmethod
    def whole(self, last: int) -> Any:
        """One window for all steps up to `last`."""

    def _serving(self, t: Index) -> Any:
        if isinstance(t, jax.core.Tracer):
            raise InputError("a plan or a schedule must be a field of the actor that reads it")
        with own_settings(), jax.ensure_compile_time_eval():
            return self.window(int(t))[0]


def windows(tree: Tree, t: int) -> tuple[Tree, int]:
    """`tree` with each timeline replaced by its window at `t`, and the step where one ends."""
    leaves, structure = jax.tree.flatten(tree)
    opened = [leaf.window(t) if isinstance(leaf, Timeline) else (leaf, NEVER) for leaf in leaves]
    end = min((until for _, until in opened), default=NEVER)
    return jax.tree.unflatten(structure, [window for window, _ in opened]), end


def wholes(tree: Tree, last: int) -> Tree:
    """`tree` with each timeline replaced by one window up to step `last`."""
    return jax.tree.map(lambda x: x.whole(last) if isinstance(x, Timeline) else x, tree)


class Series(ABC, Generic[T]):
    """A value, which may be a pytree, for each step."""

    @abstractmethod
    def at(self, t: Index) -> T: ...


class Fixed(Record, Series[T]):
    value: T

    def at(self, t: Index) -> T:
        return self.value


class Rows(Record, Series[T]):
    """A row of `values` for each step from `first` on."""

    first: Index
    values: T

    def at(self, t: Index) -> T:
        return jax.tree.map(lambda column: pick(column, t - self.first), self.values)


class Pieces(Record, Series[T]):
    """A row of `values` for each stretch of steps."""

    ends: Int[Array, " K"]
    values: T

    def at(self, t: Index) -> T:
        return jax.tree.map(lambda column: pick(column, jnp.sum(self.ends[:-1] <= t)), self.values)


class HostSeries(Timeline, Series[T]):
    def at(self, t: Index) -> T:
        return self._serving(t).at(t)


class Formula(HostSeries[T]):
    """A function of the step that the host evaluates."""

    WIDTH = 2**14
    _latest: Rows[T] | None = None

    @abstractmethod
    def evaluate(self, t: Int[np.ndarray, "..."]) -> T: ...

    def window(self, t: int) -> tuple[Rows[T], int]:
        first = t - (t - 1) % self.WIDTH
        if self._latest is None or self._latest.first != first:
            steps = np.arange(first, first + self.WIDTH)
            self._latest = Rows(np.int32(first), self.evaluate(steps))
        return self._latest, first + self.WIDTH

    def whole(self, last: int) -> Rows[T]:
        _limits.check_entries(
            "a table over the steps", last, size_of(self.evaluate(np.ones(1, int)))
        )
        return Rows(np.int32(1), self.evaluate(np.arange(1, last + 1)))


class Piecewise(HostSeries[T]):
    """A value that the host works out, and that holds for a stretch of steps."""

    @abstractmethod
    def piece(self, t: int) -> tuple[T, int]:
        """The value at step `t`, and the first later step that has another."""

    def window(self, t: int) -> tuple[Series[T], int]:
        value, end = self.piece(t)
        return Fixed(value), end

    def whole(self, last: int) -> Series[T]:
        pieces = [self.piece(1)]
        while pieces[-1][1] <= last:
            _limits.check_entries("a table over the steps", len(pieces), size_of(pieces[0]))
            pieces.append(self.piece(pieces[-1][1]))
        values, ends = zip(*pieces, strict=True)
        return Pieces(np.array(ends), jax.tree.map(lambda *x: np.stack(x), *values))
