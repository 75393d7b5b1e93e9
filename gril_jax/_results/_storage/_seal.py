"""Guard HDF5 against the two things that crash it: a damaged file, and a write that fails.

A result.nc has a CRC-32 after the end of its HDF5 data, where other readers ignore it. It is in the
file itself, so that no copy or kill can separate the two.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gril_jax._support._errors import InputError

_SIGNATURE, _TAG = b"\x89HDF\r\n\x1a\n", b"gril-crc"
_TRAILER = struct.Struct("<8sI")
_END_FIELD = {0: 40, 1: 44, 2: 28, 3: 28}  # where each version of the superblock says the data end
_PIECE = 2**22


def append_checksum(path: Path) -> None:
    with path.open("rb+") as file:
        end = _end_of_data(file)
        trailer = _TRAILER.pack(_TAG, _checksum(file, end))
        file.truncate(end)
        file.seek(end)
        file.write(trailer)


def verify(path: Path) -> None:
    """Refuse a damaged file. One with no checksum, as xarray writes it, has its size checked."""
    with path.open("rb") as file:
        end, size = _end_of_data(file), file.seek(0, os.SEEK_END)
        if size < end:
            raise InputError(f"it is damaged: it has {size:,} of its {end:,} bytes")
        file.seek(-_TRAILER.size, os.SEEK_END)
        tail = file.read()
        has_checksum = size == end + _TRAILER.size or tail.startswith(_TAG)
        if has_checksum and tail != _TRAILER.pack(_TAG, _checksum(file, end)):
            raise InputError("it is damaged: its checksum is wrong")


def _end_of_data(file: BinaryIO) -> int:
    head = file.read(64)
    if len(head) < 64 or not head.startswith(_SIGNATURE) or head[8] not in _END_FIELD:
        raise InputError("it is damaged, or not a result: it does not begin as netCDF-4 does")
    return int(struct.unpack_from("<Q", head, _END_FIELD[head[8]])[0])


def _checksum(file: BinaryIO, end: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, end, _PIECE):
        checksum = zlib.crc32(file.read(min(_PIECE, end - start)), checksum)
    return checksum


class ErrorDeferringFile(io.FileIO):
    """A file on which no write seems to fail, since HDF5 crashes after one that does.

    From the first failure on it keeps what is written in memory, until `check` raises the error.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        if self._error:
            raise OSError(self._error.errno, self._error.strerror, os.fspath(str(self.name)))

    def write(self, data: Any) -> int:
        start, rest = self.tell(), memoryview(data).cast("B")
        try:
            while len(rest) and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        if self._error:
            self._unwritten.append((start, bytes(data)))
            self.seek(start + len(self._unwritten[-1][1]))
        return self.tell() - start

    def readinto(self, buffer: Any) -> int:
        start, target = self.tell(), memoryview(buffer).cast("B")
        found = super().readinto(target) or 0
        if not self._error:
            return found
        target[found:] = bytes(len(target) - found)
        for place, data in self._unwritten:
            low, high = max(place, start), min(place + len(data), start + len(target))
            if low < high:
                target[low - start : high - start] = data[low - place : high - place]
        self.seek(start + len(target))
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return size or 0


@contextmanager
def deferring_errors(path: Path, mode: str) -> Iterator[ErrorDeferringFile]:
    with ErrorDeferringFile(path, mode) as file:
        try:
            yield file
        finally:
            file.check()
