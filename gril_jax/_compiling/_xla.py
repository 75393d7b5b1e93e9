"""All that rests on no stable interface: XLA's options, JAX's private names, and programs on disk.

These are for speed alone, so each is used only on the versions of JAX in `TRIED`. The exceptions
are the options in `_REQUIRED`, which are given wherever XLA accepts them.
"""

import functools
import hashlib
import os
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from gril_jax._base._settings import option
from gril_jax._compiling._devices import Device

Options: TypeAlias = dict[str, str | int]

TRIED = ((0, 10), (0, 11), (0, 12))  # the minor versions of JAX that scripts/matrix runs

_REQUIRED: Options = {
    # In JAX 0.10.2, a reduction fused into a call of YNNPACK can be wrong (jax issue 39103).
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # On an H100, autotuning a draw for 262,144 runs does not end.
    "xla_gpu_autotune_level": 0,
}
# A CPU compiles in half the time, and may run at half the speed.
QUICK: Options = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 2}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False
# Whole loops and branches become CUDA graphs, so that a GPU does not wait for the host within them.
GRAPHS: Options = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
}
_MOST_CACHED_BYTES = 2**28


def is_tried() -> bool:
    return jax.__version_info__[:2] in TRIED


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


def options_for(platform: str, tuning: Options) -> Options:
    """The required options and the `tuning` that concern `platform`, and that this XLA accepts."""
    wanted = _REQUIRED | (tuning if is_tried() else {})
    return {
        name: value
        for name, value in wanted.items()
        if name.startswith("xla_gpu_") == (platform != "cpu") and _accepts(name, value)
    }


@functools.cache
def _accepts(name: str, value: str | int) -> bool:
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()  # noqa: TID251
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _unstable(module: str, name: str) -> Any:
    """A name that JAX does not promise to keep, or None if it is absent or this JAX is untried."""
    with suppress(ImportError):
        return getattr(import_module(module), name, None) if is_tried() else None
    return None


def constants_in_text() -> AbstractContextManager[None]:
    """Within, a program's text shows all its constants. JAX 0.12 holds those of over 1 kB apart.

    Without this, such a program has no digest, so it is neither cached nor resumed.
    """
    most_bytes = _unstable("jax._src.config", "embedded_constants_max_bytes")
    return nullcontext() if most_bytes is None else most_bytes(2**62)


def clear_with_jaxs_caches(cached: Callable[..., Any]) -> None:
    if register := _unstable("jax.extend.backend", "register_backend_cache"):
        register(cached, "gril_jax")


def compiled(lowered: jax.stages.Lowered, name: str, device: Device) -> jax.stages.Compiled:
    """Load the program called `name` from the user's cache folder, or compile it and store it.

    JAX's own cache is one for the whole process, so a library cannot turn it on for itself alone.
    """
    began = time.time()
    file = None
    with suppress(Exception):  # only speed needs the cache, whatever goes wrong with it
        file = _file_for(name, device)
    if file is None:
        return lowered.compile()
    try:
        program = _load(file, lowered, device)
    except Exception:  # it is absent or damaged, and unpickling can raise any type
        program = lowered.compile()
        with suppress(Exception):
            _store(program, file)
    jax.monitoring.record_event_time_span("/jax/core/compile/gril_jax", began, time.time())
    return program


def _file_for(name: str, device: Device) -> Path | None:
    """None if caching is off, JAX has a cache folder of its own, or others can use our folder."""
    import platformdirs

    topology_of = _unstable("jaxlib.xla_client", "get_topology_for_devices")
    wanted = option("jax_enable_compilation_cache") and not option("jax_compilation_cache_dir")
    if not (wanted and topology_of and hasattr(os, "geteuid")):
        return None
    folder = platformdirs.user_cache_path("gril_jax")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        return None
    _make_room(folder)
    hardware = device, topology_of([device]).fingerprint()
    software = jax.__version__, version("jaxlib"), device.client.platform_version
    flags = os.environ.get("XLA_FLAGS"), option("jax_disable_most_optimizations")
    key = hashlib.sha256(repr((name, hardware, software, flags)).encode()).hexdigest()
    return folder / f"{key}.program"


def _is_private(status: os.stat_result) -> bool:
    """Whether a file or folder is this user's, and closed to all others."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _load(file: Path, lowered: jax.stages.Lowered, device: Device) -> jax.stages.Compiled:
    """An entry is a pickle, which can run any code. So the very file that is read is checked."""
    with file.open("rb") as opened:
        if not _is_private(os.fstat(opened.fileno())):
            raise PermissionError(f"others may have written {file}")
        pickled = zlib.decompress(opened.read())  # whose checksum finds damage
    load = _unstable("jax.experimental.serialize_executable", "deserialize_and_load")
    program = load(pickled, lowered.in_tree, lowered.out_tree, device.client, [device])
    file.touch()
    return program


def _store(program: jax.stages.Compiled, file: Path) -> None:
    pickled, *_ = _unstable("jax.experimental.serialize_executable", "serialize")(program)
    # The new file is private. If a kill leaves it behind, `_make_room` removes it in time.
    with tempfile.NamedTemporaryFile(suffix=file.suffix, dir=file.parent, delete=False) as new:
        new.write(zlib.compress(pickled, 1))
    Path(new.name).replace(file)


@functools.cache
def _make_room(folder: Path) -> None:
    """Once in a process, delete the programs that were used the longest ago."""
    files = sorted(folder.glob("*.program"), key=os.path.getmtime, reverse=True)
    for file, total in zip(files, np.cumsum(list(map(os.path.getsize, files))), strict=True):
        if total > _MOST_CACHED_BYTES:
            file.unlink(missing_ok=True)
