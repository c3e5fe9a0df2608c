"""Dataset reader for a bag with a `boxes.jsonl` annotation file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.frame_boxes import read_frame_boxes
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.recording import open_recording


def extract_samples(
    bag: Path, boxes_path: Path, topic: str | None, output_directory: Path
) -> list[DatasetSample]:
    """Write each annotated scan to `output_directory`, since training needs random access.

    Lines are matched to scans by `stamp_ns`. If some have no scan's stamp, there must be one line
    per scan, and they are matched in order.
    """
    lines, samples = list(read_frame_boxes(boxes_path)[1]), []
    by_stamp = {line.stamp_ns: line for line in lines if line.stamp_ns is not None}
    with open_recording(bag, topic) as recording:
        scan_stamps = [cloud.stamp_ns for cloud in recording.iterate_clouds()]
    has_stamps = len(by_stamp) == len(lines)
    match_by_index = len(lines) == len(scan_stamps) and not (
        has_stamps and by_stamp.keys() <= set(scan_stamps)
    )
    if not (match_by_index or has_stamps):
        raise InputError(
            f"{boxes_path} has {len(lines)} lines for {len(scan_stamps)} scans, "
            "so each line needs its scan's stamp_ns"
        )
    if match_by_index and has_stamps:  # of another clock, which still gives their order
        lines.sort(key=lambda line: line.stamp_ns or 0)
    with open_recording(bag, topic) as recording:
        for scan_index, cloud in enumerate(recording.iterate_clouds()):
            line = lines[scan_index] if match_by_index else by_stamp.pop(cloud.stamp_ns, None)
            if line is None or line.boxes is None:
                continue
            scan = cloud.read().scan
            intensity = np.zeros(len(scan)) if scan.intensity is None else scan.intensity
            np.column_stack([scan.xyz, intensity]).astype("<f4").tofile(
                output_directory / f"{scan_index}.bin"
            )
            values = {
                "root": output_directory,
                "id": f"{bag}, scan {scan_index}",
                "scan": f"{scan_index}.bin",
                "place": bag.name,
                "boxes": line.boxes,
                "boxed_area": line.boxed_area,
                "boxed_degrees": line.boxed_degrees,
                "boxed_classes": line.boxed_classes,
            }
            samples.append(DatasetSample.model_validate(values))
    if not match_by_index and by_stamp:
        raise InputError(f"{boxes_path}: no scan of {bag} has the stamp_ns {next(iter(by_stamp))}")
    return samples
