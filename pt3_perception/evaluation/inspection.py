"""`pt3 inspect`: a sensor's properties, the faults in its data, and the settings that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.core.scan_clock import count_missing_scans
from pt3_perception.core.settings.inputs import FrameSettings, SensorSettings
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.evaluation.self_returns import find_self_returns
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.tf_buffer import TransformBuffer
from pt3_perception.perception.out_of_distribution import get_out_of_distribution_reason
from pt3_perception.runtime.inputs.sensor_frame import restore_sensor_frame
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan

_BODY_MARGIN = 0.05  # m, added to each side of a suggested box
_DRIVER_FIELDS = {
    "Ouster": {"t", "reflectivity", "ring"},
    "Livox": {"tag", "line"},
    "Autoware or Nebula": {"return_type", "azimuth", "distance"},
    "Luminar": {"reflectance", "line_index"},
    "CARLA's semantic LiDAR": {"ObjTag"},
    "Velodyne": {"ring", "time"},
    "Hesai or RoboSense": {"ring", "timestamp"},
}
_LARGE_CLOUD_BYTES = 2 * 10**6  # default Fast DDS loses most best-effort messages of this size
_PERIOD_PERCENTILE = 30  # of the intervals; correct even if most of them span a missing scan


@dataclass
class Inspection:
    properties: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)


def inspect_clouds(lazy_clouds: Sequence[LazyCloud], tf: TransformBuffer) -> Inspection:
    """Inspect consecutive clouds of one sensor. Raises `InputError` if none is usable."""
    inspection, clouds = Inspection(), []
    for lazy_cloud in lazy_clouds:
        try:
            cloud = restore_sensor_frame(lazy_cloud.read(), tf, PipelineSettings())
            if not cloud.scan.valid.any():
                raise InputError("a scan has no valid point")
            clouds.append(cloud)
        except InputError as error:
            inspection.faults.append(str(error))
    if not clouds:
        raise InputError(next(iter(inspection.faults), "there is no scan"))
    _inspect_layout(clouds[0], inspection)
    _inspect_headers(clouds, inspection)
    _inspect_mounting(clouds, tf, inspection)
    inspection.faults = list(dict.fromkeys(inspection.faults))
    return inspection


def _inspect_layout(cloud: Cloud, inspection: Inspection) -> None:
    names, scan = cloud.points.dtype.names or (), cloud.scan
    xyz, (height, width) = scan.xyz[scan.valid] - scan.origin, cloud.points.shape
    driver = next((name for name, fields in _DRIVER_FIELDS.items() if fields <= set(names)), None)
    sectors = np.unique(np.degrees(np.arctan2(xyz[:, 1], xyz[:, 0])) // 5)
    elevation = np.degrees(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))
    low, high = np.percentile(elevation, [0.1, 99.9])
    inspection.properties |= {
        "sensor": f"{driver}, by its fields" if driver else "not known from its fields",
        "fields": " ".join(f"{name}:{cloud.points.dtype[name].base.str[1:]}" for name in names),
        "points": f"{len(xyz):,} valid of {len(scan):,}"
        + f", {height} x {width}" * (min(height, width) > 1),
        "beams": _describe_beams(cloud, xyz, elevation),
        "view": f"{5 * len(sectors)} degrees around, {low:.0f} to {high:.0f} up, "
        f"to {np.linalg.norm(xyz, axis=1).max():.0f} m",
        "intensity": "none",
        "per-point time": cloud.times.description,
    }
    if scan.intensity is not None:
        values = scan.intensity[scan.valid]
        inspection.properties["intensity"] = f"{np.nanmin(values):g} to {np.nanmax(values):g}"
    if cloud.times.problem:
        inspection.faults.append("the per-point time is unusable, so scans are not deskewed")
    if cloud.points.nbytes > _LARGE_CLOUD_BYTES:
        inspection.properties["size"] = (
            f"{cloud.points.nbytes / 1e6:.1f} MB: if sent best effort, use config/fastdds.xml"
        )


def _describe_beams(cloud: Cloud, xyz: Array, elevation: Array) -> str:
    """The beam count and its evidence, from the valid `xyz` and their `elevation` (degrees)."""
    for name in {"ring", "channel"} & set(cloud.points.dtype.names or ()):
        if (beam_count := len(np.unique(cloud.points[name]))) > 1:
            return str(beam_count)
    if min(cloud.points.shape) > 1:
        return f"{min(cloud.points.shape)}, by its shape"
    histogram = np.bincount(((elevation + 90) / 0.05).astype(int))
    is_occupied = histogram > len(elevation) / 3000
    peak_count = np.count_nonzero(np.diff(is_occupied * 1, prepend=0) > 0)
    if is_occupied.sum() < 4 * peak_count:  # the peaks are narrow
        return f"{peak_count}, by the points' elevations"
    revolutions = abs(np.diff(np.unwrap(np.arctan2(xyz[:, 1], xyz[:, 0]))).sum()) / (2 * np.pi)
    return (
        f"about {revolutions:.0f}, by the points' order" if 8 < revolutions < 140 else "not known"
    )


def _inspect_headers(clouds: list[Cloud], inspection: Inspection) -> None:
    stamps_ns, faults = np.array([cloud.stamp_ns for cloud in clouds]), inspection.faults
    intervals = np.diff(stamps_ns) / 1e9
    inspection.properties["frame"] = clouds[0].frame or "none"
    if len({cloud.frame for cloud in clouds}) > 1 or not clouds[0].frame:
        faults.append("frame_id is empty or changes: give each sensor its own topic")
    if (intervals < 0).any():
        faults.append("stamps go backwards, which clears the tracks each time")
    if (intervals == 0).any():
        faults.append("stamps repeat or are zero; such scans are assumed to come at 10 Hz")
    if (intervals > 0).any():
        period = np.percentile(intervals[intervals > 0], _PERIOD_PERCENTILE)
        inspection.properties["rate"] = f"{1 / period:.1f} Hz, by the stamps"
    if gap_count := count_missing_scans(
        stamps_ns, period_percentile=_PERIOD_PERCENTILE, max_per_interval=1
    ):
        faults.append(f"scans are missing in {gap_count} of {len(intervals)} intervals")


def _inspect_mounting(clouds: list[Cloud], tf: TransformBuffer, inspection: Inspection) -> None:
    cloud = clouds[-1]
    frames = SensorFrames(tf, FrameSettings(), cloud.frame, cloud.stamp_ns)
    base_from_sensor = frames.leveled_base_from_sensor
    inspection.properties["TF"] = (
        "none" if frames.base_frame == cloud.frame else f"{frames.base_frame} to {cloud.frame}"
    )
    footprint_from_scan, height = frames.footprint_from_sensor, None
    if footprint_from_scan is not None:
        height = float(transform_points(footprint_from_scan, cloud.scan.origin)[2])
    try:
        context = Context(base_from_sensor, height)
        leveled = normalize_scan(cloud.scan, context=context).require_ground()
    except InputError as error:
        inspection.faults.append(str(error))
        if (fallback := _search_up_direction(cloud.scan)) is None:
            return
        leveled = fallback
        up = leveled.leveled_from_scan[2, :3].round(2) + 0  # adding 0 turns -0.0 into 0.0
        inspection.settings["up"] = up.tolist()
    tilt = np.degrees(np.arccos(np.clip(leveled.leveled_from_scan[2, 2], -1, 1)))
    inspection.properties["height"] = f"{leveled.sensor_height:.2f} m"
    inspection.properties["tilt"] = f"{tilt:.1f} degrees"
    if leveled.ground.mounting_warning:
        inspection.faults.append(leveled.ground.mounting_warning)
    if reason := get_out_of_distribution_reason(leveled.points):
        inspection.faults.append(f"the scene is unlike a street ({reason}): fine-tune the networks")
    # The first and the middle scan show best whether the robot has moved.
    earlier_scans = [clouds[i].scan for i in {0, len(clouds) // 2} - {len(clouds) - 1}]
    if len(indices := find_self_returns(leveled, earlier_scans)):
        xyz = transform_points(base_from_sensor, cloud.scan.xyz[indices])
        body = np.r_[xyz.min(axis=0) - _BODY_MARGIN, xyz.max(axis=0) + _BODY_MARGIN]
        inspection.faults.append(
            f"{len(indices)} returns are near the sensor and detached from the scene. If they "
            f"are from the robot itself, set body: {body.round(2).tolist()}"
        )


def _search_up_direction(scan: Scan) -> LeveledScan | None:
    """Level `scan` with each of 18 `up` directions; return the result with most ground points."""
    candidates = []
    for up in np.indices((3, 3, 3)).reshape(3, -1).T - 1:
        if 0 < np.abs(up).sum() < 3:
            with suppress(InputError):
                settings = SensorSettings(up=tuple(up.tolist()))
                candidates.append(normalize_scan(scan, settings).require_ground())
    return max(
        (leveled for leveled in candidates if 0.1 < leveled.sensor_height < 5),
        key=lambda leveled: (np.abs(leveled.points[:, 2]) < 0.15).sum(),
        default=None,
    )
