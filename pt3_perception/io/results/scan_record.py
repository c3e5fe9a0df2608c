"""Per-scan predictions or ground truth, in the form in which runs are scored and compared."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import UNLABELED, Labels
from pt3_perception.io.datasets.boxed_area import ALL_AROUND, BoxedArea
from pt3_perception.io.datasets.index import Box, DatasetSample
from pt3_perception.io.datasets.label_sets import LabelSet, get_scored_labels, get_training_labels
from pt3_perception.io.results.scene import Scene
from pt3_perception.io.trajectories import Trajectory

# Vegetation and terrain are in neither set, since tall grass may be ground or an obstacle.
_PAVED_CLASSES = {"road", "sidewalk"}
_OBSTACLE_CLASSES = {"building", "pole", "vehicle", "person", "other"}


class PointLabels(NamedTuple):
    ids: Array
    """(N,) indices into `class_names`; 255 is unlabeled."""
    class_names: tuple[str, ...]
    confidence: Array | None = None
    ground: Array | None = None
    """(N,) mask. In the truth: the points that must be called ground, of road and sidewalk."""
    obstacles: Array | None = None
    """(N,) mask. In the truth: the points that must not be called ground."""
    moving: Array | None = None
    """(N,) mask."""

    @classmethod
    def from_labels(cls, labels: Labels) -> PointLabels:
        masks = labels.ground, labels.obstacles, labels.moving
        return cls(labels.ids, labels.class_names, labels.confidence, *masks)

    @classmethod
    def from_ids(
        cls, ids: Array, label_set: LabelSet, confidence: Array | None = None
    ) -> PointLabels:
        """Remap a dataset's raw `ids`, which must be below 65536, through `label_set`."""
        lookup_table = np.full(2**16, UNLABELED, np.uint8)
        for index, raw_ids in enumerate(label_set.values()):
            lookup_table[list(raw_ids)] = index
        return cls(lookup_table[ids], tuple(label_set), confidence)

    @classmethod
    def from_true_ids(cls, ids: Array, label_set: str | LabelSet | None) -> PointLabels:
        """Remap raw `ids` to the scored classes of `label_set`, with the true ground masks."""
        labels = cls.from_ids(ids, get_scored_labels(label_set))
        is_ground, is_obstacle = np.zeros((2, 2**16), bool)
        for group, raw_ids in get_training_labels(label_set).items():
            is_obstacle[list(raw_ids)] = set(group.lower().split("|")) <= _OBSTACLE_CLASSES
        for group, raw_ids in get_scored_labels(label_set).items():
            is_ground[list(raw_ids)] = set(group.lower().split("|")) <= _PAVED_CLASSES
        return labels._replace(ground=is_ground[ids], obstacles=is_obstacle[ids])

    def compute_checksum(self) -> int:
        """CRC-32 of the classes and masks. Confidence is left out, as it varies between devices."""
        checksum = zlib.crc32(repr(self.class_names).encode())
        for values in (self.ids, self.ground, self.obstacles, self.moving):
            checksum = zlib.crc32(b"" if values is None else values.tobytes(), checksum)
        return checksum

    def select(self, indices: Array) -> PointLabels:
        """The labels of the points at `indices`. An index of -1 gives an unlabeled point."""
        optional_values = (
            None if values is None else np.append(values, values.dtype.type(0))[indices]
            for values in (self.confidence, self.ground, self.obstacles, self.moving)
        )
        ids = np.append(self.ids, np.uint8(UNLABELED))[indices]
        return PointLabels(ids, self.class_names, *optional_values)


@dataclass(eq=False)
class ScanRecord:
    """Predictions or ground truth for one scan. Unavailable fields are None."""

    stamp_ns: int | None
    frame: str = ""
    xyz: Array | None = None
    labels: PointLabels | None = None
    boxes: list[Box] | None = None
    boxed_area: BoxedArea = ALL_AROUND
    pose: Array | None = None
    """4x4 `map_from_scan`."""
    odometry: Array | None = None
    """4x4 `odom_from_scan`. The odom frame is gravity-aligned and continuous."""
    state: str = ""
    map_overlap: float | None = None
    """Fraction of the scan's vertical surfaces that lie on the map."""
    is_used: bool = True
    problems: list[str] = field(default_factory=list)
    milliseconds: dict[str, float] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    """Metrics that need no ground truth, by name."""
    recorded_ns: int = 0
    """The receive time in the bag."""
    intensity: Array | None = None
    output: tuple[str, Array] | None = None
    """The frame in which boxes are published, if not the scan's, and 4x4 `output_from_scan`."""
    label_checksum: int | None = None
    """Of the labels in a run's files, whether or not it has clouds; 0.1.0 stored none."""
    has_unstored_labels: bool = False
    """The scan was labeled, in a run without clouds."""
    scene: Scene = field(default_factory=Scene)

    @property
    def is_labeled(self) -> bool:
        return self.labels is not None or self.has_unstored_labels


class RecordSource(NamedTuple):
    """A named source of per-scan labels or boxes, a trajectory, or both."""

    name: str
    stamps: Sequence[int | None] = ()
    """Of each entry, in ns, in the source's own order."""
    loaders: Iterable[Callable[[], ScanRecord]] = ()
    """For each entry, a function that returns its record. It can be iterated once."""
    trajectory: Trajectory | None = None
    samples: Sequence[DatasetSample] = ()
    """For a dataset: the sample of each entry."""
