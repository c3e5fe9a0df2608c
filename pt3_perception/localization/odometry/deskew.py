"""Motion compensation of a scan, from per-point times and the sensor's trajectory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, scale_motion
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE, DownsampledScan
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.leveling import LeveledScan

_TIME_COLUMN = 4  # replaces the intensity, which localization does not use


class Motion(NamedTuple):
    """The sensor's motion over `duration` (s)."""

    transform: Array
    """4x4, from the scan's frame to its frame `duration` earlier."""
    duration: float
    trajectory: Array | None = None
    """(K, 4, 4) poses in the scan's frame at `mid_time`, evenly spaced from its first point to its
    last. None if the scan has no point times."""

    def scale_to_duration(self, duration: float) -> Array:
        """The 4x4 motion over `duration` (s), which may be negative, at constant velocity."""
        return scale_motion(self.transform, duration / self.duration)


@dataclass(frozen=True, eq=False)
class TimedPoints:
    """A leveled scan at `FINE_VOXEL_SIZE`, as plain data."""

    points: Array
    """(N, 5) float32: x, y, z, height above the ground, and seconds from `mid_time`."""
    leveled_from_scan: Array
    sensor_height: float
    has_ground: bool
    mid_time: float
    """The middle of the points' time span, in seconds from the stamp; 0 without times."""
    half_span: float
    """Seconds from `mid_time` to the last point; 0 without times."""

    def deskew(self, trajectory: Array | None, settings: LocalizerSettings) -> DownsampledScan:
        """The points within `max_range`, as if captured at `mid_time`. See `Motion.trajectory`."""
        points = self.deskew_points(trajectory, float(settings.max_range))
        return DownsampledScan(points, settings.voxel_size, self.sensor_height, self.has_ground)

    def deskew_points(self, trajectory: Array | None, max_range: float) -> Array:
        """(M, 4) float32: the first columns of `points` within `max_range` (m), deskewed."""
        if trajectory is None or not self.half_span:
            trajectory = _NO_TRAJECTORY
        else:
            scan_from_leveled = invert_transform(self.leveled_from_scan)
            trajectory = self.leveled_from_scan @ trajectory @ scan_from_leveled
        return _deskew_points(self.points, trajectory, self.half_span, max_range)


_NO_TRAJECTORY = np.empty((0, 4, 4))


class TimestampedScan:
    """A leveled scan, with its point times if they are usable. `period` is the scans' interval (s).

    `time_problem` says why point times that the scan has are not used.
    """

    def __init__(
        self, leveled: LeveledScan, settings: LocalizerSettings, period: float | None
    ) -> None:
        self.leveled, self.period, self._settings = leveled, period, settings
        self._times, self.time_problem, self.mid_time, half_span = None, "", 0.0, 0.0
        if settings.deskew:
            times, self.time_problem = leveled.scan.select_deskew_times(period)
            if times is not None:
                times = times[leveled.point_indices]
                first, last = float(times.min()), float(times.max())
                if first < last:
                    self._times, self.mid_time = times, (first + last) / 2
                    half_span = (last - first) / 2
        self.timed_points = TimedPoints(
            self._downsample(None),
            leveled.leveled_from_scan,
            leveled.sensor_height,
            not leveled.ground_problem,
            self.mid_time,
            half_span,
        )

    @property
    def has_point_times(self) -> bool:
        return self._times is not None

    def _attach_times(self) -> Array:
        points = self.leveled.points
        if self._times is not None:
            points = points.copy()
            points[:, _TIME_COLUMN] = self._times - self.mid_time
        return points

    def _downsample(self, is_excluded: Array | None) -> Array:
        points = self._attach_times()
        if is_excluded is not None:
            points = points.compress(~is_excluded, axis=0)
        return voxel_downsample(points, FINE_VOXEL_SIZE)

    def deskew(self, motion: Motion | None, is_excluded: Array | None = None) -> DownsampledScan:
        """The scan as if captured at `mid_time`. `is_excluded` is a mask over `leveled.points`."""
        timed_points = self.timed_points
        if is_excluded is not None:
            timed_points = replace(timed_points, points=self._downsample(is_excluded))
        return timed_points.deskew(motion.trajectory if motion else None, self._settings)

    def deskew_points(self, motion: Motion | None) -> Array:
        """(N, 4) float32: every row of `leveled.points` as in `deskew`, and its height."""
        timed_points = replace(self.timed_points, points=self._attach_times())
        return timed_points.deskew_points(motion.trajectory if motion else None, np.inf)


@kernel
def _deskew_points(points: Array, trajectory: Array, half_span: float, max_range: float) -> Array:
    """(M, 4) `points` within `max_range`, each transformed by `trajectory` at its time.

    The matrices are interpolated linearly. An empty `trajectory` leaves the points as they are.
    """
    deskewed, count = np.empty((len(points), 4), np.float32), 0
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        if x * x + y * y + z * z >= max_range**2:
            continue
        for column in range(4):
            deskewed[count, column] = points[i, column]
        if len(trajectory):
            position = (points[i, _TIME_COLUMN] / half_span + 1) / 2 * (len(trajectory) - 1)
            k = min(max(int(position), 0), len(trajectory) - 2)
            for row in range(3):
                a, b = trajectory[k, row], trajectory[k + 1, row]
                start = a[0] * x + a[1] * y + a[2] * z + a[3]
                end = b[0] * x + b[1] * y + b[2] * z + b[3]
                deskewed[count, row] = start + (position - k) * (end - start)
        count += 1
    return deskewed[:count]
