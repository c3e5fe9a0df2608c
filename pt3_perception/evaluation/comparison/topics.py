"""Pairs the messages of two result bags, on every topic that either has."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pt3_perception.evaluation.comparison.changes import ChangeTotals
from pt3_perception.evaluation.comparison.messages import TopicComparison
from pt3_perception.io.bags.reader import Bag, decode_record, open_bag
from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import topics

_MAX_PAIRING_DELAY_NS = 2 * 10**9  # of bag time, for which a message awaits its counterpart
_DRAWING_TYPES = ("visualization_msgs/msg/MarkerArray", "nav_msgs/msg/Path")
"""These only draw other outputs, and so does the map's preview."""
_RECORD_TOPICS = (topics.DETECTIONS, topics.VELOCITIES)
"""Their content is compared as that of each scan's record."""
_SKIPPED_TOPICS = (topics.DIAGNOSTICS, topics.STATE, topics.MAP_PREVIEW)
"""The scans' records have the problems and states, without the timings."""
_LATCHED_NAMES = {
    t.name for t in vars(topics).values() if isinstance(t, topics.Topic) and t.latched
}
"""Only the last message of such a topic is compared."""


class _Message(NamedTuple):
    time_ns: int
    run_index: int
    topic: str
    key: Hashable
    """The stamp and frames, which its counterpart shares."""
    content: Any


def compare_bags(
    paths: tuple[Path, Path],
    totals: ChangeTotals,
    skipped_topics: Collection[str] = (),
    compared_topics: Collection[str] = (),
) -> None:
    """Add each topic's differences to `totals`. Of `compared_topics`, only presence is checked."""
    skipped_topics = {*skipped_topics, *(topic.name for topic in _SKIPPED_TOPICS)}
    compared_topics = {*compared_topics, *(topic.name for topic in _RECORD_TOPICS)}
    with open_bag(paths[0]) as bag_a, open_bag(paths[1]) as bag_b:
        comparisons = {
            name: TopicComparison(name, totals, is_new=not bag_a.message_counts[name])
            for name, message_type in (bag_a.message_types | bag_b.message_types).items()
            if name not in skipped_topics and message_type not in _DRAWING_TYPES
        }
        streams = (_read_messages(bag, i, comparisons) for i, bag in enumerate((bag_a, bag_b)))
        for topic, a, b in _pair_messages(heapq.merge(*streams, key=lambda m: m.time_ns)):
            comparisons[topic].add_presence(is_paired=a is not None and b is not None)
            if a is not None and b is not None and topic not in compared_topics:
                comparisons[topic].add(a, b)


def _read_messages(bag: Bag, run_index: int, names: Collection[str]) -> Iterator[_Message]:
    for record in bag.read_records([name for name in names if name in bag.message_types]):
        message, topic = decode_record(record), record.channel.topic
        is_tf = record.channel.message_type == topics.TF.message_type
        for content in message.transforms if is_tf else [message]:
            key: Hashable = record.time_ns
            if hasattr(content, "header"):
                frames = content.header.frame_id, getattr(content, "child_frame_id", "")
                key = (0 if topic in _LATCHED_NAMES else get_stamp_ns(content), *frames)
            elif topic in _LATCHED_NAMES:
                key = 0
            yield _Message(record.time_ns, run_index, topic, key, content)


def _pair_messages(messages: Iterator[_Message]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each topic with a message of A and one of B. One of them is None if it is missing."""
    pending: dict[tuple[str, Hashable], deque[_Message]] = {}  # oldest first
    latest: dict[tuple[str, Hashable], list[Any]] = defaultdict(lambda: [None, None])
    for message in messages:
        if (key := (message.topic, message.key))[0] in _LATCHED_NAMES:
            latest[key][message.run_index] = message.content
        elif key in pending and pending[key][0].run_index != message.run_index:
            pair = pending[key].popleft().content, message.content
            yield message.topic, pair[1 - message.run_index], pair[message.run_index]
            if not pending[key]:
                del pending[key]
        else:
            pending.setdefault(key, deque()).append(message)
        min_time_ns = message.time_ns - _MAX_PAIRING_DELAY_NS
        while pending and pending[key := next(iter(pending))][-1].time_ns < min_time_ns:
            yield from ((m.topic, m.content, None) for m in pending.pop(key))
    yield from ((m.topic, m.content, None) for queue in pending.values() for m in queue)
    yield from ((topic, a, b) for (topic, _), (a, b) in latest.items())
