"""The Triton backend with fixed tensor sizes and no host synchronization, for CUDA graphs."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.ops.gpu.backend import PADDING_KEY, TritonBackend
from pt3_perception.ops.gpu.suppression import MAX_BOXES
from pt3_perception.ops.sites import Grid

_MAX_SELECTED_ROWS = MAX_BOXES - 64  # `allocate_rows` adds a few


class StaticBackend(TritonBackend):
    """One forward pass. Each set of rows has a capacity, and a row count that stays on the device.

    No two sets have the same capacity, so a tensor's length identifies its row count, also after
    plain torch operations. Rows past the count are padding, with any value; the last row always is,
    and takes what padding scatters. A padding point is NaN. A count that exceeds its capacity is
    clamped to keep every index in bounds, and the caller must discard that pass.
    """

    def __init__(self, eager: TritonBackend) -> None:
        """It shares the converted weights of `eager`."""
        vars(self).update(vars(eager))
        self.required_rows: dict[int, Tensor] = {}
        """By capacity, in the order of allocation: the row count before it was clamped."""
        self._row_counts: dict[int, Tensor] = {}
        self._row_masks: dict[int, Tensor] = {}

    def allocate_rows(self, row_count: Tensor, capacity: float) -> int:
        length = math.ceil(capacity) + 1
        while length in self._row_counts:
            length += 1
        self.required_rows[length] = row_count
        self._row_counts[length] = row_count.clamp(max=length - 1)
        return length

    def get_device_count(self, x: Tensor) -> Tensor:
        return self._row_counts[len(x)]

    def get_row_count(self, x: Tensor) -> Tensor:
        return self.get_device_count(x)

    def fill_padding(self, x: Tensor, value: float) -> Tensor:
        if len(x) not in self._row_masks:
            self._row_masks[len(x)] = torch.arange(len(x), device=x.device) < self.get_row_count(x)
        mask = self._row_masks[len(x)].view(-1, *[1] * (x.dim() - 1))
        return x & mask if x.dtype == torch.bool else x.where(mask, value)

    def pad_points(self, buffer: Tensor, point_count: Tensor) -> Tensor:
        """The first `point_count` rows of `buffer`, which has a spare one, as the pass's input."""
        self.allocate_rows(point_count, len(buffer) - 1)
        return self.fill_padding(buffer, torch.nan)

    def select_points(self, points: Tensor, mask: Tensor) -> Tensor:
        return points.where(mask[:, None], torch.nan)

    def find_rows(self, mask: Tensor) -> Tensor:
        return self._find_marked(self.fill_padding(mask, 0), min(len(mask), _MAX_SELECTED_ROWS))

    def compute_bounds(self, points: Tensor) -> Tensor:
        columns = points.T.contiguous()  # so that each reduction reads consecutive values
        low, high = columns.nan_to_num(torch.inf).amin(1), columns.nan_to_num(-torch.inf).amax(1)
        return torch.stack([low, high])

    def compute_voxel_keys(
        self, points: Tensor, low: Tensor, voxel_size: Tensor, shape: Tensor
    ) -> Tensor:
        keys = super().compute_voxel_keys(points, low, voxel_size, shape)
        return keys.masked_fill(points[:, 0].isnan(), PADDING_KEY)

    def _merge_keys(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return self.unique(parts[0])[0]
        return self.unique(self._pad_keys(torch.cat(parts)), 1 / len(parts))[0]

    def _pad_keys(self, keys: Tensor) -> Tensor:
        """Keys that are all valid rows, as a new set."""
        length = self.allocate_rows(keys.new_full((), len(keys), dtype=torch.int32), len(keys))
        return functional.pad(keys, (0, length - len(keys)), value=PADDING_KEY)

    def build_dense_bev(self, grid: Grid) -> tuple[Tensor, Tensor]:
        keys, rows = super().build_dense_bev(grid)
        return self._pad_keys(keys), self.fill_padding(rows, len(keys))
