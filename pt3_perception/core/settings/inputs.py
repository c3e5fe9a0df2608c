"""Settings of the sensor, the TF frames and the nodes."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, field_validator

from pt3_perception.core.settings.base import Settings
from pt3_perception.core.settings.body import BodyBox, Bounds, parse_body


class SensorSettings(Settings):
    normalize: bool = True
    """Level the scan on its ground plane and rescale its intensity. If false, the network gets the
    raw scan.
    """
    sensor_height: float | None = Field(None, ge=-1, le=100)
    """Height (m) of the scan's origin above the ground. If unset, from TF or estimated."""
    up: tuple[float, float, float] | None = None
    """The up vector in the scan's frame. If unset, from TF or +z, refined by the ground plane."""
    use_intensity: bool = True
    """Whether the networks use intensity."""
    body: Bounds | tuple[BodyBox, ...] | None = None
    """Self-filter box (m): min x, y, z, then max x, y, z, in `base_frame`, or without TF in the
    scan's frame. Or a list of boxes, each `{box: [...], frame: NAME}` with an optional TF frame.
    Returns inside are invalid.
    """

    @property
    def body_boxes(self) -> tuple[BodyBox, ...]:
        """`body` as a list, whichever form it has."""
        boxes = tuple(box for box in self.body or () if isinstance(box, BodyBox))
        return boxes if boxes or not self.body else (BodyBox.model_validate(self.body),)

    @field_validator("body", mode="before")
    @classmethod
    def _parse_body(cls, body: object) -> object:
        return parse_body(body)

    @field_validator("up")
    @classmethod
    def _validate_up(cls, up: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if up is not None and not any(up):
            raise ValueError(f"up must be a nonzero vector, got {up}")
        return up


class FrameSettings(Settings):
    map_frame: str = Field("map", min_length=1)
    """The map frame (REP 105)."""
    odom_frame: str = Field("odom", min_length=1)
    """The continuous odometry frame (REP 105)."""
    base_frame: str = Field("base_link", min_length=1)
    """The robot's base frame. If it is not in TF, the topmost frame that is fixed to the sensor."""
    frame_prefix: str = ""
    """Prepended to `odom_frame` and `base_frame`, as `robot/` gives `robot/odom`, for one of
    several robots that share `/tf` and `map_frame`.
    """
    sensor_frame: str = ""
    """The LiDAR's own TF frame, for clouds that are published in another, such as `odom`. If empty,
    the only frame on the robot that is named like a LiDAR, or else the base.
    """
    output_frame: str = ""
    """The TF frame of boxes, tracks and velocities, such as `map`, `odom` or `base_link`. If empty,
    the scan's.
    """
    transform_tolerance: float = Field(0.1, ge=0, le=10)
    """Time (s) by which `map` to `odom` is post-dated, and by which TF may lag a scan."""
    publish_odom_tf: Literal["auto", "always", "never"] = "auto"
    """Whether to publish `odom` to the base. `auto` does unless another node publishes it."""
    extra_points: tuple[str, ...] = Field((), max_length=16)
    """Cloud topics of additional LiDARs, which are merged into the first one's frame."""
    sync_timeout: float = Field(0.1, ge=0, le=1)
    """The longest time (s) that a scan waits for other LiDARs, TF, the IMU and the wheels.
    """
    input_timeout: float | None = Field(None, gt=0, le=3600)
    """Time (s) without a fresh scan until an ERROR is reported. If unset, three scan periods."""
    allow_identical_clouds: bool = False
    """Accept a cloud that equals the previous one but for its stamp, as from a simulator with no
    noise. If false, it indicates a frozen driver.
    """

    def add_prefix(self, frame: str) -> str:
        """Return `frame` with `frame_prefix`, unless it already has it."""
        prefix = self.frame_prefix.lstrip("/")
        prefix += "/" if prefix[-1:].isalnum() else ""
        return frame if frame.startswith(prefix) else prefix + frame


class NodeSettings(Settings):
    threads: int = Field(0, ge=0, le=1024)
    """CPU threads for each network. 0 divides the cores among the concurrent stages."""
    autostart: bool = True
    """Configure and activate on startup. If false, the node waits for a lifecycle manager."""
    find_points: bool = True
    """If `points` has no publisher and is not remapped, subscribe to the only other cloud topic."""
    reliability: Literal["auto", "reliable", "best_effort"] = "auto"
    """QoS reliability of the cloud subscriptions. `auto` matches the publisher."""
