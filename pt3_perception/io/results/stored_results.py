"""`pt3.read_run`: the results that `pt3 run` stored, with the field names of `Pipeline`'s."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import MOVABLE_CLASSES, POINT_CLASS_ALIASES
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import UNLABELED, Boxes, Labels
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results import run_files
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord


@dataclass(frozen=True, eq=False)
class StoredFix:
    """The stored fields of a `Fix`."""

    state: str
    transform: Array | None
    """4x4 `map_from_scan`. None unless tracking."""
    odometry: Array | None
    """4x4 `odom_from_scan`."""


@dataclass(frozen=True, eq=False)
class StoredResult:
    """One scan of a run. A field is None if its stage was disabled or could not use the scan."""

    stamp_ns: int | None
    frame: str
    xyz: Array | None
    """(N, 3) points that `labels` is for. Both are None in a run with `--no-clouds`."""
    labels: Labels | None
    """Its `movable` goes by the classes' names, since the weights are not stored."""
    boxes: Boxes | None
    """Upright in `boxes_frame`, with no covariance."""
    boxes_frame: str
    """`frame`, or the run's `output_frame`."""
    fix: StoredFix | None
    problems: tuple[str, ...]


def read_run(directory: str | Path) -> Iterator[StoredResult]:
    """Yield the result of each scan in the output directory of `pt3 run`.

    Raises:
        InputError: `directory` is not one recording's run, or its files are damaged.
    """
    directory = Path(directory).expanduser()
    summary = run_files.read_summary(directory)
    if "bags" in summary:
        raise InputError(
            f"{directory} is a batch run: read one of {', '.join(summary['bags'])} in it"
        )
    class_names = list(summary["tracks"])
    for record in run_files.read_run(directory, with_masks=True):
        class_names += sorted({box.name for box in record.boxes or ()} - set(class_names))
        yield _convert_record(record, tuple(class_names))


def _convert_record(record: ScanRecord, class_names: tuple[str, ...]) -> StoredResult:
    boxes = None if record.boxes is None else _convert_boxes(record.boxes, class_names)
    boxes_frame, output_from_scan = record.output or (record.frame, None)
    return StoredResult(
        record.stamp_ns,
        record.frame,
        record.xyz,
        _convert_labels(record.labels) if record.labels else None,
        boxes if boxes is None or output_from_scan is None else boxes.transformed(output_from_scan),
        boxes_frame,
        StoredFix(record.state, record.pose, record.odometry) if record.state else None,
        tuple(dict.fromkeys(record.problems)),
    )


def _convert_labels(labels: PointLabels) -> Labels:
    if labels.confidence is None or labels.ground is None:
        raise InputError("the run's result bag is damaged: a labeled cloud lacks its ground")
    is_movable = np.zeros(UNLABELED + 1, bool)
    for index, name in enumerate(labels.class_names):
        is_movable[index] = POINT_CLASS_ALIASES.get(name, name) in MOVABLE_CLASSES
    values = labels.ids, labels.confidence, labels.class_names, labels.ground
    return Labels(*values, is_movable[labels.ids], moving=labels.moving)


def _convert_boxes(boxes: list[Box], class_names: tuple[str, ...]) -> Boxes:
    return Boxes(
        np.array([box.center for box in boxes], float).reshape(-1, 3),
        np.array([box.size for box in boxes], float).reshape(-1, 3),
        np.array([box.yaw for box in boxes], float),
        np.array([box.score for box in boxes], float),
        np.array([class_names.index(box.name) for box in boxes], int),
        class_names,
        np.array([box.track for box in boxes], int),
        np.array([box.velocity for box in boxes], float).reshape(-1, 3),
    )
