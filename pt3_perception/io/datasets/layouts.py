"""Opening datasets, with detection of their layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from pt3_perception.core.atomic_files import create_temporary_directory
from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.reader import is_bag
from pt3_perception.io.clouds.files import find_cloud_files
from pt3_perception.io.datasets import annotated_bag, kitti, labelcloud, nuscenes
from pt3_perception.io.datasets.export_manifest import apply_manifests
from pt3_perception.io.datasets.index import DatasetSample, read_index
from pt3_perception.io.datasets.label_set_selection import (
    apply_user_classes,
    set_directory_label_set,
)
from pt3_perception.io.datasets.label_sets import LabelSet
from pt3_perception.io.datasets.objects import ObjectSample, Split, find_object_samples

_KITTI_PATTERNS = ("velodyne", "training/velodyne", "*/velodyne", "*/*/velodyne", "*/*/*/velodyne")


@contextmanager
def open_datasets(
    paths: Sequence[Path], classes: LabelSet | None = None, topic: str | None = None
) -> Iterator[list[DatasetSample]]:
    """Yield the samples of all `paths`. Scans extracted from bags are deleted on exit.

    `classes` are a training config's; `apply_user_classes` says which samples they apply to.
    """
    if not paths:
        raise InputError("give at least one dataset; `pt3 simulate --streets N` writes one")
    samples = []
    with create_temporary_directory("scans") as temporary_directory:
        for path in paths:
            samples += (
                read_index(path, DatasetSample)
                if path.suffix == ".jsonl"
                else _read_layout(path, topic, temporary_directory)
            )
        apply_manifests(samples)
        if classes:
            apply_user_classes(samples, classes)
        yield samples


def _read_layout(path: Path, topic: str | None, temporary_directory: Path) -> list[DatasetSample]:
    """Try in order: annotated bag, nuScenes, labelCloud, KITTI, then labeled cloud files."""
    path = path.resolve()
    annotation_directory = (
        path.parent if is_bag(path) and not (path / "boxes.jsonl").exists() else path
    )
    if (boxes_path := annotation_directory / "boxes.jsonl").exists():
        bags = [path] if is_bag(path) else list(filter(is_bag, path.iterdir()))
        if len(bags) != 1:
            raise InputError(
                f"{boxes_path} is next to {len(bags)} bags: pass the bag that it annotates"
            )
        return annotated_bag.extract_samples(
            bags[0], boxes_path, topic, Path(mkdtemp(dir=temporary_directory))
        )
    if is_bag(path):
        raise InputError(f"the bag {path} needs a boxes.jsonl in or next to it")
    for pattern in ("sample_data.json", "v1.0-trainval/sample_data.json", "*/sample_data.json"):
        for table in sorted(path.glob(pattern)):
            return nuscenes.read_keyframes(table.parent)
    if labelcloud.is_project(path):
        return labelcloud.read_project(path)
    for pattern in _KITTI_PATTERNS:
        if directories := sorted(path.glob(pattern)):
            return [
                sample
                for scan_directory in directories
                for sample in kitti.read_sequence(scan_directory.parent)
            ]
    root = path if path.is_dir() else path.parent
    samples = [
        DatasetSample(root=root, id=str(file), scan=file.name, labels=file.name, place=root.name)
        for file in find_cloud_files(path)
    ]
    for sample in samples:
        set_directory_label_set(sample, "pt3")
    return samples


def open_objects(
    paths: Sequence[Path], split: Split
) -> tuple[list[ObjectSample], list[DatasetSample]]:
    """Return the objects of the directories in `paths`, and the samples of its `.jsonl` indexes.

    The caller extracts more objects from those samples' scans.
    """
    object_samples = [
        object_sample
        for path in paths
        if path.suffix != ".jsonl"
        for object_sample in find_object_samples(path, split)
    ]
    return object_samples, [
        sample
        for path in paths
        if path.suffix == ".jsonl"
        for sample in read_index(path, DatasetSample)
    ]
