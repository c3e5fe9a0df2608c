"""Samples that are leveled once, and then memory-mapped by every process that draws them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from pt3_perception import __version__
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.models.weights.integrity import CHECKSUM_KEY, compute_checksum
from pt3_perception.training.data.cutouts import add_cutouts
from pt3_perception.training.data.samples import Sample
from pt3_perception.training.data.scan_pattern import ScanPattern
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.data.validation import skip_unusable_scans
from pt3_perception.training.workers import map_in_workers

_METADATA_FIELDS = ("box_names", "cutout_names", "pattern")
_MAX_CACHED_BYTES = 6 * 2**30
"""Of scan files. The cache takes about twice their size; further scans are read at each draw."""


@dataclass(frozen=True)
class CacheOptions:
    directory: Path
    worker_count: int = 0


class SampleCache:
    """The usable scans among `entries`. Each unusable one is logged and skipped."""

    def __init__(
        self, entries: Sequence[DatasetSample], teachers: Teachers, options: CacheOptions
    ) -> None:
        self._teachers, self._samples = teachers, dict[int, Sample]()
        prepare_output_directory(options.directory)
        # Runs that share the directory also share the work, since each uses a different order.
        order = np.random.default_rng(os.getpid()).permutation(len(entries)).tolist()
        sizes = np.cumsum([(entry.root / entry.scan).stat().st_size for entry in entries])
        self.entries = list(entries)
        self._paths = [
            options.directory / self._get_file_name(entry) if size < _MAX_CACHED_BYTES else None
            for entry, size in zip(entries, sizes, strict=True)
        ]
        missing = [
            index for index in order if (path := self._paths[index]) and not _is_intact(path)
        ]
        worker_count = options.worker_count if len(missing) > options.worker_count else 0
        results = map_in_workers(self._write_sample, missing, worker_count)
        errors = {index: error for index, error in zip(missing, results, strict=True) if error}
        self.entries = skip_unusable_scans(entries, errors)
        self._paths = [path for index, path in enumerate(self._paths) if index not in errors]

    def __getstate__(self) -> dict[str, Any]:
        """A worker process maps the files itself."""
        return vars(self) | {"_samples": {}}

    def load_sample(self, index: int) -> Sample:
        """Raises InputError if a scan beyond the cache's size limit is unusable."""
        if (path := self._paths[index]) is None:
            return self._read_sample(index)
        if index not in self._samples:
            with safe_open(path, "pt") as file:  # torch's tensors map the file; NumPy's copy it
                values = json.loads(file.metadata()["values"])
                values |= {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
            sample = Sample(**values)
            self._samples[index] = replace(sample, pattern=ScanPattern(*sample.pattern))
        return self._samples[index]

    def list_cached_indices(self) -> list[int]:
        return [index for index, path in enumerate(self._paths) if path]

    def _read_sample(self, index: int) -> Sample:
        return self._teachers.read_sample(self.entries[index])

    def _write_sample(self, index: int) -> str:
        """Return why the scan is unusable, or an empty string."""
        path = self._paths[index]
        if path is None or _is_intact(path):
            return ""
        try:
            sample = add_cutouts(self._read_sample(index), self._teachers.classes)
        except InputError as error:
            return str(error)
        values = {field.name: getattr(sample, field.name) for field in fields(sample)}
        description = json.dumps({name: values.pop(name) for name in _METADATA_FIELDS})
        tensors = {
            name: torch.from_numpy(np.array(array, order="C")) for name, array in values.items()
        }
        metadata = {"values": description, CHECKSUM_KEY: compute_checksum(description, tensors)}
        with write_atomically(path, durable=False) as file:
            file.write(save(tensors, metadata))
        return ""

    def _get_file_name(self, entry: DatasetSample) -> str:
        """Hash everything that the sample depends on."""
        teachers = self._teachers
        weights = teachers.label_weights, teachers.box_weights
        paths = [entry.root / name for name in (entry.scan, entry.labels) if name]
        paths += [Path(name) for name in weights if name]
        stamps = [path.stat().st_mtime_ns for path in paths if path.exists()]
        student = teachers.classes, teachers.heights
        key = repr((__version__, entry.model_dump_json(), student, weights, stamps))
        return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"


def _is_intact(path: Path) -> bool:
    """Whether the cache file exists and matches its checksum."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError):
        return False
    return metadata.get(CHECKSUM_KEY) == compute_checksum(metadata.get("values", ""), tensors)
