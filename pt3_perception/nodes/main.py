"""The executables. `python -m pt3_perception.nodes.main NAME` runs one without `ros2 run`."""

from __future__ import annotations

import sys
from functools import partial

from rclpy.node import Node

from pt3_perception.nodes.process import Runner, run_nodes
from pt3_perception.ops.cpu.allocator import retain_freed_memory

_ALL_NODES = ("localizer", "segmenter", "detector")  # the first owns the sensor subscriptions


def _create_runner(nodes: dict[str, Node]) -> Runner:
    """The imports are slow, so they happen after the SIGINT handler is installed."""
    if "player" in nodes:
        from pt3_perception.nodes.player import Player

        return Player(nodes["player"])
    from pt3_perception.nodes.pipeline_runner import PipelineRunner

    return PipelineRunner(nodes)


def _run_executable(name: str) -> None:
    retain_freed_memory()
    node_names = _ALL_NODES if name == "perception" else (name,)
    run_nodes(node_names, _create_runner, has_lifecycle=name != "player")


perception = partial(_run_executable, "perception")
segmenter = partial(_run_executable, "segmenter")
detector = partial(_run_executable, "detector")
localizer = partial(_run_executable, "localizer")
player = partial(_run_executable, "player")

if __name__ == "__main__":
    _run_executable(sys.argv[1])
