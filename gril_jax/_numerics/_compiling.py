"""The devices in use, and the options that XLA needs to compile rightly and well for a CPU."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import jax

from gril_jax._numerics._records import size_of
from gril_jax._support._limits import cores

P = ParamSpec("P")
R = TypeVar("R")
Options: TypeAlias = dict[str, str | int]

_COUNT_FLAG = "xla_force_host_platform_device_count"
# In JAX 0.10.2, fusing a reduction into a call of YNNPACK can give wrong numbers (jax issue 39103).
SAFE: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# It compiles in half the time, and may run at half the speed.
QUICK: Options = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 2}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False
_SMALL = 2**20  # bytes of arguments


def devices() -> tuple[Any, ...]:
    """The device of `jax.default_device` if one is set, else all of the default backend's.

    Unless the user has said how many CPU devices there are, each core is one, which is faster than
    letting XLA split the work of one.
    """
    chosen = jax.default_device.value
    if chosen is not None and not isinstance(chosen, str):
        return (chosen,)
    found = tuple(jax.local_devices(backend=chosen))
    unsaid = jax.config.values["jax_num_cpu_devices"] < 0 and _COUNT_FLAG not in os.environ.get(
        "XLA_FLAGS", ""
    )
    return _cores_as_devices(cores()) if unsaid and found[0].platform == "cpu" else found


@functools.cache
def _cores_as_devices(number: int) -> tuple[Any, ...]:
    """On a client of our own, since JAX's fixes its number once, for the whole program."""
    with suppress(ImportError, TypeError):  # it is no stable interface, and only speed needs it
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(num_devices=number)
        return tuple(client.local_devices())
    return tuple(jax.local_devices(backend="cpu"))


def cpu_options(*, threads: bool, barriers: bool) -> Options:
    """`threads` lets one operation use several cores, and `barriers` keeps fusions apart."""
    passes = [] if threads else ["cpu-parallel-task-assigner"]
    if barriers:
        # The first removes `optimization_barrier` before fusion. The second, which speeds up loops
        # over very few runs, cannot compile one that is left.
        passes += ["cse_barrier_expander", "small-while-loop-hoisting"]
    return {
        "xla_disable_hlo_passes": ",".join(passes),
        "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors
    }


class Jitted(Generic[P, R]):
    """`jax.jit`, with `SAFE` and `tuning` on a CPU. No jitted function may call it."""

    def __init__(self, function: Callable[P, R], tuning: Options, settings: dict[str, Any]) -> None:
        self._function, self._tuning, self._settings = function, tuning, settings
        self._platform = settings.pop("platform", None)  # by default, that of `devices`
        self._jitted: dict[str, Any] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._for_device()(*args, **kwargs)

    def lower(self, *shapes: Any) -> jax.stages.Lowered:
        """Trace it. If any thread compiles the result, a later call uses that."""
        return self._for_device().lower(*shapes)

    def _for_device(self) -> Any:
        if (platform := self._platform or devices()[0].platform) not in self._jitted:
            wanted = SAFE | self._tuning if platform == "cpu" else {}
            options = {name: value for name, value in wanted.items() if _known(name, value)}
            self._jitted[platform] = jax.jit(  # noqa: TID251
                self._function, compiler_options=options, **self._settings
            )
        return self._jitted[platform]


def jit(function: Callable[P, R], tuning: Options | None = None, **settings: Any) -> Jitted[P, R]:
    return Jitted(function, tuning or {}, settings)


def sized_jit(function: Callable[P, R], tuning: Options | None = None) -> Callable[P, R]:
    """For planning, where on small arrays compiling takes far longer than running."""
    quick, full = jit(function, QUICK), jit(function, tuning)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (quick if size_of(args) <= _SMALL else full)(*args, **kwargs)

    return call


def tuned_jit(function: Callable[P, R]) -> Callable[P, R]:
    return sized_jit(function, cpu_options(threads=True, barriers=True))


@functools.cache
def _known(name: str, value: str | int) -> bool:
    """These options are no stable interface. One that XLA has dropped is left out."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()  # noqa: TID251
    except jax.errors.JaxRuntimeError:
        return False
    return True
