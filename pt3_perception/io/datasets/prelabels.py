"""Writes predictions as a dataset that a labeling tool opens, and that `pt3 train` reads back."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from pt3_perception import __version__
from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import KNOWN_BOX_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import wrap_angle
from pt3_perception.core.results import UNLABELED
from pt3_perception.io.datasets import labelcloud
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.datasets.label_set_selection import LABEL_SET_FILE
from pt3_perception.io.ros.messages import get_class_colors
from pt3_perception.io.trajectory_files import CAMERA_FROM_LIDAR

_SEMANTICKITTI_IDS = {
    "road": 40,
    "sidewalk": 48,
    "terrain": 72,
    "vegetation": 70,
    "building": 50,
    "pole": 80,
    "vehicle": 10,
    "person": 30,
    "other": 99,
}
_KITTI_PROJECTION = np.array([[721.5, 0, 609.6, 0], [0, 721.5, 172.9, 0], [0, 0, 1, 0]])
"""There is no camera, but readers of a calibration file expect one. This is like KITTI's."""
_UNKNOWN_OCCLUSION = 3


class PrelabeledScan(NamedTuple):
    """A scan's valid points and their predictions, in its frame."""

    scan_index: int
    points: Array
    """(N, 4) float32 x, y, z and intensity."""
    ids: Array
    """(N,) indices into the writer's point classes, or `UNLABELED`."""
    boxes: Sequence[Box]
    pose: Array
    """4x4, from the scan's frame to a fixed one."""


class PrelabelWriter:
    """Writes one format into an empty `directory`. Call `add` for each scan, and then `finish`."""

    needs_boxes = False

    def __init__(self, directory: Path, point_classes: Sequence[str]) -> None:
        self._directory, self._point_classes = directory, point_classes

    def add(self, scan: PrelabeledScan) -> str:
        """Write `scan`, and return the stem of its files."""
        raise NotImplementedError

    def finish(self) -> None:
        """Write the files that describe all the scans."""

    def _create_path(self, name: str) -> Path:
        (path := self._directory / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_json(self, name: str, values: object) -> None:
        self._create_path(name).write_text(json.dumps(values, indent=2) + "\n")

    def _write_label_set(self, class_ids: Sequence[int], unlabeled_id: int) -> None:
        ids = {name: [i] for name, i in zip(self._point_classes, class_ids, strict=True)}
        self._write_json(LABEL_SET_FILE, ids | {"": [unlabeled_id]})

    def _write_pcd(self, name: str, points: Array, **columns: Array) -> None:
        from pypcd4 import Encoding, PointCloud

        columns = dict(zip(("x", "y", "z", "intensity"), points.T, strict=True)) | columns
        dtypes = [values.dtype.type for values in columns.values()]
        cloud = PointCloud.from_points(list(columns.values()), list(columns), dtypes)
        cloud.save(self._create_path(name), Encoding.BINARY)


def _map_ids(ids: Array, class_ids: Sequence[int], dtype: str) -> Array:
    """Replace each of `ids` by its entry in `class_ids`, and `UNLABELED` by 0."""
    lookup_table = np.zeros(UNLABELED + 1, dtype)
    lookup_table[: len(class_ids)] = class_ids
    return np.asarray(lookup_table[ids])


def _format_matrix(matrix: Array) -> str:
    return " ".join(f"{value:.9e}" for value in matrix[:3].ravel())


class PcdWriter(PrelabelWriter):
    """A PCD file for each scan, with PCL's uint32 field `label`."""

    def add(self, scan: PrelabeledScan) -> str:
        stem = f"{scan.scan_index:06d}"
        self._write_pcd(f"{stem}.pcd", scan.points, label=scan.ids.astype(np.uint32))
        return stem

    def finish(self) -> None:
        self._write_label_set(range(len(self._point_classes)), UNLABELED)


class SemanticKittiWriter(PrelabelWriter):
    """A sequence for point_labeler. Classes that SemanticKITTI lacks get a `labels.xml`."""

    def __init__(self, directory: Path, point_classes: Sequence[str]) -> None:
        super().__init__(directory, point_classes)
        self._has_own_classes = not _SEMANTICKITTI_IDS.keys() >= set(point_classes)
        self._class_ids = [
            index if self._has_own_classes else _SEMANTICKITTI_IDS[name]
            for index, name in enumerate(point_classes, 1)
        ]
        self._pose_lines: list[str] = []

    def add(self, scan: PrelabeledScan) -> str:
        stem = f"{len(self._pose_lines):06d}"  # its line in poses.txt
        scan.points.tofile(self._create_path(f"velodyne/{stem}.bin"))
        _map_ids(scan.ids, self._class_ids, "<u4").tofile(self._create_path(f"labels/{stem}.label"))
        self._pose_lines.append(_format_matrix(scan.pose) + "\n")
        return stem

    def finish(self) -> None:
        self._create_path("poses.txt").write_text("".join(self._pose_lines))
        self._create_path("calib.txt").write_text(f"Tr: {_format_matrix(np.eye(4))}\n")
        if not self._has_own_classes:
            return
        self._write_label_set(self._class_ids, 0)
        names, root = ("unlabeled", *self._point_classes), ElementTree.Element("config")
        for class_id, (name, rgb) in enumerate(zip(names, get_class_colors(names), strict=True)):
            label, color = ElementTree.SubElement(root, "label"), int(rgb).to_bytes(3, "big")
            values = {"id": class_id, "name": name, "description": name}
            values |= {"color": " ".join(map(str, color)), "root": "classes", "macro": "classes"}
            for tag, value in (values | {"category": "classes"}).items():
                ElementTree.SubElement(label, tag).text = str(value)
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(self._create_path("labels.xml"), "utf-8", True)  # noqa: FBT003


class KittiObjectWriter(PrelabelWriter):
    """KITTI's object layout, for a camera at the LiDAR that looks along +x. 2D boxes are zero."""

    needs_boxes = True

    def add(self, scan: PrelabeledScan) -> str:
        stem = f"{scan.scan_index:06d}"
        scan.points.tofile(self._create_path(f"velodyne/{stem}.bin"))
        matrices = {f"P{camera}": _KITTI_PROJECTION for camera in range(4)} | {
            "R0_rect": np.eye(3),
            "Tr_velo_to_cam": CAMERA_FROM_LIDAR,
            "Tr_imu_to_velo": np.eye(4),
        }
        self._create_path(f"calib/{stem}.txt").write_text(
            "".join(f"{name}: {_format_matrix(matrix)}\n" for name, matrix in matrices.items())
        )
        lines = "".join(map(_format_kitti_object, scan.boxes))
        self._create_path(f"label_2/{stem}.txt").write_text(lines, "utf-8")
        return stem


def _format_kitti_object(box: Box) -> str:
    length, width, height = box.size
    x, y, z = CAMERA_FROM_LIDAR[:3, :3] @ np.subtract(box.center, (0, 0, height / 2))
    rotation_y = wrap_angle(-box.yaw - math.pi / 2)
    alpha = wrap_angle(rotation_y - math.atan2(x, z))
    name = box.name.capitalize() if box.name in KNOWN_BOX_CLASSES else "_".join(box.name.split())
    values = (alpha, 0, 0, 0, 0, height, width, length, x, y, z, rotation_y)
    return f"{name} 0 {_UNKNOWN_OCCLUSION} {' '.join(f'{value:.4f}' for value in values)}\n"


class _LabelCloudWriter(PrelabelWriter):
    def _write_cloud(self, scan: PrelabeledScan) -> str:
        stem = f"{scan.scan_index:06d}"
        self._write_pcd(f"{labelcloud.CLOUD_DIRECTORY}/{stem}.pcd", scan.points)
        return stem

    def _write_classes(self, names: Sequence[str], mode: str, format_name: str) -> None:
        classes = [
            {"name": name, "id": index, "color": f"#{rgb:06x}"}
            for index, (name, rgb) in enumerate(zip(names, get_class_colors(names), strict=True))
        ]
        values = {"classes": classes, "default": 0, "type": mode, "format": format_name}
        created_with = {"name": "pt3_perception", "version": __version__}
        self._write_json(labelcloud.CLASSES_FILE, values | {"created_with": created_with})


class LabelCloudBoxWriter(_LabelCloudWriter):
    """A labelCloud project for object detection, in its format `centroid_abs`."""

    needs_boxes = True

    def __init__(self, directory: Path, point_classes: Sequence[str]) -> None:
        super().__init__(directory, point_classes)
        self._box_classes: set[str] = set()

    def add(self, scan: PrelabeledScan) -> str:
        stem = self._write_cloud(scan)
        objects = [
            {
                "name": box.name,
                "centroid": dict(zip("xyz", box.center, strict=True)),
                "dimensions": dict(zip(("length", "width", "height"), box.size, strict=True)),
                "rotations": {"x": 0.0, "y": 0.0, "z": math.degrees(box.yaw) % 360},
            }
            for box in scan.boxes
        ]
        self._box_classes.update(box.name for box in scan.boxes)
        header = {"folder": labelcloud.CLOUD_DIRECTORY, "filename": f"{stem}.pcd"}
        header["path"] = "/".join(header.values())
        self._write_json(f"{labelcloud.LABEL_DIRECTORY}/{stem}.json", header | {"objects": objects})
        return stem

    def finish(self) -> None:
        names = sorted(self._box_classes) or [labelcloud.UNASSIGNED_CLASS]  # it needs one
        self._write_classes(names, "object_detection", "centroid_abs")


class LabelCloudSegmentationWriter(_LabelCloudWriter):
    """A labelCloud project for semantic segmentation, whose labels are int8."""

    def __init__(self, directory: Path, point_classes: Sequence[str]) -> None:
        super().__init__(directory, point_classes)
        if len(point_classes) > 126:
            raise InputError(f"labelCloud holds 126 classes, and the run has {len(point_classes)}")

    def add(self, scan: PrelabeledScan) -> str:
        stem = self._write_cloud(scan)
        ids = _map_ids(scan.ids, range(1, len(self._point_classes) + 1), "i1")
        ids.tofile(self._create_path(f"{labelcloud.SEGMENTATION_DIRECTORY}/{stem}.bin"))
        return stem

    def finish(self) -> None:
        names = (labelcloud.UNASSIGNED_CLASS, *self._point_classes)
        self._write_classes(names, "semantic_segmentation", "binary")


WRITERS: dict[str, type[PrelabelWriter]] = {
    "semantickitti": SemanticKittiWriter,
    "pcd": PcdWriter,
    "kitti": KittiObjectWriter,
    "labelcloud": LabelCloudBoxWriter,
    "labelcloud-segmentation": LabelCloudSegmentationWriter,
}
