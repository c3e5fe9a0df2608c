"""ROS 2 bag writer that needs no ROS installation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rosbags.interfaces import (
    Connection,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import StoragePlugin, Writer

from pt3_perception.io.ros.message_types import build_rosbags_message, get_type_store
from pt3_perception.io.ros.topics import Topic


class BagWriter:
    """Creates a rosbag2 directory with MCAP storage. `close` makes it valid, even after errors."""

    def __init__(self, path: Path) -> None:
        self._writer = Writer(path, version=8, storage_plugin=StoragePlugin.MCAP)
        self._connections: dict[str, Connection] = {}
        self._writer.open()

    def write(self, topic: Topic, time_ns: int, values: dict[str, Any]) -> None:
        """Write the message dictionary `values`, with the receive time `time_ns`."""
        store = get_type_store()
        if topic.name not in self._connections:
            self._connections[topic.name] = self._writer.add_connection(
                topic.name,
                topic.message_type,
                typestore=store,
                offered_qos_profiles=[_make_qos(topic)],
            )
        data = store.serialize_cdr(
            build_rosbags_message(topic.message_type, values), topic.message_type
        )
        self._writer.write(self._connections[topic.name], time_ns, data)

    def close(self) -> None:
        self._writer.close()


def _make_qos(topic: Topic) -> Qos:
    unlimited = QosTime(0, 0)
    return Qos(
        history=QosHistory.KEEP_LAST,
        depth=topic.depth,
        reliability=QosReliability.RELIABLE,
        durability=QosDurability.TRANSIENT_LOCAL if topic.latched else QosDurability.VOLATILE,
        deadline=unlimited,
        lifespan=unlimited,
        liveliness=QosLiveliness.AUTOMATIC,
        liveliness_lease_duration=unlimited,
        avoid_ros_namespace_conventions=False,
    )
