"""A training scan: leveled, with its labels as class bitmasks and its boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import MOVABLE_CLASSES, POINT_CLASS_BY_BOX_CLASS, POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.datasets.label_sets import get_training_labels
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import kernel
from pt3_perception.single_object.object_extraction import (
    is_object_point,
    transform_boxes_to_leveled,
)
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan
from pt3_perception.training.data.scan_pattern import ScanPattern, estimate_pattern


@dataclass(frozen=True)
class _BoxCoverage:
    camera_range: float = 50.0
    """Meters along x beyond which camera-based annotation misses objects."""
    max_range: float = 70.0
    """Meters beyond which every annotation misses objects."""
    margin: float = 0.3
    """Meters around a box within which a point may still be the object's."""


_COVERAGE = _BoxCoverage()


@dataclass(frozen=True, eq=False)
class Sample:
    """The first six fields have a row for each valid point of the scan."""

    points: Array
    """(N, 5) float32, as `LeveledScan.points`."""
    azimuth: Array
    beam: Array
    column: Array
    """The point's position along its beam, modulo `COLUMN_PERIOD`."""
    class_bitmask: Array
    """A bit for each class that the point may have; 0 if it is unlabeled."""
    unboxed: Array
    """Whether the point is outside the area that was annotated with boxes."""
    boxes: Array
    """(B, 7) leveled x, y, center height above the ground, length, width, height and yaw."""
    box_names: list[str]
    pattern: ScanPattern
    pose: Array
    """4x4, from the scan's frame to the leveled one."""
    ground_field: Array
    cutout_rows: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    """The rows of the objects that can be pasted into other scans, concatenated."""
    cutout_table: Array = field(default_factory=lambda: np.zeros((0, 10), np.float32))
    """Per object: its box, its start and end in `cutout_rows`, and 1 if the box is annotated."""
    cutout_names: list[str] = field(default_factory=list)
    """Per object: its box class if the box is annotated, and otherwise its point class."""


def to_bitmask(classes: Sequence[str], *names: str) -> int:
    """Return a bit for each of `names` that is among `classes`."""
    return sum(1 << classes.index(name) for name in set(names) if name in classes)


def get_bitmask_dtype(classes: Sequence[str]) -> type[np.int16 | np.int64]:
    return np.int16 if len(classes) < 16 else np.int64


def is_possibly_movable(class_bitmask: Array) -> Array:
    """Return which points, labeled with the default classes, could be a road user's."""
    movable = to_bitmask(POINT_CLASSES, *MOVABLE_CLASSES)
    return np.asarray((class_bitmask == 0) | (class_bitmask & movable > 0))


@kernel
def apply_linear_map(points: Array, matrix: Array) -> None:
    """Apply a 3x3 `matrix` to (N, 5) `points` in place. Height above ground scales as z does."""
    for row in range(len(points)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        for axis in range(3):
            points[row, axis] = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z
        points[row, HEIGHT_COLUMN] *= matrix[2, 2]


def level_scan(entry: DatasetSample) -> LeveledScan:
    scan = entry.read_scan()
    try:
        return normalize_scan(scan).require_ground()
    except InputError as error:
        raise InputError(f"{entry.root / entry.scan}: {error}") from error


def annotate_scan(entry: DatasetSample, leveled: LeveledScan, classes: Sequence[str]) -> Sample:
    """Attach the labels and boxes of `entry`. A scan with only boxes gets labels from them."""
    points = leveled.points
    x, y = points[:, :2].T
    azimuth = np.arctan2(y, x)
    unboxed = np.full(len(x), entry.boxes is None)
    if entry.boxed_area == "camera":
        unboxed |= (np.abs(azimuth) > entry.boxed_half_angle) | (x > _COVERAGE.camera_range)
    if not entry.is_simulated:
        unboxed |= x * x + y * y > _COVERAGE.max_range**2
    pattern, beam, column = estimate_pattern(leveled, azimuth)
    sample = Sample(
        points=points,
        azimuth=azimuth,
        beam=beam,
        column=column,
        class_bitmask=np.zeros(len(x), get_bitmask_dtype(classes)),
        unboxed=unboxed,
        boxes=transform_boxes_to_leveled(
            np.array([box.values for box in entry.boxes or []]), leveled
        ),
        box_names=[box.name for box in entry.boxes or []],
        pattern=pattern,
        pose=leveled.leveled_from_scan,
        ground_field=leveled.height_field,
    )
    if entry.labels is not None:
        bitmask_of_id = np.zeros(2**16, sample.class_bitmask.dtype)
        for names, ids in get_training_labels(entry.label_set).items():
            bitmask_of_id[list(ids)] = to_bitmask(classes, *names.split("|"))
        sample.class_bitmask[:] = bitmask_of_id[
            entry.read_labels(len(leveled.scan))[leveled.point_indices]
        ]
    elif entry.boxes is not None:
        # "person" is never ruled out: it includes parked two-wheelers, which few datasets box.
        if "vehicle" in classes and not entry.boxed_classes:
            other_classes = to_bitmask(classes, *(name for name in classes if name != "vehicle"))
            sample.class_bitmask[~unboxed & ~is_near_any_box(sample)] = other_classes
        for box, name in zip(sample.boxes, sample.box_names, strict=True):
            point_class = name if name in classes else POINT_CLASS_BY_BOX_CLASS.get(name, "")
            sample.class_bitmask[is_object_point(points, box)] = to_bitmask(classes, point_class)
    return sample


def is_near_any_box(sample: Sample) -> Array:
    is_near = np.zeros(len(sample.points), bool)
    for box in sample.boxes:
        is_near |= is_object_point(sample.points, box, _COVERAGE.margin)
    return np.asarray(is_near & (sample.points[:, HEIGHT_COLUMN] > 0))
