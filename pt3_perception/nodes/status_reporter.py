"""The nodes' statuses on /diagnostics and in the log, and exceptions as statuses."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from rclpy.node import Node

from pt3_perception.core.errors import is_keyboard_interrupt
from pt3_perception.io.ros.messages import ERROR, WARN, DiagnosticStatus
from pt3_perception.nodes.publishers import NodePublishers
from pt3_perception.ops.fallbacks import get_fallbacks
from pt3_perception.runtime.outputs import PipelineOutputs
from pt3_perception.runtime.scan_outcome import combine_statuses


class StatusReporter:
    """`get_values(stage)` gives the diagnostic values that do not belong to one scan."""

    def __init__(
        self,
        node: Node,
        publishers: Mapping[str, NodePublishers],
        outputs: PipelineOutputs,
        get_values: Callable[[str], dict[str, object]],
    ) -> None:
        self._logger, self._publishers = node.get_logger(), publishers
        self._outputs, self._get_values = outputs, get_values

    def report(
        self,
        stages: Iterable[str],
        status: DiagnosticStatus,
        get_scan_values: Callable[[], dict[str, str]] = dict,
    ) -> None:
        """Report `status` for each of `stages`. A network's also names any backend fallback."""
        for stage in stages:
            fallbacks = get_fallbacks() if stage != "localizer" else ()
            self._publishers[stage].report_status(
                combine_statuses(status, *(DiagnosticStatus(WARN, text) for text in fallbacks)),
                lambda stage=stage: self._get_values(stage) | get_scan_values(),  # type: ignore[misc]
            )

    @contextmanager
    def report_exceptions(self, stages: list[str]) -> Iterator[None]:
        """Turn an exception into an ERROR status for `stages`: one scan must not end the node."""
        try:
            yield
        except Exception as error:
            if is_keyboard_interrupt(error):
                raise
            self._logger.error(traceback.format_exc(), throttle_duration_sec=5)
            if "localizer" in stages:
                self._outputs.invalidate_pose()
            self.report(stages, DiagnosticStatus(ERROR, f"the scan failed: {error!r}"))
