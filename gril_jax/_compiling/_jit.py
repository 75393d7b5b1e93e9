"""What may be traced and compiled only once.

JAX keeps a function's trace for as long as the function lives. A user's function may read data that
has changed since, so it is traced again for each study, and its program decides what is reused.
"""

import functools
import hashlib
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

import jax

from gril_jax._base._arrays import size_of
from gril_jax._base._records import Record, is_built_in, static
from gril_jax._compiling import _xla
from gril_jax._compiling._devices import Device, default_device, platform_traced_for, traced_for
from gril_jax._compiling._xla import QUICK, Options

P = ParamSpec("P")
R = TypeVar("R")

_SMALL = 2**20  # bytes of arguments
_TRACING = jax.make_user_context()  # its value is a part of the key of each of JAX's caches
# What a program's text does not show: a call to the host or to a library, or a constant held apart.
_OWN_CALLS = r"lapack_|(cpu|cu|hip)_(l|di)gamma_ffi|Sharding|SPMD|xla\.sdy\.|[cm]hlo\."  # JAX's
_OPAQUE = re.compile(rf"custom_call @(?!{_OWN_CALLS})|jax\.const\b")
# JAX hands a batch of matrices to XLA's threads, and waits for them on one of those very threads.
# As many such calls at once as there are cores would wait for ever, so their programs take turns.
_LAPACK_ON_A_BATCH = re.compile(r"custom_call @lapack_.*tensor<\d+x\d+x\d+x")
_LAPACK_IN_USE = threading.Lock()


def afresh(function: Callable[P, R]) -> Callable[P, R]:
    """A copy of `function` that JAX must trace again, with all the `jit`s and loops within it."""
    mark = object()

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _TRACING(mark):
            return function(*args, **kwargs)

    return call


def shapes_of(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.eval_shape`, which traces again only if the `args` bring a user's code."""
    with jax.disable_jit(False):
        return jax.eval_shape(function if is_built_in(args) else afresh(function), *args)


def _remembering(function: Callable[..., R]) -> Callable[..., R]:
    """Cache the latest 128 results of `function`, until `jax.clear_caches` is called."""
    cached = functools.lru_cache(maxsize=128)(function)
    _xla.clear_with_jaxs_caches(cached)
    return cached


class _UserCodeError(Exception):
    """Raised where a user's code would enter the cache of traces that all studies share."""


class _Others(Record):
    """A call's keyword arguments, and its arguments that are constants at compile time."""

    named: dict[str, Any]
    constants: tuple[Hashable, ...] = static()


class Jitted(Generic[P, R]):
    """Like `jax.jit`, with the options of XLA that are required, and those in `tuning`.

    No jitted function may call it. Arguments that bring a user's code are traced at each call; see
    `for_study`. Those from the place `constants_from` on are not traced.
    """

    def __init__(self, function: Callable[P, R], tuning: Options, settings: dict[str, Any]) -> None:
        self.function = function
        self.tuning = tuning
        self.settings = settings
        self._traced = _remembering(self._trace)
        self.__module__ = function.__module__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        split = self.settings.get("constants_from", len(args))
        given = *args[:split], _Others(kwargs, args[split:])
        return cast(R, self.program(*given)(*given))

    def __reduce__(self) -> Any:
        """Pickle it by name, as the function that it decorates would be."""
        return self.function.__qualname__

    def program(self, *args: Any) -> "Program":
        """The traced program for arguments of these shapes and types."""
        leaves, structure = jax.tree.flatten(args)
        device = self.settings.get("device") or default_device()
        where = device, platform_traced_for(device), jax.enable_x64.value
        key = structure, tuple(map(jax.typeof, leaves)), *where
        with suppress(_UserCodeError):
            return self._traced(*key)
        return Retraced(self).program(*args)

    def for_study(self, parts: Any) -> "Jitted[P, R]":
        """A version to call throughout one study. If `parts` has a user's code, it traces once."""
        return self if is_built_in(parts) else Retraced(self)

    def _trace(
        self, structure: Any, types: tuple[Any, ...], device: Device, platform: str, x64: bool
    ) -> "Program":
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
        args = structure.unflatten(shapes)
        settings = dict(self.settings)
        settings.pop("constants_from", None)
        options = _xla.options_for(device.platform, self.tuning)
        with traced_for(platform):
            return Program(self._to_trace(args), args, compiler_options=options, **settings)

    def _to_trace(self, args: Any) -> Callable[P, R]:
        if not is_built_in(args):
            raise _UserCodeError
        return self.function


class Retraced(Jitted[P, R]):
    """A copy of a `Jitted` that traces a user's code again, and keeps those traces to itself."""

    def __init__(self, jitted: Jitted[P, R]) -> None:
        super().__init__(jitted.function, jitted.tuning, jitted.settings)
        self._original = jitted

    def __reduce__(self) -> Any:
        return Retraced, (self._original,)

    def _to_trace(self, args: Any) -> Callable[P, R]:
        return afresh(self.function)


class Program:
    """What a function computes now from the leaves of its arguments. Equal ones compile once.

    It runs on `device`, by default JAX's. `digest` is the same in every process, or None if the
    program does not show all that it does.
    """

    _results: Any  # the structure of the function's result

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        platform: str | None = None,
        device: Device | None = None,
        **settings: Any,
    ) -> None:
        leaves, structures = zip(*map(jax.tree.flatten, args), strict=True)

        def flat(*leaves: list[Any]) -> list[Any]:
            given = list(map(jax.tree.unflatten, structures, leaves))
            others = given.pop() if isinstance(given[-1], _Others) else _Others({}, ())
            result = function(*given, *others.constants, **others.named)
            arrays, self._results = jax.tree.flatten(result)
            return arrays

        if not platform:  # else the name would enter a study's digest
            flat.__name__ = getattr(function, "__name__", flat.__name__)
        if device:
            placed = jax.sharding.SingleDeviceSharding(device)
            settings |= {"in_shardings": placed, "out_shardings": placed}
        # Were unused arguments dropped, programs that read different ones would look alike.
        jitted = jax.jit(flat, keep_unused=True, **settings)  # noqa: TID251
        platforms = (platform,) if platform else None
        with _xla.constants_in_text(), jax.disable_jit(False):
            self.lowered = jitted.trace(*leaves).lower(lowering_platforms=platforms)
        text = self.lowered.as_text()
        self.digest = None if _OPAQUE.search(text) else hashlib.sha256(text.encode()).hexdigest()
        self.device = device or default_device()
        self.settings = repr(settings)
        self._key = self.digest or object(), self.settings, self.device
        self.takes_turns = bool(_LAPACK_ON_A_BATCH.search(text))
        self._executable: jax.stages.Compiled | None = None
        self._compiling = threading.Lock()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __call__(self, *args: Any) -> Any:
        """Run the program. In place of an argument, it also takes the list of that one's leaves."""
        executable = self.compile()
        leaves = map(jax.tree.leaves, args)
        with jax.disable_jit(False):
            if not self.takes_turns:
                return self._results.unflatten(executable(*leaves))
            with _LAPACK_IN_USE:
                return self._results.unflatten(jax.block_until_ready(executable(*leaves)))

    def compile(self) -> jax.stages.Compiled:
        with self._compiling:  # since several threads may make the first call at once
            self._executable = self._executable or _compiled(self)
        return self._executable


@_remembering
def _compiled(program: Program) -> jax.stages.Compiled:
    if not program.digest:
        return program.lowered.compile()
    return _xla.compiled(program.lowered, program.digest + program.settings, program.device)


def jit(function: Callable[P, R], tuning: Options | None = None, **settings: Any) -> Jitted[P, R]:
    return Jitted(function, tuning or {}, settings)


def sized_jit(function: Callable[P, R], tuning: Options | None = None) -> Callable[P, R]:
    """A `jit` that optimises less for small arguments, where compiling outlasts running."""
    quick = jit(function, QUICK)
    full = jit(function, tuning)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (quick if size_of(args) <= _SMALL else full)(*args, **kwargs)

    return call


def tuned_jit(function: Callable[P, R]) -> Callable[P, R]:
    return sized_jit(function, _xla.cpu_options(threads=True, barriers=True))


@dataclass
class Seconds:
    compiling: float = 0.0
    running: float = 0.0


@contextmanager
def timed() -> Iterator[Seconds]:
    """Yields the seconds spent within, which are filled in at the end."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    seconds = Seconds()
    began = time.time()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    reached = began
    for start, end in sorted(spans):  # spans overlap, so take their union
        seconds.compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    seconds.running = time.time() - began - seconds.compiling
