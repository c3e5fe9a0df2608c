"""The recent samples of one sensor, ordered by stamp whatever their arrival order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from threading import Lock

import numpy as np

from pt3_perception.core.arrays import Array


@dataclass(frozen=True)
class _HistoryLimits:
    duration_ns: int = 64 * 10**9
    """Samples are kept at least this long, which bridges a pause in the scans."""
    max_backward_jump_ns: int = 10**9
    """A sample that precedes the latest by more means that the clock was reset."""


_LIMITS = _HistoryLimits()


class SampleHistory:
    """Arrays of one shape by stamp, measured in `frame`. All methods are thread-safe."""

    def __init__(self) -> None:
        self.frame, self._lock = "", Lock()
        self._stamps: list[int] = []
        self._values: list[Array] = []

    def add_sample(self, frame: str, stamp_ns: int, value: Array) -> None:
        """A repeated stamp is ignored. Another `frame` or a clock reset clears the history."""
        frame = frame.lstrip("/")
        with self._lock:
            stamps, values = self._stamps, self._values
            if stamps and (
                frame != self.frame or stamp_ns < stamps[-1] - _LIMITS.max_backward_jump_ns
            ):
                stamps.clear()
                values.clear()
            self.frame, index = frame, bisect_left(stamps, stamp_ns)
            if index == len(stamps) or stamps[index] != stamp_ns:
                stamps.insert(index, stamp_ns)
                values.insert(index, value)
            if stamps[0] < stamp_ns - 1.1 * _LIMITS.duration_ns:  # in batches: deletion is O(n)
                expired_count = bisect_left(stamps, stamp_ns - _LIMITS.duration_ns)
                del stamps[:expired_count], values[:expired_count]

    @property
    def latest_ns(self) -> int | None:
        with self._lock:
            return self._stamps[-1] if self._stamps else None

    def get_enclosing(self, start_ns: int, end_ns: int) -> tuple[Array, Array]:
        """Int64 stamps and stacked values, from the last sample at or before `start_ns` to the
        first at or after `end_ns`, as far as they exist.
        """
        with self._lock:
            first = max(bisect_right(self._stamps, start_ns) - 1, 0)
            rows = slice(first, bisect_left(self._stamps, end_ns) + 1)
            stamps, values = self._stamps[rows], self._values[rows]
        return np.array(stamps, np.int64), np.array(values)

    def get_stamps(self, start_ns: int, end_ns: int) -> list[int]:
        """The stamps after `start_ns`, up to and including `end_ns`."""
        with self._lock:
            stamps = self._stamps
            return stamps[bisect_right(stamps, start_ns) : bisect_right(stamps, end_ns)]

    def get_latest(self, end_ns: int, count: int) -> list[tuple[int, Array]]:
        """Up to `count` stamps and values at or before `end_ns`, oldest first."""
        with self._lock:
            end = bisect_right(self._stamps, end_ns)
            rows = slice(max(end - count, 0), end)
            return list(zip(self._stamps[rows], self._values[rows], strict=True))
