"""`footprints.merge_boxes` as a kernel."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.footprints import FOOTPRINT_SCALE, VOTE_RADIUS_RATIO
from pt3_perception.ops.jit import kernel


@kernel
def merge_boxes(boxes: Array, scores: Array, classes: Array) -> tuple[Array, Array]:
    order = np.argsort(-scores, kind="mergesort")
    has_voted = np.zeros(len(boxes), np.bool_)
    kept, merged, count = np.empty(len(boxes), np.int64), np.zeros((len(boxes), 7)), 0
    for rank, leader in enumerate(order):
        if has_voted[leader]:
            continue
        radius = VOTE_RADIUS_RATIO * np.hypot(boxes[leader, 3], boxes[leader, 4])
        box, total_weight, heading_vote = merged[count], 0.0, 0.0
        for row in order[rank:]:
            dx, dy = boxes[row, 0] - boxes[leader, 0], boxes[row, 1] - boxes[leader, 1]
            if (
                not has_voted[row]
                and dx * dx + dy * dy < radius**2
                and classes[row] == classes[leader]
            ):
                has_voted[row], weight = True, scores[row] ** 3
                yaw_difference = boxes[row, 6] - boxes[leader, 6]
                box[:6] += weight * boxes[row, :6]
                box[6] += weight * ((yaw_difference + np.pi / 2) % np.pi - np.pi / 2)
                total_weight = total_weight + weight
                heading_vote = heading_vote + weight * np.cos(yaw_difference)
        box /= total_weight
        box[6] += boxes[leader, 6] + (np.pi if heading_vote < 0 else 0)
        kept[count] = leader
        for earlier in range(count):
            if _footprints_intersect(merged[earlier], box):
                box[:] = 0
                break
        else:
            count += 1
    return kept[:count], merged[:count]


@kernel
def _footprints_intersect(a: Array, b: Array) -> bool:
    """Separating axis test for two boxes whose footprints are scaled by `FOOTPRINT_SCALE`."""
    dx, dy = b[0] - a[0], b[1] - a[1]
    if abs(dx) + abs(dy) > a[3] + a[4] + b[3] + b[4]:
        return False
    for axis in (a[6], a[6] + np.pi / 2, b[6], b[6] + np.pi / 2):
        extent = 0.0
        for box in (a, b):
            extent += box[3] * abs(np.cos(box[6] - axis)) + box[4] * abs(np.sin(box[6] - axis))
        if abs(dx * np.cos(axis) + dy * np.sin(axis)) > FOOTPRINT_SCALE * extent / 2:
            return False
    return True
