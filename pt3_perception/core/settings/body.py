"""The setting `body`: boxes around the robot itself, whose returns are invalid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import field_validator, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from pt3_perception.core.settings.base import Settings

Bounds = tuple[float, float, float, float, float, float]
"""Min x, y, z, then max x, y, z, in meters."""
MAX_BOX_COUNT = 32


class BodyBox(Settings):
    """`{box: [6 numbers], frame: NAME}`, `{min: [x, y, z], max: [x, y, z]}`, or 6 numbers."""

    box: Bounds
    frame: str = ""
    """The TF frame that the box moves with. If empty, the base."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        value = _parse_if_text(value)
        if not isinstance(value, Mapping):
            return {"box": value}
        if "box" not in value and all(_is_list(value.get(key)) for key in ("min", "max")):
            others = {key: item for key, item in value.items() if key not in ("min", "max")}
            return {"box": [*value["min"], *value["max"]], **others}
        return value

    @field_validator("box")
    @classmethod
    def _validate_box(cls, box: Bounds) -> Bounds:
        return validate_bounds(box)

    @field_validator("frame")
    @classmethod
    def _strip_slash(cls, frame: str) -> str:
        return frame.lstrip("/")


def validate_bounds(bounds: Bounds) -> Bounds:
    if any(low >= high for low, high in zip(bounds, bounds[3:], strict=False)):
        raise ValueError(f"body requires min < max on each axis, got {bounds}")
    return bounds


def parse_body(value: Any) -> Bounds | tuple[BodyBox, ...] | None:
    """Validate one box or a list of boxes. Either may be quoted, since ROS parameters are flat."""
    value = _parse_if_text(value)
    if value is None or (hasattr(value, "__len__") and not len(value)):
        return None
    items = [value] if isinstance(value, Mapping | BodyBox) else value
    items = items.tolist() if hasattr(items, "tolist") else items
    if not _is_list(items):
        raise ValueError("body must be 6 numbers, or a list of boxes")
    if all(isinstance(item, int | float) or hasattr(item, "__float__") for item in items):
        if len(items) % 6:
            raise ValueError(f"body requires 6 numbers for each box, got {len(items)}")
        if len(items) == 6:
            return BodyBox.model_validate(items).box
        items = [items[start : start + 6] for start in range(0, len(items), 6)]
    if len(items) > MAX_BOX_COUNT:
        raise ValueError(f"body has {len(items)} boxes; the limit is {MAX_BOX_COUNT}")
    return tuple(map(BodyBox.model_validate, items))


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _parse_if_text(value: Any) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(value) if isinstance(value, str) else value
    except YAMLError as error:
        raise ValueError(f"a quoted body must be valid YAML, got {value!r}") from error
