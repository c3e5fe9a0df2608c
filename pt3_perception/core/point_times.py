"""Per-point times of any unit and epoch, converted to seconds from the scan's stamp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SAMPLE_SIZE = 1024
_UNIX_SECONDS = 1e9, 4e9  # the years 2001 to 2096


@dataclass(frozen=True)
class _TimeLimits:
    """Times are in seconds."""

    min_duration: float = 0.008
    """Of a scan. A shorter span means that the field does not hold the sweep's times."""
    max_duration: float = 0.5
    """Of a scan, for a 2 Hz sensor."""
    max_half_span: float = 0.4
    """Of the densest half of the times. The unit is the largest one that satisfies this."""
    max_sweep_age: float = 5.0
    """Of merged sweeps, whose times run from minus this to 0."""
    min_sweep_interval: float = 0.04
    """Between merged sweeps: the period of a 25 Hz sensor."""
    max_gap: float = 0.11
    """Between a scan's sorted times: a blocked sector leaves less than one period at 10 Hz."""
    max_outlier_fraction: float = 0.05
    """With more outliers than this, the remaining times are not trusted either."""
    max_resolution: float = 0.004
    """Of the datatype at the times' magnitude. float32 resolves 128 s of Unix time."""
    max_start_offset: float = 1.0
    """Times this close to the stamp are absolute; this close to zero, relative."""
    epoch_tolerance: float = 0.02
    """Decides between the two while the stamp itself is near zero, as in a simulation."""
    max_period_count: float = 2.5
    """The span that is still deskewed, in scan periods. Merged LiDARs span more than one."""
    default_period: float = 0.2
    """Assumed until two stamps give the period."""


TIME_LIMITS = _TimeLimits()


class PointTimes(NamedTuple):
    seconds: Array | None
    """(N,) finite float32, relative to the stamp. None if there are no usable times."""
    description: str
    """The detected unit and epoch, or why the times are unusable; `none` if there are none."""
    problem: str = ""
    """Why the times are unusable. It quotes no value, so that it is equal from scan to scan."""


NO_TIMES = PointTimes(None, "none")


def normalize_point_times(
    values: Array,
    is_valid: Array,
    stamp_ns: int,
    name: str = "time",
    *,
    expects_seconds: bool = False,
    min_duration: float = TIME_LIMITS.min_duration,
) -> PointTimes:
    """Detect the unit and the epoch of `values`, and replace their outliers.

    Args:
        values: (N,) integers or floats.
        is_valid: (N,) mask of the rows that hold a return. The others' values are ignored.
        stamp_ns: the scan's stamp.
        name: the field's name, for the description.
        expects_seconds: accept any span of up to a few seconds as seconds, including zero.
        min_duration: the shortest plausible span (s).
    """

    def reject(problem: str) -> PointTimes:
        problem = f"`{name}` {problem}"
        return PointTimes(None, problem, problem)

    if not is_valid.any():
        return (
            PointTimes(np.zeros(len(values), np.float32), "none") if expects_seconds else NO_TIMES
        )
    with np.errstate(invalid="ignore"):  # uninitialized bytes may be a signaling NaN
        times = values.astype(np.float64)  # resolves 256 ns of Unix time
    valid_times = times if is_valid.all() else times[is_valid]
    sample = valid_times[:: len(valid_times) // _SAMPLE_SIZE | 1]
    sample = np.sort(sample[np.abs(sample) < 2.0**64])
    if not len(sample):
        return reject("is not finite")
    low, high = _find_densest_half(sample)
    is_merged = sample[-1] == 0 and -TIME_LIMITS.max_sweep_age <= sample[0] < 0
    is_seconds = is_merged or (expects_seconds and high - low < TIME_LIMITS.max_sweep_age / 2)
    unit = "s" if is_seconds else _detect_unit(sample, high - low, stamp_ns)
    scale = _SECONDS_PER_UNIT[unit]
    if values.dtype.kind == "f" and (
        max(-low, high) * float(np.finfo(values.dtype).eps) * scale > TIME_LIMITS.max_resolution
    ):
        return reject(f"is too large for {values.dtype.name}: use float64 or relative times")
    low, high = _find_inlier_bounds(sample, low, high, TIME_LIMITS.max_gap / scale)
    if is_seconds and -TIME_LIMITS.max_sweep_age <= sample[0] and sample[-1] < TIME_LIMITS.max_gap:
        # Merged sweeps may lie far apart, so times outside the bounds may be other sweeps.
        is_outside = (sample < low) | (sample > high)
        if _are_sweep_ages(sample) or is_outside.mean() > TIME_LIMITS.max_outlier_fraction:
            low, high = -TIME_LIMITS.max_sweep_age, TIME_LIMITS.max_gap
    is_inlier = (times >= low) & (times <= high) & is_valid
    outlier_count = len(valid_times) - np.count_nonzero(is_inlier)
    if outlier_count > max(TIME_LIMITS.max_outlier_fraction * len(valid_times), 1):
        return reject(f"has over {TIME_LIMITS.max_outlier_fraction:.0%} outliers")
    if not is_inlier.all():
        times = _fill_from_previous(times, is_inlier)
    first, last = float(times.min()), float(times.max())
    if not is_seconds and not min_duration <= (last - first) * scale <= TIME_LIMITS.max_duration:
        return reject("does not span a scan's duration in any unit")
    offset, epoch = _detect_epoch(first * scale, last * scale, stamp_ns / 1e9)
    seconds = (times * scale - offset).astype(np.float32)
    return PointTimes(seconds, f"`{name}`, in {unit} {epoch}")


def get_deskew_problem(seconds: Array, period: float | None) -> str:
    """Why the normalized (N,) `seconds` are not one sweep of `period` (s); empty if they are."""
    sample = np.sort(seconds[:: len(seconds) // _SAMPLE_SIZE | 1])
    if _are_sweep_ages(sample):
        return "the per-point times are the ages of merged sweeps"
    if np.ptp(seconds) >= TIME_LIMITS.max_period_count * (period or TIME_LIMITS.default_period):
        return f"the per-point times span over {TIME_LIMITS.max_period_count} scan periods"
    return ""


def _are_sweep_ages(sample: Array) -> bool:
    """Whether the sorted `sample` (s) has one value for each of several sweeps, the last at 0."""
    intervals = np.diff(np.unique(sample))
    return bool(
        sample[-1] == 0 and len(intervals) and intervals.min() >= TIME_LIMITS.min_sweep_interval
    )


def _find_densest_half(sample: Array) -> tuple[float, float]:
    """The shortest interval with half of the sorted `sample`, or else of its distinct values."""
    for values in sample, np.unique(sample):
        half_count = len(values) // 2
        index = np.argmin(values[half_count:] - values[: len(values) - half_count])
        low, high = float(values[index]), float(values[index + half_count])
        if high > low:
            break
    return low, high


def _detect_unit(sample: Array, half_span: float, stamp_ns: int) -> str:
    """The unit by the magnitude of Unix times, or else by the span of the densest half."""
    median, (min_unix, max_unix) = sample[len(sample) // 2], _UNIX_SECONDS
    if min_unix < median < max_unix and (sample % 1).any():
        return "s"
    for unit, scale in _SECONDS_PER_UNIT.items():
        if stamp_ns > min_unix * 1e9 and abs(median * scale - stamp_ns / 1e9) < 3600:
            return unit
    units = (u for u, s in _SECONDS_PER_UNIT.items() if half_span * s < TIME_LIMITS.max_half_span)
    return next(units, "ns")


def _find_inlier_bounds(
    sample: Array, low: float, high: float, max_gap: float
) -> tuple[float, float]:
    """Extend `low`..`high` along the sorted `sample`, up to the first gap over `max_gap`."""
    gaps = np.flatnonzero(np.diff(sample) > max_gap)
    center = np.searchsorted(sample, (low + high) / 2)
    first = sample[gaps[gaps < center].max(initial=-1) + 1]
    last = sample[gaps[gaps >= center].min(initial=len(sample) - 1)]
    margin = (last - first) / 4  # for the extremes, which a sample misses
    return first - margin, last + margin


def _fill_from_previous(times: Array, is_inlier: Array) -> Array:
    """Give each other row the previous inlier's time, since drivers store points in time order."""
    indices = np.where(is_inlier, np.arange(len(times)), np.argmax(is_inlier))
    return np.asarray(times[np.maximum.accumulate(indices)])


def _detect_epoch(first: float, last: float, stamp: float) -> tuple[float, str]:
    """The stamp's time (s) on the clock of the times `first`..`last`, and that clock's name."""
    to_zero, to_stamp = (max(first - epoch, epoch - last, 0) for epoch in (0, stamp))
    is_relative = to_zero < TIME_LIMITS.max_start_offset
    if to_stamp <= TIME_LIMITS.epoch_tolerance < to_zero or (
        to_stamp < TIME_LIMITS.max_start_offset and not is_relative
    ):
        return stamp, "on the stamp's clock"
    if is_relative:
        return 0.0, "from the stamp"
    return first, "on another clock; the first point is assumed at the stamp"
