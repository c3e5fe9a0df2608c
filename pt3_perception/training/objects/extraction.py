"""Training objects extracted from scans and crops: road users, and background."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BACKGROUND, BOX_CLASSES, resolve_box_class
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.io.datasets.index import DatasetSample, ObjectCrop
from pt3_perception.io.datasets.objects import ObjectGeometry, ObjectSample
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.shape_voxelization import Shape, voxelize_partial_view
from pt3_perception.perception.detector import Detector
from pt3_perception.single_object.object_extraction import (
    extract_clusters,
    extract_shapes,
    is_object_point,
)
from pt3_perception.terrain.leveling import LeveledScan
from pt3_perception.training.data.samples import (
    Sample,
    apply_linear_map,
    is_near_any_box,
    is_possibly_movable,
    level_scan,
)
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.data.validation import read_usable

_ROAD_USER_SIZES = ((4.2, 1.8, 1.6), (0.8, 0.7, 1.8), (1.8, 0.7, 1.8), (9.0, 2.6, 3.3))
"""Length, width and height in meters of a car, a pedestrian, a cyclist and a truck."""


@dataclass(frozen=True)
class _Extraction:
    min_point_count: int = 10
    """An object with fewer points is skipped."""
    max_scan_counts: tuple[int, int] = (400, 50)
    """Real and simulated scans that are read, which bounds the loading time."""
    random_box_count: int = 10
    """Background boxes per scan, each with about the size of a road user."""
    detector_view_count: int = 2
    """Rotated copies of a scan on which the box teacher looks for false positives."""
    cluster_copy_count: int = 2
    """Times that each background cluster is repeated, to weight it against the boxes."""
    max_shapes_per_class: int = 1500
    """From the crops."""


_EXTRACTION = _Extraction()


def _subsample_scans(entries: list[DatasetSample]) -> Iterator[DatasetSample]:
    for is_simulated, max_count in enumerate(_EXTRACTION.max_scan_counts):
        group = [entry for entry in entries if entry.is_simulated == is_simulated]
        yield from group[:: len(group) // max_count + 1]


def _read_crop(crop: ObjectCrop) -> ObjectGeometry:
    return ObjectGeometry(crop.read()[:, :3])


def extract_objects(
    entries: list[DatasetSample],
    crops: list[ObjectCrop],
    teachers: Teachers,
    rng: np.random.Generator,
) -> list[ObjectSample]:
    """Return road users and background, with coordinates relative to the sensor.

    A label teacher adds background from unannotated regions, and a box teacher its false positives.
    """
    objects = [
        ObjectSample(name, partial(_read_crop, crop))
        for crop in crops
        if (name := resolve_box_class(crop.name, BOX_CLASSES)) in BOX_CLASSES
        and crop.count >= _EXTRACTION.min_point_count
    ]
    annotated = [entry for entry in entries if entry.boxes is not None or entry.labels]
    for entry, leveled in read_usable(list(_subsample_scans(annotated)), level_scan):
        sample = teachers.label_scan(entry, leveled)
        sample.unboxed[:] |= bool(entry.boxed_classes)
        points, sensor_position = sample.points, (0, 0, leveled.sensor_height)
        cutouts = [
            (BACKGROUND, rows) for rows in _find_background(sample, leveled, teachers.detector, rng)
        ]
        for box, name in zip(sample.boxes, sample.box_names, strict=True):
            if (class_name := resolve_box_class(name, BOX_CLASSES)) in BOX_CLASSES:
                cutouts.append((class_name, np.flatnonzero(is_object_point(points, box))))
        objects += [
            ObjectSample(
                name,
                partial(ObjectGeometry, (points[rows, :3] - sensor_position).astype(np.float32)),
            )
            for name, rows in cutouts
            if len(rows) >= _EXTRACTION.min_point_count
        ]
    return objects


def _find_background(
    sample: Sample, leveled: LeveledScan, detector: Detector | None, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the rows of each cluster, random box and detection that holds no road user."""
    points = sample.points
    is_movable = is_possibly_movable(sample.class_bitmask)
    may_be_road_user = is_near_any_box(sample) | sample.unboxed & is_movable
    obstacle_points = voxel_downsample(
        points[~may_be_road_user & (np.abs(points[:, HEIGHT_COLUMN] - 1) < 0.5)], 0.5
    )
    boxes = []
    for x, y in rng.permutation(obstacle_points[:, :2])[: _EXTRACTION.random_box_count]:
        size = np.array(_ROAD_USER_SIZES[rng.integers(len(_ROAD_USER_SIZES))])
        size *= rng.uniform(0.8, 1.3, 3)
        yaw = rng.normal(0, 0.1) if rng.random() < 0.5 else rng.uniform(0, 7)
        boxes.append(np.array([x, y, size[2] / 2, *size, yaw], np.float32))
    for _ in range(_EXTRACTION.detector_view_count if detector else 0):
        assert detector
        rotation, rotated_points = make_yaw_transform(rng.uniform(0, 7)), points.copy()
        apply_linear_map(rotated_points, rotation[:3, :3].astype(np.float32))
        view = replace(
            leveled, points=rotated_points, leveled_from_scan=rotation @ leveled.leveled_from_scan
        )
        detections = detector.detect(view).transformed(leveled.leveled_from_scan).values
        detections[:, 2] = detections[:, 5] / 2
        boxes += list(detections)
    cutouts = (
        np.flatnonzero(is_object_point(points, box, rng.uniform(0.05, 0.15))) for box in boxes
    )
    return (
        rows
        for rows in (*list(extract_clusters(points)) * _EXTRACTION.cluster_copy_count, *cutouts)
        if may_be_road_user[rows].sum() <= len(rows) / 20
    )


def extract_scanned_shapes(
    entries: list[DatasetSample], crops: list[ObjectCrop], resolution: int, rng: np.random.Generator
) -> Iterator[tuple[str, Shape]]:
    """Yield the class and the voxel grid of each road user that is densely scanned on one side."""
    for name in BOX_CLASSES:
        class_crops = [crop for crop in crops if resolve_box_class(crop.name, BOX_CLASSES) == name]
        shapes = (
            _voxelize_crop(class_crops[row], resolution)
            for row in rng.permutation(len(class_crops))
        )
        for _, shape in zip(
            range(_EXTRACTION.max_shapes_per_class), filter(None, shapes), strict=False
        ):
            yield name, shape
    boxed = list(_subsample_scans([entry for entry in entries if entry.boxes]))
    for _, scan_shapes in read_usable(boxed, lambda e: list(extract_shapes(e, resolution))):
        yield from scan_shapes


def _voxelize_crop(crop: ObjectCrop, resolution: int) -> Shape | None:
    xyz = transform_points(
        invert_transform(make_yaw_transform(crop.yaw, crop.center)), crop.read()[:, :3]
    )
    return voxelize_partial_view(
        xyz[xyz[:, 2] > 0.15 - crop.size[2] / 2], np.array(crop.size), resolution
    )
