"""A file as it was when it was opened, whatever later happens at its path."""

import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from gril_jax._base._errors import InputError

# The files that stay open at once: half of what a process may have.
_MOST_HELD = os.sysconf("SC_OPEN_MAX") // 2 if hasattr(os, "sysconf") else 2**12
_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class OpenedFile:
    """It stays open until `release`, so a file that is replaced or deleted can still be read.

    After that, in another process, or once too many are open, each read opens the path again.
    Every read first checks the file's `mark`, so it never gives another file's bytes.
    """

    def __init__(self, path: Path, mark: Callable[[io.FileIO], object]) -> None:
        self.path, self._mark_of = path.absolute(), mark
        self._file: io.FileIO | None = io.FileIO(path)
        self._mark, self._lock = mark(self._file), threading.Lock()
        _held.add(self._file)
        if len(_held) > _MOST_HELD:
            self.release()

    def release(self) -> None:
        if file := vars(self).get("_file"):
            self._file = None
            _held.discard(file)
            file.close()

    __del__ = release

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @contextmanager
    def reading(self) -> Iterator[io.FileIO]:
        changed = InputError(f"{self.path} has changed since it was opened; load it again")
        if not (self._file or self.path.exists()):
            raise changed
        with self._lock, nullcontext(self._file) if self._file else io.FileIO(self.path) as file:
            if self._mark_of(file) != self._mark:
                raise changed
            yield file


class Reader(io.RawIOBase):
    """An `OpenedFile` as the file object that HDF5 reads."""

    def __init__(self, opened: OpenedFile) -> None:
        self._opened, self._place = opened, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            with self._opened.reading() as file:
                offset += file.seek(0, os.SEEK_END)
        self._place = offset + self._place * (whence == os.SEEK_CUR)
        return self._place

    def readinto(self, buffer: Any) -> int:
        with self._opened.reading() as file:
            file.seek(self._place)
            size = file.readinto(buffer) or 0
        self._place += size
        return size
