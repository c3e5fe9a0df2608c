"""The scheduler's lossless queues: one thread each, in order, and in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Task = Callable[[], None]


def prefetch(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Iterate `items` on another thread, `depth` items ahead. No item may be None."""
    iterator = iter(items)
    with ThreadPoolExecutor(1, "prefetch") as executor:
        futures = deque(executor.submit(next, iterator, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, iterator, None))
            yield item


class SerialExecutor:
    """Runs tasks in order on one thread, which starts with the first task.

    After a task raises, no later task runs, and `submit` or `wait` raises its exception.
    """

    def __init__(self, name: str, max_pending_count: int) -> None:
        self._max_pending_count, self._executor = max_pending_count, ThreadPoolExecutor(1, name)
        self._futures: deque[Future[None]] = deque()
        self._has_failed = False

    def submit(self, task: Task) -> None:
        """Queue `task`, and block while more than `max_pending_count` tasks are pending."""
        self._futures.append(self._executor.submit(self._run_task, task))
        self.wait(self._max_pending_count)

    def _run_task(self, task: Task) -> None:
        if not self._has_failed:
            self._has_failed = True
            task()
            self._has_failed = False

    def wait(self, max_pending_count: int = 0) -> None:
        while len(self._futures) > max_pending_count:
            self._futures[0].result()
            self._futures.popleft()

    def close(self) -> None:
        """Complete the pending tasks without raising their exceptions, and join the thread."""
        self._executor.shutdown()
