"""A bag's clouds and motion messages, as a node would receive them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.bags.reader import Bag, decode_record, decompress_record
from pt3_perception.io.bags.records import Record
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.clouds.livox import decode_livox, is_livox_type
from pt3_perception.io.ros import input_topics, topics
from pt3_perception.io.ros.frame_names import is_world_frame, matches_frame
from pt3_perception.io.ros.input_topics import DISABLED, MotionTopics

_logger = logging.getLogger(__name__)


class Event(NamedTuple):
    """One message, with its receive time and its role: the input topic that it stands for."""

    time_ns: int
    topic: topics.Topic
    message: Any
    """A `LazyCloud` for `topics.INPUT`; otherwise the decoded message."""


class BagEvents:
    """Selects the topics on construction, and reads them on iteration.

    Recorded transforms from `map_frame` are dropped, since the localizer owns them, except a fixed
    sensor's mounting. So are those that repeat ground truth, or wheel odometry that is switched
    off. All are kept if the clouds are in that frame.
    """

    def __init__(
        self, bag: Bag, topic: str | None, settings: FrameSettings, requested: MotionTopics | None
    ) -> None:
        self._bag, self._settings = bag, settings
        extra_topics = list(map(input_topics.normalize_topic, settings.extra_points))
        self._lidar_topics = [bag.select_cloud_topic(topic, extra_topics), *extra_topics]
        if len(set(self._lidar_topics)) < len(self._lidar_topics):
            raise InputError(f"extra_points repeats a topic: {', '.join(self._lidar_topics)}")
        self.scan_count = bag.message_counts[self._lidar_topics[0]]
        self._roles: dict[str, topics.Topic] = {}
        self.motion_topics: tuple[str, ...] = ()
        self._dropped_parents: set[str] = set()
        if requested is None:
            return
        self._roles = input_topics.select_motion_topics(
            bag, self._lidar_topics, requested, settings
        )
        self.motion_topics = tuple(self._roles)
        tf_roles = input_topics.select_tf_topics(bag, self._lidar_topics[0])
        self._roles |= tf_roles
        if tf_roles and not is_world_frame(self._read_cloud_frame(), settings):
            truth_frames = {self._read_pose_frame(name) for name in requested.truth} - {""}
            odom_frames = {settings.odom_frame} if requested.odom == DISABLED else set()
            self._dropped_parents = {settings.map_frame, *truth_frames, *odom_frames}

    def _read_cloud_frame(self) -> str:
        for record in islice(self._bag.read_records(self._lidar_topics[:1]), 1):
            try:
                return _decode_cloud(record).frame
            except InputError:
                break
        return ""

    def _read_pose_frame(self, topic: str) -> str:
        """The frame of `topic` if it holds poses; otherwise empty."""
        message = input_topics.read_first_message(self._bag, topic)
        return str(message.header.frame_id.lstrip("/")) if hasattr(message, "pose") else ""

    def __iter__(self) -> Iterator[Event]:
        """Each frame's first static transform comes first, as from a node's latched topic."""
        records = self._bag.read_records([*self._roles, *self._lidar_topics])
        if (first_record := next(records, None)) is None:
            return
        static_topics = [name for name, role in self._roles.items() if role == topics.TF_STATIC]
        known_children: set[str] = set()
        for record in self._bag.read_records(static_topics) if static_topics else ():
            if event := self._decode_event(record):
                message = event.message
                message.transforms = [
                    stamped
                    for stamped in message.transforms
                    if stamped.child_frame_id not in known_children
                ]
                known_children |= {stamped.child_frame_id for stamped in message.transforms}
                if message.transforms:
                    yield event._replace(time_ns=first_record.time_ns)
        yield from filter(None, map(self._decode_event, chain([first_record], records)))

    def _decode_event(self, record: Record) -> Event | None:
        name, time_ns = record.channel.topic, record.time_ns
        if name in self._lidar_topics:
            lidar_index, decode = self._lidar_topics.index(name), partial(_decode_cloud, record)
            return Event(
                time_ns, topics.INPUT, LazyCloud.from_decoder(lidar_index, decode, time_ns)
            )
        try:
            message, role = decode_record(record), self._roles[name]
        except InputError as error:
            _logger.warning("%s; it is skipped", error)
            return None
        if role.message_type == topics.TF.message_type:
            is_kept = partial(self._is_transform_kept, is_static=role.latched)
            message.transforms = list(filter(is_kept, message.transforms))
        return Event(time_ns, role, message)

    def _is_transform_kept(self, stamped: Any, *, is_static: bool) -> bool:
        parent, child = stamped.header.frame_id.lstrip("/"), stamped.child_frame_id.lstrip("/")
        if not any(matches_frame(parent, name) for name in self._dropped_parents):
            return True
        return is_static and not is_world_frame(child, self._settings)


def _decode_cloud(record: Record) -> Cloud:
    if is_livox_type(record.channel.message_type):
        return decode_livox(decompress_record(record), is_ros1=record.channel.is_ros1)
    return Cloud.from_message(decode_record(record))
