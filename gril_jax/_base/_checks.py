"""Turn what a user gave into numbers, arrays, labels and settings, or say what is wrong with it."""

import dataclasses
import json
import math
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gril_jax._base import _limits
from gril_jax._base._errors import InputError, shown, unknown

SUM_TOLERANCE = 1e-4
PerArm: TypeAlias = float | Sequence[float]  # one number for all arms, or one for each


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, ends: str = "[]"
) -> float:
    """A finite number from `low` to `high`. `ends` gives the interval's brackets, such as "[)"."""
    given = _scalar(value)
    above = given > low or (given == low and ends[0] == "[")
    below = given < high or (given == high and ends[1] == "]")
    if not (math.isfinite(given) and above and below):
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}".replace("inf]", "inf)")
        raise InputError(f"{name} is {shown(value)}; it must be a number in {interval}")
    return float(given)


def integer(name: str, value: Any, low: int, high: int) -> int:
    """A whole number from `low` to `high`. A float such as 1e5 is accepted."""
    given = _scalar(value)
    if not (low <= given <= high and given == int(given)):
        raise InputError(
            f"{name} is {shown(value)}; it must be a whole number from {low:,} to {high:,}"
        )
    return int(given)


def shape(name: str, value: Any) -> float:
    """A parameter of a Gamma, Beta or Dirichlet prior."""
    return number(name, value, 1e-12, 1e9)


def spread(name: str, value: Any) -> float:
    """A standard deviation, from 1e-30 to 1e30, so that (mean / deviation)² stays finite."""
    return number(name, value, 1 / _limits.GAUSSIAN, _limits.GAUSSIAN)


def location(name: str, value: Any) -> float:
    """A Gaussian mean, at most 1e30 in size."""
    return number(name, value, -_limits.GAUSSIAN, _limits.GAUSSIAN)


def each(name: str, value: Any, check: Callable[[str, Any], float]) -> PerArm:
    """One number that passes `check`, or a list of them as a tuple."""
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return tuple(check(f"{name}[{i}]", x) for i, x in enumerate(value))
    return check(name, value)


def for_arms(name: str, value: Any, check: Callable[[str, Any], float], arms: int) -> PerArm:
    """As `each`, where a list must have one number for each of the `arms`."""
    if isinstance(values := each(name, value, check), tuple) and len(values) != arms:
        raise InputError(
            f"{name} lists {len(values):,}, and there are {arms:,} arms; give one number, or a "
            "list with one for each arm"
        )
    return values


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {shown(value)}; it must be true or false")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise unknown(name, value, allowed)
    return value


def table(value: Any, keys: Collection[str], example: str) -> Mapping[str, Any]:
    """A table of settings that has only these `keys`."""
    if not isinstance(value, Mapping):
        raise InputError(f"it is {shown(value)}; it must be a table, such as {example}")
    return {choice("key", key, keys): x for key, x in value.items()}


def label(name: str, value: Any) -> str:
    """Text that names an agent or a member: one line, with no control characters."""
    if (
        not isinstance(value, str)
        or not 0 < len(value.strip()) <= 200
        or any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in value)
    ):
        raise InputError(f"{name} is {shown(value)}; it must be text of 1 to 200 characters")
    return str(value)


def real(name: str, value: Any, *layouts: str) -> NDArray[Any]:
    """`value` as an array with the rank of one of `layouts`, such as "M S A"."""
    if hasattr(value, "toarray"):  # SciPy's sparse matrices have two axes, even for a vector
        _limits.check_entries(name, *value.shape)
        is_vector = 1 in value.shape and all(" " not in layout for layout in layouts)
        value = value.toarray().ravel() if is_vector else value.toarray()
    try:
        given = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} is ragged; lists at one depth must have one length") from None
    if given.dtype.kind not in "biuf":
        raise InputError(f"{name} is {shown(value)}; it must hold only real numbers")
    if given.ndim not in [len(layout.split()) for layout in layouts] or given.size == 0:
        allowed = " or ".join(f"[{', '.join(layout.split())}]" for layout in layouts)
        raise InputError(f"{name} has shape {list(given.shape)}; it must be {allowed}, not empty")
    _limits.check_entries(name, *given.shape)
    return given


def array(
    name: str, value: Any, *layouts: str, low: float = -math.inf, high: float = math.inf
) -> NDArray[np.float64]:
    """As `real`, but a float64 copy whose entries are finite and from `low` to `high`."""
    numbers = np.array(real(name, value, *layouts), dtype=np.float64, order="C")
    require(name, numbers, np.isfinite(numbers), "it must be finite")
    require(name, numbers, numbers >= low, f"it must be at least {low:g}")
    require(name, numbers, numbers <= high, f"it must be at most {high:g}")
    return numbers


def integers(name: str, value: Any, *layouts: str, low: int, high: int) -> NDArray[np.int32]:
    numbers = array(name, value, *layouts)
    valid = (numbers == np.floor(numbers)) & (numbers >= low) & (numbers <= high)
    require(name, numbers, valid, f"it must be a whole number from {low:,} to {high:,}")
    return numbers.astype(np.int32)


def rewards(name: str, value: Any, *layouts: str) -> NDArray[np.float64]:
    return array(name, value, *layouts, low=-_limits.REWARD, high=_limits.REWARD)


def locations(name: str, value: Any, *layouts: str) -> NDArray[np.float64]:
    return array(name, value, *layouts, low=-_limits.GAUSSIAN, high=_limits.GAUSSIAN)


def distributions(name: str, value: Any, *layouts: str) -> NDArray[np.float64]:
    """An array whose last axis sums to 1 within the tolerance, renormalised."""
    probabilities = array(name, value, *layouts, low=0)
    sums = probabilities.sum(axis=-1)
    error = np.abs(sums - 1)
    rule = f"probabilities must sum to 1 within {SUM_TOLERANCE:g}"
    require(name, sums, error <= SUM_TOLERANCE * (1 + 1e-9), rule, verb="sums to")
    # A row that is right to rounding stays as it is, so equal probabilities stay equal.
    probabilities /= np.where(error < 1e-15, 1, sums)[..., None]
    return probabilities


def broadcast(name: str, value: NDArray[Any], layout: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """`value` with its axes of size 1 stretched to `shape`."""
    if any(size not in (1, wanted) for size, wanted in zip(value.shape, shape, strict=True)):
        raise wrong_shape(name, value, layout, shape)
    return np.broadcast_to(value, shape)


def wrong_shape(name: str, value: NDArray[Any], layout: str, shape: tuple[int, ...]) -> InputError:
    axes = ", ".join(layout.split())
    return InputError(f"{name} has shape {list(value.shape)}; it must be [{axes}] = {list(shape)}")


def require(name: str, values: Any, valid: Any, rule: str, *, verb: str = "is") -> None:
    """Raise an error that names the first entry of `values` that is not `valid`, and the `rule`."""
    if not np.all(valid):
        index = np.unravel_index(np.argmin(valid), np.shape(valid))
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise InputError(f"{name}{place} {verb} {values[index]:.10g}; {rule}")


def _scalar(value: Any) -> Any:
    """`value` as a Python number. Anything else becomes NaN, which fails every comparison."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return value if is_number and -1e308 < value < 1e308 else math.nan


def check_shape(name: str, value: Any, shape: Sequence[Any]) -> None:
    """Check the shape of an array that may be traced.

    In `shape`, None stands for one axis of any size, and ... for any number of axes.
    """
    import chex  # slow to import, and only the functional API needs it

    try:
        chex.assert_shape(value, shape)
    except AssertionError:
        wanted = ", ".join({None: "any", ...: "..."}.get(size, str(size)) for size in shape)
        raise InputError(f"{name} has shape {list(value.shape)}; it must be [{wanted}]") from None


PYTHON_OBJECT = "python_object"  # in a table, the key that names an object that TOML cannot hold


def checked(default: Any, check: Callable[..., Any], *limits: Any, **options: Any) -> Any:
    """A field of `Settings`, which is replaced by `check(name, value, *limits, **options)`.

    If its default is None, a value of None is left as it is. Every other value enters a study's
    digest, so a setting that is added within a version must default to None, or folders that were
    begun without it will not resume.
    """

    def apply(name: str, value: Any) -> Any:
        return None if value is default is None else check(name, value, *limits, **options)

    return dataclasses.field(default=default, metadata={"check": apply})


class Settings:
    """The base of agents, discounts and metrics. `kind` is the name that a file uses."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        """Check the `checked` fields, also those to which a subclass has given another default."""
        bases = filter(dataclasses.is_dataclass, type(self).__mro__)
        fields = (x for base in bases for x in dataclasses.fields(base) if "check" in x.metadata)
        for name, check in {x.name: x.metadata["check"] for x in fields}.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


def is_ours(value: object) -> bool:
    """Whether the class of `value` is defined in gril_jax. A user's subclass is not."""
    return type(value).__module__.startswith("gril_jax.")


def as_table(value: Any) -> Any:
    """`value` as plain numbers, text, lists and tables."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple) and not callable(value):
        return [as_table(item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_table(item) for key, item in value.items() if item is not None}
    owner = type(value)
    if is_ours(value) and dataclasses.is_dataclass(value) and isinstance(value, Settings):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return as_table({"kind": getattr(value, "kind", None), **fields})
    return {PYTHON_OBJECT: getattr(value, "__qualname__", owner.__qualname__)}


def has_user_code(settings: Any) -> bool:
    """Whether `settings` holds a Python object that cannot be written to a file, only named."""
    return f'"{PYTHON_OBJECT}":' in json.dumps(as_table(settings))
