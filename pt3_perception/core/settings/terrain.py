"""Settings of the terrain analysis."""

from __future__ import annotations

from pydantic import Field

from pt3_perception.core.settings.inputs import SensorSettings


class TerrainSettings(SensorSettings):
    obstacle_height: float = Field(0.15, gt=0, le=5)
    """Height (m) above the local ground from which a point of any class is an obstacle, and the
    depth from which a drop is one.
    """
    max_obstacle_height: float = Field(2.0, gt=0, le=100)
    """The robot's height (m). What is higher above the ground is not in the grid or the scan."""
    grid_range: float = Field(20.0, ge=2, le=50)
    """Distance (m) from the sensor to each side of the occupancy grid."""
    grid_resolution: float = Field(0.1, ge=0.05, le=0.5)
    """Size (m) of the occupancy grid's cells."""
