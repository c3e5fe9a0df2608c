"""Boxes from the released LargeKernel3D's CenterPoint head."""

from __future__ import annotations

import torch
from torch import Tensor

from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.footprints import SuppressionLimits
from pt3_perception.ops.reference import Backend

_MAX_RANGE = (61.2, 61.2, 10.0)  # of a box's center along x, y and z (m)
_LIMITS = SuppressionLimits(max_overlap=0.2, max_candidates=1000, max_kept=83)


def decode_detections(
    tasks: list[dict[str, Tensor]],
    corners: Tensor,
    cell_size: float,
    min_score: Tensor,
    ops: Backend,
) -> list[Tensor]:
    """Per task, after suppression: x, y, z, length, width, height, yaw, vx, vy, score and class.

    `corners` (cells, 2) is in meters. A score that is NaN is kept, so that the caller sees it.
    """
    detections, first_class = [], 0
    for task in tasks:
        scores, ids = task["hm"].sigmoid().max(dim=1)
        center = torch.cat([corners + task["reg"] * cell_size, task["height"]], dim=1)
        is_far = (center.abs() > get_constant(_MAX_RANGE, center)).any(dim=1)
        width, length, height = task["dim"].clamp(max=10).exp().T
        yaw = -torch.atan2(*task["rot"].T) - torch.pi / 2
        footprints = torch.column_stack([center[:, :2], length, width, yaw])
        rows = ops.suppress_boxes(footprints, scores, ~(is_far | (scores <= min_score)), _LIMITS)
        columns = center, length, width, height, yaw, task["vel"], scores, ids + first_class
        detections.append(torch.column_stack(columns)[rows])
        first_class += task["hm"].shape[1]
    return detections
