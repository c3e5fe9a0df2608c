"""`pt3 eval` on datasets: runs the networks on each sample, and scores by dataset and sensor."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import UNLABELED, Scores
from pt3_perception.core.scan import Scan
from pt3_perception.evaluation.metrics.box_summary import (
    BoxScorer,
    normalize_true_boxes,
    select_annotated_boxes,
)
from pt3_perception.evaluation.metrics.boxes import AveragePrecisionScorer
from pt3_perception.evaluation.metrics.definitions import MIOU
from pt3_perception.evaluation.metrics.differences import compare_aps, compare_ious
from pt3_perception.evaluation.metrics.labels import LabelScorer
from pt3_perception.evaluation.scorer import Scorer
from pt3_perception.evaluation.stress import Perturbation, perturb_scan
from pt3_perception.io.datasets.index import DatasetSample, to_box_list
from pt3_perception.io.datasets.label_sets import get_scored_labels
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.terrain.leveling import normalize_scan

OutputT = TypeVar("OutputT")
_log = logging.getLogger(__name__)


class Networks(NamedTuple):
    segmenter: Segmenter | None = None
    detector: Detector | None = None


_NO_NETWORKS = Networks()


class _Evaluation:
    """One network's scores on the scans of one dataset and sensor."""

    def __init__(self) -> None:
        self.places: list[str] = []  # of each scan
        self.refused_count = 0

    def _predict(
        self, network: Callable[[Scan], OutputT], sample: DatasetSample, scan: Scan
    ) -> OutputT | None:
        """The output for `sample`, which is counted; None if `network` refuses its `scan`."""
        self.places.append(sample.place)
        try:
            return network(scan)
        except InputError as error:
            _log.warning("%s is refused, and counts as all wrong: %s", sample.id, error)
            self.refused_count += 1
            return None


def _try_predict(network: Callable[[Scan], OutputT], scan: Scan) -> OutputT | None:
    try:
        return network(scan)
    except InputError:
        return None


class _SegmenterEvaluation(_Evaluation):
    """A segmenter's scores, and the mIoU lost to each perturbation."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self._segmenter, self.scorer = segmenter, Scorer({"labels"})
        # perturbation -> (before, after), both on the points that it keeps
        self._stress_scorers: dict[str, tuple[LabelScorer, LabelScorer]] = {}

    def _label(self, scan: Scan) -> PointLabels:
        return PointLabels.from_labels(self._segmenter(scan))

    def add(self, sample: DatasetSample, scan: Scan, perturbations: Sequence[Perturbation]) -> None:
        truth = PointLabels.from_true_ids(sample.read_labels(len(scan)), sample.label_set)
        labels = self._predict(self._label, sample, scan)
        self.scorer.add(
            ScanRecord(None, xyz=scan.xyz, labels=labels),
            ScanRecord(None, xyz=scan.xyz, labels=truth),
        )
        for name, perturbed, indices, *_ in perturbations:
            if name not in self._stress_scorers:
                groups = truth.class_names
                self._stress_scorers[name] = LabelScorer(groups), LabelScorer(groups)
            (before, after), true_ids = self._stress_scorers[name], truth.ids[indices]
            unlabeled = PointLabels(np.full(len(indices), UNLABELED, np.uint8), ())
            before.add(labels.select(indices) if labels else unlabeled, true_ids, perturbed.xyz)
            after.add(_try_predict(self._label, perturbed) or unlabeled, true_ids, perturbed.xyz)

    def compute_scores(self, baseline: _SegmenterEvaluation | None) -> Scores:
        scores = self.scorer.compute_scores()
        scores["mIoU lost"] = {
            name: ious[MIOU.key] - after.compute_overall_ious()[MIOU.key]
            for name, (before, after) in self._stress_scorers.items()
            if (ious := before.compute_overall_ious())
        }
        scores["scans with labels"] = {"scored": len(self.places), "refused": self.refused_count}
        if baseline and (before := baseline.scorer.label_scorer) and self.scorer.label_scorer:
            scores |= compare_ious(before, self.scorer.label_scorer, self.places)
        return scores


class _DetectorEvaluation(_Evaluation):
    """A detector's scores, and the AP of its first class lost to each perturbation."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self._detector, self.scorer = detector, BoxScorer(detector.metadata.classes)
        self._stress_class = detector.metadata.classes[0]
        self._stress_scorers: dict[str, AveragePrecisionScorer] = defaultdict(
            lambda: AveragePrecisionScorer(self._stress_class.lower())
        )

    def add(self, sample: DatasetSample, scan: Scan, perturbations: Sequence[Perturbation]) -> None:
        detector, area = self._detector, sample.area
        true_boxes = [box.with_point_count(scan.xyz) for box in sample.boxes or []]
        boxes = self._predict(
            lambda scan: detector.detect(normalize_scan(scan, detector.settings)), sample, scan
        )
        if boxes is None:
            self.scorer.add([], true_boxes, area)
        else:
            is_output: Array = boxes.score >= detector.thresholds[boxes.ids]
            candidates = to_box_list(boxes[~is_output])
            self.scorer.add(to_box_list(boxes[is_output]), true_boxes, area, candidates)
        true_boxes = normalize_true_boxes(true_boxes, area)
        for name, perturbed, _, perturbed_from_scan, hides_targets in perturbations:
            if not hides_targets:
                boxes = _try_predict(detector, perturbed)
                scan_from_perturbed = invert_transform(perturbed_from_scan)
                detections = to_box_list(boxes.transformed(scan_from_perturbed)) if boxes else []
                detections = select_annotated_boxes(detections, area)
                self._stress_scorers[name].add(detections, true_boxes, area)

    def compute_scores(self, baseline: _DetectorEvaluation | None) -> Scores:
        scores, ap_scorers = self.scorer.compute_scores(), self.scorer.ap_scorers
        if self._stress_class in scores:
            average_precision = ap_scorers[self._stress_class.lower()].average_precision
            scores[f"{self._stress_class}, AP lost"] = {
                name: average_precision - scorer.average_precision
                for name, scorer in self._stress_scorers.items()
            }
        scores["scans with boxes"] = {"scored": len(self.places), "refused": self.refused_count}
        if baseline:
            scores |= compare_aps(baseline.scorer.ap_scorers, ap_scorers, self.places)
        return scores


class _GroupKey(NamedTuple):
    title: str
    point_classes: tuple[str, ...] = ()
    """Scans are pooled if their label sets have the same classes."""


class _NetworksEvaluation:
    """The evaluations of a segmenter and a detector, for each group of scans."""

    def __init__(self, networks: Networks) -> None:
        self._networks = networks
        self.label_groups: dict[_GroupKey, _SegmenterEvaluation] = {}
        self.box_groups: dict[_GroupKey, _DetectorEvaluation] = {}

    def add(self, sample: DatasetSample, scan: Scan, perturbations: Sequence[Perturbation]) -> None:
        segmenter, detector = self._networks
        title = ", ".join((sample.dataset, sample.sensor, *sample.splits[:1]))
        if sample.labels and segmenter:
            key = _GroupKey(title, tuple(get_scored_labels(sample.label_set)))
            evaluation = self.label_groups.setdefault(key, _SegmenterEvaluation(segmenter))
            evaluation.add(sample, scan, perturbations)
        if sample.boxes is not None and detector:
            if (key := _GroupKey(title)) not in self.box_groups:
                self.box_groups[key] = _DetectorEvaluation(detector)
            self.box_groups[key].add(sample, scan, perturbations)


def score_networks(
    samples: Iterable[DatasetSample],
    networks: Networks,
    baseline: Networks = _NO_NETWORKS,
    *,
    stress: bool = False,
) -> Scores:
    """Each table is named "TABLE: DATASET, SENSOR". `stress` also scores perturbed scans.

    A network in `baseline` adds the tables of the change from it, with their intervals.
    """
    evaluation, baseline_evaluation = _NetworksEvaluation(networks), _NetworksEvaluation(baseline)
    for index, sample in enumerate(samples):
        if not (sample.labels and networks.segmenter) and (
            sample.boxes is None or not networks.detector
        ):
            continue
        scan = sample.read_scan()
        try:
            perturbations = list(perturb_scan(scan, np.random.default_rng(index))) if stress else []
        except InputError:  # it cannot be leveled, which the networks report
            perturbations = []
        try:
            evaluation.add(sample, scan, perturbations)
            baseline_evaluation.add(sample, scan, [])
        except InputError as error:
            raise InputError(f"{sample.id}: {error}") from error
    group_scores = [
        (title, group.compute_scores(baseline_evaluation.label_groups.get(key)))
        for title, (key, group) in zip(
            _make_titles(evaluation.label_groups), evaluation.label_groups.items(), strict=True
        )
    ] + [
        (key.title, group.compute_scores(baseline_evaluation.box_groups.get(key)))
        for key, group in evaluation.box_groups.items()
    ]
    if not group_scores:
        raise InputError("no scan has labels or boxes for an enabled network")
    return {
        f"{table}: {title}": row
        for title, scores in group_scores
        for table, row in scores.items()
        if row
    }


def _make_titles(keys: Iterable[_GroupKey]) -> list[str]:
    """The title of each group, which is numbered from its second label set on."""
    counts, titles = Counter[str](), []
    for title, _ in keys:
        counts[title] += 1
        titles.append(title if counts[title] == 1 else f"{title}, label set {counts[title]}")
    return titles
