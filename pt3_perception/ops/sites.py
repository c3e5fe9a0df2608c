"""Active sites (occupied voxels), and the neighbor maps that layers at one resolution share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pt3_perception.ops.keys import halve_keys, unpack_keys

Triple = tuple[int, int, int]
_MAX_KERNEL_SIZE = 17


@dataclass(frozen=True)
class Kernel:
    """A convolution's geometry, in voxels along x, y and z. Weights files store these fields.

    Output `p` reads input `stride * p - padding + dilation * t` for each tap (kernel element) `t`.
    Taps are numbered with z varying fastest.
    """

    size: Triple
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    dilation: int = 1

    @classmethod
    def centered(cls, size: int, dilation: int = 1, *, flat: bool = False) -> Kernel:
        """A submanifold kernel: a cube around each site or, if `flat`, a square in x and y."""
        radius = size // 2 * dilation
        if flat:
            return cls((size, size, 1), padding=(radius, radius, 0), dilation=dilation)
        return cls((size, size, size), padding=(radius, radius, radius), dilation=dilation)

    @property
    def tap_count(self) -> int:
        return math.prod(self.size)

    @property
    def outputs_per_input(self) -> Triple:
        """The maximum number of output voxels that read one input voxel, along each axis."""
        x, y, z = (-(-size // stride) for size, stride in zip(self.size, self.stride, strict=True))
        return x, y, z

    def compute_offsets(self) -> Tensor:
        """(taps, 3) offsets from `stride * p`."""
        steps = torch.cartesian_prod(*(torch.arange(n) for n in self.size))
        return steps * self.dilation - torch.tensor(self.padding)

    def get_output_shape(self, shape: Triple) -> Triple:
        """The output grid's shape for an input grid of `shape`."""
        x, y, z = (
            (n + 2 * padding - size) // stride + 1
            for n, size, stride, padding in zip(
                shape, self.size, self.stride, self.padding, strict=True
            )
        )
        return x, y, z


class NeighborLists(NamedTuple):
    """A neighbor map in CSR form: site `i` owns the entries `starts[i]:starts[i + 1]`."""

    starts: Tensor
    rows: Tensor
    """The int32 source row of each entry."""
    taps: Tensor
    """The int16 tap index of each entry."""


@dataclass(eq=False)
class Grid:
    """Sorted keys of a grid's occupied voxels. Row `i` of a feature matrix is at `keys[i]`."""

    keys: Tensor
    shape: Triple

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def coords(self) -> Tensor:
        """(N, 3) voxel indices."""
        return unpack_keys(self.keys)

    @cached_property
    def indexable_shape(self) -> Triple:
        """`shape`, or where its volume overflows int32, the occupied extent and a kernel's margin.

        A voxelizer's shape is only an upper bound, and spconv hashes flat int32 indices in it.
        """
        if math.prod(self.shape) < 2**31:
            return self.shape
        x, y, z = map(min, self.shape, (self.coords.amax(dim=0) + 1 + _MAX_KERNEL_SIZE).tolist())
        return x, y, z

    @property
    def is_image(self) -> bool:
        """Whether the grid is one full layer, so that its features are a dense image."""
        return self.shape[2] == 1 and len(self) == math.prod(self.shape)


class GeometryBackend(Protocol):
    """The operations that build grids and maps. `reference.Backend` defines each."""

    def unique(self, keys: Tensor) -> tuple[Tensor, Tensor]: ...
    def build_neighbor_table(self, source: Tensor, target: Tensor, kernel: Kernel) -> Tensor: ...
    def build_neighbor_lists(self, keys: Tensor, size: int) -> NeighborLists: ...
    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors: ...
    def transpose_table(self, table: Tensor, source_count: int) -> Tensor: ...


@dataclass(eq=False)
class Neighbors:
    """A neighbor map (spconv's rulebook): the `source` rows that each `target` row reads."""

    backend: GeometryBackend
    kernel: Kernel
    source: Grid
    target: Grid
    transpose_of: Neighbors | None = None
    """For a transposed convolution, the map of the forward one."""
    native: Any = None
    """A backend's own representation of the map, where it has one."""

    @property
    def is_image(self) -> bool:
        """Whether this is a dense 2D convolution: two full layers, and a kernel of one layer."""
        is_planar = self.kernel.size[2] == self.kernel.dilation == 1
        return is_planar and self.source.is_image and self.target.is_image

    @cached_property
    def table(self) -> Tensor:
        """(taps, targets) int32 source rows; -1 where the voxel is empty."""
        if self.transpose_of is not None:
            return self.backend.transpose_table(self.transpose_of.table, len(self.target))
        return self.backend.build_neighbor_table(self.source.keys, self.target.keys, self.kernel)

    @cached_property
    def lists(self) -> NeighborLists:
        """The submanifold map in CSR form, which suits a large kernel with mostly empty taps."""
        return self.backend.build_neighbor_lists(self.source.keys, self.kernel.size[0])

    def transpose(self) -> Neighbors:
        """The map of the transposed convolution, from `target` back to `source`."""
        return Neighbors(self.backend, self.kernel, self.target, self.source, self)


@dataclass(eq=False)
class Sites:
    """A grid, its backend, and a cache of its neighbor maps by kernel."""

    grid: Grid
    backend: GeometryBackend
    _submanifold_maps: dict[Kernel, Neighbors] = field(default_factory=dict)
    _strided_maps: dict[Kernel, tuple[Sites, Neighbors]] = field(default_factory=dict)

    @classmethod
    def from_keys(
        cls, keys: Tensor, shape: Triple, backend: GeometryBackend
    ) -> tuple[Sites, Tensor]:
        """The unique voxels among `keys`, and each key's row."""
        unique_keys, rows = backend.unique(keys)
        return cls(Grid(unique_keys, shape), backend), rows

    def __len__(self) -> int:
        return len(self.grid)

    def get_submanifold_map(self, kernel: Kernel) -> Neighbors:
        """The map of a submanifold convolution, whose outputs are these same sites."""
        if kernel not in self._submanifold_maps:
            self._submanifold_maps[kernel] = Neighbors(self.backend, kernel, self.grid, self.grid)
        return self._submanifold_maps[kernel]

    def get_strided_map(self, kernel: Kernel) -> tuple[Sites, Neighbors]:
        """The output sites of a strided convolution, and the map to them."""
        if kernel not in self._strided_maps:
            neighbors = self.backend.build_strided_map(self.grid, kernel)
            self._strided_maps[kernel] = Sites(neighbors.target, self.backend), neighbors
        return self._strided_maps[kernel]

    def downsample_by_two(self) -> tuple[Sites, Tensor]:
        """The sites at twice the voxel size, and the row of each site's parent among them."""
        x, y, z = ((n + 1) // 2 for n in self.grid.shape)
        return Sites.from_keys(halve_keys(self.grid.keys), (x, y, z), self.backend)
