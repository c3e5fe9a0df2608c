"""All the box metrics, accumulated scan by scan."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pt3_perception.core.classes import BOX_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.box_confusion import BoxConfusion
from pt3_perception.evaluation.metrics.boxes import AveragePrecisionScorer, match_boxes
from pt3_perception.evaluation.metrics.definitions import AP, MOTA, NDS
from pt3_perception.evaluation.metrics.kitti import IOU_THRESHOLDS, KittiScorer
from pt3_perception.evaluation.metrics.nuscenes import NuScenesScorer
from pt3_perception.evaluation.metrics.tracks import TrackScorer
from pt3_perception.io.datasets.boxed_area import BoxedArea
from pt3_perception.io.datasets.index import Box
from pt3_perception.report.frames import BoxMatches


def require_known_box_class(true_names: Collection[str], class_names: Collection[str]) -> None:
    """Raise InputError if the truth has boxes, but none that counts as one of `class_names`."""
    known_names = {name.lower() for name in class_names}
    if true_names and not any(_is_among(name.lower(), known_names) for name in true_names):
        raise InputError(
            f"the truth has none of the box classes {', '.join(sorted(class_names))}. "
            f"Its classes are: {', '.join(sorted(true_names))}"
        )


def _is_among(name: str, names: Collection[str]) -> bool:
    return name in names or get_relations(name).alias in names


class BoxScorer:
    """AP, its curves, MOTA, IDF1 and KITTI's AP per class, and the metrics over all classes.

    Class names are compared, and reported, in lower case unless `class_names` spells them.
    """

    def __init__(self, class_names: Sequence[str] = ()) -> None:
        """`class_names` are those that the system can predict; if empty, any that occur."""
        self._spellings = {name.lower(): name for name in class_names}
        self.ap_scorers: dict[str, AveragePrecisionScorer] = {}
        self._curve_scorers: dict[str, AveragePrecisionScorer] = {}
        self.track_scorers: dict[str, TrackScorer] = {}
        self._kitti_scorers = {name: KittiScorer(name) for name in IOU_THRESHOLDS}
        self._nuscenes_scorer, self._confusion = NuScenesScorer(), BoxConfusion()
        self._is_nuscenes, self._has_track_ids = False, True
        self._scan_count = 0
        self._true_names, self._predicted_names = set[str](), set[str]()

    def add(
        self,
        detections: Sequence[Box],
        truth: Sequence[Box],
        area: BoxedArea,
        candidates: Sequence[Box] = (),
    ) -> int:
        """Add one scan, labeled in `area`. Returns its count of false positives and negatives.

        `candidates` are detections below the score thresholds, which only extend the curves.
        """
        self._true_names.update(box.name for box in truth)
        self._predicted_names.update(box.name for box in detections)
        detections, candidates = (
            select_annotated_boxes(boxes, area) for boxes in (detections, candidates)
        )
        truth = normalize_true_boxes(truth, area)
        self._add_classes((*detections, *candidates, *truth))
        self._has_track_ids &= all(box.track is not None for box in (*detections, *truth))
        self._is_nuscenes |= any(box.attribute is not None for box in truth)
        self._scan_count += 1
        for track_scorer in self.track_scorers.values() if self._has_track_ids else ():
            track_scorer.add(detections, truth, area)
        for kitti_scorer in self._kitti_scorers.values():
            kitti_scorer.add(detections, [box for box in truth if box.difficulty])
        for curve_scorer in self._curve_scorers.values():
            curve_scorer.add([*detections, *candidates], truth, area)
        self._nuscenes_scorer.add(detections, truth, area)
        self._confusion.add(detections, truth, area)
        return sum(scorer.add(detections, truth, area) for scorer in self.ap_scorers.values())

    def find_matches(
        self, detections: Sequence[Box], truth: Sequence[Box], area: BoxedArea
    ) -> BoxMatches:
        """Whether AP matches each box of a scan that was added; None for those that it ignores."""
        detections, truth = list(map(_to_lower_case, detections)), normalize_true_boxes(truth, area)
        annotated = select_annotated_boxes(detections, area)
        detection_results, true_results = dict[int, bool](), dict[int, bool]()  # by id() of a box
        for name in self.ap_scorers:
            matches, targets = match_boxes(name, annotated, truth, area)
            detection_results |= {id(box): target is not None for box, target in matches}
            matched_ids = {id(target) for _, target in matches}
            true_results |= {id(target): id(target) in matched_ids for target in targets}
        return BoxMatches(
            [detection_results.get(id(box)) for box in detections],
            [true_results.get(id(box)) for box in truth],
        )

    def _add_classes(self, boxes: Sequence[Box]) -> None:
        for box in boxes:
            alias = get_relations(box.name).alias
            name = alias if alias and box.name not in self._spellings else box.name
            if name not in self.ap_scorers and name in (self._spellings or [name]):
                self.ap_scorers[name] = AveragePrecisionScorer(name, self._scan_count)
                self._curve_scorers[name] = AveragePrecisionScorer(name)
                self.track_scorers[name] = TrackScorer(name)

    def require_known_class(self) -> None:
        """Raise InputError if no true box has a class that the system is known to predict."""
        class_names = self._spellings.values() or {*BOX_CLASSES, *self._predicted_names}
        require_known_box_class(self._true_names, class_names)

    def compute_scores(self) -> Scores:
        scores: Scores = {}
        for name, ap_scorer in sorted(self.ap_scorers.items()):
            if not ap_scorer.target_count:
                continue
            title = self._spellings.get(name, name)
            scores[AP.bind_class(title).table] = ap_scorer.compute_scores()
            scores[f"{title}, recall by range"] = ap_scorer.compute_recall_by_range()
            curves = self._curve_scorers[name].compute_curves()
            scores |= {f"{title}, {curve}": row for curve, row in curves.items()}
            if self._has_track_ids:
                scores[MOTA.bind_class(title).table] = self.track_scorers[name].compute_scores()
            if name in self._kitti_scorers:
                scores[f"{title}, KITTI's AP"] = self._kitti_scorers[name].compute_scores()
        scores[NDS.table] = self._nuscenes_scorer.compute_scores(all_classes=self._is_nuscenes)
        if any(scores.values()):
            scores |= self._confusion.compute_scores()
        return {table: row for table, row in scores.items() if row}


def _to_lower_case(box: Box) -> Box:
    return box if box.name.islower() else box.model_copy(update={"name": box.name.lower()})


def _is_annotated(box: Box, area: BoxedArea) -> bool:
    return area.classes is None or _is_among(box.name, [name.lower() for name in area.classes])


def select_annotated_boxes(detections: Sequence[Box], area: BoxedArea) -> list[Box]:
    """The `detections` of the classes that `area` annotates, with names in lower case."""
    return [box for box in map(_to_lower_case, detections) if _is_annotated(box, area)]


def normalize_true_boxes(truth: Sequence[Box], area: BoxedArea) -> list[Box]:
    """`truth` with names in lower case. A box of a class that `area` omits is made no target."""
    return [
        box if _is_annotated(box, area) else box.model_copy(update={"points": 0})
        for box in map(_to_lower_case, truth)
    ]
