"""A run's totals, which need no ground truth, for `summary.json` and the report."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from typing import Any

import numpy as np

from pt3_perception import __version__
from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.core.scan_clock import count_missing_scans
from pt3_perception.core.state import Stateful
from pt3_perception.evaluation.metrics.definitions import select_headline_metrics
from pt3_perception.evaluation.metrics.temporal_consistency import (
    FlickerMeter,
    TrackBreakCounter,
    count_skipped_scans,
)
from pt3_perception.evaluation.runs.pairing import PairedSource
from pt3_perception.io.results.run_files import FORMAT_VERSION
from pt3_perception.io.results.scan_record import ScanRecord

_LATENCY_KEY, _BOXES_KEY, _FLICKER_KEY = "latency (ms)", "boxes", "label flicker (%)"
_OFF_MAP_KEY, _SKIPPED_KEY = "off the map (%)", "scans too slow for real time"
UNRANKED_MEASURES = (_LATENCY_KEY, _BOXES_KEY)
_MAX_PROBLEM_TYPES = 30
_PAIRING_KEYS = ("entries", "unpaired entries", "scans with no entry")


class RunSummary(Stateful):
    """Accumulates records of the recording `source`. `stages` describes each stage, by name."""

    state_attributes = (
        "scan_count",
        "used_scan_count",
        "_problem_counts",
        "_first_problems",
        "_state_counts",
        "_point_counts",
        "_track_classes",
        "_flicker_meter",
        "_break_counter",
        "_series",
        "_milliseconds",
        "_position",
        "_path_length",
    )

    def __init__(self, source: str, stages: dict[str, str]) -> None:
        self.source, self._stages = source, stages
        self.scan_count = self.used_scan_count = 0
        self._problem_counts: Counter[str] = Counter()  # by the first message of each type
        self._first_problems: dict[str, str] = {}  # problem type -> its first message
        self._state_counts: Counter[str] = Counter()  # scans by localization state
        self._point_counts: Counter[str] = Counter()  # by class
        self._track_classes: dict[object, str] = {}  # by track id
        self._flicker_meter, self._break_counter = FlickerMeter(), TrackBreakCounter()
        self._series: dict[str, array[float]] = {}  # per-scan values, by name
        self._milliseconds: dict[str, array[float]] = {}  # per-scan durations, by stage
        self._position: Array | None = None
        self._path_length = 0.0  # meters

    def add(self, record: ScanRecord) -> tuple[dict[str, float], list[str]]:
        """Add one scan. Returns its measures, and its problems of a type not seen before."""
        self.scan_count += 1
        self.used_scan_count += record.is_used
        if labels := record.labels:
            counts = np.bincount(labels.ids, minlength=256).tolist()
            self._point_counts.update(dict(zip(labels.class_names, counts, strict=False)))
        self._track_classes.update(
            (box.track, box.name) for box in record.boxes or [] if box.track is not None
        )
        self._state_counts.update([record.state] if record.state else [])
        if record.odometry is not None:
            previous, self._position = self._position, record.odometry[:3, 3]
            if previous is not None:
                self._path_length += float(np.linalg.norm(self._position - previous))
        measures = self._compute_measures(record)
        for stage, milliseconds in record.milliseconds.items():
            self._milliseconds.setdefault(stage, array("d")).append(milliseconds)
        values = measures.copy()
        if record.stamp_ns is not None:
            values |= {"stamp": record.stamp_ns / 1e9, "has_pose": record.pose is not None}
            values["duration"] = record.milliseconds.get("all", 0) / 1e3
        for name, value in values.items():
            self._series.setdefault(name, array("d")).append(value)
        return measures, list(filter(self._count_problem, dict.fromkeys(record.problems)))

    def _compute_measures(self, record: ScanRecord) -> dict[str, float]:
        measures: dict[str, float] = {"problems": len(set(record.problems))}
        if (flicker := self._flicker_meter(record)) is not None:
            measures[_FLICKER_KEY] = round(100 * flicker, 3)
        if record.boxes is not None:
            measures[_BOXES_KEY] = len(record.boxes)
            measures["track breaks"], measures["track gaps"] = self._break_counter(record)
        if record.map_overlap is not None:
            measures[_OFF_MAP_KEY] = round(100 * (1 - record.map_overlap), 3)
        if "all" in record.milliseconds:
            measures[_LATENCY_KEY] = round(record.milliseconds["all"], 1)
        return measures

    def _count_problem(self, message: str) -> bool:
        """Returns True for the first of a type: of the messages that differ only in numbers."""
        problem_type, known = re.sub(r"[\d,.]+", "", message), self._first_problems
        if problem_type not in known and len(known) >= _MAX_PROBLEM_TYPES:
            problem_type = message = "other problems, which scans.jsonl names"
        first_message = known.setdefault(problem_type, message)
        self._problem_counts[first_message] += 1
        return self._problem_counts[first_message] == 1

    def _compute_checks(self, *, is_replay: bool) -> dict[str, float]:
        series = {name: np.array(values) for name, values in self._series.items()}
        stamps, checks = series.get("stamp", np.zeros(0)), dict[str, float]()
        if _FLICKER_KEY in series:
            checks[_FLICKER_KEY] = float(series[_FLICKER_KEY].mean())
        checks |= {k: int(series[k].sum()) for k in ("track breaks", "track gaps") if k in series}
        if _OFF_MAP_KEY in series:
            checks["map fit (%)"] = 100 - float(series[_OFF_MAP_KEY].mean())
        if self._state_counts:
            intervals = np.diff(stamps).clip(0)
            weights = np.append(intervals, np.median(intervals)) if intervals.any() else None
            checks["time tracked (%)"] = 100 * float(
                np.average(series["has_pose"], weights=weights)
            )
        if _LATENCY_KEY in series:
            checks[_LATENCY_KEY] = float(np.median(series[_LATENCY_KEY]))
        checks["scans with no result"] = self.scan_count - self.used_scan_count
        checks["scans missing from the input"] = count_missing_scans(stamps)
        if is_replay and len(stamps):
            checks[_SKIPPED_KEY] = count_skipped_scans(stamps, series["duration"])
        return checks

    def to_dict(self, stop_reason: str = "", *, is_replay: bool = True) -> dict[str, Any]:
        """The contents of `summary.json`. Only a replay can estimate the scans skipped live."""
        return {
            "format": FORMAT_VERSION,
            "version": __version__,
            "input": self.source,
            "stages": self._stages,
            "scans": self.scan_count,
            "used": self.used_scan_count,
            "stopped": stop_reason or None,
            "problems": dict(self._problem_counts),
            "localizer": dict(self._state_counts),
            "metres": round(self._path_length, 2),
            "points": dict(self._point_counts),
            "tracks": dict(Counter(self._track_classes.values())),
            "checks": self._compute_checks(is_replay=is_replay),
            "milliseconds": {
                stage: {
                    statistic: round(float(np.percentile(values, percentile)), 1)
                    for statistic, percentile in (("median", 50), ("p95", 95), ("worst", 100))
                }
                for stage, values in self._milliseconds.items()
            },
        }


def require_results(summary: dict[str, Any]) -> None:
    """Raise `InputError` with the first problem if no scan was used."""
    if not summary["used"]:
        cause = next(iter(summary["problems"]), "it has none")
        raise InputError(f"no scan of {summary['input']} could be used: {cause}")


def label_headline_metrics(scores: Scores) -> dict[str, float]:
    return {metric.label: value for metric, value in select_headline_metrics(scores).items()}


def make_pairing_table(name: str, source: PairedSource) -> Scores:
    """How much of the truth `name` was used."""
    counts = source.entry_count, source.unpaired_entry_count, source.unpaired_scan_count
    return {
        f"truth {name}, paired by {source.method}": dict(zip(_PAIRING_KEYS, counts, strict=True))
    }


def describe_pairing(scores: Scores) -> list[str]:
    """A line for each truth in `scores` that has an entry with no scan, or lacks a scan."""
    return [
        f"The {table}: {row[_PAIRING_KEYS[1]]} of its {row[_PAIRING_KEYS[0]]} entries "
        f"have no scan, and {row[_PAIRING_KEYS[2]]} scans have no entry. Neither is scored."
        for table, row in scores.items()
        if tuple(row) == _PAIRING_KEYS and any(row[key] for key in _PAIRING_KEYS[1:])
    ]


def make_fleet_row(summary: dict[str, Any]) -> dict[str, float]:
    """A run's metrics in a fleet's table."""
    headlines = label_headline_metrics(summary.get("scores", {}))
    rows = [row for row in summary.get("scores", {}).values() if tuple(row) == _PAIRING_KEYS]
    if unpaired_count := sum(row[_PAIRING_KEYS[1]] for row in rows):
        headlines["unpaired truth entries"] = unpaired_count
    checks = {key: value for key, value in summary["checks"].items() if key != _SKIPPED_KEY}
    return {"scans": summary["scans"], **headlines, **checks}
