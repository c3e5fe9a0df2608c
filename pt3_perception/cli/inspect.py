"""`pt3 inspect`."""

from __future__ import annotations

import json
import re
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from pt3_perception.cli.terminal import PositiveInt


def inspect(input: str, /, *, topic: str | None = None, scans: PositiveInt = 20) -> None:  # noqa: A002
    """Print a sensor's properties and the faults in its data, as a valid config file.

    Args:
        input: A bag, a cloud file, a directory of them, or a live topic such as /points.
        topic: The bag's cloud topic, if it has several.
        scans: How many scans to inspect.
    """
    from pt3_perception.io.recording import open_recording
    from pt3_perception.io.ros.motion_buffer import MotionBuffer

    if not Path(input).exists() and re.fullmatch(r"(/[A-Za-z_]\w*)+", input) and find_spec("rclpy"):
        from pt3_perception.nodes.live_scans import receive_scans

        clouds, tf = receive_scans(input, scans)
    else:
        motion_buffer = MotionBuffer()
        with open_recording(input, topic) as recording:
            clouds = list(islice(recording.iterate_clouds(motion_buffer), scans))
        tf = motion_buffer.tf
    from pt3_perception.evaluation.inspection import inspect_clouds

    inspection = inspect_clouds(clouds, tf)
    lines = [f"{name + ':':16}{value}" for name, value in inspection.properties.items()]
    lines += ["", *(f"FAULT: {fault}" for fault in inspection.faults or ["none found"])]
    for line in lines:  # a newline in a frame_id must not end the YAML comment
        print(f"# {''.join(c if c.isprintable() else '?' for c in line)}".rstrip())
    print("/**:\n  ros__parameters:")
    for name, value in ({"normalize": True} | inspection.settings).items():
        print(f"    {name}: {json.dumps(value)}")
