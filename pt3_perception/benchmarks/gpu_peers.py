"""The fastest other ways to run our networks on a GPU, each in float16."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.models.inputs.nuscenes import FirstPointVoxelizer
from pt3_perception.ops.forward_pass import ForwardPass, run_eagerly
from pt3_perception.ops.gpu.backend import TritonBackend
from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.reference import (
    CURVES,
    Activation,
    Backend,
    apply_epilogue,
    expand_partition_weight,
)
from pt3_perception.ops.sites import Grid, Kernel, Neighbors
from pt3_perception.ops.weight_cache import WeightCache
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter

AUTHORS_PACKAGE = "point-transformer-v3"
_ALIGNMENT = 8  # channels, for spconv's tensor-core kernels
_MASK_TAPS = range(33, 129)  # spconv masks these only with `large_kernel_fast_algo`
Runner = Callable[[Array], list[Array]]


class SpconvPeer(TritonBackend):
    """Convolutions by the modules of `package`, with their own algorithm choice and cached indices.

    Dense layers are torch's, with cuDNN and FlashAttention. Voxelizing, serialization and
    suppression stay our kernels, which favors the peer.
    """

    def __init__(self, package: str, *, large_kernel_fast_algo: bool) -> None:
        super().__init__(low_precision=True)
        self._spconv = import_module(f"{package}.pytorch")
        self._large_kernel_fast_algo = large_kernel_fast_algo
        self._halves, self._modules = (
            WeightCache(torch.Tensor.half),
            WeightCache(self._create_module),
        )
        self._filters, self._expanded = (
            WeightCache(_convert_filter),
            WeightCache(expand_partition_weight),
        )
        self._indices: WeightCache[Tensor] = WeightCache(
            lambda _, grid: functional.pad(grid.coords.int(), (1, 0))
        )

    def _create_module(self, weight: Tensor, bias: Tensor | None, neighbors: Neighbors) -> Any:
        kernel, padding = neighbors.kernel, -weight.shape[2] % _ALIGNMENT
        weight = functional.pad(weight, (0, padding, 0, -weight.shape[1] % _ALIGNMENT))
        is_submanifold = neighbors.source is neighbors.target
        module = (self._spconv.SubMConv3d if is_submanifold else self._spconv.SparseConv3d)(
            *weight.shape[1:], kernel.size, kernel.stride, kernel.padding, kernel.dilation,
            bias=bias is not None, indice_key="indices",
            large_kernel_fast_algo=self._large_kernel_fast_algo,
        )  # fmt: skip
        module.weight.data = weight.permute(2, 0, 1).reshape(module.weight.shape).contiguous()
        if bias is not None:
            module.bias.data = functional.pad(bias, (0, padding))
        return module.half().eval()

    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors:
        """A sparse output grid stays empty until `conv` fills it, in spconv's own order."""
        target = Grid(grid.keys[:0], kernel.get_output_shape(grid.shape))
        if grid.is_image:
            target = Grid(self.build_dense_bev(target)[0], target.shape)
        return Neighbors(self, kernel, grid, target)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        source, kernel = neighbors.source, neighbors.kernel
        if neighbors.transpose_of is not None:
            return super().conv(x, weight, bias, neighbors, activation, residual)
        if neighbors.is_image:
            image = x.view(1, *source.shape[:2], -1).permute(0, 3, 1, 2)
            filters, bias = (
                self._filters(weight, kernel),
                None if bias is None else self._halves(bias),
            )
            image = functional.conv2d(image, filters, bias, kernel.stride[:2], kernel.padding[:2])
            y = image[0].permute(1, 2, 0).flatten(0, 1)
        else:
            x = functional.pad(x, (0, -x.shape[1] % _ALIGNMENT)) if x.shape[1] % _ALIGNMENT else x
            indices = self._indices(source.coords, source)
            tensor = self._spconv.SparseConvTensor(
                x.half(), indices, list(source.indexable_shape), 1
            )
            tensor.indice_dict = neighbors.native or {}
            output = self._modules(weight, bias, neighbors)(tensor)
            neighbors.native, y = output.indice_dict, output.features[:, : weight.shape[2]]
            if neighbors.target is not source:
                neighbors.target.coords = output.indices[:, 1:].long()
                neighbors.target.keys = pack_coords(neighbors.target.coords)
        return apply_epilogue(y.float() if y.shape[1] % _ALIGNMENT else y, activation, residual)

    def partition_conv(
        self,
        x: Tensor,
        weight: Tensor,
        embedding: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        expanded = self._expanded(weight, embedding, neighbors.kernel.size[0], _ALIGNMENT)
        x = functional.pad(x, (0, _ALIGNMENT), value=1.0)
        return self.conv(x, expanded, bias, neighbors, activation, residual)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        bias = None if bias is None else self._halves(bias)
        return Backend.linear(self, x, self._halves(weight), bias, activation, residual)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        return Backend.layer_norm(self, x, self._halves(weight), self._halves(bias), residual, eps)

    def patch_attention(self, qkv: Tensor, order: Tensor, heads: int, patch: int) -> Tensor:
        # cuDNN's attention, which torch prefers on some GPUs, plans anew for every shape.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return Backend.patch_attention(self, qkv, order, heads, patch)


def _convert_filter(weight: Tensor, kernel: Kernel) -> Tensor:
    filters: Tensor = weight.unflatten(0, kernel.size[:2]).permute(3, 2, 0, 1)
    return filters.half().contiguous(memory_format=torch.channels_last)


def _create_authors_forward(device: torch.device) -> ForwardPass:
    """The authors' PTv3 at its default sizes, which are the paper's, with random weights."""
    package = import_module(AUTHORS_PACKAGE.replace("-", "_"))
    model = package.PointTransformerV3(in_channels=4, order=CURVES, shuffle_orders=False)
    head, voxelizer = torch.nn.Linear(model.out_channels, 16).to(device), FirstPointVoxelizer()
    model.eval().to(device)

    def forward(points: Tensor, _: Tensor, ops: Backend) -> list[Tensor]:
        voxels = voxelizer(points, ops)
        features, coords = voxels.features, voxels.sites.grid.coords.int()
        output = model({"feat": features, "coord": features[:, :3], "grid_coord": coords})
        return [voxels.rows, *ops.select_top_class(head(output.feat.float()), 1.0)]

    return forward


def list_peers(network: Segmenter | Detector, threshold: float) -> Iterator[tuple[str, Runner]]:
    """Those that are installed. Each goes from points on the host to outputs on the host."""
    taps = {len(weight) for weight in network.model.parameters() if weight.dim() == 3}
    run = partial(run_eagerly, threshold=threshold)
    for package in filter(find_spec, ("spconv", "spconv_triton")):
        for is_masked in (False, True) if taps.intersection(_MASK_TAPS) else (False,):
            backend = SpconvPeer(package, large_kernel_fast_algo=is_masked)
            name = package.replace("_", "-") + ", large_kernel_fast_algo" * is_masked
            yield name, partial(run, network.forward, backend, network.device)
    if isinstance(network.metadata.input, FirstPointVoxelizer) and find_spec(
        AUTHORS_PACKAGE.replace("-", "_")
    ):
        forward = _create_authors_forward(network.device)
        yield AUTHORS_PACKAGE, partial(run, forward, network.backend, network.device)
