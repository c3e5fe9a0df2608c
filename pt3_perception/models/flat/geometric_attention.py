"""Attention with embeddings of distances and angles, which are invariant to rigid motion."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_COUNT = 4
_ANGLE_UNIT = math.radians(15)
_LOGIT_SCALE, _DUSTBIN_COSINE = 16.0, 0.5
_MASKED_LOGIT = -1e4


def compute_pairwise_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def _compute_angle(dot: Tensor, length_a: Tensor, length_b: Tensor) -> Tensor:
    return torch.acos((dot / (length_a * length_b + 1e-9)).clamp(-1, 1))


class GeometricEmbedding(nn.Module):
    """GeoTransformer's embedding: a projected sinusoidal distance, plus a maximum over angles."""

    def __init__(self, width: int, base: float, *, angles: bool = True) -> None:
        super().__init__()
        self.distance = nn.Linear(width, width)
        self.angle = nn.Linear(width, width) if angles else None
        self.rates: Tensor
        self.phases: Tensor
        channels = torch.arange(width)
        self.register_buffer("rates", base ** -(channels // 2 * 2 / width), persistent=False)
        self.register_buffer("phases", channels % 2 * math.pi / 2, persistent=False)

    def _encode_sinusoids(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.phases, values[..., None], self.rates).sin_()

    def forward(self, distance: Tensor, angles: Tensor | None = None) -> Tensor:
        """(..., width) from `distance` (...) and `angles` (k, ...) in radians."""
        embedded: Tensor = self.distance(self._encode_sinusoids(distance))
        if self.angle is not None and angles is not None:
            first, *others = (self.angle(self._encode_sinusoids(a / _ANGLE_UNIT)) for a in angles)
            for other in others:
                first = first + functional.relu(other - first)  # max, with a cheaper gradient
            embedded = embedded + first
        return embedded


def _take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """(..., k, c) `rows` (..., k) of `values` (..., n, c)."""
    return values.take_along_dim(rows[..., None], dim=-2)


def compute_self_geometry(points: Tensor, distance_unit: float) -> tuple[Tensor, Tensor]:
    """(..., n, n) distances in `distance_unit`, and (3, ..., n, n) angles to the 3 nearest."""
    distances = compute_pairwise_distances(points, points)
    nearest_distances, nearest = (v[..., 1:] for v in distances.topk(4, largest=False))
    neighbors = _take_rows(points, nearest.flatten(-2)).unflatten(-2, (-1, 3))
    centers = points[..., None, :]
    dots = (neighbors - centers) @ (points[..., None, :, :] - centers).mT
    lengths = nearest_distances.movedim(-1, 0)[..., None]
    return distances / distance_unit, _compute_angle(dots.movedim(-2, 0), lengths, distances)


def compute_gaussian_scores(a: Tensor, b: Tensor, pair_mask: Tensor) -> Tensor:
    """(..., n, m) Gaussian correlation of two feature sets, normalized over rows and columns."""
    cosines = functional.normalize(a, dim=-1) @ functional.normalize(b, dim=-1).mT
    similarity = torch.exp(2 * cosines - 2) * pair_mask
    totals = similarity.sum(dim=-1, keepdim=True) * similarity.sum(dim=-2, keepdim=True)
    return similarity**2 / (totals + 1e-30)


def compute_match_logits(a: Tensor, b: Tensor, pair_mask: Tensor | None = None) -> Tensor:
    """(..., n + 1, m + 1) scaled cosines. The last row and column are the dustbins."""
    a, b = functional.normalize(a, dim=-1), functional.normalize(b, dim=-1)
    logits = (_LOGIT_SCALE * a) @ b.mT
    if pair_mask is not None:
        logits = logits.masked_fill(~pair_mask, _MASKED_LOGIT)
    return functional.pad(logits, (0, 1, 0, 1), value=_LOGIT_SCALE * _DUSTBIN_COSINE)


def compute_softmax_scores(a: Tensor, b: Tensor, pair_mask: Tensor) -> Tensor:
    """(..., n, m) dual softmax of `compute_match_logits`."""
    logits = compute_match_logits(a, b, pair_mask)
    return (logits.softmax(dim=-1) * logits.softmax(dim=-2))[..., :-1, :-1]


def select_anchors(
    p: Tensor, q: Tensor, scores: Tensor, distance_unit: float, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best mutual matches in `p` and in `q`, and their spectral matching weights.

    The weights come from power iteration, and favor matches whose pairwise distances agree. They
    are 0 where there are fewer than `count` mutual matches.
    """
    best_scores, partners = scores.max(dim=-1)
    indices = torch.arange(p.shape[-2], device=p.device)
    is_mutual = scores.argmax(dim=-2).gather(-1, partners) == indices
    anchor_scores, rows = (best_scores * is_mutual).topk(min(count, len(indices)))
    a, b = _take_rows(p, rows), _take_rows(q, partners.gather(-1, rows))
    differences = compute_pairwise_distances(a, a) - compute_pairwise_distances(b, b)
    consistency = (1 - (differences / distance_unit) ** 2).clamp(min=0)
    consistency.diagonal(dim1=-2, dim2=-1).zero_()
    eigenvector = is_valid = (anchor_scores > 0).to(scores)[..., None]
    for _ in range(10):
        eigenvector = functional.normalize((consistency @ eigenvector + 1e-9) * is_valid, dim=-2)
    return a, b, eigenvector[..., 0] ** 2


def compute_cross_geometry(
    p: Tensor, q: Tensor, scores: Tensor, distance_unit: float, anchor_count: int
) -> tuple[Tensor, Tensor]:
    """(..., n, m) Gromov-Wasserstein costs, and (3, ..., n, m) differences of anchor angles."""
    a, b, weights = select_anchors(p, q, scores, distance_unit, anchor_count)
    to_a, to_b = compute_pairwise_distances(p, a), compute_pairwise_distances(q, b)
    errors = (to_a[..., None, :] - to_b[..., None, :, :]).square_()
    cost = errors.clamp_(max=(2 * distance_unit) ** 2).flatten(-3, -2) @ weights[..., None]
    valid_count = (weights > 0).sum(dim=-1, keepdim=True).clamp(min=1)
    ranks = torch.arange(3, device=p.device) % valid_count
    top_anchors = weights.argsort(descending=True).gather(-1, ranks)

    def compute_subtended_angles(points: Tensor, anchors: Tensor) -> Tensor:
        rays = _take_rows(anchors, top_anchors).movedim(-2, 0)[..., None, :] - points
        lengths = torch.linalg.vector_norm(rays, dim=-1)
        return _compute_angle((rays * rays.roll(1, 0)).sum(dim=-1), lengths, lengths.roll(1, 0))

    angle_differences = (
        compute_subtended_angles(p, a)[..., None] - compute_subtended_angles(q, b)[..., None, :]
    )
    return 4 * cost.view(scores.shape).sqrt() / distance_unit, angle_differences.abs()


class GeometricAttention(nn.Module):
    """One transformer layer whose keys carry a geometric embedding per pair."""

    def __init__(self, width: int, geometry_width: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.geometry = nn.Parameter(
            torch.randn(HEAD_COUNT, width // HEAD_COUNT, geometry_width) / geometry_width**0.5
        )
        self.out, self.norm1 = nn.Linear(width, width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.norm2 = nn.LayerNorm(width)

    def forward(
        self, x: Tensor, other: Tensor, geometry: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        """Update `x` (..., n, d) from `other` (..., m, d), with `geometry` (..., n, m, e).

        `key_mask` (..., m) is false for padding.
        """
        q = self.query(x).unflatten(-1, (HEAD_COUNT, -1)).transpose(-2, -3)
        q = q / q.shape[-1] ** 0.5
        k, v = (
            self.key_value(other).unflatten(-1, (2 * HEAD_COUNT, -1)).transpose(-2, -3).chunk(2, -3)
        )
        # Projecting the n queries is far cheaper than projecting the n * m embeddings.
        spatial = (q @ self.geometry).transpose(-2, -3) @ geometry.transpose(-1, -2)
        scores = q @ k.transpose(-1, -2) + spatial.transpose(-2, -3)
        if key_mask is not None:
            scores = scores.masked_fill(~key_mask[..., None, None, :], _MASKED_LOGIT)
        x = self.norm1(x + self.out((scores.softmax(dim=-1) @ v).transpose(-2, -3).flatten(-2)))
        y: Tensor = self.norm2(x + self.mlp(x))
        return y
