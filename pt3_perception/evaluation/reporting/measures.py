"""What each figure of a report means, and which values are good.

The thresholds are rules of thumb for a street scene. They choose a report's words and colors, and
never an exit status.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pt3_perception.core.results import format_number
from pt3_perception.evaluation.metrics import definitions
from pt3_perception.report.content import Level

RATING_NAMES: dict[Level, str] = {"good": "good", "warning": "fair", "bad": "poor", "": "not rated"}
_MIN_TARGET_COUNT = 10  # with fewer true boxes, one miss moves AP by over 0.1
_DRIFT_LENGTH = 200.0  # meters of path, beyond which ATE may grow in proportion without a map


@dataclass(frozen=True)
class Measure:
    unit: str
    meaning: str
    higher_is_better: bool
    good: float | None = None
    """The worst value that is good; None if the measure is not rated."""
    fair: float | None = None
    """The worst value that is not poor; None if no value is poor."""
    advice: str = ""
    is_scan_count: bool = False
    """Its thresholds are percentages of the run's scans."""
    noise_floor: float = 0.0
    """A smaller difference between two runs is of no consequence, however consistent."""
    is_timing: bool = False
    """It varies between two runs of one command."""


_ADAPT = "Check that the truth is in the scans' frame, then fine-tune on this site's data."
_GROUND = "Check the sensor's TF and obstacle_height."
_POSE = "See the scans without a pose. An IMU, wheel odometry and a current map help."
_FRACTION = "of 1"
MEASURES = {
    definitions.MIOU.key: Measure(
        "%",
        "Overlap of the predicted and the true points, averaged over the classes.",
        higher_is_better=True, good=60, fair=45, advice=_ADAPT, noise_floor=0.1,
    ),
    definitions.FALSE_OBSTACLES.key: Measure(
        "%",
        "Road and sidewalk points that are called obstacles, for which a robot would stop.",
        higher_is_better=False, good=2.5, fair=5, advice=_GROUND, noise_floor=0.05,
    ),
    definitions.FALSE_GROUND.key: Measure(
        "%",
        "Points of objects that are called ground, mostly at their base.",
        higher_is_better=False, good=8, fair=15, advice=_GROUND, noise_floor=0.05,
    ),
    definitions.AP.key: Measure(
        _FRACTION,
        "Average precision: 1 if every object is detected, and no box is false.",
        higher_is_better=True, good=0.7, fair=0.5, advice=_ADAPT, noise_floor=0.002,
    ),
    definitions.MOTA.key: Measure(
        _FRACTION,
        "1 less the misses, false boxes and id switches per true box; it can be negative.",
        higher_is_better=True, good=0.6, fair=0.4, advice=_ADAPT, noise_floor=0.002,
    ),
    definitions.IDF1.key: Measure(
        _FRACTION,
        "How much of the time an object is detected under one id.",
        higher_is_better=True, good=0.7, fair=0.5, advice=_ADAPT, noise_floor=0.01,
    ),
    definitions.NDS.key: Measure(
        _FRACTION,
        "nuScenes' detection score. Truth without velocities caps it at 0.8.",
        higher_is_better=True, noise_floor=0.01,
    ),
    definitions.ATE.key: Measure(
        "m",
        "RMS distance from the true path, after aligning the two.",
        higher_is_better=False, good=0.3, fair=1, noise_floor=0.005,
        advice="Check that the truth is the sensor's pose. An IMU or wheel odometry helps.",
    ),
    definitions.TRACKED.key: Measure(
        "%",
        "Scans with a true pose for which the run has one too.",
        higher_is_better=True, good=95, fair=80, advice=_POSE,
    ),
    "label flicker (%)": Measure(
        "%",
        "Surfaces whose class changes from one scan to the next.",
        higher_is_better=False, good=6, fair=15, noise_floor=0.05,
        advice="The scene may be unlike the training data: fine-tune on it.",
    ),
    "track breaks": Measure(
        "times", "A lost object comes back under a new id.", higher_is_better=False
    ),
    "track gaps": Measure(
        "times", "A track misses some scans, and then continues.", higher_is_better=False
    ),
    "map fit (%)": Measure(
        "%",
        "Structure in a scan that lies on the map, or on the scans before it.",
        higher_is_better=True, good=55, noise_floor=0.1,
        advice="The map may be out of date, or the scene crowded.",
    ),
    "time tracked (%)": Measure(
        "%",
        "The recording's time that has a verified pose.",
        higher_is_better=True, good=95, fair=80, advice=_POSE, noise_floor=0.01,
    ),
    "latency (ms)": Measure(
        "ms",
        "Median time from a scan to its results. It should be under the scan period.",
        higher_is_better=False, is_timing=True,
    ),
    "scans with no result": Measure(
        "scans",
        "Scans that could not be used.",
        higher_is_better=False, good=0, fair=5, is_scan_count=True,
        advice="`pt3 inspect` on the input names its faults.",
    ),
    "scans missing from the input": Measure(
        "scans",
        "Scans that gaps in the stamps imply.",
        higher_is_better=False, good=1, fair=10, is_scan_count=True,
        advice="The driver or the recorder dropped them: check its QoS and its disk.",
    ),
    "scans too slow for real time": Measure(
        "scans",
        "Scans that the nodes would skip, on this machine under this load.",
        higher_is_better=False, good=5, is_scan_count=True, is_timing=True, noise_floor=2,
        advice="To run live, use an idle machine or a GPU, or disable a stage.",
    ),
}  # fmt: skip

SCAN_MEASURE_NOTES = {
    "problems": "Faults that the scan's diagnostics report. 0 is good.",
    "label flicker (%)": "Surfaces whose class changed since the scan before. Lower is better.",
    "boxes": "Tracked boxes in the scan. A sudden fall may be a fault.",
    "track breaks": "Lost objects that come back under a new id. 0 is good.",
    "track gaps": "Tracks that continue after missing some scans. Lower is better.",
    "off the map (%)": "Structure in the scan that is not on the map. Lower is better.",
    "latency (ms)": "Time from the scan to its results. It should be under the scan period.",
    "wrong labels (%)": "Points whose class is not the true one. Lower is better.",
    "false or missed boxes": "Boxes with no true object, and true objects with no box. 0 is good.",
    "drift (m)": "Distance from the true position, with the first poses aligned. Lower is better.",
    "answered by only one run": "1 if only one run has labels, boxes or a pose for the scan.",
    "labels changed (%)": "Points whose class differs between A and B.",
    "obstacle points changed (%)": "Obstacle points that only one of A and B has.",
    "boxes in only one run": "Boxes with none of their class within 1 m in the other run.",
    "gap between poses (m)": "Distance between the positions of A and B.",
}


def find_measure(label: str) -> tuple[Measure, str] | None:
    """The measure of a figure's stored `label`, and its class of boxes, which may be empty."""
    class_name, _, key = ("", "", label) if label in MEASURES else label.rpartition(" ")
    return (MEASURES[key], class_name) if key in MEASURES else None


def get_display_name(label: str, measure: Measure) -> str:
    return label.removesuffix(f" ({measure.unit})")


class Figure(NamedTuple):
    label: str
    """As `summary.json` stores it."""
    measure: Measure
    value: float
    level: Level
    good_range: str
    """In words."""

    @property
    def name(self) -> str:
        return get_display_name(self.label, self.measure)

    def describe_value(self) -> str:
        unit = self.measure.unit
        unit = unit.removesuffix("s") if self.measure.is_scan_count and self.value == 1 else unit
        return f"{format_number(self.value)}{'' if unit == '%' else ' '}{unit}"


def rate_figures(values: Mapping[str, float], summary: Mapping[str, Any]) -> list[Figure]:
    """Rate those `values`, by label, that have a `Measure`. They are of the run of `summary`."""
    figures = []
    for label, value in values.items():
        if match := find_measure(label):
            measure, class_name = match
            level, good_range = _rate(measure, value, _get_threshold_scale(label, measure, summary))
            target_count = summary.get("scores", {}).get(class_name, {}).get("targets")
            if level == "bad" and class_name and 0 < (target_count or 0) < _MIN_TARGET_COUNT:
                level, good_range = "warning", f"{good_range} (true boxes: only {target_count})"
            figures.append(Figure(label, measure, value, level, good_range))
    return figures


def _get_threshold_scale(label: str, measure: Measure, summary: Mapping[str, Any]) -> float:
    if measure.is_scan_count:
        return float(summary.get("scans", 0) / 100)
    options = summary.get("settings", {})
    localizer = options.get("settings", {}).get("localizer") or {}
    if label == definitions.ATE.key and not (options.get("map_path") or localizer.get("map")):
        return float(max(1, summary.get("metres", 0) / _DRIFT_LENGTH))
    return 1.0


def _rate(measure: Measure, value: float, scale: float) -> tuple[Level, str]:
    if measure.good is None:
        return "", "higher" if measure.higher_is_better else "lower"
    sign, good = 1 if measure.higher_is_better else -1, measure.good * scale
    limit = f"{int(good)}" if measure.is_scan_count else f"{good:.3g}"
    good_range = limit if limit == "0" else f"{limit} or {'more' if sign > 0 else 'less'}"
    if sign * (value - good) >= 0:
        return "good", good_range
    is_fair = measure.fair is None or sign * (value - measure.fair * scale) >= 0
    return "warning" if is_fair else "bad", good_range
