"""The suppression and voting of `ops.footprints`, on float64 boxes that are sorted best first."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops import footprints
from pt3_perception.ops.gpu import launch

MAX_BOXES = 4096
"""One program holds the state of every box in its registers."""
_VOTE_RADIUS = tl.constexpr(footprints.VOTE_RADIUS_RATIO)
_PI = tl.constexpr(math.pi)
_UNASSIGNED = tl.constexpr(-1)


class Selection(NamedTuple):
    kept: Tensor
    """(boxes,) int64 rows, best first; 0 past `kept_count`."""
    kept_count: Tensor
    owners: Tensor
    """(boxes,) int32: for each box, the index in `kept` of itself or of its suppressor."""


@triton.jit
def _load_footprints(
    boxes: tl.tensor, rows: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """x, y, half length, half width and yaw."""
    box = boxes + tl.minimum(rows, count - 1) * 5
    return (
        tl.load(box),
        tl.load(box + 1),
        tl.load(box + 2) / 2,
        tl.load(box + 3) / 2,
        tl.load(box + 4),
    )


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def _integrate_edge(
    x: tl.tensor, y: tl.tensor, run: tl.tensor, rise: tl.tensor,
    half_length: tl.tensor, half_width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """One edge's term of `footprints.compute_footprint_iou`: it starts at `x`, `y`."""
    bottom, top = _clamp(y, half_width), _clamp(y + rise, half_width)
    slope = run / tl.where(tl.abs(rise) < 1e-9, 1e-9, rise)
    start, end = x + (bottom - y) * slope, x + (top - y) * slope
    first, last = _clamp(start, half_length), _clamp(end, half_length)
    integral = last * (end - last / 2) - first * (start - first / 2)
    is_short = tl.abs(end - start) < 1e-6
    return tl.where(is_short, first, integral / tl.where(is_short, 1.0, end - start)) * (
        top - bottom
    )


@triton.jit(do_not_specialize=["capacity"])
def _find_conflicts(
    boxes: tl.tensor, classes: tl.tensor, conflicts: tl.tensor, row_count: tl.tensor,
    capacity: int, MAX_OVERLAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.minimum(tl.load(row_count), capacity)
    if tl.program_id(0) <= tl.program_id(1) and tl.program_id(1) * BLOCK < count:
        better = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
        worse = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        x, y, length, width, yaw = _load_footprints(boxes, better, count)
        other_x, other_y, other_length, other_width, other_yaw = _load_footprints(
            boxes, worse, count
        )
        dx, dy, radius = other_x - x, other_y - y, tl.sqrt(length * length + width * width)
        distance = tl.sqrt(dx * dx + dy * dy)
        if classes is not None:
            own_class = tl.load(classes + tl.minimum(better, count - 1))
            is_conflict = own_class == tl.load(classes + tl.minimum(worse, count - 1))
            is_conflict &= distance < 2 * radius * _VOTE_RADIUS
        else:
            other_radius = tl.sqrt(other_length * other_length + other_width * other_width)
            is_conflict = distance < radius + other_radius
            cos, sin, other_cos, other_sin = (
                tl.cos(yaw),
                tl.sin(yaw),
                tl.cos(other_yaw),
                tl.sin(other_yaw),
            )
            # The other box in this one's frame: its center, and its half axes u and v.
            center_x, center_y = cos * dx + sin * dy, cos * dy - sin * dx
            cos, sin = cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos
            ux, uy, vx, vy = (
                other_length * cos,
                other_length * sin,
                -other_width * sin,
                other_width * cos,
            )
            common = tl.zeros((BLOCK, BLOCK), tl.float64)
            for _ in tl.static_range(4):
                common += _integrate_edge(
                    center_x + ux + vx, center_y + uy + vy, -2 * ux, -2 * uy, length, width
                )
                ux, uy, vx, vy = vx, vy, -ux, -uy
            union = 4 * (length * width + other_length * other_width) - common
            is_conflict &= common > union * MAX_OVERLAP
        tl.store(
            conflicts + better * capacity + worse, is_conflict, (better < count) & (worse < count)
        )


@triton.jit(do_not_specialize=["capacity", "max_kept"])
def _select_greedily(
    conflicts: tl.tensor, kept: tl.tensor, kept_count: tl.tensor, owners: tl.tensor,
    row_count: tl.tensor, capacity: int, max_kept: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, count = tl.arange(0, BLOCK), tl.minimum(tl.load(row_count), capacity)
    owner = tl.full((BLOCK,), _UNASSIGNED, tl.int32)
    best, index = 0, 0
    while best < count and index < max_kept:
        row = tl.load(conflicts + best * capacity + rows, (rows > best) & (rows < count), other=0)
        owner = tl.where((owner == _UNASSIGNED) & ((row != 0) | (rows == best)), index, owner)
        tl.store(kept + index, best)
        best = tl.min(tl.where(owner == _UNASSIGNED, rows, BLOCK))
        index += 1
    tl.store(kept_count, index)
    tl.store(owners + rows, owner, rows < capacity)


def select_boxes(
    boxes: Tensor, rule: Tensor | float, row_count: Tensor, max_kept: int = MAX_BOXES
) -> Selection:
    """Greedy suppression of at most `MAX_BOXES` (N, 5) footprints.

    `rule` is the largest IoU that is no conflict; or the boxes' classes, and then a box conflicts
    with those of its class whose centers are within its voting radius.
    """
    capacity, block = len(boxes), launch.TILE_ROWS // 4
    classes, max_overlap = (rule, 0.0) if isinstance(rule, Tensor) else (None, rule)
    conflicts = boxes.new_empty(capacity, capacity, dtype=torch.int8)
    launch.launch_kernel(
        _find_conflicts, (launch.count_blocks(capacity, block),) * 2,
        boxes.contiguous(), classes, conflicts, row_count, capacity, max_overlap, block,
    )  # fmt: skip
    selection = Selection(
        boxes.new_zeros(capacity, dtype=torch.int64),
        torch.empty_like(row_count),
        row_count.new_empty(capacity),
    )
    launch.launch_kernel(
        _select_greedily, (1,), conflicts, *selection, row_count, capacity, max_kept, MAX_BOXES,
        num_warps=8,
    )  # fmt: skip
    return selection


@triton.jit(do_not_specialize=["capacity"])
def _average_votes(
    boxes: tl.tensor, scores: tl.tensor, kept: tl.tensor, kept_count: tl.tensor, owners: tl.tensor,
    merged: tl.tensor, row_count: tl.tensor, capacity: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, columns = tl.program_id(0), tl.arange(0, 8)[None, :]
    if index < tl.load(kept_count):
        leader, count = tl.load(kept + index), tl.minimum(tl.load(row_count), capacity)
        yaw, pi = tl.load(boxes + leader * 7 + 6), tl.full((), _PI, tl.float64)
        # Columns 0 to 5 are the box, 6 its axis relative to the leader's, and 7 its direction.
        sums, weights = tl.zeros((BLOCK, 8), tl.float64), tl.zeros((BLOCK, 1), tl.float64)
        for first in range(leader, count, BLOCK):
            rows = first + tl.arange(0, BLOCK)[:, None]
            is_voter = tl.load(owners + rows, rows < count, other=_UNASSIGNED) == index
            score = tl.load(scores + rows, is_voter, other=0.0)
            angle = tl.load(boxes + rows * 7 + 6, is_voter, other=0.0) - yaw
            values = tl.load(boxes + rows * 7 + columns, is_voter & (columns < 6), other=0.0)
            values = tl.where(columns == 6, angle - pi * tl.floor(angle / pi + 0.5), values)
            sums += tl.where(columns == 7, tl.cos(angle), values) * (score * score * score)
            weights += score * score * score
        means = tl.sum(sums, 0)[None, :] / tl.sum(weights)
        is_backward = tl.sum(tl.where(columns == 7, means, 0.0)) < 0
        means += tl.where(columns == 6, yaw + tl.where(is_backward, pi, 0.0), 0.0)
        tl.store(merged + index * 7 + columns, means, columns < 7)


def average_votes(boxes: Tensor, scores: Tensor, selection: Selection, row_count: Tensor) -> Tensor:
    """For each kept one of the (N, 7) `boxes`, the mean of those that it owns, by score cubed."""
    merged = torch.empty_like(boxes)
    launch.launch_kernel(
        _average_votes, (len(boxes),), boxes, scores, *selection, merged, row_count, len(boxes),
        2 * launch.TILE_ROWS,
    )  # fmt: skip
    return merged
