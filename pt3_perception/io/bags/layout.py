"""Which files make up a bag, and which bags a directory tree holds."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.files import READERS
from pt3_perception.io.output_files import sort_naturally

METADATA_FILE, METADATA_KEY = "metadata.yaml", "rosbag2_bagfile_information"
_STORAGE_SUFFIXES = (".mcap", ".db3", ".bag")
_SPLIT_NAMES = (
    re.compile(r"(?P<index>\d+)_(?P<prefix>.*?)_?(?P<time>\d{4}(_\d\d){2}-\d\d(_\d\d){2})"),
    re.compile(r"(?P<prefix>.*?)(?P<time>_?\d{4}(-\d\d){5})?_(?P<index>\d+)"),
)
"""Newer rosbag2's COUNTER_PREFIX_TIME; older rosbag2's PREFIX_COUNTER, where ROS 1 adds a time."""
_log = logging.getLogger(__name__)


class BagLayout(NamedTuple):
    files: list[Path]
    """The storage files, in the order of recording."""
    message_count: int | None
    """According to the metadata, if there is any."""
    problems: list[str]


class _SplitName(NamedTuple):
    prefix: str
    counter: int
    has_time: bool


def get_storage_suffix(path: Path) -> str:
    """Return the storage format's suffix, ignoring `.zstd` and ROS 1's `.active`."""
    return Path(path.name.lower().removesuffix(".zstd").removesuffix(".active")).suffix


def is_bag(path: Path) -> bool:
    return bool(_find_storage_files(path)) or _has_metadata(path)


def read_layout(path: Path) -> BagLayout:
    """The files that the bag's metadata lists or, without usable metadata, all its storage files.

    Raises InputError if a listed file is missing.
    """
    files, metadata = _find_storage_files(path), _read_metadata(path)
    if metadata is None:
        problems = _describe_missing_splits(path, files)
        if _has_metadata(path):
            problems.append(f"{path / METADATA_FILE} is damaged, so all bag files there are read")
        return BagLayout(files, None, problems)
    # Before metadata version 4, a path starts with the bag's directory name.
    names = (Path(name).name.removesuffix(".zstd") for name in metadata["relative_file_paths"])
    files_by_name = {file.name.removesuffix(".zstd"): file for file in files}
    listed = {name: files_by_name.pop(name, None) for name in dict.fromkeys(names)}
    if missing_names := [name for name, file in listed.items() if file is None]:
        raise InputError(
            f"the bag {path} is incomplete: it lacks {', '.join(missing_names)}, which its "
            f"{METADATA_FILE} lists. Copy it again, or remove {METADATA_FILE} to read the files "
            "that are there"
        )
    problems = [
        f"{file} is not listed in {METADATA_FILE} and is skipped; give its own path to read it"
        for file in files_by_name.values()
    ]
    count = metadata.get("message_count")
    listed_files = list(filter(None, listed.values()))
    return BagLayout(listed_files, count if isinstance(count, int) else None, problems)


def _find_storage_files(path: Path) -> list[Path]:
    files = set(path.iterdir()) if path.is_dir() else {path}
    return sort_naturally(
        file
        for file in files
        if get_storage_suffix(file) in _STORAGE_SUFFIXES
        and file.is_file()
        and not file.name.startswith("._")
        # `ros2 bag play` leaves the decompressed file next to the compressed one.
        and not (file.suffix == ".zstd" and file.with_suffix("") in files)
    )


def _has_metadata(directory: Path) -> bool:
    """Whether it has rosbag2's metadata, even if damaged, and not another tool's of that name."""
    if not (path := directory / METADATA_FILE).is_file():
        return False
    content = path.read_bytes()
    return METADATA_KEY.encode() in content or not content.strip(b"\0")


def _read_metadata(directory: Path) -> dict[str, Any] | None:
    """None if the metadata is absent, damaged or lists no file."""
    with suppress(Exception):  # damaged YAML raises almost anything
        metadata = dict(YAML(typ="safe").load(directory / METADATA_FILE)[METADATA_KEY])
        names = metadata["relative_file_paths"]
        if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
            return metadata
    return None


def _parse_split_names(files: list[Path]) -> list[_SplitName]:
    """Empty unless all `files` are named as distinct splits of one recording."""
    stems = [file.name[: file.name.lower().rindex(get_storage_suffix(file))] for file in files]
    for pattern in _SPLIT_NAMES:
        matches = filter(None, map(pattern.fullmatch, stems))
        splits = [_SplitName(m["prefix"], int(m["index"]), bool(m["time"])) for m in matches]
        counters, prefixes = {s.counter for s in splits}, {s.prefix for s in splits}
        if len(counters) == len(files) and len(prefixes) == 1:
            return splits
    return []


def _describe_missing_splits(path: Path, files: list[Path]) -> list[str]:
    counters = [split.counter for split in _parse_split_names(files)]
    return [
        f"{path} has no split between {files[index].name} and {files[index + 1].name}"
        for index in range(len(counters) - 1)
        if counters[index + 1] > counters[index] + 1
    ]


def _are_one_recording(files: list[Path]) -> bool:
    """One file, or consecutive splits. Names with no time must count from 0, unlike `robot_1`."""
    if not (splits := _parse_split_names(files)):
        return len(files) == 1
    first = min(split.counter for split in splits)
    is_consecutive = max(split.counter for split in splits) - first == len(files) - 1
    return len(files) == 1 or (is_consecutive and (first == 0 or splits[0].has_time))


def find_bags(directory: Path, excluded_directory: Path) -> dict[str, Path]:
    """Find bags recursively, keyed by relative path. Empty if `directory` is itself one bag.

    Symbolic links are followed. Apart from `excluded_directory`, a warning names whatever is
    skipped and could be a recording.
    """
    if not directory.is_dir():
        return {}
    search = _BagSearch(excluded_directory)
    paths = search.search_directory(directory)
    if paths in ([], [directory]):
        return {}
    for message in search.skip_messages:
        _log.warning("skipped %s", message)
    return {path.relative_to(directory).as_posix(): path for path in paths}


class _BagSearch:
    def __init__(self, excluded_directory: Path) -> None:
        self._excluded_directory = os.path.realpath(excluded_directory)
        self._visited: dict[str, Path] = {}
        self.skip_messages: list[str] = []

    def search_directory(self, directory: Path) -> list[Path]:
        """The bags under `directory`, or itself if it is one."""
        self._visited[os.path.realpath(directory)] = directory
        # Links come last, so that a bag is not named for a link such as `latest`.
        entries = sorted(directory.iterdir(), key=lambda path: (path.is_symlink(), path))
        nested_bags = [bag for path in entries for bag in self._search_entry(path)]
        if _has_metadata(directory):
            for bag in nested_bags:
                _log.warning("skipped %s: it is inside the bag %s", bag, directory)
            return [directory]
        files = _find_storage_files(directory)
        if _are_one_recording(files) and not nested_bags:
            return [directory]
        if not files and {path.suffix.lower() for path in entries} & (READERS.keys() - {".txt"}):
            self.skip_messages.append(
                f"the cloud files in {directory}: a batch run takes only bags"
            )
        return files + nested_bags

    def _search_entry(self, path: Path) -> list[Path]:
        """The bags under `path`, if it is a directory."""
        if (real_path := os.path.realpath(path)) == self._excluded_directory:
            return []
        try:
            if path.is_symlink() and not path.exists():
                reason = f"it links to {path.readlink()}, which does not exist"
            elif not path.is_dir():
                return []
            elif path.name.startswith("."):
                reason = "it is hidden"
            elif real_path in self._visited:
                reason = f"it is the same directory as {self._visited[real_path]}"
            elif path.parent.resolve().is_relative_to(real_path):
                reason = "it links to a directory that contains it"
            elif (path / "scans.jsonl").exists():
                reason = "it holds the results of a run"
            else:
                return self.search_directory(path)
        except OSError as error:
            reason = str(error.strerror)
        self.skip_messages.append(f"{path}: {reason}")
        return []
