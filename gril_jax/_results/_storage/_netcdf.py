"""Write a result.nc that is whole in memory, and open one.

A result.nc has a CRC-32 after the end of its HDF5 data, where other readers ignore it. It is in the
file itself, so that no copy or kill can separate the two.
"""

import atexit
import io
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import xarray as xr

from gril_jax._base._errors import DamagedError, InputError, inside
from gril_jax._results import _dataset
from gril_jax._results._dataset import Shard
from gril_jax._results._storage._opened import OpenedFile, Reader

_SIGNATURE, _TAG = b"\x89HDF\r\n\x1a\n", b"gril-crc"
_TRAILER = struct.Struct("<8sI")
_END_FIELD = {0: 40, 1: 44, 2: 28, 3: 28}  # where each version of the superblock says the data end
_WRITER_FLAG = 20  # the byte that is 1 while some program has the file open for writing
_PIECE = 2**22


def append_checksum(path: Path) -> None:
    with path.open("rb+") as file:
        end = _end_of_data(file)
        trailer = _TRAILER.pack(_TAG, _checksum(file, end))
        file.truncate(end)
        file.seek(end)
        file.write(trailer)


def _verify(file: BinaryIO) -> None:
    """Refuse a damaged file. One with no checksum, as xarray writes it, has its size checked."""
    end, size = _end_of_data(file), file.seek(0, os.SEEK_END)
    if size < end:
        raise DamagedError(f"it is damaged: it has {size:,} of its {end:,} bytes")
    tail = _tail(file)
    has_checksum = size == end + _TRAILER.size or tail.startswith(_TAG)
    if has_checksum and tail != _TRAILER.pack(_TAG, _checksum(file, end)):
        file.seek(_WRITER_FLAG)
        if file.read(1) == b"\x01":
            raise InputError("another program is changing it, or ended while it did")
        raise DamagedError("it is damaged: its checksum is wrong")


def _tail(file: BinaryIO) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER.size, 0))
    return file.read()


def _mark(file: BinaryIO) -> tuple[int, bytes | int]:
    """What tells this file from any other: its size, and its checksum or else its time."""
    tail, status = _tail(file), os.fstat(file.fileno())
    return status.st_size, tail if tail.startswith(_TAG) else status.st_mtime_ns


def _end_of_data(file: BinaryIO) -> int:
    file.seek(0)
    head = file.read(64)
    if len(head) < 64 or not head.startswith(_SIGNATURE) or head[8] not in _END_FIELD:
        raise DamagedError("it is damaged, or not a result: it does not begin as netCDF-4 does")
    return int(struct.unpack_from("<Q", head, _END_FIELD[head[8]])[0])


def _checksum(file: BinaryIO, end: int) -> int:
    file.seek(0)
    checksum = zlib.crc32(file.read(_WRITER_FLAG + 1)[:-1] + b"\0")
    for start in range(_WRITER_FLAG + 1, end, _PIECE):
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


RESULT, SWEEP = "result.nc", "sweep.json"
_readers: weakref.WeakValueDictionary[int, h5netcdf.File] = weakref.WeakValueDictionary()


def open_result(path: Path) -> xr.Dataset:
    """A result folder, or its result.nc, once it is verified."""
    file = path / RESULT if path.is_dir() else path
    if (path / SWEEP).exists():
        raise InputError(f"{path} holds a sweep, and not one result")
    if not file.is_file():
        raise InputError(f"{path} holds no finished result: there is no {file}")
    with inside(file):
        opened = OpenedFile(file, _mark)
        with opened.reading() as content:
            _verify(content)
        return _as_dataset(opened)


def open_verified(file: Path) -> xr.Dataset:
    """Open a result.nc without its checksum, if it was written or verified just now."""
    return _as_dataset(OpenedFile(file, _mark))


def _as_dataset(opened: OpenedFile) -> xr.Dataset:
    """Its values are read when they are used, and always from that very file."""
    manager = xr.backends.CachingFileManager(_as_hdf5, opened)
    try:
        stored = xr.open_dataset(xr.backends.H5NetCDFStore(manager), cache=False)
    except Exception as error:  # HDF5 raises many types, for damage that no checksum has caught
        if not is_damage(error):
            raise
        raise DamagedError(f"it is damaged, or not a result ({error})") from None
    result = _dataset.checked(stored)
    result.set_close(partial(_close, manager, opened))
    return result


def _as_hdf5(opened: OpenedFile, mode: str = "r") -> h5netcdf.File:
    file = h5netcdf.File(Reader(opened), "r", decode_vlen_strings=True)
    _readers[id(file)] = file
    return file


@atexit.register
def _close_readers() -> None:
    """HDF5 would close them after Python has ended, and crash as it calls their file objects."""
    for file in list(_readers.values()):
        file.close()


def _close(manager: "xr.backends.CachingFileManager[Any]", opened: OpenedFile) -> None:
    manager.close()
    opened.release()


def is_damage(error: Exception) -> bool:
    """Whether a reader's `error` is about the file's bytes, and not about the system."""
    return not (getattr(error, "errno", None) or isinstance(error, InputError | MemoryError))


def stored_shards(result: xr.Dataset) -> Iterator[Shard]:
    """All runs of an open result. HDF5 checks each chunk that it reads against its checksum."""
    try:
        yield from _dataset.shards_of(result)
    except OSError as error:
        if not is_damage(error):
            raise
        raise DamagedError(f"it is damaged: {error}") from None


def write_netcdf(result: xr.Dataset, path: Path) -> None:
    write_hdf5(result, path)
    append_checksum(path)


def write_hdf5(result: xr.Dataset, path: Path) -> None:
    """The file without its checksum."""
    packed = {
        f"environments_{key}": {"zlib": True, "complevel": 1} for key in _dataset.arrays_of(result)
    }
    summed = {name: {"fletcher32": True} for name in _dataset.metrics_of(result)}
    with deferring_errors(path, "w+") as file:
        result.drop_encoding().to_netcdf(file, engine="h5netcdf", encoding=packed | summed)
