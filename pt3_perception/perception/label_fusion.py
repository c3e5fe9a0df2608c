"""Fusion of class probabilities over scans, in a fixed-size hash table of voxels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import Stateful
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.perception.segmenter import Predictions


class FusionRule(NamedTuple):
    voxel_size: float = 0.4
    """Meters. Later scans rarely hit a smaller voxel again, and a larger one blurs boundaries."""
    ground_height: float = 0.15
    """Meters. Points below and above it never share a voxel, so that wheels leave no trail."""
    memory: float = 3.0
    """Seconds in which the weight of an observation falls to 1/e."""
    half_weight_range: float = 15.0
    """Meters at which an observation has half the weight of a near one, which is denser."""
    change_probability: float = 0.7
    """If the scan and the history disagree this much on whether a voxel's class can move, an
    object has arrived or left, and the history is dropped."""


_SLOT_COUNT = 2**18  # about ten scans' distinct voxels; the oldest are overwritten first
_NEVER = -1e9  # the update time (s) of an empty slot


class LabelFusion(Stateful):
    """Averages each voxel's class probabilities over the recent scans, in the odometry frame."""

    state_attributes = ("_keys", "_times", "_sums", "_time")

    def __init__(self, is_movable_class: Array, rule: FusionRule = FusionRule()) -> None:  # noqa: B008
        self._is_movable_class, self._rule, self._time = is_movable_class, rule, 0.0
        self._keys, self._times = np.zeros(_SLOT_COUNT, np.int64), np.full(_SLOT_COUNT, _NEVER)
        self._sums = np.zeros((_SLOT_COUNT, len(is_movable_class)), np.float32)

    def reset(self) -> None:
        self._times.fill(_NEVER)

    def update(
        self, points: Array, predictions: Predictions, pose: Array, interval: float
    ) -> tuple[Array, Array]:
        """Add a scan, and return its (N,) fused uint8 class ids and confidence.

        `points` are leveled, `pose` is the 4x4 from their frame to the odometry frame, and
        `interval` is the time (s) since the previous scan.
        """
        self._time += interval
        table = self._keys, self._times, self._sums
        return _fuse_points(
            points,
            predictions.voxel_indices,
            predictions.probabilities,
            pose,
            self._time,
            table,
            self._is_movable_class,
            self._rule,
        )


@kernel
def _fuse_points(
    points: Array,
    voxel_indices: Array,
    probabilities: Array,
    pose: Array,
    time: float,
    table: tuple[Array, Array, Array],
    is_movable_class: Array,
    rule: FusionRule,
) -> tuple[Array, Array]:
    """Label every point from the table as it was before this scan, and then update the table."""
    keys, times, sums = table
    ids, confidence = np.empty(len(points), np.uint8), np.empty(len(points), np.float32)
    # For the first point of each run of points with one key and one voxel of the network.
    run_keys, run_rows = np.empty(len(points), np.int64), np.empty(len(points), np.int32)
    run_weights = np.empty((len(points), 2), np.float32)  # of the history, and of this scan
    run_count, fused = 0, np.empty(sums.shape[1], np.float32)
    for i in range(len(points)):
        key, row = _compute_key(points, i, pose, rule), voxel_indices[i]
        if i and key == run_keys[run_count - 1] and row == run_rows[run_count - 1]:
            ids[i], confidence[i] = ids[i - 1], confidence[i - 1]
            continue
        slot, squared_range = _find_slot(keys, times, key), points[i, 0] ** 2 + points[i, 1] ** 2
        weight, decay = 1 / (1 + squared_range / rule.half_weight_range**2), 0.0
        if keys[slot] == key and times[slot] > _NEVER:
            change = _compute_movable_change(sums, slot, probabilities, row, is_movable_class)
            if change < rule.change_probability:
                decay = np.exp(np.float32((times[slot] - time) / rule.memory))
        total, best = 0.0, 0
        for c in range(len(fused)):
            fused[c] = decay * sums[slot, c] + weight * probabilities[row, c]
            total, best = total + fused[c], c if fused[c] > fused[best] else best
        ids[i], confidence[i] = best, fused[best] / total
        run_keys[run_count], run_rows[run_count] = key, row
        run_weights[run_count, 0], run_weights[run_count, 1] = decay, weight
        run_count += 1
    for run in range(run_count):
        key = run_keys[run]
        slot = _find_slot(keys, times, key)
        if keys[slot] != key or times[slot] != time:  # one observation for each voxel and scan
            decay, weight = run_weights[run, 0] * (keys[slot] == key), run_weights[run, 1]
            keys[slot], times[slot] = key, time
            for c in range(sums.shape[1]):
                sums[slot, c] = decay * sums[slot, c] + weight * probabilities[run_rows[run], c]
    return ids, confidence


@inlined
def _compute_key(points: Array, i: int, pose: Array, rule: FusionRule) -> int:
    """The voxel of point `i`: 20 bits for each axis, which wrap, and whether it is ground."""
    key = int(points[i, HEIGHT_COLUMN] < rule.ground_height)
    for axis in range(3):
        position = pose[axis, 0] * points[i, 0] + pose[axis, 1] * points[i, 1]
        position += pose[axis, 2] * points[i, 2] + pose[axis, 3]
        key = key << 20 | int(np.floor(position * (1 / rule.voxel_size))) & (2**20 - 1)
    return key


@inlined
def _find_slot(keys: Array, times: Array, key: int) -> int:
    """Of the key's two adjacent slots, the one that holds it, or else the older one."""
    slot = int(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) & (_SLOT_COUNT - 2)
    if keys[slot] == key:
        return slot
    return slot + 1 if keys[slot + 1] == key or times[slot + 1] < times[slot] else slot


@inlined
def _compute_movable_change(
    sums: Array, slot: int, probabilities: Array, row: int, is_movable_class: Array
) -> float:
    """The difference between the history's and the scan's probability of a movable class."""
    total = movable_sum = movable_probability = 0.0
    for c in range(len(is_movable_class)):
        total += sums[slot, c]
        if is_movable_class[c]:
            movable_sum += sums[slot, c]
            movable_probability += probabilities[row, c]
    return abs(movable_sum / total - movable_probability)
