"""The interface that every bag storage format implements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple


class Channel(NamedTuple):
    topic: str
    message_type: str
    is_ros1: bool
    definition: str = ""
    """The stored `.msg` or IDL text of the type and its dependencies; empty if there is none."""

    @classmethod
    def from_names(
        cls, topic: str, message_type: str, definition: str, *, is_ros1: bool
    ) -> Channel:
        """Normalize `topic` and `message_type` to their ROS 2 spelling."""
        package, name = message_type.partition("/")[0], message_type.rpartition("/")[2]
        message_type = "tf2_msgs/msg/TFMessage" if name == "tfMessage" else f"{package}/msg/{name}"
        return cls("/" + topic.lstrip("/"), message_type, is_ros1, definition)


class Record(NamedTuple):
    """One serialized message."""

    channel: Channel
    time_ns: int
    """The recorder's receive time, not the header stamp."""
    data: bytes


class Storage(NamedTuple):
    """One open bag file."""

    message_counts: Counter[Channel]
    read_records: Callable[[Collection[str]], Iterator[Record]]
    """Yields the messages on the given topics, in receive order."""
    is_complete: bool = True
    """False if the file is truncated or damaged, or was never closed."""


def recover_storage(read_sequentially: Callable[[], Iterator[Record]]) -> Storage:
    """Open a file that has no index: keep what `read_sequentially` yields before it raises."""
    is_complete = True

    def read_until_error() -> Iterator[Record]:
        nonlocal is_complete
        try:
            yield from read_sequentially()
        except Exception:  # noqa: BLE001 (truncation at any byte can raise any error)
            is_complete = False

    def read_records(topics: Collection[str]) -> Iterator[Record]:
        return (record for record in read_until_error() if record.channel.topic in topics)

    counts = Counter(record.channel for record in read_until_error())
    return Storage(counts, read_records, is_complete)
