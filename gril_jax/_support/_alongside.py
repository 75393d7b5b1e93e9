"""Work on the host that goes on while a device computes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def alongside() -> Iterator[Callable[[Callable[[], None]], Future[None]]]:
    """Yields a function that waits for the previous task, then starts a task in another thread.

    A task's error is raised by the next call, or on leaving the context.
    """
    with ThreadPoolExecutor(1) as thread:
        latest: list[Future[None]] = []

        def then(task: Callable[[], None]) -> Future[None]:
            for earlier in latest:
                earlier.result()
            latest[:] = [thread.submit(task)]
            return latest[0]

        yield then
        for last in latest:
            last.result()
