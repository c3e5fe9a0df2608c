"""Bag reader that needs no ROS installation, metadata or message definitions."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import zstandard

from pt3_perception.core.atomic_files import create_temporary_directory
from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.decoding import decode_record, decompress_record
from pt3_perception.io.bags.layout import (
    METADATA_FILE,
    find_bags,
    get_storage_suffix,
    is_bag,
    read_layout,
)
from pt3_perception.io.bags.mcap_file import open_mcap
from pt3_perception.io.bags.records import Record, Storage
from pt3_perception.io.bags.ros1_file import open_ros1
from pt3_perception.io.bags.sqlite_file import open_sqlite
from pt3_perception.io.clouds.livox import is_livox_type
from pt3_perception.io.ros.topics import INPUT, PACKETS_HINT, Topic, is_output_topic

__all__ = ["Bag", "decode_record", "decompress_record", "find_bags", "is_bag", "open_bag"]
_OPENERS: dict[str, Callable[[Path], Storage]] = {
    ".mcap": open_mcap,
    ".db3": open_sqlite,
    ".bag": open_ros1,
}
_log = logging.getLogger(__name__)


class Bag:
    """An open ROS 1 or ROS 2 bag. Its splits are read in order."""

    def __init__(self, path: Path, splits: dict[Path, Storage], problems: list[str]) -> None:
        self.path, self._splits = path, splits
        self.problems = problems
        """Why the bag may lack messages. Each has been logged as a warning."""
        self.message_counts: Counter[str] = Counter()
        self.message_types: dict[str, str] = {}
        for split in splits.values():
            for channel, count in split.message_counts.items():
                self.message_counts[channel.topic] += count
                self.message_types[channel.topic] = channel.message_type

    def find_topics_of_type(self, topic: Topic) -> list[str]:
        """Return the names of the non-empty topics that have the message type of `topic`."""
        return [
            name
            for name, message_type in self.message_types.items()
            if message_type == topic.message_type and self.message_counts[name]
        ]

    def find_cloud_topics(self) -> list[str]:
        """Return the names of the non-empty topics of PointCloud2 or of Livox's CustomMsg."""
        return [
            name
            for name, message_type in self.message_types.items()
            if (message_type == INPUT.message_type or is_livox_type(message_type))
            and self.message_counts[name]
        ]

    def select_cloud_topic(
        self, requested_topic: str | None, extra_topics: Collection[str] = ()
    ) -> str:
        """Return `requested_topic`, or else the only cloud topic that is not in `extra_topics`.

        The nodes' own outputs are candidates only if there is no other.
        """
        cloud_topics = self.find_cloud_topics()
        if not self.message_counts.total() and self.problems:
            raise InputError(
                f"{self.path} has no readable messages: it was cut short, is damaged, or is not a "
                "bag. Copy it again from its source"
            )
        if not cloud_topics:
            topic_list = ", ".join(
                f"{name} ({message_type})" for name, message_type in self.message_types.items()
            )
            raise InputError(
                f"{self.path} has no PointCloud2 messages; its topics: {topic_list or 'none'}. "
                + PACKETS_HINT
            )
        for name in {
            *extra_topics,
            *(["/" + requested_topic.lstrip("/")] if requested_topic else []),
        } - set(cloud_topics):
            raise InputError(
                f"{self.path} has no clouds on {name}: use one of {', '.join(cloud_topics)}"
            )
        candidates = [name for name in cloud_topics if name not in extra_topics]
        candidates = [
            name for name in candidates if not is_output_topic(name, self.message_types)
        ] or candidates
        if requested_topic or len(candidates) == 1:
            return "/" + (requested_topic or candidates[0]).lstrip("/")
        raise InputError(
            f"{self.path} has several cloud topics: set the topic to one of "
            f"{', '.join(cloud_topics)}. To merge additional LiDARs, list them in the setting "
            "`extra_points`"
        )

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Raises InputError at damage, or after a split with fewer messages than its index."""
        for file, split in self._splits.items():
            counts, read_count = split.message_counts, 0
            with _translate_errors(file):
                for record in split.read_records(topics):
                    read_count += 1
                    yield record
            expected_count = sum(counts[channel] for channel in counts if channel.topic in topics)
            if read_count < expected_count:
                raise InputError(
                    f"{file} is damaged: its index lists {expected_count} messages on "
                    f"{', '.join(topics)}, and {read_count} are readable"
                )


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # sqlite3, struct and zstandard share no error type
        detail = (error.strerror if isinstance(error, OSError) else None) or str(error)
        raise InputError(
            f"cannot read the bag {path}{f' ({detail})' if detail else ''}. It may be damaged, or "
            "not a bag: check its permissions, and copy it again from its source"
        ) from error


@contextmanager
def open_bag(path: Path) -> Iterator[Bag]:
    """Open a bag file or directory. A truncated split gives its complete messages and a warning."""
    files, listed_count, problems = read_layout(path)
    with ExitStack() as stack:
        get_directory = cache(lambda: stack.enter_context(create_temporary_directory("bag")))
        splits = {}
        for file in files:
            with _translate_errors(file):
                splits[file] = split = _open_split(file, get_directory)
            if not split.is_complete:
                problems.append(
                    f"{file} was cut short, damaged or never closed; its "
                    f"{split.message_counts.total()} complete messages are used"
                )
        bag = Bag(path, splits, problems)
        if (count := bag.message_counts.total()) < (listed_count or 0):
            problems.append(
                f"{path} has {count} messages, and its {METADATA_FILE} lists {listed_count}"
            )
        for problem in problems:
            _log.warning("%s", problem)
        yield bag


def _open_split(file: Path, get_temporary_directory: Callable[[], Path]) -> Storage:
    if file.stat().st_size < 8:  # the recorder stopped before it wrote the header
        return Storage(Counter(), lambda _: iter(()), is_complete=False)
    if file.suffix != ".zstd":
        return _OPENERS[get_storage_suffix(file)](file)
    decompressed_path, is_intact = get_temporary_directory() / file.stem, True
    with file.open("rb") as compressed, decompressed_path.open("wb") as decompressed:
        try:
            zstandard.ZstdDecompressor().copy_stream(compressed, decompressed)
        except zstandard.ZstdError:  # the data before a corrupt block is still read
            is_intact = False
    split = _open_split(decompressed_path, get_temporary_directory)
    return split._replace(is_complete=split.is_complete and is_intact)
