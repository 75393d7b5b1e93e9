"""Mazes on a grid, in which the agent does not know where the reward is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._errors import InputError, shown
from gril_jax._fast import _random
from gril_jax.envs._class import FiniteClass, finite_class, kind
from gril_jax.envs._forms._tabular import from_branches

_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1), "stay": (0, 0)}
_LARGEST = 50


@kind
def gridworld(
    *,
    map: str | Sequence[str] | None = None,
    size: int = 10,
    seed: int = 0,
    walls: float = 0.2,
    traps: int = 0,
    theta: float = 0.75,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The members are the dispenser's possible places, in reading order, named like "r2c5".

    The actions are up, down, left, right and stay, and the agent knows where it is. A step costs 1
    and walking into a wall costs 5. Any other step that ends on the dispenser pays 100 instead,
    with probability `theta`. A trap cannot be left, and each step in it costs 5.

    Args:
        map: rows of `.` floor, `#` wall, `T` trap, `S` the start (by default the top left) and
            `D` a possible place (by default any floor that can be reached).
        size: without a map, the side of a random maze,
        seed: its seed,
        walls: the share of its cells that are walls,
        traps: and its number of traps.
        theta: the probability that the dispenser pays.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member.
    """
    theta = _checks.number("theta", theta, 0, 1)
    maze = _random_maze(size, seed, walls, traps) if map is None else _read_map(map)
    start = _start(maze)
    floor = _reachable(maze, start)
    kept = floor | scipy.ndimage.binary_dilation(floor) & (maze == "T")
    if np.any((maze == "D") & ~floor):
        raise InputError("map has a D that cannot be reached from the start")
    places = np.argwhere(maze == "D" if np.any(maze == "D") else floor)
    cells = np.array([start, *(cell for cell in np.argwhere(kept) if tuple(cell) != start)])
    _limits.check_memory("the class", 2000 * len(places) * len(cells), "use a smaller maze")

    state_at = np.full(np.add(maze.shape, 2), -1)  # with a border of walls
    state_at[tuple(cells.T + 1)] = np.arange(len(cells))
    target = state_at[tuple(np.moveaxis(cells[:, None] + list(_MOVES.values()) + 1, -1, 0))]
    blocked = (target < 0) | (maze[tuple(cells.T)] == "T")[:, None]
    next_state = np.where(blocked, np.arange(len(cells))[:, None], target)
    pays = theta * (~blocked & (next_state == state_at[tuple(places.T + 1)][:, None, None]))
    reward = np.stack([np.where(blocked, WALL, STEP), np.full(blocked.shape, PRIZE)], axis=-1)
    form = from_branches(np.stack([1 - pays, pays], axis=-1), next_state[..., None], reward)

    def named(where: NDArray[Any]) -> list[str]:
        return [f"r{row}c{column}" for row, column in where]

    drawing = {
        "rows": ["".join(row) for row in np.where(kept, maze, "#")],
        "cells": cells.tolist(),
        "places": places.tolist(),
    }
    labels = {"action": list(_MOVES), "state": named(cells), "observation": named(cells)}
    made = finite_class(form, prior, named(places) if names is None else names)
    return dataclasses.replace(made, labels=labels | {"maze": drawing})


def _read_map(text: Any) -> NDArray[np.str_]:
    lines = text.splitlines() if isinstance(text, str) else text
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise InputError(f"map is {shown(text)}; it must be text, or a list of rows")
    rows = [row for row in ("".join(line.split()).upper() for line in lines) if row]
    if not 0 < len(rows) <= _LARGEST or len(rows[0]) > _LARGEST:
        raise InputError(f"map has {len(rows)} rows; it may have 1 to {_LARGEST} rows and columns")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise InputError(
                f"map: row {number} has {len(row)} cells, and row 1 has {len(rows[0])}"
            )
        for cell in set(row) - set(".#TSD"):
            raise InputError(f"map: row {number} has {cell!r}; a cell is one of . # T S D")
    return np.array([list(row) for row in rows])


def _random_maze(size: Any, seed: Any, walls: Any, traps: Any) -> NDArray[np.str_]:
    """The first of the seed's mazes in which the start reaches most of the floor."""
    size = _checks.integer("size", size, 2, _LARGEST)
    seed = _checks.integer("seed", seed, 0, 2**63 - 1)
    solid = round(_checks.number("walls", walls, 0, 0.35) * size**2)
    traps = _checks.integer("traps", traps, 0, size**2 // 10)
    for attempt in range(1000):
        words = _random.streams(seed, np.array([attempt]), np.arange(1, size**2))
        order = 1 + np.argsort(words)
        cells = np.full(size**2, ".")
        cells[order[:solid]] = "#"
        cells[order[solid : solid + traps]] = "T"
        maze = cells.reshape(size, size)
        if _reachable(maze, (0, 0)).sum() >= 0.8 * np.sum(maze == "."):
            return maze
    raise InputError("walls and traps leave no maze that is mostly connected; use fewer")


def _start(maze: NDArray[np.str_]) -> tuple[int, int]:
    (row, column), *others = np.argwhere(maze == "S").tolist() or [[0, 0]]
    if others or maze[row, column] in "#T":
        raise InputError("map needs one S, or floor at the top left, to start from")
    return row, column


def _reachable(maze: NDArray[np.str_], start: tuple[int, int]) -> NDArray[np.bool_]:
    regions, _ = scipy.ndimage.label(~np.isin(maze, ["#", "T"]))
    return regions == regions[start]


STEP = -1.0
WALL = -5.0
PRIZE = 100.0
