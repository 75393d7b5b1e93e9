"""The lock that lets one process at a time write to a result folder."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from gril_jax._base._errors import InputError

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}  # as some network file systems answer
LEASE_SECONDS = 20.0


@contextmanager
def locked(folder: Path) -> Iterator[Callable[[], None]]:
    """Make `folder` and lock it. Yields a function that raises if the lock has since been lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquired(folder)
    except filelock.Timeout as error:
        raise InputError(
            f"another gril command is writing to {folder}, and holds {error.lock_file}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None

    def check() -> None:
        if getattr(lock, "compromise", None):
            raise OSError(f"{lock.lock_file} was lost to another command; run this one again")

    try:
        yield check
    finally:
        lock.release()


def _acquired(folder: Path) -> filelock.BaseFileLock:
    """The system's lock, which ends with its process.

    Where there is none, a lease that its holder keeps renewing. If that was killed, even on another
    host, the next command takes the lease once it has run out.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".gril.lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = filelock.SoftFileLease(folder / ".gril.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=1.5 * LEASE_SECONDS)
    return lock
