"""Spherical projection of leveled points into RangeViT's input.

Points are (N, 5): x, y, z, height above the ground (m), and intensity.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN, INTENSITY_COLUMN
from pt3_perception.models.layers.kpconv import Neighborhood, gather
from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.reference import Backend

_NEIGHBOR_COUNT = 7
_MAX_RANGE = 400.0  # meters along each axis
_FILL_OFFSETS = ((0, 1), (0, -1), (1, 0), (-1, 0), (2, 0), (-2, 0))


@dataclass(frozen=True, eq=False)
class QueryPoints:
    """The downsampled points at which the network predicts labels."""

    xyz: Tensor
    pixel_coords: Tensor
    """(N, 2) continuous column and row."""
    backend: Backend
    selected_rows: Tensor | None = None
    """The rows to label; None for all."""

    def find_neighbors(self) -> Neighborhood:
        """The nearest neighbors in `xyz` of each selected point, for the KPConv refiner."""
        centers = self.xyz if self.selected_rows is None else self.xyz[self.selected_rows]
        tree = KDTree(self.xyz.cpu().numpy(), balanced_tree=False, compact_nodes=False)
        ranks = np.arange(1, min(_NEIGHBOR_COUNT, len(self.xyz)) + 1)
        indices = tree.query(centers.cpu().numpy(), ranks, workers=torch.get_num_threads())[1]
        rows = torch.from_numpy(indices).to(centers.device)
        weights = centers.new_full((1, 1, 1), 1 / len(ranks))
        return Neighborhood(rows, gather(self.xyz, rows) - centers[:, None], weights)


@dataclass(frozen=True, eq=False)
class RangeImage:
    features: Tensor
    """(channels, rows, columns)."""
    sites: QueryPoints
    rows: Tensor
    """(N,) row in `sites` of each input point."""


@dataclass(frozen=True)
class RangeProjection:
    """A projection from a fixed height, so that one image layout serves every sensor.

    The defaults are the paper's for KITTI. Weights files store these fields.
    """

    kind: Literal["range image"] = "range image"
    """Identifies this class in a weights file."""
    shape: tuple[int, int] = (64, 2048)
    """Rows and columns."""
    up: float = 3.0
    """Elevation (degrees) of the top of the image."""
    down: float = -25.0
    """Elevation (degrees) of the bottom of the image."""
    eye_height: float = 1.73
    """The z coordinate (m) of the center of projection."""
    cell: float = 0.01
    """Voxel size (m) of the query points. Points in one voxel share a label."""
    local_shape: bool = False
    """Fill small holes, and use height, slope and roughness as channels instead of x and y."""

    def __call__(self, points: Tensor, ops: Backend) -> RangeImage:
        points = torch.cat([points[:, :3].clamp(-_MAX_RANGE, _MAX_RANGE), points[:, 3:]], dim=1)
        keys, rows = ops.unique(pack_coords(((points[:, :3] + _MAX_RANGE) / self.cell).long()))
        xyz = ops.compute_moments(points, rows, len(keys))[1][:, :3].contiguous()
        pixel_coords, ranges = self._project(points)
        height, width = self.shape
        pixels = pixel_coords[:, 1].long() * width + pixel_coords[:, 0].long()
        # Z-buffer: each pixel keeps the minimum key, whose high bits are range and low bits row.
        sort_keys = (ranges * 1e3).long() << 32 | torch.arange(len(points), device=points.device)
        min_keys = sort_keys.new_full((height * width,), -1)
        min_keys.scatter_reduce_(0, pixels, sort_keys, "amin", include_self=False)
        pixel_rows = torch.where(min_keys < 0, -1, min_keys & 0xFFFFFFFF).view(self.shape)
        point_values = torch.column_stack([points, ranges])
        image = (
            _compute_shape_channels(point_values, pixel_rows)
            if self.local_shape
            else _compute_paper_channels(point_values, pixel_rows)
        )
        return RangeImage(image, QueryPoints(xyz, self._project(xyz)[0], ops), rows)

    def _project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """(N, 2) continuous column and row, and (N,) range (m)."""
        x, y, z = points[:, :3].T.contiguous()
        z, horizontal_range = z - self.eye_height, torch.hypot(x, y)
        height, width = self.shape
        column = width * (1 - torch.atan2(y, x) / math.pi) / 2
        row = (
            height * (self.up - torch.atan2(z, horizontal_range).rad2deg()) / (self.up - self.down)
        )
        pixel_coords = torch.stack(
            [column.clamp(0, width - 0.01), row.clamp(0, height - 0.01)], dim=1
        )
        return pixel_coords, torch.hypot(horizontal_range, z).clamp(min=0.1)


def _compute_paper_channels(point_values: Tensor, pixel_rows: Tensor) -> Tensor:
    """Standardized range, x, y, z and intensity. `pixel_rows` indexes `point_values`, or is -1."""
    x, y, z, _, intensity, ranges = point_values[pixel_rows].permute(2, 0, 1)
    image = torch.stack([ranges / 12 - 1, x / 12, y / 9, z - 0.7, intensity * 4 - 2])
    return image * (pixel_rows >= 0)


def _compute_shape_channels(point_values: Tensor, pixel_rows: Tensor) -> Tensor:
    """The 13 channels of `RangeProjection.local_shape`."""
    filled = pixel_rows
    for row_offset, column_offset in _FILL_OFFSETS:
        padded = functional.pad(filled if row_offset else pixel_rows, (0, 0, 2, 2), value=-1)
        filled = torch.where(
            filled < 0, padded.roll((row_offset, column_offset), (0, 1))[2:-2], filled
        )
    is_valid, values = filled >= 0, point_values[filled].permute(2, 0, 1).contiguous()
    height, intensity, ranges = values[HEIGHT_COLUMN], values[INTENSITY_COLUMN], values[-1]

    def compute_differences(shift: int, axis: int) -> Tensor:
        return (values.roll(shift, axis + 1) - values) * is_valid.roll(shift, axis)

    left = compute_differences(1, 1)
    right = compute_differences(-1, 1)
    above = compute_differences(1, 0)
    below = compute_differences(-1, 0)
    vertical_difference, has_intensity = above - below, (intensity >= 0).float()
    channels = [
        torch.log(ranges / 12),
        (values[2] / 2).clamp(-2, 3),
        (height / 2).clamp(-1, 3),
        (height * 5).clamp(-2, 2),
        (intensity - 0.5) * 5 * has_intensity,
        has_intensity,
        2
        * vertical_difference[2]
        / (
            torch.hypot(vertical_difference[0], vertical_difference[1])
            + vertical_difference[2].abs()
            + 0.01
        ),
        torch.asinh((above[HEIGHT_COLUMN] - below[HEIGHT_COLUMN]) * 30) / 2,
        torch.asinh((right[-1] - left[-1]) * 10) / 2,
        torch.asinh((right[-1] + left[-1]) * 20) / 2,
        torch.asinh((right[HEIGHT_COLUMN] - left[HEIGHT_COLUMN]) * 60) / 2,
        (pixel_rows >= 0).float(),
        torch.ones_like(ranges),
    ]
    return torch.stack(channels) * is_valid
