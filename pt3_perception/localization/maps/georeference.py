"""The relation between WGS 84 coordinates and a map's frame."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points


@dataclass(frozen=True)
class Projection:
    """Transverse Mercator on the WGS 84 ellipsoid, with x east and y north of its origin."""

    latitude: float
    longitude: float
    """The origin, in degrees."""
    scale: float = 1.0
    """The scale factor on the central meridian."""

    @cached_property
    def _proj(self) -> Any:
        from pyproj import Proj

        return Proj(
            proj="tmerc", lat_0=self.latitude, lon_0=self.longitude, k=self.scale, ellps="WGS84"
        )

    def project(
        self, latitude: npt.ArrayLike, longitude: npt.ArrayLike, altitude: npt.ArrayLike
    ) -> Array:
        """(..., 3) easting, northing and `altitude` (m). Angles are in degrees."""
        return np.stack([*self._proj(longitude, latitude), np.asarray(altitude, float)], axis=-1)


@dataclass(frozen=True, eq=False)
class Georeference:
    """A projection, and the rigid transform from it to the map. A surveyed one has zero error."""

    projection: Projection
    map_from_projected: Array
    """4x4."""
    center: Array = field(default_factory=lambda: np.zeros(3))
    """The position in the map at which the error is smallest: the mean of the fitted fixes."""
    position_std: float = 0.0
    """Horizontal error (m) at `center`."""
    heading_std: float = 0.0
    """Error (rad) of the rotation about the vertical."""

    @property
    def map_from_enu(self) -> Array:
        """3x3 rotation from east, north and up, without the meridian convergence (under 3°)."""
        return self.map_from_projected[:3, :3]

    def to_map(self, latitude: float, longitude: float, altitude: float) -> Array:
        """(3,) position in the map frame. A NaN `altitude` is replaced by that of `center`."""
        if np.isnan(altitude):
            altitude = self.map_from_enu[:, 2] @ (self.center - self.map_from_projected[:3, 3])
        projected = self.projection.project(latitude, longitude, altitude)
        return transform_points(self.map_from_projected, projected)

    def compute_std(self, position: Array) -> float:
        """The horizontal standard deviation (m) of `to_map` at the (3,) map `position`."""
        lever_arm = np.linalg.norm(position - self.center)
        return float(np.hypot(self.position_std, self.heading_std * lever_arm))

    def to_json(self) -> dict[str, Any]:
        return {
            "latitude": self.projection.latitude,
            "longitude": self.projection.longitude,
            "scale": self.projection.scale,
            "map_from_projected": self.map_from_projected[:3].tolist(),
            "center": self.center.tolist(),
            "position_std": self.position_std,
            "heading_std": self.heading_std,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Georeference:
        return cls(
            Projection(values["latitude"], values["longitude"], values["scale"]),
            np.vstack([values["map_from_projected"], (0, 0, 0, 1)]),
            np.array(values["center"]),
            values["position_std"],
            values["heading_std"],
        )
