"""Compiled programs on disk, in the user's cache folder.

JAX's own cache is one for the whole process, so a library cannot turn it on for itself alone.
"""

import functools
import hashlib
import os
import time
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jaxlib import xla_client

_MOST_BYTES = 2**28


def option(name: str) -> Any:
    """One of JAX's global options."""
    return getattr(jax.config, name, None) or jax.config.values[name]


def compiled(lowered: jax.stages.Lowered, name: str, on: tuple[Any, ...]) -> jax.stages.Compiled:
    """Load the program called `name` from the disk, or else compile `lowered` and store it."""
    began = time.time()
    if (file := _file_for(name, on)) is None:
        return lowered.compile()
    try:  # zlib's checksum finds a file that was cut short, or that two processes wrote at once
        saved = zlib.decompress(file.read_bytes()), lowered.in_tree, lowered.out_tree
        program = serialize_executable.deserialize_and_load(*saved, on[0].client, on)
        file.touch()
    except (OSError, zlib.error, jax.errors.JaxRuntimeError):
        program = lowered.compile()
        with suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            file.write_bytes(zlib.compress(serialize_executable.serialize(program)[0], 1))
    jax.monitoring.record_event_time_span("/jax/core/compile/gril_jax", began, time.time())
    return program


def _file_for(name: str, on: tuple[Any, ...]) -> Path | None:
    """The cache file, or None if the user has turned caching off or given JAX their own folder."""
    if not option("jax_enable_compilation_cache") or option("jax_compilation_cache_dir"):
        return None
    with suppress(ImportError, OSError, jax.errors.JaxRuntimeError):  # only speed needs a cache
        import platformdirs

        hardware = xla_client.get_topology_for_devices(list(on)).fingerprint()
        software = jax.__version__, version("jaxlib"), on[0].client.platform_version
        flags = os.environ.get("XLA_FLAGS"), option("jax_disable_most_optimizations")
        key = hashlib.sha256(repr((name, on, hardware, software, flags)).encode()).hexdigest()
        return _with_room(platformdirs.user_cache_path("gril_jax")) / f"{key}.program"
    return None


@functools.cache
def _with_room(folder: Path) -> Path:
    """Make the cache folder, and once in a process delete its least recently used files."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files = sorted(folder.glob("*.program"), key=os.path.getmtime, reverse=True)
    for file, total in zip(files, np.cumsum(list(map(os.path.getsize, files))), strict=True):
        if total > _MOST_BYTES:
            file.unlink(missing_ok=True)
    return folder
