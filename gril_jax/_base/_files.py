"""Write files atomically, and read users' text files."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gril_jax._base import _limits
from gril_jax._base._errors import InputError

_OPEN_FILES = Path("/proc/self/fd")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which is flushed and renamed to `path` on success.

    On Linux it is unnamed until then (O_TMPFILE), so a killed process leaves nothing behind.
    Elsewhere it leaves a hidden `.partial` file, which the next write to `path` replaces.
    """
    partial = path.with_name(f".{path.name}.partial")
    nameless = None
    if sys.platform == "linux" and _OPEN_FILES.is_dir():
        with suppress(OSError):
            nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    file = partial if nameless is None else _OPEN_FILES / str(nameless)
    try:
        partial.unlink(missing_ok=True)
        yield file
        flush(file)
        if nameless is not None:  # any `src_dir_fd` makes `os.link` follow the /proc symlink
            os.link(file, partial, src_dir_fd=nameless)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        if nameless is not None:
            os.close(nameless)


def write_whole(path: Path, content: bytes) -> None:
    """Write it atomically, and make its folder if there is none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_bytes(content)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def read_text(path: Path, errors: str = "strict", if_large: str = "") -> str:
    """A user's UTF-8 file, with or without a byte-order mark. A .gz file is unpacked.

    `if_large` is advice.
    """
    is_packed = path.suffix.lower() == ".gz"
    limit = _limits.FILE_BYTES
    too_large = f"it is over {limit:,} bytes{' unpacked' * is_packed}, the limit{if_large}"
    try:
        if path.stat().st_size > limit:
            raise InputError(too_large)
        with gzip.open(path) if is_packed else path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise InputError(too_large)
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors).read()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("it is not a whole gzip file, as its ending .gz says") from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError('it is not UTF-8 text; save it as "UTF-8" or "CSV UTF-8"') from None
