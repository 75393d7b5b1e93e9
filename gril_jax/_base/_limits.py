"""The largest input that is accepted, and the check that a job fits in memory."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from gril_jax._base._errors import InputError

STEPS = 10**9
RUNS = 10**8
CHECKPOINTS = 10**4
ENTRIES = 2**28  # of one tensor, so that a flat index fits 32 bits
FILE_BYTES = 2**28
REWARD = 1e100  # the largest |reward|, so that the variance of a total stays finite
GAUSSIAN = 1e30  # the largest mean, feature, standard deviation, or inverse of one

_SURELY_FREE = 2**22  # bytes. Asking the system takes a millisecond, which small work would feel

# For cgroups v2 and v1: the files of the memory limit and usage, and the keys in memory.stat of the
# file cache, which counts as usage but can be reclaimed.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_CPU_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def check_entries(what: str, *shape: int) -> None:
    """Refuse a tensor of this shape, before it is made, if it has over 2²⁸ entries."""
    entries = math.prod(map(int, shape))
    if entries > ENTRIES:
        axes = " × ".join(f"{n:,}" for n in shape)
        raise InputError(f"{what} would have {axes} entries; the limit is {ENTRIES:,}")


def check_factors(what: str, factors: dict[str, int], advice: str = "") -> None:
    """As `check_entries`, with named axes. Also checks for 60 bytes of free memory an entry."""
    entries = math.prod(factors.values())
    axes = " × ".join(f"{size:,} {name}" for name, size in factors.items())
    cause = f"the largest factor is the {max(factors, key=factors.__getitem__)}{advice}"
    if entries > ENTRIES:
        raise InputError(f"{what} would have {axes}, and the limit is {ENTRIES:,} entries; {cause}")
    check_memory(f"{what}, with {axes},", 60 * entries, cause)


def memory() -> int:
    """The bytes that are free, within the limits of any control groups."""
    return int(min([psutil.virtual_memory().available, *_room_in_cgroups(Path("/"))]))


def check_memory(what: str, size: float, advice: str) -> None:
    """Refuse work that needs `size` bytes if the machine does not have them free."""
    if size > _SURELY_FREE and size > (free := memory()):
        needed = format_bytes(size)
        left = format_bytes(free)
        raise InputError(f"{what} would need {needed} of memory, and {left} is free; {advice}")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, as Slurm and Docker set.

    Version 1 has a tree for each `controller`. Version 2 has one tree, whose controller is "".
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controller in controllers.split(","):
                for group in (Path(place), *Path(place).parents):
                    yield root / "sys/fs/cgroup" / controller / group.relative_to("/")


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """The bytes that each control group has left."""
    for controller, (limit, used, cached) in _MEMORY_FILES.items():
        for folder in _cgroups(root, controller):
            with suppress(OSError, ValueError):  # no such group here, or "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(room + sum(int(stat.get(name, 0)) for name in cached), 0)


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    """How many cores' worth of time each control group may use, rounded up."""
    quotas = []
    for controller, names in _CPU_FILES.items():
        for folder in _cgroups(root, controller):
            with suppress(OSError, ValueError):  # no such group here, or "max"
                quota, period = (int(x) for y in names for x in (folder / y).read_text().split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def power_of_two(most: int) -> int:
    """The largest power of 2 up to `most`, or 1. Such blocks, shards and chunks line up."""
    return 1 << (max(int(most), 1).bit_length() - 1)


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def cores() -> int:
    """How many cores this process can keep busy."""
    return min([len(core_ids()), *_cpu_quotas(Path("/"))])


def core_ids() -> list[int]:
    """The cores that this process may run on. A CPU quota does not shorten this list."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
