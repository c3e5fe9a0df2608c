"""The input's transforms that the result bag needs, to connect its own frames."""

from __future__ import annotations

from pt3_perception.core.state import Stateful
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.tf_buffer import TransformBuffer
from pt3_perception.runtime.pose_outputs import Publish
from pt3_perception.runtime.scan_outcome import ScanOutcome


class TransformRecorder(Stateful):
    """Publishes the links from the scan's, the base's and the output's frame up to their root."""

    state_attributes = ("_static_links",)

    def __init__(self) -> None:
        self._static_links: dict[str, messages.MessageDict] = {}  # by child frame

    def publish_links(
        self, outcome: ScanOutcome, tf: TransformBuffer, output_frame: str, publish: Publish
    ) -> None:
        """A dynamic link is sampled at the scan's stamp. Static ones are sent when they change."""
        if (sensor_frames := outcome.sensor_frames) is None:
            return
        frames = sensor_frames.sensor_frame, sensor_frames.base_frame
        chains = map(tf.get_chain_to_root, (*frames, sensor_frames.resolve_frame(output_frame)))
        parents = {child: chain[i + 1] for chain in chains for i, child in enumerate(chain[:-1])}
        static_links, dynamic_links = self._static_links.copy(), []
        for child, parent in parents.items():
            pose = tf.lookup(parent, child, sensor_frames.stamp_ns, sensor_frames.tolerance)
            if pose is not None and tf.is_static(child):
                header = make_header(0, parent)
                static_links[child] = messages.make_transform_stamped(header, child, pose)
            elif pose is not None:
                header = make_header(sensor_frames.stamp_ns, parent)
                dynamic_links.append(messages.make_transform_stamped(header, child, pose))
        if static_links != self._static_links:  # only the last message is latched, so it has all
            self._static_links = static_links
            publish(topics.TF_STATIC, lambda: {"transforms": list(static_links.values())})
        if dynamic_links:
            publish(topics.TF, lambda: {"transforms": dynamic_links})
