"""The groups of settings that make up the pipeline and each node."""

from __future__ import annotations

from collections.abc import Mapping

from pydantic.fields import FieldInfo

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.base import Settings, make_unknown_setting_error, parse_settings
from pt3_perception.core.settings.inputs import FrameSettings, SensorSettings
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.settings.networks import (
    DetectorSettings,
    SegmenterSettings,
    TrackerSettings,
)


class PipelineSettings(Settings):
    segmenter: SegmenterSettings | None = SegmenterSettings()
    detector: DetectorSettings | None = DetectorSettings()
    tracker: TrackerSettings = TrackerSettings()
    localizer: LocalizerSettings | None = LocalizerSettings()
    frames: FrameSettings = FrameSettings()

    @property
    def stages(self) -> list[SensorSettings]:
        """The settings of each enabled stage."""
        return [stage for stage in (self.segmenter, self.detector, self.localizer) if stage]

    @property
    def body_frames(self) -> list[str]:
        """The TF frames that any stage's `body` boxes are attached to."""
        return sorted({box.frame for stage in self.stages for box in stage.body_boxes} - {""})


SETTINGS_BY_NODE: dict[str, dict[str, type[Settings]]] = {
    "segmenter": {"segmenter": SegmenterSettings, "frames": FrameSettings},
    "detector": {"detector": DetectorSettings, "tracker": TrackerSettings, "frames": FrameSettings},
    "localizer": {"localizer": LocalizerSettings, "frames": FrameSettings},
}
"""The groups of `PipelineSettings` that make up each node's parameters."""


DYNAMIC_SETTINGS = frozenset({
    *("sensor_height", "up", "use_intensity", "body", "obstacle_height", "min_score"),
    *("start_score", "max_unseen", "min_overlap", "max_uncertainty", "deskew"),
    "max_obstacle_height",
})  # fmt: skip
"""The settings that can be changed at run time, between two scans."""
RELOADED_SETTINGS = frozenset({"map", "weights"})
"""The settings that can also be changed at run time, by loading their stage again."""


def get_node_fields(node: str) -> dict[str, FieldInfo]:
    return {
        name: field
        for settings_class in SETTINGS_BY_NODE[node].values()
        for name, field in settings_class.model_fields.items()
    }


def parse_node_parameters(nodes: Mapping[str, Mapping[str, object]]) -> PipelineSettings:
    """Build settings from each node's flat parameters. A node not in `nodes` is disabled."""
    groups: dict[str, dict[str, object]] = {}
    settings_classes: dict[str, type[Settings]] = {}
    for node, values in nodes.items():
        for name in values.keys() - get_node_fields(node).keys():
            raise InputError(
                f"{node}: {make_unknown_setting_error(str(name), get_node_fields(node))}"
            )
        settings_classes |= SETTINGS_BY_NODE[node]
        for group, settings_class in SETTINGS_BY_NODE[node].items():
            group_values = groups.setdefault(group, {})
            for name in values.keys() & settings_class.model_fields.keys():
                if group_values.setdefault(name, values[name]) != values[name]:
                    raise InputError(f"{name} must be the same for every node")
    parsed = {
        group: parse_settings(settings_classes[group], values) for group, values in groups.items()
    }
    return PipelineSettings.model_validate(dict.fromkeys(SETTINGS_BY_NODE) | parsed)
