"""The kernels compiled for blocks of runs, spread over the devices."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gril_jax._core._compiling import (
    QUICK,
    Jitted,
    Options,
    Program,
    Retraced,
    cpu_options,
    jit,
)
from gril_jax._core._records import Array, Index, Record, static
from gril_jax._engine._reference import Kernel, Run, Setup

_CACHE_BYTES = 2**19  # of runs' state on one CPU core: half of a common level-2 cache
_CPU_WIDTH, _GPU_WIDTH = 1024, 2**19  # the most runs that a device takes at a time
_UNKNOWN_MEMORY = 2**32  # bytes, taken for a device that does not tell
_CPU_TURNS = 16  # the most such turns in one call, which spread the cost of Python
Function: TypeAlias = Jitted[..., Any] | Retraced[..., Any]
Lowered: TypeAlias = jax.stages.Lowered | Program


class Flat(Record):
    """A pytree taken apart once. Doing so at every call would cost as much as a short kernel."""

    leaves: list[Array]
    structure: Any = static()


class Compiled(NamedTuple):
    """A kernel's methods on a block of runs, whose arrays have the axes (turn, run, ...).

    The second is split between the devices. Each function is told how many turns are in use, and
    then its step numbers, in one array. So another number of runs does not compile again.
    """

    start: Function
    advance: Function
    read: Function
    shared: NamedSharding  # for what every device needs whole
    split: NamedSharding

    def for_study(self, setup: Setup) -> "Compiled":
        """Itself, unless `setup` has a user's code, which each study traces again."""
        functions: Any = self[:3]
        start, advance, read = (function.for_study(setup) for function in functions)
        return Compiled(start, advance, read, self.shared, self.split)

    def lower(self, name: str, setup: Flat, run: Run, shape: tuple[int, int]) -> Lowered:
        """One of the three, for blocks of this `shape` whose runs are like `run`."""

        def like(x: Any, axes: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
            one, sharding = jax.typeof(x), self.split if axes else self.shared
            return jax.ShapeDtypeStruct(
                axes + one.shape, one.dtype, sharding=sharding, weak_type=one.weak_type
            )

        block = jax.tree.map(
            partial(like, axes=shape), (run.stream, run.truth) if name == "start" else run
        )
        function: Function = getattr(self, name)
        return function.lower(jax.tree.map(like, setup), block, like(np.zeros(3, np.int32)))


def describe(on: tuple[Any, ...]) -> str:
    return f"{len(on)} × {on[0].device_kind}"


@functools.cache
def compiled(kernel: Kernel, on: tuple[Any, ...], tiny: bool) -> Compiled:
    """`tiny` says that a device takes a few small runs at a time."""
    mesh = Mesh(np.array(on), ("runs",))
    shared, split = PartitionSpec(), PartitionSpec(None, "runs")

    def over_runs(method: Callable[..., Any], steps: int, tuning: Options, **options: Any) -> Any:
        """`method` takes the setup, what the runs have of their own, and so many step numbers."""

        @jax.jit  # noqa: TID251  # it is compiled as a part of `block`
        def turn(flat: Flat, runs: Any, *t: Array) -> Any:
            return method(flat.structure.unflatten(flat.leaves), runs, *t)

        @functools.wraps(method, assigned=["__name__"])
        def block(flat: Flat, runs: Any, numbers: Array) -> Any:
            used, *t = numbers[: 1 + steps]
            first, turns = _row(runs, 0), len(jax.tree.leaves(runs)[0])
            if turns == 1:
                return jax.tree.map(lambda x: x[None], turn(flat, first, *t))
            in_place = method == kernel.advance

            def take(i: Array, done: Any) -> Any:
                found = turn(flat, _row(done if in_place else runs, i), *t)
                return jax.tree.map(
                    partial(lax.dynamic_update_index_in_dim, index=i, axis=0), done, found
                )

            def blank(x: Any) -> Array:
                return jnp.zeros((turns, *x.shape), x.dtype)

            done = runs if in_place else jax.tree.map(blank, turn.eval_shape(flat, first, *t))
            return lax.fori_loop(0, used, take, done)

        specs = (shared, split, shared)
        spread = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
        return jit(
            spread,
            tuning,
            platform=on[0].platform,
            out_shardings=NamedSharding(mesh, split),
            **options,
        )

    tuned = cpu_options(threads=len(on) == 1, barriers=not tiny)  # else each core has its own work
    return Compiled(
        start=over_runs(kernel.start, 0, QUICK),
        advance=over_runs(kernel.advance, 2, tuned, donate_argnums=1),
        read=over_runs(kernel.read, 1, tuned),
        shared=NamedSharding(mesh, shared),
        split=NamedSharding(mesh, split),
    )


def _row(tree: Any, i: Index) -> Any:
    return jax.tree.map(partial(lax.dynamic_index_in_dim, index=i, keepdims=False), tree)


def block_size(on: tuple[Any, ...], runs: int, run_bytes: int) -> tuple[int, int]:
    """How many runs a device takes at a time, and how many such turns a block has.

    The first is what fits the cache of a CPU, or the memory of a GPU.
    """
    if on[0].platform == "cpu":
        fit = min(max(_CACHE_BYTES * 5 // 4 // run_bytes, 2), _CPU_WIDTH, 2**26 // run_bytes)
        most = min(_CPU_TURNS, 16 * _CACHE_BYTES // (max(fit, 1) * run_bytes)) or 1
    else:  # a first guess, which `narrowed` corrects
        fit, most = min(_room(on[0]) // (2 * run_bytes), _GPU_WIDTH), 1
    share = math.ceil(runs / len(on))
    width = min(2 ** (max(fit, 1).bit_length() - 1), 2 ** (share - 1).bit_length())
    return int(width), int(most if share > width else 1)


def narrowed(device: Any, width: int, needs: Callable[[int], int]) -> int:
    """The first width from this one down whose compiled programs fit the device's memory."""
    while width > 1 and (size := needs(width)) > _room(device):
        width = 2 ** (max(width * _room(device) // size, 1).bit_length() - 1)
    return width


def bytes_of(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    parts = sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes
    return int(sum(parts) - sizes.alias_size_in_bytes)


def _room(device: Any) -> int:
    """For one block. The rest is for fragments, other agents' tables, and metrics on their way."""
    return int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)) * 3 // 5
