"""FLAT's input: a cloud at each resolution, with its neighbors and its superpoints' patches.

The indices are NumPy arrays by name, so that data loader workers can build and concatenate them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.models.flat import invariants
from pt3_perception.models.layers.kpconv import KPConvConfig, Neighborhood, Pyramid, gather
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.neighbors import find_nearest_neighbors

_VOXEL_DIAGONAL = 1.74  # voxel sizes: no point is farther from the mean of its voxel


@dataclass(frozen=True, eq=False)
class PatchPyramid(Pyramid):
    patches: Tensor
    """(S, patch) rows of the finest level, nearest to the superpoint first; -1 is padding."""


def list_index_arrays(level_count: int) -> dict[str, tuple[int, int]]:
    """For each array of rows: the level that it has a row for, and the level that it indexes."""
    levels = {f"neighbors{i}": (i, i) for i in range(level_count)}
    for i in range(level_count - 1):
        levels |= {f"strided{i}": (i + 1, i), f"upsample{i}": (i, i + 1)}
    return levels | {"patches": (level_count - 1, 0)}


def build_pyramid_arrays(cloud: Array, config: KPConvConfig, patch_size: int) -> dict[str, Array]:
    """`points0` and so on, the arrays of `list_index_arrays`, and each point's `superpoint`.

    After x, y and z, `cloud` has the height above the ground for an `upright` network, and the
    unit up vector, or zeros if that is unknown, for an `invariant` one.
    """
    levels = [voxel_downsample(cloud, config.cell)]
    for level in range(1, len(config.widths)):
        levels.append(voxel_downsample(levels[-1], config.cell * 2**level))
    arrays = {f"points{level}": points for level, points in enumerate(levels)}
    for name, (query_level, level) in list_index_arrays(len(levels)).items():
        if name != "patches":
            count, radius = config.neighbours, config.radius
            count, radius = (1, _VOXEL_DIAGONAL) if level > query_level else (count, radius)
            arrays[name] = find_nearest_neighbors(
                levels[query_level], levels[level], count, radius * config.cell * 2**level
            )
    points, superpoints = levels[0][:, :3], levels[-1][:, :3]
    radius = _VOXEL_DIAGONAL * config.cell * 2 ** (len(levels) - 1)
    nearest = arrays["superpoint"] = find_nearest_neighbors(points, superpoints, 1, radius)[:, 0]
    offsets = points - superpoints[nearest]
    order = np.argsort(nearest + np.einsum("ij,ij->i", offsets, offsets) / (2 * radius**2))
    counts, ranks = np.bincount(nearest, minlength=len(superpoints)), np.arange(patch_size)
    rows = order.take((counts.cumsum() - counts)[:, None] + ranks, mode="clip")
    return arrays | {"patches": np.where(ranks < counts[:, None], rows, -1).astype(np.int32)}


def make_pyramid(arrays: Mapping[str, Tensor], config: KPConvConfig) -> PatchPyramid:
    """The network's input, from the result of `build_pyramid_arrays` on the network's device."""
    levels = [arrays[f"points{level}"] for level in range(len(config.widths))]
    points = [level[:, :3].contiguous() for level in levels]

    def make_neighborhood(name: str, query_level: int, level: int) -> Neighborhood:
        rows = arrays[f"{name}{level}"].long()
        is_valid = rows >= 0
        rows = torch.where(is_valid, rows, rows[:, :1].clamp(min=0))
        offsets = gather(points[level], rows) - points[query_level][:, None]
        offsets /= config.cell * 2**level
        weights = is_valid / is_valid.sum(dim=1, keepdim=True).clamp(min=1)
        aligned = _align_offsets(offsets, weights) if config.upright else offsets
        return Neighborhood(rows, aligned, weights[:, :, None])

    fine_levels = range(len(levels) - 1)
    neighborhoods = [make_neighborhood("neighbors", i, i) for i in range(len(levels))]
    strided = [make_neighborhood("strided", i + 1, i) for i in fine_levels]
    features = torch.ones_like(points[0][:, :1])
    if config.upright:
        height = levels[0][:, 3:4].clamp(0, 8)
        features = torch.cat([features, height / 2 - 1, (height - 1).clamp(max=1)], dim=1)
    if config.invariant:
        up_vectors = [level[:, 3:6] for level in levels]
        features, neighborhoods, strided = invariants.compute_inputs(
            neighborhoods, strided, up_vectors
        )
    upsample_rows = [arrays[f"upsample{i}"][:, 0].long() for i in fine_levels]
    return PatchPyramid(
        features, points, neighborhoods, strided, upsample_rows, arrays["patches"].long()
    )


def _align_offsets(offsets: Tensor, neighbor_weights: Tensor) -> Tensor:
    """`offsets` on each neighborhood's horizontal principal axes, signed toward its centroid."""
    x, y, z = offsets.permute(2, 0, 1).contiguous()
    sine = (2 * x * y * neighbor_weights).sum(1)
    cosine = ((x * x - y * y) * neighbor_weights).sum(1)
    yaw = torch.atan2(sine, cosine)[:, None] / 2
    major, minor = x * yaw.cos() + y * yaw.sin(), y * yaw.cos() - x * yaw.sin()
    major, minor = (
        torch.where((axis * neighbor_weights).sum(1, keepdim=True) < 0, -axis, axis)
        for axis in (major, minor)
    )
    return torch.stack([major, minor, z], dim=2)
