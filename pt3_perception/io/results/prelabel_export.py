"""`pt3 export --format`: a run's scans and predictions, as pre-labels for other tools."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import create_temporary_directory
from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import Scan
from pt3_perception.io.datasets.export_manifest import MANIFEST_FILE, ExportedScan, ExportManifest
from pt3_perception.io.datasets.prelabels import WRITERS, PrelabeledScan
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.io.results import run_files


def export_prelabels(
    run: Path, format_name: str, scan_indices: Collection[int], output_directory: Path
) -> Iterator[bool]:
    """Yield, for each of `scan_indices`, whether it had results and was written.

    `output_directory` must be new or empty. It appears only when it is complete.
    """
    summary, writer_class = run_files.read_summary(run), WRITERS[format_name]
    if not (summary["clouds"] and "segmenter" in summary["stages"]):
        raise InputError(f"{run} has no points: run with the segmenter, and without --no-clouds")
    if writer_class.needs_boxes and "detector" not in summary["stages"]:
        raise InputError(f"--format {format_name} holds boxes, and {run} had no detector")
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise InputError(f"{output_directory} is not empty, and is not overwritten")
    output_directory = output_directory.resolve()
    prepare_output_directory(output_directory.parent)
    manifest = ExportManifest(input=summary["input"], stages=summary["stages"], scans={})
    has_stamps, last_index = not run_files.has_invented_stamps(run), max(scan_indices, default=0)
    with create_temporary_directory("export", output_directory.parent) as temporary_directory:
        directory, writer, pose = temporary_directory / "dataset", None, np.eye(4)
        for index, record in zip(range(last_index + 1), run_files.read_run(run), strict=False):
            pose = pose if record.odometry is None else record.odometry
            if index not in scan_indices:
                continue
            has_boxes = record.boxes is not None or not writer_class.needs_boxes
            if not (record.labels and record.xyz is not None and has_boxes):
                yield False
                continue
            writer = writer or writer_class(directory, record.labels.class_names)
            is_valid, points = _stack_points(record.xyz, record.intensity)
            ids, boxes = record.labels.ids[is_valid], record.boxes or []
            stem = writer.add(PrelabeledScan(index, points, ids, boxes, pose))
            stamp_ns = record.stamp_ns if has_stamps else None
            manifest.scans[stem] = ExportedScan(scan_index=index, stamp_ns=stamp_ns)
            yield True
        if writer is None:
            raise InputError(f"none of the selected scans of {run} has results")
        writer.finish()
        (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")
        directory.replace(output_directory)


def _stack_points(xyz: Array, intensity: Array | None) -> tuple[Array, Array]:
    """The mask of the valid points, and their (N, 4) float32 rows. A missing intensity is 0."""
    is_valid = Scan(xyz).valid
    intensity = np.zeros(len(xyz)) if intensity is None else intensity
    return is_valid, np.column_stack([xyz, intensity])[is_valid].astype("<f4")
