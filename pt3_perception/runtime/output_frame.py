"""The setting `output_frame`: the transform from a scan's frame to that of its boxes."""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Boxes, Result
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.ros.frame_names import matches_frame
from pt3_perception.runtime.scan_job import ScanJob


def needs_fix(context: Context, settings: FrameSettings) -> bool:
    """Whether `get_output_from_scan` uses the localizer's result."""
    name = settings.output_frame
    return name not in context.frames and matches_frame(name, settings.map_frame)


def get_output_from_scan(job: ScanJob, settings: FrameSettings) -> Array:
    """The 4x4 into `output_frame`: from TF, or else the localizer's pose or the LiDAR odometry.

    Raises:
        InputError: that frame is unknown at this scan.
    """
    name, scan = settings.output_frame, next(iter(job.leveled_scans.values())).scan
    context = job.context
    pose, reason = context.frames.get(name), f"TF has no transform from {scan.frame} at its stamp"
    if name in ("", scan.frame):
        pose = np.eye(4)
    elif needs_fix(context, settings):
        pose = job.fix.predicted_transform if job.fix else None
        reason = f"the localizer is {job.fix.state}" if job.fix else "the localizer gives no pose"
    elif name not in context.frames and matches_frame(name, settings.odom_frame):
        pose, reason = job.odometry.pose if job.odometry else None, "there is no odometry"
    elif name not in context.frames:
        pose = context.base if matches_frame(name, settings.base_frame) else None
        reason = "the context does not give it; use pt3.read_recording"
    if pose is None:
        raise InputError(f"no boxes in output_frame {name}: {reason}")
    return pose


def convert_to_output_frame(job: ScanJob, settings: FrameSettings) -> Result:
    """`job.result` with all boxes in `output_frame`; or without any, and with the reason."""
    result = job.result
    values = ((field.name, getattr(result, field.name)) for field in fields(result))
    box_fields = {name: value for name, value in values if isinstance(value, Boxes)}
    if not settings.output_frame or not box_fields:
        return result
    changes: dict[str, object]
    try:
        pose = get_output_from_scan(job, settings)
        changes = {name: boxes.transformed(pose) for name, boxes in box_fields.items()}
    except InputError as error:
        problems = {**result.problems, "detector": str(error)}
        changes = {**dict.fromkeys(box_fields), "problems": problems}
    return replace(result, **changes)  # type: ignore[arg-type]
