"""The input of an `upright` FLAT: what stands on the ground or on a floor, in a leveled frame."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_leveling_transform, transform_points
from pt3_perception.core.scan import MAX_POINTS, Scan
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.localization.registration.surfaces import SurfelMap, subsample_evenly
from pt3_perception.localization.registration.surfels import PLANE, TYPE_COLUMN, fit_surfels
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.terrain.leveling import Heights, normalize_scan

_FIXED_GROUND_SETTINGS = SensorSettings(sensor_height=1.0, up=(0, 0, 1))


@dataclass(frozen=True)
class _LandmarkConfig:
    heights: tuple[float, float] = (0.3, 8.0)
    """Meters above the floor. The beams' rings on it would match at zero motion."""
    column_size: float = 0.8
    layer_size: float = 0.4
    block_size: int = 3
    """Columns per side of a block. A slab is tested on 3x3 blocks."""
    min_slab_height: float = 1.9
    """Meters above the ground: higher than the roofs of parked cars."""
    min_slab_fraction: float = 0.4
    """Of the columns, that a ceiling or an upper floor occupies in two adjacent layers."""
    min_slab_contrast: float = 2.5
    """Its ratio to the layers below it, which a canopy does not reach."""


@dataclass(frozen=True)
class _UpConfig:
    voxel_size: float = 1.0
    sample_count: int = 3000
    parallel_cosine: float = 0.97
    near_cosine: float = 0.75
    """Between two directions from which leveling finds the same ground."""
    base_weight: float = 0.25
    """Of a direction that is neither the z axis nor the one along which the cloud is thinnest."""
    cell_size: float = 6.0
    """Meters: the columns in which structure is compared with the level planes."""
    min_fraction_above: float = 0.2
    """Of that structure. With less, the cloud is upside down."""


_LANDMARKS, _UP = _LandmarkConfig(), _UpConfig()


def estimate_up_vectors(points: Array) -> list[Array]:
    """One or two unit vectors that may point up in the (N, 3) cloud, the likelier first.

    They are the normals of the largest sets of parallel planes.
    """
    surfel_map = SurfelMap(points[:, :3], _UP.voxel_size)
    rows = subsample_evenly(np.arange(len(surfel_map.points)), _UP.sample_count)
    fit_surfels(surfel_map.grid, rows)
    xyz, surfels = surfel_map.points[rows].astype(float), surfel_map.surfels[rows]
    normals = surfels[:, :3] * (surfels[:, TYPE_COLUMN, None] == PLANE)
    seeds = subsample_evenly(normals[normals.any(axis=1)], 200)
    if len(seeds) < 4:
        return [np.eye(3)[2]]
    is_parallel = np.abs(seeds @ normals.T) > _UP.parallel_cosine
    thinnest = np.linalg.eigh(np.cov(xyz.T))[1][:, 0]
    weights = _UP.base_weight + (seeds[:, 2] ** 4 + (seeds @ thinnest) ** 4) / 2
    scores, vectors = is_parallel.sum(axis=1) * weights, list[Array]()
    while len(vectors) < 2 and scores.any():
        is_level = is_parallel[scores.argmax()]
        axis = np.linalg.eigh(normals[is_level].T @ normals[is_level])[1][:, 2].astype(float)
        vectors.append(_orient_upward(axis, xyz, is_level))
        scores = scores * (np.abs(seeds @ axis) < _UP.near_cosine)
    return vectors


def list_sensor_up_vectors(points: Array) -> list[Array]:
    """As `estimate_up_vectors`, for a cloud in a sensor's frame, whose z is usually about up.

    A narrow view of a facade has more wall than ground, or no ground at all.
    """
    vectors = estimate_up_vectors(points)
    near_z = [vector * np.sign(vector[2]) for vector in vectors if abs(vector[2]) > _UP.near_cosine]
    first = near_z[0] if near_z else np.eye(3)[2]
    return [first, *(vector for vector in vectors[:1] if abs(vector @ first) < _UP.near_cosine)]


def _orient_upward(axis: Array, points: Array, is_level: Array) -> Array:
    """`axis` or its opposite: toward +z, unless the other `points` stand on the other side."""
    axis = axis if axis[2] >= 0 else -axis
    leveled = transform_points(make_leveling_transform(axis), points)
    keys = np.floor(leveled[:, :2] / _UP.cell_size) @ (1, 1e6)
    cells = np.unique(keys, return_inverse=True)[1]
    counts = np.bincount(cells, is_level)
    level_heights = np.bincount(cells, is_level * leveled[:, 2]) / counts.clip(1)
    heights = (leveled[:, 2] - level_heights[cells])[~is_level & (counts[cells] > 0)]
    above_count, below_count = (heights > 0.5).sum() + 1, (heights < -0.5).sum() + 1
    min_fraction = 0.5 + (_UP.min_fraction_above - 0.5) * axis[2]
    return axis if above_count >= min_fraction * (above_count + below_count) else -axis


def level_points(points: Array, up: Array, heights: Heights) -> tuple[Array, Array]:
    """(N, 4) x, y, z and height of the (M, 3) `points`; and the 4x4 transform to that frame.

    `up` need only be roughly right. With no ground, the lowest points take its place.
    """
    rotation = make_leveling_transform(up)
    xyz = transform_points(rotation.astype("f4"), subsample_evenly(points[:, :3], MAX_POINTS))
    origin = *np.median(xyz[::8, :2], axis=0), np.percentile(xyz[::8, 2], 5) + 1
    try:
        leveled = normalize_scan(scan := Scan(xyz, origin=origin))
        if leveled.ground_problem:
            leveled = normalize_scan(scan, _FIXED_GROUND_SETTINGS)
    except InputError:  # too few points
        return np.empty((0, 4), np.float32), rotation
    return leveled.with_heights(heights).points[:, :4], leveled.leveled_from_scan @ rotation


def select_landmarks(leveled: Array) -> Array:
    """The rows of (N, 4) `leveled` that stand on a floor, with their heights above that floor."""
    min_height, max_height = _LANDMARKS.heights
    points = voxel_downsample(leveled[leveled[:, HEIGHT_COLUMN] > min_height], 0.3)
    points = points[np.abs(points[:, :3]).max(axis=1, initial=0) < 150]
    if len(points):
        points[:, HEIGHT_COLUMN] = _measure_from_slabs(points)
    heights = points[:, HEIGHT_COLUMN]
    return np.asarray(points[(heights > min_height) & (heights < max_height)])


def _measure_from_slabs(points: Array) -> Array:
    """(N,) height above the highest slab below each point, or else its height above the ground."""
    config = _LANDMARKS
    sizes = config.column_size, config.column_size, config.layer_size
    voxels = ((points[:, :3] - points[:, :3].min(axis=0)) / sizes).astype(np.int64)
    x, y, z = (voxels // (config.block_size, config.block_size, 1)).T
    shape = x.max() + 1, y.max() + 1, z.max() + 2
    # Layer z counts the columns that are occupied in it or in the one below.
    keys = (voxels @ (1 << 40, 1 << 20, 1))[points[:, HEIGHT_COLUMN] > config.min_slab_height - 1]
    keys = np.unique(np.concatenate([keys, keys + 1]))
    blocks = (keys >> 40) // config.block_size, (keys >> 20 & 0xFFFFF) // config.block_size
    counts = np.bincount(
        np.ravel_multi_index((*blocks, keys & 0xFFFFF), shape), None, np.prod(shape)
    )
    fractions = counts.reshape(shape).astype("f4") / config.block_size**2
    fractions = ndimage.uniform_filter(fractions, (3, 3, 1), mode="constant")
    below = np.pad(fractions, ((0, 0), (0, 0), (3, 0)))[:, :, :-3]
    is_slab = (fractions > config.min_slab_fraction) & (
        fractions > config.min_slab_contrast * below
    )
    is_slab = ndimage.maximum_filter(is_slab, (3, 3, 1))  # up to the walls around it
    layers = np.maximum.accumulate(np.where(is_slab, np.arange(shape[2]), -1), axis=2)[x, y, z]
    above_slab = points[:, 2] - points[:, 2].min() - layers * config.layer_size + 0.1
    is_on_slab = (layers >= 0) & (
        points[:, HEIGHT_COLUMN] - above_slab > config.min_slab_height - 0.4
    )
    return np.where(is_on_slab, np.where(z == layers, 0, above_slab), points[:, HEIGHT_COLUMN])
