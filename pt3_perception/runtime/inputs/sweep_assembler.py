"""Joins consecutive clouds that each hold a part of one LiDAR's sweep."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.runtime.inputs.received_cloud import ReceivedCloud


@dataclass(frozen=True)
class _AssemblyRule:
    sector_count: int = 72
    """A cloud's view is the set of azimuth sectors in which it has returns."""
    sample_count: int = 2048
    min_sample_count: int = 20
    """With fewer valid samples, a cloud's view is unknown, and it is passed on."""
    max_partial_fraction: float = 0.8
    """A cloud that covers more of the circle is a whole sweep."""
    min_new_fraction: float = 0.6
    """A cloud continues the sweep if this much of its view is new. A narrow sensor's never is."""
    complete_fraction: float = 0.95
    """A sweep is complete at this fraction of the widest view that a sweep has had."""
    max_duration_ns: int = 500_000_000
    """Of a sweep, for a 2 Hz sensor."""
    max_hold_ns: int = 250_000_000
    """The longest wait for the next part."""


_RULE = _AssemblyRule()
_SAMPLE_POSITIONS = np.sort(np.random.default_rng(0).random(_RULE.sample_count))
"""Fractions of a cloud's length. A fixed stride could alias with an organized cloud's width."""


class SweepAssembler:
    """Passes on whole sweeps. It holds only partial clouds, and a narrow sensor's first cloud."""

    def __init__(self) -> None:
        self._parts: list[ReceivedCloud] = []
        self._view: Array | None = None  # of `_parts`, or else of the previous sweep
        self._is_assembling = False
        self._widest_count, self._complete_count = 0, _RULE.sector_count
        self._has_started = False

    @property
    def is_starting(self) -> bool:
        """Whether the first sweep is being held."""
        return bool(self._parts) and not self._has_started

    def add_cloud(self, received: ReceivedCloud) -> Iterator[ReceivedCloud]:
        view = _measure_view(received.cloud) if received.cloud else None
        if view is None or view.mean() > _RULE.max_partial_fraction:
            yield from self._release_parts()
            self._view = self._view if view is None else view
            yield received
            return
        is_new_view = self._view is not None and (
            (view & ~self._view).sum() >= _RULE.min_new_fraction * view.sum()
        )
        if self._parts and self._view is not None and is_new_view and self._can_join(received):
            self._parts.append(received)
            self._view = self._view | view
            if self._view.sum() >= _RULE.complete_fraction * self._complete_count:
                yield from self._release_parts()
            return
        had_parts = bool(self._parts)
        yield from self._release_parts()
        if had_parts and self._is_assembling:  # the view repeats, so the sensor's is no wider
            self._complete_count = self._widest_count
        must_hold = self._view is None or self._is_assembling or is_new_view
        self._view = view
        if must_hold:
            self._parts = [received]
        else:
            yield received

    def poll(self, now_ns: float) -> Iterator[ReceivedCloud]:
        """Release an incomplete sweep whose next part is overdue at `now_ns`."""
        if self._parts and now_ns - self._parts[-1].arrival_ns > _RULE.max_hold_ns:
            yield from self._release_parts()

    def _can_join(self, received: ReceivedCloud) -> bool:
        first, cloud = self._parts[0].cloud, received.cloud
        assert first is not None
        assert cloud is not None
        is_same_layout = (first.frame, first.points.dtype) == (cloud.frame, cloud.points.dtype)
        return is_same_layout and 0 <= cloud.stamp_ns - first.stamp_ns <= _RULE.max_duration_ns

    def _release_parts(self) -> Iterator[ReceivedCloud]:
        parts, self._parts = self._parts, []
        if not parts or self._view is None:
            return
        self._is_assembling, self._has_started = len(parts) > 1, True
        if self._is_assembling:
            self._widest_count = max(self._widest_count, int(self._view.sum()))
            cloud = _concatenate_parts([part.cloud for part in parts if part.cloud])
            times = parts[-1].receive_ns, parts[-1].arrival_ns
            yield replace(parts[0], cloud=cloud, receive_ns=times[0], arrival_ns=times[1])
        else:
            yield parts[0]


def _measure_view(cloud: Cloud) -> Array | None:
    """A mask of the azimuth sectors that have returns, from a sample; None if too few are valid."""
    xyz = cloud.untimed_scan.xyz
    if len(xyz) > _RULE.sample_count:
        xyz = xyz.take((_SAMPLE_POSITIONS * len(xyz)).astype(int), axis=0)
    x, y = xyz[np.isfinite(xyz).all(axis=1) & xyz.any(axis=1), :2].T
    if len(x) < _RULE.min_sample_count:
        return None
    sectors = np.floor(np.arctan2(y, x) * (_RULE.sector_count / (2 * np.pi))).astype(int)
    return np.asarray(np.bincount(sectors % _RULE.sector_count, minlength=_RULE.sector_count) > 0)


def _concatenate_parts(parts: list[Cloud]) -> Cloud:
    """An unorganized cloud at the first part's stamp, with a field `time` for deskewing."""
    times = []
    for part in parts:
        seconds = part.extract_times(min_duration=0).seconds
        seconds = np.zeros(part.points.size) if seconds is None else seconds
        times.append(seconds + (part.stamp_ns - parts[0].stamp_ns) / 1e9)
    points = np.concatenate([part.points.ravel() for part in parts])[None]
    return replace(parts[0], points=points).with_fields(time=np.concatenate(times).astype("f4"))
