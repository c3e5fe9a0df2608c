"""Selects the scans that a report draws, in bounded memory: a uniform sample, and the worst."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from pt3_perception.core.state import Stateful
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.io.results.scene import round_to_list
from pt3_perception.report.frames import Frame, ReferenceOverlay, encode_frame

T = TypeVar("T")
SCAN_STATES = ("", "unused", "searching", "tracking", "dead_reckoning", "lost")
"""A scan has no result if it is `unused`. The empty state is that of a run with no localizer."""


@dataclass(frozen=True)
class _SamplingLimits:
    """They bound the memory, whatever the recording's length."""

    frame_count: int = 64
    """Uniformly sampled scans."""
    path_point_count: int = 4096
    """Positions on the trajectory."""
    worst_frame_count: int = 3
    """Worst scans per measure."""
    min_worst_spacing: int = 5
    """Scans between two of those, so that one event is listed once."""


_LIMITS = _SamplingLimits()


class UniformSampler(Stateful, Generic[T]):
    """Keeps up to `capacity` evenly spaced items of a sequence of unknown length."""

    state_attributes = ("items", "_stride", "_index")

    def __init__(self, capacity: int) -> None:
        self.items: list[T] = []
        self._capacity, self._stride, self._index = capacity, 1, -1

    def accept_next(self) -> bool:
        """Advance by one item. If this returns True, the caller appends it to `items`."""
        self._index += 1
        if len(self.items) == self._capacity:
            self.items, self._stride = self.items[::2], 2 * self._stride
        return self._index % self._stride == 0


class ReportSampler(Stateful):
    """Accumulates a report's frames, its trajectory, and a series of each per-scan measure."""

    state_attributes = (
        "scan_count",
        "_frame_sampler",
        "_path_sampler",
        "_map_path_sampler",
        "states",
        "worst_frames",
        "series",
        "point_classes",
        "_odom_from_scan",
    )

    def __init__(self, unranked_measures: Sequence[str] = ()) -> None:
        """A greater measure is worse. The `unranked_measures` are plotted, but select no scans."""
        self._unranked_measures, self.scan_count = unranked_measures, 0
        self._frame_sampler: UniformSampler[Frame] = UniformSampler(_LIMITS.frame_count)
        self._path_sampler: UniformSampler[list[float]] = UniformSampler(_LIMITS.path_point_count)
        self._map_path_sampler = UniformSampler[list[float]](_LIMITS.path_point_count)
        self.states = array("b")  # of each scan: an index into SCAN_STATES
        self.worst_frames: dict[str, list[tuple[float, Frame]]] = {}  # by measure, worst first
        self.series: dict[str, array[float]] = {}
        self.point_classes: tuple[str, ...] = ()
        self._odom_from_scan = np.eye(4)

    @property
    def frames(self) -> list[Frame]:
        """The sampled and the worst frames, in scan order."""
        worst = (frame for ranked in self.worst_frames.values() for _, frame in ranked)
        frames_by_index = {frame["index"]: frame for frame in (*self._frame_sampler.items, *worst)}
        return [frames_by_index[index] for index in sorted(frames_by_index)]

    @property
    def path(self) -> list[list[float]]:
        """Sensor positions in the odometry frame."""
        return self._path_sampler.items

    @property
    def map_path(self) -> list[list[float]]:
        """The scan index, and the sensor's x and y in the map, of scans that have a pose."""
        return self._map_path_sampler.items

    def add(
        self,
        record: ScanRecord,
        measures: dict[str, float],
        overlay: ReferenceOverlay | None = None,
    ) -> None:
        if record.odometry is not None:
            self._odom_from_scan = record.odometry
            if self._path_sampler.accept_next():
                self._path_sampler.items.append(record.odometry[:3, 3].round(2).tolist())
        if record.pose is not None and self._map_path_sampler.accept_next():
            self.map_path.append([self.scan_count, *round_to_list(record.pose[:2, 3])])
        self.states.append(SCAN_STATES.index(record.state if record.is_used else "unused"))
        if record.labels:
            self.point_classes = record.labels.class_names
        frame: Frame = {"index": self.scan_count}
        if is_selected := self._frame_sampler.accept_next():
            self._frame_sampler.items.append(frame)
        for name, value in measures.items():
            series = self.series.setdefault(name, array("f"))
            series.extend([*[math.nan] * (self.scan_count - len(series)), value])
            if value > 0 and name not in self._unranked_measures:
                is_selected |= self._rank_frame(name, value, frame)
        if is_selected:
            overlay = overlay or ReferenceOverlay()
            frame |= encode_frame(record, self.scan_count, self._odom_from_scan, overlay)
            frame["measures"] = {k: float(v) for k, v in measures.items() if math.isfinite(v)}
        self.scan_count += 1

    def _rank_frame(self, measure: str, value: float, frame: Frame) -> bool:
        """Returns whether `frame` is now among the worst. It replaces a better adjacent frame."""
        ranked = self.worst_frames.setdefault(measure, [])
        min_index = self.scan_count - _LIMITS.min_worst_spacing
        adjacent = [entry for entry in ranked if entry[1]["index"] > min_index]
        if any(other_value >= value for other_value, _ in adjacent):
            return False
        entries = [entry for entry in ranked if not adjacent or entry is not adjacent[0]]
        entries.append((value, frame))
        ranked[:] = sorted(entries, key=lambda entry: -entry[0])[: _LIMITS.worst_frame_count]
        return any(entry[1] is frame for entry in ranked)
