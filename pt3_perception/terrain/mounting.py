"""The ground under the robot, filtered over time.

In the scan's frame that plane is constant for a wheeled robot. Once learned, it tells the robot's
own floor from a wider one below, as on a pier or a narrow ramp, or with only that one in view.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.poses import invert_transform
from pt3_perception.core.state import Stateful
from pt3_perception.terrain.leveling import LeveledScan
from pt3_perception.terrain.plane import MAX_TILT_DEGREES, Plane
from pt3_perception.terrain.seed import combine_planes, find_nearest_flat_returns, is_separate_floor


@dataclass(frozen=True)
class _MountingConfig:
    max_height_deviation: float = 0.15
    max_tilt_degrees: float = 2.5
    """Between the learned plane and a scan's (meters, degrees), within which they are one floor."""
    min_scan_count: int = 3
    """Consecutive scans that must agree before the learned plane is used."""
    max_scan_count: int = 200
    """Length of the running mean: too long to follow a robot that climbs a ramp."""
    min_jump: float = 0.2
    """Meters by which the ground falls between two scans. A mast or a hand is slower."""
    max_deviating_count: int = 100
    """Scans with another plane, after which that is learned. At the foot of a ramp they are few."""
    max_unsupported_count: int = 30
    """Scans for which the plane is kept with no returns on it, as at the end of a ramp."""


_MOUNTING = _MountingConfig()


class MountingFilter(Stateful):
    state_attributes = (
        "_normal",
        "_height",
        "_scan_count",
        "_last_height",
        "_remaining_count",
        "_deviating_count",
    )

    def __init__(self) -> None:
        self._normal, self._height = np.array([0, 0, 1.0]), 0.0  # in the scan's frame
        self._scan_count, self._last_height = 0, 0.0
        self._remaining_count = 0
        """Scans for which the learned plane is still used, while the robot is on another floor."""
        self._deviating_count = 0
        """Scans that have had another plane under the robot."""

    def update(self, leveled: LeveledScan) -> LeveledScan:
        """Return `leveled`, with its surface grown again if the robot is on another floor."""
        seed = Plane(leveled.ground.seed.normal, leveled.ground.seed.offset)
        measured = seed.transform(invert_transform(leveled.leveled_from_scan))
        height = float(measured.normal @ leveled.scan.origin + measured.offset)
        min_cosine = np.cos(np.radians(_MOUNTING.max_tilt_degrees))
        is_parallel = measured.normal @ self._normal > min_cosine
        if not is_parallel or abs(height - self._height) > _MOUNTING.max_height_deviation:
            is_learned = self._scan_count >= _MOUNTING.min_scan_count
            if is_learned and (regrown := self._keep_learned_plane(leveled, seed, height)):
                return regrown
            self._deviating_count += 1
            if self._deviating_count < min(self._scan_count, _MOUNTING.max_deviating_count):
                self._last_height = height
                return leveled
            self._scan_count = 0
        self._scan_count = min(self._scan_count + 1, _MOUNTING.max_scan_count)
        normal = self._normal + (measured.normal - self._normal) / self._scan_count
        self._normal = normal / np.linalg.norm(normal)
        self._height += (height - self._height) / self._scan_count
        self._last_height, self._remaining_count, self._deviating_count = height, 0, 0
        return leveled

    def _keep_learned_plane(
        self, leveled: LeveledScan, measured: Plane, height: float
    ) -> LeveledScan | None:
        """`leveled` grown from the learned plane; None if the robot is not on it."""
        learned = Plane(self._normal, float(self._height - self._normal @ leveled.scan.origin))
        learned = learned.transform(leveled.leveled_from_scan)
        if learned.normal[2] < np.cos(np.radians(MAX_TILT_DEGREES)):
            return None
        flat_returns = find_nearest_flat_returns(leveled.ground.polar)
        has_jumped = height > self._last_height + _MOUNTING.min_jump
        if has_jumped or is_separate_floor(learned, measured, flat_returns):
            self._remaining_count = _MOUNTING.max_unsupported_count
        elif self._remaining_count > 0:
            self._remaining_count -= 1
        else:
            return None
        self._last_height = self._height
        return leveled.with_seed(combine_planes(learned, measured, flat_returns))
