"""The plane that a scan is leveled on: from the settings, TF or the scan, checked by the scan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.terrain.plane import (
    MAX_FRACTION_BELOW,
    MAX_TILT_DEGREES,
    Plane,
    compute_fraction_below,
    find_plane,
    make_level_plane,
)
from pt3_perception.terrain.polar_grid import bin_points
from pt3_perception.terrain.seed import (
    compute_support,
    find_local_plane,
    find_nearest_flat_returns,
)


@dataclass(frozen=True)
class _LevelingConfig:
    height_tolerance: float = 0.3
    """Meters within which the measured and the configured sensor height agree."""
    min_sensor_height: float = 0.15
    """Meters. A lower origin may be that of a vehicle's frame."""
    max_tilt_degrees: float = 15.0
    """Between the configured ground and the measured one: more than at the foot of any ramp."""
    min_support_fraction: float = 0.15
    """Of the sectors: with this support, the configured ground is correct whatever lies below."""


_LEVELING = _LevelingConfig()
_UPSIDE_DOWN = (
    "the scan seems upside down: its only wide plane is above the rest. If it is, publish the "
    "sensor's TF or set `up` to [0, 0, -1]; if that is a ceiling, set `sensor_height`"
)
_NO_GROUND = (
    f"no ground was found within 24 m of the sensor and {MAX_TILT_DEGREES} degrees of level. "
    "Points must be in meters. If z is not up, publish the sensor's TF or set `up`; if the ground "
    "is out of view, set `sensor_height`"
)


class LevelingPlane(NamedTuple):
    plane: Plane
    problem: str = ""
    """Why `plane` is not the ground."""
    warning: str = ""
    """How the mounting contradicts the measured ground, which `plane` is."""


def choose_plane(
    points: Array, measured: Plane | None, settings: SensorSettings, tf_height: float | None
) -> LevelingPlane:
    """The ground from the `sensor_height` setting, else from TF, else the `measured` plane.

    `points` are (N, 5), around the sensor, with z along the configured up direction.
    """
    height = tf_height if settings.sensor_height is None else settings.sensor_height
    if height is None:
        return _choose_measured_plane(points, measured)
    advice = "check the `up` setting" if settings.up else "check the sensor's TF, or set `up`"
    tilt = np.inf if measured is None else np.degrees(np.arccos(min(measured.normal[2], 1)))
    is_tilted, configured = tilt > _LEVELING.max_tilt_degrees, make_level_plane(height)
    if measured is not None and abs(measured.offset - height) < _LEVELING.height_tolerance:
        warning = f"the ground is tilted by {tilt:.0f} degrees from the base frame: {advice}"
        return LevelingPlane(Plane(measured.normal, height), warning=warning if is_tilted else "")
    if is_tilted and (fraction := compute_fraction_below(points, configured)) > MAX_FRACTION_BELOW:
        flat_returns = find_nearest_flat_returns(bin_points(points))
        if compute_support(configured, flat_returns) < _LEVELING.min_support_fraction:
            return LevelingPlane(
                configured,
                f"the mounting contradicts the scan: {fraction:.0%} of the nearby returns are "
                f"under the ground, at a sensor height of {height:.2f} m; {advice}",
            )
    # An object may occlude the ground that TF gives, but no plane can be observed below it.
    if settings.sensor_height is None and measured is not None and measured.offset > height:
        return _choose_measured_plane(points, measured)
    return LevelingPlane(configured)


def _choose_measured_plane(points: Array, dominant: Plane | None) -> LevelingPlane:
    sample = points[:: len(points) // 2000 + 1, :3]
    if dominant is not None and _is_ground(dominant, sample):
        return LevelingPlane(dominant)
    flipped = find_plane(points * np.array([1, -1, -1, 1, 1], np.float32))
    if flipped is not None and _is_ground(flipped, sample * (1, -1, -1)):
        return LevelingPlane(make_level_plane(0), _UPSIDE_DOWN)
    local = find_local_plane(find_nearest_flat_returns(bin_points(points)))
    if local is not None and local.offset > 0 and _is_ground(local, sample):
        return LevelingPlane(local)
    return LevelingPlane(make_level_plane(0), _NO_GROUND)


def _is_ground(plane: Plane, points: Array) -> bool:
    """False for a ceiling: a plane 1 m or more above the sensor, or with most `points` below it.

    Under a plane that is clearly below the sensor, those are a lower floor or a downhill road.
    """
    if plane.offset > _LEVELING.min_sensor_height:
        return True
    heights = points[np.abs(points[:, :2]).max(axis=1) < 30] @ plane.normal + plane.offset
    is_ceiling = (heights < -0.5).sum() > 8 * (heights > 0.5).sum() + 0.02 * len(heights)
    return plane.offset > -1 and not is_ceiling
