"""The clouds of one scan, before they are merged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.runtime.inputs.received_cloud import ReceivedCloud


@dataclass(frozen=True, eq=False)
class CloudGroup:
    """One scan's usable clouds, at most one for each LiDAR. With none, `error` says why."""

    clouds: Sequence[ReceivedCloud]
    missing_reasons: Mapping[int, str]
    """Why each other LiDAR has no cloud, by index."""
    error: str = ""
    """With `clouds`, a fault that does not keep the scan from being processed."""
    stamp_ns: int | None = None
    """The scan's stamp or, with no `clouds`, an estimate of it."""
    header: tuple[int, str] | None = None
    """With no `clouds`: the rejected cloud's own stamp and frame, unless they are at fault."""
    keeps_pose: bool = False
    """With no `clouds`: whether the last pose is still valid, since it is within the timeout."""
    arrival_ns: int = 0
    """Of the cloud that triggered the scan, on the input layer's clock."""
    wait: float = 0.0
    """Seconds from that arrival until the group was complete."""
    preceding_silence: float = 0.0
    """Seconds in which nothing arrived before this scan, if more than `input_timeout`."""

    @property
    def errors(self) -> list[str]:
        """`error` and the `preceding_silence`, as messages."""
        silence = f"no scan arrived for {self.preceding_silence:.1f} s: the sensor was silent"
        return list(filter(None, (self.error, silence if self.preceding_silence else "")))


def get_lidar_name(lidar_index: int, settings: FrameSettings) -> str:
    return ("the first LiDAR", *settings.extra_points)[lidar_index]


def get_end_ns(cloud: Cloud) -> int:
    """The time of the cloud's last point, and at least its stamp."""
    seconds = cloud.times.seconds
    return cloud.stamp_ns + (0 if seconds is None else round(1e9 * float(seconds.max(initial=0))))
