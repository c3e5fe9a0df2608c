"""Encodes one scan as the JSON that `templates/frames.js` decodes.

Coordinates are meters from the sensor, along the axes of the odometry frame, whose z is up.
"""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import UNLABELED
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.io.results.scene import round_to_list, serialize_grid

Frame = dict[str, Any]
XYZ_RESOLUTION = 0.01  # meters; points are stored as int16
_POINT_FLAGS = ("ground", "obstacle", "moving", "different")  # bits 0 to 3; 4 to 7 are confidence


@dataclass(frozen=True)
class _FrameLimits:
    point_count: int = 16_000
    """Expected points per frame."""
    box_count: int = 150
    """Of each source, with the differences from the reference first."""
    max_range: float = 300.0
    """Meters. A farther point could overflow int16."""
    max_grid_cell_count: int = 2**20
    """A finer grid is not drawn: it would fill the report."""


_LIMITS = _FrameLimits()


class BoxMatches(NamedTuple):
    """For each box: whether the other side has it too, or None if it is not scored."""

    predicted: Sequence[bool | None] = ()
    reference: Sequence[bool | None] = ()


class ReferenceOverlay(NamedTuple):
    """What is drawn over a scan from its reference: the ground truth, or another run."""

    is_different: Array | None = None
    """(N,) mask of the points that have another class in the reference."""
    boxes: Sequence[Box] = ()
    matches: BoxMatches = BoxMatches()


def encode_frame(
    record: ScanRecord, scan_index: int, odom_from_scan: Array, overlay: ReferenceOverlay
) -> Frame:
    view_from_scan, scene = odom_from_scan.copy(), record.scene
    view_from_scan[:3, 3] = 0
    rotation, objects = view_from_scan[:3, :3], []
    for source, boxes, matches in (
        ("detected", record.boxes or [], overlay.matches.predicted),
        ("reference", overlay.boxes, overlay.matches.reference),
        ("unknown", scene.unknown_boxes, ()),
        ("predicted", scene.predicted_boxes, ()),
    ):
        rows = list(enumerate(zip(boxes, matches or [None] * len(boxes), strict=True)))
        rows.sort(key=lambda row: row[1][1] is not False)
        objects += [
            _encode_box(box, source, f"{scan_index}.{index}", rotation) | {"isMatched": is_matched}
            for index, (box, is_matched) in rows[: _LIMITS.box_count]
        ]
    grid = scene.grid
    if grid and grid.values.size > _LIMITS.max_grid_cell_count:
        grid = None
    return {
        "state": record.state,
        "problems": list(dict.fromkeys(record.problems)),
        "boxCount": None if record.boxes is None else len(record.boxes),
        "position": round_to_list(odom_from_scan[:3, 3]),
        "mapPosition": None if record.pose is None else round_to_list(record.pose[:2, 3]),
        "objects": objects,
        "grid": grid and serialize_grid(grid, view_from_scan),
        "negativeObstacles": round_to_list(scene.negative_obstacles @ rotation.T),
        "blockedSectors": [round_to_list(xyz @ rotation.T) for xyz in scene.blocked_sectors],
        **_encode_points(record, rotation, overlay.is_different),
    }


def _encode_points(record: ScanRecord, rotation: Array, is_different: Array | None) -> Frame:
    xyz, labels = np.empty((0, 3)) if record.xyz is None else record.xyz, record.labels
    indices = _sample_points(xyz)
    ids, flags = np.full(len(indices), UNLABELED, np.uint8), np.zeros(len(indices), np.uint8)
    masks = (labels.ground, labels.obstacles, labels.moving) if labels else (None,) * 3
    fields = ["class"] if labels else []
    for bit, (name, mask) in enumerate(zip(_POINT_FLAGS, (*masks, is_different), strict=True)):
        if mask is not None:
            flags |= mask[indices].astype(np.uint8) << bit
            fields.append(name)
    if labels:
        ids = labels.ids[indices].astype(np.uint8)
        if labels.confidence is not None:
            levels = (16 * np.nan_to_num(labels.confidence[indices])).clip(0, 15)
            flags |= levels.astype(np.uint8) << 4
            fields.append("confidence")
    offsets = np.round(xyz[indices] @ rotation.T / XYZ_RESOLUTION).astype("<i2")
    arrays = {"xyz": offsets, "labels": ids, "flags": flags}
    return {"fields": fields} | {k: b64encode(v.tobytes()).decode() for k, v in arrays.items()}


def _sample_points(xyz: Array) -> Array:
    """Indices of about `point_count` points, weighted by range: near the sensor they are dense."""
    stride = len(xyz) // (8 * _LIMITS.point_count) + 1
    ranges = np.sqrt(np.einsum("ij,ij->i", xyz[::stride], xyz[::stride]))
    weights = np.where(ranges < _LIMITS.max_range, ranges.clip(max=40), 0)
    if np.count_nonzero(weights) <= _LIMITS.point_count:
        return stride * np.flatnonzero(weights)
    thresholds = np.random.default_rng(0).random(len(ranges), np.float32)
    return stride * np.flatnonzero(thresholds * weights.sum() < weights * _LIMITS.point_count)


def _encode_box(box: Box, source: str, position_id: str, rotation: Array) -> dict[str, object]:
    """`key` identifies a track in every frame. An untracked box has `position_id` in its place."""
    heading = rotation[:, :2] @ (math.cos(box.yaw), math.sin(box.yaw))
    is_reference = source == "reference"
    has_score = math.isfinite(box.score) and "score" in box.model_fields_set
    identifier = f"at-{position_id}" if box.track is None else box.track
    return {
        "key": f"{'reference' if is_reference else 'track'}-{identifier}",
        "source": source,
        "class": box.name,
        "track": None if box.track is None else str(box.track),
        "score": round(box.score, 3) if has_score else None,
        "center": round_to_list(rotation @ box.center),
        "size": round_to_list(box.size),
        "yaw": round(math.atan2(heading[1], heading[0]), 3),
        "velocity": box.velocity and round_to_list(rotation @ box.velocity),
    }
