"""`scene.jsonl`: the outputs that the viewers draw, beside the labels, boxes and poses."""

from __future__ import annotations

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.lidars import LidarRows
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.core.results import Result
from pt3_perception.core.scan import Scan
from pt3_perception.core.terrain import BlockedSector, OccupancyGrid
from pt3_perception.io.datasets.index import Box, to_box_list

_MAX_NEGATIVE_POINT_COUNT = 600
_SECTOR_RADIUS = 15.0  # meters; only for display, since a blocked sector has no outer limit
_SECTOR_VERTEX_COUNT = 24


class Scene(NamedTuple):
    """All coordinates are meters in the scan's frame."""

    grid: OccupancyGrid | None = None
    negative_obstacles: Array = np.empty((0, 3))
    """(M, 3) a sample of the points at the edge of a drop, or below it."""
    blocked_sectors: Sequence[Array] = ()
    """The (K, 3) closed outline of each, from its LiDAR's origin."""
    unknown_boxes: Sequence[Box] = ()
    predicted_boxes: Sequence[Box] = ()

    @classmethod
    def from_result(cls, result: Result, scan: Scan, lidars: Sequence[LidarRows]) -> Scene:
        """`result` is in the frame of `scan`. `lidars` is empty for a single LiDAR."""
        unknown, predicted = (
            to_box_list(boxes) if boxes else []
            for boxes in (result.unknown_boxes, result.predicted_boxes)
        )
        if (terrain := result.terrain) is None:
            return cls(unknown_boxes=unknown, predicted_boxes=predicted)
        points = np.concatenate([terrain.drop_edges, scan.xyz[terrain.negative_obstacles]])
        poses = [lidar.pose for lidar in lidars] or [make_yaw_transform(0, scan.origin)]
        outlines = [
            transform_points(pose, _make_outline(sector))
            for sector in terrain.blocked_sectors
            if (pose := poses[sector.lidar_index]) is not None
        ]
        stride = len(points) // _MAX_NEGATIVE_POINT_COUNT + 1
        return cls(terrain.grid, points[::stride], outlines, unknown, predicted)


def _make_outline(sector: BlockedSector) -> Array:
    bearings = np.linspace(sector.start, sector.end, _SECTOR_VERTEX_COUNT)
    arc = _SECTOR_RADIUS * np.column_stack([np.cos(bearings), np.sin(bearings), 0 * bearings])
    return np.pad(arc, ((1, 1), (0, 0)))


def round_to_list(values: Array | Sequence[float], decimals: int = 2) -> Any:
    """Nested lists of floats with a short JSON form, which a rounded float32 does not have."""
    return np.asarray(values, float).round(decimals).tolist()


def serialize_grid(grid: OccupancyGrid, frame_from_scan: Array) -> dict[str, Any]:
    """`values` are zlib-compressed int8 in base64; `pose` is the 4x4 `frame_from_grid`."""
    return {
        "shape": grid.values.shape,
        "resolution": grid.resolution,
        "pose": round_to_list(frame_from_scan @ grid.scan_from_grid, 5),
        "values": b64encode(zlib.compress(grid.values.tobytes(), 1)).decode(),
    }


def _serialize_box(box: Box) -> dict[str, Any]:
    values = {"center": box.center, "size": box.size, "velocity": box.velocity or (0, 0, 0)}
    row = {key: [round(number, 3) for number in vector] for key, vector in values.items()}
    yaw, score = round(box.yaw, 3), round(box.score, 3)
    return {"class": box.name, "track": box.track, "yaw": yaw, "score": score, **row}


def format_scene(scene: Scene) -> str:
    row = {
        "grid": scene.grid and serialize_grid(scene.grid, np.eye(4)),
        "negative_obstacles": round_to_list(scene.negative_obstacles),
        "blocked_sectors": list(map(round_to_list, scene.blocked_sectors)),
        "unknown_boxes": list(map(_serialize_box, scene.unknown_boxes)),
        "predicted_boxes": list(map(_serialize_box, scene.predicted_boxes)),
    }
    return json.dumps(row, separators=(",", ":"))


def parse_scene(line: str) -> Scene:
    """Raises KeyError, TypeError, ValueError or zlib.error for a damaged `line`."""
    row, grid = json.loads(line), None
    if stored := row["grid"]:
        values = np.frombuffer(zlib.decompress(b64decode(stored["values"])), np.int8)
        pose = np.array(stored["pose"])
        grid = OccupancyGrid(values.reshape(stored["shape"]), stored["resolution"], pose)
    return Scene(
        grid,
        np.reshape(row["negative_obstacles"], (-1, 3)),
        list(map(np.array, row["blocked_sectors"])),
        list(map(Box.model_validate, row["unknown_boxes"])),
        list(map(Box.model_validate, row["predicted_boxes"])),
    )
