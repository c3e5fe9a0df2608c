"""Dataset reader for the SemanticKITTI and KITTI object layouts."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.files import find_cloud_files, translate_read_errors
from pt3_perception.io.datasets.index import Box, DatasetSample, infer_boxed_area
from pt3_perception.io.datasets.label_set_selection import set_directory_label_set
from pt3_perception.io.text_files import open_text

# Minimum 2D box height (pixels), maximum occlusion level and maximum truncation.
_DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}


def read_sequence(directory: Path) -> list[DatasetSample]:
    """Read `velodyne/`, with `labels/` or with `label_2/` and `calib/` if they exist."""
    samples = []
    for scan in find_cloud_files(directory / "velodyne"):
        name = scan.stem
        sample = DatasetSample(
            root=directory, id=str(scan), scan=f"velodyne/{scan.name}", place=directory.name
        )
        if (directory / "labels").is_dir():
            sample.labels = f"labels/{name}.label"
            set_directory_label_set(sample, "semantickitti")
        if (directory / "label_2").is_dir():
            lidar_from_camera = read_calibration(directory / f"calib/{name}.txt")
            with translate_read_errors(path := directory / f"label_2/{name}.txt"):
                sample.boxes = [_parse_box(row, lidar_from_camera) for row in read_objects(path)]
        samples.append(sample)
    infer_boxed_area(samples)
    return samples


def read_calibration(path: Path) -> Array:
    """Return the 4x4 `lidar_from_camera`, of the rectified camera frame."""
    with translate_read_errors(path):
        rows = {name.rstrip(":"): values for name, *values in map(str.split, _read_lines(path))}
        if missing_names := sorted({"R0_rect", "Tr_velo_to_cam"} - rows.keys()):
            raise ValueError(f"it has no {' or '.join(missing_names)}")
        rectification = np.array(rows["R0_rect"], float).reshape(3, 3)
        camera_from_lidar = rectification @ np.array(rows["Tr_velo_to_cam"], float).reshape(3, 4)
        return np.linalg.inv(np.vstack([camera_from_lidar, (0, 0, 0, 1)]))


def read_objects(path: Path) -> list[list[str]]:
    """Return the tokens of each line of a label file, except for `DontCare` regions."""
    return [row for row in map(str.split, _read_lines(path)) if row[0].lower() != "dontcare"]


def _read_lines(path: Path) -> list[str]:
    with open_text(path) as file:
        return [line for line in file if line.strip()]


def _parse_box(tokens: list[str], lidar_from_camera: Array) -> Box:
    """Convert a label line, whose position is the bottom center in the rectified camera frame."""
    truncation, occlusion, _, _, top, _, bottom, height, width, length, x, y, z, rotation_y = map(
        float, tokens[1:15]
    )
    forward = lidar_from_camera[:3, :3] @ (np.cos(rotation_y), 0, -np.sin(rotation_y))
    levels = (
        level
        for level, (min_height, max_occlusion, max_truncation) in _DIFFICULTIES.items()
        if bottom - top >= min_height
        and occlusion <= max_occlusion
        and truncation <= max_truncation
    )
    values = {
        "class": tokens[0].lower(),
        "center": (lidar_from_camera @ (x, y - height / 2, z, 1))[:3].tolist(),
        "size": (length, width, height),
        "yaw": np.arctan2(forward[1], forward[0]),
        "difficulty": next(levels, "unrated") if bottom > top else None,
    }
    return Box.model_validate(values)
