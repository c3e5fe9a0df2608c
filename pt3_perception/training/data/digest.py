"""A digest of the training data's content, so that a checkpoint resumes only on the same data."""

from __future__ import annotations

from functools import partial
from hashlib import sha256
from pathlib import Path

from pt3_perception.io.datasets.index import DatasetSample, ObjectCrop
from pt3_perception.io.datasets.objects import ObjectSample

_PREFIX_BYTES = 2**14
"""Of a file of points, only the size and this prefix are hashed. Labels are hashed whole."""
_LOCATION_FIELDS = {"root", "id", "place"}
"""These can hold the dataset's directory, which may move."""


def compute_data_digest(
    entries: list[DatasetSample], crops: list[ObjectCrop], objects: list[ObjectSample]
) -> str:
    """Identify the scans, annotations, crops and objects, wherever they are stored."""
    rows = [
        entry.model_dump_json(exclude=_LOCATION_FIELDS)
        + _hash_file(entry.root / entry.scan, _PREFIX_BYTES)
        + (_hash_file(entry.root / entry.labels) if entry.labels else "")
        for entry in entries
    ]
    rows += [crop.model_dump_json(exclude=_LOCATION_FIELDS) for crop in crops]
    rows += [_hash_file(path, _PREFIX_BYTES) for path in {crop.root / crop.file for crop in crops}]
    for sample in objects:
        assert isinstance(sample.read, partial)  # of a reader and its path
        rows.append(sample.class_name + _hash_file(sample.read.args[0]))
    return sha256("\n".join(sorted(rows)).encode(errors="backslashreplace")).hexdigest()


def _hash_file(path: Path, max_bytes: int = -1) -> str:
    """Empty for an unreadable file, which the code that parses it reports."""
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size} {sha256(file.read(max_bytes)).hexdigest()}"
    except OSError:
        return ""
