"""The devices that compute a study, and the platform that a program is being traced for."""

import os
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias

import jax

from gril_jax._base import _checks
from gril_jax._base._errors import InputError
from gril_jax._base._limits import cores
from gril_jax._base._settings import option

Device: TypeAlias = Any  # one of JAX's

# With fewer runs than this for each of the host's cores, an H100 mostly waits for its launches.
_RUNS_TO_A_CORE = 1024
_MOST_CORES = 16
_COUNT_FLAG = re.compile(r"xla_force_host_platform_device_count=(\d+)")
_TRACED_FOR = jax.make_user_context()  # its value is a part of the key of each of JAX's caches


def default_device() -> Device:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def devices() -> tuple[Device, ...]:
    """The device of each thread that calls programs: every GPU once, or the CPU once for each core.

    A `jax.default_device` that is one GPU is used alone. If the user has told JAX how many CPU
    devices to have, that is the number of threads.
    """
    first = default_device()
    if first.platform == "cpu":
        return (first,) * (_stated_cpu_devices() or cores())
    one_chosen = not isinstance(jax.default_device.value, str | None)
    return (first,) if one_chosen else tuple(jax.local_devices(backend=first.platform))


def devices_for(runs: float) -> tuple[Device, ...]:
    """`devices`, or the CPU's if so many `runs` would leave a GPU idle and none was asked for."""
    if jax.default_device.value is None and runs < _RUNS_TO_A_CORE * min(cores(), _MOST_CORES):
        with suppress(RuntimeError), on_device("cpu"):  # JAX may have been started without a CPU
            return devices()
    return devices()


def on_device(device: str | None) -> AbstractContextManager[Any]:
    """Within, studies run on that kind of device, "cpu" or "gpu". None leaves the choice open."""
    if device is None:
        return nullcontext()
    if _checks.choice("device", device, ["cpu", "gpu"]) == "gpu" and jax.default_backend() != "gpu":
        raise InputError('JAX finds no GPU; for an NVIDIA one, pip install "jax[cuda13]"')
    return jax.default_device(device)


def _stated_cpu_devices() -> int:
    flag = _COUNT_FLAG.search(os.environ.get("XLA_FLAGS", ""))
    return max(option("jax_num_cpu_devices"), 0) or (int(flag[1]) if flag else 0)


def describe(on: tuple[Device, ...]) -> str:
    return f"{len(on)} × {on[0].device_kind}"


def traced_for(platform: str) -> AbstractContextManager[None]:
    """Within, primitives take the forms that suit `platform`. Every form runs on every device."""
    return _TRACED_FOR(platform)


def platform_traced_for(device: Device | None = None) -> str:
    """The platform that `traced_for` has set, or else that of `device` or the default device."""
    return str(_TRACED_FOR.value or (device or default_device()).platform)


def on_gpu() -> bool:
    """Whether the primitives that are being traced should take their forms for a GPU."""
    return platform_traced_for() != "cpu"
