"""FLAT's features of a whole map. They are computed once, so a search encodes only its query."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.localization.maps.array_cache import ArrayCache
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.registration.flat_matcher import FlatMatcher
from pt3_perception.localization.registration.landmarks import estimate_up_vectors
from pt3_perception.localization.registration.surfaces import subsample_evenly
from pt3_perception.models.flat.network import EncodedCloud

_INDEX_VERSION = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _BlockConfig:
    """The map is encoded in cubes, one of which is centered on its origin."""

    size: float = 76.8
    """Meters: a multiple of the superpoints' voxel size."""
    margin: float = 9.6
    """Context (m) that is encoded around a cube."""
    up_sample_count: int = 8
    """Regions from which the direction of gravity is estimated."""
    cached_count: int = 24
    log_interval: int = 100


_BLOCKS = _BlockConfig()


class MapIndex:
    """`keypoints` are the (S, 3) superpoints of `tiled_map`, in its coordinates."""

    def __init__(self, tiled_map: TiledMap, matcher: FlatMatcher) -> None:
        self.tiled_map, self.matcher = tiled_map, matcher
        key = f"{tiled_map.key} {_INDEX_VERSION} {matcher.key}"
        cache = ArrayCache(tiled_map.index_path, key, lambda: _encode_map(tiled_map, matcher))
        self.keypoints, self._block_starts = cache.read("keypoints"), cache.read("starts")
        self._coarse, self._matchability = (
            torch.from_numpy(cache.read(name)) for name in ("coarse", "matchability")
        )
        self._read_block = lru_cache(_BLOCKS.cached_count)(cache.read)

    def find_similar(self, queries: Tensor, count: int, rows: Array) -> tuple[Array, Array]:
        """(Q, k) cosines and rows of the `count` descriptors among `rows` nearest to each query."""
        queries, results = functional.normalize(queries).cpu(), []
        for part in torch.from_numpy(rows).split(2**15):
            cosines = queries @ functional.normalize(self._coarse[part].float()).T
            best = cosines.topk(min(count, len(part)))
            results.append((best.values, part[best.indices]))
        cosines, candidates = (torch.cat(values, dim=1) for values in zip(*results, strict=True))
        best = cosines.topk(min(count, len(rows)))
        return best.values.numpy(), candidates.gather(1, best.indices).numpy()

    def load_region(self, rows: Array) -> EncodedCloud:
        """The features of the superpoints `rows`: the most matchable, if FLAT takes fewer."""
        count = self.matcher.metadata.config.max_superpoints
        rows = np.sort(rows[np.argsort(-self._matchability.numpy()[rows], kind="stable")[:count]])
        blocks = self._block_starts.searchsorted(rows, side="right") - 1
        values = np.concatenate(
            [
                self._read_block(f"patches{block}")[
                    rows[blocks == block] - self._block_starts[block]
                ]
                for block in np.unique(blocks)
            ]
        )
        patches, superpoints, coarse, matchability = (
            torch.as_tensor(array).to(self.matcher.device).float()
            for array in (
                values,
                self.keypoints[rows],
                self._coarse[rows],
                self._matchability[rows],
            )
        )
        patch_mask = patches[..., 0] > 0
        return EncodedCloud(
            (patches[..., 1:4] + superpoints[:, None]).flatten(0, 1),
            superpoints,
            coarse,
            torch.arange(patch_mask.numel(), device=patches.device).view_as(patch_mask),
            patch_mask,
            patches[..., 4:].flatten(0, 1),
            matchability,
        )


def _list_block_centers(tiled_map: TiledMap) -> Array:
    ranges = np.floor(tiled_map.tile_bounds / _BLOCKS.size + 0.5).astype(int).tolist()
    blocks = {
        block
        for first, last in ranges
        for block in product(*(range(a, b + 1) for a, b in zip(first, last, strict=True)))
    }
    return np.asarray(np.array(sorted(blocks)) * _BLOCKS.size)


def _find_up_vector(tiled_map: TiledMap) -> Array:
    if tiled_map.georeference:
        return np.asarray(tiled_map.georeference.map_from_enu[:, 2])
    # The preview of a large map is too sparse for normals, so full regions are sampled from it.
    centers = subsample_evenly(tiled_map.get_preview_points(), _BLOCKS.up_sample_count)
    regions = [tiled_map.get_points_within(center, _BLOCKS.size / 2) for center in centers]
    return estimate_up_vectors(np.concatenate(regions))[0]


def _encode_map(tiled_map: TiledMap, matcher: FlatMatcher) -> Iterator[tuple[str, Array]]:
    """Yield each block's `patchesN` (S, patch, 4 + C): mask, offset from the superpoint, features.

    Then yield the arrays that have a row for every superpoint of the map.
    """
    centers, half_size = _list_block_centers(tiled_map), _BLOCKS.size / 2
    up = _find_up_vector(tiled_map) if matcher.needs_up_vector else None
    keypoints, coarse, matchability = list[Array](), list[Array](), list[Array]()
    for block_count, center in enumerate(centers, 1):
        if block_count % _BLOCKS.log_interval == 0:
            _log.warning("preparing the map, once: %d of %d blocks", block_count, len(centers))
        points = tiled_map.get_points_within(center, 3**0.5 * (half_size + _BLOCKS.margin))
        distances = np.abs(points - center.astype(np.float32)).max(axis=1, initial=0)
        if not (distances < half_size).any():
            continue
        if (cloud := matcher.encode(points[distances < half_size + _BLOCKS.margin], up)) is None:
            continue
        with torch.inference_mode():
            offsets = cloud.superpoints - cloud.superpoints.new_tensor(center)
            is_inside = (offsets.abs().amax(dim=1) < half_size) & cloud.patch_mask[:, 0]
            fine = matcher.model.decode_points(cloud, cloud.coarse)
            cloud = cloud.select_superpoints(is_inside)
            offsets = cloud.points[cloud.patches] - cloud.superpoints[:, None]
            patches = torch.cat([cloud.patch_mask[..., None], offsets, fine[cloud.patches]], dim=2)
        yield f"patches{len(keypoints)}", patches.half().cpu().numpy()
        keypoints.append(cloud.superpoints.cpu().numpy())
        coarse.append(cloud.coarse.half().cpu().numpy())
        matchability.append(cloud.matchability.cpu().numpy())
    if not sum(map(len, keypoints)):
        raise InputError("map has too little structure to search; coordinates must be in meters")
    yield "starts", np.cumsum([0, *map(len, keypoints)])
    yield "keypoints", np.concatenate(keypoints)
    yield "coarse", np.concatenate(coarse)
    yield "matchability", np.concatenate(matchability)
