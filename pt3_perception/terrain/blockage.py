"""Blocked bearings of each LiDAR: mud, snow or a cover.

A cover either returns the rays at once, or absorbs them. Absorbed rays show only over time, since
a sensor's field of view is unknown. Only rays toward nearby ground count, which always return, so
an open field is no fault.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import label

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context
from pt3_perception.core.lidars import LidarRows
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.state import Stateful
from pt3_perception.core.terrain import BlockedSector
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.leveling import LeveledScan
from pt3_perception.terrain.polar_grid import SECTOR_COUNT, SECTOR_DIRECTIONS, compute_sector

COVER_RANGE = 0.2
"""Meters from a LiDAR's origin, within which a return is from something on its window."""
_BIN_COUNT = 64
_BIN_ANGLE = 2 * np.pi / _BIN_COUNT
_SAMPLE_COUNT = 8000


@dataclass(frozen=True)
class _BlockageConfig:
    min_cover_fraction: float = 0.3
    """Of a bin's returns, within `COVER_RANGE`."""
    ground_range: float = 20.0
    """Meters. Rays toward the ground within this range are expected to return."""
    steep_slope: float = 0.2
    """Rays this steep return from any downhill road too."""
    min_count: float = 8.0
    """Sampled returns in a bin, below which the statistics are noise."""
    max_return_fraction: float = 0.1
    """Of the most that the bin has had. A wet road loses fewer."""
    edge_bin_count: int = 2
    min_edge_fraction: float = 0.5
    """A cover has an edge, with this much of the returns within so many bins. A hill fades out."""
    min_scan_count: int = 3
    min_persistent_fraction: float = 0.9
    """This much of an empty sector must have been empty for so many scans. The sector of a lost
    packet or an incomplete sweep moves."""
    min_bin_count: int = 2
    """Adjacent bins, of 5.6 degrees each."""
    max_tilt_degrees: float = 5.0
    """Change of the LiDAR's tilt, after which other rays point at the ground."""


_BLOCKAGE = _BlockageConfig()


@kernel
def _count_returns(points: Array, stride: int, pose: Array, slopes: tuple[float, float]) -> Array:
    """(4, bins) counts of every `stride`th point: all, from a cover, and below each of `slopes`.

    `pose` is the 4x4 `leveled_from_lidar`.
    """
    counts = np.zeros((4, _BIN_COUNT))
    for i in range(0, len(points), stride):
        x, y, z = points[i, 0] - pose[0, 3], points[i, 1] - pose[1, 3], points[i, 2] - pose[2, 3]
        u = np.float32(pose[0, 0] * x + pose[1, 0] * y + pose[2, 0] * z)
        v = np.float32(pose[0, 1] * x + pose[1, 1] * y + pose[2, 1] * z)
        index = np.uint32(compute_sector(u, v) * (_BIN_COUNT / SECTOR_COUNT))
        r, is_cover = np.sqrt(x * x + y * y), x * x + y * y + z * z < COVER_RANGE**2
        counts[0, index] += 1
        counts[1, index] += is_cover
        counts[2, index] += (z < slopes[0] * r) & (not is_cover)
        counts[3, index] += (z < slopes[1] * r) & (not is_cover)
    return counts


class BlockageMonitor(Stateful):
    state_attributes = ("_histories",)

    def __init__(self) -> None:
        self._histories: dict[int, tuple[Array, Array, Array]] = {}
        """By LiDAR: its up vector, and per bin the most returns and the scans without them."""

    def update(
        self, leveled: LeveledScan, context: Context
    ) -> tuple[tuple[BlockedSector, ...], Array]:
        """The blocked sectors, and their (sectors,) mask in the leveled frame's polar grid."""
        scan, blocked_sectors, is_blocked = leveled.scan, [], np.zeros(SECTOR_COUNT, bool)
        single_lidar = LidarRows(0, len(scan), make_yaw_transform(0, scan.origin))
        for index, lidar in enumerate(context.lidars or [single_lidar]):
            if lidar.pose is None:
                continue
            start, stop = np.searchsorted(leveled.point_indices, (lidar.start, lidar.stop))
            pose = leveled.leveled_from_scan @ lidar.pose
            for bins in _group_bins(
                self._find_blocked_bins(index, leveled.points[start:stop], pose)
            ):
                bearing, width = float(bins[0] * _BIN_ANGLE - np.pi), len(bins) * _BIN_ANGLE
                blocked_sectors.append(BlockedSector(index, bearing, bearing + width))
                x, y = pose[:2, :2].T @ SECTOR_DIRECTIONS
                is_blocked |= (np.arctan2(y, x) - bearing) % (2 * np.pi) <= width
        return tuple(blocked_sectors), is_blocked

    def _find_blocked_bins(self, index: int, points: Array, leveled_from_lidar: Array) -> Array:
        config, up, height = _BLOCKAGE, leveled_from_lidar[2, :3], leveled_from_lidar[2, 3]
        stride = len(points) // _SAMPLE_COUNT | 1  # odd, so that no beam is skipped throughout
        slopes = -max(float(height), 0.0) / config.ground_range, -config.steep_slope
        counts = stride * _count_returns(points, stride, leveled_from_lidar, slopes)
        min_count = stride * config.min_count
        initial = up.copy(), np.zeros((2, _BIN_COUNT)), np.zeros(_BIN_COUNT, int)
        first_up, max_counts, scan_counts = self._histories.get(index, initial)
        if first_up @ up < np.cos(np.radians(config.max_tilt_degrees)):
            first_up, max_counts, scan_counts = initial
        # Shallow rays also miss ground that descends, so any other return excuses their absence.
        fractions = counts[[0, 3]] / max_counts.clip(1)
        fractions = np.where(max_counts >= min_count, fractions, np.inf).min(axis=0)
        is_empty = np.zeros(_BIN_COUNT, bool)
        for bins in _group_bins(fractions < config.max_return_fraction):
            edge = np.arange(1, config.edge_bin_count + 1)
            beside = fractions[np.r_[bins[0] - edge, bins[-1] + edge] % _BIN_COUNT]
            is_sharp = (np.isfinite(beside) & (beside > config.min_edge_fraction)).any()
            is_empty[bins] = is_sharp or counts[0].sum() < min_count
        scan_counts = (scan_counts + 1) * is_empty
        self._histories[index] = first_up, np.maximum(max_counts, counts[2:]), scan_counts
        is_covered = counts[1] >= np.maximum(config.min_cover_fraction * counts[0], min_count)
        for bins in _group_bins(is_empty):
            is_persistent = scan_counts[bins] >= config.min_scan_count
            is_covered[bins] |= is_persistent.mean() >= config.min_persistent_fraction
        return np.asarray(is_covered)


def _group_bins(mask: Array) -> list[Array]:
    """The bin indices of each run in `mask` that is wide enough. A run may cross the bearing pi."""
    if not mask.any():
        return []
    bins = np.roll(np.arange(_BIN_COUNT), -np.argmin(mask))  # starts outside every run
    run_ids, run_count = label(mask[bins])
    runs = (bins[run_ids == run_id] for run_id in range(1, run_count + 1))
    return [run for run in runs if len(run) >= _BLOCKAGE.min_bin_count]


def describe_blockage(sectors: tuple[BlockedSector, ...], lidar_count: int) -> str:
    """The diagnostic message for nonempty `sectors`."""
    descriptions = (
        f"{np.degrees(start):.0f} to {np.degrees(end):.0f} degrees"
        + (f" of LiDAR {lidar_index}" if lidar_count > 1 else "")
        for lidar_index, start, end in sectors
    )
    return (
        f"the sensor is blocked at bearings {', '.join(descriptions)}, and that area is unknown: "
        "clean its window, or set `body` if part of the robot is there. Water or a deep drop "
        "beside the robot looks the same"
    )
