"""Config files. They are ROS parameter files, so one serves the nodes, `pt3` and Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.base import make_unknown_setting_error
from pt3_perception.core.settings.inputs import NodeSettings
from pt3_perception.core.settings.pipeline import (
    SETTINGS_BY_NODE,
    PipelineSettings,
    get_node_fields,
    parse_node_parameters,
)
from pt3_perception.io.config_namespaces import PARAMETERS_KEY, select_sections
from pt3_perception.io.text_files import open_text

T = TypeVar("T")
_WILDCARDS = ("*", "**")
_MAX_CHARACTERS, _MAX_DEPTH = 2**18, 32
_NODE_ONLY_PARAMETERS = ("use_sim_time", *NodeSettings.model_fields)


class _Constructor(SafeConstructor):
    """As in ROS, a value that looks like a date is a string."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_config(
    config: str | Path | Mapping[str, object] | None, namespace: str | None = None
) -> PipelineSettings:
    """Read a YAML file or an equivalent mapping. A section that is `false` disables its stage.

    `namespace` selects one robot's sections, and is required if there are several robots'.
    """
    if config is None or isinstance(config, Mapping):
        return _parse_config(config or {}, namespace)
    return read_yaml(config, lambda values: _parse_config(values, namespace))


def read_yaml(path: str | Path, parse: Callable[[Mapping[str, object]], T]) -> T:
    """Load a YAML mapping and pass it to `parse`. Any InputError includes `path`."""
    try:
        return parse(_load_mapping(path))
    except InputError as error:
        raise InputError(f"config {path}: {error}") from error


def _load_mapping(path: str | Path) -> Mapping[str, object]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        with open_text(Path(path).expanduser()) as file:
            text = file.read(_MAX_CHARACTERS + 1)
        values = (yaml.load(text) or {}) if len(text) <= _MAX_CHARACTERS else None
    except RecursionError:
        raise InputError(f"it is nested over {_MAX_DEPTH} levels deep") from None
    except Exception as error:  # a bad number or tag raises a built-in error, not YAMLError
        raise InputError(str(error)) from error
    if values is None:
        raise InputError(f"it has over {_MAX_CHARACTERS:,} characters")
    if not isinstance(values, Mapping):
        raise InputError(f"expected `name: value` lines, got a {type(values).__name__}")
    if next(islice(_iterate_depths(values, 0), _MAX_CHARACTERS, None), None):
        raise InputError(f"its aliases expand to over {_MAX_CHARACTERS:,} values")
    return values


def _iterate_depths(value: object, depth: int) -> Iterator[int]:
    """Yield the depth of each nested value. Raises InputError for deep or circular nesting."""
    if depth > _MAX_DEPTH:
        raise InputError(f"it is nested over {_MAX_DEPTH} levels deep")
    yield depth
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_depths(item, depth + 1)


def _parse_config(config: Mapping[str, object], namespace: str | None) -> PipelineSettings:
    nodes: dict[str, dict[str, object]] = {node: {} for node in SETTINGS_BY_NODE}
    disabled = set()
    # As in ROS, a later section overrides an earlier one.
    for key, section in select_sections(config, namespace):
        name = key.rpartition("/")[2]
        if name not in (*SETTINGS_BY_NODE, *_WILDCARDS):
            raise InputError(
                f"unknown section {key}: use {', '.join(SETTINGS_BY_NODE)}, or /** for all three"
            )
        if section is False:
            disabled.add(name)
            continue
        for setting, value in _parse_section(key, section).items():
            target_nodes = (
                [name]
                if name in SETTINGS_BY_NODE
                else [n for n in SETTINGS_BY_NODE if setting in get_node_fields(n)]
            )
            if not target_nodes:
                raise make_unknown_setting_error(
                    setting,
                    (
                        known_name
                        for node in SETTINGS_BY_NODE
                        for known_name in get_node_fields(node)
                    ),
                )
            for node in target_nodes:
                nodes[node][setting] = value
    if disabled >= nodes.keys() or disabled.intersection(_WILDCARDS):
        raise InputError("every stage is disabled: at least one section must not be false")
    return parse_node_parameters(
        {node: values for node, values in nodes.items() if node not in disabled}
    )


def _parse_section(key: object, section: Any) -> dict[str, object]:
    """Return a section's settings, without `ros__parameters` nesting or node-only parameters."""
    if isinstance(section, Mapping) and list(section) == [PARAMETERS_KEY]:
        section = section[PARAMETERS_KEY]
    if not isinstance(section, Mapping | None):
        raise InputError(f"section {key} must be `name: value` lines or false, got {section!r}")
    return {
        str(name): value
        for name, value in (section or {}).items()
        if name not in _NODE_ONLY_PARAMETERS
    }
