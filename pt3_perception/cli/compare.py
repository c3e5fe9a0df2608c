"""`pt3 compare`."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pt3_perception.cli.terminal import (
    NonNegativeFloat,
    StringTuple,
    reserve_outputs,
    save_json,
)
from pt3_perception.core.errors import InputError

if TYPE_CHECKING:
    from pt3_perception.evaluation.comparison.changes import LimitName


def compare(
    a: Path,
    b: Path,
    /,
    *,
    truth: StringTuple = (),
    label_set: str | None = None,
    labels: NonNegativeFloat | None = None,
    obstacles: NonNegativeFloat | None = None,
    boxes: NonNegativeFloat | None = None,
    pose: NonNegativeFloat | None = None,
    angle: NonNegativeFloat | None = None,
    answers: NonNegativeFloat | None = None,
    other: NonNegativeFloat | None = None,
    points_lost: NonNegativeFloat | None = None,
    metres_lost: NonNegativeFloat | None = None,
    out: Path | None = None,
    report: Path | None = None,
) -> None:
    """Show what changed from one run to another. Exits 1 past a limit, or if one is uncheckable.

    Args:
        a: A directory from `pt3 run`, of one recording or of many.
        b: Another, of the same input.
        truth: As for `pt3 eval`. The outputs that it scores may change unless they get worse.
        label_set: What the truth's label ids mean, such as semantickitti.
        labels: The percentage of points that may change class; 1 by default.
        obstacles: The percentage of obstacle points, grid cells or LaserScan ranges that may
            change; by default that of --labels.
        boxes: The percentage of boxes that may be in only one run, or change; 5 by default.
        pose: The meters by which two poses may differ; 0.1 by default.
        angle: The degrees by which two poses may differ; by default 10 times --pose.
        answers: The percentage of scans that only one run may have a result for; 0 by default.
        other: The percentage of any other output that may change; 1 by default.
        points_lost: With truth, percentage points by which a score such as mIoU, AP or MOTA may
            get worse; 1 by default.
        metres_lost: With truth, the meters by which ATE may grow; 0.05 by default.
        out: A new JSON file for the scores.
        report: A new HTML file.
    """
    from pt3_perception.cli.tables import print_report
    from pt3_perception.evaluation.comparison.limits import Limits
    from pt3_perception.evaluation.comparison.runs import compare_fleets, compare_runs
    from pt3_perception.evaluation.reporting import comparison_report
    from pt3_perception.report.page import write_report

    if not truth and (points_lost is not None or metres_lost is not None):
        raise InputError("--points-lost and --metres-lost cannot be checked without --truth")
    reserve_outputs(out, report)
    options: dict[LimitName, float | None] = {
        "labels": labels,
        "obstacles": obstacles,
        "boxes": boxes,
        "pose": pose,
        "angle": angle,
        "answers": answers,
        "other": other,
    }
    changes = {name: limit for name, limit in options.items() if limit is not None}
    if any(math.isnan(limit or 0) for limit in (*changes.values(), points_lost, metres_lost)):
        raise InputError("a limit must be a number, got nan")
    arguments = a, b, Limits(changes, points_lost, metres_lost), truth, label_set
    title = f"B, {b}, against A, {a}"
    if comparisons := compare_fleets(*arguments):
        content = comparison_report.make_fleet_comparison_report(title, comparisons, truth)
        scores = {
            name: {} if isinstance(each, str) else each.to_scores()["changes"]
            for name, each in comparisons.items()
        }
    else:
        comparison = compare_runs(*arguments)
        content = comparison_report.make_comparison_report(title, comparison, truth, b)
        scores = comparison.to_scores()
    print_report(content, with_details=True)
    save_json(out, scores)
    if report:
        write_report(content, report)
    if content.verdict.level == "bad":
        sys.exit(1)
