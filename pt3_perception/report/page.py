"""Writes a `Report` as one HTML file that needs no network."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from pt3_perception import __version__
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.results import format_number
from pt3_perception.io.ros.messages import get_class_colors
from pt3_perception.report.content import (
    LEVEL_NAMES,
    Cell,
    Reference,
    Report,
    Table,
    format_count,
    make_scan_link,
)
from pt3_perception.report.frames import XYZ_RESOLUTION, Frame
from pt3_perception.report.plots import draw_map, draw_plot, draw_spans
from pt3_perception.report.sampler import SCAN_STATES, ReportSampler

_MAX_FRAME_BYTES = 17 * 10**6  # of all frames; the rest of a page is under 2 MB
_MAX_DIFFERENCE_COUNT = 200


def write_report(report: Report, path: Path) -> None:
    """The file appears atomically."""
    loader = PackageLoader(__package__)
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters["format_number"] = format_number
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    viewer = None
    if frames := _select_frames(report.sampler):
        modules = {
            name.removesuffix(".js"): "data:text/javascript;base64,"
            + b64encode(loader.get_source(templates, name)[0].encode()).decode()
            for name in templates.list_templates(["js"])
        }
        viewer = {"import_map": {"imports": modules}, **_describe_scans(report, frames)}
    page = templates.get_template("report.html").render(
        report=report, viewer=viewer, version=__version__, level_names=LEVEL_NAMES
    )
    with write_atomically(path) as file:
        file.write(page.encode(errors="replace"))


def _select_frames(sampler: ReportSampler) -> list[Frame]:
    """The frames that fit the size limit, in scan order. The worst ones are dropped last."""
    ranks = {
        frame["index"]: rank
        for ranked in sampler.worst_frames.values()
        for rank, (_, frame) in enumerate(ranked)
    }

    def get_priority(frame: Frame) -> tuple[float, ...]:
        """Indices with more trailing zero bits are first, so that the rest stay evenly spaced."""
        index = frame["index"]
        return ranks.get(index, np.inf), -(index & -index or np.inf)

    frames = sorted(sampler.frames, key=get_priority)
    # An apostrophe or an angle bracket in a name grows to six bytes in the page.
    texts = (json.dumps(frame, separators=(",", ":")) for frame in frames)
    sizes = np.cumsum([len(text) + 5 * sum(map(text.count, "<>&'")) for text in texts])
    fitting_frames = frames[: np.count_nonzero(sizes <= _MAX_FRAME_BYTES)]
    return sorted(fitting_frames, key=lambda frame: frame["index"])


def _describe_scans(report: Report, frames: list[Frame]) -> dict[str, Any]:
    """The variables of `templates/scans.html`."""
    sampler, reference = report.sampler, report.reference
    states = np.array(SCAN_STATES)[np.asarray(sampler.states)]
    has_pose = states == "tracking"
    has_localizer = not np.isin(states, ("", "unused")).all()
    map_image = None
    if sampler.map_path:
        map_image = draw_map(report.map_points, np.array(sampler.map_path), has_pose)
    box_classes = sorted({box["class"] for frame in frames for box in frame["objects"]})
    return {
        "data": {
            "frames": frames,
            "scanCount": sampler.scan_count,
            "path": sampler.path,
            "resolution": XYZ_RESOLUTION,
            "pointClasses": _make_palette(sampler.point_classes),
            "boxClasses": _make_palette(box_classes),
            "reference": reference and reference._asdict(),
            "map": map_image and {"corner": map_image.corner, "cellSize": map_image.cell_size},
        },
        "plots": {
            name: draw_plot(series, sampler.scan_count) for name, series in sampler.series.items()
        },
        "no_pose_spans": draw_spans(~has_pose) if has_localizer else "",
        "no_result_spans": draw_spans(states == "unused"),
        "map": map_image,
        "worst": _list_worst_scans(sampler, {frame["index"] for frame in frames}),
        "differences": reference and _list_differences(frames, reference, sampler.scan_count),
    }


def _make_palette(class_names: Sequence[str]) -> list[tuple[str, str]]:
    colors = get_class_colors(class_names)
    return [(name, f"#{rgb:06x}") for name, rgb in zip(class_names, colors, strict=True)]


def _list_worst_scans(sampler: ReportSampler, scan_indices: set[int]) -> dict[str, list[Cell]]:
    return {
        measure: [
            Cell(
                f"scan {index}: {format_number(int(value) if value % 1 == 0 else value)}",
                link=make_scan_link(index),
            )
            for value, frame in ranked
            if (index := frame["index"]) in scan_indices
        ]
        for measure, ranked in sampler.worst_frames.items()
    }


def _list_differences(frames: list[Frame], reference: Reference, scan_count: int) -> Table | None:
    """A row for each track that only one side has in some frame, linked to where it is nearest."""
    occurrences: dict[str, list[tuple[float, int, Frame]]] = {}
    for frame in frames:
        for box in frame["objects"]:
            if box["isMatched"] is False:
                distance = float(np.hypot(*box["center"][:2]))
                occurrences.setdefault(box["key"], []).append((distance, frame["index"], box))
    rows = []
    for entries in sorted(occurrences.values(), key=len, reverse=True)[:_MAX_DIFFERENCE_COUNT]:
        distance, scan_index, box = min(entries, key=lambda entry: entry[0])
        is_missing = box["source"] == "reference"
        outcome = reference.missing if is_missing else reference.unmatched
        name = f"{box['class']} {box['track'] or ''}".strip()
        rows.append(
            [
                Cell(name, link=make_scan_link(scan_index, box["key"])),
                Cell(outcome, "warning" if is_missing else "bad"),
                *map(Cell.from_number, (len(entries), distance, scan_index, box["score"])),
            ]
        )
    note = "Click an object to see it where it is nearest to the sensor."
    if len(frames) < scan_count:
        note += f" These are in the {len(frames)} of {scan_count} scans that this page holds."
    if len(occurrences) > len(rows):
        note += f" {format_count(len(occurrences) - len(rows), 'rarer object')} are not listed."
    title = f"Objects that are {reference.missing} or {reference.unmatched}"
    columns = "object", "is", "scans", "nearest (m)", "in scan", "score"
    return Table(title, columns, rows, note) if rows else None
