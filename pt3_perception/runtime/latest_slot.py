"""A thread-safe queue of length one, whose consumer always gets the latest item."""

from __future__ import annotations

from threading import Condition
from typing import Generic, TypeVar

T = TypeVar("T")


class LatestSlot(Generic[T]):
    """`put` replaces an item that has not been consumed, and counts it in `dropped_count`."""

    def __init__(self) -> None:
        self._condition, self.dropped_count = Condition(), 0
        self._item: T | None = None

    def put(self, item: T) -> None:
        with self._condition:
            self.dropped_count += self._item is not None
            self._item = item
            self._condition.notify()

    def get(self, timeout: float | None = None) -> T | None:
        """Remove and return the item; None if there is none within `timeout` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self._item is not None, timeout)
            item, self._item = self._item, None
        return item
