"""`boxes.jsonl`: a line of boxes for each scan, from a run or from an annotator."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field, FiniteFloat

from pt3_perception.core.poses import invert_transform
from pt3_perception.io.datasets.boxed_area import infer_half_angle
from pt3_perception.io.datasets.index import Box, BoxedRow, iterate_index
from pt3_perception.io.trajectories import parse_pose_values


class FrameBoxes(BoxedRow):
    """A line of `boxes.jsonl`: the boxes of one scan of a drive."""

    stamp_ns: int | None = None
    boxes: list[Box] | None
    """None if the scan could not be used."""
    frame: object = None
    """The TF frame in a run's file. Other files use this key for a scan number."""
    from_scan: tuple[FiniteFloat, ...] | None = Field(None, min_length=7, max_length=7)
    """If the file's boxes are in another frame: the scan's x, y, z, qx, qy, qz and qw in it."""

    def read_scan_boxes(self) -> list[Box] | None:
        """Return `boxes` in the scan's frame."""
        if self.boxes is None or self.from_scan is None:
            return self.boxes
        scan_from_output = invert_transform(parse_pose_values(self.from_scan))
        return [box.transform(scan_from_output, up=(0, 0, 1)) for box in self.boxes]


def read_frame_boxes(path: Path) -> tuple[list[int | None], Iterator[FrameBoxes]]:
    """Return each line's `stamp_ns`, and a stream of the lines with boxes in the scans' frame.

    A missing `boxed_area` is inferred from the boxes of all such lines.
    """
    stamps, box_values = [], array("f")
    for line in iterate_index(path, FrameBoxes):
        stamps.append(line.stamp_ns)
        for box in (line.read_scan_boxes() or ()) if line.boxed_area is None else ():
            box_values.extend((*box.center, *box.size, box.yaw))
    half_angle = infer_half_angle(np.array(box_values))

    def read_lines() -> Iterator[FrameBoxes]:
        for line in iterate_index(path, FrameBoxes):
            line.boxes, line.from_scan = line.read_scan_boxes(), None
            line.set_default_area(half_angle)
            yield line

    return stamps, read_lines()
