"""The host's time: how much of it JAX spends compiling, and work done while a device computes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax


@dataclass
class Seconds:
    compiling: float = 0.0
    running: float = 0.0


@contextmanager
def timed() -> Iterator[Seconds]:
    """Yields the seconds spent within, which are filled in at the end."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    seconds, began = Seconds(), time.time()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    reached = began
    for start, end in sorted(spans):  # spans overlap, so take their union
        seconds.compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    seconds.running = time.time() - began - seconds.compiling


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
