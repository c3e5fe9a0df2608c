"""How the box metrics relate one class name to another."""

from __future__ import annotations

from typing import NamedTuple

from pt3_perception.core.classes import BOX_CLASS_ALIASES, get_look_alikes


class ClassRelations(NamedTuple):
    alias: str | None = None
    """The class that this one also counts as in AP, MOTA and IDF1."""
    look_alikes: tuple[str, ...] = ()
    """In those metrics, a detection of this class near a true box of these classes is ignored."""
    kitti_neighbor: str | None = None
    """KITTI's neighboring class: a detection that matches a true box of it is ignored."""
    nuscenes_alias: str | None = None
    """The nuScenes class that this one counts as in mAP and NDS."""
    match_distance: float = 1.0
    """Maximum meters, in x and y, between the centers of a true positive and its target."""


_RELATIONS = {
    "car": ClassRelations(
        look_alikes=("truck", "bus", "tram", "trailer", *get_look_alikes("car")),
        kitti_neighbor="van",
    ),
    "van": ClassRelations(alias=BOX_CLASS_ALIASES["van"], nuscenes_alias="car"),
    # The far end of a long vehicle is rarely observed, so its center is less certain.
    "truck": ClassRelations(
        look_alikes=("van", "tram", "trailer", *get_look_alikes("truck")), match_distance=2.0
    ),
    "bus": ClassRelations(alias=BOX_CLASS_ALIASES["bus"], match_distance=2.0),
    "pedestrian": ClassRelations(
        look_alikes=get_look_alikes("pedestrian"), kitti_neighbor="person_sitting"
    ),
    "cyclist": ClassRelations(look_alikes=get_look_alikes("cyclist"), nuscenes_alias="bicycle"),
}
_NO_RELATIONS = ClassRelations()


def get_relations(class_name: str) -> ClassRelations:
    return _RELATIONS.get(class_name, _NO_RELATIONS)
