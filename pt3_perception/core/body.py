"""The boxes of the setting `body` at one scan."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cache

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.settings.inputs import SensorSettings


def locate_body_boxes(
    settings: SensorSettings, base_from_scan: Array | None, frames: Mapping[str, Array | None]
) -> tuple[Array, Array]:
    """Return the (K, 4, 4) `box_from_scan` transforms and the (K, 6) bounds of `settings.body`.

    `base_from_scan` and `frames` are a `Context`'s. A box whose frame is unavailable is left out,
    so that its returns are obstacles. The input layer reports a frame that TF lacks.
    """
    transforms, bounds = [], []
    for box in settings.body_boxes:
        if not box.frame:
            transform = np.eye(4) if base_from_scan is None else base_from_scan
        elif (frame_from_scan := frames.get(box.frame)) is not None:
            transform = frame_from_scan
        else:
            if box.frame not in frames:
                _warn_once_of_missing_frame(box.frame)
            continue
        transforms.append(transform)
        bounds.append(box.box)
    return np.array(transforms, float).reshape(-1, 4, 4), np.array(bounds, float).reshape(-1, 6)


@cache
def _warn_once_of_missing_frame(frame: str) -> None:
    logging.getLogger(__name__).warning(
        "the `body` box in frame %s is not applied: use pt3.read_recording, or give that frame in "
        "Context.frames",
        frame,
    )
