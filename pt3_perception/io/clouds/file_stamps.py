"""The order of cloud files, and the stamps in their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from pt3_perception.io.output_files import sort_naturally

_UNIX_RANGE_NS = 946_684_800 * 10**9, 4_102_444_800 * 10**9
"""The years 2000 to 2100. An integer is a stamp only in the unit that puts it there."""
_MAX_MEDIAN_INTERVAL_NS = 3 * 10**9
"""Files that are further apart are no scan sequence, so their names' times are not stamps."""
_DATE_TIME = re.compile(
    r"(?<!\d)(20\d\d)[-_]?(\d\d)[-_]?(\d\d)[-_T ](\d\d)[-_:]?(\d\d)[-_:]?(\d\d)"
    r"(?:[-_.](\d{1,9}))?(?!\d)"
)
_UNIX_WITH_FRACTION = re.compile(r"(?<!\d)(\d{10})(?:[-_.](\d{1,9}))?(?!\d)")
_UPTIME_WITH_FRACTION = re.compile(r"(?<![\d.])(\d{1,9})\.(\d{1,9})(?!\d)")
_MIN_UPTIME_FRACTION_DIGITS = 6
"""Shorter, as in `3.12.pcd`, the two numbers are more probably counters."""
_INTEGER = re.compile(r"(?<!\d)(\d{12,19})(?!\d)")


def order_cloud_files(files: Sequence[Path]) -> list[tuple[Path, int | None]]:
    """Sort `files` by the stamps in their names, and pair each with its stamp (ns).

    Unless every name has a distinct stamp, the order is by the names' numbers, with stamps of None.
    """
    names = [file.name for file in files]
    parsers: tuple[Callable[[list[str]], list[int] | None], ...]
    parsers = _parse_integers, _parse_unix_times, _parse_dates, _parse_uptimes
    for parse in parsers if files else ():
        stamps_ns = parse(names)
        if stamps_ns is None or len(set(stamps_ns)) < len(files):
            continue
        if len(files) == 1 or np.median(np.diff(sorted(stamps_ns))) <= _MAX_MEDIAN_INTERVAL_NS:
            return [(file, stamp) for stamp, file in sorted(zip(stamps_ns, files, strict=True))]
    return [(file, None) for file in sort_naturally(files)]


def _match_all(pattern: re.Pattern[str], names: list[str]) -> list[tuple[str, ...]]:
    """The groups of the last match in each name; empty if any name has none."""
    matches = [list(pattern.finditer(name)) for name in names]
    return [name_matches[-1].groups("") for name_matches in matches] if all(matches) else []


def _is_unix_time(stamps_ns: list[int]) -> bool:
    return bool(stamps_ns) and all(_UNIX_RANGE_NS[0] <= ns < _UNIX_RANGE_NS[1] for ns in stamps_ns)


def _parse_integers(names: list[str]) -> list[int] | None:
    """Unix time in milliseconds, microseconds or nanoseconds."""
    values = [int(digits) for (digits,) in _match_all(_INTEGER, names)]
    scaled = ([value * scale for value in values] for scale in (1, 10**3, 10**6))
    return next(filter(_is_unix_time, scaled), None)


def _parse_unix_times(names: list[str]) -> list[int] | None:
    parts = [(int(seconds), digits) for seconds, digits in _match_all(_UNIX_WITH_FRACTION, names)]
    return _add_fractions(parts) if _is_unix_time([whole * 10**9 for whole, _ in parts]) else None


def _parse_uptimes(names: list[str]) -> list[int] | None:
    """Seconds since a simulator or a sensor started."""
    parts = [(int(seconds), digits) for seconds, digits in _match_all(_UPTIME_WITH_FRACTION, names)]
    significant_lengths = (len(digits.lstrip("0")) for _, digits in parts)
    is_time = max(significant_lengths, default=0) >= _MIN_UPTIME_FRACTION_DIGITS
    return _add_fractions(parts) if is_time else None


def _parse_dates(names: list[str]) -> list[int] | None:
    """A date and a time of day, taken as UTC."""
    parts = []
    for *fields, digits in _match_all(_DATE_TIME, names):
        year, month, day, hour, minute, second = map(int, fields)
        try:
            moment = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
        except ValueError:
            return None
        parts.append((int(moment.timestamp()), digits))
    return _add_fractions(parts) if parts else None


def _add_fractions(parts: list[tuple[int, str]]) -> list[int] | None:
    """Stamps (ns) from whole seconds and the digits after them; None if those are a counter.

    Digits of varying length are either a decimal fraction without trailing zeros, or a count of
    nanoseconds, microseconds or milliseconds without leading zeros. The more regular one is taken.
    """
    max_length = max(len(digits) for _, digits in parts)
    unit_length = -(-max_length // 3) * 3
    candidates = [
        [seconds * 10**9 + int(pad(digits).ljust(9, "0")) for seconds, digits in parts]
        for pad in (str, lambda digits: digits.zfill(unit_length))
    ]
    intervals = [np.diff(sorted(stamps_ns)) for stamps_ns in candidates]
    if len(parts) < 3:
        return candidates[0]
    irregularities = [np.abs(values - np.median(values)).sum() for values in intervals]
    best = int(irregularities[1] < irregularities[0])
    is_counter = np.median(intervals[best]) < 5e6  # no LiDAR scans at over 200 Hz
    return None if is_counter else candidates[best]
