"""The metrics that summarize a run against the truth, and that `pt3 compare` checks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from pt3_perception.core.results import Scores


class Unit(Enum):
    FRACTION = auto()
    PERCENT = auto()
    METERS = auto()


@dataclass(frozen=True)
class Metric:
    """A value at `scores[table][key]`. Results store both keys, so neither may change."""

    table: str
    key: str
    unit: Unit
    higher_is_better: bool
    class_name: str = ""
    """The class of boxes that it scores; empty if it covers all classes."""

    @property
    def label(self) -> str:
        """For display, and as a column of a fleet's table."""
        return f"{self.class_name} {self.key}" if self.class_name else self.key

    def bind_class(self, class_name: str) -> Metric:
        """This metric for one class, whose name replaces the `{}` in `table`."""
        return replace(self, table=self.table.format(class_name), class_name=class_name)

    def compute_loss(self, before: float, after: float) -> float:
        """How much worse `after` is, in meters or percentage points; negative if it is better."""
        loss = before - after if self.higher_is_better else after - before
        return 100 * loss if self.unit is Unit.FRACTION else loss


MIOU = Metric("labels", "mIoU", Unit.PERCENT, higher_is_better=True)
FALSE_OBSTACLES = Metric("ground", "false obstacles (%)", Unit.PERCENT, higher_is_better=False)
FALSE_GROUND = Metric("ground", "false ground (%)", Unit.PERCENT, higher_is_better=False)
AP = Metric("{}", "AP", Unit.FRACTION, higher_is_better=True)
MOTA = Metric("{} tracks", "MOTA", Unit.FRACTION, higher_is_better=True)
IDF1 = Metric("{} tracks", "IDF1", Unit.FRACTION, higher_is_better=True)
NDS = Metric("nuScenes' scores", "NDS", Unit.FRACTION, higher_is_better=True)
ATE = Metric("poses", "ATE (m)", Unit.METERS, higher_is_better=False)
TRACKED = Metric("poses", "tracked (%)", Unit.PERCENT, higher_is_better=True)

POINT_CONFUSION_TABLE, BOX_CONFUSION_TABLE = "{} points are called", "{} boxes are called"
"""A confusion matrix has a table for each true class, of counts by predicted class."""
NO_CLASS = "(none)"
"""In a confusion matrix: no prediction, or no true box, of any of its classes."""


def select_headline_metrics(scores: Scores) -> dict[Metric, float]:
    """The value of each metric above that `scores` has; those of boxes once per class."""
    class_names = [table for table, row in scores.items() if AP.key in row]
    per_class = [metric.bind_class(name) for name in class_names for metric in (AP, MOTA, IDF1)]
    return {
        metric: scores[metric.table][metric.key]
        for metric in (MIOU, FALSE_OBSTACLES, FALSE_GROUND, *per_class, NDS, ATE, TRACKED)
        if metric.key in scores.get(metric.table, ())
    }
