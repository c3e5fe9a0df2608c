"""Scan intervals, and an estimate of missing scans, from timestamps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import Stateful


@dataclass(frozen=True)
class IntervalRule:
    """How `ScanClock` interprets the difference between consecutive stamps."""

    default_period: float = 0.1
    """Seconds assumed between equal stamps, as when the driver sets none. Most LiDARs are 10 Hz."""
    max_interval: float = 3.0
    """Seconds. After a longer interval, the previous scan no longer predicts the next."""


_RULE = IntervalRule()


class ScanClock(Stateful):
    """Measures the interval between consecutive scans, and detects discontinuities."""

    state_attributes = ("_last_ns",)

    def __init__(self) -> None:
        self._last_ns: int | None = None

    def advance(self, stamp_ns: int) -> float | None:
        """Seconds since the previous scan, or `default_period` if the stamps are equal.

        None for the first scan, after more than `max_interval`, and after a backward jump.
        """
        last_ns, self._last_ns = self._last_ns, stamp_ns
        if last_ns is None or not is_continuous(last_ns, stamp_ns):
            return None
        return (stamp_ns - last_ns) / 1e9 or _RULE.default_period


def is_continuous(previous_ns: int, stamp_ns: int) -> bool:
    """Whether `stamp_ns` is neither before `previous_ns` nor over `max_interval` after it."""
    return 0 <= stamp_ns - previous_ns <= _RULE.max_interval * 1e9


def describe_stamp_jump(interval_ns: int) -> str:
    direction = "before" if interval_ns < 0 else "after"
    return (
        f"the scan's stamp is {abs(interval_ns) / 1e9:.3f} s {direction} the previous one's, so "
        "the scan is skipped: check the sensor's time synchronization"
    )


def count_missing_scans(
    stamps: Array, *, period_percentile: float = 50, max_per_interval: float = np.inf
) -> int:
    """Estimate how many scans are missing between consecutive `stamps`, (n,) in any unit.

    Intervals that are zero or negative are ignored. The scan period is the `period_percentile` of
    the others, so it is correct while at least that percentage of them have no missing scan.
    `max_per_interval` limits the count for one interval, so that a pause does not dominate.
    """
    intervals = np.diff(stamps)
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return 0
    period_counts = np.round(intervals / np.percentile(intervals, period_percentile))
    return int((period_counts - 1).clip(0, max_per_interval).sum())
