"""The simulated LiDAR's settings, and the names of the worlds that it can drive through."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import Field

from pt3_perception.core.arrays import Array
from pt3_perception.core.settings.base import Settings

Place = Literal["street", "loop", "warehouse", "tunnel", "yard"]
_WINDOW_RANGE = 0.08  # m


class Sensor(Settings):
    """The defaults resemble a 64-beam sensor on a car's roof."""

    beams: int = Field(64, ge=1, le=512)
    """Beams, evenly spaced in elevation."""
    columns: int = Field(1900, ge=8, le=8192)
    """Firings across the field of view."""
    lowest: float = Field(-24.0, ge=-90, le=90)
    """Elevation of the lowest beam, in degrees."""
    highest: float = Field(2.5, ge=-90, le=90)
    """Elevation of the highest beam, in degrees."""
    field_of_view: float = Field(360.0, gt=0, le=360)
    """Degrees, centered on +x."""
    max_range: float = Field(100.0, gt=1, le=300)
    """Maximum range, in meters."""
    height: float = Field(1.75, gt=0, le=10)
    """Meters above the road."""
    pitch: float = Field(0.0, ge=-45, le=45)
    """Degrees, nose down."""
    noise: float = Field(0.015, ge=0, le=1)
    """Standard deviation of range, in meters."""
    rate: float = Field(10.0, gt=0, le=100)
    """Scans per second."""
    turning: bool = False
    """Fire the columns sequentially, which adds motion distortion and per-point time."""
    dirt: float = Field(0.0, ge=0, le=360)
    """Degrees of the window, centered on +x, that mud covers."""

    def apply_dirt(self, xyz: Array, directions: Array) -> Array:
        """Replace the (N, 3) returns of the rays that `dirt` covers by returns from the window."""
        is_covered = np.abs(np.arctan2(directions[:, 1], directions[:, 0])) < np.radians(
            self.dirt / 2
        )
        return np.where(is_covered[:, None], _WINDOW_RANGE * directions, xyz)

    def compute_directions(self) -> Array:
        """Return (beams * columns, 3) unit vectors in the sensor frame, top beam first."""
        elevation = np.radians(np.linspace(self.highest, self.lowest, self.beams))[:, None]
        azimuth = np.radians(self.field_of_view) * (np.arange(self.columns) / self.columns - 0.5)
        return make_directions(elevation, azimuth)


def make_directions(elevation: Array, azimuth: Array) -> Array:
    """(N, 3) unit vectors for angles (rad) that broadcast against each other, in row order."""
    horizontal = np.cos(elevation)
    axes = (
        horizontal * np.cos(azimuth),
        horizontal * np.sin(azimuth),
        np.sin(elevation) + 0 * azimuth,
    )
    return np.stack(axes, axis=-1).reshape(-1, 3)
