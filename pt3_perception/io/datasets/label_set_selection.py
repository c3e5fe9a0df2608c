"""Which label set says what a sample's label ids mean: the data's, the user's or the weights'."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence

import numpy as np
from pydantic import TypeAdapter

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.files import translate_read_errors
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.datasets.label_sets import NO_LABEL_ID, LabelSet

LABEL_SET_FILE = "label_set.json"
"""In a dataset's directory: the ids of each class name, with the ignored ids under ""."""
_log = logging.getLogger(__name__)


def set_directory_label_set(sample: DatasetSample, assumed_name: str) -> None:
    """Give `sample` the label set in its root's `LABEL_SET_FILE`, or else `assumed_name`."""
    if not (path := sample.root / LABEL_SET_FILE).exists():
        sample.label_set, sample.is_label_set_assumed = assumed_name, True
        return
    with translate_read_errors(path):
        label_set = TypeAdapter(LabelSet).validate_python(json.loads(path.read_bytes()))
    sample.label_set = _ignore_minus_one(label_set)


def _ignore_minus_one(label_set: LabelSet) -> LabelSet:
    """Return `label_set` with uint16 ids, and with -1 ignored unless a class has it."""
    label_set = {name: tuple(i % 2**16 for i in ids) for name, ids in label_set.items()}
    if not any(NO_LABEL_ID in ids for ids in label_set.values()):
        label_set[""] = (*label_set.get("", ()), NO_LABEL_ID)
    return label_set


def _declares_label_set(sample: DatasetSample) -> bool:
    return bool(sample.label_set) and not sample.is_label_set_assumed


def apply_default_label_set(samples: Sequence[DatasetSample], label_set: str | LabelSet) -> None:
    """Set `label_set` where the data does not define its ids."""
    for sample in samples:
        if not _declares_label_set(sample):
            sample.label_set = label_set


def apply_user_classes(samples: Sequence[DatasetSample], classes: LabelSet) -> None:
    """Set a training config's `classes` on the samples whose ids they describe.

    Those are the samples that declare no label set. If there are none, `classes` replaces the one
    label set of the real samples. Simulated samples keep theirs beside any real data.
    """
    labeled = [sample for sample in samples if sample.labels]
    targets = [sample for sample in labeled if not _declares_label_set(sample)]
    if not targets:
        targets = [sample for sample in labeled if not sample.is_simulated] or labeled
        if len(names := _name_label_sets(targets)) > 1:
            raise InputError(
                f"`classes` gives the ids of one label set, but the data declares "
                f"{', '.join(names)}: remove `label_set` from the rows that `classes` describes"
            )
    target_ids = set(map(id, targets))
    if others := [sample for sample in labeled if id(sample) not in target_ids]:
        _log.warning(
            "`classes` gives the ids of %d scans; the other %d keep their label_set (%s)",
            *(len(targets), len(others), ", ".join(_name_label_sets(others))),
        )
    for sample in targets:
        sample.label_set = classes


def apply_trained_label_ids(samples: Sequence[DatasetSample], label_ids: LabelSet) -> None:
    """Set the `label_ids` that weights were trained with, on the samples that they describe.

    A declared label set is replaced as training replaced it: only if the weights have classes of
    their own, which it cannot score, and `label_ids` lists every id of its first scan.
    """
    apply_default_label_set(samples, label_ids)
    if {*label_ids} <= {*POINT_CLASSES, ""}:
        return
    labeled = [sample for sample in samples if sample.labels and isinstance(sample.label_set, str)]
    for name in _name_label_sets(labeled):
        group = [sample for sample in labeled if sample.label_set == name]
        ids = np.unique(group[0].read_labels(group[0].count_points()))
        if not set(ids.tolist()).difference([NO_LABEL_ID], *label_ids.values()):
            _log.warning(
                "the weights' own label ids replace label_set %s; to keep it, give --label-set %s",
                *(name, name),
            )
            for sample in group:
                sample.label_set = label_ids


def _name_label_sets(samples: Sequence[DatasetSample]) -> list[str]:
    return sorted({str(sample.label_set) for sample in samples})
