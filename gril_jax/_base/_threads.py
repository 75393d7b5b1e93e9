"""Work in a second thread, beside the work of this one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")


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


def read_ahead(items: Iterable[_T]) -> Iterator[_T]:
    """Yields the `items`, while another thread reads the next one from the disk."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, iterator, None)
            yield item
