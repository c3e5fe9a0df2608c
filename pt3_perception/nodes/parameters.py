"""A node's settings as ROS parameters, with their descriptions and ranges."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic.fields import FieldInfo
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node

from pt3_perception.core.settings.base import (
    get_field_bounds,
    make_unknown_setting_error,
    parse_settings,
)
from pt3_perception.core.settings.inputs import NodeSettings
from pt3_perception.core.settings.pipeline import (
    DYNAMIC_SETTINGS,
    RELOADED_SETTINGS,
    SETTINGS_BY_NODE,
    get_node_fields,
)


def read_node_parameters(node: Node, stage: str) -> tuple[dict[str, object], NodeSettings]:
    """The overrides of `stage`'s settings, and the `NodeSettings`, that `node` was started with.

    Raises InputError for a name that no node has. Another node's name is accepted, because a
    `/**` section passes every parameter to every node.
    """
    stage_fields, node_fields = get_node_fields(stage), NodeSettings.model_fields
    known_names = set(node_fields).union(*map(get_node_fields, SETTINGS_BY_NODE))
    for name in _get_overrides(node):
        if name not in known_names and not node.has_parameter(name) and "." not in name:
            raise make_unknown_setting_error(name, (*stage_fields, *node_fields))
    node_settings = parse_settings(NodeSettings, read_overrides(node, node_fields))
    return read_overrides(node, stage_fields), node_settings


def _get_overrides(node: Node) -> Any:
    return node._parameter_overrides  # noqa: SLF001 (rclpy has no public list of them)


def read_overrides(node: Node, fields: Mapping[str, FieldInfo]) -> dict[str, object]:
    """The values for `fields` from `node`'s command line and parameter files."""
    return to_setting_values(_get_overrides(node).values(), fields)


def to_setting_values(
    parameters: Iterable[Any],
    fields: Mapping[str, FieldInfo],
    old_values: Mapping[str, object] | None = None,
) -> dict[str, object]:
    """The values of those rclpy `parameters` that are in `fields`, with `array.array` as list.

    A parameter such as `min_score.car` sets one key of a mapping; `old_values` has the others.
    """
    values: dict[str, object] = {}
    for parameter in parameters:
        (name, _, key), value = parameter.name.partition("."), parameter.value
        if name in fields:
            value = value.tolist() if hasattr(value, "tolist") else value
            mapping = values.get(name, (old_values or {}).get(name))
            others = mapping if isinstance(mapping, dict) else {}
            values[name] = others | {key: value} if key else value
    return values


def declare_parameters(node: Node, fields: Mapping[str, FieldInfo]) -> None:
    """Typing is dynamic, so that `2` is accepted for `2.0` and a setting can be left unset."""
    for name, field in fields.items():
        description = " ".join((field.description or "").split())
        descriptor = ParameterDescriptor(
            description=description,
            read_only=name not in DYNAMIC_SETTINGS | RELOADED_SETTINGS,
            dynamic_typing=True,
        )
        if bounds := get_field_bounds(field):
            lower, upper = bounds.get("ge", bounds.get("gt", 0)), bounds.get("le", sys.maxsize)
            if field.annotation is int:
                descriptor.integer_range = [IntegerRange(from_value=lower, to_value=upper)]
            else:
                float_range = FloatingPointRange(from_value=float(lower), to_value=float(upper))
                descriptor.floating_point_range = [float_range]
        node.declare_parameter(name, None if field.default == () else field.default, descriptor)
        for key_name in _get_overrides(node):
            if key_name.startswith(f"{name}."):
                node.declare_parameter(key_name, None, descriptor)
