"""The devices in use, and the options that XLA needs to compile rightly and well for a CPU."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")
Options: TypeAlias = dict[str, str | int]

# In JAX 0.10.2, fusing a reduction into a call of YNNPACK can give wrong numbers (jax issue 39103).
SAFE: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def devices() -> tuple[Any, ...]:
    """The device of `jax.default_device` if one is set, else all of the default backend's."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return tuple(jax.local_devices(backend=chosen))
    return (chosen,)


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


def jit(function: Callable[P, R], tuning: Options | None = None, **settings: Any) -> Callable[P, R]:
    """`jax.jit`, with `SAFE` and `tuning` on a CPU. No jitted function may call the result."""

    @functools.cache
    def compiled_for(platform: str) -> Callable[P, R]:
        wanted = SAFE | (tuning or {}) if platform == "cpu" else {}
        options = {name: value for name, value in wanted.items() if _known(name, value)}
        return jax.jit(function, compiler_options=options, **settings)  # noqa: TID251

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled_for(devices()[0].platform)(*args, **kwargs)

    return call


def tuned_jit(function: Callable[P, R]) -> Callable[P, R]:
    return jit(function, cpu_options(threads=True, barriers=True))


@functools.cache
def _known(name: str, value: str | int) -> bool:
    """These options are no stable interface. One that XLA has dropped is left out."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()  # noqa: TID251
    except jax.errors.JaxRuntimeError:
        return False
    return True
