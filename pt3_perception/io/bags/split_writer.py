"""Writer for a split ROS 2 bag. After a crash, every closed split is still valid."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.io.bags.layout import METADATA_FILE, METADATA_KEY
from pt3_perception.io.bags.mcap_file import write_chunk_crcs
from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.ros.topics import Topic

Metadata = dict[str, Any]


class SplitBagWriter:
    def __init__(self, path: Path, metadata: Metadata | None = None) -> None:
        """Resume after the splits that `metadata` lists, and delete any later ones."""
        self._path, self.metadata = path, metadata
        self._current_split: tuple[BagWriter, Path] | None = None
        path.mkdir(exist_ok=True)
        for split in path.glob(f"{path.name}_*"):
            if split.name not in self.files:
                shutil.rmtree(split) if split.is_dir() else split.unlink()
        self._write_metadata()

    @property
    def files(self) -> list[str]:
        return list(self.metadata["relative_file_paths"]) if self.metadata else []

    def write(self, topic: Topic, time_ns: int, values: dict[str, Any]) -> None:
        if self._current_split is None:
            # rosbags cannot split: write each split as its own bag, and move the open file up.
            split_directory = self._path / f"{self._path.name}_{len(self.files)}"
            self._current_split = BagWriter(split_directory), split_directory
            (split_directory / f"{split_directory.name}.mcap").rename(
                split_directory.with_suffix(".mcap")
            )
        self._current_split[0].write(topic, time_ns, values)

    def close_split(self) -> None:
        """Close the current split and add it to the metadata. The next `write` opens another."""
        if self._current_split is None:
            return
        (writer, split_directory), self._current_split = self._current_split, None
        try:
            writer.close()
            write_chunk_crcs(split_directory.with_suffix(".mcap"))
            split_metadata = YAML(typ="safe").load(split_directory / METADATA_FILE)[METADATA_KEY]
        finally:
            shutil.rmtree(split_directory)
        self.metadata = (
            _merge_metadata(self.metadata, split_metadata) if self.metadata else split_metadata
        )
        self._write_metadata()

    def _write_metadata(self) -> None:
        if self.metadata is None:
            (self._path / METADATA_FILE).unlink(missing_ok=True)
            return
        with write_atomically(self._path / METADATA_FILE) as file:
            yaml = YAML(typ="safe")
            yaml.default_flow_style = False
            yaml.dump({METADATA_KEY: self.metadata}, file)


def _merge_metadata(first: Metadata, second: Metadata) -> Metadata:
    """Merge the rosbag2 metadata of two consecutive bags."""
    first_start_ns, second_start_ns = (
        bag["starting_time"]["nanoseconds_since_epoch"] for bag in (first, second)
    )
    topic_entries: dict[str, Metadata] = {}
    for entry in first["topics_with_message_count"] + second["topics_with_message_count"]:
        name = entry["topic_metadata"]["name"]
        previous_count = topic_entries[name]["message_count"] if name in topic_entries else 0
        topic_entries[name] = entry | {"message_count": previous_count + entry["message_count"]}
    return first | {
        **{
            key: first[key] + second[key]
            for key in ("relative_file_paths", "files", "message_count")
        },
        "duration": {
            "nanoseconds": second_start_ns + second["duration"]["nanoseconds"] - first_start_ns
        },
        "topics_with_message_count": list(topic_entries.values()),
    }
