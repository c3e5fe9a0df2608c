"""`export.json`: which scans of which recording a directory of pre-labels holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from pt3_perception.io.clouds.files import translate_read_errors
from pt3_perception.io.datasets.index import DatasetSample

MANIFEST_FILE = "export.json"


class ExportedScan(BaseModel):
    scan_index: int
    stamp_ns: int | None
    """None if the recording had no stamps."""


class ExportManifest(BaseModel):
    labels: str = "model-labelled by `pt3 run`, until corrected"
    input: str
    stages: dict[str, str]
    """The run's description of each network."""
    scans: dict[str, ExportedScan]
    """By file stem."""


def apply_manifests(samples: Sequence[DatasetSample]) -> None:
    """Give each exported sample the stamp and index of its scan, by which a run is paired."""
    scans_by_root: dict[Path, dict[str, ExportedScan]] = {}
    for root in {sample.root for sample in samples}:
        if (path := root / MANIFEST_FILE).is_file():
            with translate_read_errors(path):
                scans_by_root[root] = ExportManifest.model_validate_json(path.read_bytes()).scans
    for sample in samples:
        if scan := scans_by_root.get(sample.root, {}).get(Path(sample.scan).stem):
            sample.stamp_ns, sample.source_scan_index = scan.stamp_ns, scan.scan_index
