"""Box encoding of the compact detector: every cell under an object regresses its whole box."""

from __future__ import annotations

import torch
from torch import Tensor

from pt3_perception.models.inputs.voxelizer import Voxels
from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sites import Sites

_TYPICAL_SIZE = (2.5, 1.2, 1.7)  # length, width and height (m)
_TYPICAL_HEIGHT = 0.85  # of the box's center above the ground (m)


def compute_cell_centers(cells: Sites, voxels: Voxels, cell_size: float) -> Tensor:
    """(N, 2) x and y (m) of the bird's-eye `cells`, each `cell_size` meters wide."""
    return (cells.grid.coords[:, :2] + 0.5) * cell_size + voxels.corner[:2]


def encode_boxes(boxes: Tensor, centers: Tensor) -> Tensor:
    """(N, 10) regression targets for (N, 7) `boxes`, relative to the (N, 2) cell `centers`.

    A box is x, y, z, length, width, height and yaw. The sine and cosine of the doubled yaw
    determine the axis even where front and back look alike.
    """
    yaw = boxes[:, 6:]
    return torch.cat(
        [
            boxes[:, :2] - centers,
            boxes[:, 2:3] - _TYPICAL_HEIGHT,
            torch.log(boxes[:, 3:6] / get_constant(_TYPICAL_SIZE, boxes)),
            *(f(multiple * yaw) for multiple in (2, 1) for f in (torch.sin, torch.cos)),
        ],
        dim=1,
    )


def decode_boxes(values: Tensor, centers: Tensor) -> Tensor:
    """The inverse of `encode_boxes`."""
    axis = torch.atan2(values[:, 6], values[:, 7]) / 2
    is_reversed = axis.sin() * values[:, 8] + axis.cos() * values[:, 9] < 0
    return torch.cat(
        [
            values[:, :2] + centers,
            values[:, 2:3] + _TYPICAL_HEIGHT,
            values[:, 3:6].clamp(-3, 3).exp() * get_constant(_TYPICAL_SIZE, values),
            (axis + torch.pi * is_reversed)[:, None],
        ],
        dim=1,
    )


def decode_by_voting(
    head: dict[str, Tensor], centers: Tensor, min_score: Tensor, ops: Backend
) -> Tensor:
    """(boxes, 9) float64 box, score and class, merged from the cells that exceed `min_score`.

    A score that is NaN is kept, so that the caller sees it.
    """
    logits, class_ids = head["hm"].max(dim=1)
    scores = logits.float().sigmoid()
    rows = ops.find_rows(~(scores <= min_score))
    scores, class_ids = scores[rows].double(), class_ids[rows]
    kept, boxes = ops.merge_boxes(
        decode_boxes(head["box"][rows], centers[rows]).double(), scores, class_ids
    )
    return torch.column_stack([boxes, scores[kept], class_ids[kept]])
