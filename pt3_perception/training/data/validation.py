"""Selection and validation of a run's scans and crops, before its first step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from pt3_perception.core.classes import resolve_box_class
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.index import DatasetSample, ObjectCrop, read_index
from pt3_perception.io.datasets.label_sets import get_training_labels
from pt3_perception.training.data.samples import level_scan
from pt3_perception.training.recipe import Recipe

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)


def select_training_data(
    entries: list[DatasetSample], recipe: Recipe
) -> tuple[list[DatasetSample], list[ObjectCrop]]:
    """Return the scans and the crops that are not from a place in `recipe.leave_out`."""
    crops = read_index(recipe.crops, ObjectCrop) if recipe.crops else []
    places = {row.place for rows in (entries, crops) for row in rows}
    for place in set(recipe.leave_out) - places.union(*(entry.splits for entry in entries)):
        raise InputError(f"--leave-out: no scan or crop has place or split {place!r}")
    entries = [entry for entry in entries if not entry.is_from(recipe.leave_out)]
    errors = {
        index: f"the scan {entry.root / entry.scan} does not exist"
        for index, entry in enumerate(entries)
        if not (entry.root / entry.scan).is_file()
    }
    crops = [crop for crop in crops if crop.place not in recipe.leave_out]
    return skip_unusable_scans(entries, errors), crops


def skip_unusable_scans(scans: Sequence[T], errors: Mapping[int, str]) -> list[T]:
    """Return `scans` without the indices in `errors`, whose messages are logged and counted."""
    if errors and len(errors) == len(scans):
        raise InputError(f"no training scan is usable: {errors[0]}")
    for index in sorted(errors):
        _log.warning("skipped %s", errors[index])
    if errors:
        _log.warning("skipped %d of %d training scans", len(errors), len(scans))
    return [scan for index, scan in enumerate(scans) if index not in errors]


def read_usable(scans: Sequence[T], read: Callable[[T], R]) -> Iterator[tuple[T, R]]:
    """Yield each scan or object with `read` of it. An unusable one is logged and counted."""
    errors = {}
    for index, scan in enumerate(scans):
        try:
            yield scan, read(scan)
        except InputError as error:
            errors[index] = str(error)
    skip_unusable_scans(scans, errors)


def validate_labels(entries: list[DatasetSample], classes: Sequence[str]) -> None:
    """Raise InputError for a wrong label count, an unknown id, or no label among `classes`."""
    has_known_class = False
    for entry in (entry for entry in entries if entry.labels):
        ids_by_label = get_training_labels(entry.label_set)
        ids = _read_label_ids(entry)
        if unknown := sorted(ids.difference(*ids_by_label.values())):
            raise InputError(
                f"{entry.root / str(entry.labels)} has unknown ids: "
                f"{', '.join(map(str, unknown[:12]))}. List each under `classes` or `ignore` in "
                "the --config"
            )
        present = (
            names for names, label_ids in ids_by_label.items() if ids.intersection(label_ids)
        )
        has_known_class = has_known_class or any(
            name in classes for names in present for name in names.split("|")
        )
    if not has_known_class:
        raise InputError(f"no point of the training data is labeled {' or '.join(classes)}")


def _read_label_ids(entry: DatasetSample) -> set[int]:
    """Empty if the scan itself is unusable, since the sample cache then names and skips it."""
    try:
        labels = entry.read_labels(entry.count_points())
    except InputError as label_error:
        try:
            level_scan(entry)
        except InputError:
            return set()
        raise label_error from None
    return set(np.flatnonzero(np.bincount(labels)).tolist())


def validate_boxes(
    entries: list[DatasetSample], crops: list[ObjectCrop], classes: Sequence[str]
) -> None:
    """Raise InputError unless at least one box or crop has a class among `classes`."""
    names = {box.name for entry in entries for box in entry.boxes or []} | {
        crop.name for crop in crops
    }
    if not any(resolve_box_class(name, classes) in classes for name in names):
        raise InputError(
            f"the training data has no box of {' or '.join(classes)}. Name its classes with "
            f"--box-classes; they are: {', '.join(sorted(names)) or 'none'}"
        )
