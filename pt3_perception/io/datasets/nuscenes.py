"""Dataset reader for nuScenes: keyframes with their lidarseg labels, boxes and previous sweeps."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform
from pt3_perception.io.datasets.index import Box, DatasetSample, PreviousSweep
from pt3_perception.io.datasets.nuscenes_splits import get_splits
from pt3_perception.io.trajectories import make_pose_matrix

_PREVIOUS_SWEEP_COUNT = 9
_CLASS_BY_CATEGORY = {
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.construction": "construction_vehicle",
    "movable_object.trafficcone": "traffic_cone",
    **{
        f"human.pedestrian.{subcategory}": "pedestrian"
        for subcategory in ("adult", "child", "construction_worker", "police_officer")
    },
}
Record = dict[str, Any]


def read_keyframes(table_directory: Path) -> list[DatasetSample]:
    """Read the JSON tables in a directory such as `v1.0-trainval`."""
    try:
        return _Tables(table_directory).read_samples()
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"cannot read the nuScenes tables in {table_directory}: {error!r}"
        ) from error


def _parse_pose(record: Record) -> Array:
    """Return a record's 4x4 pose. nuScenes orders quaternions w, x, y, z."""
    return make_pose_matrix(np.array(record["translation"]), np.roll(record["rotation"], -1))


class _Tables:
    def __init__(self, directory: Path) -> None:
        self._root = directory.parent
        self._rows: dict[str, dict[str, Record]] = defaultdict(dict)
        for path in directory.glob("*.json"):
            self._rows[path.stem] = {row["token"]: row for row in json.loads(path.read_bytes())}

    def _get_referenced(self, record: Record, table: str) -> Record:
        """Return the row of `table` that `record` references by token."""
        return self._rows[table][record[f"{table}_token"]]

    def _get_world_from_lidar(self, sweep: Record) -> Array:
        ego_from_lidar = _parse_pose(self._get_referenced(sweep, "calibrated_sensor"))
        return np.asarray(_parse_pose(self._get_referenced(sweep, "ego_pose")) @ ego_from_lidar)

    def read_samples(self) -> list[DatasetSample]:
        labels = {r["sample_data_token"]: r["filename"] for r in self._rows["lidarseg"].values()}
        annotations_by_sample = defaultdict(list)
        for row in self._rows["sample_annotation"].values():
            annotations_by_sample[row["sample_token"]].append(row)
        samples = []
        for token, sweep in self._rows["sample_data"].items():
            if sweep["is_key_frame"] and sweep["filename"].endswith(".pcd.bin"):
                pose = self._get_world_from_lidar(sweep)
                boxes = [
                    self._convert_box(row, invert_transform(pose))
                    for row in annotations_by_sample[sweep["sample_token"]]
                ]
                scene = self._get_referenced(self._get_referenced(sweep, "sample"), "scene")
                sample = DatasetSample(
                    root=self._root,
                    id=sweep["filename"],
                    scan=sweep["filename"],
                    dataset="nuScenes",
                    place=scene["name"],
                    splits=get_splits(scene["name"]),
                    labels=labels.get(token),
                    label_set="nuscenes",
                    boxes=boxes if self._rows["sample_annotation"] else None,
                    boxed_area="all",
                    pose=pose.tolist(),
                    stamp_ns=sweep["timestamp"] * 1000,
                    sweeps=self._get_previous_sweeps(sweep, invert_transform(pose)),
                )
                samples.append(sample)
        return samples

    def _get_previous_sweeps(
        self, keyframe: Record, lidar_from_world: Array
    ) -> list[PreviousSweep]:
        sweeps, sweep = list[PreviousSweep](), keyframe
        while sweep["prev"] and len(sweeps) < _PREVIOUS_SWEEP_COUNT:
            sweep = self._rows["sample_data"][sweep["prev"]]
            age = (keyframe["timestamp"] - sweep["timestamp"]) / 1e6
            pose = (lidar_from_world @ self._get_world_from_lidar(sweep)).tolist()
            sweeps.append(PreviousSweep(scan=sweep["filename"], pose=pose, age=age))
        return sweeps

    def _convert_box(self, row: Record, lidar_from_world: Array) -> Box:
        """Convert an annotation. Velocity is the finite difference of its neighbors in time."""
        name = self._get_referenced(self._get_referenced(row, "instance"), "category")["name"]
        pose, (width, length, height) = lidar_from_world @ _parse_pose(row), row["size"]
        first, last = (
            self._rows["sample_annotation"].get(row[link], row) for link in ("prev", "next")
        )
        start, end = (
            self._get_referenced(annotation, "sample")["timestamp"] / 1e6
            for annotation in (first, last)
        )
        displacement = lidar_from_world[:3, :3] @ np.subtract(
            last["translation"], first["translation"]
        )
        values = {
            "class": _CLASS_BY_CATEGORY.get(name, name.rpartition(".")[2]),
            "center": pose[:3, 3].tolist(),
            "size": (length, width, height),
            "yaw": np.arctan2(pose[1, 0], pose[0, 0]),
            "track": row["instance_token"],
            "attribute": next(
                (
                    self._rows["attribute"][attribute_token]["name"]
                    for attribute_token in row.get("attribute_tokens", ())
                ),
                "",
            ),
            "points": row["num_lidar_pts"],
            "velocity": (displacement / (end - start)).tolist() if end > start else None,
        }
        return Box.model_validate(values)
