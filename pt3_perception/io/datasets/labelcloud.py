"""Dataset reader for a labelCloud project: `pointclouds/`, and `labels/` in any of its formats."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.classes import normalize_box_class
from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.files import find_cloud_files, translate_read_errors
from pt3_perception.io.datasets import kitti
from pt3_perception.io.datasets.index import Box, DatasetSample, infer_boxed_area
from pt3_perception.io.datasets.label_sets import NO_LABEL_ID, LabelSet

CLOUD_DIRECTORY, LABEL_DIRECTORY = "pointclouds", "labels"
CLASSES_FILE, SEGMENTATION_DIRECTORY = "labels/_classes.json", "labels/segmentation"
UNASSIGNED_CLASS = "unassigned"
"""labelCloud's class for the points that nobody has labeled."""


def is_project(directory: Path) -> bool:
    return (directory / CLOUD_DIRECTORY).is_dir() and (directory / LABEL_DIRECTORY).is_dir()


def read_project(directory: Path) -> list[DatasetSample]:
    """Read the boxes or, in segmentation mode, the point labels. A cloud may have neither."""
    samples = [
        DatasetSample(
            root=directory,
            id=str(path),
            scan=f"{CLOUD_DIRECTORY}/{path.name}",
            place=directory.name,
        )
        for path in find_cloud_files(directory / CLOUD_DIRECTORY)
    ]
    path = directory / CLASSES_FILE
    with translate_read_errors(path):
        config = json.loads(path.read_bytes()) if path.exists() else {}
        label_set = _make_label_set(config) if config.get("type") == "semantic_segmentation" else {}
    if label_set:
        for sample in samples:
            if (directory / (name := f"{SEGMENTATION_DIRECTORY}/{_get_stem(sample)}.bin")).exists():
                sample.labels, sample.label_set = name, label_set
    else:
        _read_boxes(directory, samples, config.get("format"))
        infer_boxed_area(samples)
    return samples


def _get_stem(sample: DatasetSample) -> str:
    return Path(sample.scan).stem


def _make_label_set(config: dict[str, Any]) -> LabelSet:
    label_set = {entry["name"]: (entry["id"] % 256,) for entry in config["classes"]}  # int8
    return label_set | {"": (*label_set.pop(UNASSIGNED_CLASS, ()), NO_LABEL_ID)}


def _read_boxes(directory: Path, samples: list[DatasetSample], format_name: str | None) -> None:
    """Set `boxes` of each sample that has a label file. `format_name` is None if unknown."""
    objects_by_index: dict[int, tuple[Path, list[dict[str, Any]]]] = {}
    for index, sample in enumerate(samples):
        json_path, text_path = (
            directory / LABEL_DIRECTORY / f"{_get_stem(sample)}{suffix}"
            for suffix in (".json", ".txt")
        )
        is_kitti = str(format_name).startswith("kitti")
        if text_path.exists() and (is_kitti or not json_path.exists()):
            calibration_path = directory / "calib" / text_path.name
            is_transformed = format_name == "kitti" if is_kitti else calibration_path.exists()
            sample.boxes = _read_kitti_boxes(
                text_path, calibration_path if is_transformed else None
            )
        elif json_path.exists():
            with translate_read_errors(json_path):
                objects_by_index[index] = json_path, json.loads(json_path.read_bytes())["objects"]
    with translate_read_errors(directory / LABEL_DIRECTORY):
        angles = [
            float(angle)
            for _, objects in objects_by_index.values()
            for entry in objects
            for angle in entry.get("rotations", {}).values()
        ]
    is_in_degrees = _is_in_degrees(angles, format_name, directory)
    for index, (path, objects) in objects_by_index.items():
        with translate_read_errors(path):
            samples[index].boxes = [_parse_object(o, degrees=is_in_degrees) for o in objects]


def _is_in_degrees(angles: list[float], format_name: str | None, directory: Path) -> bool:
    """`centroid_abs` has degrees from 0 to 360, and `centroid_rel` radians from -pi to pi."""
    if any(abs(angle) > math.pi + 0.01 for angle in angles):
        return True
    if any(angle < 0 for angle in angles) or not any(angles):
        return False
    if format_name not in ("centroid_abs", "centroid_rel"):
        raise InputError(
            f"the rotations in {directory / LABEL_DIRECTORY} may be degrees or radians: add "
            f'labelCloud\'s {CLASSES_FILE}, with "format" centroid_abs or centroid_rel'
        )
    return format_name == "centroid_abs"


def _parse_object(entry: dict[str, Any], *, degrees: bool) -> Box:
    """Convert an object of the centroid or vertices formats. Roll and pitch are discarded."""
    if "vertices" in entry:
        vertices = np.array(entry["vertices"], float).reshape(8, 3)
        edges = vertices[[3, 1, 4]] - vertices[0]  # along the length, the width and the height
        center, size, forward = vertices.mean(axis=0), np.linalg.norm(edges, axis=1), edges[0]
    else:
        center = np.array([entry["centroid"][axis] for axis in "xyz"])
        size = np.array([entry["dimensions"][side] for side in ("length", "width", "height")])
        angles = [entry["rotations"][axis] for axis in "xyz"]
        forward = Rotation.from_euler("xyz", angles, degrees=degrees).as_matrix()[:, 0]
    values = {
        "class": normalize_box_class(entry["name"]),
        "center": center.tolist(),
        "size": size.tolist(),
        "yaw": math.atan2(forward[1], forward[0]),
    }
    return Box.model_validate(values)


def _read_kitti_boxes(path: Path, calibration_path: Path | None) -> list[Box]:
    """Read labelCloud's `kitti` format or, with no calibration, its `kitti_untransformed`."""
    lidar_from_camera = kitti.read_calibration(calibration_path) if calibration_path else None
    boxes = []
    with translate_read_errors(path):
        for tokens in kitti.read_objects(path):
            height, width, length, x, y, z, yaw = map(float, tokens[8:15])
            if lidar_from_camera is not None:  # its heading is the opposite of KITTI's own
                x, y, z, _ = lidar_from_camera @ (x, y, z, 1) + (0, 0, height / 2, 0)
                yaw = math.pi / 2 - yaw
            name, size = normalize_box_class(tokens[0]), (length, width, height)
            boxes.append(
                Box.model_validate({"class": name, "center": (x, y, z), "size": size, "yaw": yaw})
            )
    return boxes
