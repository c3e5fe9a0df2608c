"""Features of points and of point pairs that no rotation of the cloud changes.

A map has no viewpoint from which to orient its normals, so a surface's orientation is a sign-free
tensor: n nᵀ on a plane, (I - l lᵀ) / 2 on a line, and I / 3 in foliage. Triple products tell a
scene from its mirror image. Vectors are stored by component, (3, ...), which vectorizes well.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pt3_perception.models.layers.kpconv import Neighborhood, gather

_NOISE_VARIANCE = 0.01  # squared voxel sizes, added to every covariance
_CYCLIC_PAIRS = (1, 2), (2, 0), (0, 1)
_SYMMETRIC_ROWS = (0, 5, 4), (5, 1, 3), (4, 3, 2)


class _LocalShape(NamedTuple):
    orientation: Tensor
    """(6, ...) symmetric tensor of trace 1: xx, yy, zz, yz, xz, xy."""
    centroid: Tensor
    """(3, ...) mean offset of the neighbors, which points away from edges and corners."""


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a[0] * b[0]).addcmul_(a[1], b[1]).addcmul_(a[2], b[2])


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([(a[j] * b[k]).addcmul_(a[k], b[j], value=-1) for j, k in _CYCLIC_PAIRS])


def _multiply(tensor: Tensor, v: Tensor) -> Tensor:
    """The product of a symmetric (6, ...) `tensor` and a vector."""
    return torch.stack(
        [
            (tensor[i] * v[0]).addcmul_(tensor[j], v[1]).addcmul_(tensor[k], v[2])
            for i, j, k in _SYMMETRIC_ROWS
        ]
    )


def _contract(a: Tensor, b: Tensor) -> Tensor:
    """The trace of the product of two symmetric (6, ...) tensors."""
    return _dot(a[:3], b[:3]).add_(_dot(a[3:], b[3:]), alpha=2)


def _estimate_shape(neighborhood: Neighborhood) -> tuple[_LocalShape, Tensor]:
    """Each point's shape, from the adjugate of its neighbors' covariance; and that covariance."""
    offsets, weights = neighborhood.offsets.permute(2, 0, 1).contiguous(), neighborhood.weights
    centroid = (offsets * weights[..., 0]).sum(dim=2)
    centered = (offsets - centroid[..., None]) * weights[..., 0].sqrt()
    xx, yy, zz = centered.square().sum(dim=2) + _NOISE_VARIANCE
    yz, xz, xy = ((centered[j] * centered[k]).sum(dim=1) for j, k in _CYCLIC_PAIRS)
    diagonal = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    adjugate = torch.stack([*diagonal, xy * xz - xx * yz, xy * yz - yy * xz, xz * yz - zz * xy])
    shape = _LocalShape(adjugate / adjugate[:3].sum(dim=0), centroid)
    return shape, torch.stack([xx, yy, zz, yz, xz, xy])


def _compute_point_features(
    neighborhood: Neighborhood, shape: _LocalShape, covariance: Tensor, up: Tensor
) -> Tensor:
    """(N, `POINT_INVARIANT_COUNT`), each of about unit scale."""
    has_up = _dot(up, up)
    features = (
        _dot(shape.centroid, shape.centroid).sqrt() * 2 - 1,
        covariance[:3].sum(dim=0) - 2,
        _contract(shape.orientation, shape.orientation) * 4 - 3,
        _contract(shape.orientation, covariance).clamp(min=0).sqrt() * 3 - 1,
        (neighborhood.weights[..., 0] > 0).float().mean(dim=1) * 3 - 2,
        2 * _dot(up, _multiply(shape.orientation, up)) - has_up,
        _dot(up, shape.centroid) * 2,
        torch.ones_like(has_up),
    )
    return torch.stack(features, dim=1)


def _add_pair_features(
    neighborhood: Neighborhood, query: _LocalShape, support: _LocalShape, up: Tensor
) -> Neighborhood:
    """`neighborhood` with `PAIR_INVARIANT_COUNT` features in place of its offsets."""
    rows, offsets = neighborhood.rows, neighborhood.offsets.permute(2, 0, 1).contiguous()
    query, up = _LocalShape(*(values[..., None] for values in query)), up[..., None]
    support = _LocalShape(
        *(values.index_select(1, rows.flatten()).unflatten(1, rows.shape) for values in support)
    )
    distance = _dot(offsets, offsets).sqrt_()
    direction = offsets / distance.clamp(min=0.3)
    a, b = _multiply(query.orientation, direction), _multiply(support.orientation, direction)
    across_b, across_centroid = _cross(direction, b), _cross(direction, query.centroid)
    features = (
        (distance - 1.3) * 1.5,
        _dot(direction, a).clamp_(min=0).sqrt_() * 4 - 1,
        _dot(direction, b).clamp_(min=0).sqrt_() * 4 - 1,
        _contract(query.orientation, support.orientation) * 3 - 2,
        _dot(direction, query.centroid) * 2,
        _dot(direction, support.centroid) * 2,
        _dot(query.centroid, support.centroid) * 2,
        _dot(a, b) * 6,
        _dot(a, across_b) * 12,
        _dot(a, support.centroid) * 6,
        _dot(b, query.centroid) * 6,
        _dot(support.centroid, across_centroid) * 4,
        _dot(up, offsets) * 1.5,
        _dot(up, b) * 4,
        _dot(up, across_b) * 4,
        _dot(up, across_centroid) * 2,
    )
    stacked = torch.stack(features).flatten(1).T.contiguous().unflatten(0, rows.shape)
    return neighborhood._replace(offsets=stacked)


def compute_inputs(
    neighborhoods: list[Neighborhood], strided: list[Neighborhood], up_vectors: list[Tensor]
) -> tuple[Tensor, list[Neighborhood], list[Neighborhood]]:
    """The finest level's point features, and both lists of neighborhoods with pair features.

    `up_vectors` is (N, 3) per level: the direction opposite to gravity, or zeros if it is unknown.
    """
    up_vectors = [up.T.contiguous() for up in up_vectors]
    shape, covariance = _estimate_shape(neighborhoods[0])
    shapes = [shape]
    for neighborhood, (rows, _, weights) in zip(neighborhoods[1:], strided, strict=True):
        # Coarse means have lost the orientation of their surfaces, so it is pooled from below.
        orientation, centroid = _estimate_shape(neighborhood)[0]
        pooled = (gather(shapes[-1].orientation.T.contiguous(), rows) * weights).sum(dim=1).T
        shapes.append(_LocalShape((orientation + pooled) / 2, centroid))
    return (
        _compute_point_features(neighborhoods[0], shape, covariance, up_vectors[0]),
        list(map(_add_pair_features, neighborhoods, shapes, shapes, up_vectors)),
        list(map(_add_pair_features, strided, shapes[1:], shapes, up_vectors[1:])),
    )
