"""Write config/default.yaml and docs/settings.md from the settings' declarations."""

import json
from pathlib import Path

from pydantic.fields import FieldInfo

from pt3_perception.core.settings.base import get_field_bounds
from pt3_perception.core.settings.inputs import FrameSettings, NodeSettings, SensorSettings
from pt3_perception.core.settings.pipeline import (
    DYNAMIC_SETTINGS,
    RELOADED_SETTINGS,
    SETTINGS_BY_NODE,
    get_node_fields,
)

ROOT = Path(__file__).parents[1]
SHARED_FIELDS = SensorSettings.model_fields | FrameSettings.model_fields | NodeSettings.model_fields
SECTIONS = {"/**": SHARED_FIELDS} | {
    f"/**/{node}": {
        name: field for name, field in get_node_fields(node).items() if name not in SHARED_FIELDS
    }
    for node in SETTINGS_BY_NODE
}
INTRODUCTION = """# Settings

<!-- Written by `make reference`. -->

Each setting is a ROS parameter, a line in a config file and a keyword of `load`. A config file is a
ROS parameter file: copy [config/default.yaml](../config/default.yaml) and pass it as `config:=` to
a launch file, as `--config` to `pt3`, or to `Pipeline.load`. A later section overrides an earlier
one. A misspelled name or a value out of range is an error. A running node takes new
values for those marked †, from `ros2 param set`; the rest are read once.

For `pt3` and Python alone, `ros__parameters` may be left out, and `false` disables a stage:

```yaml
detector:
  min_score: 0.4
localizer: false
```

`threads`, `autostart`, `find_points` and `reliability` are for nodes only. A list in a ROS
parameter file must hold one type, so write `[0.0, 0.0, -1.0]`.
"""


def format_range(field: FieldInfo) -> str:
    operators = {"gt": ">", "ge": "≥", "le": "≤"}
    return ", ".join(f"{operators[key]} {value}" for key, value in get_field_bounds(field).items())


def format_description(field: FieldInfo) -> str:
    return " ".join(str(field.description).split())


def render_config() -> str:
    lines = ["# Every setting at its default. Written by `make reference`: edit a copy."]
    for section, fields in SECTIONS.items():
        lines += ["", f"{section}:", "  ros__parameters:"]
        for name, field in fields.items():
            line = (
                f"# {name}:"
                if field.default in (None, "", ())
                else f"{name}: {json.dumps(field.default)}"
            )
            lines += [f"    # {format_description(field)}", f"    {line}"]
    return "\n".join(lines) + "\n"


def render_settings_page() -> str:
    lines = [INTRODUCTION.rstrip()]
    for section, fields in SECTIONS.items():
        title = "Every node" if fields is SHARED_FIELDS else section.rpartition("/")[2].capitalize()
        lines += [
            "",
            f"## {title}",
            "",
            "| name | default | range | description |",
            "|---|---|---|---|",
        ]
        for name, field in fields.items():
            default = (
                "unset" if field.default in (None, "", ()) else f"`{json.dumps(field.default)}`"
            )
            cells = (
                f"`{name}`" + " †" * (name in DYNAMIC_SETTINGS | RELOADED_SETTINGS),
                default,
                format_range(field),
                format_description(field),
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


FILES = {
    ROOT / "config/default.yaml": render_config,
    ROOT / "docs/settings.md": render_settings_page,
}

if __name__ == "__main__":
    for path, render in FILES.items():
        path.write_text(render(), encoding="utf-8")
