"""How many runs a device takes at once, and where each run is among the blocks.

A *turn* is the runs that a kernel takes together: as many as fit a core's cache, or a GPU's memory.
A *block* is the turns of one call of a program, so its arrays have the axes (turn, run, ...), or
(turn, ..., run) if the kernel wants that. In a stack of setups with few runs each, a turn is
several *strips*, each with a setup of its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from gril_jax._base._arrays import Array, key_as_data
from gril_jax._base._limits import power_of_two
from gril_jax._compiling._devices import Device
from gril_jax._engine._choice import Work

_CACHE_BYTES = 2**19  # of runs' state on one CPU core: half of a common level-2 cache
_CPU_WIDTH, _GPU_WIDTH = 1024, 2**19  # the most runs that a device takes at a time
_UNKNOWN_MEMORY = 2**32  # bytes, taken for a device that does not tell
_CPU_TURNS, _CPU_CALL = 32, 2**13  # the most turns, and runs, of a CPU in one call
_CALL_BYTES = 2**27  # of a device's runs in one call, idle memory included
_USUAL_WIDTH = 256  # of all studies in which compiling takes longer than running
_SHORT_STUDY, _SHORT_RUN = 2**24, 2**14  # the most steps of such a study, and of a padded run
_STACK_BYTES, _OWN_BYTES = 2**28, 2**20  # of a CPU's stack, and of the arrays of one of its setups
_GPU_ROOM = 8  # times those two


class Shape(NamedTuple):
    """Of a block."""

    turns: int
    width: int  # the runs of a turn
    strips: int = 1  # that those are in

    def in_strips(self, runs: int) -> "Shape":
        """The same, with as many strips as fit if each setup has so many `runs`."""
        return self._replace(strips=power_of_two(self.width // runs))


class Dealt(NamedTuple):
    """Runs dealt into blocks like cards: with B blocks, turn i goes to block i mod B.

    The runs are numbered through all setups. Spare places hold copies of a setup's last run.
    """

    places: Int[np.ndarray, "B turns width"]  # the run in each place
    owners: Int[np.ndarray, "B turns strips"]  # the setup of each strip
    used: list[int]  # how many of each block's turns hold runs
    positions: int | Int[np.ndarray, " N"]  # for `fetch`: where the runs are, or how many

    def in_order(self, order: Int[np.ndarray, " N"]) -> "Dealt":
        """The same places, taken by the runs in this `order`."""
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order)) if np.isscalar(self.positions) else self.positions
        return self._replace(places=order[self.places], positions=positions)


def deal(setups: int, runs: int, shape: Shape, threads: int) -> Dealt:
    """So many `runs` of each setup, in as few blocks as give the `threads` the same work."""
    length = shape.width // shape.strips
    each = math.ceil(runs / length)  # strips
    turns = math.ceil(setups * each / shape.strips)
    blocks = min(math.ceil(turns / (shape.turns * threads)) * threads, turns)
    strips = np.minimum(np.arange(blocks * shape.turns * shape.strips), setups * each - 1)
    owners, number = np.divmod(strips[:, None], each)
    places = owners * runs + np.minimum(number * length + np.arange(length), runs - 1)
    positions = (each * length * np.arange(setups)[:, None] + np.arange(runs)).ravel()
    return Dealt(
        places.reshape(shape.turns, blocks, shape.width).swapaxes(0, 1),
        owners.reshape(shape.turns, blocks, shape.strips).swapaxes(0, 1),
        [len(range(block, turns, blocks)) for block in range(blocks)],
        positions if setups > 1 else runs,
    )


def fetch(blocks: list[Any], runs: int | Array, axis: int = 0) -> Any:
    """One pytree of NumPy arrays, with the first `runs` of `blocks`, or those at these places.

    In each turn, the runs are on this `axis`. Keys come as their data.
    """
    needed = runs if isinstance(runs, int) else int(runs.max()) + 1

    def join(*parts: Array) -> Array:
        place = parts[0].ndim - 1 if axis else 1
        used = math.ceil(needed / (len(parts) * parts[0].shape[place]))
        turns = [np.moveaxis(np.asarray(key_as_data(x))[:used], place, 1) for x in parts]
        in_order = np.stack(turns, axis=1)
        by_place = in_order.reshape(math.prod(in_order.shape[:3]), *in_order.shape[3:])
        return by_place[:runs] if isinstance(runs, int) else by_place.take(runs, 0, mode="clip")

    return jax.tree.map(join, *blocks)


class Sizes(NamedTuple):
    """In bytes."""

    run: int  # all that one run carries
    busy: int  # what it touches at most steps
    own: int  # the arrays in which a setup differs from the others of its stack


def block_shape(on: tuple[Device, ...], work: Work, setups: int, sizes: Sizes) -> Shape:
    """A CPU's widths are a factor of 4 apart, so that few programs serve all numbers of runs."""
    share = math.ceil(setups * work.runs / len(on))
    if on[0].platform != "cpu":  # a first guess, which `narrowed` corrects
        padded = math.ceil(setups * power_of_two(2 * work.runs - 1) / len(on))
        fit = min(_room(on[0]) // (2 * sizes.busy), _GPU_WIDTH)
        return Shape(1, power_of_two(min(fit, 2 * padded - 1))).in_strips(work.runs)
    fit = min(max(_CACHE_BYTES * 5 // 4 // sizes.busy, 2), _CPU_WIDTH, 2**26 // sizes.busy)
    width = widest = power_of_two(fit)
    usual = min(widest, _USUAL_WIDTH)
    runs = work.study_runs or work.runs
    may_pad = 2 * share >= usual or (work.steps <= _SHORT_RUN and usual >= 16)
    if is_short := may_pad and setups * max(runs, usual) * work.steps <= _SHORT_STUDY:
        width = widest = usual
    elif setups > 1:  # so that a setup's runs fill their last turn too
        width = widest = min(widest, max(power_of_two(work.runs), _USUAL_WIDTH))
    while width > 1 and share < 3 / 4 * width and not is_short:
        width = max(width // 4, 1)
    turns = min(_CPU_TURNS, _CPU_CALL // width) if width == widest else 3
    shape = Shape(turns, width) if is_short else Shape(turns, width).in_strips(work.runs)
    room = min(40 * _CACHE_BYTES // sizes.busy, _CALL_BYTES // sizes.run) // width
    room = min(room, 8 * _OWN_BYTES // (shape.strips * sizes.own + 1))
    return shape._replace(turns=max(min(turns, room), 1))


def most_stacked(on: tuple[Device, ...], runs: int, run_bytes: int, own_bytes: int) -> int:
    """How many setups of so many `runs` to take together: 1 if those fill a block alone."""
    on_cpu = on[0].platform == "cpu"
    full, room = (_CPU_CALL, 1) if on_cpu else (_GPU_WIDTH, _GPU_ROOM)
    if 2 * runs > full or own_bytes > room * _OWN_BYTES:
        return 1
    strips = math.ceil(runs / _USUAL_WIDTH) if on_cpu else 1  # each with a copy of those arrays
    return max(room * _STACK_BYTES // (2 * runs * run_bytes + strips * own_bytes), 1)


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
