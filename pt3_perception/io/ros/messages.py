"""Results as message dictionaries, from which both rclpy and rosbags messages are built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import POINT_CLASS_ALIASES
from pt3_perception.core.results import Boxes, Labels
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.trajectories import to_quaternion

MessageDict = dict[str, Any]
_CLASS_COLORS = {
    "road": 0x6F7B8A,
    "sidewalk": 0xC9A0DC,
    "terrain": 0xB5C95A,
    "vegetation": 0x2E9E4F,
    "building": 0xE0A458,
    "pole": 0xFFF176,
    "vehicle": 0x3FA7FF,
    "person": 0xFF4D6D,
    "other": 0xFFFFFF,
    "car": 0x3FE0FF,
    "truck": 0x8C7BFF,
    "pedestrian": 0xFF4D6D,
    "cyclist": 0xFF9F1C,
    "unknown": 0xBBBBBB,
}
_CUBE, _TEXT, _ARROW, _DELETE_ALL = 1, 9, 0, 3
_MIN_DISPLAYED_SPEED = 0.5  # m/s; a slower track's marker shows no velocity
_MARKER_LIFETIME = {"sec": 2}
OK, WARN, ERROR = 0, 1, 2


class DiagnosticStatus(NamedTuple):
    level: int
    message: str


def make_diagnostics(
    stamp_ns: int, statuses: Mapping[str, DiagnosticStatus], key_values: Mapping[str, object]
) -> MessageDict:
    """Build a DiagnosticArray with one status per name, each with all of `key_values`."""
    values = [{"key": key, "value": str(value)} for key, value in key_values.items()]
    status_messages = [
        {"level": level, "name": name, "message": message, "hardware_id": "lidar", "values": values}
        for name, (level, message) in statuses.items()
    ]
    return {"header": make_header(stamp_ns, ""), "status": status_messages}


def get_class_colors(class_names: Sequence[str]) -> list[int]:
    """Return 0xRRGGBB for each class. A class with no color or alias gets one from its index."""
    return [
        _CLASS_COLORS.get(name)
        or _CLASS_COLORS.get(
            POINT_CLASS_ALIASES.get(name, ""), (i + 1) * 0x9E3779 & 0xFFFFFF | 0x404040
        )
        for i, name in enumerate(class_names)
    ]


def make_vector(values: Array) -> MessageDict:
    """Build a Vector3 or Point from 3 values, or a Quaternion from 4."""
    return dict(zip("xyzw", values.tolist(), strict=False))


def make_pose(matrix: Array) -> MessageDict:
    return {
        "position": make_vector(matrix[:3, 3]),
        "orientation": make_vector(to_quaternion(matrix)),
    }


def make_transform_stamped(header: MessageDict, child_frame: str, matrix: Array) -> MessageDict:
    return {
        "header": header,
        "child_frame_id": child_frame,
        "transform": _pose_to_transform(make_pose(matrix)),
    }


def _pose_to_transform(pose: MessageDict) -> MessageDict:
    return {"translation": pose["position"], "rotation": pose["orientation"]}


def make_labeled_cloud(cloud: Cloud, labels: Labels) -> MessageDict:
    """Build a PointCloud2 of `cloud` with the fields `label`, `confidence`, `rgb` and `moving`."""
    palette = np.zeros(256, np.uint32)
    palette[: len(labels.class_names)] = get_class_colors(labels.class_names)
    rgb = palette[labels.ids].view(np.float32)  # PCL and RViz pack RGB into a float32
    columns = {"label": labels.ids, "confidence": labels.confidence, "rgb": rgb}
    if labels.moving is not None:
        columns["moving"] = labels.moving.astype(np.uint8)
    return cloud.with_fields(**columns).to_message()


def make_label_info(header: MessageDict, class_names: Sequence[str]) -> MessageDict:
    classes = [{"class_id": i, "class_name": name} for i, name in enumerate(class_names)]
    return {"header": header, "class_map": classes}


def make_legend(frame: str, class_names: Sequence[str]) -> MessageDict:
    """Build a MarkerArray of the class names in their colors, frame-locked next to the sensor."""
    common = {"header": make_header(0, frame), "ns": "legend", "type": _TEXT, "frame_locked": True}
    entries = [
        {
            "id": i,
            "text": name,
            "color": _make_rgba(color),
            "scale": {"z": 1.0},
            "pose": {"position": {"x": 6.0 - 1.5 * i, "y": 24.0, "z": 8.0}},
        }
        for i, (name, color) in enumerate(
            zip(class_names, get_class_colors(class_names), strict=True)
        )
    ]
    return {"markers": [common | entry for entry in entries]}


def _make_rgba(color: int) -> MessageDict:
    return dict(zip("rgba", (byte / 255 for byte in (*color.to_bytes(3, "big"), 255)), strict=True))


def _make_box_poses(boxes: Boxes) -> list[MessageDict]:
    quaternions = to_quaternion(boxes.rotation) if len(boxes) else ()
    return [
        {"position": make_vector(center), "orientation": make_vector(quaternion)}
        for center, quaternion in zip(boxes.center, quaternions, strict=True)
    ]


def _iterate_tracks(boxes: Boxes) -> Iterable[tuple[int, MessageDict, int, Array]]:
    """Iterate over each tracked box's index, Pose dictionary, track id and velocity."""
    assert boxes.track is not None
    assert boxes.velocity is not None
    columns = range(len(boxes)), _make_box_poses(boxes), boxes.track.tolist(), boxes.velocity
    return zip(*columns, strict=True)


def make_detections(header: MessageDict, boxes: Boxes) -> MessageDict:
    """Build a Detection3DArray from tracked boxes that have covariances."""
    assert boxes.covariance is not None
    names, scores = boxes.names, boxes.score.tolist()
    detections = [
        {
            "header": header,
            "id": str(track),
            "bbox": {"center": pose, "size": make_vector(boxes.size[row])},
            "results": [
                {
                    "hypothesis": {"class_id": names[row], "score": scores[row]},
                    "pose": {"pose": pose, "covariance": boxes.covariance[row].ravel()},
                }
            ],
        }
        for row, pose, track, _ in _iterate_tracks(boxes)
    ]
    return {"header": header, "detections": detections}


def make_tracks(header: MessageDict, box_groups: Iterable[Boxes]) -> MessageDict:
    """Build one Detection3DArray from several groups of boxes, whose track ids are disjoint."""
    arrays = (make_detections(header, boxes)["detections"] for boxes in box_groups)
    return {"header": header, "detections": [detection for array in arrays for detection in array]}


def make_velocities(header: MessageDict, boxes: Boxes) -> MessageDict:
    """Build a MultiDOFJointState with one joint per track, named by its id."""
    tracks = list(_iterate_tracks(boxes))
    return {
        "header": header,
        "joint_names": [str(track) for _, _, track, _ in tracks],
        "transforms": [_pose_to_transform(pose) for _, pose, _, _ in tracks],
        "twist": [{"linear": make_vector(velocity)} for *_, velocity in tracks],
    }


def make_markers(header: MessageDict, *box_groups: Boxes) -> MessageDict:
    """Build a box, a caption and, if it moves, an arrow per track, replacing earlier markers.

    They are frame-locked, so RViz uses the latest TF and does not wait for TF at a marker's stamp.
    """
    markers = [marker for boxes in box_groups for marker in _make_box_markers(header, boxes)]
    return {"markers": [{"header": header, "action": _DELETE_ALL}, *markers]}


def _make_box_markers(header: MessageDict, boxes: Boxes) -> list[MessageDict]:
    palette, names = get_class_colors(boxes.class_names), boxes.names
    box_namespace = "unknown" if boxes.class_names == ("unknown",) else "boxes"
    markers: list[MessageDict] = []
    for row, pose, track, velocity in _iterate_tracks(boxes):
        color = _make_rgba(palette[boxes.ids[row]])
        common = {
            "header": header,
            "id": track % 2**31,
            "color": color,
            "lifetime": _MARKER_LIFETIME,
            "frame_locked": True,
        }
        center, size, speed = boxes.center[row], boxes.size[row], np.linalg.norm(velocity)
        box = {"pose": pose, "scale": make_vector(size), "color": color | {"a": 0.35}}
        caption = {
            "pose": {"position": make_vector(center + boxes.up * (size[2] / 2 + 0.5))},
            "scale": {"z": 0.6},
            "text": f"{names[row]} {track}"
            + (f"\n{speed:.1f}m/s" if speed > _MIN_DISPLAYED_SPEED else ""),
        }
        markers.append(common | box | {"ns": box_namespace, "type": _CUBE})
        markers.append(common | caption | {"ns": "captions", "type": _TEXT})
        if speed > _MIN_DISPLAYED_SPEED:
            arrow = {
                "points": [make_vector(center), make_vector(center + velocity)],
                "scale": {"x": 0.15, "y": 0.4},
            }
            markers.append(common | arrow | {"ns": "velocities", "type": _ARROW})
    return markers
