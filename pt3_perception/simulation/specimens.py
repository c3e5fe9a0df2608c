"""Training sets of single objects: LiDAR views with parts and normals, and complete meshes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.datasets.objects import CATEGORIES_FILE, PART_NAMES_FILE, SPLIT_FILE_TEMPLATE
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.simulation import objects
from pt3_perception.simulation.rays import cast_rays
from pt3_perception.simulation.solids import BOX, CYLINDER, YAW
from pt3_perception.simulation.world import transform_solids

_VEHICLE_FACTORIES = {"car": objects.make_car, "truck": objects.make_truck}
_MESH_FACTORIES = {
    "car": lambda rng: objects.make_car(rng).parts,
    "truck": lambda rng: objects.make_truck(rng).parts,
    "pedestrian": lambda rng: objects.make_pedestrian(rng).parts,
    "cyclist": lambda rng: objects.make_cyclist(rng).parts,
    "tree": objects.make_tree,
    "clutter": objects.make_clutter,
}


@dataclass(frozen=True)
class _Sampling:
    views_per_mesh: int = 5
    test_interval: int = 10
    """One in this many views of each class is in the test split."""
    min_points: int = 100
    """A view with fewer returns is sampled again."""
    max_points: int = 512
    """A view with more returns is randomly subsampled."""


_SAMPLING = _Sampling()


def write_object_dataset(output_directory: Path, view_count: int, seed: int) -> Iterator[None]:
    """Write `views/` in ShapeNet-Part's layout, and `meshes/` by class. Yields after each view."""
    prepare_output_directory(output_directory, "views", "meshes")
    rng, view_directory = np.random.default_rng(seed), output_directory / "views"
    splits: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for index in range(view_count):
        split = "train" if index // 2 % _SAMPLING.test_interval else "test"
        name = list(_VEHICLE_FACTORIES)[index % 2]
        np.savetxt(
            _create_parent(view_directory / name / f"{index}.txt"),
            _render_view(_VEHICLE_FACTORIES[name](rng), rng),
            "%.4f",
        )
        splits[split].append(f"shape_data/{name}/{index}")
        if index % _SAMPLING.views_per_mesh == 0:
            name = list(_MESH_FACTORIES)[index // _SAMPLING.views_per_mesh % len(_MESH_FACTORIES)]
            mesh = _make_mesh(np.array(_MESH_FACTORIES[name](rng)))
            mesh.export(_create_parent(output_directory / "meshes" / name / split / f"{index}.ply"))
        yield
    for split, entries in splits.items():
        _create_parent(view_directory / SPLIT_FILE_TEMPLATE.format(split)).write_text(
            json.dumps(entries)
        )
    (view_directory / CATEGORIES_FILE).write_text(
        "".join(f"{name}\t{name}\n" for name in _VEHICLE_FACTORIES)
    )
    (view_directory / PART_NAMES_FILE).write_text("\n".join(objects.VEHICLE_PARTS) + "\n")


def _create_parent(path: Path) -> Path:
    """Create the parent directory of `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _render_view(vehicle: objects.RoadUser, rng: np.random.Generator) -> Array:
    """Return (N, 7) position, normal and part id, from a LiDAR at the origin with 1-4 cm noise."""
    distance = rng.uniform(4, 22) + vehicle.size[0] / 2
    solids = transform_solids(
        vehicle.parts, make_yaw_transform(rng.uniform(0, 7), (distance, 0, -rng.uniform(1.2, 2.5)))
    )
    elevation_step, azimuth_step = np.radians([rng.uniform(0.35, 1.4), rng.uniform(0.15, 0.4)])
    azimuth, elevation = np.meshgrid(
        np.arange(-0.9, 0.9, azimuth_step), np.arange(-0.5, 0.4, elevation_step)
    )
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=2).reshape(-1, 3)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    ranges, hits = cast_rays(solids, rays, 100.0, int(rng.integers(2**31)))
    rows = rng.permutation(np.flatnonzero(hits >= 0))[: _SAMPLING.max_points]
    if len(rows) < _SAMPLING.min_points:
        return _render_view(vehicle, rng)
    normals = _compute_normals(solids[hits[rows]], rays[rows] * ranges[rows, None])
    noisy_ranges = ranges[rows] + rng.normal(0, rng.uniform(0.01, 0.04), len(rows))
    parts = [objects.VEHICLE_PARTS.index(vehicle.part_names[hit]) for hit in hits[rows]]
    return np.column_stack([rays[rows] * noisy_ranges[:, None], normals, parts])


def _compute_normals(solids: Array, xyz: Array) -> Array:
    """Return the (N, 3) surface normal of each of `solids` at its row of `xyz`.

    The solids must share one yaw.
    """
    rotation, half_sizes = make_yaw_transform(solids[0, YAW])[:3, :3], solids[:, 4:7]
    unit = (xyz - solids[:, 1:4]) @ rotation / half_sizes
    is_on_face = np.abs(unit) > 1 - 1e-6
    shape = solids[:, :1]
    is_flat = (shape == BOX) | (shape == CYLINDER) & is_on_face[:, 2:]
    radial = np.where(shape == CYLINDER, unit * (1, 1, 0), unit)
    normals = np.where(is_flat, unit * is_on_face, radial) / half_sizes @ rotation.T
    return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


def _make_mesh(solids: Array) -> trimesh.Trimesh:
    unit_meshes = (
        trimesh.creation.box((2, 2, 2)),
        trimesh.creation.cylinder(1, 2, 24),
        trimesh.creation.icosphere(2),
    )
    parts = []
    for solid in solids:
        unit = unit_meshes[int(solid[0])]
        vertices = transform_points(
            make_yaw_transform(solid[YAW], solid[1:4]), unit.vertices * solid[4:7]
        )
        parts.append(trimesh.Trimesh(vertices, unit.faces, process=False))
    merged: trimesh.Trimesh = trimesh.Scene(parts).to_mesh()
    return merged
