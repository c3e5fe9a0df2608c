"""Predicted paths of tracked boxes: constant speed, with a turn that fades."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import Boxes

_TURN_DURATION = 2.0  # s in which the turn rate falls to 1/e, since a junction's turn soon ends


def predict_paths(boxes: Boxes, time_step: float, step_count: int) -> tuple[Array, Array]:
    """(N, step_count + 1, 3) centers and (N, step_count + 1) yaws, from now on.

    `boxes` are tracked, in a frame that is fixed to the ground with z up. `time_step` is in s.
    """
    assert boxes.velocity is not None
    assert boxes.yaw_rate is not None
    half_step_times = np.arange(2 * step_count + 1) * time_step / 2
    turns = np.outer(boxes.yaw_rate, -_TURN_DURATION * np.expm1(-half_step_times / _TURN_DURATION))
    velocity = boxes.velocity[:, :1] + 1j * boxes.velocity[:, 1:2]
    steps = velocity * np.exp(1j * turns[:, 1::2]) * time_step
    offsets = np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))
    offsets_xyz = np.stack([offsets.real, offsets.imag, np.zeros(offsets.shape)], axis=2)
    return boxes.center[:, None] + offsets_xyz, boxes.yaw[:, None] + turns[:, ::2]
