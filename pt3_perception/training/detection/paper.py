"""LargeKernel3D as its paper trains it: merged sweeps, balanced classes, CenterPoint's loss."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import resolve_box_class
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.clouds.files import read_cloud
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.models.largekernel3d.box_coding import compute_cell_centers
from pt3_perception.models.weights.metadata import DetectorMetadata
from pt3_perception.ops.reference import Backend
from pt3_perception.perception.nuscenes_sweeps import (
    convert_to_sweep,
    get_sweep_from_scan,
    is_outside_ego_vehicle,
)
from pt3_perception.single_object.object_extraction import is_in_footprint
from pt3_perception.terrain.leveling import normalize_scan
from pt3_perception.training.data.samples import level_scan
from pt3_perception.training.task import Arrays, Batch, retry_draw

_log = logging.getLogger(__name__)
_BRANCHES = ("reg", "height", "dim", "rot", "vel")
_TERM_WEIGHTS = (1.0,) * 8 + (0.2, 0.2)


@dataclass(frozen=True)
class _Pasting:
    donor_count: int = 3
    """Other frames whose objects are pasted into a sample, in place of a ground truth database."""
    max_class_count: int = 4
    """A frame with this many boxes of a class receives no more of that class."""
    min_point_count: int = 5
    """An object with fewer points is not pasted."""


_PASTING = _Pasting()


class Frame(NamedTuple):
    points: Array
    boxes: Array
    """x, y, z, length, width, height, yaw, vx, vy and class. A velocity may be NaN."""


class PaperDetectionDataset:
    """A sample is the `points` and `boxes` of a `Frame`."""

    def __init__(self, classes: tuple[str, ...], entries: list[DatasetSample]) -> None:
        self._classes, self._unusable = classes, set[str]()
        entries_by_class = (
            [
                entry
                for entry in entries
                if any(
                    resolve_box_class(box.name, classes) == class_name for box in entry.boxes or []
                )
            ]
            for class_name in classes
        )
        self._by_class = list(filter(None, entries_by_class))

    def _draw_frame(self, rng: np.random.Generator) -> Frame:
        def draw() -> Frame | None:
            group = self._by_class[rng.integers(len(self._by_class))]
            entry = group[rng.integers(len(group))]
            try:
                return None if entry.id in self._unusable else self._read_frame(entry)
            except InputError as error:
                self._unusable.add(entry.id)
                _log.warning("skipped %s: %s (%d so far)", entry.id, error, len(self._unusable))
                return None

        return retry_draw(draw, "a usable scan")

    def _read_frame(self, entry: DatasetSample) -> Frame:
        leveled, classes = level_scan(entry), self._classes
        parts, pose = [convert_to_sweep(leveled)], get_sweep_from_scan(leveled)
        for sweep in entry.sweeps:
            previous = normalize_scan(read_cloud(entry.root / sweep.scan).scan).require_ground()
            points = convert_to_sweep(previous)
            points[:, :3] = transform_points(
                pose @ np.array(sweep.pose), previous.scan.xyz[previous.point_indices]
            )
            points[:, 4] = sweep.age
            parts.append(points[is_outside_ego_vehicle(previous.points)])
        rows = [
            (*box.values, *(box.velocity or (np.nan,) * 2)[:2], classes.index(name))
            for box in entry.boxes or []
            if (name := resolve_box_class(box.name, classes)) in classes
        ]
        boxes = np.array(rows, np.float32)
        boxes[:, :3] = transform_points(pose, boxes[:, :3])
        return Frame(np.concatenate(parts), boxes)

    def _draw_pasted_frame(self, rng: np.random.Generator) -> Frame:
        points, boxes = self._draw_frame(rng)
        for donor in (self._draw_frame(rng) for _ in range(_PASTING.donor_count)):
            for box in rng.permutation(donor.boxes):
                clearances = np.hypot(*(boxes[:, :2] - box[:2]).T) - np.hypot(*boxes[:, 3:5].T) / 2
                is_underrepresented = (boxes[:, 9] == box[9]).sum() < _PASTING.max_class_count
                if is_underrepresented and clearances.min() > np.hypot(*box[3:5]) / 2:
                    object_points = donor.points[is_in_footprint(donor.points, box, 0.0)]
                    object_points = object_points[np.abs(object_points[:, 2] - box[2]) < box[5] / 2]
                    if len(object_points) >= _PASTING.min_point_count:
                        points, boxes = np.vstack([points, object_points]), np.vstack([boxes, box])
        return Frame(points, boxes)

    def draw_sample(self, rng: np.random.Generator) -> Arrays:
        points, boxes = self._draw_pasted_frame(rng)
        scale, translation = rng.uniform(0.9, 1.1), rng.normal(0, 0.5, 3)
        matrix = (
            make_yaw_transform(rng.uniform(-1, 1) * np.pi / 4)[:3, :3]
            * [*rng.choice([-1, 1], 2), 1]
            * scale
        )
        points[:, :3], boxes[:, :3] = (
            array[:, :3] @ matrix.T + translation for array in (points, boxes)
        )
        forward = np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]) @ matrix[:2, :2].T
        boxes[:, 3:6] *= scale
        boxes[:, 6] = np.arctan2(forward[:, 1], forward[:, 0])
        boxes[:, 7:9] = boxes[:, 7:9] @ matrix[:2, :2].T
        return {"points": points[rng.permutation(len(points))], "boxes": boxes}


@dataclass(frozen=True)
class PaperDetectionLoss:
    metadata: DetectorMetadata
    ops: Backend

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        voxels = self.metadata.input(self.metadata.input.select_points(batch["points"]), self.ops)
        cells, tasks = model(voxels.features, voxels.sites)
        cell_size = self.metadata.input.cell[0] * cast("int", model.stride)
        corners = compute_cell_centers(cells, voxels, cell_size) - cell_size / 2
        return compute_center_losses(tasks, corners, cell_size, batch["boxes"])


def compute_center_targets(corners: Tensor, cell_size: float, boxes: Tensor) -> tuple[Tensor, ...]:
    """Return the Gaussians (B, N), cell rows (B,), branch values (B, 10) and class ids (B,).

    `corners` (N, 2) are the cells' lower corners in meters. Boxes outside the grid are dropped.
    """
    offsets = (boxes[:, None, :2] - corners) / cell_size
    steps = offsets.floor()
    nearest, rows = steps.abs().amax(dim=2).min(dim=1)
    offsets, steps, boxes, rows = (array[nearest == 0] for array in (offsets, steps, boxes, rows))
    length, width = boxes[:, 3:4] / cell_size, boxes[:, 4:5] / cell_size
    radius = (0.01 * (length + width) ** 2 + 0.36 * length * width).sqrt() - 0.1 * (length + width)
    radius = radius.floor().clamp(min=2)
    gaussians = torch.exp(-(steps**2).sum(dim=2) / (2 * ((2 * radius + 1) / 6) ** 2))
    angle = -boxes[:, 6] - torch.pi / 2
    position = offsets[torch.arange(len(rows)), rows], boxes[:, 2]
    values = *position, boxes[:, [4, 3, 5]].log(), angle.sin(), angle.cos(), boxes[:, 7:9]
    gaussians *= steps.abs().amax(dim=2) <= radius
    return gaussians, rows, torch.column_stack(values), boxes[:, 9].long()


def compute_center_losses(
    tasks: list[dict[str, Tensor]], corners: Tensor, cell_size: float, boxes: Tensor
) -> dict[str, Tensor]:
    """Return CenterPoint's focal heatmap loss and L1 box loss, summed over the task heads."""
    gaussians, rows, values, classes = compute_center_targets(corners, cell_size, boxes)
    focal, l1, first_class_id = [], [], 0
    for task in tasks:
        probabilities = task["hm"].float().sigmoid().clamp(1e-4, 1 - 1e-4).T
        is_in_task = (classes >= first_class_id) & (classes < first_class_id + len(probabilities))
        ids, box_count = classes[is_in_task] - first_class_id, is_in_task.sum().clamp(min=1)
        class_index = ids[:, None].expand(-1, len(corners))
        heatmap = torch.zeros_like(probabilities).scatter_reduce(
            0, class_index, gaussians[is_in_task], "amax"
        )
        peaks = probabilities[ids, rows[is_in_task]]
        positive_term = ((1 - peaks) ** 2 * peaks.log()).sum()
        focal.append(
            -(
                positive_term
                + ((1 - heatmap) ** 4 * probabilities**2 * (1 - probabilities).log()).sum()
            )
            / box_count
        )
        predicted = torch.cat([task[name][rows[is_in_task]] for name in _BRANCHES], dim=1)
        weights = values.new_tensor(_TERM_WEIGHTS) * values[is_in_task].isfinite()
        l1.append(((predicted - values[is_in_task].nan_to_num()).abs() * weights).sum() / box_count)
        first_class_id += len(probabilities)
    return {"score": torch.stack(focal).sum(), "box": 0.25 * torch.stack(l1).sum()}
