"""The kernels compiled for blocks of runs, spread over the devices."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
    cpu_options,
    jit,
)
from gril_jax._core._records import Array, Index
from gril_jax._engine._reference import Kernel, Run, Setup

_CACHE_BYTES = 2**19  # of runs' state on one CPU core: half of a common level-2 cache
_CPU_WIDTH, _GPU_WIDTH = 1024, 2**19  # the most runs that a device takes at a time
_UNKNOWN_MEMORY = 2**32  # bytes, taken for a device that does not tell
_USUAL_WIDTH, _SHORT_STUDY = 256, 2**24  # a width, and the steps of all runs
_CPU_TURNS = 16  # the most such turns in one call, which spread the cost of Python


class Compiled(NamedTuple):
    """A kernel's methods on a block of runs, whose arrays have the axes (turn, run, ...).

    The second is split between the devices. Each function takes the setup, the block, and three
    numbers: how many turns are in use, and its steps. So other numbers of runs share its program.
    """

    functions: dict[str, Jitted[..., Any]]  # start, advance and read
    shared: NamedSharding  # for what every device needs whole
    split: NamedSharding

    def for_study(self, setup: Setup) -> "Compiled":
        """The same functions, unless `setup` has a user's code, which each study traces again."""
        return self._replace(functions={k: x.for_study(setup) for k, x in self.functions.items()})

    def program(self, name: str, setup: Setup, run: Run, shape: tuple[int, int]) -> Program:
        """One of the three, for blocks of this `shape` whose runs are like `run`."""
        one = (run.stream, run.truth) if name == "start" else run
        block = jax.tree.map(lambda x: x.update(shape=shape + x.shape), one)
        return self.functions[name].program(setup, block, np.zeros(3, np.int32))


def describe(on: tuple[Any, ...]) -> str:
    return f"{len(on)} × {on[0].device_kind}"


@functools.cache
def compiled(kernel: Kernel, on: tuple[Any, ...], tiny: bool) -> Compiled:
    """`tiny` says that a device takes a few small runs at a time."""
    mesh = Mesh(np.array(on), ("runs",))
    shared, split = (NamedSharding(mesh, x) for x in (PartitionSpec(), PartitionSpec(None, "runs")))

    def over_runs(method: Callable[..., Any], steps: int, tuning: Options, **options: Any) -> Any:
        """`method` takes the setup, what the runs have of their own, and so many step numbers."""
        turn = jax.jit(lambda *args: method(*args))  # noqa: TID251  # so that it is traced once

        @functools.wraps(method, assigned=["__name__"])
        def block(setup: Setup, runs: Any, numbers: Array) -> Any:
            used, *t = numbers[: 1 + steps]
            first, turns = _row(runs, 0), len(jax.tree.leaves(runs)[0])
            if turns == 1:
                return jax.tree.map(lambda x: x[None], turn(setup, first, *t))
            in_place = method == kernel.advance

            def take(i: Array, done: Any) -> Any:
                found = turn(setup, _row(done if in_place else runs, i), *t)
                put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
                return jax.tree.map(put, done, found)

            def blank(x: Any) -> Array:
                return jnp.zeros((turns, *x.shape), x.dtype)

            done = runs if in_place else jax.tree.map(blank, turn.eval_shape(setup, first, *t))
            return lax.fori_loop(0, used, take, done)

        specs = {"in_specs": (shared.spec, split.spec, shared.spec), "out_specs": split.spec}
        spread = jax.shard_map(block, mesh=mesh, check_vma=False, **specs)
        places = {"on": on, "in_shardings": (shared, split, shared), "out_shardings": split}
        return jit(spread, tuning, **places, **options)

    tuned = cpu_options(threads=len(on) == 1, barriers=not tiny)  # else each core has its own work
    functions = {
        "advance": over_runs(kernel.advance, 2, tuned, donate_argnums=1),
        "read": over_runs(kernel.read, 1, tuned),
        "start": over_runs(kernel.start, 0, QUICK),
    }
    return Compiled(functions, shared, split)


def _row(tree: Any, i: Index) -> Any:
    return jax.tree.map(partial(lax.dynamic_index_in_dim, index=i, keepdims=False), tree)


def block_size(
    on: tuple[Any, ...], runs: int, run_bytes: int, steps: float = math.inf
) -> tuple[int, int]:
    """How many runs a device takes at a time, and how many such turns a block has.

    The first is at most what fits the cache of a CPU, or the memory of a GPU. A CPU's widths are a
    factor of 4 apart, so that few programs serve all numbers of runs.
    """
    share = math.ceil(runs / len(on))
    if on[0].platform != "cpu":  # a first guess, which `narrowed` corrects
        fit = min(_room(on[0]) // (2 * run_bytes), _GPU_WIDTH)
        return _power_of_two(min(fit, 2 * share - 1)), 1
    fit = min(max(_CACHE_BYTES * 5 // 4 // run_bytes, 2), _CPU_WIDTH, 2**26 // run_bytes)
    widest = _power_of_two(fit)
    if short := runs * steps <= _SHORT_STUDY and min(widest, 2 * share) >= _USUAL_WIDTH:
        widest = _USUAL_WIDTH  # compiling takes longer than running, so all such share a program
    width = widest
    while width > 1 and share < 3 / 4 * width and not short:
        width = max(width // 4, 1)
    turns = min(_CPU_TURNS if width == widest else 3, 16 * _CACHE_BYTES // (width * run_bytes))
    return width, max(turns, 1)


def _power_of_two(most: int) -> int:
    """The largest up to `most`, or else 1."""
    return 1 << (max(int(most), 1).bit_length() - 1)


def narrowed(device: Any, width: int, needs: Callable[[int], int]) -> int:
    """The first width from this one down whose compiled programs fit the device's memory."""
    while width > 1 and (size := needs(width)) > _room(device):
        width = _power_of_two(width * _room(device) // size)
    return width


def bytes_of(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    parts = sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes
    return int(sum(parts) - sizes.alias_size_in_bytes)


def _room(device: Any) -> int:
    """For one block. The rest is for fragments, other agents' tables, and metrics on their way."""
    return int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)) * 3 // 5
