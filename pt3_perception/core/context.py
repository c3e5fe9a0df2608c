"""The sensor's mounting and measured motion at one scan."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.lidars import LidarRows


@dataclass(frozen=True, eq=False)
class GnssFix:
    """A WGS 84 position, as in `sensor_msgs/NavSatFix`."""

    latitude: float
    """Degrees north."""
    longitude: float
    """Degrees east."""
    altitude: float
    """Meters above the ellipsoid; NaN if the receiver gives none."""
    covariance: Array
    """3x3 (m²) over east, north and up."""
    age: float = 0.0
    """Seconds from the fix to the scan's stamp."""
    antenna: Array = field(default_factory=lambda: np.zeros(3))
    """(3,) position (m) of the antenna in the scan's frame."""


@dataclass(frozen=True, eq=False)
class ImuSamples:
    """IMU samples from the previous scan to the end of this one, along the scan frame's axes."""

    time: Array
    """(N,) increasing, in seconds relative to the scan's stamp."""
    angular_velocity: Array
    """(N, 3) in rad/s. The odometry recognizes deg/s."""
    acceleration: Array | None = None
    """(N, 3) specific force, which points up at rest, in m/s² or g. None for a gyroscope alone."""
    position: Array = field(default_factory=lambda: np.zeros(3))
    """(3,) position (m) of the IMU in the scan's frame."""

    def __post_init__(self) -> None:
        count = np.size(self.time)
        shapes = {"time": (count,), "angular_velocity": (count, 3), "position": (3,)}
        for name, shape in (shapes | {"acceleration": (count, 3)}).items():
            if (values := getattr(self, name)) is not None or name in shapes:
                vars(self)[name] = values = np.ascontiguousarray(values, np.float64)
                if values.shape != shape:
                    raise InputError(f"{name} must have shape {shape}, got {values.shape}")
        time = self.time
        if not (count and math.isfinite(time[-1] - time[0]) and (time[1:] > time[:-1]).all()):
            raise InputError(f"time requires at least one finite value, increasing, got {time}")


@dataclass(frozen=True, eq=False)
class Context:
    """Optional priors. The nodes and `pt3 run` fill them from TF, wheels, an IMU and GNSS."""

    base: Array | None = None
    """4x4 `base_from_scan`. The base frame's z axis is up."""
    height: float | None = None
    """Height (m) of the scan's origin above the ground."""
    motion: Array | None = None
    """4x4 `previous_scan_from_scan`, from wheel odometry."""
    turn: Array | None = None
    """3x3 rotation of `previous_scan_from_scan`, from a gyroscope. `imu` takes precedence."""
    imu: ImuSamples | None = None
    gnss: GnssFix | None = None
    """The latest valid fix, if it is fresh."""
    interval: float | None = None
    """Seconds that `motion` and `turn` span, if not those since the previous usable scan."""
    frames: Mapping[str, Array | None] = field(default_factory=dict)
    """4x4 `frame_from_scan` for the TF frames that `body` and `output_frame` name. None for one
    that TF cannot give at this scan."""
    lidars: tuple[LidarRows, ...] = ()
    """The first LiDAR and each of `extra_points`; empty if the scan is not from the input layer."""
    has_verified_stamp: bool = False
    """Whether the stamp was already checked against receive times, so that a jump is real."""


NO_CONTEXT = Context()
