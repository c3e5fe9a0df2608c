"""A run's weights, settings and options, as its report names them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pt3_perception.core.settings.pipeline import PipelineSettings

_OPTION_NAMES = {"map_path": "--map", "topic": "--topic", "imu": "--imu", "odom": "--odom"}
_NOT_RECORDED = "not recorded"


def _flatten_sections(sections: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, settings in sections.items():
        values[section] = "on" if settings else "off"
        values |= {f"{section}.{name}": value for name, value in (settings or {}).items()}
    return values


def list_settings(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting as `section.name`, and each option. Empty for a run of 0.1.0, or for topics."""
    if not (options := summary.get("settings")):
        return {}
    values = {name: options.get(key) for key, name in _OPTION_NAMES.items()}
    values["--no-clouds"] = None if options.get("records_clouds", True) else True
    return values | _flatten_sections(options["settings"])


def format_value(value: object) -> str:
    if value is None or value == "":
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe_setup(summary: Mapping[str, Any]) -> dict[str, str]:
    """Each stage's weights, the settings that are not at their defaults, and the inputs."""
    description = dict(summary.get("stages", {}))
    defaults = _flatten_sections(PipelineSettings().model_dump(mode="json"))
    settings = list_settings(summary)
    changes = [
        f"{name}: {format_value(value)}"
        for name, value in settings.items()
        if value != defaults.get(name)
    ]
    description["settings"] = "; ".join(changes) or ("the defaults" if settings else _NOT_RECORDED)
    if summary.get("motion_inputs"):
        description["motion inputs"] = ", ".join(summary["motion_inputs"])
    return description


def find_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The text in each of two summaries, of whatever differs in how their runs were made."""
    values: list[dict[str, Any]] = [
        {"pt3 version": summary["version"], "input": summary["path"]}
        | {f"{stage} runs": text for stage, text in summary["stages"].items()}
        for summary in (a, b)
    ]
    settings = list_settings(a), list_settings(b)
    if all(settings):
        values = [own | more for own, more in zip(values, settings, strict=True)]
    disabled = {name for own in values for name, value in own.items() if value == "off"}
    differences = {
        name: (format_value(values[0].get(name)), format_value(values[1].get(name)))
        for name in values[0] | values[1]
        if values[0].get(name) != values[1].get(name)
        and ("." not in name or name.partition(".")[0] not in disabled)
    }
    if not all(settings):
        text_a, text_b = ("recorded" if own else _NOT_RECORDED for own in settings)
        differences["settings"] = text_a, text_b
    return differences
