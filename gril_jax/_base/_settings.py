"""The options of JAX under which every study is traced and run, whatever the user has set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax


@contextmanager
def own_settings() -> Iterator[None]:
    """Fix, for this thread, each option that would change a study's numbers and not its digest."""
    with (
        jax.enable_x64(True),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("highest"),  # by default a GPU keeps three digits of float32
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def option(name: str) -> Any:
    """The value of one of JAX's options in this thread."""
    return jax.config.values[name]
