"""Single-object datasets: clouds or meshes in a directory per class, ModelNet40, ShapeNet-Part."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.files import (
    READERS,
    exclude_sidecar_files,
    read_cloud,
    translate_read_errors,
)
from pt3_perception.io.text_files import open_text

CATEGORIES_FILE, PART_NAMES_FILE = "synsetoffset2category.txt", "part_names.txt"
SPLIT_FILE_TEMPLATE = "train_test_split/shuffled_{}_file_list.json"
_MESH_SUFFIXES = (".obj", ".off", ".stl", ".glb")
_SURFACE_SAMPLE_COUNT = 4096
Split = Literal["train", "test"]


@dataclass(frozen=True, eq=False)
class ObjectGeometry:
    """One object's (N, 3) points or, with (F, 3) `faces`, its mesh vertices."""

    xyz: Array
    faces: Array | None = None
    normals: Array | None = None
    parts: Array | None = None
    """(N,) part ids."""

    def as_points(self) -> ObjectGeometry:
        """Return a cloud unchanged, or a mesh's uniform surface samples with their normals."""
        if self.faces is None:
            return self
        import trimesh

        mesh = trimesh.Trimesh(self.xyz, self.faces, process=False)
        xyz, faces, *_ = trimesh.sample.sample_surface(mesh, _SURFACE_SAMPLE_COUNT, seed=0)
        return ObjectGeometry(np.asarray(xyz), normals=mesh.face_normals[faces])


class ObjectSample(NamedTuple):
    """A labeled object whose geometry is read on demand."""

    class_name: str
    read: Callable[[], ObjectGeometry]


def read_object_geometry(path: Path) -> ObjectGeometry:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if path.suffix.lower() not in (*READERS, *_MESH_SUFFIXES):
        raise InputError(
            f"{path} is not a cloud or mesh file ({', '.join((*READERS, *_MESH_SUFFIXES))})"
        )
    with path.open("rb") as file:
        has_faces = re.search(rb"^ply.*?\nelement face [1-9]", file.read(2**14), re.DOTALL)
    if has_faces or path.suffix.lower() in _MESH_SUFFIXES:
        import trimesh

        with translate_read_errors(path):
            mesh = trimesh.load_mesh(path, process=False)
        if not (len(mesh.faces) and np.isfinite(mesh.vertices).all() and mesh.area > 0):
            raise InputError(f"{path} has no surface area, or has non-finite vertices")
        return ObjectGeometry(np.asarray(mesh.vertices), np.asarray(mesh.faces))
    scan = read_cloud(path).scan
    if not scan.valid.any():
        raise InputError(f"{path} has no valid point")
    return ObjectGeometry(scan.xyz[scan.valid])


def _read_table(path: Path, delimiter: str | None) -> ObjectGeometry:
    """Read rows of x, y, z, the normal and, in ShapeNet-Part (no `delimiter`), the part id."""
    with translate_read_errors(path), open_text(path) as file:
        rows = np.loadtxt(file, np.float32, delimiter=delimiter, ndmin=2)
        parts = rows[:, 6].astype(int) if delimiter is None else None
        return ObjectGeometry(rows[:, :3], normals=rows[:, 3:6], parts=parts)


def _read_tokens(path: Path) -> list[list[str]]:
    with open_text(path) as file:
        return [line.split() for line in file if line.strip()]


def resolve_object_directory(directory: Path, network: str) -> Path:
    """Return the subdirectory of a `pt3 simulate --objects` root for `network`, or `directory`."""
    if not (directory / "views" / CATEGORIES_FILE).exists():
        return directory
    return directory / ("views" if network in ("parts", "normals") else "meshes")


def read_part_names(directory: Path) -> list[str]:
    """Return the names in `PART_NAMES_FILE`; empty without that file, as in ShapeNet-Part."""
    path = resolve_object_directory(directory, "parts") / PART_NAMES_FILE
    return [" ".join(tokens) for tokens in _read_tokens(path)] if path.exists() else []


def find_object_samples(directory: Path, split: Split) -> list[ObjectSample]:
    """List the objects of `split`. If the layout has no splits, each split has every object."""
    if not directory.is_dir():
        raise InputError(f"{directory} is neither a directory of objects nor an index (.jsonl)")
    if (directory / CATEGORIES_FILE).exists():
        with translate_read_errors(directory):
            names = {synset: name for name, synset in _read_tokens(directory / CATEGORIES_FILE)}
            split_names = ("train", "val") if split == "train" else ("test",)
            file_lists = (
                json.loads((directory / SPLIT_FILE_TEMPLATE.format(name)).read_bytes())
                for name in split_names
            )
            files = [entry.split("/")[-2:] for entries in file_lists for entry in entries]
            return [
                ObjectSample(
                    names[synset], partial(_read_table, directory / synset / f"{name}.txt", None)
                )
                for synset, name in files
            ]
    if (list_path := directory / f"modelnet40_{split}.txt").exists():
        class_files = (
            (name.rpartition("_")[0], f"{name}.txt") for name, *_ in _read_tokens(list_path)
        )
        return [
            ObjectSample(class_name, partial(_read_table, directory / class_name / file, ","))
            for class_name, file in class_files
        ]
    class_directories = sorted(
        path for path in directory.iterdir() if path.is_dir() and path.name[0] != "."
    )
    samples = [sample for path in class_directories for sample in _find_class_samples(path, split)]
    return samples or _find_class_samples(directory, split)


def _find_class_samples(directory: Path, split: Split) -> list[ObjectSample]:
    """List the objects of the class that `directory` is named for."""
    files = (directory / split if (directory / split).is_dir() else directory).iterdir()
    object_files = [
        candidate
        for candidate in files
        if candidate.suffix.lower() in (*READERS, *_MESH_SUFFIXES) and candidate.name[0] != "."
    ]
    return [
        ObjectSample(directory.resolve().name, partial(read_object_geometry, file))
        for file in exclude_sidecar_files(object_files)
    ]
