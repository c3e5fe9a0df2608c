"""Mappings from class names to each dataset's label ids. `a|b` marks ids of either class."""

from __future__ import annotations

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import UNLABELED

LabelSet = dict[str, tuple[int, ...]]
NO_LABEL_ID = 2**16 - 1
"""The id that a label of -1 is read as."""

_SCORED_LABEL_SETS: dict[str, LabelSet] = {
    "pt3": {name: (index,) for index, name in enumerate(POINT_CLASSES)},
    "semantickitti": {
        "road": (40, 44, 47, 60, 61),  # 45, 47, 61, 90 and 91 are only in its labeling tool
        "sidewalk": (45, 48),
        "terrain": (72,),
        "vegetation": (70, 71),
        "building": (50, 51, 52),
        "pole": (80, 81),
        "vehicle": (10, 13, 16, 18, 20, 252, 256, 257, 258, 259),
        "person": (11, 15, 30, 31, 32, 253, 254, 255),
    },
    "pandaset": {
        "road": (7, 8, 9, 10),
        "sidewalk": (11,),
        "vegetation": (5,),
        "building": (41,),
        "vehicle": (13, 14, 15, 16, 17, 19, 20, 22, 23),
        "person": (18, 24, 25, 26, 30, 31),
    },
    "nuscenes-11": {
        "road": (0,),
        "sidewalk": (1,),
        "building|pole": (2,),
        "vegetation|terrain": (4,),
        "vehicle": (7, 8, 9),
        "person": (5, 6),
    },
    "nuscenes": {
        "road": (24,),
        "sidewalk": (26,),
        "building|pole": (28,),
        "vegetation|terrain": (27, 30),
        "vehicle": (15, 16, 17, 18, 19, 20, 22, 23),
        "person": (2, 3, 4, 6, 14, 21),
    },
    "ika-11": {
        "road": (0,),
        "sidewalk": (1,),
        "building": (2,),
        "pole": (3,),
        "vegetation|terrain": (4,),
        "vehicle": (7, 8, 9),
        "person": (5, 6),
    },
    "rellis3d": {
        "road": (10,),
        "road|sidewalk": (23,),
        "terrain": (1, 33),
        "vegetation|terrain": (3,),
        "vegetation": (4, 19),
        "building": (12, 18),
        "pole": (5,),
        "vehicle": (8,),
        "person": (17,),
    },
    "kitti360": {
        "road": (7, 9),
        "sidewalk": (8,),
        "terrain": (22,),
        "vegetation": (21,),
        "building": (11, 12, 13, 34, 35),
        "pole": (17, 18, 19, 20, 37, 38),
        "vehicle": (26, 27, 28, 29, 30, 31),
    },
    "mcd": {
        "road|sidewalk": (6, 10, 13, 16, 18),
        "vegetation|terrain": (24, 25),
        "building": (2, 7),
        "pole": (15, 22),
        "vehicle": (26, 27, 28),
        "person": (1, 14),
    },
}
# Merged over the scored sets for training. An id in both tables takes its class from this one,
# and the loss ignores the ids under the empty name.
_TRAINING_OVERRIDES: dict[str, LabelSet] = {
    "pt3": {"": (UNLABELED, NO_LABEL_ID)},
    "semantickitti": {
        "other": (90, 91, 99),
        "road|sidewalk|terrain": (49,),
        "": (0, 1, NO_LABEL_ID),
    },
    "pandaset": {"": (0, 1, 2, 3, 4, 6, 12, 21, 27, 28, 29, *range(32, 41), 42)},
    "nuscenes-11": {"other|building": (3,), "": (10,)},
    "nuscenes": {
        "terrain": (27,),
        "vegetation": (30,),
        "other": (1, 10, 11, 12),
        "other|building": (9,),
        "road|sidewalk|terrain": (25,),
        "": (0, 5, 7, 8, 13, 29, 31),
    },
    "ika-11": {"": (10,)},
    "rellis3d": {"": (0, 6, 7, 9, 15, 27, 31, 34)},
    "kitti360": {
        "person": (24, 25, 32, 33),
        "other": (39, 40, 41),
        "road|sidewalk|terrain": (6,),
        "": (0, 1, 2, 3, 4, 5, 10, 14, 15, 16, 23, 36, 42, 43, 44, 65535),
    },
    "mcd": {
        "vegetation": (24,),  # tree trunks
        "other": (3, 8, 21, 23),
        "other|building": (0, 5, 17, 20),
        "other|pole": (9,),
        "": (4, 11, 12, 19),
    },
}


def get_scored_labels(name: str | LabelSet | None) -> LabelSet:
    """Return the built-in label set `name`, or a user's mapping without its ignored ids."""
    if isinstance(name, dict):
        return {names: ids for names, ids in name.items() if names}
    if name not in _SCORED_LABEL_SETS:
        raise InputError(
            f"unknown label_set {name!r}; expected one of {', '.join(_SCORED_LABEL_SETS)}"
        )
    return _SCORED_LABEL_SETS[name]


def get_training_labels(name: str | LabelSet | None) -> LabelSet:
    """Return the built-in label set `name` with its training-only ids, or a user's mapping."""
    return (
        name if isinstance(name, dict) else get_scored_labels(name) | _TRAINING_OVERRIDES[str(name)]
    )
