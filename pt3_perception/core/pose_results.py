"""Result types of the registrar and the localizer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pt3_perception.core.arrays import Array

LocalizationState = Literal["searching", "tracking", "dead_reckoning", "lost"]


@dataclass(frozen=True, eq=False)
class Fit:
    """A registration result. `transform` is 4x4 `target_from_source`, and valid only if `ok`."""

    transform: Array
    ok: bool
    overlap: float = 0.0
    """Fraction of the source's structure that lies on the target: all but level surfaces."""
    reason: str = ""
    """Why the registration was rejected; empty if `ok`."""
    conflict: float = 0.0
    """Fraction of the surfaces that the other scan's rays pass through, of those that they meet."""
    inliers: int = 0
    """Number of FLAT correspondences that are consistent with `transform`."""
    covariance: Array | None = None
    """6x6 over x, y, z and rotation about the target's axes. None if no pose was proposed."""


@dataclass(frozen=True, eq=False)
class Fix:
    """The localizer's pose estimate for one scan."""

    state: LocalizationState
    transform: Array | None
    """4x4 `map_from_scan`. None unless tracking."""
    covariance: Array | None
    """6x6 over x, y, z and rotation about the map's axes. None unless tracking."""
    odometry: Array
    """4x4 `odom_from_scan`. The odom frame is fixed and continuous."""
    odometry_covariance: Array
    """6x6 covariance of the latest odometry step, along the odom frame's axes."""
    reason: str = ""
    """Why the state is not `tracking`."""
    overlap: float | None = None
    """Fraction of the scan's structure that lies on the map. None unless tracking."""
    predicted_transform: Array | None = None
    """`transform` while tracking, and the odometry's continuation of it while dead reckoning."""
    predicted_covariance: Array | None = None
    """The same for `covariance`."""
