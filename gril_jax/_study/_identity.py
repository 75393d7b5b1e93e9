"""What a user's code adds to a study: traced programs, and the arrays that they are given."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gril_jax._core._compiling import Program
from gril_jax._core._records import Array, Index
from gril_jax._core._timelines import windows
from gril_jax._engine._driver import key_as_data
from gril_jax._engine._reference import Kernel, Setup
from gril_jax._results._dataset import OPAQUE
from gril_jax.envs._priors import Law


class Traced(NamedTuple):
    program: str | None  # a hash, or None if the program does not show all that it does
    leaves: list[Any]  # arrays and timelines

    @classmethod
    def of_law(cls, law: Law) -> "Traced":
        return cls(_program(Law.draw, law, jax.random.key(0)), [])

    @classmethod
    def of_run(cls, setup: Setup, leaves: list[Any]) -> "Traced":
        """Trace one run on the reference kernel. Every other kernel computes the same steps."""
        origins, t = (np.zeros(1, np.uint64), np.zeros(1, np.int32)), np.int32(1)
        return cls(_program(_run, windows(setup, 1)[0], origins, t, t), leaves)


def digest_of(settings: Any, parts: list[Traced], last: int) -> str:
    """A hash that is the same in every process, or random if a program has no hash of its own."""
    programs = [part.program or uuid.uuid4().hex for part in parts]
    digest = hashlib.sha256(repr((settings, programs)).encode())
    with jax.enable_x64(True):
        for array in (x for part in parts for leaf in part.leaves for x in _over_time(leaf, last)):
            digest.update(repr((array.shape, array.dtype.name)).encode() + array.tobytes())
    return digest.hexdigest() + ("" if all(part.program for part in parts) else OPAQUE)


def _over_time(leaf: Any, last: int) -> Iterator[np.ndarray]:
    """An array, or the arrays of each of a timeline's windows up to step `last`."""
    t = 1
    while t <= last:
        window, t = windows(leaf, t)
        yield from (np.asarray(key_as_data(x)) for x in jax.tree.leaves(window))


def _run(setup: Setup, origins: tuple[Array, Array], t: Index, stop: Index) -> Any:
    kernel = Kernel()
    block = kernel.advance(setup, kernel.start(setup, origins), t, stop)
    return block, kernel.read(setup, block, stop)


def _program(function: Callable[..., Any], *args: Any) -> str | None:
    """A hash of the program, lowered for a CPU from shapes alone, so the same on any device."""

    def like(x: Any) -> jax.ShapeDtypeStruct:
        one = jax.typeof(x)
        return jax.ShapeDtypeStruct(one.shape, one.dtype, weak_type=one.weak_type)

    return Program(function, jax.tree.map(like, args), platform="cpu").digest
