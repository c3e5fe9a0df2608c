"""Rotated bird's-eye IoU and greedy non-maximum suppression (NMS), in plain torch.

A footprint is x, y, length, width (m) and yaw (rad).
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

VOTE_RADIUS_RATIO = 0.3
"""Voting radius as a fraction of the box's diagonal, so that it suits a person and a truck."""
FOOTPRINT_SCALE = 0.8
"""Factor on length and width before the last NMS: boxes that only touch are not duplicates."""
MAX_TOUCHING_IOU = 1e-9
"""An IoU above this is an intersection, not rounding error."""


class SuppressionLimits(NamedTuple):
    """The last three arguments of `suppress_non_maxima`."""

    max_overlap: float
    """A box whose IoU with a kept one exceeds this is suppressed."""
    max_candidates: int
    """Only this many of the highest-scoring boxes are considered."""
    max_kept: int


def get_footprints(boxes: Tensor, scale: float = 1.0) -> Tensor:
    """(N, 5) footprints of (N, 7) `boxes`, with length and width multiplied by `scale`."""
    return torch.cat([boxes[:, :2], boxes[:, 3:5] * scale, boxes[:, 6:]], dim=1)


def compute_footprint_iou(a: Tensor, b: Tensor) -> Tensor:
    """Row-wise IoU of two (N, 5) sets of footprints.

    The intersection is the area inside the outline of `b` once that is clamped into `a`.
    """
    a, b = a.double(), b.double()
    signs = a.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1], [1, 1]])
    outline = torch.view_as_complex(signs * b[:, None, 2:4] / 2) * torch.exp(1j * b[:, 4:])
    translation = torch.view_as_complex((b[:, :2] - a[:, :2]).contiguous())[:, None]
    x, y = torch.view_as_real((outline + translation) * torch.exp(-1j * a[:, 4:])).unbind(2)
    half_length, half_width = a[:, 2:3] / 2, a[:, 3:4] / 2

    # Along each edge, the area is the mean of the clamped x times the change in the clamped y.
    clamped_y, delta_y = y.clamp(-half_width, half_width), y.diff()
    slope = x.diff() / torch.where(delta_y.abs() < 1e-9, 1e-9, delta_y)
    start, end = (
        x[:, :-1] + (value - y[:, :-1]) * slope for value in (clamped_y[:, :-1], clamped_y[:, 1:])
    )
    clamped_start, clamped_end = (value.clamp(-half_length, half_length) for value in (start, end))
    integral = clamped_end * (end - clamped_end / 2) - clamped_start * (start - clamped_start / 2)
    mean = torch.where((end - start).abs() < 1e-6, clamped_start, integral / (end - start))
    intersection = (mean * clamped_y.diff()).sum(dim=1)
    return intersection / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - intersection)


def suppress_non_maxima(
    footprints: Tensor, scores: Tensor, max_overlap: float, max_candidates: int, max_kept: int
) -> Tensor:
    """The rows of (N, 5) `footprints` that greedy NMS keeps, by descending score."""
    order = scores.argsort(descending=True, stable=True)[:max_candidates]
    footprints = footprints[order]
    radii = footprints[:, 2:4].norm(dim=1) / 2
    is_near = (footprints[:, None, :2] - footprints[:, :2]).norm(dim=2) < radii[:, None] + radii
    suppressors, candidates = torch.nonzero(is_near.triu(1), as_tuple=True)
    is_overlapping = (
        compute_footprint_iou(footprints[suppressors], footprints[candidates]) > max_overlap
    )
    return order[
        _resolve_suppression(suppressors[is_overlapping], candidates[is_overlapping], len(order))
    ][:max_kept]


def _resolve_suppression(suppressors: Tensor, candidates: Tensor, count: int) -> Tensor:
    """The (count,) mask of kept rows. Row `suppressors[i]`, if kept, removes `candidates[i]`."""
    is_kept = suppressors.new_ones(count, dtype=torch.bool)
    while True:  # each iteration resolves at least one more link of every chain of overlaps
        is_unsuppressed = torch.ones_like(is_kept).index_fill_(
            0, candidates[is_kept[suppressors]], value=False
        )
        if torch.equal(is_unsuppressed, is_kept):
            return is_kept
        is_kept = is_unsuppressed


def merge_boxes(boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """NMS with box voting: the kept rows, by descending score, and their averaged boxes.

    `boxes` is (N, 7): x, y, z, length, width, height and yaw. A leader is a box that no better
    leader of its class covers, and each box votes for the best leader that covers it.
    """
    order = scores.argsort(descending=True, stable=True)
    boxes, scores, classes = boxes[order], scores[order], classes[order]
    radius = VOTE_RADIUS_RATIO * boxes[:, 3:5].norm(dim=1, keepdim=True)
    covers = (boxes[:, None, :2] - boxes[:, :2]).norm(dim=2) < radius
    covers = (covers & (classes[:, None] == classes)).triu()
    suppressors, candidates = torch.nonzero(covers.triu(1), as_tuple=True)
    is_leader = _resolve_suppression(suppressors, candidates, len(boxes))
    vote_weights = (covers[is_leader] & (covers[is_leader].cumsum(dim=0) == 1)) * scores**3
    vote_weights /= vote_weights.sum(dim=1, keepdim=True)
    yaw_differences = boxes[:, 6] - boxes[is_leader, 6:]
    yaw = boxes[is_leader, 6] + (
        vote_weights * ((yaw_differences + torch.pi / 2) % torch.pi - torch.pi / 2)
    ).sum(dim=1)
    is_reversed = (vote_weights * yaw_differences.cos()).sum(dim=1) < 0
    merged = torch.column_stack(
        [vote_weights @ boxes[:, :6], torch.where(is_reversed, yaw + torch.pi, yaw)]
    )
    footprints = get_footprints(merged, FOOTPRINT_SCALE)
    kept = suppress_non_maxima(
        footprints, scores[is_leader], MAX_TOUCHING_IOU, len(merged), len(merged)
    )
    return order[is_leader][kept], merged[kept]
