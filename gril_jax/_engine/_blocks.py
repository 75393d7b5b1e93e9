"""How many runs a device takes at once, and where each run is among the blocks.

A *turn* is the runs that a kernel takes together: as many as fit a core's cache, or a GPU's memory.
A *block* is the turns of one call of a program, so its arrays have the axes (turn, run, ...).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from gril_jax._core._devices import Device
from gril_jax._core._limits import power_of_two
from gril_jax._core._records import Array

_CACHE_BYTES = 2**19  # of runs' state on one CPU core: half of a common level-2 cache
_CPU_WIDTH, _GPU_WIDTH = 1024, 2**19  # the most runs that a device takes at a time
_UNKNOWN_MEMORY = 2**32  # bytes, taken for a device that does not tell
_USUAL_WIDTH, _SHORT_STUDY = 256, 2**24  # a width, and the steps of all runs
_CPU_TURNS, _CPU_CALL = 32, 2**13  # the most such turns, and runs, of a device in one call


class Shape(NamedTuple):
    """Of a block."""

    turns: int
    width: int  # the runs of a turn


class Dealt(NamedTuple):
    """Runs dealt into blocks like cards: with B blocks, turn i goes to block i mod B."""

    places: Int[np.ndarray, "B turns width"]  # each place's run. The last run fills spare places
    used: list[int]  # how many of each block's turns hold runs


def deal(runs: int, shape: Shape, threads: int) -> Dealt:
    """Into as few blocks as give each of the `threads` the same work."""
    turns = math.ceil(runs / shape.width)
    blocks = min(math.ceil(turns / (shape.turns * threads)) * threads, turns)
    places = np.minimum(np.arange(blocks * math.prod(shape)), runs - 1)
    used = [len(range(block, turns, blocks)) for block in range(blocks)]
    return Dealt(places.reshape(shape.turns, blocks, shape.width).swapaxes(0, 1), used)


def fetch(blocks: list[Any], runs: int | Array) -> Any:
    """One pytree of NumPy arrays, with the first `runs` of `blocks`, or those at these places."""
    chosen = slice(runs) if isinstance(runs, int) else runs
    needed = runs if isinstance(runs, int) else int(runs.max()) + 1

    def join(*parts: Array) -> Array:
        used = math.ceil(needed / (len(parts) * parts[0].shape[1]))
        in_order = np.stack([part[:used] for part in parts], axis=1)
        return in_order.reshape(math.prod(in_order.shape[:3]), *in_order.shape[3:])[chosen]

    return jax.tree.map(join, *jax.device_get(blocks))


def block_shape(
    on: tuple[Device, ...], runs: int, run_bytes: int, steps: float = math.inf
) -> Shape:
    """A CPU's widths are a factor of 4 apart, so that few programs serve all numbers of runs."""
    share = math.ceil(runs / len(on))
    if on[0].platform != "cpu":  # a first guess, which `narrowed` corrects
        fit = min(_room(on[0]) // (2 * run_bytes), _GPU_WIDTH)
        return Shape(1, power_of_two(min(fit, 2 * share - 1)))
    fit = min(max(_CACHE_BYTES * 5 // 4 // run_bytes, 2), _CPU_WIDTH, 2**26 // run_bytes)
    widest = power_of_two(fit)
    if short := runs * steps <= _SHORT_STUDY and min(widest, 2 * share) >= _USUAL_WIDTH:
        widest = _USUAL_WIDTH  # compiling takes longer than running, so all such share a program
    width = widest
    while width > 1 and share < 3 / 4 * width and not short:
        width = max(width // 4, 1)
    turns = min(_CPU_TURNS, _CPU_CALL // width) if width == widest else 3
    turns = min(turns, 40 * _CACHE_BYTES // (width * run_bytes))
    return Shape(max(turns, 1), width)


def narrowed(device: Device, width: int, needs: Callable[[int], int]) -> int:
    """The first width from this one down whose compiled programs fit the device's memory."""
    while width > 1 and (size := needs(width)) > _room(device):
        width = power_of_two(width * _room(device) // size)
    return width


def bytes_of(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    parts = sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes
    return int(sum(parts) - sizes.alias_size_in_bytes)


def _room(device: Device) -> int:
    """The bytes for one block: 3/5 of the device. The rest is for tables, metrics and waste."""
    return int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)) * 3 // 5
