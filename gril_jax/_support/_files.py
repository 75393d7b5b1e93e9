"""Files that are written whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OPEN_FILES = Path("/proc/self/fd")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a file to write. It gets the name `path` only once it is whole and on the disk.

    On Linux it has no name until then, so a kill leaves nothing. Where the system has no such
    files, a kill leaves a hidden one, which the next write to `path` takes over.
    """
    partial, nameless = path.with_name(f".{path.name}.partial"), None
    if sys.platform == "linux" and _OPEN_FILES.is_dir():
        with suppress(OSError):
            nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    file = partial if nameless is None else _OPEN_FILES / str(nameless)
    try:
        partial.unlink(missing_ok=True)
        yield file
        flush(file)
        if nameless is not None:  # with any `src_dir_fd`, Python links the file and not its alias
            os.link(file, partial, src_dir_fd=nameless)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        if nameless is not None:
            os.close(nameless)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
