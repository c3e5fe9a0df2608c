"""Settings of the registrar and the localizer."""

from __future__ import annotations

from pydantic import Field

from pt3_perception.core.settings.inputs import SensorSettings


class RegistrarSettings(SensorSettings):
    weights: str = "default"
    """`default`, or the path of a file from `pt3 train`."""
    device: str = "cpu"
    """The device for FLAT: `cpu`, `cuda`, `cuda:N` or `auto`."""


class LocalizerSettings(RegistrarSettings):
    map: str = ""
    """A PCD, PLY or LAS file, or a directory of them, in meters. If empty, a map is built
    online.
    """
    voxel_size: float = Field(0.5, ge=0.25, le=2)
    """Voxel size (m) to which scans are downsampled for tracking."""
    max_range: float = Field(80.0, ge=5, le=300)
    """Returns beyond this range (m) are not used for localization."""
    min_overlap: float = Field(0.45, ge=0.1, le=1)
    """Fraction of a scan's structure (all but level surfaces) that must lie on the map."""
    max_uncertainty: float = Field(2.0, gt=0, le=100)
    """Standard deviation (m) above which a dead-reckoned pose is lost, as in a long tunnel."""
    restore_last_pose: bool = False
    """Start from the last verified pose in `map`, if the scan confirms it. Enable it only for a
    robot that is not moved while off: where places look alike, the stored pose decides.
    """
    wait_for_search: bool | None = None
    """Block until a relocalization search finishes, which makes results deterministic. If unset,
    false in nodes and true in Python. `pt3 run` always blocks.
    """
    deskew: bool = True
    """Motion-compensate scans that have per-point time. Disable it if the driver deskews."""
