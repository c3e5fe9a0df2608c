"""The Octree Transformer (Ibing et al., CVPR Workshops 2023): an autoregressive shape model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.models.layers.kpconv import gather
from pt3_perception.models.layers.sparse import get_typed_children
from pt3_perception.models.layers.transformer import Transformer
from pt3_perception.ops.octrees import MIXED, Level
from pt3_perception.ops.reference import Backend

_REFERENCE_BACKEND = Backend()


@dataclass(frozen=True)
class OctreeConfig:
    """The defaults are the authors' for 64 voxels per axis. Weights files store these fields."""

    classes: int = 1
    """Number of classes, each with its own start token."""
    width: int = 256
    """Channels of a token."""
    depth: int = 8
    """Number of transformer blocks."""
    heads: int = 4
    cell_width: int = 256
    """Channels of one cell's embedding."""
    schemes: tuple[tuple[int, int], ...] = ((0, 1), (0, 1), (0, 1), (0, 4), (0, 8), (1, 8))
    """Per level, the paper's compression a/b: a token encodes b cells that are a levels above."""

    @property
    def resolution(self) -> int:
        """Voxels per axis."""
        return 1 << len(self.schemes)


COMPACT = OctreeConfig(1, 128, 4, 4, 64, ((0, 2), (0, 2), (0, 4), (0, 8), (1, 8), (2, 8)))


class CellGroup(nn.Module):
    """Maps `size` consecutive cells to one vector (`reduce`) and back (`expand`).

    `onward` is the weight of the paper's masked block convolution, from earlier cells of a group to
    later ones.
    """

    def __init__(self, size: int, cell_width: int, width: int) -> None:
        super().__init__()
        self.size, group_width = size, size * cell_width
        self.reduce, self.expand = nn.Linear(group_width, width), nn.Linear(width, group_width)
        self.onward = nn.Parameter(torch.zeros(group_width, group_width))
        self.causal_mask: Tensor
        cell_index = torch.arange(group_width) // cell_width
        self.register_buffer("causal_mask", cell_index[:, None] > cell_index, persistent=False)

    def concatenate_groups(self, cells: Tensor) -> Tensor:
        """From (cells, cell_width) to (groups, size * cell_width)."""
        return cells.reshape(-1, self.size * cells.shape[1])

    def expand_to_cells(self, vectors: Tensor, cells: Tensor) -> Tensor:
        """A vector per cell, from its group's vector and the preceding `cells` of its group."""
        causal_term = functional.linear(
            self.concatenate_groups(cells), self.onward * self.causal_mask
        )
        return torch.add(self.expand(vectors), causal_term).view_as(cells)


class CompressionScheme(nn.Module):
    """One level's compression into tokens, and its decoding into logits.

    List arguments have one entry per level, from that of the tokens' cells down to this one. `runs`
    holds the cell groups in that order, and `ahead` is the projection of `embed_queries`.
    """

    def __init__(self, levels_above: int, size: int, config: OctreeConfig) -> None:
        super().__init__()
        self.levels_above, cell_width = levels_above, config.cell_width
        self.runs = nn.ModuleList(
            [
                CellGroup(size, cell_width, config.width),
                *(CellGroup(8, cell_width, cell_width) for _ in range(levels_above)),
            ]
        )
        self.cell_groups = get_typed_children(self.runs, CellGroup)
        self.ahead, self.head = nn.Linear(size * cell_width, config.width), nn.Linear(cell_width, 3)

    def compress(
        self, embedded: list[Tensor], mixed_rows: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The tokens and, per level, each cell's context for the later cells of its group."""
        x, contexts = embedded[-1], [embedded[-1]]
        for group, parents, rows in reversed(
            list(zip(self.cell_groups[1:], embedded, mixed_rows, strict=False))
        ):
            summaries = group.reduce(group.concatenate_groups(x)).to(parents.dtype)
            contexts.insert(0, torch.zeros_like(parents).index_copy(0, rows, summaries))
            x = parents.index_copy(0, rows, summaries)
        return self.cell_groups[0].reduce(self.cell_groups[0].concatenate_groups(x)), contexts

    def embed_queries(self, positions: Tensor) -> Tensor:
        """Each token's position embedding, which is added to the input that predicts it."""
        queries: Tensor = self.ahead(self.cell_groups[0].concatenate_groups(positions))
        return queries

    def compute_logits(
        self, x: Tensor, contexts: list[Tensor], positions: list[Tensor], mixed_rows: list[Tensor]
    ) -> Tensor:
        """(cells, 3) logits from the transformer's (tokens, width) output `x`."""
        for step, group in enumerate(self.cell_groups):
            vectors = gather(x, mixed_rows[step - 1]) if step else x
            x = group.expand_to_cells(vectors, contexts[step]) + positions[step]
        logits: Tensor = self.head(functional.gelu(x))
        return logits


class OctreeTransformer(nn.Module):
    """`values`, `positions` and `starts` embed cell values, coordinates and classes."""

    def __init__(self, config: OctreeConfig) -> None:
        super().__init__()
        self.config, cell_width = config, config.cell_width
        self.resolution = config.resolution
        self.values = nn.Parameter(0.5 * torch.randn(4, cell_width))
        self.positions = nn.Parameter(0.2 * torch.randn(3 * 2 * self.resolution, cell_width))
        self.starts = nn.Parameter(0.2 * torch.randn(config.classes, config.width))
        self.schemes = nn.ModuleList(
            CompressionScheme(*scheme, config) for scheme in config.schemes
        )
        self.level_schemes = get_typed_children(self.schemes, CompressionScheme)
        self.blocks = nn.ModuleList(
            Transformer(config.width, 4 * config.width) for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(config.width)

    def _to_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.values.device)

    def embed_positions(self, cells: Array, level_index: int) -> Tensor:
        """The position embedding of (N, 3) `cells` of the level `level_index`, counted from 0."""
        centers = (2 * cells + 1) * (self.resolution >> level_index + 1)
        rows = self._to_device(centers + 2 * self.resolution * np.arange(3))
        return functional.embedding_bag(rows, self.positions, mode="sum")

    def run_blocks(self, x: Tensor, caches: list[KeyValueCache] | None = None) -> Tensor:
        for block_index, block in enumerate(self.blocks):
            cache = caches[block_index] if caches else None
            attend = partial(_attend, heads=self.config.heads, cache=cache)
            x = block(x, attend, _REFERENCE_BACKEND)[0]
        normed: Tensor = self.norm(x)
        return normed

    def _compress_levels(self, levels: list[Level]) -> Iterator[CompressedLevel]:
        positions, embedded, mixed_rows = [], [], []
        for level_index, (level, scheme) in enumerate(
            zip(levels, self.level_schemes, strict=False)
        ):
            if not len(level.cells):
                return
            positions.append(self.embed_positions(level.cells, level_index))
            embedded.append(positions[-1] + gather(self.values, self._to_device(level.values)))
            mixed_rows.append(self._to_device(np.flatnonzero(level.values == MIXED)))
            window = slice(level_index - scheme.levels_above, None)
            tokens, contexts = scheme.compress(embedded[window], mixed_rows[window])
            yield CompressedLevel(
                tokens,
                scheme.embed_queries(positions[window][0]),
                contexts,
                positions[window],
                mixed_rows[window],
            )

    def forward(self, levels: list[Level], category: int) -> list[Tensor]:
        """For each level, (cells, 3) logits of empty, mixed and full, given all earlier cells."""
        sequence = list(self._compress_levels(levels))
        shifted = torch.cat([self.starts[category, None], *(part.tokens for part in sequence)])[:-1]
        outputs = self.run_blocks(shifted + torch.cat([part.queries for part in sequence]))
        vectors = outputs.split([len(part.tokens) for part in sequence])
        return [
            scheme.compute_logits(x, part.contexts, part.positions, part.mixed_rows).float()
            + self.get_logit_mask(level_index)
            for level_index, (scheme, x, part) in enumerate(
                zip(self.level_schemes, vectors, sequence, strict=False)
            )
        ]

    def get_logit_mask(self, level_index: int) -> Tensor:
        """(3,) bias on a level's logits: a cell of the last level, one voxel, cannot be mixed."""
        return self.values.new_tensor([0, -1e4 * (level_index == len(self.schemes) - 1), 0])


@dataclass(frozen=True, eq=False)
class CompressedLevel:
    """One level's tokens, and the arguments of its `CompressionScheme.compute_logits`."""

    tokens: Tensor
    queries: Tensor
    contexts: list[Tensor]
    positions: list[Tensor]
    mixed_rows: list[Tensor]


class KeyValueCache:
    """One block's keys and values of the tokens decoded so far."""

    def __init__(self) -> None:
        self._buffer, self._length = torch.empty(0), 0

    def append(self, keys_values: Tensor) -> Tensor:
        """Append (2, heads, tokens, width) `keys_values`, and return the whole cache."""
        start, self._length = self._length, self._length + keys_values.shape[2]
        if not start:
            self._buffer = keys_values[:, :, :0]
        if self._length > self._buffer.shape[2]:
            self._buffer = functional.pad(self._buffer, (0, 0, 0, self._length))
        self._buffer[:, :, start : self._length] = keys_values
        return self._buffer[:, :, : self._length]


def _attend(qkv: Tensor, heads: int, cache: KeyValueCache | None) -> Tensor:
    """Causal attention. With a `cache`, `qkv` holds one token."""
    parts = qkv.view(len(qkv), 3, heads, -1).permute(1, 2, 0, 3)
    keys, values = cache.append(parts[1:]) if cache else parts[1:]
    attended = functional.scaled_dot_product_attention(
        parts[:1], keys[None], values[None], is_causal=len(qkv) > 1
    )
    return attended[0].transpose(0, 1).flatten(1)
