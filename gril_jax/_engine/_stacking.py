"""Which setups take their steps in one call, and on which devices.

A *stack* is setups whose programs are the same, and which differ only in their arrays: agents with
other constants, or points of a sweep. Stacking changes no trajectory.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gril_jax._base._arrays import NEVER, is_key, size_of
from gril_jax._base._timelines import HostSeries, Timeline, windows
from gril_jax._compiling._devices import Device, devices, devices_for, platform_traced_for
from gril_jax._compiling._jit import shapes_of
from gril_jax._engine._blocks import most_stacked
from gril_jax._engine._choice import Choice, Work, choose
from gril_jax._engine._reference import start
from gril_jax._engine._run import Run, Setup


class Stack(NamedTuple):
    choices: dict[int, Choice]  # by the setup's index
    on: tuple[Device, ...]


def stacks(setups: Sequence[Setup], work: Work) -> Iterator[Stack]:
    """Each setup is in one. A stack that is too small to fill a GPU goes to the CPU."""
    for stack in _stacks_on(devices(), dict(enumerate(setups)), work):
        on = devices_for(len(stack.choices) * (work.study_runs or work.runs))
        if on == stack.on:
            yield stack
        else:
            yield from _stacks_on(on, {i: setups[i] for i in stack.choices}, work)


def _stacks_on(on: tuple[Device, ...], setups: dict[int, Setup], work: Work) -> Iterator[Stack]:
    alike: dict[Hashable, dict[int, Choice]] = {}
    for index, setup in setups.items():
        choice = choose(setup, work, platform_traced_for(on[0]))
        alike.setdefault(len(setups) > 1 and _signature(choice), {})[index] = choice
    for group in alike.values():
        indices = list(group)
        most = _most_together([x.setup for x in group.values()], on, work) if indices[1:] else 1
        for part in np.array_split(indices, math.ceil(len(indices) / most)):
            yield Stack({index: group[index] for index in part.tolist()}, on)


def _signature(choice: Choice) -> Hashable:
    """Equal for setups that have the same program at every step."""
    leaves, structure = jax.tree.flatten(windows(choice.setup, 1)[0])
    # A plan's later windows may have other shapes, and NumPy cannot compare or stack keys.
    changing = (x for x in jax.tree.leaves(choice.setup) if _may_change_shape(x))
    same_objects = tuple(map(id, [*changing, *filter(is_key, leaves)]))
    return choice.kernel, structure, tuple(map(jax.typeof, leaves)), same_objects


def _may_change_shape(leaf: Any) -> bool:
    is_plan = isinstance(leaf, Timeline) and not isinstance(leaf, HostSeries)
    return is_plan and leaf.window(1)[1] < NEVER


def _most_together(setups: list[Setup], on: tuple[Device, ...], work: Work) -> int:
    columns = leaves_by_place(windows(setup, 1)[0] for setup in setups)
    own_bytes = size_of([columns[place][0] for place in differing(columns)])
    return most_stacked(on, work.runs, size_of(layout(setups[0])), own_bytes)


def leaves_by_place(setups: Iterable[Setup]) -> list[tuple[Any, ...]]:
    """For each place among a setup's leaves, the array that each setup has there."""
    return list(zip(*map(jax.tree.leaves, setups), strict=True))


def differing(columns: list[tuple[Any, ...]]) -> set[int]:
    """The places at which the setups' arrays are not all equal."""
    return {
        place
        for place, (first, *others) in enumerate(columns)
        if not all(x is first or np.array_equal(x, first, equal_nan=True) for x in others)
    }


def layout(setup: Setup) -> Run:
    """The shapes and types of what one run carries."""
    return shapes_of(start, windows(setup, 1)[0], np.uint64(0), np.int32(0))
