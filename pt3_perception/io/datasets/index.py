"""Labeled datasets: a JSON Lines index that lists scan and label files (docs/training.md)."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, ValidationError

from pt3_perception.core.arrays import Array
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.classes import normalize_box_class
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.results import UNLABELED, Boxes
from pt3_perception.core.scan import Scan
from pt3_perception.io.clouds.files import read_cloud
from pt3_perception.io.datasets.boxed_area import CAMERA_VIEW, BoxedArea, infer_half_angle
from pt3_perception.io.datasets.label_sets import NO_LABEL_ID
from pt3_perception.io.text_files import open_text
from pt3_perception.io.trajectory_files import read_trajectory

_MIN_REVOLUTIONS = 45
"""A scan whose azimuth wraps more often than this is stored beam by beam."""
_ASSUMED_POINT_COUNT = 1000
"""For a box without a count or a scan: above every metric's visibility threshold."""
LABEL_FIELDS = ("label", "scalar_label", "class_id", "semantic")
Vector3 = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class IndexRow(BaseModel):
    root: Path = Path()
    """The base of relative file paths: the parent of the index's directory."""


class Box(IndexRow):
    """An upright box in the scan frame, in meters and radians."""

    name: str
    center: Vector3
    size: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    yaw: FiniteFloat
    score: float = 1.0
    points: int = 0
    track: int | str | None = None
    difficulty: str | None = None
    """KITTI's difficulty: easy, moderate, hard or unrated."""
    velocity: Vector3 | None = None
    attribute: str | None = None
    """nuScenes' attribute, such as vehicle.parked."""

    model_config = {"alias_generator": lambda field: "class" if field == "name" else field}

    @property
    def values(self) -> Array:
        """(7,) float32: center, size and yaw."""
        return np.array([*self.center, *self.size, self.yaw], np.float32)

    def transform(self, pose: Array, up: Sequence[float] | Array) -> Box:
        """Return this box moved by the 4x4 `pose`. `up` is its height axis in its current frame."""
        rotation, lateral = pose[:3, :3], (-math.sin(self.yaw), math.cos(self.yaw), 0)
        forward = rotation @ np.cross(lateral, up) * math.copysign(1, up[2])
        values = {
            "center": tuple((rotation @ self.center + pose[:3, 3]).tolist()),
            "yaw": math.atan2(forward[1], forward[0]),
            "velocity": self.velocity and tuple((rotation @ self.velocity).tolist()),
        }
        return self.model_copy(update=values)

    def with_point_count(self, xyz: Array | None) -> Box:
        """Return this box with `points` counted in the (N, 3) `xyz`, if the file omitted it.

        If `xyz` is None, the box is assumed to be fully visible.
        """
        if "points" in self.model_fields_set:
            return self
        if xyz is None:
            return self.model_copy(update={"points": _ASSUMED_POINT_COUNT})
        rotation = make_yaw_transform(self.yaw)[:3, :3]
        is_inside = is_inside_box(xyz, np.array(self.center), rotation, np.divide(self.size, 2))
        return self.model_copy(update={"points": int(is_inside.sum())})


class ObjectCrop(Box):
    """One object's points, in the frame of their source scan: `count` rows of `file` at `start`."""

    file: str
    start: int
    count: int
    place: str = "unnamed"

    def read(self) -> Array:
        """Return (count, 4) x, y, z and intensity."""
        return _read_rows(self.root / self.file, "<f4", 4, self.start, self.count)


class PreviousSweep(BaseModel):
    """An earlier scan, which LargeKernel3D's detector merges with the sample's scan."""

    scan: str
    pose: list[list[float]]
    """4x4, from this sweep to the sample's scan frame."""
    age: float
    """Seconds before the sample's scan."""


class BoxedRow(IndexRow):
    """One scan's boxes, and the area and classes that they cover."""

    boxes: list[Box] | None = None
    boxed_area: Literal["all", "camera"] | None = None
    boxed_degrees: float | None = Field(None, gt=0, le=180)
    """The annotated half-angle about +x, in degrees, in place of the camera's 40."""
    boxed_classes: list[str] | None = None
    """If set, only these classes have boxes, and an object of another class is not background."""

    def model_post_init(self, _context: object, /) -> None:
        if self.boxed_degrees and self.boxed_area is None:
            self.boxed_area = "camera"

    @property
    def boxed_half_angle(self) -> float:
        """Radians to each side of +x within which objects have boxes."""
        if self.boxed_area != "camera":
            return math.pi
        return math.radians(self.boxed_degrees) if self.boxed_degrees else CAMERA_VIEW.half_angle

    @property
    def area(self) -> BoxedArea:
        return BoxedArea(self.boxed_half_angle, tuple(self.boxed_classes or ()) or None)

    def set_default_area(self, half_angle: float) -> None:
        """If the row states no area, give it that of `half_angle` radians."""
        if self.boxed_area is None:
            self.boxed_area = "all" if half_angle == math.pi else "camera"
            if half_angle not in (math.pi, CAMERA_VIEW.half_angle):
                self.boxed_degrees = round(math.degrees(half_angle))


def infer_boxed_area(rows: Sequence[BoxedRow]) -> None:
    """Set the area of the rows of one dataset that have boxes, from those boxes."""
    rows = [row for row in rows if row.boxes is not None]
    half_angle = infer_half_angle(np.array([box.values for row in rows for box in row.boxes or ()]))
    for row in rows:
        row.set_default_area(half_angle)


class DatasetSample(BoxedRow):
    """One scan and its ground truth. Unavailable fields are None."""

    id: str
    scan: str
    dataset: str = "unnamed"
    sensor: str = "unnamed"
    place: str = "unnamed"
    splits: list[str] = []
    """The dataset's official splits that hold the scan. Each can be named wherever a place can."""
    labels: str | None = None
    label_set: str | dict[str, tuple[int, ...]] | None = None
    is_label_set_assumed: bool = Field(default=False, exclude=True)
    """`label_set` is only the usual one of the dataset's layout."""
    pose: list[list[float]] | None = None
    sweeps: list[PreviousSweep] = []
    stamp_ns: int | None = None
    source_scan_index: int | None = Field(default=None, exclude=True)
    """For a scan from `pt3 export`: its index in the recording."""

    def model_post_init(self, context: object, /) -> None:
        super().model_post_init(context)
        for box in self.boxes or ():
            box.name = normalize_box_class(box.name)

    @property
    def is_simulated(self) -> bool:
        return self.dataset == "simulated"

    def is_from(self, places: Collection[str]) -> bool:
        """Whether `places` has this scan's place or one of its splits."""
        return any(name in places for name in (self.place, *self.splits))

    def read_scan(self) -> Scan:
        return read_cloud(self.root / self.scan).scan

    def count_points(self) -> int:
        path = self.root / self.scan
        return path.stat().st_size // 16 if path.suffixes == [".bin"] else len(self.read_scan())

    def read_labels(self, point_count: int) -> Array:
        """Return the dataset's raw label ids. The file must have `point_count` of them."""
        path = self.root / str(self.labels)
        if path.suffix == ".label":
            labels = _read_rows(path, "<u4", 1)[:, 0] & 0xFFFF
        elif path.suffix == ".bin" and self.labels != self.scan:
            labels = _read_rows(path, "u1", 1)[:, 0]
        else:
            labels = extract_label_ids(read_cloud(path).points.ravel(), str(path))
        if len(labels) < point_count and path.suffix == ".bin":
            labels = _restore_nan_rows(labels, self.read_scan().xyz)
        if len(labels) != point_count:
            raise InputError(f"{path} has {len(labels)} labels for {point_count} points")
        return labels

    def read_pose(self) -> Array | None:
        """Return the 4x4 scan-to-world pose: the row's, or its KITTI odometry sequence's."""
        if self.pose is not None:
            return np.array(self.pose)
        scan = self.root / self.scan
        calibration, path = (scan.parents[1] / name for name in ("calib.txt", "poses.txt"))
        if not (calibration.exists() and path.exists()):
            return None
        poses = _read_sequence_poses(path)
        if not scan.stem.isdecimal() or int(scan.stem) >= len(poses):
            raise InputError(f"{path} has no pose for {scan.name}")
        return np.asarray(poses[int(scan.stem)])


def _restore_nan_rows(labels: Array, xyz: Array) -> Array:
    """labelCloud drops the points with a NaN as it loads a cloud, and so has no label for them."""
    is_kept = ~np.isnan(xyz).any(axis=1)
    if np.count_nonzero(is_kept) != len(labels):
        return labels
    restored = np.full(len(xyz), NO_LABEL_ID, np.uint16)
    restored[is_kept] = labels
    return restored


@lru_cache(4)
def _read_sequence_poses(path: Path) -> Array:
    """Return the (N, 4, 4) LiDAR poses of a KITTI odometry sequence."""
    return read_trajectory(path).poses


RowT = TypeVar("RowT", bound=IndexRow)


def estimate_beam_indices(azimuth: Array) -> Array:
    """Return each point's beam index from its (N,) `azimuth` in radians.

    The points must be stored beam by beam, as in KITTI, from 46 to 134 beams; otherwise all are 0.
    """
    revolutions = np.abs(np.unwrap(azimuth) - azimuth[0]) / (2 * np.pi)
    return np.asarray(
        revolutions * (_MIN_REVOLUTIONS < revolutions[-1] < 3 * _MIN_REVOLUTIONS), np.uint16
    )


def serialize_boxes(boxes: Boxes, **extra: Array) -> list[dict[str, object]]:
    """Return `boxes` as the JSON objects of `boxes.jsonl` and of an index, with `extra` columns."""
    columns = {
        "class": np.array(boxes.names),
        "score": boxes.score,
        "center": boxes.center,
        "size": boxes.size,
        "yaw": boxes.yaw,
        "track": boxes.track,
        "velocity": boxes.velocity,
        **extra,
    }
    lists = {name: values.tolist() for name, values in columns.items() if values is not None}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def to_box_list(boxes: Boxes) -> list[Box]:
    return list(map(Box.model_validate, serialize_boxes(boxes)))


def iterate_index(path: Path, row_class: type[RowT]) -> Iterator[RowT]:
    root = path.resolve().parent.parent
    try:
        with open_text(path) as file:
            for line_number, line in enumerate(file, 1):  # noqa: B007 (used in the error message)
                if line.strip():
                    row = row_class.model_validate_json(line)
                    row.root = root
                    yield row
    except OSError as error:
        raise InputError(f"cannot read the index {path}: {error}") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{path}, line {line_number}: {field_path} {first_error['msg']}") from None


def read_index(path: Path, row_class: type[RowT]) -> list[RowT]:
    if not (rows := list(iterate_index(path, row_class))):
        raise InputError(f"the index {path} is empty")
    return rows


def _read_rows(path: Path, dtype: str, width: int, start: int = 0, count: int = -1) -> Array:
    """Read `count` rows (-1 for all) of `width` values. `start` assumes a 4-byte `dtype`."""
    try:
        values = np.fromfile(path, dtype, max(count * width, -1), offset=start * width * 4)
        return values.reshape(-1, width)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def extract_label_ids(points: Array, source_name: str) -> Array:
    """Return uint16 ids from the label field of the structured array `points`.

    As in SemanticKITTI, the upper half of a 32-bit label is an instance id, and is discarded.
    `source_name` names the file or topic in errors.
    """
    for name in points.dtype.names or ():
        if name.lower() in LABEL_FIELDS:
            if points[name].dtype.kind == "u":
                return np.asarray(points[name].astype(np.uint16))
            ids = np.nan_to_num(points[name], nan=UNLABELED)
            if ((ids < -1) | (ids >= 2**16) | (ids % 1 != 0)).any():
                raise InputError(f"{source_name} has labels that are not integers from -1 to 65535")
            return np.asarray(ids.astype(np.int32).astype(np.uint16))  # -1 becomes 65535
    raise InputError(f"{source_name} has no field `label`")
