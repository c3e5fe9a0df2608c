"""The classes of the default weights and of the simulator, and their aliases in datasets."""

from collections.abc import Sequence

POINT_CLASSES = (
    "road",
    "sidewalk",
    "terrain",
    "vegetation",
    "building",
    "pole",
    "vehicle",
    "person",
    "other",
)
GROUND_CLASSES = ("road", "sidewalk", "terrain")
MOVABLE_CLASSES = ("vehicle", "person")
BOX_CLASSES = ("car", "truck", "pedestrian", "cyclist")
BACKGROUND = "background"

_SHARED_POINT_CLASS_ALIASES = {
    **dict.fromkeys(("car", "truck", "bus"), "vehicle"),
    **dict.fromkeys(("pedestrian", "bicycle", "motorcycle"), "person"),
}
POINT_CLASS_ALIASES = _SHARED_POINT_CLASS_ALIASES | {
    "driveable_surface": "road",
    "manmade": "building",
    **dict.fromkeys(("trailer", "construction_vehicle"), "vehicle"),
}
"""The default point class of each nuScenes point class, for scores and colors."""
POINT_CLASS_BY_BOX_CLASS = _SHARED_POINT_CLASS_ALIASES | {
    **dict.fromkeys(("van", "tram"), "vehicle"),
    **dict.fromkeys(("person_sitting", "cyclist"), "person"),
}
"""The default point class of the points in a box of each class."""
BOX_CLASS_ALIASES = {name: name for name in BOX_CLASSES} | {"van": "car", "bus": "truck"}
"""The default box class of each dataset box class that has one."""
BOX_LOOK_ALIKES = {
    "bicycle": ("cyclist",),
    "motorcycle": ("cyclist",),
    "person_sitting": ("pedestrian",),
    "misc": ("car", "truck"),
}
"""The default box classes for which each dataset box class is neither a positive nor a negative."""
KNOWN_BOX_CLASSES = frozenset((*POINT_CLASS_BY_BOX_CLASS, *BOX_LOOK_ALIKES, "trailer"))


def resolve_box_class(name: str, classes: Sequence[str]) -> str:
    """Return the one of `classes` that `name` or else its alias spells, in any letter case.

    If there is none, return the default box class of `name`, or else `name`.
    """
    spellings = {class_name.lower(): class_name for class_name in classes}
    alias = BOX_CLASS_ALIASES.get(name.lower(), name)
    return name if name in classes else spellings.get(name.lower(), spellings.get(alias, alias))


def normalize_box_class(name: str) -> str:
    """Return `name` in lower case if it is one of the box classes above, and otherwise as it is."""
    return name.lower() if name.lower() in KNOWN_BOX_CLASSES else name


def get_look_alikes(name: str) -> tuple[str, ...]:
    """Return the dataset box classes that resemble the default box class `name`."""
    return tuple(other for other, names in BOX_LOOK_ALIKES.items() if name in names)
