"""The odometry's output for one scan."""

from __future__ import annotations

from dataclasses import dataclass

from pt3_perception.core.arrays import Array
from pt3_perception.localization.odometry.deskew import Motion, TimestampedScan
from pt3_perception.localization.odometry.motion_filter import FilterState
from pt3_perception.localization.registration.surfaces import DownsampledScan


@dataclass(frozen=True, eq=False)
class OdometryResult:
    timestamped: TimestampedScan
    motion: Motion | None
    """Since the previous scan; None at the first scan and after a reset."""
    deskewed: DownsampledScan
    odom_from_deskewed: Array
    """4x4, from the leveled frame at `timestamped.mid_time` to the odometry frame."""
    pose: Array
    """4x4, from the scan's frame at its stamp to the odometry frame."""
    covariance: Array
    """6x6 of this step, over position and then rotation, along degenerate directions too."""
    interval: float | None
    """Time (s) since the previous scan; None if `motion` is."""
    reset_reason: str = ""
    """Why the odometry was reset at this scan; empty if it was not."""
    drift_std: float = 0.0
    """Standard deviation (m) of this step along what the scan did not constrain; 0 if it
    constrained everything. The errors of consecutive steps are correlated, so these add."""
    overlap: float | None = None
    """The fraction of the scan that lies on the local map."""
    prediction_reason: str = ""
    """Why the scan did not register, so that the step is only predicted; empty if it did."""
    up: Array | None = None
    """(3,) unit vector against gravity, in the frame of `deskewed`: by the IMU, or else by the
    ground in this or an earlier scan."""
    is_up_from_imu: bool = False
    reset_count: int = 0
    """Resets so far, including this scan's: a consumer that skips scans compares it."""
    has_wheel_motion: bool = False
    """Whether wheel odometry measured this step, and the scan did not refute it."""
    warning: str = ""
    """Which motion input was rejected, and why."""
    filter_state: FilterState | None = None
    """At `timestamped.mid_time`. None while the velocity is unknown."""
    imu_scales: tuple[float, float] | None = None
    """Factors from the IMU's rates and accelerations to SI units; the latter is 0 if there is no
    usable accelerometer. None if the IMU was not used."""

    @property
    def is_skewed(self) -> bool:
        """Whether the scan has point times but no motion to deskew it with."""
        return self.timestamped.has_point_times and self.motion is None
